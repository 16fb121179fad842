"""The phase that a leased run is in. Nothing else decides whether the run may start something.

    WORKING ── pause, or the worker stops ──> YIELDING ─────────────────> CLOSING
       │                                         │ cancel                    ^
       ├── cancel, or the workflow fails ─────> ENDING ──> UNDOING ──────────┤
       └── the workflow returns, or has to wait ─────────────────────────────┘

A suspect is QUEUING before it is WORKING. A lost lease leads from any phase to LOST.
"""

import asyncio
from enum import Enum, auto

from flarestep.runtime._rows import Signal
from flarestep.runtime.execution._leases import Holding


class Phase(Enum):
    QUEUING = auto()
    """The run is suspected of killing its workers, and waits until it can run apart."""
    WORKING = auto()
    """The workflow's calls start."""
    YIELDING = auto()
    """What is under way ends, and the run is then handed back."""
    ENDING = auto()
    """The workflow replays as far as its records go, which is how its undos become known."""
    UNDOING = auto()
    """Undos start."""
    CLOSING = auto()
    """The run is being parked or finished, so what the store announces about it is no news."""
    LOST = auto()
    """The lease is no longer this worker's, and nothing more can be written."""


_STARTING = (Phase.WORKING, Phase.UNDOING)


class Lifecycle:
    """Lasts as long as one lease. The executor says which phase it wants, and the store and the worker overrule it."""

    __slots__ = (
        "_has_news",
        "_is_asked_to_leave",
        "_is_roused",
        "_woken",
        "holding",
        "lease",
        "may_start",
        "phase",
        "recoveries",
    )

    def __init__(self, holding: Holding, recoveries: int) -> None:
        self.holding, self.lease = holding, holding.lease
        self.phase, self.may_start = Phase.WORKING, True
        """`may_start` follows from the phase. It is kept because every step asks for it several times."""
        self.recoveries = recoveries
        """How many workers have died while they executed the run, since it last completed a call."""
        self._is_asked_to_leave = self._has_news = self._is_roused = False
        self._woken: asyncio.Future[None] | None = None
        holding.on_news = self.notify

    def enter(self, phase: Phase) -> None:
        signal = self.holding.signal
        if signal is Signal.LOST:
            phase = Phase.LOST
        elif phase in (Phase.WORKING, Phase.YIELDING) and signal is Signal.END:
            phase = Phase.ENDING
        elif phase is Phase.WORKING and (signal is Signal.PAUSE or self._is_asked_to_leave):
            phase = Phase.YIELDING
        elif phase in (Phase.QUEUING, Phase.UNDOING) and self._is_asked_to_leave:
            phase = Phase.CLOSING
        self.phase, self.may_start = phase, phase in _STARTING

    def notify(self) -> None:
        """The store has sent a signal, or may have an event for this run."""
        self._has_news = True
        self.enter(self.phase)
        self.wake()

    def leave(self) -> None:
        """Start nothing more under this lease."""
        self._is_asked_to_leave = True
        self.enter(self.phase)
        self.wake()

    def take_news(self) -> bool:
        has_news, self._has_news = self._has_news, False
        return has_news

    def wake(self, _: object = None) -> None:
        self._is_roused = True
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    async def doze(self, seconds: float | None = None) -> None:
        """Return once `wake` has been called since the last return, or after `seconds`."""
        if not self._is_roused:
            loop = asyncio.get_running_loop()
            self._woken = loop.create_future()
            timer = None if seconds is None else loop.call_later(seconds, self.wake)
            try:
                await self._woken
            finally:
                if timer is not None:
                    timer.cancel()
        self._is_roused = False
