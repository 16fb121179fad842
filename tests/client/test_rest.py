"""`RestAdapter` beside the official client, and against replies that the local engine cannot give."""

import asyncio
import json
from bisect import bisect_left

import httpx
import pytest
from cloudflare import Cloudflare
from cloudflare.types.workflows import InstanceGetResponse

from flarestep import AsyncClient, Client, Failure, InvalidInputError, NotFoundError, SendError, State
from flarestep.client.cloudflare._allowance import allowance_of
from tests.client.loopback import LOSE_REPLY, QUICK, TOKEN, Answer, Loopback
from tests.client.rest_translator import ACCOUNT, checked, failure, success
from tests.client.virtual_time import in_virtual_time, now

URL = f"cloudflare://{ACCOUNT}/shop"
THEN = "2026-05-24T09:00:00.000Z"


def instance(status, *steps, **more):
    facts = {"status": status, "steps": list(steps), "step_count": len(steps), "output": "null", "params": {}}
    facts |= {"queued": THEN, "trigger": {"source": "api"}, "versionId": "version"}
    return success(checked(InstanceGetResponse, facts | more))


def step(name, kind="step", *, success=True, error=None):
    config = {"retries": {"limit": 1, "delay": 1}, "timeout": 1}
    attempts = [{"start": THEN, "success": success, "error": error}]
    return {
        "name": f"{name}-1",
        "type": kind,
        "start": THEN,
        "success": success,
        "attempts": attempts,
        "config": config,
    }


def agree(seen):
    if seen.path.endswith("/batch"):
        return success([{"id": body["instance_id"]} for body in seen.json])
    if seen.method == "GET":
        return success([]) if seen.path.endswith("/instances") else instance("running")
    return success({})


@pytest.fixture(autouse=True)
def _fresh_allowance():
    allowance_of.cache_clear()


@pytest.fixture
def api():
    with Loopback(agree) as loopback:
        yield loopback


@pytest.fixture
def rest(api):
    with Client(URL, token=TOKEN, base_url=api.url, retry=QUICK) as client:
        yield client


def changes(api):
    return [seen.json["status"] for seen in api.seen if seen.method == "PATCH"]


def test_every_request_is_the_one_that_the_official_client_makes(rest, api):
    def compare(ours, theirs, *, then_looks=False):
        ours()
        if then_looks:
            assert api.seen.pop().method == "GET"
        mine = api.seen[-1]
        theirs(mine.json)
        assert api.seen[-2] is mine
        wanted, sent = (
            (seen.method, seen.path, seen.query, seen.json, seen.headers["authorization"]) for seen in api.seen[:-3:-1]
        )
        assert sent == wanted
        assert not mine.body or mine.headers["content-type"] == api.seen[-1].headers["content-type"]

    run, shop = rest.get("a/b", "wf_1"), {"account_id": ACCOUNT, "workflow_name": "shop"}
    with Cloudflare(api_token=TOKEN, base_url=api.url) as official:
        instances = official.workflows.instances
        compare(
            lambda: rest.dispatch("a/b", id="wf_1"),
            lambda sent: instances.create(instance_id="wf_1", params=sent["params"], **shop),
        )
        compare(
            lambda: rest.dispatch_many("a/b", [0, 1], id=lambda n: f"wf_{n}"),
            lambda sent: instances.bulk(
                body=[{"instance_id": f"wf_{n}", "params": sent[n]["params"]} for n in (0, 1)], **shop
            ),
        )
        compare(run.status, lambda _: instances.get("wf_1", **shop))
        compare(
            lambda: run.send_event("paid", 1),
            lambda sent: instances.events.create("paid", instance_id="wf_1", body=sent, **shop),
            then_looks=True,
        )
        compare(run.pause, lambda _: instances.status.edit("wf_1", status="pause", **shop))
        api.faults.append(instance("paused"))
        compare(run.resume, lambda _: instances.status.edit("wf_1", status="resume", **shop))
        compare(run.cancel, lambda _: instances.status.edit("wf_1", status="terminate", rollback=True, **shop))
        compare(
            lambda: run.restart(repeat_effects=True), lambda _: instances.status.edit("wf_1", status="restart", **shop)
        )
        compare(
            lambda: rest.page(limit=7, cursor="a+b=", state="failed", created_after=THEN, created_before=THEN),
            lambda _: instances.list(
                per_page=7, cursor="a+b=", status="errored", date_start=THEN, date_end=THEN, direction="desc", **shop
            ),
        )


def test_batches_are_split_by_count(rest, api):
    assert len(rest.dispatch_many("a", range(205))) == 205
    assert [len(seen.json) for seen in api.seen] == [100, 100, 5]


def test_one_item_that_spoils_a_batch_is_singled_out(rest, api):
    refused = failure(400, 10002, "body")
    api.faults.extend([refused, None, refused, None])
    with pytest.raises(SendError, match=r"Item 1: .* 400: workflows.api.error.body") as raised:
        rest.dispatch_many("a", range(3))
    assert (len(raised.value.started), raised.value.retryable) == (2, False)


def test_a_lockout_ends_the_batch_and_says_how_long_it_lasts(rest, api):
    api.faults.extend([None, Answer(429, headers=(("retry-after", "300"),))])
    with pytest.raises(SendError) as raised:
        rest.dispatch_many("a", range(250))
    error = raised.value
    assert (len(error.started), error.retryable, error.retry_after, len(api.seen)) == (100, True, 300, 2)


