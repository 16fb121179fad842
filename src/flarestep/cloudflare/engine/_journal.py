"""What earlier executions of an instance began, as its own log tells it."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from flarestep.client.cloudflare import _closing as closing
from flarestep.client.cloudflare._marks import CLAIM_MARK, Origin, origin_of, steps_used_at, without_occurrence
from flarestep.cloudflare._feed import LogEvent, TooLarge, answer_of, open_feed, read_until
from flarestep.cloudflare._platform import platform
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._holds import unreadable_key
from flarestep.core.model._keys import Kind, StepKey
from flarestep.core.model._packing import unpack
from flarestep.core.ports import Entry
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._durations import HOUR, MINUTE, SECOND
from flarestep.core.values._errors import WorkflowError
from flarestep.core.values._sealed import is_sealed, key_id_of

if TYPE_CHECKING:
    from flarestep.cloudflare.engine._opening import Opener

T = TypeVar("T")

# An attempt that ends with one of these is none of the step's own.
HELD_BACK = "This attempt was held back, since the replay has not reached its step."
STILL_RUNNING = "The body is still running, and the next attempt goes on waiting for it."
# Nor is one whose failure follows one of these.
WAITS = " ms. This attempt only waited. "
TURNED_AWAY = " ms. This attempt was turned away. "

# Either says that a step has ended. The first carries its output, and the second serves once those are too much.
_WITH_OUTPUT, _WITHOUT_OUTPUT = "step_completed", "attempt_completed"
_MOST_OUTPUT_CHARS = 2_000_000
_EVENTS: dict[str, Kind] = {
    "step_started": "step",
    _WITH_OUTPUT: "step",
    _WITHOUT_OUTPUT: "step",
    "attempt_errored": "step",
    "sleep_started": "sleep",
    "sleep_completed": "sleep",
    "wait_started": "wait",
    "wait_completed": "wait",
    "wait_timed_out": "wait",
}
_ROLLBACK_STARTED = "rollback_started"
_ROLLBACK_EVENTS = (_ROLLBACK_STARTED, "rollback_step_completed", "rollback_step_errored")
_SIGNS_OF_A_PAST = ("step_started", "attempt_completed", "sleep_started", "wait_started", _ROLLBACK_STARTED)
_JUST_CREATED_MILLIS = SECOND
_VERSION_1_RECORD = '{"v":1,'


@dataclass(slots=True)
class Begun:
    kind: Kind
    name: str
    done: bool = False
    origin: Origin = "unknown"
    idle_attempts: int = 0
    postponements: int = 0
    never_ran: bool = False
    """The engine began the step, but each of its attempts was held back."""
    millis: int = 0
    """A sleep's first duration, from which `wake_at` follows."""
    wake_at: int = 0
    is_closed: bool = False
    """Whether the engine has logged its end."""
    event_type: str = ""
    timed_out: bool = False
    has_undo_ended: bool = False
    """If so, the engine does not call its rollback handler again."""
    source: str | None = None
    """For a wait that got an event which had been taken out of the engine's buffer, the wait that took it out."""
    has_lost_its_timer: bool = False
    """It was open when the run was retried, and a restart erases the engine's timers."""


