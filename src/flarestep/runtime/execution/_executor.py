"""Takes one leased run as far as it can go: to its end, or until it has to wait."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from flarestep.core.calls._generations import next_envelope
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure, cancelled_with
from flarestep.core.model._holds import read_holds, write_holds
from flarestep.core.model._status import State
from flarestep.core.model.finding._causes import cause_of_failure, cause_of_holds
from flarestep.core.ports import StepCall
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.core.values._json import dumps, loads
from flarestep.runtime._formats import cause_of_retrying, fresh_salt, held_rows, new_run, read_envelope
from flarestep.runtime._key_use import KeyUse
from flarestep.runtime._rows import (
    CANCELLING,
    LONG_HISTORY_ROWS,
    EventRow,
    LeasedRun,
    LongHistory,
    NewRun,
    Retention,
    Signal,
    StepRow,
)
from flarestep.runtime._store import Store
from flarestep.runtime.execution._deployment import Deployment, LiveRun
from flarestep.runtime.execution._dormant import DormantRuns
from flarestep.runtime.execution._engine import StoreEngine
from flarestep.runtime.execution._leases import Holding, persist
from flarestep.runtime.execution._lifecycle import Lifecycle, Phase
from flarestep.runtime.execution._slots import Slots
from flarestep.runtime.execution._suspects import crash_ending, is_beyond_undoing, is_guilty, is_suspect, share_of
from flarestep.runtime.execution._undoing import steps_to_undo, undo_all
from flarestep.runtime.execution._unreadable import block, obstacle_in_run, obstacle_in_steps

# A long history costs time to replay. Its run therefore lingers, keeping its lease for a time in proportion, and stays
# dormant after that if there is room. That keeps a run which parks at every step linear in time.
_LINGER_SECONDS_PER_ROW = 0.002
_LONGEST_LINGER_SECONDS = 30.0


@dataclass(slots=True)
class Workplace:
    """What the executors of one worker share."""

    store: Store
    slots: Slots
    dormant: DormantRuns
    retention: Retention
    key_use: KeyUse | None = None
    lingering: set[Lifecycle] = field(default_factory=set)
    """A run that is taken out of this, and woken, parks."""


class _Stop(Enum):
    DONE = auto()
    PARKED = auto()
    INTERRUPTED = auto()  # the phase lets nothing start, and nothing is under way any more


class Executor:
    _live: LiveRun

    def __init__(self, place: Workplace, deployment: Deployment, leased: LeasedRun, holding: Holding) -> None:
        self._place, self._store, self._deployment, self._leased = place, place.store, deployment, leased
        self.life = Lifecycle(holding, leased.recoveries)
        self.engine: StoreEngine | None = None
        """From when the workflow starts until the run is discarded or becomes dormant."""
        self._mark = 0  # of the last time that every task was parked
        self._beats_seen = 0

    def _envelope(self) -> Envelope:
        return read_envelope(self.life.lease.id, self._leased.envelope)

    def bodies(self) -> dict[Any, StepCall]:
        """The step bodies under way, by task. Any thread may ask."""
        working = {} if (engine := self.engine) is None else engine.working.copy()
        return {task: call for task, call in working.items() if call is not None}

    async def run(self) -> None:
        leased, life = self._leased, self.life
        if (obstacle := obstacle_in_run(leased, self._place.key_use)) is not None:
            return await block(self._store, self._deployment, leased, obstacle)
        if is_suspect(leased.recoveries) and not await self._take_turn():
            return await self._hand_back()
        if is_beyond_undoing(leased.recoveries):
            return await self._end(leased.ending or CANCELLING, Failure("WorkerCrashed", "Its undos did not run."))
        live = await self._wake_dormant() if life.lease.id in self._place.dormant else None
        if live is None:
            steps = await self._read_history() if isinstance(leased.steps, LongHistory) else leased.steps
            if steps and (obstacle := obstacle_in_steps(steps)) is not None:
                return await block(self._store, self._deployment, leased, obstacle)
            live = self._start(steps)
        self._live, self.engine = live, live.engine
        ending = leased.ending or (crash_ending(live.engine.rows.values()) if is_guilty(leased.recoveries) else None)
        if ending or leased.pausing:
            life.holding.hear(Signal.END if ending else Signal.PAUSE)
        try:
            if (ending := await self._go_forward(ending)) is not None:
                await self._go_back(ending)
        finally:
            life.enter(Phase.CLOSING)
            if self.engine is not None:
                live.discard()
        return None

    async def _take_turn(self) -> bool:
        """Wait for a suspect's share of the slots. The worker has taken one crash off its count for that time."""
        life, slots = self.life, self._place.slots
        life.enter(Phase.QUEUING)
        slots.release(life)
        await slots.take(life, share_of(life.recoveries, slots.size))
        if life.phase is not Phase.QUEUING:
            return False
        life.holding.hear(await persist(self._store.set_recoveries, life.lease, life.recoveries))
        message = "The %s has been in %d workers that died, with no step done between, and now runs apart."
        LOGGER.warning(message, self._envelope().address, life.recoveries)
        life.enter(Phase.WORKING)
        return True

    async def _hand_back(self) -> None:
        await persist(self._store.park, self.life.lease, State.QUEUED, self._store.now(), (), ())

    async def _read_history(self) -> Sequence[StepRow]:
        if (history := await persist(self._store.history, self.life.lease.id)) is None:
            self.life.holding.hear(Signal.LOST)
            return ()
        return history[1]

    async def _wake_dormant(self) -> LiveRun | None:
        buffered = await persist(self._store.buffered_types, self.life.lease.id)
        if (live := self._place.dormant.wake(self._leased, self._deployment.build, buffered)) is not None:
            live.engine.continue_under(self.life)
            self.life.notify()
        return live

    def _start(self, journal: Sequence[StepRow]) -> LiveRun:
        tasks = Tasks()
        engine = StoreEngine(self._store, self.life, journal, tasks)
        deployment = self._deployment
        if digest_key := self._leased.digest_key:
            deployment = replace(deployment, services=replace(deployment.services, digest_key=digest_key))
        execution = deployment.prepare(self._envelope(), engine, tasks)
        return LiveRun(self._deployment.build, len(self._leased.envelope), engine, tasks, execution, execution.start())

    async def _go_forward(self, ending: str | None) -> str | None:
        """Execute the workflow. If the run then has to be undone, returns the ending that it is to have."""
        stop = await self._drive(self._live.workflow)
        if self.life.phase is Phase.LOST:
            return None
        if self.life.phase is Phase.ENDING:
            return ending or CANCELLING
        if stop is not _Stop.DONE:
            await self._park(stop)
            return None
        outcome = self._live.workflow.result()
        if outcome.failure is not None:
            return dumps(outcome.failure.to_dict())
        if outcome.next_payload_json is not None:
            return CANCELLING if await self._continue(outcome.next_payload_json) is Signal.END else None
        is_cancelled = await self._finish(State.COMPLETE, outcome.output_json, None) is Signal.END
        return CANCELLING if is_cancelled else None

    async def _continue(self, payload_json: str) -> Signal:
        self.life.enter(Phase.CLOSING)
        following = new_run(next_envelope(self._envelope(), payload_json, self._store.now()), fresh_salt())
        if (held := await self._held_events()) is None:
            return Signal.LOST
        return await persist(self._store.continue_run, self.life.lease, following.envelope, held)

    async def _held_events(self) -> Sequence[EventRow] | None:
        """None if one cannot be opened. To end the run would lose that event, so it has been handed back instead."""
        if (engine := self.engine) is None or not self._live.execution.has_mail:
            return ()
        engine.cancel_work(everything=False)
        while engine.working:  # a wait that was left open may be taking an event just now
            await asyncio.wait(engine.working)
        if engine.has_sealed_event:
            await self._hand_back()
            return None
        return held_rows(self._live.execution.held_events())

    async def _go_back(self, ending: str) -> None:
        """Run the undos, and end the run."""
        engine, life = self._live.engine, self.life
        life.enter(Phase.ENDING)
        await self._live.execution.stop()
        engine.cancel_work(everything=False)
        if not steps_to_undo(engine):
            return await self._end(ending, None)
        if (in_force := await persist(self._store.begin_ending, life.lease, ending)) is None:
            return None
        engine.drop_parked()
        life.enter(Phase.UNDOING)
        undoing = self._live.tasks.spawn(undo_all(engine))
        stop = await self._drive(undoing)
        if life.phase is Phase.LOST:
            return None
        return await (self._end(in_force, undoing.result()) if stop is _Stop.DONE else self._park(stop))

    async def _drive(self, task: asyncio.Task[Any]) -> _Stop:
        """Serve the run's timers and events until the task ends or the run has to be given up."""
        engine, life = self._live.engine, self.life
        task.add_done_callback(life.wake)
        resting: asyncio.Task[int] | None = None
        try:
            while life.phase is not Phase.LOST:
                if engine.fault is not None:
                    raise engine.fault
                if self._leased.recoveries and not life.recoveries:
                    self._place.slots.release(life, keep=1)  # it has completed a call, and is no suspect any more
                if task.done() and (life.may_start or not engine.working):
                    return _Stop.DONE
                if life.phase is Phase.ENDING:
                    engine.cancel_work(everything=False)
                    self._live.execution.reach_undos()
                elif life.may_start:
                    await self._serve_parked()
                elif not engine.working:
                    break
                if resting is not None and resting.done():
                    self._mark, resting = resting.result(), None
                    if self._is_parked(task) and not (life.may_start and await self._stays()):
                        return _Stop.PARKED if life.may_start and self._is_parked(task) else _Stop.INTERRUPTED
                    continue
                if resting is None and (life.phase is Phase.ENDING or engine.next_wake() is not None):
                    resting = asyncio.create_task(self._live.tasks.rest())
                    resting.add_done_callback(life.wake)
                await life.doze(self._seconds_to_timer() if life.may_start else None)
            return _Stop.INTERRUPTED
        finally:
            task.remove_done_callback(life.wake)
            if resting is not None:
                resting.cancel()

    def _is_parked(self, task: asyncio.Task[Any]) -> bool:
        # A workflow that has returned is still, too, and may have left a race's timer behind.
        return self._live.is_parked(self._mark) and not task.done()

    async def _serve_parked(self) -> None:
        engine = self._live.engine
        if self._beats_seen != self.life.holding.beats:
            self._beats_seen = self.life.holding.beats
            engine.show_slow_steps()
        # Events first: one that came before a timer ran out must win a race against it.
        if self.life.take_news() and engine.awaited_types():
            engine.take_events(await persist(self._store.buffered_types, self.life.lease.id))
        if self.life.may_start:
            engine.fire_due_timers()

    def _seconds_to_timer(self) -> float | None:
        wake_at = self._live.engine.next_wake()
        return None if wake_at is None else max(wake_at - self._store.now(), 0) / 1000

    async def _stays(self) -> bool:
        """Whether a run whose tasks are all parked goes on under this lease. It may linger to find out."""
        engine, place = self._live.engine, self._place
        if (to_timer := self._seconds_to_timer()) is None:
            return True
        if not self._is_costly_to_replay() or len(place.lingering) >= place.slots.size or self.life.recoveries:
            return False
        seconds = min(len(engine.rows) * _LINGER_SECONDS_PER_ROW, _LONGEST_LINGER_SECONDS)
        return bool(engine.awaited_types() or to_timer <= seconds) and await self._linger(seconds)

    def _is_costly_to_replay(self) -> bool:
        engine = self._live.engine
        # A hold has to show in the store, and only a replay can lift it.
        return len(engine.rows) >= LONG_HISTORY_ROWS and not engine.hold_names()

    async def _linger(self, seconds: float) -> bool:
        """Wait, without a slot, for something to do. False if nothing came."""
        life, place, deadline = self.life, self._place, time.monotonic() + seconds
        place.lingering.add(life)
        place.slots.release(life)
        try:
            while life.may_start and self._seconds_to_timer() and not await self._event_has_come():
                if life not in place.lingering or (left := deadline - time.monotonic()) <= 0:
                    return False
                await life.doze(min(left, self._seconds_to_timer() or 0))
        finally:
            place.lingering.discard(life)
        await place.slots.take(life)
        return True

    async def _event_has_come(self) -> bool:
        if not self.life.take_news():
            return False
        buffered = await persist(self._store.buffered_types, self.life.lease.id)
        if has_come := not self._live.engine.awaited_types().isdisjoint(buffered):
            self.life.notify()  # it is still news, for `_serve_parked`
        return has_come

    async def _park(self, stop: _Stop) -> None:
        live, engine, life = self._live, self._live.engine, self.life
        stored_holds = write_holds(engine.hold_names(), live.execution.explanations)
        holds = read_holds(stored_holds)
        if stop is _Stop.PARKED:
            blocked = any(hold.blocks for hold in holds)
            state, wake_at = State.BLOCKED if blocked else State.WAITING, engine.next_wake()
        else:
            state, wake_at = State.QUEUED, engine.now()
        cause = cause_of_holds(holds) or cause_of_retrying(engine.parked_rows())
        may_stay = stop is _Stop.PARKED and life.phase is Phase.WORKING and self._is_costly_to_replay()
        life.enter(Phase.CLOSING)
        if may_stay and self._place.dormant.keep(live, life.lease, self._mark):
            self.engine = None
        else:
            await live.execution.stop()
            while engine.working:
                await asyncio.wait(engine.working)
        build = live.build if state is State.BLOCKED and any(hold.awaits_code for hold in holds) else None
        await persist(
            self._store.park, life.lease, state, wake_at, list(engine.awaited_types()), stored_holds, build, cause
        )

    async def _end(self, ending: str, undo: Failure | None) -> None:
        if ending != CANCELLING:
            failure = replace(Failure.from_dict(loads(ending)), undo=undo)
            if (signal := await self._finish(State.FAILED, None, failure)) is Signal.GO:
                LOGGER.error("The %s failed. %s", self._envelope().address, self._for_log(failure))
            if signal is not Signal.END:
                return
        if await self._finish(State.CANCELLED, None, undo and cancelled_with(undo)) is Signal.GO and undo:
            LOGGER.error(
                "The %s was cancelled, and is not wholly undone. %s", self._envelope().address, self._for_log(undo)
            )

    def _for_log(self, failure: Failure) -> Failure:
        return failure.outline() if self._deployment.services.is_encrypted else failure

    async def _finish(self, state: State, output: str | None, error: Failure | None) -> Signal:
        self.life.enter(Phase.CLOSING)
        registry, retention = self._deployment.registry, self._place.retention
        if registry.retentions and (own := registry.retentions.get(self._envelope().name)) is not None:
            retention = retention.under(own)
        failure, kept = error and dumps(error.to_dict()), retention.of(state)
        held, cause = await self._held_events(), error and cause_of_failure(error)
        if held is None:
            return Signal.LOST
        alerts = () if error is None else self._alerts_of(state, error)
        signal = await persist(self._store.finish, self.life.lease, state, output, failure, kept, held, cause, alerts)
        if (interceptor := self._deployment.services.interceptor) is not None and signal is Signal.GO:
            interceptor.on_end(self._envelope(), state, self._store.now())
        return signal

    def _alerts_of(self, state: State, error: Failure) -> Sequence[NewRun]:
        """They are created as the run ends, so no crash can lose or repeat one."""
        alerts = self._deployment.registry.alerts
        if alerts is None or not alerts.covers_failure_of(envelope := self._envelope()):
            return ()
        alert = alerts.of_failure(envelope, state, error, str(self.life.lease.epoch), self._store.now())
        return [new_run(alert, fresh_salt())]
