"""Leases due runs and executes them, as many at once as there are slots."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay.tasks._deadlines import Deadlines
from flarestep.runtime._key_use import KeyUse
from flarestep.runtime._rows import LeasedRun, Retention
from flarestep.runtime._store import ALARM, BLOCKED, EVERYTHING, WORK, Store, StoreUnavailableError
from flarestep.runtime.execution._alarms import Alarms
from flarestep.runtime.execution._deployment import Deployment
from flarestep.runtime.execution._dormant import DormantRuns
from flarestep.runtime.execution._executor import Executor, Workplace
from flarestep.runtime.execution._leases import Heartbeat, persist
from flarestep.runtime.execution._lifecycle import Phase
from flarestep.runtime.execution._pace import IDLE_POLL_SECONDS, Pace
from flarestep.runtime.execution._slots import Slots
from flarestep.runtime.execution._stalls import StallWatch
from flarestep.runtime.execution._suspects import is_suspect


class Worker:
    def __init__(
        self,
        store: Store,
        deployment: Deployment,
        concurrency: int,
        lease_millis: int,
        retention: Retention,
        key_use: KeyUse | None = None,
    ) -> None:
        self._store, self._deployment, self._lease_millis = store, deployment, lease_millis
        self._slots = Slots(concurrency, self._on_slot_free)
        self.dormant = DormantRuns()
        self._place = Workplace(store, self._slots, self.dormant, retention, key_use)
        self._heartbeat = Heartbeat(store, lease_millis)
        self.only: list[str] | None = None
        """If set, the ids of the only runs to lease."""
        self._pace = self._new_pace()
        self._alarms = Alarms(store)
        self._executors: dict[str, Executor] = {}
        self._tasks: dict[asyncio.Task[None], Executor] = {}
        self._stirred = asyncio.Event()
        self._stalls: StallWatch | None = None
        self._deadlines: Deadlines | None = None
        self._is_stopping = False
        self.leases_taken = 0

    def _new_pace(self) -> Pace:
        return Pace(self._store, self._lease_millis / 1000, self._heartbeat.period, heals=self.only is None)

    def deploy(self, deployment: Deployment) -> None:
        """Execute this code from each run's next lease on."""
        services = dataclasses.replace(deployment.services, deadlines=self._deadlines)
        self._deployment = dataclasses.replace(deployment, services=services)
        self._pace.note_block()
        self.look_again()

    def stop(self) -> None:
        self._is_stopping = True
        self._stirred.set()

    def is_stuck(self) -> bool:
        """Whether its event loop has been blocked for longer than the blocker may take."""
        return self._stalls is not None and self._stalls.is_stuck

    def look_again(self) -> None:
        if not self._pace.may_have_work:
            self._pace.may_have_work = True
            self._stirred.set()

    def _on_slot_free(self) -> None:
        if not self._pace.has_drained or self._slots.room in (1, self._slots.size) or self._slots.are_all_wanted:
            self._stirred.set()

    def _on_topics(self, topics: Sequence[str]) -> None:
        for topic in topics:
            if topic in (WORK, EVERYTHING):
                self._pace.note_arrival()
                self.look_again()
            if topic in (BLOCKED, EVERYTHING):
                self._pace.note_block()
                self.look_again()
            if topic == EVERYTHING:
                self._heartbeat.beat_now()
                self._alarms.look_again()
            elif topic.startswith(ALARM):
                self._alarms.note(int(topic.removeprefix(ALARM)))
                self._stirred.set()
            elif (executor := self._executors.get(topic)) is None:
                self.dormant.drop(topic)  # it has been cancelled, or another worker has taken it further
            elif executor.life.phase is not Phase.CLOSING:
                executor.life.notify()
                self._heartbeat.beat_now()  # its answer says whether this was a request to pause or to cancel

    async def work(self, *, until_idle: bool) -> None:
        """Runs until `stop`, or with `until_idle` until nothing is due. Either way, it leaves no lease behind."""
        unwatch = self._store.watch(self._on_topics)
        self._stirred, self._pace = asyncio.Event(), self._new_pace()
        self._stalls = StallWatch(self._tasks.values(), self._lease_millis / 1000)
        self._heartbeat.forsaken = self._stalls.look
        self._deadlines = deadlines = Deadlines()
        self.deploy(self._deployment)
        self._alarms.look_again()
        if until_idle or self.only is not None:
            deadlines.expect_exit()
        try:
            while not self._is_stopping:
                self._stirred.clear()
                if self._alarms.seconds_left() <= 0:
                    await self._alarms.ring(must_succeed=until_idle)
                if self._slots.room and time.monotonic() >= self._next_request():
                    await self._lease(must_succeed=until_idle)
                elif until_idle and self._has_nothing_to_do():
                    return
                else:
                    if until_idle and self._slots.room == self._slots.size:
                        self._end_lingering()
                    if self._slots.are_all_wanted:
                        self._make_way_for_suspect()
                    await self._idle()
            deadlines.expect_exit()
            await self._hand_back(hurry=False)
        finally:
            try:
                await self._hand_back(hurry=True)
            finally:
                for task in self._tasks:
                    task.cancel()
                unwatch()
                deadlines.close()
                self._heartbeat.stop()
                self._is_stopping = False

    def _has_nothing_to_do(self) -> bool:
        return not self._tasks and not self._pace.may_have_work and self._alarms.seconds_left() > 0

    def _next_request(self) -> float:
        return self._pace.next_request(is_busy=self._slots.room < self._slots.size)

    def _end_lingering(self) -> None:
        while self._place.lingering:
            self._place.lingering.pop().wake()

    def _make_way_for_suspect(self) -> None:
        for executor in self._tasks.values():
            if not is_suspect(executor.life.recoveries):
                executor.life.leave()

    async def _idle(self) -> None:
        delay = max(self._next_request() - time.monotonic(), 0) if self._slots.room else IDLE_POLL_SECONDS
        timer = asyncio.get_running_loop().call_later(min(delay, self._alarms.seconds_left()), self._stirred.set)
        try:
            await self._stirred.wait()
        finally:
            timer.cancel()

    async def _hand_back(self, *, hurry: bool) -> None:
        """Start no new step. In a `hurry`, also cancel the bodies that are safe to run again."""
        for executor in self._tasks.values():
            executor.life.leave()
            if hurry and executor.engine is not None:
                executor.engine.cancel_work(everything=False)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=self._lease_millis / 1000 if hurry else None)

    async def _lease(self, *, must_succeed: bool) -> None:
        pace = self._pace
        asked_at = pace.begin_request()
        # No lease could be renewed while the store was away or this process stood still. Their holders get the first
        # chance, or steps that are safely under way would be taken for crashed. Until then this only probes.
        is_probe = pace.is_out_of_reach or not self._heartbeat.is_current
        room = 0 if is_probe else self._slots.reserve()
        runs: Sequence[LeasedRun] = ()
        try:
            if (key_use := self._place.key_use) is not None and key_use.is_stale:
                await key_use.renew()
            is_blocked_turn = room and pace.take_blocked_turn()
            runs = await (self._lease_blocked(room) if is_blocked_turn else self._lease_due(room))
            self._begin(runs, asked_at)
        except StoreUnavailableError as error:
            if must_succeed:
                raise
            return pace.note_outage(error)
        finally:
            self._slots.unreserve(room - len(runs))
        if is_probe:
            pace.note_probe()
            self._heartbeat.beat_now()
        return None

    async def _lease_due(self, room: int) -> Sequence[LeasedRun]:
        names, takeover_time = self._deployment.registry.names, self._pace.takeover_time()
        runs, next_due = await self._store.lease_due(names, room, self._lease_millis, self.only, takeover_time)
        self._pace.note_due(len(runs), room, next_due)
        return runs

    async def _lease_blocked(self, room: int) -> Sequence[LeasedRun]:
        """Lease the runs that other code has blocked, and that this worker's code may be able to move."""
        names, build = self._deployment.registry.names, self._deployment.build
        runs = await self._store.lease_blocked(names, build, room, self._lease_millis)
        self._pace.note_blocked(len(runs), room)
        return runs

    def _begin(self, runs: Sequence[LeasedRun], asked_at: float) -> None:
        self.leases_taken += len(runs)
        excusing = None
        if suspects := [run for run in runs if is_suspect(run.recoveries)]:
            # A crash before a suspect's turn must not count against it, so that is settled before any run starts.
            writes = [persist(self._store.set_recoveries, run.lease, run.recoveries - 1) for run in suspects]
            excusing = asyncio.gather(*writes)
            runs = sorted(runs, key=lambda run: run.recoveries)
        for leased in runs:
            executor = Executor(self._place, self._deployment, leased, self._heartbeat.hold(leased.lease, asked_at))
            self._slots.assign(executor.life)
            self._executors[leased.lease.id] = executor
            self._tasks[asyncio.Task(self._execute(executor, excusing))] = executor

    async def _execute(self, executor: Executor, excusing: asyncio.Future[Any] | None) -> None:
        life = executor.life
        try:
            if excusing is not None:
                await excusing
            await executor.run()
        except Exception:
            LOGGER.exception("Run %s was dropped, and will be recovered when its lease ends.", life.lease.id)
        finally:
            self._heartbeat.drop(life.holding)
            if self._executors.get(life.lease.id) is executor:
                del self._executors[life.lease.id]
            del self._tasks[asyncio.current_task()]  # type: ignore[arg-type]
            self._slots.release(life)
