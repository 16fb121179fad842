from itertools import pairwise

import pytest

from flarestep import RunFailedError, SendError, State


@pytest.mark.parametrize("message", ["", "two\nlines: here"])
async def test_a_non_retryable_error_arrives_as_itself_once_and_on_replay(backend, message):
    run = await backend.start("failures/caught", message)
    assert await backend.finish(run) == ["CardDeclined", message, 51]
    assert await backend.journal(run) == ["declined"]


async def test_a_failed_run_gives_the_type_the_message_and_the_step(backend):
    run = await backend.start("failures/uncaught")
    with pytest.raises(RunFailedError, match=r'Step "charge" failed: CardDeclined: Insufficient funds') as raised:
        await run.result(timeout=30)
    status = raised.value.status
    assert status.state is State.FAILED
    error = status.error
    assert (error.type, error.message, error.step) == ("CardDeclined", "Insufficient funds\nCall your bank", "charge")
    assert error.attributes == {"code": 51}


async def test_a_bug_in_workflow_code_fails_the_run_with_its_traceback(backend):
    error = (await backend.until(await backend.start("failures/bug"), State.FAILED)).error
    assert (error.type, error.step) == ("ZeroDivisionError", None)
    assert "1 / 0" in error.traceback


@pytest.mark.parametrize(("attempts", "delay"), [(1, 0), (3, 0), (3, 0.0155)])
async def test_attempts_counts_executions_and_the_failure_is_recorded(backend, attempts, delay):
    run = await backend.start("failures/flaky", {"attempts": attempts, "delay": delay, "succeeds": 9})
    assert await backend.finish(run) == ["ConnectionError", f"attempt {attempts}", "call", attempts, True]
    assert await backend.journal(run) == ["try"] * attempts


async def test_a_retry_delay_and_the_count_outlive_a_replay(backend):
    run = await backend.start("failures/flaky", {"attempts": 3, "delay": 1.5, "succeeds": 3})
    await backend.until_at(run, "call")
    assert (await run.history()).steps[0].error.type == "ConnectionError"
    await backend.replay(run)
    assert await backend.finish(run) == 3
    assert await backend.journal(run) == ["try"] * 3


async def test_delays_grow_by_the_multiplier_up_to_the_cap(backend):
    run = await backend.start("failures/backoff")
    await backend.until(run, State.FAILED)
    gaps = [b - a for a, b in pairwise(float(line.removeprefix("at ")) for line in await backend.journal(run))]
    assert len(gaps) == 3
    assert all(gap >= wanted - 0.02 for gap, wanted in zip(gaps, (0.03, 0.6, 0.7), strict=True))
    assert gaps[2] < 10  # it would be 12 without the cap


async def test_a_timeout_cancels_the_body_and_counts_as_an_attempt(backend):
    run = await backend.start("failures/timeout")
    error = (await backend.until(run, State.FAILED)).error
    assert (error.type, error.step, error.attempts) == ("TimeoutError", "hang", 2)
    assert await backend.journal(run) == ["cancelled"] * 2


async def test_a_run_retry_repeats_only_the_failure(backend):
    run = await backend.start("failures/rerun", 3)
    assert await backend.finish(run) == "shipped"
    assert await backend.journal(run) == ["paid", "ship", "ship", "ship"]


async def test_undo_starts_after_the_last_run_retry(backend):
    run = await backend.start("failures/rerun", 4)
    assert (await backend.until(run, State.FAILED)).error.step == "ship"
    assert await backend.journal(run) == ["paid", "ship", "ship", "ship", "refund"]


async def test_a_dead_letter_is_listed(self_hosted):
    run = await self_hosted.start("failures/dead")
    await self_hosted.until(run, State.FAILED)
    assert [status.id async for status in self_hosted.client.runs(state="failed")] == [run.id]


async def test_a_dead_letter_is_retried_with_its_other_steps_kept(backend):
    run = await backend.start("failures/dead")
    await backend.until(run, State.FAILED)
    await backend.write(run, "repaired")
    await run.retry()
    assert await run.result(timeout=30) == "mended"
    assert await backend.journal(run) == ["paid", "declined", "broken", "repaired", "broken"]
    with pytest.raises(SendError, match="has not failed"):
        await run.retry()


async def test_an_undone_run_refuses_a_retry(backend):
    run = await backend.start("failures/rerun", 4)
    await backend.until(run, State.FAILED)
    with pytest.raises(SendError, match="has been undone"):
        await run.retry()


@pytest.mark.parametrize("how", ["exit", "interrupt", "cancel"])
async def test_an_error_that_is_no_exception_fails_its_step_and_nothing_else(backend, how):
    error = (await backend.until(await backend.start("failures/exit", how), State.FAILED)).error
    assert (error.type, error.step) == ("RuntimeError", "body")


async def test_a_task_group_cancels_a_sibling_at_the_same_point_on_replay(backend):
    run = await backend.start("failures/group")
    await backend.finish(run)
    assert await backend.journal(run) == ["declined", "second", "handler"]
