"""Reads an instance's log through `subscribe`, the only view of it that a binding has.

A subscription gives past events and then waits for new ones, with no mark in between. So a second subscription serves
as an echo. It is asked for an event that is known to exist, after the first has been asked for its next one. The engine
answers in order, so if the echo comes back and the first has said nothing, the first has reached the present.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeAlias

from flarestep.cloudflare._platform import platform
from flarestep.core.values._json import loads

LogEvent: TypeAlias = dict[str, Any]

STARTED = "workflow_started"
PATIENCE_SECONDS = 10.0
"""How long the engine may take over an answer that it has."""
_LACKING = "The log has not shown an event that is known to be in it"
_LOOK_SECONDS = 0.1
_REQUESTS_IN_FLIGHT = 32
_LARGE_ONES_IN_FLIGHT = 16  # each may bring a megabyte
_FIELDS = (
    *("type", "eventId", "timestamp", "stepName", "attempt", "durationMs", "eventType", "output"),
    *("error", "name", "message", "config", "timeout"),
)


class TooLarge(Exception):
    def __init__(self, events: list[LogEvent]) -> None:
        self.events = events
        """Some of those that it has read."""


class Feed:
    def __init__(self, subscription: Any, echo: Any, first: Any) -> None:
        self.first = first
        """The opening event, as JavaScript has it. None if the instance ended without one."""
        self._echo, self._clock = echo, asyncio.get_running_loop().time
        self._pump = platform.Pump(subscription)
        self._pump.widen(1)

    @property
    def has_ended(self) -> bool:
        """Raises what the subscription raised."""
        self._pump.raise_any_error()
        return all(pull.done() for pull in self._pump.pulls)

    async def read_past(self, *, linger: bool = False, most_chars: int | None = None) -> list[LogEvent]:
        """With `linger`, or once there proves to be a past, the silence must also outlast the echo.

        With `most_chars`, it raises `TooLarge` once it has read more than that.
        """
        pump, events = self._pump, list[LogEvent]()
        widest = _REQUESTS_IN_FLIGHT if most_chars is None else _LARGE_ONES_IN_FLIGHT
        # Each echo after the first follows an event of the subscription's own, so the echo never runs out of them.
        while not self.has_ended:
            count, asked = pump.count(), self._clock()
            await answer_of(asyncio.ensure_future(self._echo.next()))
            if pump.count() == count and (linger or count or events):
                await platform.linger(self._clock() - asked)
            if pump.count() == count:
                break
            pump.widen(min((len(events) + pump.count()) // 2, widest))  # each one left over at the end is wasted
            if most_chars is not None:
                events += loads(text := pump.take(_FIELDS))
                if (most_chars := most_chars - len(text)) < 0:
                    raise TooLarge(events)
        return self._take(*events)

    async def read_more(self) -> list[LogEvent]:
        """For a reader who knows that there is more."""
        if not (events := await self.read_news(PATIENCE_SECONDS)):
            raise TimeoutError(_LACKING)
        return events

    async def read_news(self, seconds: float) -> list[LogEvent]:
        """Wait for more events. There are none if the time is up or the instance has ended."""
        deadline = self._clock() + seconds
        while not (self._pump.count() or self.has_ended) and (left := deadline - self._clock()) > 0:
            await asyncio.wait(self._pump.pulls, timeout=min(left, _LOOK_SECONDS))
        return self._take()

    def _take(self, *earlier: LogEvent) -> list[LogEvent]:
        return sorted([*earlier, *loads(self._pump.take(_FIELDS))], key=lambda event: event["eventId"])

    def close(self) -> None:
        self._pump.close()


@asynccontextmanager
async def open_feed(instance: Any, types: Sequence[str], opening: str = STARTED) -> AsyncIterator[Feed]:
    """Raises `TimeoutError` if the engine falls silent, and `PlatformError` if it fails."""
    options = platform.js_object({"filter": [opening, *types]})
    with ExitStack() as stack:
        subscription, echo = await answer_of(asyncio.gather(instance.subscribe(options), instance.subscribe(options)))
        stack.callback(platform.dispose, subscription)
        stack.callback(platform.dispose, echo)
        feed = Feed(subscription, echo, platform.member(await answer_of(subscription.next()), "value"))
        stack.callback(feed.close)
        yield feed


async def read_until(
    instance: Any, types: Sequence[str], cursor: int, is_last: Callable[[LogEvent], bool]
) -> list[LogEvent]:
    """The events between `cursor` and one that is known to exist."""
    subscription = await answer_of(instance.subscribe(platform.js_object({"filter": list(types), "cursor": cursor})))
    try:
        events: list[LogEvent] = []
        while not (item := loads(platform.write_json(await answer_of(subscription.next()))))["done"]:
            if is_last(item["value"]):
                return events
            events.append(item["value"])
        raise TimeoutError(_LACKING)
    finally:
        platform.dispose(subscription)


async def answer_of(call: Any) -> Any:
    async with asyncio.timeout(PATIENCE_SECONDS):
        return await call
