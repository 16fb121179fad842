"""`on_failure` and `on_blocked`, on the sandbox and on the fake binding. tests/conformance has the other backends."""

import asyncio
import base64
from itertools import count

import pytest
from pydantic import BaseModel

from flarestep import (
    Context,
    Debounce,
    InvalidInputError,
    NonRetryableError,
    Registry,
    Retry,
    RunFailedError,
    RunStatus,
    Runtime,
    State,
    cloudflare,
    workflow,
)
from flarestep.cloudflare._cpython import PlatformError
from flarestep.testing import AsyncSandbox, FakeWorkflowBinding
from flarestep.testing.fake._step import FakeStep
from tests.virtual_time import virtual_time

ONCE = Retry(attempts=1)
seen: list[RunStatus] = []


@workflow("alert")
async def alert(ctx: Context, status: RunStatus):
    await ctx.step("page", seen.append, status)


async def decline() -> None:
    raise NonRetryableError("declined")


async def time_out() -> None:
    raise TimeoutError


@workflow("order", step_retry=ONCE)
async def order(ctx: Context, how: str):
    if how == "undo":
        await ctx.step("reserve", int, undo=lambda _: None)
    if how == "doubt":
        await ctx.step("charge", time_out, side_effect=True, claim_ttl=0)
    if how == "settling":
        await ctx.step("charge", time_out, side_effect=True, claim_ttl="10m")
    if how == "bug":
        await ctx.step("look up", {}.__getitem__, "plan")
    if how == "wait":
        return await ctx.wait_for_event("go", timeout="1 day")
    await ctx.step("pay", decline)


def alerting(*workflows, alert=alert):
    return Registry(workflows, on_failure=alert, on_blocked=alert)


class OnSandbox:
    def __init__(self, sandbox):
        self.client, self.advance = sandbox, sandbox.advance

    async def deploy(self, registry):
        self.client.register(registry)
        await self.advance("1m")


class OnFake:
    def __init__(self, fake):
        self.fake, self.client, self.advance = fake, fake.client, fake.advance

    async def deploy(self, registry):
        await self.fake.deploy(registry)
        await self.advance("1m")


@pytest.fixture(autouse=True)
def _nothing_seen():
    seen.clear()


@pytest.fixture
async def fake():
    with virtual_time():
        async with FakeWorkflowBinding(alerting(order)) as binding:
            yield binding


@pytest.fixture(params=["sandbox", "fake"])
async def host(request):
    if request.param == "fake":
        with virtual_time():
            async with FakeWorkflowBinding(alerting(order)) as binding:
                yield OnFake(binding)
    else:
        async with AsyncSandbox() as sandbox:
            sandbox.register(alerting(order))
            yield OnSandbox(sandbox)


def told():
    return [(each.workflow, each.error.type if each.error else each.holds[0].state) for each in seen]


async def test_the_alert_gets_the_status_and_each_failure_after_a_retry_raises_another(host):
    run = await host.client.dispatch("order", "plain", id="o-1")
    await host.advance("1m")
    [status], stored = seen, await run.status()
    assert (status.id, status.state, str(status.error)) == ("o-1", State.FAILED, str(stored.error))
    for times in (2, 3):
        await run.retry()
        await host.advance("1m")
        assert told() == [("order", "NonRetryableError")] * times


async def test_a_run_that_completes_or_is_cancelled_raises_none(host):
    done, cancelled = [await host.client.dispatch("order", "wait") for _ in range(2)]
    await host.advance("1m")
    await done.send_event("go")
    await cancelled.cancel()
    await host.advance("1h")
    assert ((await done.status()).state, (await cancelled.status()).state, seen) == ("complete", "cancelled", [])


async def test_a_bad_payload_raises_one_and_a_run_retry_only_one_at_its_end(host):
    @workflow("stubborn", step_retry=ONCE, run_retry=Retry(attempts=3))
    async def stubborn(ctx: Context):
        await ctx.step("call", time_out)

    await host.deploy(alerting(order, stubborn))
    await host.client.dispatch("order", 7)
    await host.client.dispatch("stubborn")
    await host.advance("1h")
    assert sorted(told()) == [("order", "InvalidInputError"), ("stubborn", "TimeoutError")]


@pytest.mark.parametrize(("how", "state"), [("doubt", "unresolved"), ("bug", "bug")])
async def test_a_block_that_is_looked_at_for_longer_than_its_alert_is_kept_raises_one(host, how, state):
    run = await host.client.dispatch("order", how)
    for _ in range(3):
        await host.advance("4 days")
        await host.deploy(alerting(order))
        await run.resume()
    await host.advance("1m")
    assert (told(), seen[0].state) == ([("order", state)], State.BLOCKED)
    assert seen[0].holds[0].step == (await run.status()).blocked_step


