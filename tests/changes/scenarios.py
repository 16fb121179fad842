"""What must come of each change in `releases.py`. A scenario deploys the new release, and then perhaps the old."""

from contextlib import suppress
from functools import partial

import pytest

from flarestep import Done, Keep, NotDone, SendError, State
from tests.changes.deploys import NEW, OLD
from tests.conformance.backends import PATIENCE, eventually

SCENARIOS = {}
MONTHS = [f"pay {month}" for month in range(1, 9)]


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


async def at_rest(backend, name, at="go"):
    run = await backend.start(name)
    await backend.until_at(run, at)
    return run


async def money(backend, run):
    return [line for line in await backend.journal(run) if line.startswith(("pay", "refund"))]


async def deploy_and_wake(backend, run):
    await backend.deploy(NEW)
    if not backend.is_cloudflare:
        await run.resume()


async def roll_back(backend, run):
    await backend.deploy(OLD)
    if backend.is_cloudflare:  # rather than wait for its next look; self-hosted, other code is enough
        with suppress(SendError):  # the restart may have healed it, and it has ended
            await run.resume()


async def money_after_a_whole_cancel(backend, run, release):
    await backend.deploy(release)
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    return await money(backend, run)


async def finish(run, event=None):
    await run.send_event("go", event)
    await eventually(lambda: _is_unblocked(run), lambda: "the run to heal")
    return await run.result(timeout=PATIENCE)


async def _is_unblocked(run):
    return (await run.status()).state is not State.BLOCKED


async def hold_of(backend, run):
    (hold,) = (await backend.until(run, State.BLOCKED)).holds
    return hold


async def goes_on(backend, name, journal, result=None, at="go"):
    run = await at_rest(backend, name, at)
    await deploy_and_wake(backend, run)
    await run.send_event("go")
    assert await run.result(timeout=PATIENCE) == result
    assert await backend.journal(run) == journal


async def blocks(backend, name, state, words, paid, at="go", *, wakes=False, result=None):
    """It blocks before any effect, with nothing undone, and after a rollback it ends as if nothing had happened."""
    run = await at_rest(backend, name, at)
    if name == "renamed-beside-wait":
        await backend.until_noted(run, "pay card")
        await eventually(lambda: _has_ended(run, "charge"), lambda: "the charge to be stored")
    before = await money(backend, run)
    await deploy_and_wake(backend, run)
    if wakes:
        await run.send_event("go")
    hold = await hold_of(backend, run)
    assert hold.state == state
    assert [word for word in words if word not in hold.reason] == [], hold.reason
    assert await money(backend, run) == before
    await roll_back(backend, run)
    if wakes:
        await eventually(lambda: _is_unblocked(run), lambda: "the run to heal")
    assert await (run.result(timeout=PATIENCE) if wakes else finish(run)) == result
    assert await money(backend, run) == paid


async def _has_ended(run, name):
    return any(step.name == name and step.state == "complete" for step in (await run.history()).steps)


for name, *expected in [
    ("fewer-attempts", ["try", "try", "try", "pay card"]),
    ("more-attempts", ["try", "try", "pay fallback"]),
    ("recover-removed", ["pay card"], "found"),
    ("run-retry-removed", ["pay card", "try", "try"]),
    ("sleeps-changed", ["pay card", "pay end"], None, "race/event/go"),
    (
        "plain-steps-edited",
        ["look first", "look second", "look dropped", "pay card", "look last", "look added", "pay end"],
    ),
    ("lone-argument", ["pay 500"], "receipt 500"),
    ("added-argument", MONTHS),
    ("added-field", MONTHS),
    ("new-prompt", MONTHS),
    ("dropped-field", ["pay 500"]),
    ("patched-branches", ["pay a", "pay b", "pay fee c", "pay c"], None, "items/1/go"),
]:
    SCENARIOS[name] = partial(lambda name, expected, backend: goes_on(backend, name, *expected), name, expected)

