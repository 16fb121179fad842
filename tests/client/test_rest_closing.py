"""What `RestAdapter` makes of the marks that an instance leaves as it fails or hands its run on."""

import json

import pytest

from flarestep import SendError
from flarestep.client.cloudflare._marks import SUPERSEDED
from flarestep.core.values._json import wrap_exact
from tests.client.rest_translator import failure, success, whole_output
from tests.client.test_rest import THEN, api, instance, rest, step  # noqa: F401

LATER = "2099-01-01T00:00:00Z"
NOTE = step("@retry-0a")
POINT = {"name": "@failed-0a-1", "type": "sleep", "start": THEN, "end": THEN, "finished": True, "error": None}


def wait(name, event_id, end=THEN):
    output = json.dumps(wrap_exact("1", id=event_id))
    facts = {"type": "waitForEvent", "start": THEN, "end": end, "finished": True, "error": None, "output": output}
    return {"name": f"{name}-1", **facts}


def handed_on(*steps):
    return instance("complete", *steps, output=json.dumps(SUPERSEDED))


@pytest.mark.parametrize(
    ("seen", "refusal"),
    [
        (instance("running", step("work")), None),
        (instance("running", step("work"), NOTE), None),
        (handed_on(wait("message", "e"), step("@handover")), None),
        (handed_on(step("@handover"), wait("@unread1", "e", LATER)), None),
        (handed_on(step("@handover"), wait("@unread1", "mark")), 'has not got the event "e"'),
        (handed_on(wait("race/loser/message", "e", LATER), step("@handover")), 'has not got the event "e"'),
        (instance("errored", wait("@unread1", "e"), NOTE, POINT), None),
        (instance("errored", wait("@unread1", "mark"), NOTE, POINT), "has ended"),
        (failure(403, 10000, "authentication"), 'The event "e" was sent.*may have been carried out'),
    ],
)
def test_an_event_is_acknowledged_only_if_it_came_in_time(rest, api, seen, refusal):  # noqa: F811
    api.faults += [success({}), seen, seen]
    if refusal is None:
        return rest.get("a", "wf_1").send_event("message", 1, id="e")
    with pytest.raises(SendError, match=refusal):
        rest.get("a", "wf_1").send_event("message", 1, id="e")


def test_the_rollback_of_a_failure_that_has_been_retried_is_not_taken_for_a_cancel(rest, api):  # noqa: F811
    api.faults += [instance("running", step("ship"), NOTE, step("ship", "rollback"), step("ship@again1"))] * 2
    run = rest.get("a", "wf_1")
    assert [each.kind for each in run.history().steps] == ["step"] * 3
    run.cancel()
    assert api.seen[-1].json["status"] == "terminate"


def test_a_run_with_no_retry_point_is_refused_for_good_though_its_outputs_are_cut(rest, api):  # noqa: F811
    failed = instance("errored", step("ship") | {"output": '{"v":1,"at":1,"val'})
    api.faults += [failed, failed, whole_output('{"v":1,"at":1,"value":1}')]
    with pytest.raises(SendError, match="previous version") as raised:
        rest.get("a", "wf_1").retry()
    assert not raised.value.retryable


def test_a_wait_shows_the_event_that_was_kept_for_it(rest, api):  # noqa: F811
    took = POINT | {"name": "message@took1-1"}
    api.faults.append(instance("running", wait("@unread1", "e"), wait("@unread2", "mark"), NOTE, took))
    shown = [(each.name, each.kind, each.event_id) for each in rest.get("a", "wf_1").history().steps]
    assert shown == [("@retry-0a", "step", None), ("message", "wait", "e")]
