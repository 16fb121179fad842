import time

import pytest

from flarestep import Done, NotDone, SendError, State, StepBlockedError
from tests.conformance.backends import eventually


async def story(backend, run):
    """The journal without its keys, of which there must be only one."""
    lines = await backend.journal(run)
    assert len({line for line in lines if line.startswith("key ")}) <= 1
    return [line for line in lines if not line.startswith("key ") and line != "reserve"]


@pytest.mark.parametrize(
    ("firings", "outcome", "expected"),
    [
        (["ok"], "receipt", ["fire", "charged"]),
        (["decline"], "CardDeclined", ["fire", "handler"]),
        (["lose reply"], "found", ["fire", "charged", "recover"]),
        (["unstorable"], "found", ["fire", "charged", "recover"]),
        (["unreachable", "ok"], "receipt", ["fire", "recover", "fire", "charged"]),
        (["unreachable"] * 2 + ["lose reply"], "found", ["fire", "recover"] * 2 + ["fire", "charged", "recover"]),
        (["unreachable"] * 3, "RetryExhaustedError", ["fire", "recover"] * 3 + ["handler"]),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, list) else value,
)
async def test_only_not_done_lets_an_effect_fire_again(backend, firings, outcome, expected):
    run = await backend.start("effects/charge", {"firings": firings})
    assert await backend.finish(run) == outcome
    assert await story(backend, run) == expected


async def test_a_timeout_leaves_the_effect_in_flight_until_its_ttl_has_passed(backend):
    began, plan = time.time(), {"firings": ["hang after"], "timeout": 3}
    run, slow = [await backend.start("effects/charge", plan | {"ttl": ttl}) for ttl in (1.5, 3600)]
    await backend.until_noted(run, "recover")
    assert time.time() - began >= 4.49
    assert await backend.finish(run) == "found"
    await backend.until_at(slow, "charge@settle1")
    status = await backend.until(slow, State.WAITING)
    assert [(hold.step, hold.state) for hold in status.holds] in ([("charge", "in-flight")], [])
    with pytest.raises(SendError, match="cannot be resolved yet"):
        await slow.resolve("charge", NotDone())
    assert await story(backend, slow) == ["fire", "charged"]


@pytest.mark.parametrize(
    ("firings", "outcome", "expected"),
    [
        (["hang before", "ok"], "receipt", ["fire", "recover", "fire", "charged"]),
        (["hang after"], "found", ["fire", "charged", "recover"]),
    ],
    ids=["before the charge", "after the charge"],
)
@pytest.mark.shares_a_crash
async def test_a_crash_in_mid_effect_asks_recover(crashable, firings, outcome, expected):
    run = await crashable.start("effects/charge", {"firings": firings})
    await crashable.until_noted(run, "charged" if outcome == "found" else "fire")
    await crashable.crash()
    assert await crashable.finish(run) == outcome
    assert await story(crashable, run) == expected


@pytest.mark.parametrize(("recover", "asked"), [("none", 0), ("throws", 3), ("nonsense", 3)])
async def test_without_an_answer_the_run_blocks_and_no_handler_runs(backend, recover, asked):
    run = await backend.start("effects/charge", {"firings": ["lose reply"], "recover": recover})
    with pytest.raises(StepBlockedError, match=r"run\.resolve\('charge', Done\(result\)\)") as raised:
        await run.result(timeout=30)
    assert raised.value.status.blocked_step == "charge"
    await backend.replay(run)  # its resume asks recover again
    await eventually(lambda: is_at_its_second_look(run), lambda: "the run to block again")
    await backend.until(run, State.BLOCKED)
    with pytest.raises(SendError, match=r'not blocked at step "reserve"\. It is blocked at "charge"'):
        await run.resolve("reserve", NotDone())
    await run.resolve("charge", Done("by hand"))
    assert await backend.finish(run) == "by hand"
    assert await story(backend, run) == ["fire", "charged"] + ["recover"] * asked * 2


async def is_at_its_second_look(run):
    return any(
        step.name.endswith(".2") and step.state == "waiting" and step.kind == "wait"
        for step in (await run.history()).steps
    )


