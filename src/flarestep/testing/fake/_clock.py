import asyncio
import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeAlias

from flarestep.core.values._durations import DAY, Duration, to_millis, wall_clock

_QUIET_TURNS = 40
_Timers: TypeAlias = list[tuple[int, int, asyncio.Future[None]]]


def _earliest(timers: _Timers) -> int | None:
    while timers and timers[0][2].done():
        heapq.heappop(timers)
    return timers[0][0] if timers else None


def read_advance(duration: Duration) -> int:
    """A test may move its clock further than one sleep can last."""
    return to_millis(duration, longest=36_500 * DAY)


class FakeClock:
    """Runs at the pace of real time, and can be moved on past whatever is only waiting."""

    def __init__(self) -> None:
        self._offset = 0
        self._timers: _Timers = []
        self._chores: _Timers = []
        self._order = count()
        self._alarm: asyncio.TimerHandle | None = None
        self._busy = self._moves = 0

    def now(self) -> int:
        return wall_clock() + self._offset

    def at(self, epoch_millis: int, *, is_chore: bool = False) -> asyncio.Future[None]:
        """Cancel the future to withdraw the timer. No run waits for a chore, so the clock never moves for its sake."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._chores if is_chore else self._timers, (epoch_millis, next(self._order), future))
        self.skip(0)
        return future

    async def wait_at_most(self, work: asyncio.Future[Any], millis: int) -> None:
        timer = self.at(self.now() + millis)
        try:
            await asyncio.wait([work, timer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            timer.cancel()

    def next_timer(self) -> int | None:
        return _earliest(self._timers)

    def skip(self, millis: int) -> None:
        self._offset += max(millis, 0)
        self.note_move()
        for timers in self._timers, self._chores:
            while (due := _earliest(timers)) is not None and due <= self.now():
                heapq.heappop(timers)[2].set_result(None)
        due = min((timers[0][0] for timers in (self._timers, self._chores) if timers), default=None)
        if self._alarm is not None:
            self._alarm.cancel()
        if due is not None:
            self._alarm = asyncio.get_running_loop().call_later((due - self.now()) / 1000, self.skip, 0)

    def note_move(self) -> None:
        self._moves += 1

    @contextmanager
    def working(self, count: int = 1) -> Iterator[None]:
        self._busy += count
        try:
            yield
        finally:
            self._busy -= count
            self.note_move()

    async def settle(self, seconds: float = float("inf")) -> bool:
        """Wait until nothing moves without time passing. False if steps were still running after `seconds`."""
        loop = asyncio.get_running_loop()
        deadline, quiet = loop.time() + seconds, 0
        while quiet < _QUIET_TURNS:
            if loop.time() > deadline:
                return False
            moves = self._moves
            await asyncio.sleep(0)
            quiet = 0 if self._moves != moves else quiet + 1
            if self._busy and quiet == _QUIET_TURNS:
                await asyncio.sleep(0.001)
                quiet = 0
        return True

    async def advance(self, millis: int) -> None:
        await self.settle()
        target = self.now() + millis
        while (due := self.next_timer()) is not None and due <= target:
            self.skip(due - self.now())
            await self.settle()
        self.skip(target - self.now())
        await self.settle()
