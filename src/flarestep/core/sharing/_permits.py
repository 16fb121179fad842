"""Who may make a call under a limit, and when the others are to ask again.

A waiter is told a time and not sent an event, since it waits between two attempts of its step. No engine bills that,
and it adds no name to a journal, so a limit can come and go under a live run. The items of a limit's cell are:

    call/<free at>/<nonce>           a call that counts against the rate, and the soonest it could cease to
    held/<holder>                    a permit
    lapse/<time>/<holder>            when a permit is taken back from a holder that has gone silent
    queue/<priority>/<turn>/<ticket> a waiter
    ticket/<holder>                  its rank in the queue
    lane/<priority>/<lane>           the last turn given to a workflow and group
"""

from __future__ import annotations

from typing import NamedTuple

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._cell import Cell, Request, sortable
from flarestep.core.values._durations import CENTURY, HOUR, MINUTE, SECOND
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._order import MAX_PRIORITY

REACH_MILLIS = SECOND
"""A call is taken to have reached its provider when it ends, or this long after its permit was given."""
WHOLE_RUN = ""
"""Stands for the step where a run holds a permit from its start to its end."""
HELD_ABOVE = -1
_WINDOW = 64
_LATE = 2 * SECOND  # after which a waiter that has not come back holds up nobody
_SOON = 250
_LOOK_AT_HOLDERS = 30 * SECOND
_LEAST_PAUSE = 20


class _Permit(NamedTuple):
    nonce: str
    call: str
    since: int
    until: int


class _Waiter(NamedTuple):
    holder: str
    lane: str
    turn: int
    since: int
    due: int
    is_near: bool


