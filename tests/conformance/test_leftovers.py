import pytest

from flarestep import SendError, State
from tests.conformance.backends import PATIENCE, eventually


async def step_names(run):
    return [step.name for step in (await run.history()).steps]


@pytest.mark.parametrize(("in_a_race", "wait"), [(False, "both/1/mail"), (True, "both/1/read/mail/mail")])
async def test_a_sibling_gets_the_events_that_a_losers_wait_took_in_order(backend, in_a_race, wait):
    run = await backend.start("leftovers/sibling", in_a_race)
    await backend.until_at(run, "both/0/poll/mail/mail")
    await backend.write(run, "read")
    await backend.until_at(run, wait)
    await backend.write(run, "lose")
    await backend.until_noted(run, "lost")
    for letter in "abc":
        await run.send_event("mail", letter)
    assert await backend.finish(run) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("workflow", "payload", "older", "younger"),
    [
        ("open-before", "a race", "both/lose/poll/mail/mail", "both/read/mail"),
        ("open-before", "the workflow", "both/0/poll/mail/mail", "mail"),
        ("cancelled-task", None, "first", "mail"),
    ],
)
async def test_a_wait_that_was_open_before_the_loss_gets_the_losers_event(backend, workflow, payload, older, younger):
    run = await backend.start(f"leftovers/{workflow}", payload)
    await backend.until_at(run, older)
    await backend.write(run, "read")
    await backend.until_at(run, younger)
    await backend.write(run, "lose")
    await backend.until_noted(run, "lost")
    await run.send_event("mail", "a")
    await backend.until_at(run)
    await run.send_event("mail", "b")
    assert await backend.finish(run) == ["a", "b"]


async def test_a_wait_goes_on_when_the_leftover_wait_that_it_counted_on_expires(backend):
    run = await backend.start("leftovers/expired")
    await backend.until_at(run, "mail")
    await backend.replay(run)
    await run.send_event("mail", "a")
    assert await backend.finish(run) == "a"


async def test_a_sibling_that_timed_out_does_not_get_a_later_event_on_replay(backend):
    run = await backend.start("leftovers/sibling-too-late", True)
    await backend.until_at(run)
    await run.send_event("mail", "late")
    assert await backend.finish(run) == [None, "late"]


async def test_but_it_does_when_the_run_is_retried(backend):
    run = await backend.start("leftovers/sibling-too-late", False)
    await backend.until_noted(run, "timed out")
    for letter in "ab":
        await run.send_event("mail", letter)
    await backend.write(run, "sent")
    assert await backend.finish(run) == ["a", "b"]


async def test_a_wait_gets_the_event_whichever_of_several_leftover_waits_took_it(backend):
    run = await backend.start("leftovers/two-waits")
    await backend.until_at(run, "mail@timer")
    await run.send_event("mail", "a")
    await backend.until_at(run)
    await run.send_event("mail", "b")
    assert await backend.finish(run) == ["a", "b"]


@pytest.mark.parametrize(("concurrent", "scope"), [(False, ""), (True, "one/0/")])
async def test_replaying_a_loop_of_races_takes_no_step_for_past_losers(backend, concurrent, scope):
    run = await backend.start("leftovers/loop", concurrent)
    await backend.until_at(run, f"{scope}mail@timer")
    await run.send_event("mail", "a")
    await backend.until_at(run)
    before = await step_names(run)
    await backend.replay(run)
    await run.send_event("go")
    await backend.until_at(run, "end")
    assert await step_names(run) == [*before, "end"]
    assert [name for name in before if name.endswith("@adopt")] == [f"{scope}mail@adopt"]
    await run.send_event("end")
    assert await run.result(timeout=PATIENCE) == "a"


async def test_an_event_that_a_leftover_wait_holds_beats_a_quick_step(backend):
    run = await backend.start("leftovers/glance")
    await backend.until_at(run)
    await run.send_event("mail", "a")
    assert await backend.finish(run) == ["mail", "a"]


async def fail_after_a_lost_call(backend, *, child_ends):
    async def named():
        return [line.split()[1] for line in await backend.journal(run) if line.startswith("child ")]

    run = await backend.start("leftovers/parent")
    child = backend.client.get("leftovers/child", *await eventually(named, lambda: "a child"))
    await run.send_event("mail")
    await backend.until_at(run)
    if child_ends:
        await child.send_event("go")
        await backend.until(child, State.COMPLETE)
    await run.send_event("go")
    assert (await backend.until(run, State.FAILED)).error.undo is None
    await backend.write(run, "repaired")
    return run, child


async def test_a_losing_child_is_cancelled_when_its_parent_fails(backend):
    run, child = await fail_after_a_lost_call(backend, child_ends=False)
    await backend.until(child, State.CANCELLED)
    with pytest.raises(SendError):
        await run.retry()


async def test_a_losing_child_that_has_ended_does_not_stand_in_the_way_of_a_retry(backend):
    run, _ = await fail_after_a_lost_call(backend, child_ends=True)
    await run.retry()
    assert await run.result(timeout=PATIENCE) == "shipped"
