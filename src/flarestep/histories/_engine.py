"""The Engine over a snapshot. It answers from the history, and keeps whatever is new to itself."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from flarestep.core.model._holds import hold_at
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import had_undo
from flarestep.core.model._status import StepInfo
from flarestep.core.ports import Delivery, Entry, Event, StepCall, TryAgain
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._durations import to_epoch_millis
from flarestep.histories._snapshots import Snapshot
from flarestep.histories._unknown import NotKnown

_MOST_STEPS_AHEAD = 25

NO_RECORD = "The history lacks the stored result of a finished step.", "Read the runs from a newer flarestep."
NO_EVENT = (
    "The run has taken an event, and the history does not show it. A Worker's binding never does.",
    "Check these runs through a cloudflare:// URL.",
)
NO_BLOB = "A step's result is in a blob that could not be read.", "Pass --blobs with the place that the workers use."


def is_done(step: StepInfo) -> bool:
    return step.state not in ("running", "waiting")


class HistoryEngine:
    """An outcome that only a real run could give is `NotKnown`, which is the one exception that its futures carry.

    It is also the run's blob store.
    """

    def __init__(self, snapshot: Snapshot, tasks: Tasks) -> None:
        self._snapshot, self._tasks, self._time = snapshot, tasks, snapshot.taken_at
        self._loop = asyncio.get_running_loop()
        self._steps = {(step.kind, step.name): step for step in snapshot.history.steps}
        self._attempts: set[asyncio.Task[None]] = set()
        self._to_wake: list[Callable[[], object]] = []
        self._steps_ahead = 0
        self.open_waits: list[str] = []
        self.gap: tuple[str, str] | None = None
        """What the code has asked for and the history lacks, and the remedy."""

    def now(self) -> int:
        return self._time

    def steps_left(self) -> None:
        return None

    async def journal(self, *, with_records: bool = False) -> Sequence[Entry]:
        return [
            Entry(kind, name, is_done(step), step.side_effect, _is_undoable(step), step.record)
            for (kind, name), step in self._steps.items()
            if kind != "undo"
        ]

    def has_result(self, key: StepKey) -> bool:
        step = None if key.roles else self._steps.get((key.kind, key.text))
        return step is not None and step.record is not None and step.state == "complete"

    def wake(self) -> None:
        """End every sleep, wait and step that is open. Further steps end at once, and further sleeps and waits stay."""
        self._steps_ahead = _MOST_STEPS_AHEAD
        for end in self._to_wake:
            end()

    def close(self) -> None:
        self._to_wake.clear()
        for attempt in self._attempts:
            attempt.cancel()

    def do(self, call: StepCall) -> asyncio.Future[str]:
        record: asyncio.Future[str] = self._loop.create_future()
        step = self._steps.get(("step", call.name))
        if step is not None and step.record is not None:
            record.set_result(step.record)
        elif step is not None and is_done(step):
            self.gap = NO_RECORD
        else:
            self._tasks.begin_work()
            self._attempts.add(asyncio.Task(self._attempt(call, record), loop=self._loop))
        return record

    async def _attempt(self, call: StepCall, record: asyncio.Future[str]) -> None:
        """flarestep's own notes are made as usual. The check's interceptor stops any other short of its body."""
        try:
            if call.transaction is not None:
                raise NotKnown
            record.set_result(await call.attempt(1))
        except (NotKnown, TryAgain):
            if self._steps_ahead > 0 or StepKey.parse(call.name).has(Role.EARLY):  # recorded calls lie beyond that one
                self._steps_ahead -= 1
                _end_unknown(record)
            else:
                self._to_wake.append(partial(_end_unknown, record))
        finally:
            self._tasks.end_work()

    def sleep(self, name: str, millis: int) -> asyncio.Future[None]:
        return self.sleep_until(name, self._time + millis)

    def sleep_until(self, name: str, epoch_millis: int) -> asyncio.Future[None]:
        woken: asyncio.Future[None] = self._loop.create_future()
        step = self._steps.get(("sleep", name))
        if is_done(step) if step is not None else epoch_millis <= self._time:
            woken.set_result(None)
        else:
            due = _millis(step.wake_at if step else None) or epoch_millis
            self._to_wake.append(partial(self._end_sleep, woken, due))
        return woken

    def _end_sleep(self, woken: asyncio.Future[None], due: int) -> None:
        self._time = max(self._time, due)
        woken.set_result(None)

    def wait_for_event(
        self, name: str, event_type: str, timeout_millis: int, codec: Codec = PLAIN
    ) -> asyncio.Future[Delivery | None]:
        delivery: asyncio.Future[Delivery | None] = self._loop.create_future()
        step = self._steps.get(("wait", name))
        if step is None or not is_done(step):
            self.open_waits.append(name)
            if hold_at(name) is None:
                self._to_wake.append(partial(_end_unknown, delivery))
        elif step.state == "failed":
            delivery.set_result(None)
        elif step.output_json is None and StepKey.parse(name).role != Role.CALL:  # a child's word holds nothing
            self.gap = NO_EVENT
        else:
            event = Event(name if step.event_id is None else step.event_id, step.output_json or "null")
            sent_at = _millis(step.sent_at or step.ended_at) or self._time
            delivery.set_result(Delivery(event, sent_at, _millis(step.started_at)))
        return delivery

    async def get(self, key: str) -> str:
        if key not in self._snapshot.blobs:
            self.gap = NO_BLOB
            raise NotKnown
        return self._snapshot.blobs[key]

    async def put(self, key: str, text: str) -> NoReturn:
        raise NotKnown


def _millis(moment: datetime | None) -> int | None:
    return None if moment is None else to_epoch_millis(moment)


def _is_undoable(step: StepInfo) -> bool:
    return step.undoable or had_undo(step.name, step.record)


def _end_unknown(outcome: asyncio.Future[Any]) -> None:
    outcome.set_exception(NotKnown())
    outcome.exception()  # nothing may await it any more, which is no reason for asyncio to warn
