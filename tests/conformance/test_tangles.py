import asyncio

import pytest

from flarestep import Done, Keep, NotDone, State
from tests.conformance.backends import eventually


async def test_a_loser_that_began_with_a_parallel_starts_no_step_on_replay(backend):
    run = await backend.start("tangles/loser-after-parallel")
    await backend.until_noted(run, "fraud")
    await run.send_event("stop")
    await backend.until_at(run)
    await backend.write(run, "open")
    await backend.finish(run)
    assert await backend.journal(run) == ["fraud", "mail", "open"]


async def test_a_loser_whose_effect_did_not_happen_does_not_fire_it_again(backend):
    run = await backend.start("tangles/loser-in-doubt")
    await backend.until_noted(run, "fire")
    await run.send_event("stop")
    assert await backend.finish(run) == "stop"
    assert await backend.journal(run) == ["fire", "lost"]


async def test_no_fallback_runs_while_a_losers_effect_is_in_doubt_on_replay_either(backend):
    run = await backend.start("tangles/fallback")
    await backend.until(run, State.BLOCKED)
    await run.send_event("stop")
    await backend.until_passed(run)
    await backend.replay_to_milestone(run)
    await backend.let_a_control_finish()
    await backend.until(run, State.BLOCKED)
    assert "fallback" not in await backend.journal(run)
    await run.resolve("race/pay/charge", Done(None))
    await backend.until_noted(run, "fallback")


async def test_one_items_doubt_does_not_hide_the_undos_of_anothers_handler(backend):
    run = await backend.start("tangles/doubt-in-map")
    await backend.until_passed(run)
    await backend.until(run, State.BLOCKED)
    await backend.replay_to_milestone(run)
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    assert (await backend.journal(run))[-2:] == ["undo backup", "undo reserve"]


async def test_a_task_that_its_group_cancelled_does_not_come_back_on_replay(backend):
    run = await backend.start("tangles/group", True)
    await backend.until_at(run)
    await asyncio.sleep(1.7)  # past the end of the cancelled task's sleep
    await backend.finish(run)
    assert await backend.journal(run) == ["check", "reject"]


async def test_such_a_task_goes_on_once_a_retry_has_mended_the_failure(backend):
    run = await backend.start("tangles/group", False)
    await backend.finish(run)
    assert await backend.journal(run) == ["check", "check", "charge"]


async def check_both_reports(backend, run):
    assert await backend.finish(run) == "paid"
    await backend.until_noted(run, "mail sent paid")
    kinds = ("status", "ledger", "audit", "mail sent")
    lines = [line for line in await backend.journal(run) if line.startswith(kinds)]
    assert sorted(lines) == sorted(f"{kind} {text}" for kind in kinds for text in ("failed", "paid"))


async def test_after_a_run_retry_no_step_gets_the_result_of_its_namesake_in_a_handler(backend):
    await check_both_reports(backend, await backend.start("tangles/handled-and-rerun"))


async def test_nor_after_an_operators_retry(backend):
    run = await backend.start("tangles/handled")
    await backend.until(run, State.FAILED)
    await backend.write(run, "repaired")
    await run.retry()
    await check_both_reports(backend, run)


async def test_a_run_retry_repeats_no_effect_child_or_key_of_a_finally_block(backend):
    run = await backend.start("tangles/finally")
    await run.result(timeout=60)
    lines = await backend.journal(run)
    assert [lines.count(line) for line in ("work", "fee", "mail sent", "mail called")] == [2, 1, 1, 1]
    assert len({line for line in lines if line.startswith("release")}) == 1


async def test_a_losers_sleep_does_not_admit_a_step_of_the_same_name(backend):
    run = await backend.start("tangles/sleep-then-namesake")
    assert await backend.finish(run) == "quit"
    assert await backend.journal(run) == ["quit"]


async def test_a_handler_that_two_failures_reach_fires_its_effect_once(backend):
    run = await backend.start("tangles/one-handler")
    await run.result(timeout=30)
    assert await backend.journal(run) == ["a", "credit", "a", "b", "b"]


@pytest.mark.parametrize("how", ["except", "return_exceptions", "map", "wait"])
async def test_a_retry_gets_past_the_handler_of_another_tasks_error(backend, how):
    run = await backend.start("tangles/handler-in-tasks", how)
    await run.result(timeout=30)
    assert sorted(await backend.journal(run)) == ["buyer", "charge", "charge", "seller", "ship"]