async def test_an_answer_reaches_one_attempt_only(backend):
    run = await backend.start("effects/charge", {"firings": ["unreachable", "lose reply"], "recover": "none"})
    (first,) = (await backend.until(run, State.BLOCKED)).holds
    await run.pause()
    await backend.until(run, State.PAUSED)
    for _ in range(2):
        await run.resolve("charge", NotDone())
    await backend.resume(run)
    await backend.until_noted(run, "charged")
    (second,) = (await backend.until(run, State.BLOCKED)).holds
    assert (first.attempt, second.attempt, second.state) == (1, 2, "unresolved")
    with pytest.raises(SendError, match="held at attempt 2, not 1"):
        await run.resolve("charge", NotDone(), attempt=first.attempt)
    steps = len((await run.history()).steps)
    await run.resolve("charge", Done(5))  # not the declared type, so it settles nothing

    async def asks_again():
        return len((await run.history()).steps) > steps

    await eventually(asks_again, lambda: "the run to ask again")
    await backend.until(run, State.BLOCKED)
    await run.resolve("charge", Done("by hand"), attempt=second.attempt)
    assert await backend.finish(run) == "by hand"
    assert await story(backend, run) == ["fire", "fire", "charged"]


async def test_no_handler_runs_while_a_sibling_is_in_doubt(backend):
    run = await backend.start("effects/sibling", {"firings": ["lose reply"], "ttl": 1.5})
    await run.result(timeout=30)
    assert await story(backend, run) == ["fire", "charged", "recover", "handler"]


@pytest.mark.shares_a_crash
async def test_a_claim_holds_inside_every_combinator(crashable):
    run = await crashable.start("effects/nested", {"firings": ["hang after"]})
    await crashable.until_noted(run, "charged")
    await crashable.until_noted(run, "other")
    await crashable.crash()
    assert await run.result(timeout=30) == [["pay", "found"]]
    assert [line for line in await story(crashable, run) if line != "other"] == ["fire", "charged", "recover"]


async def test_a_charge_whose_reply_was_lost_is_recovered_then_refunded_once_on_cancel(backend):
    run = await backend.start("effects/charge", {"firings": ["lose reply"], "ttl": 4})
    await backend.until_at(run, "charge@settle1")
    await run.cancel()
    await run.cancel()
    assert (await backend.until(run, State.CANCELLED)).error is None
    assert await story(backend, run) == ["fire", "charged", "recover", "refund found", "release"]


async def test_a_charge_that_never_landed_is_not_refunded(backend):
    run = await backend.start("effects/charge", {"firings": ["unreachable"], "ttl": 4})
    await backend.until_at(run, "charge@settle1")
    await run.cancel()
    await backend.until(run, State.CANCELLED)
    assert await story(backend, run) == ["fire", "recover", "release"]


async def test_a_charge_under_way_at_a_cancel_ends_first_and_is_refunded(backend):
    run = await backend.start("effects/charge", {"firings": ["slow"]})
    await backend.until_noted(run, "charged")
    await run.cancel()
    await backend.write(run, "open")
    await backend.until(run, State.CANCELLED)
    assert await story(backend, run) == ["fire", "charged", "open", "refund receipt", "release"]


async def test_cancelling_a_blocked_run_reports_the_effect_that_it_could_not_undo(backend):
    run = await backend.start("effects/charge", {"firings": ["lose reply"], "recover": "none"})
    await backend.until(run, State.BLOCKED)
    await run.cancel()
    undo = (await backend.until(run, State.CANCELLED)).error.undo
    assert (undo.type, undo.step) == ("EffectInDoubt", "charge")
    assert await story(backend, run) == ["fire", "charged"]


async def test_a_transaction_commits_once_or_is_refused_with_nothing_undone(backend):
    run = await backend.start("effects/transaction")
    if getattr(backend, "url", "").startswith(("sqlite", "postgres")):
        assert await backend.finish(run) == "committed"
        assert await story(backend, run) == ["body"]
    else:
        (hold,) = (await backend.until(run, State.BLOCKED)).holds
        assert "needs a store in Postgres or in a SQLite file" in hold.reason
        assert await story(backend, run) == []
