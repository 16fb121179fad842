"""A worker's leases, and the thread that keeps them alive however busy or stuck its event loop is."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from flarestep.core.replay._logging import LOGGER
from flarestep.runtime._rows import Lease, Signal
from flarestep.runtime._store import Store, StoreUnavailableError

T = TypeVar("T")

_LONGEST_BEAT_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 1.0


def _ignore() -> None:
    pass


class Holding:
    """One lease, and the last that the store said about it."""

    __slots__ = ("beats", "lease", "lease_millis", "on_news", "signal", "valid_until")

    def __init__(self, lease: Lease, asked_at: float, lease_millis: int) -> None:
        self.lease, self.lease_millis = lease, lease_millis
        self.valid_until = asked_at + lease_millis / 1000
        """On the monotonic clock, counted from before the request, so never later than the store believes."""
        self.signal = Signal.GO
        self.beats = 0
        """How often it has been renewed."""
        self.on_news: Callable[[], None] = _ignore

    def hear(self, signal: Signal) -> None:
        """A pause that is withdrawn still parks the run, which then wakes at once."""
        if signal > self.signal:
            self.signal = signal
            self.on_news()

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.valid_until

    async def confirm(self) -> bool:
        """Whether the lease is still ours. After a freeze or an outage that waits for the next heartbeat."""
        while self.signal is not Signal.LOST and not self.is_fresh:
            await asyncio.sleep(0.02)
        return self.signal is not Signal.LOST


async def persist(write: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Wait out an outage of the store, which is no failure of the run. Fencing makes a late write harmless."""
    pause = 0.05
    while True:
        try:
            return await write(*args)
        except StoreUnavailableError as error:
            if pause == 0.05:
                LOGGER.warning("Waiting for the store: %s", error)
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_RETRY_SECONDS)


class Heartbeat:
    def __init__(self, store: Store, lease_millis: int) -> None:
        self._store, self._lease_millis = store, lease_millis
        self.held: dict[Lease, Holding] = {}
        self.period = min(lease_millis / 4000, _LONGEST_BEAT_SECONDS)
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self.forsaken: Callable[[], Collection[Holding]] = tuple
        """Is called before each beat, on its thread, for the leases that are to run out."""
        self._has_left_some_out = False
        self._locked: Collection[Lease] = ()  # by an application's transaction, which keeps other workers off them too

    @property
    def is_current(self) -> bool:
        """Whether every lease held has been renewed in time. They are renewed together, so the oldest tells."""
        oldest = next((holding for lease, holding in self.held.items() if lease not in self._locked), None)
        return oldest is None or (not self._has_left_some_out and (oldest.is_fresh or oldest.signal is Signal.LOST))

    def hold(self, lease: Lease, asked_at: float) -> Holding:
        holding = self.held[lease] = Holding(lease, asked_at, self._lease_millis)
        if self._thread is None:
            arguments = (asyncio.get_running_loop(),)
            self._thread = threading.Thread(target=self._beat, args=arguments, name="flarestep-heartbeat", daemon=True)
            self._thread.start()
        return holding

    def drop(self, holding: Holding) -> None:
        del self.held[holding.lease]
        holding.on_news = _ignore  # or it and its executor would keep each other in memory

    def beat_now(self) -> None:
        self._wanted.set()

    def stop(self) -> None:
        self._thread = None
        self._wanted.set()
        self._wanted = threading.Event()

    def _beat(self, loop: asyncio.AbstractEventLoop) -> None:
        wanted = self._wanted
        while True:
            wanted.wait(self.period)
            wanted.clear()
            if self._thread is not threading.current_thread():
                return
            self._renew(loop)  # a call of its own, so that no variable keeps a run in memory between beats

    def _renew(self, loop: asyncio.AbstractEventLoop) -> None:
        if not (holdings := list(self.held.values())):
            return
        asked_at = time.monotonic()
        try:
            if forsaken := self.forsaken():
                self._has_left_some_out = True
                holdings = [holding for holding in holdings if holding not in forsaken]
            signals = self._store.renew([holding.lease for holding in holdings], self._lease_millis)
        except Exception as error:
            LOGGER.debug("Leases were not renewed: %s", error)
            return
        heard = {holding: signal for holding, signal in zip(holdings, signals, strict=True) if signal is not None}
        for holding, signal in heard.items():
            holding.valid_until = 0 if signal is Signal.LOST else asked_at + self._lease_millis / 1000
        self._locked = {holding.lease for holding in holdings if holding not in heard}
        self._has_left_some_out = bool(forsaken)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_pass_on, heard)


def _pass_on(heard: Mapping[Holding, Signal]) -> None:
    for holding, signal in heard.items():
        holding.beats += 1
        holding.hear(signal)
        holding.on_news()  # also makes up for an announcement of an event that was lost
