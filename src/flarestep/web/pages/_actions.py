"""What the buttons on a run's page do.

Only the run's own code can tell whether an event or a result fits its type. So after sending one, the request stays a
moment to see what the run makes of it, and a misfit comes back in the form, with the text that was typed.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.responses import Response

from flarestep.client.views._calls import Call
from flarestep.client.views._run import HoldView, RunView
from flarestep.client.views._wording import resumption_of
from flarestep.core.model._answers import Answer, Done, Keep, NotDone
from flarestep.core.model._status import State
from flarestep.core.values._errors import InvalidInputError, SendError, WorkflowError, conflict, show
from flarestep.core.values._json import loads
from flarestep.core.values._names import check_event_type, digest
from flarestep.web._visit import Visit, status_code_of
from flarestep.web.pages import _run

WATCHING_SECONDS: tuple[float, ...] = (0.03, 0.07, 0.15, 0.25, 0.5, 0.75, 1.25)
_IRREVERSIBLE = ("cancel", "done", "not-done", "keep")
_CURLY_QUOTES = "\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"


async def act(visit: Visit) -> Response:
    run = _run.run_of(visit)
    try:
        outcome = await visit.once(partial(_perform, visit))
    except WorkflowError as error:
        try:
            return await _run.run(visit, str(error), status_code_of(error))
        except SendError:
            raise error from None
    return visit.redirect("run", workflow=run.workflow, id=run.id, did=outcome)


async def _perform(visit: Visit) -> str:
    """Returns the name of the notice to show."""
    run, form, action = _run.run_of(visit), visit.form, visit.form.get("action", "")
    if action in _IRREVERSIBLE:
        check_confirmed(form)
    match action:
        case "retry":
            await run.retry()
        case "cancel":
            await run.cancel()
        case "pause":
            await run.pause()
        case "resume":
            before = await run.status()
            await run.resume()
            return resumption_of(before)
        case "event":
            return await _send_event(visit)
        case "done" | "not-done" | "keep":
            return await _resolve(visit, read_answer_form(action, form))
        case _:
            raise InvalidInputError(f"The action {show(action)} is unknown. Reload the page.")
    return action


def check_confirmed(form: dict[str, str]) -> None:
    if "confirmed" not in form:
        raise InvalidInputError("This cannot be taken back, so nothing was changed. Tick the box to confirm it.")


def read_answer_form(kind: str, form: dict[str, str]) -> Answer:
    if kind == "done":
        return Done(_read_json(form.get("result", ""), "result"))
    return Keep() if kind == "keep" else NotDone()


async def _send_event(visit: Visit) -> str:
    form, view = visit.form, await _run.view_of(visit)
    event_type = check_event_type(form.get("other_type", "").strip() or form.get("type", "").strip())
    text = form.get("payload", "").strip() or "null"
    payload, awaited = _read_json(text, "payload"), {each.type: each for each in view.awaited}
    if event_type not in awaited and "early" not in form and not view.status.state.finished:
        instead = f"It waits for {', '.join(map(show, awaited))}" if awaited else "It waits for no event now"
        raise conflict(
            f"The run is not waiting for {show(event_type)}, so nothing was sent. {instead}. "
            "To send an event that it will ask for later, tick the box."
        )
    # The same for a form that is sent twice, but not for one that was edited in between.
    event_id = digest(form.get("form_id") or visit.form_id, text)
    await _run.run_of(visit).send_event(event_type, payload, id=event_id)
    if event_type not in awaited:
        return "event-sent"

    def is_taken(later: RunView) -> bool:
        if skipped := next((each for each in later.status.skipped_events if each.id == event_id), None):
            raise InvalidInputError(
                f"The payload does not fit the event's model, so the run skipped it and still waits. {skipped.reason}."
            )
        return _has_gone_past(later, awaited[event_type].call)

    return "event-taken" if await _watch(visit, view, is_taken) else "event-sent"


async def _resolve(visit: Visit, answer: Answer) -> str:
    # An attempt's number recurs after a restart, so the page names the hold that it showed.
    def find_hold(view: RunView) -> HoldView | None:
        return next((each for each in view.holds if each.hold.event_type == visit.form.get("hold")), None)

    if (shown := find_hold(view := await _run.view_of(visit))) is None or not shown.takes_answers:
        raise conflict(
            "The run has had an answer, or has moved on, since that page was loaded. So this one was not sent. "
            "See below how it stands now."
        )
    await _run.run_of(visit).resolve(shown.hold.step, answer, attempt=shown.hold.attempt)

    def is_taken(later: RunView) -> bool:
        if (held := find_hold(later)) is not None and held.turn > shown.turn and held.misfit and held.takes_answers:
            raise InvalidInputError(
                f"The result does not fit the step's type, so the run is still blocked. {held.misfit}."
            )
        return held is None and shown.call is not None and _has_gone_past(later, shown.call)

    return "answer-taken" if await _watch(visit, view, is_taken) else "answer-sent"


def _has_gone_past(view: RunView, call: Call) -> bool:
    """That its wait has ended is not enough: the run has yet to read what came."""
    if view.status.state.finished:
        return view.status.state is not State.CANCELLED
    now = view.by_id.get(call.id)
    if now is None or now.state in ("waiting", "blocked"):
        return now is not None and now.attempts > call.attempts
    is_at_rest = view.status.state in (State.WAITING, State.BLOCKED)
    return is_at_rest or now.attempts > call.attempts or view.has_next_call(now)


async def _watch(visit: Visit, before: RunView, is_taken: Callable[[RunView], bool]) -> bool:
    """What was sent has arrived whatever happens here, so an outage only ends the watch."""
    with suppress(SendError):
        for seconds in () if before.status.unserved or before.status.state is State.PAUSED else WATCHING_SECONDS:
            await asyncio.sleep(seconds)
            if is_taken(await _run.view_of(visit)):
                return True
    return False


def _read_json(text: str, what: str) -> Any:
    try:
        return loads(text.strip())
    except ValueError as error:
        if any(quote in text for quote in _CURLY_QUOTES):
            remedy = 'It has curly quotes, which some keyboards put in. Use straight ones: "text".'
        else:
            remedy = 'Write it like {"id": "ch_1"}, "text" in double quotes, 12.5, true or null.'
        raise InvalidInputError(f"The {what} is not JSON ({error}), so nothing was sent. {remedy}") from None