CARD, BOTH = ["pay card"], ["pay ann", "pay bob"]
for name, state, words, paid, options in [
    ("renamed", "diverged", ['side effect "payment"', 'side effect "charge"'], CARD, {}),
    ("renamed-beside-wait", "diverged", ['"payment"', '"charge"'], CARD, {}),
    ("unguarded-fee", "diverged", ['"fee"', '"charge"'], MONTHS, {}),
    ("added-sleep", "diverged", ['sleep "notice"'], MONTHS, {}),
    ("renamed-sleep", "diverged", ['sleep "period"', 'sleep "month"'], MONTHS, {}),
    ("shifted", "arguments", ['"charge"', "argument 1"], BOTH, {}),
    ("shifted-look-up", "arguments", ['"account'], ["pay ANN", "pay BOB"], {}),
    ("shifted-lambda", "arguments", ["person"], BOTH, {}),
    ("shifted-partial", "arguments", ["what"], BOTH, {}),
    ("shifted-map", "arguments", ['"people/0/charge"'], BOTH, {"at": "people/1/go"}),
    ("branch-in-front", "diverged", ['"both/1/charge"', '"both/0/charge"'], CARD, {}),
    ("added-approval", "diverged", ['wait "approval"', '"charge"'], CARD, {}),
    ("typo-before", "bug", ["NameError", "amuont"], MONTHS, {}),
    ("typo-after", "bug", ["NameError", "amuont"], MONTHS, {"wakes": True}),
    ("typo-in-step", "bug", ["NameError", "amuont"], MONTHS, {"wakes": True}),
    ("typo-in-race", "bug", ["NameError"], CARD, {"at": "race/event/go", "result": "event"}),
    ("renamed-error", "diverged", ["Declined", '"charge"'], ["pay fallback"], {}),
    ("renamed-field", "undecodable", ["cents", "amount"], ["pay 500"], {}),
]:
    SCENARIOS[name] = partial(blocks, name=name, state=state, words=words, paid=paid, **options)


@scenario
async def an_operators_answer_stands_when_recover_is_added(backend):
    run = await backend.start("recover-added")
    await hold_of(backend, run)
    await run.resolve("card", Done("by hand"))
    await backend.until_at(run)
    await deploy_and_wake(backend, run)
    assert await finish(run) == "by hand"
    assert await backend.journal(run) == ["pay card"]


@scenario
async def resuming_asks_a_recover_that_was_added(backend):
    run = await backend.start("recover-added")
    await hold_of(backend, run)
    await backend.deploy(NEW)
    await run.resume()
    await backend.until_noted(run, "recover")


@scenario
async def a_skipped_event_stays_skipped(backend):
    run = await backend.start("model-widened")
    await run.send_event("amount", "many")
    await backend.until_at(run, "amount@next2")
    await run.send_event("amount", 5)
    await backend.until_at(run)
    await deploy_and_wake(backend, run)
    assert await finish(run) == 5
    assert await money(backend, run) == ["pay 5"]


@scenario
async def a_patched_fee_starts_with_the_next_month(backend):
    run = await at_rest(backend, "patched-fee")
    await deploy_and_wake(backend, run)
    await run.send_event("go")
    await backend.until_at(run, "end")
    await backend.replay(run)
    await run.send_event("end")
    await run.result(timeout=PATIENCE)
    assert await money(backend, run) == [*MONTHS[:6], "pay fee 7", "pay 7", "pay fee 8", "pay 8"]
    assert [step.name for step in (await run.history()).steps if "@patch" in step.name] == ["fee@patch7"]


@scenario
async def an_order_is_not_given_the_result_of_another(backend):
    run = await backend.start("skips-an-order")
    await run.send_event("go", "A")
    await run.send_event("go", "B")
    await backend.until_at(run, "go#3")
    await backend.deploy(NEW)
    await run.send_event("go", "C")
    assert (await hold_of(backend, run)).step == "check#2"
    await roll_back(backend, run)
    await finish(run)
    assert await money(backend, run) == ["pay A", "pay B", "pay C"]


@scenario
async def a_typo_on_a_childs_first_line_blocks_the_child(backend):
    run = await at_rest(backend, "typo-in-child")
    await backend.deploy(NEW)
    await run.send_event("go")

    async def children():
        return [line.removeprefix("child ") for line in await backend.journal(run) if line.startswith("child ")]

    child = backend.client.get("typo-child", (await eventually(children, lambda: "the child"))[0])
    backend.runs.append(child)
    assert (await hold_of(backend, child)).state == "bug"
    await roll_back(backend, child)
    await run.result(timeout=PATIENCE)
    assert await money(backend, run) == CARD


