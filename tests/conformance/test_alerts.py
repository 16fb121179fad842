from types import SimpleNamespace

import pytest
from cases.alerts import alerts_about

from flarestep import NotDone, State

ORDER = "second/alerts/order"


async def alerts(backend, run, last):
    """All of a run's alerts, once the last that is expected has come and another would have had the time."""
    book = SimpleNamespace(id=alerts_about(run.id))
    await backend.until_noted(book, *last)
    await backend.let_a_control_finish()
    return await backend.journal(book)


async def test_each_failure_raises_one_alert(backend):
    run = await backend.start(ORDER, "declined")
    await backend.until_noted(SimpleNamespace(id=alerts_about(run.id)), "failed CardDeclined")
    assert (await run.status()).state is State.FAILED
    await run.restart()
    assert await alerts(backend, run, ("failed CardDeclined", 2)) == ["failed CardDeclined"] * 2


@pytest.mark.parametrize(
    ("how", "ending", "expected"),
    [
        ("refunded", "fails", "failed CardDeclined"),
        ("refused", "fails", "failed CardDeclined ConnectionError"),
        ("refused", "is cancelled", "cancelled Cancelled ConnectionError"),
    ],
)
async def test_an_alert_comes_after_the_undos_and_says_how_they_went(backend, how, ending, expected):
    run = await backend.start(ORDER, how)
    await backend.until_at(run)
    await (run.send_event("go") if ending == "fails" else run.cancel())
    assert await alerts(backend, run, [expected]) == [expected]


@pytest.mark.shares_a_crash
async def test_a_crash_between_the_failure_and_the_end_neither_loses_nor_repeats_its_alert(crashable):
    run = await crashable.start(ORDER, "held")
    await run.send_event("go")
    await crashable.until_noted(run, "refund")
    await crashable.crash()
    await crashable.write(run, "open")
    expected = "failed CardDeclined ConnectionError"
    assert await alerts(crashable, run, [expected]) == [expected]


async def test_an_effect_in_doubt_raises_an_alert_for_each_firing_and_none_for_a_look(backend):
    run = await backend.start(ORDER, "in doubt")
    await backend.until(run, State.BLOCKED)
    await backend.resume(run)
    await backend.until(run, State.BLOCKED)
    assert await alerts(backend, run, ["blocked unresolved"]) == ["blocked unresolved"]
    await run.resolve("charge", NotDone())
    assert await alerts(backend, run, ("blocked unresolved", 2)) == ["blocked unresolved"] * 2


async def test_a_bug_that_is_met_again_raises_no_second_alert(backend):
    run = await backend.start(ORDER, "bug")
    await backend.until(run, State.BLOCKED)
    await backend.resume(run)
    await backend.until_noted(run, "look up", 2)
    await backend.until(run, State.BLOCKED)
    await backend.write(run, "mended")
    await backend.resume(run)
    await backend.until(run, State.COMPLETE)
    assert await alerts(backend, run, ["blocked bug"]) == ["blocked bug"]


async def test_the_step_limit_raises_an_alert_though_no_step_is_left(on_cloudflare):
    run = await on_cloudflare.start(ORDER, "endless")
    await on_cloudflare.until(run, State.BLOCKED)
    await on_cloudflare.replay(run)
    await on_cloudflare.until(run, State.BLOCKED)
    assert await alerts(on_cloudflare, run, ["blocked limit"]) == ["blocked limit"]