async def test_a_deploy_that_blocks_a_run_raises_one_and_so_does_the_same_after_the_run_has_moved_on(host):
    def release(result):
        async def count_stock() -> result:
            return 3

        @workflow("stock")
        async def stock(ctx: Context):
            await ctx.step("count", count_stock)
            for _ in range(4):
                await ctx.sleep("rest", "1h")

        return alerting(stock)

    class Stock(BaseModel):
        items: int

    await host.deploy(release(int))
    run = await host.client.dispatch("stock")
    for times in (1, 2):
        await host.advance("1m")
        await host.deploy(release(Stock))
        await host.advance("90m")
        await run.resume()
        assert told() == [("stock", "undecodable")] * times
        await host.deploy(release(int))
        await run.resume()


async def test_an_alert_that_fails_or_blocks_raises_none_and_its_children_end_the_chain(host):
    @workflow("alert", step_retry=ONCE)
    async def broken(ctx: Context, status: RunStatus):
        await ctx.step("page", seen.append, status)
        if status.state is State.BLOCKED:
            await ctx.step("post", time_out, side_effect=True, claim_ttl=0)
        await ctx.call(pager)

    @workflow("pager")
    async def pager(ctx: Context):
        await ctx.step("call", decline)

    await host.deploy(alerting(order, pager, alert=broken))
    for how in ("doubt", "plain"):
        await host.client.dispatch("order", how)
    await host.advance("1 day")
    assert sorted(told()) == [("order", "NonRetryableError"), ("order", "unresolved"), ("pager", "NonRetryableError")]


async def test_each_option_works_alone_and_an_unannotated_payload_is_a_dict(host):
    @workflow("plain")
    async def plain(ctx: Context, status):
        await ctx.step("page", seen.append, status["state"])

    await host.deploy(Registry([order], on_blocked=plain))
    for how in ("doubt", "plain"):
        await host.client.dispatch("order", how)
    await host.advance("1m")
    assert seen == ["blocked"]


def test_an_alert_that_cannot_take_a_status_is_refused_at_once():
    with pytest.raises(InvalidInputError, match="Annotate the payload as RunStatus"):
        Registry([], on_failure=order)
    with pytest.raises(InvalidInputError, match=r"on_blocked is 'alert'\. Pass a workflow"):
        Registry([], on_blocked="alert")


