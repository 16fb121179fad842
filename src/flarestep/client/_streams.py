"""Reads a run's stream, from a coordinator or through an adapter that has a way of its own."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from flarestep.client._locate import at_either_id
from flarestep.core.model._envelope import RunAddress
from flarestep.core.ports import Action, Adapter
from flarestep.core.sharing._port import coordinator_of
from flarestep.core.sharing._stream import CountRestart, Read, stream_key
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, show, unsupported
from flarestep.core.values._json import loads
from flarestep.core.values._sealed import is_sealed, unreadable

_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 2.0  # an item ends a wait at once, but the run's end does not
_OUTAGE_PATIENCE_SECONDS = 600.0


@dataclass(frozen=True, slots=True)
class StreamItem:
    value: Any
    """As plain JSON."""
    cursor: str
    """Pass it as `after` to read on from here."""
    step: str | None = None
    """The step that published it, unless the workflow's own code did."""
    attempt: int | None = None
    missed: int = 0
    """How many items just before this one were trimmed before they could be read."""


class Page(NamedTuple):
    items: list[tuple[int, str]]
    """Each one's number and JSON."""
    has_ended: bool = False


def read_cursor(cursor: str | None) -> int:
    if cursor is None:
        return 0
    if not (isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise InvalidInputError(f"The cursor {show(cursor)} is not a stream's. Pass the cursor of an item, as text.")
    return int(cursor)


async def read_page(adapter: Adapter, run: RunAddress, after: int, wait_seconds: float) -> Page:
    if (read_stream := getattr(adapter, "read_stream", None)) is not None:
        page: Page = await read_stream(run, after, wait_seconds)
        return page
    if (coordinator := coordinator_of(adapter)) is None:
        raise unsupported(
            "A stream needs a store, or a Worker with the coordinator, which Cloudflare's REST API cannot reach. "
            "Use the URL of the dispatch endpoint of such a Worker."
        )
    if items := await coordinator.ask(stream_key(run), Read(after), wait_seconds=wait_seconds):
        return Page(_readable(run, items))
    if await _is_live(adapter, run):
        return Page([])
    items = await coordinator.ask(stream_key(run), Read(after))  # those that came just before the end
    return Page(_readable(run, items or []), not items)


async def _is_live(adapter: Adapter, run: RunAddress) -> bool:
    """It is asked after every quiet spell, and on Cloudflare a status means reading the run's whole log."""
    if (is_surely_live := getattr(adapter, "is_surely_live", None)) is not None and await is_surely_live(run):
        return True
    return not (await adapter.status(run)).state.finished


def _readable(run: RunAddress, items: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Those before the first that is still sealed."""
    if items and is_sealed(items[0][1]):
        raise unreadable(f"Item {items[0][0]} of the stream of {run}", items[0][1])
    return list(takewhile(lambda item: not is_sealed(item[1]), items))


async def follow(
    adapter: Adapter, workflow: str, run_id: str, cursor: str | None, has_answered: bool = False
) -> AsyncGenerator[list[StreamItem], None]:
    """The items as they come, and none after each quiet spell. Once it has had an answer, it outlasts outages."""
    after, now = read_cursor(cursor), asyncio.get_running_loop().time
    wait, patient_until = (_SHORTEST_WAIT_SECONDS, 0.0) if has_answered else (0.0, None)
    while True:
        try:
            page = await at_either_id(workflow, run_id, lambda run: read_page(adapter, run, after, wait))  # noqa: B023
        except SendError as error:
            if not error.retryable or patient_until is None:
                raise
            patient_until = patient_until or now() + _OUTAGE_PATIENCE_SECONDS
            if now() > patient_until:
                raise
            await asyncio.sleep(max(wait, error.retry_after or 0))
            page = Page([])
        else:
            patient_until = 0.0
        if page.has_ended:
            return
        items = []
        for number, text in page.items:
            fields = loads(text)
            items.append(
                StreamItem(fields["value"], str(number), fields.get("step"), fields.get("attempt"), number - after - 1)
            )
            after = number
        if items:
            wait = min(wait, _SHORTEST_WAIT_SECONDS)  # none while it catches up, since the run may be long over
        else:
            wait = min(max(2 * wait, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)
        yield items


async def control(adapter: Adapter, run: RunAddress, action: Action) -> None:
    """The stream hears of a restart first, or it would take the run's first items for repeats."""
    is_restart = action in (Action.RESTART, Action.RESTART_REPEATING_EFFECTS)
    if not is_restart or (coordinator := coordinator_of(adapter)) is None:
        return await adapter.control(run, action)
    await coordinator.ask(stream_key(run), CountRestart(1))
    try:
        return await adapter.control(run, action)
    except (SendError, NotFoundError) as error:
        if isinstance(error, NotFoundError) or error.status_code == 409:  # so it surely did not happen
            await coordinator.ask(stream_key(run), CountRestart(-1))
        raise
