"""Builds an instance's history out of the events in its log."""

import asyncio
from contextlib import suppress
from typing import Any

from flarestep.client.cloudflare._step_log import StepLog
from flarestep.cloudflare._feed import STARTED, LogEvent, open_feed
from flarestep.cloudflare._platform import platform, read_member, read_timestamp
from flarestep.core.model._holds import hold_at
from flarestep.core.model._status import StepKind
from flarestep.core.model._wire import read_error
from flarestep.core.values._durations import from_epoch_millis, to_iso

_ENDINGS = ("workflow_completed", "workflow_errored", "workflow_terminated")
_OUTLINE = [
    *_ENDINGS,
    *("sleep_started", "sleep_completed", "wait_started", "wait_completed", "wait_timed_out"),
    *("rollback_started", "rollback_attempt_errored", "rollback_step_errored"),
]
_EVERY_STEP = [
    *_OUTLINE,
    *("workflow_running", "workflow_paused"),
    *("step_started", "attempt_started", "attempt_errored", "step_completed", "step_errored"),
    *("rollback_attempt_started", "rollback_step_completed"),
]
_QUEUED_SECONDS = 2.0


class Reading:
    def __init__(self) -> None:
        self.log = StepLog()
        self.params: Any = None
        self.started_at: str | None = None
        self.last_type = ""
        self.complete = False
        """Whether it has reached the present, by the signs that the run's own executions go by."""
        self._blocking: set[str] = set()

    @property
    def is_certain(self) -> bool:
        """Nothing follows an ending or a pause, so silence after one is no accident of timing."""
        return self.last_type in (*_ENDINGS, "workflow_paused")

    async def read(self, instance: Any, *, every_step: bool, wait_seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + wait_seconds
        async with open_feed(instance, _EVERY_STEP if every_step else _OUTLINE) as feed:
            self.last_type = platform.member(feed.first, "type") or ""
            if self.last_type == STARTED:
                self.started_at = to_iso(read_timestamp(feed.first))
                with suppress(ValueError):
                    self.params = read_member(feed.first, "params")
            events = await feed.read_past(linger=every_step)
            while True:
                for event in events:
                    self._note(event)
                self.complete = True
                if self._blocking or not (events := await feed.read_news(deadline - clock())):
                    return

    def _note(self, event: LogEvent) -> None:
        self.last_type = event["type"]
        subject, _, verb = event["type"].removeprefix("rollback_").partition("_")
        is_undo = event["type"].startswith("rollback_")
        self.log.is_undoing = self.log.is_undoing or event["type"] == "rollback_started"
        if is_undo and not self.log.is_undoing:  # a retry has erased the start of this rollback, which undid nothing
            return
        kind: StepKind = (
            "undo" if is_undo else "sleep" if subject == "sleep" else "wait" if subject == "wait" else "step"
        )
        if "stepName" not in event:
            return
        if (step := self.log.entry(kind, event["stepName"], event.get("config"))) is None:
            if verb != "started":
                self.log.note_claim(event["stepName"], event.get("error"), event.get("output"))
            return
        moment = from_epoch_millis(int(event["timestamp"]))
        step.started_at = step.started_at or moment
        if event.get("error") and (subject == "attempt" or step.error is None):
            step.error = read_error(event["error"])
        if subject == "attempt":
            step.attempts = event["attempt"]
            step.state = "waiting" if verb == "errored" else "running"
            if verb == "errored":
                self.log.note_failed_attempt(step, step.error, moment)
        elif verb != "started":
            step.state, step.ended_at = "complete" if verb == "completed" else "failed", moment
            self._blocking.discard(step.name)
            if verb == "completed":
                step.error = None
            if kind == "step" and isinstance(event.get("output"), str):
                step.absorb(event["output"])
        elif kind != "step":
            step.event_type = event.get("eventType")
            if kind == "sleep":
                step.wake_at = step.wake_at or from_epoch_millis(int(event["timestamp"] + event["durationMs"]))
            if (hold := hold_at(step.name)) is not None and hold.blocks:
                self._blocking.add(step.name)


async def has_started(instance: Any) -> bool:
    """For a queued instance. It has no `workflow_started` event, unless it has run before and is queued again."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_QUEUED_SECONDS), open_feed(instance, [STARTED], "workflow_queued") as feed:
            types = [platform.member(feed.first, "type"), *(event["type"] for event in await feed.read_past())]
            return STARTED in types
    return False
