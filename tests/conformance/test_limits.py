"""Limits on steps, and RetryAfter, on every backend."""

import uuid

import pytest

from flarestep import RunFailedError, State
from flarestep.cloudflare.generations._mail import key_of
from flarestep.cloudflare.generations._requests import Locate
from flarestep.core.model._envelope import RunAddress
from tests.conformance.backends import PATIENCE, eventually

either_kind = pytest.mark.parametrize("is_effect", [False, True], ids=["plain", "effect"])


@pytest.fixture
def key():
    return uuid.uuid4().hex


async def until_at_limit(run):
    steps = []

    async def probe():
        steps[:] = (await run.history()).steps
        return any(step.error and step.error.type == "AtLimit" for step in steps)

    await eventually(probe, lambda: f"a wait at the limit in {steps}")


async def holder(backend, key, is_effect=False):
    run = await backend.start("limits/held", [key, is_effect])
    await backend.until_noted(run, "in")
    return run


async def let_through(backend, run):
    await backend.write(run, "open")
    return await run.result(timeout=PATIENCE)


@either_kind
async def test_a_step_waits_for_its_key_and_uses_no_attempt_and_no_billed_step(backend, key, is_effect):
    first = await holder(backend, key)
    second = await backend.start("limits/held", [key, is_effect])
    await until_at_limit(second)
    assert await let_through(backend, await holder(backend, key + "-other")) == 1
    assert await backend.journal(second) == []
    assert [await let_through(backend, run) for run in (first, second)] == [1, 1]
    if hasattr(backend, "billed_steps"):
        assert [await backend.billed_steps(run) for run in (first, second)] == [1, 1 + is_effect]


async def test_no_span_of_the_period_holds_more_calls_than_the_rate(backend, key):
    times = sorted(await (await backend.start("limits/paced", key)).result(timeout=PATIENCE))
    assert len(times) == 6
    assert all(later - earlier >= 300 for earlier, later in zip(times, times[2:], strict=False)), times


async def test_an_undo_waits_for_a_permit(backend, key):
    run = await backend.start("limits/undone", key)
    await backend.until_at(run)
    other = await holder(backend, key)
    await run.send_event("go")
    await backend.let_a_control_finish()
    assert await backend.journal(run) == ["reserve"]
    await let_through(backend, other)
    await backend.until(run, State.FAILED)
    assert await backend.journal(run) == ["reserve", "undo"]


async def test_a_cancelled_waiter_holds_up_nobody(backend, key):
    first = await holder(backend, key)
    second = await backend.start("limits/held", [key, True])
    await until_at_limit(second)
    await second.cancel()
    await backend.until(second, State.CANCELLED)
    await let_through(backend, first)
    assert await let_through(backend, await holder(backend, key)) == 1
    assert await backend.journal(second) == []


@either_kind
async def test_a_waiter_whose_branch_has_lost_its_race_makes_no_call(backend, key, is_effect):
    first = await holder(backend, key)
    run = await backend.start("limits/raced", [key, is_effect])
    await until_at_limit(run)
    await backend.replay(run)
    await run.send_event("go")
    assert await run.result(timeout=PATIENCE) == "give up"
    await let_through(backend, first)
    assert await let_through(backend, await holder(backend, key)) == 1
    assert await backend.journal(run) == []


@either_kind
async def test_a_waiter_that_lost_to_a_failure_makes_its_call_when_the_run_is_retried(backend, key, is_effect):
    first = await holder(backend, key)
    run = await backend.start("limits/raced", [key, is_effect])
    await until_at_limit(run)
    await run.send_event("go", "fail")
    await backend.until(run, State.FAILED)
    await let_through(backend, first)
    await backend.write(run, "repaired")
    await run.retry()
    await run.result(timeout=PATIENCE)
    assert await backend.journal(run) == ["repaired", "pay"]


async def test_a_cancelled_holder_gives_its_permit_back(backend, key):
    await (await holder(backend, key)).cancel()
    assert await let_through(backend, await holder(backend, key)) == 1


@either_kind
async def test_a_step_that_is_terminated_from_outside_gives_its_permit_back(on_local_cloudflare, key, is_effect):
    backend = on_local_cloudflare
    await backend.terminate((await (await holder(backend, key, is_effect)).status()).instance_id)
    assert await let_through(backend, await holder(backend, key)) == 1


