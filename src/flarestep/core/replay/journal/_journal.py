"""What a run has begun, and the only way to its engine.

A retry deletes nothing. It adds a note, which says what to make again under a new name, and what to set aside.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from flarestep.core.model._failure import Failure, undo_missing
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import (
    had_undo,
    read_record,
    write_failure,
    write_record,
)
from flarestep.core.model._status import DELAYED_START
from flarestep.core.ports import Claim, Delivery, Engine, Entry, StepCall, TryAgain, UndoCall, UndoFailed
from flarestep.core.replay.journal._undo_search import UndoSearch
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._json import dumps, loads

T = TypeVar("T")

# With these in a journal, a replay cannot begin without the records.
_NEEDS_RECORDS = (Role.RETRY, Role.RERUN, Role.ANSWER, Role.ADOPT)
_LONG_HISTORY = 500


class RetryNote(NamedTuple):
    again: list[str]
    aside: list[str]
    rerun: int = 0
    """Its number among those that `run_retry=` made, if it is one of them."""
    bug: dict[str, Any] | None = None
    """The `step`, the `build` and `why` it blocks, if it was made for a bug."""
    position: int = -1


class Journal:
    def __init__(self, engine: Engine, tasks: Tasks) -> None:
        self.engine, self._tasks = engine, tasks
        self.entries: dict[str, Entry] = {}
        """What was begun before this replay, by id and in order."""
        self.marked: list[tuple[int, StepKey]] = []
        """The positions and keys of the entries that have a role."""
        self.retries: list[RetryNote] = []
        self.rehearsed: dict[str, str] = {}
        """Fingerprints for records of version 1, which has none, from a replay of the run as it was before a retry."""
        self.handlers: dict[int, tuple[str, ...]] = {}
        """What such a replay would have set aside, by the position of the retry's note."""
        self.replaying: set[asyncio.Future[Any]] = set()
        """Work that stands between a task and calls that it has made before."""
        self.dead_ends: dict[str, asyncio.Future[None]] = {}
        """For steps that are about to be made and may stand before an undo: when to make each without a record."""
        self.explanations: dict[str, str] = {}
        self.can_replay_again = True
        self._made: dict[str, asyncio.Future[Any]] = {}  # an engine takes each name once in an execution
        self._guarded: dict[str, tuple[bool, bool]] = {}  # of those, whether each is claimed and undoable
        self._assumed: dict[str, str] = {}  # records that count before they are stored
        self._times_again: dict[str, int] = {}
        self._disowned: set[str] = set()
        self._waived: set[str] = set()
        self._search: UndoSearch | None = None
        self._has_records = False
        self._let_go = 0
        self._room_at_start = engine.steps_left()

    async def load(self) -> None:
        self._tasks.begin_work()
        try:
            entries = await self.engine.journal()
        finally:
            self._tasks.end_work()
        for entry in entries:
            self._add(entry)
        if self.marked and any(key.role in _NEEDS_RECORDS for _, key in self.marked):
            await self.load_records()
            self._read_retries()

    async def load_records(self) -> None:
        """Some engines leave them out at first, since only a retried run or changed code needs them all."""
        if self._has_records or all(e.record or e.kind != "step" or not e.done for e in self.entries.values()):
            return
        with self.reading():
            entries = await self.engine.journal(with_records=True)
        for entry in entries:
            undoable = entry.undoable or had_undo(entry.name, entry.record)
            if entry.record is not None:
                self.entries[f"{entry.kind}:{entry.name}"] = entry._replace(undoable=undoable)
        self._has_records = True

    def _add(self, entry: Entry) -> None:
        entry_id = f"{entry.kind}:{entry.name}"
        if entry_id not in self.entries and "@" in entry.name:
            self.marked.append((len(self.entries), StepKey.parse(entry.name, entry.kind)))
        self.entries[entry_id] = entry

    def _read_retries(self) -> None:
        notes = ((position, self.value_of(key)) for position, key in self.marked if _is_retry(key))
        self.retries = [RetryNote(**note, position=position) for position, note in notes if note is not None]

    def begin_replay(self, retries: int | None = None) -> None:
        """Take in what this execution has begun, and see the run as it stood after so many retries, or after all."""
        if self._made:
            for made_id, future in self._made.items():
                key, claimed, undoable = StepKey.from_id(made_id), *self._guarded.get(made_id, (False, False))
                record = future.result() if future.done() and key.kind == "step" else None
                self._add(Entry(key.kind, key.text, future.done(), claimed, undoable, record))
            self._read_retries()
        self._times_again = {}
        for note in self.retries[:retries]:
            for stored in map(StepKey.from_id, note.again):
                own = stored.without(Role.AGAIN).id
                self._times_again[own] = max(self._times_again.get(own, 0), int(stored.detail(Role.AGAIN) or 0) + 1)

    async def add_retry(self, note: RetryNote, delay_millis: int = 0, failure: Failure | None = None) -> None:
        """A delay is served between two attempts to write the note, since Cloudflare would bill a sleep."""
        await asyncio.shield(self._made[self._begin_retry(note, delay_millis, failure).id])

    def add_past_retry(self, note: RetryNote) -> None:
        """One that version 1 made holds at once, since a run that is being undone can write no note."""
        self._assumed[self._begin_retry(note, 0, None).id] = write_record("value", _facts_of(note), self.engine.now())

    def _begin_retry(self, note: RetryNote, delay_millis: int, failure: Failure | None) -> StepKey:
        async def attempt(number: int) -> str:
            if number == 1 and delay_millis and failure is not None:
                raise TryAgain(delay_millis, failure)
            return write_record("value", _facts_of(note), self.engine.now())

        number = note.rerun or 1 + sum(not each.rerun for each in self.retries)
        key = StepKey.of_run(Role.RERUN if note.rerun else Role.RETRY, number)
        self.do(key, StepCall(key.text, attempt, 2, MINUTE))
        return key

    def close(self) -> None:
        if self._search is not None:
            self._search.close()
        self._made = {key: made for key, made in self._made.items() if key.startswith("wait:")}  # for `held_events`

    # What is known.

    @property
    def size(self) -> int:
        return len(self.entries.keys() | self._made.keys())

    @property
    def has_calls(self) -> bool:
        """Whether the workflow's code has made any, in this execution or before."""
        if not (self.entries or self._made):
            return not self.can_replay_again
        return not self.can_replay_again or any(
            StepKey.from_id(each).path not in ("", DELAYED_START) for each in chain(self.entries, self._made)
        )

    def stored(self, key: StepKey) -> StepKey:
        """The key under which it is stored now."""
        times = self._times_again.get(key.id) if self._times_again else None
        return key.plus(Role.AGAIN, times, key.kind) if times else key

    def has(self, key: StepKey) -> bool:
        return self.stored(key).id in self.entries

    def is_done(self, key: StepKey) -> bool:
        return (entry := self.entries.get(self.stored(key).id)) is not None and entry.done

    def is_after(self, later: StepKey, earlier: StepKey) -> bool:
        ids = (self.stored(earlier).id, self.stored(later).id)
        return tuple(each for each in self.entries if each in ids) == ids

    def record_of(self, key: StepKey) -> str | None:
        stored = self.stored(key).id
        if (made := self._made.get(stored)) is not None and made.done():
            return str(made.result())
        return self._assumed.get(stored) or ((entry := self.entries.get(stored)) and entry.record)

    def value_of(self, note: StepKey) -> Any:
        return (record := self.record_of(note)) and loads(read_record(record).json)

    @property
    def is_long(self) -> bool:
        """Whether this execution has asked for so much that the run had better continue as new."""
        left, room = self.engine.steps_left(), self._room_at_start
        is_near_limit = left is not None and room is not None and left <= room // 4
        return is_near_limit or len(self._made) + self._let_go >= _LONG_HISTORY

    def steps_left(self) -> int | None:
        # A later replay repeats calls that cost nothing, so what is left would understate the room for them.
        return self._room_at_start if self.retries else self.engine.steps_left()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around the fetching of something that is stored."""
        self.replaying.add(ended := asyncio.get_running_loop().create_future())
        self._tasks.begin_work()
        try:
            yield
        finally:
            self._tasks.end_work()
            self.replaying.discard(ended)
            ended.set_result(None)

    # Calls to the engine.

    def do(self, key: StepKey, call: StepCall) -> asyncio.Future[str]:
        if self._times_again:
            key = self.stored(key)
            call.name = key.text
        elif not (self.entries or call.claim or call.undo or call.transaction or key.id in self._made):
            made = self._made[key.id] = self.engine.do(call)  # the commonest case by far
            return made
        return self._do(key, call)

    def _do(self, key: StepKey, call: StepCall) -> asyncio.Future[str]:
        if (made := self._made.get(key.id)) is not None:
            return made
        if (is_effect := call.claim is not None or call.transaction is not None) or call.undo is not None:
            self._guarded[key.id] = (is_effect, call.undo is not None)
            if call.undo is not None and key.id in self.entries:
                call.undo = self._vetted(key, call.undo)
        made = self.engine.do(call)
        dead_end = self.dead_ends.pop(key.id, None)
        if (dead_end or (key.roles and key.has(Role.EARLY))) and not made.done():
            made = self.undo_search().follow(call, made, dead_end)
        return self._note_made(key, made)

    def sleep(self, key: StepKey, millis: int) -> asyncio.Future[None]:
        return self._once(key, lambda name: self.engine.sleep(name, millis))

    def sleep_until(self, key: StepKey, epoch_millis: int) -> asyncio.Future[None]:
        return self._once(key, lambda name: self.engine.sleep_until(name, epoch_millis))

    def wait(
        self, key: StepKey, event_type: str, timeout_millis: int, codec: Codec = PLAIN
    ) -> asyncio.Future[Delivery | None]:
        return self._once(key, lambda name: self.engine.wait_for_event(name, event_type, timeout_millis, codec))

    def note(self, key: StepKey, decide: Callable[[], Awaitable[Any]]) -> asyncio.Future[str]:
        """Record a decision of flarestep's own. `read_note` gives it back, the same on every replay."""

        async def attempt(_number: int) -> str:
            return write_record("value", dumps(await decide()), self.engine.now())

        return self.do(key, StepCall(key.text, attempt, 1, MINUTE))

    async def write(self, key: StepKey, value: Any) -> Any:
        """A note whose value is at hand. If it was written before, that value holds."""
        return (await read_note(self.note(key, partial(constant, value))))[0]

    def _once(self, key: StepKey, begin: Callable[[str], asyncio.Future[T]]) -> asyncio.Future[T]:
        key = self.stored(key)
        return self._made.get(key.id) or self._note_made(key, begin(key.text))

    def _note_made(self, key: StepKey, made: asyncio.Future[T]) -> asyncio.Future[T]:
        self._made[key.id] = made
        if self.entries and not made.done():
            entry = self.entries.get(key.id)
            if (entry is not None and entry.done) or key.has(Role.EARLY):
                self.replaying.add(made)
                made.add_done_callback(self.replaying.discard)
        return made

    def let_go(self, key: StepKey) -> None:
        """Free a large record, at the price that only a new execution can replay the run."""
        self._made.pop(self.stored(key).id, None)
        self.can_replay_again = False
        self._let_go += 1

    # Undos.

    def undo_search(self) -> UndoSearch:
        self._search = self._search or UndoSearch(self._tasks, self.unknown_undos)
        return self._search

    def _vetted(self, key: StepKey, undo: UndoCall) -> UndoCall:
        disowned, waived = self._disowned, self._waived

        async def attempt(record: str | None, number: int) -> None:
            if key.id in disowned:
                raise UndoFailed(undo_missing(key.text))
            await undo.attempt(record, number)

        return dataclasses.replace(
            undo, attempt=attempt, applies=lambda record: key.id not in waived and undo.applies(record)
        )

    def disown_undo(self, key: StepKey, is_disowned: bool = True) -> None:
        """An undo that was handed over with other arguments than the step had would reverse the wrong thing."""
        (self._disowned.add if is_disowned else self._disowned.discard)(self.stored(key).id)

    def unknown_undos(self) -> list[StepKey]:
        """The stored keys of the steps that had an undo, which this execution does not know."""
        return [
            StepKey.from_id(entry_id)
            for entry_id, entry in self.entries.items()
            if entry.undoable and entry_id not in self._waived
            if entry_id in self._disowned or not self.has_given_undo(entry_id)
        ]

    def has_given_undo(self, entry_id: str) -> bool:
        return self._guarded.get(entry_id, (False, False))[1]

    def is_superseded(self, stored: StepKey) -> bool:
        return int(stored.detail(Role.AGAIN) or 0) < self._times_again.get(stored.without(Role.AGAIN).id, 0)

    def waive_undo(self, stored: StepKey) -> asyncio.Future[str]:
        """An engine that finds an undo unknown runs none before it, so it is given one that does nothing."""

        async def give_up(_number: int) -> str:
            return write_failure(
                Failure("Dropped", "The code no longer has this step.", stored.text), self.engine.now()
            )

        self._waived.add(stored.id)
        nothing = UndoCall(lambda _record, _number: constant(None), lambda _record: False, 1, MINUTE)
        claim = Claim() if self.entries[stored.id].claimed else None
        return self._do(stored, StepCall(stored.text, give_up, 1, MINUTE, claim, nothing))


def _facts_of(note: RetryNote) -> str:
    return dumps({name: value for name, value in note._asdict().items() if name != "position"})


def _is_retry(key: StepKey) -> bool:
    return key.kind == "step" and key.role in (Role.RETRY, Role.RERUN)


async def read_note(note: asyncio.Future[str]) -> tuple[Any, int]:
    """Its value, and when it was written."""
    record = read_record(await asyncio.shield(note))
    return loads(record.json), record.at


async def constant(value: T) -> T:
    return value