def pause_after(waited: int) -> int:
    """Between looks for what may come at any time. They thin out, since Cloudflare allows a step 10,000 of them."""
    return max(min(waited // 20, 30 * SECOND), waited // 500, _LEAST_PAUSE)


def _time_in(rank: str) -> int:
    return int(rank.split("/")[1])


def _add(cell: Cell, counter: str, change: int) -> int:
    count: int = cell.state.get(counter, 0) + change
    cell.state[counter] = count
    return count


def _keep_until(cell: Cell, moment: int) -> None:
    """A key that is no longer used leaves nothing behind. The slack spares most requests the alarm's write."""
    if moment + MINUTE > cell.state.get("kept", 0):
        cell.state["kept"] = moment + 5 * MINUTE
        _set_expiry(cell)


def _set_expiry(cell: Cell) -> None:
    cell.expire_at(None if cell.state.get("runs") else max(cell.state.get("kept", 0), cell.now + MINUTE))


def _permit_of(cell: Cell, holder: str) -> _Permit | None:
    text = cell.get(f"held/{holder}")
    return None if text is None else _Permit(*loads(text))


def _take_back(cell: Cell, holder: str, permit: _Permit) -> None:
    cell.remove(f"held/{holder}")
    cell.remove(f"lapse/{sortable(permit.until)}/{holder}")
    _add(cell, "held", -1)
    if permit.until - permit.since == CENTURY and not _add(cell, "runs", -1):
        _set_expiry(cell)
    cell.state["moved"] = cell.now


def _take_back_used(cell: Cell, holder: str, permit: _Permit) -> None:
    """How long permits are usually held tells the waiters when to ask again."""
    _take_back(cell, holder, permit)
    took = max(cell.now - permit.since, 0)
    cell.state["usual"] = min(took, (3 * cell.state.get("usual", took) + took) // 4)


def _take_back_all(cell: Cell, run: RunAddress, but: tuple[str, ...] = ()) -> None:
    for rank, text in cell.first(cell.state.get("held", 0), f"held/{run.instance_id}/"):
        if (holder := rank.removeprefix("held/")) not in but:
            _take_back_used(cell, holder, _Permit(*loads(text)))


def _uncount(cell: Cell, call: str) -> bool:
    if is_counted := bool(call) and cell.get(call) is not None:
        cell.remove(call)
        _add(cell, "calls", -1)
    return is_counted


def _count(cell: Cell, nonce: str, soonest: int, latest: int) -> str:
    cell.put(call := f"call/{sortable(latest)}/{nonce}", str(soonest))
    _add(cell, "calls", 1)
    return call


def _leave_queue(cell: Cell, rank: str, waiter: _Waiter) -> None:
    cell.remove(rank)
    cell.remove(f"ticket/{waiter.holder}")
    if cell.get(waiter.lane) == str(waiter.turn):
        cell.remove(waiter.lane)


class Acquire(Request[int], kind="limit.acquire"):
    """0 if the holder now has a permit, or else the milliseconds after which it is to ask again.

    `HELD_ABOVE` if one of the runs that wait for this holder has a permit, and so would never give it up.
    """

    run: RunAddress
    step: str
    nonce: str
    """The same for as long as no call has been made, so that asking again counts no second one."""
    calls: int
    period: int
    concurrency: int
    hold_millis: int
    priority: int = 0
    lane: str = ""
    above: tuple[str, ...] = ()
    is_undo: bool = False
    """If so, the run's other steps are over, though one that was cancelled has not said so."""

    @property
    def _holder(self) -> str:
        return f"{self.run.instance_id}/{self.step}"

    def decide(self, cell: Cell) -> int:
        self._sweep(cell)
        if self.step == WHOLE_RUN and _permit_of(cell, self._holder):
            return 0
        if self.concurrency and cell.state.get("runs") and any(_permit_of(cell, f"{id}/") for id in self.above):
            return HELD_ABOVE
        if self.is_undo:
            _take_back_all(cell, self.run, but=(self._holder, f"{self.run.instance_id}/{WHOLE_RUN}"))
        is_renewal = False
        if (own := _permit_of(cell, self._holder)) is not None:  # a lost reply, a slow start or a crash
            _take_back(cell, self._holder, own)
            if is_renewal := own.nonce == self.nonce:  # it has had its turn, and needs only room
                _uncount(cell, own.call)
        ticket = cell.get(f"ticket/{self._holder}")
        rank, waiter = (ticket, _Waiter(*loads(cell.get(ticket) or ""))) if ticket else self._place(cell)
        ahead, expected, is_near = (0, 0, True) if is_renewal else self._count_ahead(cell, rank)
        place = ahead if is_near else max(ahead, waiter.turn - cell.state.get("turn", 0))
        if not self._pause(cell, expected, waiter):
            if ticket:
                _leave_queue(cell, rank, waiter)
            self._grant(cell)
            return 0
        # Far back, its place is known only roughly. Nobody waits for it there, so it can afford to be late.
        pause = max(self._pause(cell, place, waiter), 0 if is_near else min((cell.now - waiter.since) // 8, HOUR))
        if not ticket:
            cell.put(f"ticket/{self._holder}", rank)
            cell.put(waiter.lane, str(waiter.turn))
        cell.put(rank, dumps(list(waiter._replace(due=cell.now + pause, is_near=is_near))))
        _keep_until(cell, cell.now + pause)
        return pause

    def _sweep(self, cell: Cell) -> None:
        for rank, _ in cell.first(_WINDOW, "call/") if cell.state.get("calls") else ():
            if _time_in(rank) < cell.now:
                cell.remove(rank)
                _add(cell, "calls", -1)
        for rank, holder in cell.first(4, "lapse/") if cell.state.get("held") else ():
            if _time_in(rank) < cell.now and (permit := _permit_of(cell, holder)):
                _take_back(cell, holder, permit)

    def _place(self, cell: Cell) -> tuple[str, _Waiter]:
        """A lane's waiters get one turn each. None joins the turn under way, or new lanes could keep it from ending."""
        level = sortable(MAX_PRIORITY - self.priority)
        lane = f"lane/{level}/{self.lane}"
        head = cell.first(1, f"queue/{level}/")
        turn = 1 + (int(last) if (last := cell.get(lane)) else _Waiter(*loads(head[0].value)).turn if head else 0)
        rank = f"queue/{level}/{sortable(turn)}/{sortable(_add(cell, 'tickets', 1))}"
        return rank, _Waiter(self._holder, lane, turn, cell.now, cell.now, True)

    def _count_ahead(self, cell: Cell, own: str) -> tuple[int, int, bool]:
        """Of the first waiters: how many are before this rank, for how many room is kept, and if it is among them."""
        ahead = expected = 0
        in_front = [item for item in cell.first(_WINDOW, "queue/") if item.rank < own]
        for index, (rank, text) in enumerate(in_front):
            other = _Waiter(*loads(text))
            if not index:
                cell.state["turn"] = other.turn
            if other.due + MINUTE < cell.now:
                _leave_queue(cell, rank, other)
            elif other.due + _LATE >= cell.now:
                ahead += 1
                expected += other.is_near or other.due <= cell.now + _SOON
        return ahead, expected, len(in_front) < _WINDOW

    def _pause(self, cell: Cell, place: int, waiter: _Waiter) -> int:
        """How long it should be until there is room for the waiter at this place. 0 if there is room now."""
        state, pauses = cell.state, [cell.state.get("paused", 0) - cell.now, 0]
        if self.calls and (short := place + state.get("calls", 0) - self.calls) >= 0:
            rounds, index = divmod(short, self.calls)
            counted = cell.first(_WINDOW, "call/")[: index + 1]
            soonest = int(counted[-1].value) + 1 if counted else cell.now
            pauses.append(max(soonest + rounds * self.period - cell.now, _LEAST_PAUSE))
        if self.concurrency and (short := place + state.get("held", 0) - self.concurrency) >= 0:
            # It comes back a little before its turn, and looks often only once it is next.
            expected = (0.25 + 0.8 * short) * max(state.get("usual", 0), _LEAST_PAUSE) / self.concurrency
            # A burst slows the backend, and so makes the first calls seem long. Trust in the estimate has to be earned.
            trusted = min(max(2 * (cell.now - waiter.since), SECOND), 30 * SECOND)
            pauses += [min(expected, trusted), pause_after(cell.now - state.get("moved", cell.now))]
        return int(max(pauses))

    def _grant(self, cell: Cell) -> None:
        free_at = cell.now + self.period
        call = _count(cell, self.nonce, free_at, free_at + REACH_MILLIS) if self.calls else ""
        is_run = self.step == WHOLE_RUN
        permit = _Permit(self.nonce, call, cell.now, cell.now + (CENTURY if is_run else self.hold_millis))
        cell.put(f"held/{self._holder}", dumps(list(permit)))
        cell.put(f"lapse/{sortable(permit.until)}/{self._holder}", self._holder)
        _add(cell, "held", 1)
        cell.state["moved"] = cell.now
        if is_run and _add(cell, "runs", 1) == 1:
            _set_expiry(cell)
        if self.concurrency or is_run:
            cell.watch(self.run, Forget(self.run), every=_LOOK_AT_HOLDERS)
        _keep_until(cell, max(cell.now + self.hold_millis, free_at + REACH_MILLIS))


class Release(Request[None], kind="limit.release"):
    run: RunAddress
    step: str
    nonce: str | None
    """None for whichever permit the step was left with by a process that has stopped."""
    period: int
    pause_millis: int = 0
    """How long the provider has asked to be left alone."""

    def decide(self, cell: Cell) -> None:
        if self.pause_millis:
            cell.state["paused"] = max(cell.state.get("paused", 0), cell.now + self.pause_millis)
            _keep_until(cell, cell.state["paused"])
        holder = f"{self.run.instance_id}/{self.step}"
        if (permit := _permit_of(cell, holder)) is None or self.nonce not in (None, permit.nonce):
            return
        _take_back_used(cell, holder, permit)
        if _uncount(cell, permit.call):
            free_at = min(cell.now + self.period, _time_in(permit.call))
            _count(cell, permit.nonce, free_at, free_at)
        if not cell.first(1, f"held/{self.run.instance_id}/"):
            cell.unwatch(self.run)


class Forget(Request[None], kind="limit.forget"):
    """The run has ended without giving its permits back. Its calls still count against the rate."""

    run: RunAddress

    def decide(self, cell: Cell) -> None:
        _take_back_all(cell, self.run)


class ExpectEnd(Request[None], kind="limit.expect-end"):
    """The run has failed, and has at most its undos left. For a backend that learns of a run's end by looking."""

    run: RunAddress

    def decide(self, cell: Cell) -> None:
        if _permit_of(cell, f"{self.run.instance_id}/{WHOLE_RUN}") is not None:
            cell.watch(self.run, Forget(self.run), every=SECOND)