class Journal:
    def __init__(self, run: RunAddress, find_instance: Callable[[], Awaitable[Any]], step: Any, created: int) -> None:
        self.run, self._find_instance, self._step = run, find_instance, step
        self._now = platform.clock_of(step)
        self.instance: Any = None
        self.begun: dict[str, Begun] = {}
        """By `kind:name` and in order, claims included."""
        self.may_have_past = self._now() > created + _JUST_CREATED_MILLIS
        self.has_rollback_begun = False
        """The engine does not hold a later execution to that, and would let it go on."""
        self.retries = 0
        self.salt = ""
        """The run's. Each claim has it, since a client cannot work it out, and needs it for the providers' keys."""
        self.seal: Opener | None = None
        self.obstacle: StepKey | None = None
        """The key of the hold that the run needs, once some of its data has proved unreadable."""
        self.on_obstacle: Callable[[], None] = lambda: None
        self._hidden: set[str] = set()
        self._records: dict[str, str] = {}
        self.outputs: dict[str, str] = {}
        """What the engine holds for steps, by `kind:name`, as far as it came with the log and has not been used."""
        self._reads_outputs = True
        self._cursor: int | None = None  # where the past seemed to end when it was first read
        self._known_event = 0

    async def load(self, never_ran: Container[str] = ()) -> None:
        events = await self._persist(self._read_past)
        self.begun = {}
        for event in events:
            if event["type"] in _ROLLBACK_EVENTS:
                self._note_rollback(event)
            else:
                self._note(event)
        now = self._now()
        for begun in self.begun.values():
            begun.never_ran = begun.never_ran or (begun.kind == "step" and begun.name in never_ran)
            # The engine logs the end of a sleep only if it is asked for that sleep again in the same words.
            begun.done = begun.is_closed or (begun.kind == "sleep" and begun.wake_at <= now)
        self._read_closing_marks()
        self.may_have_past = self.may_have_past or bool(events)
        if self._cursor is None:
            self._cursor = events[-1]["eventId"] if events else 0

    def _note(self, event: LogEvent) -> None:
        kind, name = _EVENTS[event["type"]], without_occurrence(event["stepName"])
        if kind == "sleep" and (took := closing.split_took(name)) is not None:
            self.begun.setdefault(f"wait:{took[0]}", Begun("wait", took[0], is_closed=True, source=took[1]))
            return
        if (begun := self.begun.get(call_id := f"{kind}:{name}")) is None:
            begun = self.begun[call_id] = Begun(kind, name, origin=origin_of(event.get("config")))
            begun.millis, begun.event_type = int(event.get("durationMs", 0)), event.get("eventType", "")
            begun.wake_at = int(event["timestamp"]) + begun.millis
        if event["type"] == "attempt_errored":
            message = str(event["error"].get("message"))
            lead = message[max(message.find(" ms. "), 0) :]
            is_idle = message.endswith((HELD_BACK, STILL_RUNNING)) or lead.startswith((WAITS, TURNED_AWAY))
            begun.idle_attempts += is_idle
            begun.postponements = begun.postponements + lead.startswith(TURNED_AWAY) if is_idle else 0
            begun.never_ran = message.endswith(HELD_BACK) and (begun.never_ran or event["attempt"] == 1)
        elif not event["type"].endswith("_started"):
            begun.is_closed, begun.never_ran, begun.timed_out = True, False, event["type"] == "wait_timed_out"

    def _note_rollback(self, event: LogEvent) -> None:
        # A failure makes the engine call every handler, even if none has anything to undo, and a retry leaves those
        # calls in the log. They follow its note directly, where the retry point used to be.
        last = next(reversed(self.begun.values()), None)
        is_left_over = "stepName" in event and last is not None and closing.is_retry_note(last.name)
        self.has_rollback_begun = self.has_rollback_begun or not is_left_over
        if "stepName" in event and (begun := self.begun.get(f"step:{without_occurrence(event['stepName'])}")):
            begun.has_undo_ended = True

    def _read_closing_marks(self) -> None:
        sleeps = {begun.name for begun in self.begun.values() if begun.kind == "sleep"}
        self.retries, self._hidden = 0, set()
        for call_id, begun in reversed(self.begun.items()):
            begun.has_lost_its_timer = bool(self.retries) and not begun.is_closed
            if not begun.name.startswith("@"):
                continue
            if closing.is_retry_note(begun.name) and begun.done and closing.was_acted_on(begun.name, sleeps):
                self.retries += 1
            elif closing.is_closing_mark(begun.name) and begun.name != closing.HANDOVER:
                self._hidden.add(call_id)

    def is_done(self, call_id: str) -> bool:
        return (begun := self.begun.get(call_id)) is not None and begun.done

    def steps(self) -> list[Begun]:
        """Without the claims."""
        return [each for each in self.begun.values() if each.kind == "step" and not each.name.endswith(CLAIM_MARK)]

    async def entries(self, *, with_records: bool) -> list[Entry]:
        if with_records:
            await self._load_records()
        entries: dict[str, Entry] = {}
        for call_id, begun in self.begun.items():
            if call_id in self._hidden:
                continue
            if begun.kind == "step" and begun.name.endswith(CLAIM_MARK):
                if begun.done:
                    name = begun.name.removesuffix(CLAIM_MARK)
                    entries[f"step:{name}"] = Entry("step", name, False, True)
            elif not (begun.never_ran or (begun.kind == "sleep" and steps_used_at(begun.name) is not None)):
                record = self._records.get(call_id) if with_records and begun.done else None
                if record is not None and is_sealed(record):
                    await self._refuse(begun.name, record)
                undoable = begun.origin == "undoable"
                entries[call_id] = Entry(begun.kind, begun.name, begun.done, call_id in entries, undoable, record)
        return list(entries.values())

    async def record(self, name: str) -> str:
        """That of a step or a claim which is known to have ended."""
        return await self._refuse(name, record) if is_sealed(record := await self._stored(name)) else record

    async def record_in(self, name: str, output: str) -> str:
        """The record of a step whose output the engine has given."""
        return await self._refuse(name, record) if is_sealed(record := await self._unpack(name, output)) else record

    def note_sealed(self, name: str, text: str) -> None:
        self.obstacle = self.obstacle or unreadable_key(name, key_id_of(text))
        self.on_obstacle()

    async def _refuse(self, name: str, text: str) -> NoReturn:
        self.note_sealed(name, text)
        while True:
            await platform.pause(self._step, HOUR)

    async def _unpack(self, name: str, output: str) -> str:
        return unpack(output) if self.seal is None else await self.seal.unpack(name, output)

    async def _stored(self, name: str) -> str:
        if f"step:{name}" not in self._records:
            await self._load_records(f"step:{name}")
        return self._records[f"step:{name}"]

    async def was_begun_by_version_1(self) -> bool:
        steps = [begun for begun in self.begun.values() if begun.kind == "step"]
        if any(begun.origin != "unknown" for begun in steps):
            return any(begun.origin == "version 1" for begun in steps)
        # A log that leaves out the steps' settings still has their records.
        first = next((begun for begun in steps if begun.done), None)
        return first is not None and (await self._stored(first.name)).startswith(_VERSION_1_RECORD)

    async def is_whole(self, step: str, attempt: int, asked: Container[str]) -> bool:
        """Whether the first reading missed nothing. That is exact, given the first attempt of this execution.

        The attempt was logged after all the past. So whatever else began since the reading, this execution asked for.
        """

        def is_the_attempt(event: LogEvent) -> bool:
            is_attempt = event["type"] == "attempt_started" and event["attempt"] >= attempt
            return is_attempt and without_occurrence(event["stepName"]) == step

        def was_missed(event: LogEvent) -> bool:
            if event["type"] == _ROLLBACK_STARTED:
                return True
            call_id = f"{_EVENTS[event['type']]}:{without_occurrence(event['stepName'])}"
            return event["type"] == "attempt_completed" or not (call_id in asked or call_id in self.begun)

        types = ("attempt_started", *_SIGNS_OF_A_PAST)
        events = await self._persist(lambda: read_until(self.instance, types, self._cursor or 0, is_the_attempt))
        missed = [event["eventId"] for event in events if event["type"] in _SIGNS_OF_A_PAST and was_missed(event)]
        self._known_event = max(missed, default=0)
        self._reads_outputs = self._reads_outputs and not missed  # the next reading has to show that very event
        return not missed

    async def _read_past(self) -> list[LogEvent]:
        if self._reads_outputs:
            try:
                return self._keep_outputs(await self._read_all_but(_WITHOUT_OUTPUT, _MOST_OUTPUT_CHARS))
            except TooLarge as reading:
                self._keep_outputs(reading.events)
                self._reads_outputs = False
        return await self._read_all_but(_WITH_OUTPUT, None)

    def _keep_outputs(self, events: list[LogEvent]) -> list[LogEvent]:
        for event in events:
            # Nothing promises that the log has a record whole, and the engine can still be asked for it.
            if isinstance(output := event.get("output"), str) and output.startswith('{"') and output.endswith("}"):
                self.outputs[f"step:{without_occurrence(event['stepName'])}"] = output
        return events

    async def _read_all_but(self, left_out: str, most_chars: int | None) -> list[LogEvent]:
        types = [each for each in (*_EVENTS, *_ROLLBACK_EVENTS) if each != left_out]
        async with open_feed(self.instance, types) as feed:
            events = await feed.read_past(linger=self.may_have_past, most_chars=most_chars)
            while (events[-1]["eventId"] if events else 0) < self._known_event:
                events += await feed.read_more()
            return events

    async def _load_records(self, *more: str) -> None:
        wanted = {call_id for call_id, begun in self.begun.items() if begun.kind == "step" and begun.done}
        for call_id in wanted.intersection(self.outputs).difference(self._records):
            if (output := self.outputs.get(call_id)) is not None:
                self._records[call_id] = await self._unpack(call_id.removeprefix("step:"), output)
        if wanted := wanted.union(more).difference(self._records):
            await self._persist(partial(self._read_records, wanted))

    async def _read_records(self, wanted: set[str]) -> None:
        async with open_feed(self.instance, ["step_completed"]) as feed:
            events = await feed.read_past()
            while True:
                for event in events:
                    if (call_id := f"step:{without_occurrence(event['stepName'])}") in wanted:
                        self._records[call_id] = await self._unpack(call_id.removeprefix("step:"), event["output"])
                        wanted.remove(call_id)
                if not wanted:
                    return
                events = await feed.read_more()

    async def _persist(self, read: Callable[[], Awaitable[T]]) -> T:
        """Going on without the history could repeat a side effect, and failing would undo the run. So it waits."""
        is_stale = self.instance is None
        for failures in count():
            try:
                if is_stale:
                    self.instance = await answer_of(self._find_instance())
                return await read()
            except (platform.PlatformError, WorkflowError, TimeoutError, ValueError, KeyError) as error:
                is_stale, millis = True, min(100 * 2**failures, MINUTE)
                LOGGER.warning("The %s cannot read its history, and tries again in %d ms: %r", self.run, millis, error)
            await platform.pause(self._step, millis)
        raise AssertionError
