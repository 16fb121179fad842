"""Reports an instance's failure, and its reaching the step limit. Neither takes a step, since none may be left.

An alert is dispatched before the engine is told, and under an id that follows from the instance's log. A replay after
a crash therefore dispatches it again, and finds that it exists.
"""

import asyncio
from contextlib import suppress
from itertools import count
from typing import Any

from flarestep.client.cloudflare import _closing as closing
from flarestep.client.cloudflare._marks import without_occurrence
from flarestep.cloudflare._feed import LogEvent, open_feed
from flarestep.cloudflare._platform import platform, read_timestamp
from flarestep.core.calls._alerting import try_to_dispatch
from flarestep.core.define._alerts import Alerts, Certainty
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold, hold_at
from flarestep.core.model._status import State
from flarestep.core.ports import Adapter, TryAgain
from flarestep.core.values._durations import SECOND

_BEGINNINGS = ("step_started", "wait_started", "sleep_started")
_READINGS = 5


class AlertReporter:
    def __init__(self, alerts: Alerts, envelope: Envelope, adapter: Adapter, step: Any, instance: Any) -> None:
        """`instance` is None for one whose params cannot be read, which has nothing to undo or to wait for."""
        self._alerts, self._envelope, self._adapter = alerts, envelope, adapter
        self._step, self._instance, self._now = step, instance, platform.clock_of(step)
        self._has_reported_end = False
        self._turn = asyncio.Lock()

    async def tell_of_end(self, state: State, error: Failure, *, is_certain: bool = True) -> None:
        """It may be told more than once: of the failure, and then of an undo's."""
        async with self._turn:
            if self._has_reported_end or not self._alerts.covers_failure_of(self._envelope):
                return
            if self._instance is None:
                certainty, occasion = Certainty.KNOWN, ""
            elif is_certain:
                certainty, occasion = Certainty.ENDING, await self._occasion()
            else:  # an engine that has given an error may not answer about its log
                certainty, occasion = Certainty.SUSPECTED, str(self._now())
            alert = self._alerts.of_failure(self._envelope, state, error, occasion, self._now(), certainty)
            await self._dispatch(alert)
            self._has_reported_end = True

    async def tell_of_block(self, hold: Hold) -> None:
        if self._alerts.covers_block_of(self._envelope):
            await self._dispatch(self._alerts.of_block(self._envelope, hold, await self._occasion(), self._now()))

    async def _occasion(self) -> str:
        """Where the instance stands. A replay leaves that as it is, and a retry or a restart changes it."""
        for _ in range(_READINGS):
            with suppress(platform.PlatformError, TimeoutError, ValueError):
                async with open_feed(self._instance, _BEGINNINGS) as feed:
                    events = _of_the_run(await feed.read_past(linger=True))
                    began = {(each["type"], each["stepName"]): each["timestamp"] for each in reversed(events)}
                    return f"{read_timestamp(feed.first)} {len(began)} {max(began.values(), default=0)}"
            await platform.pause(self._step, SECOND)
        return str(self._now())  # two alerts are better than none

    async def _dispatch(self, alert: Envelope) -> None:
        for attempt in count(1):
            try:
                await try_to_dispatch(self._adapter, alert, self._envelope.address, attempt)
                return
            except TryAgain as again:
                await platform.pause(self._step, again.delay_millis)


def _of_the_run(events: list[LogEvent]) -> list[LogEvent]:
    """Its steps, waits and retries. Each execution that fails leaves marks of its own, as does a look at a block."""
    named = [(without_occurrence(each["stepName"]), each) for each in events]
    sleeps = {name for name, each in named if each["type"] == "sleep_started"}
    return [
        each
        for name, each in named
        if each["type"] != "sleep_started" and not closing.is_unread(name) and hold_at(name) is None
        if not closing.is_retry_note(name) or closing.was_acted_on(name, sleeps)
    ]