async def test_a_permit_outlasts_its_first_instance_and_comes_back_when_the_last_is_terminated(
    on_local_cloudflare, key
):
    backend = on_local_cloudflare
    run = await backend.start("limits/whole-run", key)
    for _ in range(2):
        await run.send_event("go", "again")
    await backend.until_noted(run, "in", 3)
    waiter = await backend.start("limits/held", [key, False])

    # Once another holder is found to have ended, the coordinator has had the time to look at this one too.
    await backend.terminate((await (await holder(backend, key + "-other")).status()).instance_id)
    await let_through(backend, await holder(backend, key + "-other"))
    await until_at_limit(waiter)
    assert await backend.journal(waiter) == []

    address = RunAddress(run.workflow, (await run.status()).instance_id)
    await backend.terminate((await backend.coordinator.ask(key_of(address), Locate(address))).instance.instance_id)
    assert await let_through(backend, waiter) == 1


async def test_a_cancelled_run_gives_its_workflows_permit_back(backend, key):
    first = await backend.start("limits/whole-run", key)
    await backend.until_at(first)
    await first.cancel()
    assert await let_through(backend, await holder(backend, key)) == 1


@pytest.mark.shares_a_crash
async def test_a_crash_leaks_no_permit_and_leaves_no_waiting_effect_in_doubt(crashable):
    key = uuid.uuid4().hex
    first = await holder(crashable, key, True)
    second = await crashable.start("limits/held", [key, True])
    await until_at_limit(second)
    await crashable.crash()
    assert await let_through(crashable, second) == 1
    assert await first.result(timeout=PATIENCE) == -1
    assert await crashable.journal(first) == ["in", "recover"]


@either_kind
async def test_retry_after_uses_no_attempt_of_a_step_or_its_undo(backend, is_effect):
    run = await backend.start("limits/turned-away", is_effect)
    with pytest.raises(RunFailedError, match="attempt 1"):
        await run.result(timeout=PATIENCE)
    assert await backend.journal(run) == ["call"] * 3 + ["undo"] * 3


async def test_retry_after_holds_back_everyone_at_the_limit(backend, key):
    first = await backend.start("limits/holds-back", key)
    await backend.until_noted(first, "call")
    second = await backend.start("limits/holds-back", key)
    await until_at_limit(second)
    await backend.let_a_control_finish()
    assert await backend.journal(second) == []
    for run in (first, second):
        await run.cancel()


async def test_a_run_holds_its_permit_through_waits_generations_and_undos(backend, key):
    first = await backend.start("limits/whole-run", key)
    await backend.until_at(first)
    second = await backend.start("limits/whole-run", key)
    await until_at_limit(second)
    await first.send_event("go", "again")
    await backend.until_noted(first, "in", 2)
    await first.send_event("go", "fail")
    await backend.until_noted(first, "undo")
    await backend.let_a_control_finish()
    assert await backend.journal(second) == []
    await backend.write(first, "open")
    await second.send_event("go")
    assert await second.result(timeout=PATIENCE) == "done"
    third = await backend.start("limits/whole-run", key)
    await backend.until_at(third)
    assert [step.name for step in (await third.history()).steps] == ["in", "go"]
    await third.send_event("go")


async def test_a_child_that_needs_its_parents_permit_fails(backend, key):
    run = await backend.start("limits/whole-run", key)
    await run.send_event("go", "child")
    with pytest.raises(RunFailedError, match="different limits or keys"):
        await run.result(timeout=PATIENCE)


async def test_only_the_last_of_a_burst_executes_and_the_others_end_as_it_does(backend, key):
    jobs = [[key, 1], [key + "!", 5], [key, 2], [key + "!", -1]]
    runs = [await backend.start("limits/debounced", job) for job in jobs]
    assert [await run.result(timeout=PATIENCE) for run in runs[::2]] == [2, 2]
    for run in runs[1::2]:
        with pytest.raises(RunFailedError, match="It is negative"):
            await run.result(timeout=PATIENCE)
    assert [await backend.journal(run) for run in runs] == [[], [], ["in"], ["in"]]
    if hasattr(backend, "billed_steps"):
        assert [await backend.billed_steps(run) for run in runs[::2]] == [1, 2]