def test_a_failed_undo_shows_in_the_error(rest, api):
    undo = Failure("ConnectionError", "down", "hotel")
    error = {"name": "Error", "message": undo.to_message()}
    ended = {"type": "termination", "trigger": {"source": "api"}}
    api.faults.append(
        instance("terminated", step("hotel"), step("hotel", "rollback", success=False, error=error), ended)
    )
    api.faults.append(instance("terminated", rollback={"outcome": "failed", "error": error}))
    for _ in range(2):
        status = rest.get("a", "wf_1").status()
        assert (status.state, status.error.undo) == (State.CANCELLED, undo)


@pytest.mark.parametrize("undoing", [instance("rollingBack"), instance("running", step("a", "rollback", success=None))])
def test_a_run_that_is_being_undone_is_not_terminated_again(rest, api, undoing):
    api.faults.append(undoing)
    rest.get("a", "wf_1").cancel()
    assert changes(api) == []


@pytest.mark.parametrize("fault", [LOSE_REPLY, Answer(504)])
@pytest.mark.parametrize("undoing", [instance("rollingBack"), instance("running", step("a", "rollback", success=None))])
def test_a_cancel_with_no_clear_answer_is_confirmed_by_the_rollback(rest, api, fault, undoing):
    api.faults.extend([None, fault, undoing])
    rest.get("a", "wf_1").cancel()
    assert changes(api) == ["terminate"]


def test_a_cancel_that_comes_second_succeeds_only_if_the_run_was_cancelled(rest, api):
    too_late = failure(400, 10002, "instance.cannot_terminate")
    api.faults.extend([None, too_late, instance("terminated"), None, too_late, instance("complete")])
    rest.get("a", "wf_1").cancel()
    with pytest.raises(SendError, match="has ended"):
        rest.get("a", "wf_1").cancel()


def test_a_restart_is_never_resent(rest, api):
    api.faults.extend([instance("complete")] * 2 + [LOSE_REPLY])
    with pytest.raises(SendError, match="may have been carried out"):
        rest.get("a", "wf_1").restart()
    assert changes(api) == ["restart"]


def test_a_restart_is_refused_when_steps_are_missing_from_the_history(rest, api):
    api.faults.extend([instance("errored", step("a"), step_count=2)] * 2)
    with pytest.raises(SendError, match="may have begun a side effect"):
        rest.get("a", "wf_1").restart()
    assert changes(api) == []


def test_a_restart_that_cannot_read_the_history_does_not_leave_the_run_paused(rest, api):
    api.faults.extend([*[instance("running")] * 2, None, instance("paused"), *[Answer(503)] * 3])
    with pytest.raises(SendError, match="503"):
        rest.get("a", "wf_1").restart()
    assert changes(api) == ["pause", "resume"]


def test_a_restart_of_a_run_that_has_charged_does_not_pause_it(rest, api):
    api.faults.extend([instance("running", step("charge@claim"))] * 2)
    with pytest.raises(SendError, match="has begun a side effect"):
        rest.get("a", "wf_1").restart()
    assert changes(api) == []


def test_a_refused_restart_keeps_a_pause_that_an_operator_asked_for(rest, api):
    api.faults.extend([instance("waitingForPause"), *[instance("paused", step("charge@claim"))] * 2])
    with pytest.raises(SendError, match="has begun a side effect"):
        rest.get("a", "wf_1").restart()
    assert changes(api) == []


@pytest.mark.parametrize("run_id", ["terminate", "batch", ".."])
def test_an_id_never_addresses_another_route(rest, api, run_id):
    api.app = lambda _: failure(404, 10400, "instance.not_found")
    with pytest.raises(NotFoundError):
        rest.get("a", run_id).cancel()
    assert [seen.path.rpartition("/")[2][:3] for seen in api.seen] == ["wf_"]


@pytest.mark.parametrize("result", [None, [1], {"steps": [{"type": "step"}]}, {"queued": "yesterday"}])
def test_a_reply_of_another_shape_is_a_clear_error(rest, api, result):
    api.faults.append(success(result))
    with pytest.raises(SendError, match="not understood"):
        rest.get("a", "wf_1").status()


def test_what_cloudflare_cannot_do_is_refused(rest, api):
    requests = [lambda: rest.page(state="blocked"), lambda: rest.page(workflow="a")]
    for request in requests:
        with pytest.raises(SendError, match=r"Cloudflare (cannot|lists)"):
            request()
    with pytest.raises(InvalidInputError, match="is unknown"):
        rest.page(state="finished")
    assert api.seen == []


def metered(answer):
    times = []

    def serve(request):
        times.append(now())
        reply = answer(request)
        return httpx.Response(reply.status, content=reply.content)

    return lambda: AsyncClient(URL, token=TOKEN, transport=httpx.MockTransport(serve)), times


def busiest_five_minutes(times):
    return max(bisect_left(times, moment + 300) - index for index, moment in enumerate(times))


@in_virtual_time
async def test_clients_of_one_account_stay_within_its_allowance_retries_included():
    connect, times = metered(lambda _: Answer(500))
    await asyncio.gather(*(connect().dispatch("a") for _ in range(300)), return_exceptions=True)
    assert len(times) == 1500
    assert 1100 < busiest_five_minutes(times) < 1200


@in_virtual_time
async def test_awaited_runs_share_the_polls_and_leave_room_to_dispatch():
    running, complete = instance("running"), instance("complete", output=json.dumps([1]))
    connect, times = metered(lambda _: running if now() < 400 else complete)
    client = connect()
    waiting = asyncio.gather(*(client.get("a", f"wf_{n}").result() for n in range(40)))
    await asyncio.sleep(350)
    assert busiest_five_minutes(times) == 600
    for _ in range(500):
        await client.dispatch("a")
    assert now() == pytest.approx(350)
    assert await waiting == [[1]] * 40
    assert now() < 400 + 40