async def bills_of(backend, run):
    await run.result(timeout=30)
    return [line.removeprefix("bill ") for line in await backend.journal(run) if line.startswith("bill")]


@pytest.mark.parametrize(
    ("how", "answer", "bills"),
    [
        ("together", Keep(), ["bc"]),
        ("together", NotDone(), ["bc", "abc"]),
        ("with a fee", Keep(), ["bc", "fee"]),
        ("afterwards", NotDone(), ["b", "c", "a"]),
        ("at once", NotDone(), ["b", "c", "a"]),
    ],
)
async def test_a_retry_does_not_bill_for_the_whole_after_a_part_unless_it_is_told_to(backend, how, answer, bills):
    run = await backend.start("tangles/bill-the-rest", how)
    (hold,) = (await backend.until(run, State.BLOCKED)).holds
    assert (hold.step, hold.state) == ("bill", "arguments")
    await run.resolve("bill", answer)
    assert await bills_of(backend, run) == bills


async def test_nor_for_an_item_after_its_substitute(backend):
    run = await backend.start("tangles/bill-the-substitute")
    assert (await backend.until(run, State.BLOCKED)).blocked_step == "bill"
    await run.resolve("bill", Keep())
    assert await bills_of(backend, run) == ["b"]


async def test_a_retry_bills_each_item_of_a_map_once_unasked(backend):
    assert await bills_of(backend, await backend.start("tangles/bill-in-a-map")) == ["b", "c", "a"]


async def test_a_parallel_that_outlives_its_losing_branch_is_cancelled_and_does_not_fail(backend):
    run = await backend.start("tangles/parallel-left-by-a-loser")
    assert await run.result(timeout=30) is True
    assert await backend.journal(run) == []


async def test_a_cancel_does_not_try_a_step_again_for_the_sake_of_another_tasks_undo(backend):
    run = await backend.start("tangles/backing-off-beside-a-charge")
    await backend.until_at(run)
    await backend.replay(run)
    early = ["reserve a"] * backend.resume_cuts_a_retry_delay
    await backend.until_noted(run, "reserve a", 1 + len(early))
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    assert await backend.journal(run) == ["reserve a", "charge", *early, "undo charge"]


async def test_a_deploy_that_takes_a_step_out_of_a_handler_does_not_repeat_it(backend):
    run = await backend.start("tangles/handler-removed")
    await backend.until_at(run)
    await backend.write(run, "deploy")
    await backend.finish(run)
    assert await backend.journal(run) == ["declined", "backup", "deploy"]


@pytest.mark.parametrize("name", ["tangles/declined-beside-flaky", "tangles/declined-leg"])
async def test_a_run_retry_does_not_fire_a_declined_charge_again(backend, name):
    run = await backend.start(name)
    assert (await backend.until(run, State.FAILED)).error.type == "ValueError"
    assert await backend.journal(run) == ["declined"]


@pytest.mark.parametrize("junk_first", [False, True])
async def test_a_retried_wait_has_its_whole_timeout_and_skips_an_invalid_event(backend, junk_first):
    run = await backend.start("tangles/number")
    if junk_first:
        await run.send_event("number", "junk")

    async def is_retried():
        return any(step.name.endswith("@again1") for step in (await run.history()).steps)

    await eventually(is_retried, lambda: "the retry")
    if not junk_first:
        await run.send_event("number", "junk")
    await run.send_event("number", 7)
    assert await run.result(timeout=30) == 7


async def test_an_event_that_a_race_took_and_that_no_longer_fits_blocks_the_run(backend):
    run = await backend.start("tangles/remodelled-in-race")
    await run.send_event("answer", "yes")
    await backend.until_at(run)
    await backend.write(run, "deploy")
    await backend.replay(run)
    assert (await backend.until(run, State.BLOCKED)).blocked_step == "race/answer/answer"


@pytest.mark.parametrize("rival", ["effect", "step"])
async def test_a_failure_waits_for_what_is_under_way_in_scopes_with_long_names(backend, rival):
    run = await backend.start("tangles/long-names", rival)
    await run.result(timeout=30)
    assert await backend.journal(run) == ["begun", "declined", "settled", "fallback"]
