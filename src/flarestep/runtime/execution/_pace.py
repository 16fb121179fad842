"""When a worker asks the store for runs, and whose leases it may take over."""

import math
import time

from flarestep.core.replay._logging import LOGGER
from flarestep.runtime._store import Store, StoreUnavailableError

IDLE_POLL_SECONDS = 2.0  # only for announcements that were lost
_BLOCKED_POLL_SECONDS = 30.0  # likewise
_OUTAGE_POLL_SECONDS = 0.25
_BUSY_SPACING_SECONDS = 0.003
_LONGEST_SPACING_SECONDS = 0.025
_STREAM_ARRIVALS = 3
_STREAM_GAP_SECONDS = 0.001


class Pace:
    """Times are on the monotonic clock, except where they are the store's. A worker that `heals` takes blocked runs."""

    def __init__(self, store: Store, lease_seconds: float, beat_seconds: float, *, heals: bool) -> None:
        self._store, self._lease_seconds = store, lease_seconds
        self._grace_seconds = 2 * beat_seconds  # in which every living worker renews its leases
        self.may_have_work = True
        self.has_drained = False
        """Whether the last request left room unused."""
        self._arrivals = self._earlier_arrivals = 0  # announcements of work since the last request, and just before it
        self._worked_by_arrival = 0.0  # the loop's CPU time
        self._look_at = self._arrived_at = self._asked_at = self._not_before = 0.0
        self._heals = heals
        self._look_for_blocked_at = 0.0 if heals else math.inf
        self._was_blocked_turn = False
        self._out_of_reach_since: float | None = None
        self._offset = self._measure_offset()
        self._jumped_at: float | None = None

    @property
    def is_out_of_reach(self) -> bool:
        return self._out_of_reach_since is not None

    def note_arrival(self) -> None:
        self._arrivals, self._arrived_at = self._arrivals + 1, time.monotonic()
        self._worked_by_arrival = time.thread_time()

    def next_request(self, *, is_busy: bool) -> float:
        wanted = max(0 if self.may_have_work else self._look_at, self._not_before)
        if not self.has_drained:
            return wanted
        # Runs that are leased together share their commits, so only an idle worker with a trickle asks at once.
        if is_busy:
            wanted = max(wanted, self._asked_at + _BUSY_SPACING_SECONDS)
        if self._arrivals + self._earlier_arrivals >= _STREAM_ARRIVALS:
            # Time that the loop has spent at work is no lull: it could not have started more runs, nor heard of any.
            lull = self._arrived_at + _STREAM_GAP_SECONDS + time.thread_time() - self._worked_by_arrival
            wanted = max(wanted, min(lull, self._asked_at + _LONGEST_SPACING_SECONDS))
        return wanted

    def begin_request(self) -> float:
        self._earlier_arrivals, self._arrivals = self._arrivals, 0
        self.may_have_work, self._asked_at = False, time.monotonic()
        return self._asked_at

    def note_due(self, leased: int, room: int, next_due: int | None) -> None:
        wait = IDLE_POLL_SECONDS if next_due is None else (next_due - self._store.now()) / 1000
        # After a jump of the clock, leases look overdue that may not be taken, and asking at once would only spin.
        least = 0 if leased else 0.001 if self._jumped_at is None else 0.05
        self._look_at = time.monotonic() + min(max(wait, least), IDLE_POLL_SECONDS)
        self.has_drained = leased < room
        self.may_have_work |= time.monotonic() >= self._look_for_blocked_at

    def note_block(self) -> None:
        """There may be a blocked run that this worker's build has not tried."""
        if self._heals:
            self._look_for_blocked_at = 0.0

    def take_blocked_turn(self) -> bool:
        """Whether this request is for blocked runs. They take turns with due ones, so that neither kind starves."""
        self._was_blocked_turn = not self._was_blocked_turn and self._asked_at >= self._look_for_blocked_at
        if self._was_blocked_turn:
            self._look_for_blocked_at, self.may_have_work = self._asked_at + _BLOCKED_POLL_SECONDS, True
        return self._was_blocked_turn

    def note_blocked(self, leased: int, room: int) -> None:
        if leased == room:
            self.note_block()

    def note_outage(self, error: StoreUnavailableError) -> None:
        if self._out_of_reach_since is None:
            LOGGER.warning("Waiting for the store: %s", error)
            self._out_of_reach_since = self._asked_at
        self.note_block()
        self._not_before = self._look_at = time.monotonic() + _OUTAGE_POLL_SECONDS

    def note_probe(self) -> None:
        """The store answers again, or this process runs again. The holders of leases get the first chance."""
        outage = time.monotonic() - (self._out_of_reach_since or self._asked_at)
        self._not_before = time.monotonic() + (self._grace_seconds if outage > self._lease_seconds / 2 else 0.01)
        self._out_of_reach_since, self.may_have_work = None, True

    def takeover_time(self) -> int:
        """The store's time by which a lease must have run out for its run to be taken over.

        When the store's clock jumps forward, every lease seems to have run out though its holder is at work. So this
        follows a jump only after the holders have had time to renew.
        """
        offset, now = self._measure_offset(), time.monotonic()
        if offset - self._offset <= self._lease_seconds / 4:
            self._offset, self._jumped_at = offset, None
        elif self._jumped_at is None:
            self._jumped_at = now
        elif now - self._jumped_at > self._grace_seconds:
            self._offset, self._jumped_at = offset, None
        return self._store.now() if self._jumped_at is None else int((now + self._offset) * 1000)

    def _measure_offset(self) -> float:
        return self._store.now() / 1000 - time.monotonic()
