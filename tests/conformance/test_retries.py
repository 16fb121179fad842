"""An operator's `retry()`."""

import asyncio

import pytest

from flarestep import SendError, State
from tests.conformance.backends import PATIENCE


def shipments(lines):
    return [line for line in lines if line.startswith("ship ")]


async def fail(backend, run):
    await backend.write(run, "let")
    assert (await backend.until(run, State.FAILED)).error.message == "The warehouse is closed."


async def repair(backend, run):
    await backend.write(run, "repaired")
    await run.retry()


async def fail_beside_effects(backend):
    run = await backend.start("retries/beside-effects")
    await backend.until_noted(run, "receipt")
    await fail(backend, run)
    return run


async def test_a_retry_repeats_no_effect_of_another_branch_and_keeps_the_provider_key(backend):
    run = await fail_beside_effects(backend)
    await run.retry()
    await fail(backend, run)
    await repair(backend, run)
    assert await backend.finish(run) == ["shipped", "billed"]
    lines = await backend.journal(run)
    assert [lines.count(line) for line in ("charge", "receipt", "thank", "unship")] == [1, 1, 1, 0]
    assert (len(shipments(lines)), len(set(shipments(lines)))) == (3, 1)
    steps = (await run.history()).steps
    assert [step.name[:6] for step in steps if step.name.startswith("@") or step.kind == "undo"] == ["@retry"] * 2


async def test_retries_that_race_come_to_one(backend):
    run = await fail_beside_effects(backend)
    await backend.write(run, "repaired")
    outcomes = await asyncio.gather(*(run.retry() for _ in range(6)), return_exceptions=True)
    assert None in outcomes
    assert all(outcome is None or "has not failed" in str(outcome) for outcome in outcomes), outcomes
    await backend.until_at(run)
    with pytest.raises(SendError, match="has not failed"):
        await run.retry()
    await run.send_event("go")
    await run.result(timeout=PATIENCE)
    lines = await backend.journal(run)
    assert [lines.count("charge"), lines.count("receipt"), lines.count("thank"), len(shipments(lines))] == [1, 1, 1, 2]


async def test_restarts_of_a_failed_run_that_race_charge_once(backend):
    run = await backend.start("retries/stuck-before-a-charge", "failed")
    await backend.until(run, State.FAILED)
    await backend.write(run, "repaired")
    outcomes = await asyncio.gather(*(run.restart() for _ in range(3)), return_exceptions=True)
    assert None in outcomes
    assert all(outcome is None or outcome.status_code == 409 for outcome in outcomes), outcomes
    await backend.until_at(run)
    await run.send_event("go")
    await run.result(timeout=PATIENCE)
    assert (await backend.journal(run)).count("charge") == 1


async def test_a_cancel_after_a_retry_undoes_the_step_that_has_now_succeeded(backend):
    run = await fail_beside_effects(backend)
    await repair(backend, run)
    await backend.until_at(run)
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    assert (await backend.journal(run)).count("unship") == 1


async def test_events_that_no_wait_had_taken_outlast_two_retries_in_their_order(backend):
    run = await backend.start("retries/mail")
    await run.send_event("shop.review", "good")
    for number in (1, 2, 3):
        await run.send_event("job", number)
    await fail(backend, run)
    await repair(backend, run)
    await fail(backend, run)
    await repair(backend, run)
    await run.send_event("job", 4)
    assert await backend.finish(run) == [1, 2, 3, 4, "good"]
    waits = [(step.name, step.state) for step in (await run.history()).steps if step.kind == "wait"]
    assert waits == [(name, "complete") for name in ("job", "job#2", "job#3", "job#4", "shop.review", "go")]


@pytest.mark.shares_a_crash
async def test_a_failed_run_and_a_retried_one_outlast_a_kill(crashable):
    failed, retried = await fail_beside_effects(crashable), await fail_beside_effects(crashable)
    await repair(crashable, retried)
    await crashable.until_at(retried)
    await crashable.crash()
    await repair(crashable, failed)
    for run in (failed, retried):
        await run.send_event("go")
        await run.result(timeout=PATIENCE)
        lines = await crashable.journal(run)
        assert [lines.count("charge"), lines.count("thank"), len(shipments(lines))] == [1, 1, 2]


async def test_a_sleep_and_a_wait_beside_the_failure_go_on_after_the_retry(backend):
    run = await backend.start("retries/beside-timers")
    await backend.until_at(run, "cooling off")
    await fail(backend, run)
    await repair(backend, run)
    await backend.until_at(run)
    await run.send_event("job", 7)
    await backend.until_noted(run, "heard 7")
    await backend.until_at(run, "cooling off")
    assert "woke" not in await backend.journal(run)
    await run.cancel()


@pytest.mark.parametrize("concurrent", [False, True])
async def test_a_wait_that_timed_out_waits_again(backend, concurrent):
    run = await backend.start("retries/missed", concurrent)
    assert (await backend.until(run, State.FAILED)).error.type == "EventTimeoutError"
    await repair(backend, run)
    await run.send_event("job", 7)
    assert await run.result(timeout=PATIENCE) == 7


async def fail_and_retry_a_family(backend):
    run = await backend.start("retries/family", 2)
    await fail(backend, run)
    await repair(backend, run)
    (name,) = (line for line in await backend.journal(run) if line.startswith("leaf "))
    leaf = backend.client.get(run.workflow, name.removeprefix("leaf "))
    await backend.until_noted(run, shipments(await backend.journal(run))[0], 2)
    await backend.until_at(leaf)
    return run, leaf


async def test_retrying_a_parent_retries_the_descendant_that_failed_it(backend):
    run, leaf = await fail_and_retry_a_family(backend)
    await leaf.send_event("go")
    assert await run.result(timeout=PATIENCE) == "shipped"
    lines = await backend.journal(run)
    assert (lines.count("charge"), len(shipments(lines))) == (3, 2)


async def test_cancelling_a_retried_parent_cancels_the_child_that_it_retried(backend):
    run, leaf = await fail_and_retry_a_family(backend)
    await run.cancel()
    await backend.until(leaf, State.CANCELLED)
    assert (await backend.until(run, State.CANCELLED)).error is None


async def test_a_later_generation_is_retried_with_the_events_that_came_before_and_after_its_failure(backend):
    run = await backend.start("retries/chat", [])
    for message in ("a", "b", "ship", "c"):
        await run.send_event("message", message, id=message)
    await fail(backend, run)
    await backend.client.send_or_start("retries/chat", [], "message", "d", id=run.id)
    await repair(backend, run)
    await run.send_event("message", "bye")
    assert await run.result(timeout=PATIENCE) == ["a", "b", "ship", "c", "d"]
