"""Long runs that are parked in the store and still in memory, so that waking them needs no replay.

Without this, a loop of a step and a sleep replays all its earlier turns at each turn. The store stays the truth: any
worker may lease a dormant run, and the copy here is used only if nothing has happened to the run since it was parked.
"""

import asyncio
import math
from collections.abc import Sequence
from typing import NamedTuple

from flarestep.runtime._rows import Lease, LeasedRun, LongHistory
from flarestep.runtime.execution._deployment import LiveRun

_DEFAULT_BYTES = 64 * 2**20
_MOST_RUNS = 256
_BYTES_PER_ROW = 600


class _Dormant(NamedTuple):
    live: LiveRun
    lease: Lease
    mark: int
    wake_at: float
    size: int


class DormantRuns:
    """When it is full, the runs that will wake last make room."""

    def __init__(self) -> None:
        self.max_bytes = _DEFAULT_BYTES
        self._runs: dict[str, _Dormant] = {}
        self._bytes = 0
        self._keeper: asyncio.Task[None] | None = None

    def __contains__(self, run_id: object) -> bool:
        return run_id in self._runs

    def keep(self, live: LiveRun, lease: Lease, mark: int) -> bool:
        """Take the run over, if there is room. `mark` is from `tasks.rest()`."""
        engine = live.engine
        # A workflow holds about as much of each value as its record does.
        size = 2 * (engine.stored_bytes + live.envelope_bytes) + _BYTES_PER_ROW * len(engine.rows)
        if size > self.max_bytes:
            return False
        self.drop(lease.id)
        wake_at, now = engine.next_wake() or math.inf, engine.now()

        def idleness(run_id: str) -> float:
            # One that should have woken long ago has been leased by another worker, or paused.
            return abs(self._runs[run_id].wake_at - now)

        while self._bytes + size > self.max_bytes or len(self._runs) >= _MOST_RUNS:
            if idleness(idlest := max(self._runs, key=idleness)) <= wake_at - now:
                return False
            self.drop(idlest)
        self._runs[lease.id] = _Dormant(live, lease, mark, wake_at, size)
        self._bytes += size
        if self._keeper is None or self._keeper.done():
            self._keeper = asyncio.create_task(self._end_with_loop())
        return True

    def wake(self, leased: LeasedRun, build: str, buffered_types: Sequence[str]) -> LiveRun | None:
        """A run that neither its timer nor an event has woken was resumed or cancelled, and is replayed as usual."""
        run_id = leased.lease.id
        if (dormant := self._runs.get(run_id)) is None:
            return None
        is_unchanged = leased.steps == LongHistory(dormant.lease.epoch) and dormant.live.is_parked(dormant.mark)
        engine = dormant.live.engine
        is_due = dormant.wake_at <= engine.now() or not set(buffered_types).isdisjoint(engine.awaited_types())
        if not (is_unchanged and is_due and dormant.live.build == build):
            self.drop(run_id)
            return None
        self._bytes -= self._runs.pop(run_id).size
        return dormant.live

    def drop(self, run_id: str) -> None:
        if (dormant := self._runs.pop(run_id, None)) is not None:
            self._bytes -= dormant.size
            dormant.live.discard()

    def clear(self) -> None:
        for run_id in list(self._runs):
            self.drop(run_id)
        if self._keeper is not None:
            self._keeper.cancel()
            self._keeper = None

    async def _end_with_loop(self) -> None:
        """A closing loop cancels every task and waits for it. A run that is not sealed then could wait for ever."""
        try:
            await asyncio.get_running_loop().create_future()
        finally:
            if self._keeper is asyncio.current_task():
                self.clear()