async def test_a_run_in_this_process_leaves_its_alert_for_a_worker(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    with pytest.raises(RunFailedError):
        await order.run("plain", store=url, registry=alerting(order))
    async with Runtime(alerting(order), url) as runtime:
        await runtime.process_ready()
    assert told() == [("order", "NonRetryableError")]


# On Cloudflare.


@pytest.mark.parametrize("how", ["plain", "undo", "doubt", "bug"])
async def test_a_crash_at_any_turn_leaves_exactly_one_alert(how):
    with virtual_time():
        for turns in count(0, 7):
            async with FakeWorkflowBinding(alerting(order)) as fake:
                await fake.client.dispatch(order, how)
                for _ in range(turns):
                    await asyncio.sleep(0)
                was_over = bool(seen)
                await fake.crash()
                await fake.advance("1h")
                assert (len(fake._instances), bool(seen)) == (2, True), turns
                seen.clear()
            if was_over:
                return


@pytest.mark.parametrize(("how", "in_the_run", "in_the_alert"), [("wait", 0, 0), ("plain", 0, 1), ("settling", 1, 0)])
async def test_alerts_cost_the_steps_that_the_docs_say(how, in_the_run, in_the_alert):
    costs = []
    for registry in (Registry([order]), alerting(order)):
        async with FakeWorkflowBinding(registry) as fake:
            run = await fake.client.dispatch(order, how)
            await fake.advance("1h")
            alerts = [fake.client.get(alert, id) for id in fake._instances if id != run.id]
            costs.append((fake.billed_steps(run), sum(fake.billed_steps(each) - 1 for each in alerts)))
    assert costs[1] == (costs[0][0] + in_the_run, in_the_alert)


@pytest.mark.parametrize("how", ["plain", "doubt"])
async def test_a_dispatch_that_cloudflare_turns_away_is_made_again(fake, monkeypatch, how):
    await fake.client.dispatch(order, how, delay="1s")
    create, refusals = fake.createBatch, iter(range(8))

    async def busy(options):
        if next(refusals, None) is not None:
            raise PlatformError("Error", "(rate_limited) Too many instances")
        return await create(options)

    monkeypatch.setattr(fake, "createBatch", busy)
    await fake.advance("1h")
    assert len(seen) == 1


async def test_an_alert_with_no_binding_is_logged_and_the_run_is_still_undone(caplog):
    class Workflows(cloudflare.WorkflowEntrypoint):
        registry = alerting(order)

        def binding_for(self, workflow):
            return None if workflow == "alert" else "WORKFLOWS"

    async with FakeWorkflowBinding(Workflows) as fake:
        run = await fake.client.dispatch(order, "undo")
        await fake.advance("1m")
        assert ((await run.status()).state, (await run.history()).steps[-1].kind) == (State.FAILED, "undo")
    assert 'The alert "alert" about run' in caplog.text


async def test_an_instance_that_was_made_by_hand_still_finds_the_sole_workflow_or_raises_an_alert(fake):
    await fake.create({"id": "bare", "params": "wait"})
    await fake.create({"id": "garbled", "params": {"name": "order", "payload": {}, "oops": 1}})
    await fake.advance("1m")
    assert (await fake.client.get(order, "bare").status()).state is State.WAITING
    assert [(each.id, each.error.type) for each in seen] == [("garbled", "InvalidInputError")]


async def test_an_error_of_the_engines_raises_one(fake, monkeypatch):
    async def refuse(*_):
        raise PlatformError("WorkflowInternalError", "The engine has given up")

    monkeypatch.setattr(FakeStep, "waitForEvent", refuse)
    run = await fake.client.dispatch(order, "wait")
    await fake.advance("1h")
    assert ((await run.status()).state, told()) == (State.FAILED, [("order", "WorkflowInternalError")])


async def test_an_alert_is_not_lost_if_the_run_is_retried_before_it_looks(fake):
    @workflow("flaky", step_retry=ONCE)
    async def flaky(ctx: Context):
        await ctx.step("call", lambda: time_out() if not next(calls) else None)
        await ctx.sleep("rest", "30 days")

    calls = count()
    await fake.deploy(alerting(flaky))
    run = await fake.client.dispatch(flaky, delay="1s")
    await fake.settle()
    with fake.at_capacity():  # which keeps the alert queued
        await fake.advance("1m")
        [raised] = [instance for id, instance in fake._instances.items() if id != run.id]
        start, raised.start = raised.start, lambda: None
    await run.retry()
    await fake.settle()
    start()
    await fake.advance("11m")
    assert ((await run.status()).state, told()) == (State.WAITING, [("flaky", "TimeoutError")])


async def test_with_encryption_an_alert_is_sealed_like_any_payload(tmp_path, monkeypatch):
    monkeypatch.setenv("FLARESTEP_ENCRYPTION_KEYS", base64.b64encode(bytes(range(32))).decode())
    async with Runtime(alerting(order), f"sqlite:///{tmp_path}/runs.db") as runtime:
        await runtime.client.dispatch(order, "plain")
        await runtime.process_ready()
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file())
    assert ([each.error.message for each in seen], b"declined" in stored, b"alert" in stored) == (
        ["declined"],
        False,
        True,
    )


async def test_a_debounced_alert_comes_once_for_each_cause(host):
    calm = workflow("alert", debounce=Debounce("1m", key=lambda status: status.cause))(alert.fn)
    await host.deploy(alerting(order, alert=calm))
    for how in ("plain", "doubt") * 3:
        await host.client.dispatch("order", how)
    await host.advance("1h")
    assert sorted(each.cause for each in seen) == ["NonRetryableError in pay", "unresolved at charge"]


@pytest.mark.parametrize(("size", "kept"), [(10, 30), (3_900, 0)])
async def test_an_error_keeps_its_attributes_unless_they_are_too_much_for_an_alert(host, size, kept):
    @workflow("verbose")
    async def verbose(ctx: Context):
        error = NonRetryableError("no")
        vars(error).update({f"part{number}": "é" * size for number in range(30)})
        raise error

    await host.deploy(alerting(verbose))
    await host.client.dispatch("verbose")
    await host.advance("1m")
    assert [(each.error.message, len(each.error.attributes)) for each in seen] == [("no", kept)]


async def test_a_missing_key_raises_one_however_often_the_run_looks():
    old, new = (base64.b64encode(bytes([byte]) * 32).decode() for byte in (1, 2))
    with virtual_time():
        async with FakeWorkflowBinding(alerting(order), env={"FLARESTEP_ENCRYPTION_KEYS": old}) as fake:
            await fake.client.dispatch(order, "wait")
            await fake.advance("1m")
            fake.env.FLARESTEP_ENCRYPTION_KEYS = new
            for _ in range(3):
                await fake.crash()
                await fake.advance("10s")
                [blocked] = [each for each in fake._instances.values() if not each.is_finished]
                *_, hold = (entry for entry in blocked.history if entry["type"] == "wait_started")
                await blocked.stop()
                blocked.log("wait_timed_out", stepName=hold["stepName"])  # as an engine does that has hibernated
    assert told() == [("order", "key")]
