"""The Engine over a Store, for one leased run."""

import asyncio
import contextvars
import heapq
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator, KeysView, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from flarestep.core.model._holds import hold_at
from flarestep.core.model._records import (
    EarlierError,
    earlier_errors_of,
    read_record,
    with_earlier_errors,
    write_failure,
)
from flarestep.core.ports import Delivery, Entry, Postponed, StepCall, StepFuture, TryAgain, UndoCall
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._durations import from_epoch_millis
from flarestep.core.values._retry_after import MOST_POSTPONEMENTS
from flarestep.core.values._sealed import is_sealed
from flarestep.runtime._formats import read_claim, read_delivery, read_journal, write_awaited, write_claim
from flarestep.runtime._rows import Progress, Signal, StepRow
from flarestep.runtime._store import Reply, Store, StoreUnavailableError
from flarestep.runtime.execution._leases import persist
from flarestep.runtime.execution._lifecycle import Lifecycle
from flarestep.runtime.execution._transacting import Transacting

_SLOW_MILLIS = 1000


class _Timer(NamedTuple):
    wake_at: int
    position: int
    key: str
    fire: Callable[[], object]


class _Wait(NamedTuple):
    row: StepRow
    event_type: str
    delivery: asyncio.Future[Delivery | None]


class StoreEngine:
    """Recorded calls always replay. Anything else starts only while the run's `Lifecycle` allows it."""

    def __init__(self, store: Store, life: Lifecycle, journal: Sequence[StepRow], tasks: Tasks) -> None:
        self._store, self._life, self._journal, self._tasks = store, life, journal, tasks
        self._loop = asyncio.get_running_loop()
        self.now = store.now
        self.rows = {row.key: row for row in journal}
        self.stored_bytes = sum(len(row.data) for row in journal if row.data)
        self._positions = journal[-1].position if journal else 0
        self.undos: dict[str, UndoCall] = {}
        self.working: dict[Any, StepCall | None] = {}
        """The bodies under way, each with its call, and the writes."""
        self._unwritten: dict[str, StepRow | asyncio.Task[None]] = {}
        """The attempts under way that were not written down first: each as it began, or the task that shows it."""
        self._timers: list[_Timer] = []
        self._waits: dict[str, OrderedDict[str, _Wait]] = {}  # by event type, then by key, oldest first
        self._handing_out: dict[str, bool] = {}  # by event type, whether more has been announced meanwhile
        self._holds: dict[str, str] = {}
        self.fault: BaseException | None = None
        self.has_sealed_event = False
        """A wait has taken an event that cannot be opened. The run is handed back, and its next lease blocks it."""

    @property
    def life(self) -> Lifecycle:
        return self._life

    def continue_under(self, life: Lifecycle) -> None:
        self._life = life

    async def journal(self, *, with_records: bool = False) -> Sequence[Entry]:
        return read_journal(self._journal)

    def steps_left(self) -> None:
        return None

    def _row(self, key: str, progress: Progress, wake_at: int | None = None, data: str | None = None) -> StepRow:
        self._positions += 1
        return StepRow(key, self._positions, progress, 0, self.now(), None, wake_at, False, False, data)

    def _spawn(self, work: Callable[..., Awaitable[object]], *args: Any) -> asyncio.Task[None]:
        self._begin(task := asyncio.Task(self._see_through(work, args), loop=self._loop))
        return task

    def _begin(self, work: asyncio.Future[Any]) -> None:
        self._tasks.begin_work()
        self.working[work] = None

    def _end(self, work: asyncio.Future[Any] | None) -> None:
        self.working.pop(work, None)
        self._tasks.end_work()
        if self.fault or not self._life.may_start:
            self._life.wake()

    async def _see_through(self, work: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        task = asyncio.current_task()
        try:
            await work(*args)
        except Exception as error:
            self.fault = error
        finally:
            self._end(task)

    async def _write(self, row: StepRow) -> bool:
        return self._take_in(row, await persist(self._store.record, self._life.lease, row))

    def _take_in(self, row: StepRow, signal: Signal) -> bool:
        """Whether the row was written."""
        if signal:
            self._life.holding.hear(signal)
            if signal is Signal.LOST:
                return False
        self.rows[row.key] = row
        self.stored_bytes += len(row.data or "")
        if self._life.recoveries and row.progress is Progress.DONE:
            self._life.recoveries = 0
            self._life.wake()
        return True

    def do(self, call: StepCall, kind: str = "step") -> asyncio.Future[str]:
        key = f"{kind}:{call.name}"
        record = StepFuture(loop=self._loop)
        if call.undo is not None:
            self.undos[key] = call.undo
        row = self.rows.get(key)
        if row is not None and row.progress is Progress.DONE:
            record.set_result(row.data or "")
            return record
        if row is not None and row.claimed and call.claim is not None:
            call.claim.fingerprint = read_claim(row)
        if row is not None and row.progress is Progress.WAITING:
            self._retry_later(call, row, record)
        elif self._life.may_start:
            # A first attempt that was only shown has left no mark.
            self._spawn(self._attempt, call, row if row and row.attempts else self._row(key, Progress.RUNNING), record)
        return record

    def _retry_later(self, call: StepCall, row: StepRow, record: asyncio.Future[str]) -> None:
        self._set_timer(row, partial(contextvars.copy_context().run, self._spawn, self._attempt, call, row, record))

    async def _attempt(self, call: StepCall, last: StepRow, record: asyncio.Future[str]) -> None:
        key, position, _, attempts, started_at, _, _, _, _, _ = last
        attempts, claimed, undoable = attempts + 1, call.claim is not None, last.undoable or call.undo is not None
        if call.before_claim is not None and not last.attempts:
            try:
                await call.before_claim.acquire()
            except Postponed as later:
                row = self._postpone(last, later)
                return self._follow_write(self._store.record(self._life.lease, row), call, row, record)
        # After a crash every attempt is written down first, so that a step which kills its worker can be named.
        is_noted = claimed or undoable or self._life.recoveries > 0
        if call.transaction is not None and key.startswith("undo:"):  # which bars a retry before the undo can commit
            is_noted = True
        if is_noted:
            data = write_claim(call.claim.fingerprint) if call.claim else last.data
            begun = StepRow(key, position, Progress.RUNNING, attempts, started_at, None, None, claimed, undoable, data)
            if not await self._write(begun):
                return None
        if call.skips is not None:
            event = (call.skips.type, call.skips.id, call.skips.to_json())
            self._life.holding.hear(await persist(self._store.skip_event, self._life.lease, *event))
        if not self._life.holding.is_fresh and not await self._life.holding.confirm():
            return None
        if not self._life.may_start:
            if is_noted:  # take the attempt back: it has not begun, and must not leave an effect in doubt
                await self._write(last._replace(progress=Progress.WAITING, wake_at=started_at, undoable=undoable))
            if call.before_claim is not None:
                await call.before_claim.release()
            return None
        self.working[task := asyncio.current_task()] = call
        transacting = None
        if call.transaction is not None:
            begun = StepRow(key, position, Progress.RUNNING, attempts, started_at, undoable=undoable)
            transacting = Transacting(self._store, self._life, call, begun, partial(self.working.__setitem__, task))
        elif not is_noted:
            self._unwritten[key] = last
        earlier = earlier_errors_of(last.data) if last.data else ()
        try:
            text = await call.attempt(attempts)
            row = StepRow(key, position, Progress.DONE, attempts, started_at, self.now(), None, claimed, undoable, text)
        except Postponed as later:
            row = self._postpone(last, later)
        except TryAgain as again:
            wake_at, text = self.now() + again.delay_millis, write_failure(again.failure, self.now())
            row = StepRow(key, position, Progress.WAITING, attempts, started_at, None, wake_at, claimed, undoable, text)
            if call.may_wait:  # the attempts of other steps are only looks at something
                earlier += (EarlierError.of(again.failure, attempts, from_epoch_millis(self.now())),)
        finally:
            showing = self._unwritten.pop(key, None)
        if isinstance(showing, asyncio.Task):  # writes that are in flight together may land in any order
            self.working[task] = None
            await showing
        if earlier and row.data and transacting is None:
            row = row._replace(data=with_earlier_errors(row.data, earlier))
        if transacting is None:
            return self._follow_write(self._store.record(self._life.lease, row), call, row, record)
        row, write = transacting.conclude(row)
        self._follow_write(write, call, row, record)

    def _postpone(self, last: StepRow, later: Postponed) -> StepRow:
        """The row as it was before the attempt. Its failure keeps the count of those that have a bound."""
        now, data = self.now(), None if last.claimed else last.data
        count = (read_record(data).failure.attributes.get("postponed", 0) if data else 0) + bool(later.last_record)
        if count > MOST_POSTPONEMENTS:
            ended = last._replace(progress=Progress.DONE, attempts=last.attempts + 1, ended_at=now, wake_at=None)
            return ended._replace(data=later.last_record)
        text = write_failure(replace(later.failure, attributes={"postponed": count} if count else {}), now)
        return last._replace(progress=Progress.WAITING, wake_at=now + later.delay_millis, data=text)

    def _follow_write(
        self, write: Awaitable[Signal], call: StepCall, row: StepRow, record: asyncio.Future[str]
    ) -> None:
        # By a callback, since only from outside a task can the workflow be resumed without another turn of the loop.
        follow = partial(self._after_attempt, call, row, record)
        if isinstance(write, Reply):
            write.observer = follow
        else:
            (write := asyncio.ensure_future(write, loop=self._loop)).add_done_callback(follow)
        self._begin(write)

    def _after_attempt(
        self, call: StepCall, row: StepRow, record: asyncio.Future[str], written: asyncio.Future[Signal]
    ) -> None:
        try:
            if written.cancelled() or not self._take_in(row, written.result()):
                return
            if row.progress is Progress.DONE:
                record.set_result(row.data or "")
            else:
                self._retry_later(call, row, record)
        except StoreUnavailableError:
            self._follow_write(persist(self._store.record, self._life.lease, row), call, row, record)
        except Exception as error:
            self.fault = error
        finally:
            self._end(written)

    def sleep(self, name: str, millis: int) -> asyncio.Future[None]:
        return self.sleep_until(name, self.now() + millis)

    def sleep_until(self, name: str, epoch_millis: int) -> asyncio.Future[None]:
        woken: asyncio.Future[None] = self._loop.create_future()
        row = self.rows.get(key := f"sleep:{name}")
        if row is not None and row.progress is Progress.DONE:
            woken.set_result(None)
        elif row is not None:
            self._set_timer(row, partial(self._end_sleep, row, woken))
        elif self._life.may_start:
            row = self._row(key, Progress.WAITING, epoch_millis)
            self._end_sleep(row, woken) if epoch_millis <= row.started_at else self._spawn(self._lie_down, row, woken)
        return woken

    async def _lie_down(self, row: StepRow, woken: asyncio.Future[None]) -> None:
        if await self._write(row):
            self._set_timer(row, partial(self._end_sleep, row, woken))

    def _end_sleep(self, row: StepRow, woken: asyncio.Future[None]) -> None:
        async def get_up() -> None:
            if await self._write(row._replace(progress=Progress.DONE, ended_at=self.now())):
                woken.set_result(None)

        self._spawn(get_up)

    def wait_for_event(
        self, name: str, event_type: str, timeout_millis: int, codec: Codec = PLAIN
    ) -> asyncio.Future[Delivery | None]:
        delivery: asyncio.Future[Delivery | None] = self._loop.create_future()
        row = self.rows.get(key := f"wait:{name}")
        if row is not None and row.progress is Progress.DONE:
            delivery.set_result(read_delivery(row))
        elif self._life.may_start:
            deadline = self.now() + timeout_millis
            opened = row or self._row(key, Progress.WAITING, deadline, write_awaited(event_type, codec))
            wait = _Wait(opened, event_type, delivery)
            if row is None or not self._waits:
                self._spawn(self._begin_wait, wait)
            else:  # one look at what is buffered does for all the other waits that a replay finds open
                self._set_timer(row, partial(self._on_deadline, wait))
                self._life.notify()
            self._waits.setdefault(event_type, OrderedDict())[key] = wait
        return delivery

    async def _begin_wait(self, wait: _Wait) -> None:
        if not await self._look_for_event(wait):
            self._set_timer(wait.row, partial(self._on_deadline, wait))

    async def _look_for_event(self, wait: _Wait) -> bool:
        """Whether the wait has ended."""
        signal, row = await persist(self._store.take_event, self._life.lease, wait.row, wait.event_type)
        if is_sealed(row.data):
            self.has_sealed_event = True
            self._life.leave()
            return True
        if row.key not in (waits := self._waits.get(wait.event_type, OrderedDict())):
            self._life.holding.hear(signal)
            return True
        if not self._take_in(row, signal) or row.progress is not Progress.DONE:
            return False
        del waits[row.key]
        if not waits:
            del self._waits[wait.event_type]
        self._holds.pop(row.key, None)
        wait.delivery.set_result(read_delivery(row))
        return True

    async def _hand_out(self, event_type: str) -> None:
        """Serve the oldest waits of a type, in batches that double, until one finds that no event is left."""
        served, has_more = 0, True
        while has_more and self._life.may_start:
            self._handing_out[event_type] = False
            batch = list(islice(self._waits.get(event_type, OrderedDict()).values(), max(served, 1)))
            ended = await asyncio.gather(*map(self._look_for_event, batch))
            served += sum(ended)
            has_more = bool(batch) and (all(ended) or self._handing_out[event_type])
        del self._handing_out[event_type]
        if self._life.may_start:
            self.fire_due_timers()
        self._life.wake()

    def _on_deadline(self, wait: _Wait) -> None:
        async def time_out() -> None:
            if not await self._look_for_event(wait):  # the store's clock is a little behind ours
                self._set_timer(wait.row._replace(wake_at=self.now() + 5), partial(self._on_deadline, wait))

        self._spawn(time_out)

    def _set_timer(self, row: StepRow, fire: Callable[[], object]) -> None:
        heapq.heappush(self._timers, _Timer(row.wake_at or 0, row.position, row.key, fire))
        if hold_at(name := row.key.partition(":")[2]) is not None:
            self._holds[row.key] = name
        self._life.wake()

    # What follows is for the executor, which decides when parked calls are woken and when the run is suspended.

    def next_wake(self) -> int | None:
        if self._handing_out:  # an event that came before a timer ran out must win a race against it
            return None
        timers = self._timers
        while timers and (row := self.rows.get(timers[0].key)) is not None and row.progress is Progress.DONE:
            heapq.heappop(timers)
        return timers[0].wake_at if timers else None

    def show_slow_steps(self) -> None:
        """Write the row of each step that has been under way for a while, so that a short one costs no such write.

        The row does not count the attempt, and has as its `wake_at` when that was due. A replay makes nothing of it.
        """
        long_ago = self.now() - _SLOW_MILLIS
        for key, last in self._unwritten.items():
            if isinstance(last, StepRow) and (due := last.wake_at or last.started_at) <= long_ago:
                self._unwritten[key] = self._spawn(self._write, last._replace(progress=Progress.RUNNING, wake_at=due))

    def fire_due_timers(self) -> None:
        now = self.now()
        while (wake_at := self.next_wake()) is not None and wake_at <= now:
            timer = heapq.heappop(self._timers)
            self._holds.pop(timer.key, None)
            timer.fire()

    def awaited_types(self) -> KeysView[str]:
        return self._waits.keys()

    def take_events(self, event_types: Sequence[str]) -> None:
        for event_type in filter(self._waits.__contains__, event_types):
            if event_type not in self._handing_out:
                self._spawn(self._hand_out, event_type)
            self._handing_out[event_type] = True

    def parked_rows(self) -> Iterator[StepRow]:
        return (row for timer in self._timers if (row := self.rows.get(timer.key)) and row.progress is Progress.WAITING)

    def hold_names(self) -> Collection[str]:
        """The parked sleeps and waits that stand for holds."""
        return self._holds.values()

    def cancel_work(self, *, everything: bool) -> None:
        """Unless `everything` is to go, only the bodies whose cancellation leaves nothing in doubt."""
        for task, call in self.working.items():
            if everything or (call is not None and not call.claim and call.undo is None):
                task.cancel()

    def drop_parked(self) -> None:
        self._timers.clear()
        self._waits.clear()
        self._holds.clear()

    def has_open_effect(self) -> bool:
        """Whether a side effect or an undoable step has begun and has no outcome. Any thread may ask."""
        rows = list(self.rows.values())
        return any(row.progress is Progress.RUNNING and (row.claimed or row.undoable) for row in rows)