async def blocked_without_an_undo(backend):
    run = await at_rest(backend, "undo-removed")
    await backend.deploy(NEW)
    await run.send_event("go")
    hold = await hold_of(backend, run)
    assert (hold.step, hold.state) == ("hotel", "undo")
    assert await money(backend, run) == ["pay card", "pay hotel"]
    return run


@scenario
async def a_removed_undo_blocks_the_failure_until_it_is_back(backend):
    run = await blocked_without_an_undo(backend)
    await roll_back(backend, run)
    assert (await backend.until(run, State.FAILED)).error.undo is None
    assert (await money(backend, run))[2:] == ["refund receipt hotel", "refund receipt card"]


@scenario
async def or_until_an_operator_waives_it(backend):
    run = await blocked_without_an_undo(backend)
    await run.resolve("hotel", Keep())
    assert (await backend.until(run, State.FAILED)).error.undo is None
    assert (await money(backend, run))[2:] == ["refund receipt card"]


@scenario
async def a_uuid_is_not_handed_to_another(backend):
    run = await at_rest(backend, "added-uuid")
    await deploy_and_wake(backend, run)
    assert (await hold_of(backend, run)).state == "diverged"
    await roll_back(backend, run)
    await finish(run)
    before, after = await backend.journal(run)
    assert before == after


@scenario
async def a_run_whose_workflow_is_gone_says_so(backend):
    run = await at_rest(backend, "old-name")
    await deploy_and_wake(backend, run)
    if backend.is_cloudflare:
        assert "Unknown workflow: old-name" in (await hold_of(backend, run)).reason
    else:
        await eventually(lambda: _is_unserved(run), lambda: "the status to say that no worker has it")
    await roll_back(backend, run)
    await finish(run)
    assert await money(backend, run) == CARD


async def _is_unserved(run):
    return (await run.status()).unserved


# An operator's answers.


async def answered(backend, name, *answers):
    run = await at_rest(backend, name)
    await deploy_and_wake(backend, run)
    for step, answer in answers:
        await eventually(partial(_is_blocked_at, run, step), lambda step=step: f"a block at {step}")
        await run.resolve(step, answer)
    await eventually(lambda: _is_unblocked(run), lambda: "the answer to be taken")
    await backend.replay(run)
    await finish(run)
    return await money(backend, run)


async def _is_blocked_at(run, step):
    return (await run.status()).blocked_step == step


@scenario
async def a_renamed_step_can_keep_its_results(backend):
    assert await answered(backend, "renamed-sleep", ("period", Keep())) == MONTHS


@scenario
async def a_new_step_can_be_done_or_run_and_moves_no_frontier(backend):
    done = [(f"fee#{month}", Done("waived")) for month in range(2, 7)]
    paid = await answered(backend, "unguarded-fee", ("fee", NotDone()), *done)
    assert paid == [*MONTHS[:6], "pay fee 1", "pay fee 7", "pay 7", "pay fee 8", "pay 8"]


@scenario
async def shifted_items_can_be_answered_one_by_one(backend):
    answers = ("charge", NotDone()), ("charge#2", Done("ann's")), ("charge#3", Done("bob's"))
    assert await answered(backend, "shifted", *answers) == [*BOTH, "pay cy"]


@scenario
async def an_answer_that_does_not_apply_is_refused_and_cancel_undoes_what_it_can(backend):
    run = await at_rest(backend, "typo-after")
    await backend.deploy(NEW)
    await run.send_event("go")
    hold = await hold_of(backend, run)
    with pytest.raises(SendError, match="cannot take Done"):
        await run.resolve(hold.step, Done(1))
    await run.cancel()
    await backend.until(run, State.CANCELLED)
    assert (await money(backend, run))[6:] == [f"refund receipt {month}" for month in range(6, 0, -1)]


@scenario
async def a_cancel_reaches_the_undos_beyond_an_added_step(backend):
    run = await at_rest(backend, "plain-steps-edited")
    lines = await money_after_a_whole_cancel(backend, run, NEW)
    assert lines == ["pay card", "refund receipt card"]


