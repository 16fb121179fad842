"""A run's page, and the whole of a value that the page cuts short."""

import asyncio
import math
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from flarestep.client._async_run import AsyncRun
from flarestep.client.views._calls import Call
from flarestep.client.views._run import RunView
from flarestep.client.views._wording import RESUMPTIONS
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import History, RunStatus, State
from flarestep.core.values._errors import InvalidInputError, SendError, WorkflowError, show
from flarestep.core.values._json import dumps
from flarestep.core.values._sealed import LOCKED
from flarestep.web._visit import Visit
from flarestep.web.pages._timeline import MOST_IN_SEQUENCE, Timeline

CALLS_PER_PAGE = 100
_SLOWEST_SHOWN = 5
_CHILDREN_AT_ONCE = 20
_BUSY_SECONDS, _NOTICE_SECONDS, _RESTING_SECONDS = 2, 4, 15

# Each says what was done, which stays true, and is gone with the next refresh. How the run stands is on the page.
_NOTICES = {
    "retry": "You retried the run.",
    "cancel": "You cancelled the run.",
    "pause": "You paused the run.",
    **{str(effect): text for effect, text in RESUMPTIONS.items()},
    "event-taken": "The run took your event.",
    "event-sent": "Your event was sent. The run had not read it when this page was loaded.",
    "answer-taken": "The run took your answer.",
    "answer-sent": "Your answer was sent. The run had not read it when this page was loaded.",
}


def run_of(visit: Visit) -> AsyncRun[Any]:
    return visit.client.get(visit.param("workflow"), visit.param("id"))


async def view_of(visit: Visit) -> RunView:
    handle = run_of(visit)
    status = await handle.status()
    try:
        return RunView(status, await handle.history(), visit.now)
    except SendError as error:
        if error.status_code != LOCKED:
            raise
        return RunView(status, History([]), visit.now, unreadable=str(error))


async def run(visit: Visit, problem: str | None = None, status_code: int = 200) -> Response:
    view = await view_of(visit)
    listed = view.unsettled if visit.param("troubled") else view.calls
    pages = max(math.ceil(len(listed) / CALLS_PER_PAGE), 1)
    page = min(_page_number(visit, listed), pages)
    shown = listed[(page - 1) * CALLS_PER_PAGE : page * CALLS_PER_PAGE]
    await _look_at_children(visit, view, shown)
    notice = None if problem else _NOTICES.get(visit.param("did"))
    opened = visit.form.get("open") or visit.param("open")
    at = {"workflow": view.status.workflow, "id": view.status.id}
    place = at | {"troubled": visit.param("troubled"), "page": page > 1 and page}
    if not opened:  # a refresh would take away what has been typed or selected
        visit.keep_current(_pace(view, has_notice=bool(notice)), "run", call=visit.param("call"), **place)
    return visit.render(
        "run.html",
        status_code,
        view=view,
        run=view.status,
        at=at,
        place=place,
        opened=opened,
        opened_call=visit.param("call"),
        shown=shown,
        timeline=Timeline(view.calls, view.now),
        slowest=view.slowest(_SLOWEST_SHOWN) if len(view.calls) > MOST_IN_SEQUENCE else [],
        page=page,
        pages=pages,
        notice=notice,
        problem=problem,
        typed=visit.form or _skipped_event(view, visit.param("again")),
    )


def _pace(view: RunView, *, has_notice: bool) -> int | None:
    state = view.status.state
    if has_notice:
        return _NOTICE_SECONDS
    if state in (State.RUNNING, State.QUEUED) and not view.status.unserved:
        return _BUSY_SECONDS
    return None if state in (State.COMPLETE, State.CANCELLED) else _RESTING_SECONDS


def _page_number(visit: Visit, listed: list[Call]) -> int:
    if wanted := visit.param("call"):
        return next((place for place, call in enumerate(listed) if call.id == wanted), 0) // CALLS_PER_PAGE + 1
    try:
        return max(int(visit.param("page") or 1), 1)
    except ValueError:
        raise InvalidInputError(f"The page is {show(visit.param('page'))}. Use a whole number.") from None


async def _look_at_children(visit: Visit, view: RunView, shown: list[Call]) -> None:
    """A child that cannot be read keeps the state that its parent last saw."""
    found: dict[RunAddress, RunStatus] = {}
    turns = asyncio.Semaphore(_CHILDREN_AT_ONCE)

    async def look_at(child: RunAddress) -> None:
        async with turns:
            with suppress(WorkflowError):
                found[child] = await visit.client.adapter.status(child)

    await asyncio.gather(*map(look_at, view.children_to_ask(shown)))
    view.learn(found)


def _skipped_event(view: RunView, event_id: str) -> dict[str, str]:
    """The form as it would have sent an event that the run has skipped, so that it can be corrected."""
    if (event := next((each for each in view.status.skipped_events if each.id == event_id), None)) is None:
        return {}
    payload = next((step.output_json for step in reversed(view.history.steps) if step.event_id == event_id), None)
    return {"open": "event", "type": event.type, "payload": payload or ""}


async def value(visit: Visit) -> Response:
    view, of = await view_of(visit), visit.request.query_params.get("of", "")
    values = {"result": view.status.output_json, **{call.id: call.output_json for call in view.calls}}
    if envelope := view.history.envelope:
        values |= {"input": envelope.payload_json, "metadata": dumps(envelope.metadata)}
    if (text := values.get(of)) is None:
        raise HTTPException(404, "The run has no such value. It may have been retried or restarted.")
    return PlainTextResponse(text)
