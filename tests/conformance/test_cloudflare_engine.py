"""The journal, undos and limits on Cloudflare's engine, which tells a run nothing about its past."""

import pytest

from flarestep import State

BOOKED = ["book flight", "book hotel", "book car"]


async def deploy(backend, run, label="deploy"):
    await backend.write(run, label)
    await backend.replay(run)


@pytest.mark.parametrize(("step", "events"), [("effect", 0), ("effect", 2), ("undoable", 2)])
async def test_a_history_that_was_read_only_in_part_lets_no_body_run(on_local_cloudflare, step, events):
    backend = on_local_cloudflare
    run = await backend.start("engine/misread", {"step": step, "events": events})
    await backend.until_at(run)
    await deploy(backend, run)
    assert (await backend.until(run, State.BLOCKED)).blocked_step == "pay"
    await backend.replay(run)  # a later execution must not take the step that was held back for a recorded one
    await backend.until(run, State.BLOCKED)
    await deploy(backend, run, "rollback")
    await run.send_event("go", "done")
    await backend.until(run, State.COMPLETE)
    assert await backend.journal(run) == ["book quote", "book card", "deploy", "rollback"]


async def test_a_sleep_keeps_its_first_deadline_when_its_duration_changes(on_local_cloudflare):
    backend = on_local_cloudflare
    run = await backend.start("engine/naps")
    await backend.until_at(run, "open")
    await deploy(backend, run)
    assert await run.result(timeout=30) == "woke"


async def test_a_history_with_more_results_than_a_replay_keeps_at_hand_is_read_whole(on_cloudflare):
    run = await on_cloudflare.start("engine/large-results")
    assert await on_cloudflare.finish(run) == [800_000] * 4
    assert await on_cloudflare.journal(run) == ["noise"] * 4


@pytest.mark.parametrize("ending", ["fail", "cancel"])
async def test_undos_that_the_local_engine_forgets_at_a_quick_resume_still_run(on_workerd, ending):
    run = await on_workerd.start("engine/between-steps", ending)
    await on_workerd.until_noted(run, "busy")
    await run.pause()
    await on_workerd.until(run, State.PAUSED)
    await run.resume()
    await on_workerd.write(run, "open")
    if ending == "cancel":
        await on_workerd.until_at(run)
        await run.cancel()
    error = (await on_workerd.until(run, State.FAILED if ending == "fail" else State.CANCELLED)).error
    assert error is None or error.undo is None
    undone = [line for line in await on_workerd.journal(run) if line.startswith("unbook")]
    assert undone == ["unbook car"] * (ending == "cancel") + ["unbook hotel", "unbook flight"]


async def test_a_cancel_straight_after_a_resume_runs_every_undo(on_local_cloudflare):
    backend = on_local_cloudflare
    run = await backend.start("engine/many-undos", 40)
    await run.send_event("half")
    await backend.until_at(run)
    await backend.replay(run)
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    assert await backend.journal(run) == [f"undo {number}" for number in reversed(range(40))]


async def test_a_block_is_explained_and_ends_with_a_rollback_though_nothing_new_begins(on_local_cloudflare):
    backend = on_local_cloudflare
    run = await backend.start("engine/renamed")
    await backend.until_at(run)
    await deploy(backend, run)
    (hold,) = (await backend.until(run, State.BLOCKED)).holds
    assert (hold.step, hold.state) == ("room", "diverged")
    assert "hotel" in hold.reason
    await deploy(backend, run, "rollback")
    assert (await backend.until(run, State.WAITING)).holds == ()
    await run.send_event("go", "done")
    assert await run.result(timeout=30) == "done"
    assert await backend.journal(run) == [*BOOKED, "deploy", "rollback"]


@pytest.mark.parametrize("paused", [False, True])
async def test_cancelling_a_blocked_run_undoes_all_that_the_code_reaches(on_local_cloudflare, paused):
    backend = on_local_cloudflare
    run = await backend.start("engine/renamed")
    await backend.until_at(run)
    await deploy(backend, run)
    await backend.until(run, State.BLOCKED)
    if paused:
        await run.pause()
        await backend.until(run, State.PAUSED)
    await run.cancel()
    undo = (await backend.until(run, State.CANCELLED)).error.undo
    assert undo.type == "UndoMissing"
    assert '"car", "hotel"' in undo.message
    assert await backend.journal(run) == [*BOOKED, "deploy", "unbook flight"]


async def test_an_undoable_step_between_attempts_goes_on_after_a_replay(on_local_cloudflare):
    backend = on_local_cloudflare
    run = await backend.start("engine/retrying")
    await backend.until_at(run, "seat")
    await deploy(backend, run, "open")
    await backend.until_at(run)
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    lines = await backend.journal(run)
    tries = [line for line in lines if line.startswith("try")]
    assert (tries, lines[-2:]) == ([f"try {n + 1}" for n in range(len(tries))], ["unseat", "unbook flight"])


async def test_the_cpu_limit_is_a_crash_in_a_body_and_in_workflow_code(on_local_cloudflare):
    backend = on_local_cloudflare
    run = await backend.start("engine/out-of-cpu")
    await run.send_event("go", 7)
    assert await run.result(timeout=30) == ["crunched", 7]
    assert await backend.journal(run) == ["book flight", "crunch", "crunch", "limit", "book hotel"]


async def test_keys_and_children_outlast_a_replay_and_a_restart(on_local_cloudflare):
    backend = on_local_cloudflare
    run = await backend.start("engine/keys")
    first = await backend.finish(run)
    await run.restart()
    assert await backend.finish(run) == first
    assert first[1]


async def test_a_step_may_have_a_longer_timeout_than_cloudflare_allows(on_local_cloudflare):
    backend = on_local_cloudflare
    run = await backend.start("engine/long-step")
    await backend.until_noted(run, "began")
    await backend.write(run, "open")
    assert await run.result(timeout=30) == 1


async def test_a_steps_validator_is_built_when_the_worker_is_imported(on_workerd):
    assert await (await on_workerd.start("engine/prepared")).result(timeout=60) is True