@scenario
async def a_cancel_reaches_the_undos_beyond_a_step_that_was_added_to_an_open_race(backend):
    run = await at_rest(backend, "step-added-in-race", "race/work/go")
    lines = await money_after_a_whole_cancel(backend, run, NEW)
    assert lines == ["pay card", "refund receipt card"]


@scenario
async def a_cancel_undoes_every_item_that_began_before_the_concurrency_was_lowered(backend):
    run = await backend.start("concurrency-lowered")

    async def are_both_asleep():
        return sum(step.kind == "sleep" for step in (await run.history()).steps) == 2

    await eventually(are_both_asleep, lambda: "both items to sleep")
    lines = await money_after_a_whole_cancel(backend, run, NEW)
    assert sorted(lines) == ["pay 1", "pay 2", "refund receipt 1", "refund receipt 2"]


@scenario
async def a_cancel_after_a_rollback_reaches_the_undos_beyond_a_step_that_was_left_unfinished(backend):
    run = await backend.start("failing-step-dropped")
    await backend.until_noted(run, "try")
    await deploy_and_wake(backend, run)
    await backend.until_at(run)
    lines = await money_after_a_whole_cancel(backend, run, OLD)
    assert lines == ["pay card", "refund receipt card"]


@scenario
async def a_cancel_gives_no_undo_other_arguments_than_its_step_had(backend):
    run = await at_rest(backend, "lone-argument-undone")
    await deploy_and_wake(backend, run)
    await run.cancel()
    undo = (await backend.until(run, State.CANCELLED)).error.undo
    assert (undo.type, undo.step) == ("UndoMissing", "charge")
    assert await money(backend, run) == ["pay hotel", "pay 500", "refund receipt hotel"]


# With no change of code. The deploy only forces a replay in another process.


@scenario
async def a_stored_set_keeps_its_order(backend):
    run = await at_rest(backend, "set")
    await deploy_and_wake(backend, run)
    await finish(run)
    paid = await money(backend, run)
    assert len(paid) == len(set(paid)) == 8


async def never_pays_twice(backend, name):
    run = await at_rest(backend, name)
    before = await money(backend, run)
    await deploy_and_wake(backend, run)
    await run.send_event("go")

    async def has_settled():
        return (await run.status()).settled

    await eventually(has_settled, lambda: "a block or the end")
    assert await money(backend, run) == before
    return await run.status()


@scenario
async def two_tasks_that_share_a_list_block(backend):
    assert "not deterministic" in (await never_pays_twice(backend, "shared-list")).holds[0].reason


@scenario
async def a_choice_by_which_task_ends_first_blocks(backend):
    status = await never_pays_twice(backend, "first-of-two")
    assert "not deterministic" in status.holds[0].reason


async def handler_and_retry(backend, name):
    run = await backend.start(name)
    if not name.endswith("-rerun"):
        await backend.until(run, State.FAILED)
        await run.retry()
    await backend.until_at(run)
    await deploy_and_wake(backend, run)
    await finish(run)
    assert await money(backend, run) == ["pay sorry", "pay close", "pay real"]
    keys = [line for line in await backend.journal(run) if line.startswith("key")]
    assert len(keys) == len(set(keys))


for name in ("handler-charges-rerun", "handler-calls-rerun"):
    SCENARIOS[name] = partial(handler_and_retry, name=name)
SELF_HOSTED_ONLY = {name: partial(handler_and_retry, name=name) for name in ("handler-charges", "handler-calls")}


@scenario
async def what_a_handler_did_before_a_retry_is_still_undone(backend):
    run = await at_rest(backend, "handler-undo")
    await deploy_and_wake(backend, run)
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    assert (await money(backend, run))[3:] == ["refund receipt real", "refund receipt sorry"]


@scenario
async def a_retry_reopens_a_race_that_its_winner_ended_by_failing(backend):
    run = await backend.start("billing")
    await backend.until_at(run, "@rerun1", or_past=True)
    await run.send_event("cancel")
    assert await run.result(timeout=PATIENCE) == "cancel"
    assert await money(backend, run) == []


@scenario
async def a_sleep_or_a_wait_may_last_over_a_year(backend):
    run = await at_rest(backend, "leap-year", "race/wait/go")
    await deploy_and_wake(backend, run)
    assert await finish(run) == "wait"
    assert await money(backend, run) == CARD
