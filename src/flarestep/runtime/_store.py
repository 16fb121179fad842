"""The Store port. Each method is one atomic transition, and its result is durable once it is returned.

    create ─> queued or scheduled ─lease─> running ─finish─> complete, failed or cancelled
                  ^                          │ park
                  └── timer, event, resume ──┴─> waiting, blocked or paused

A run has one `due` time: when it may start, when it wakes or, while it runs, when its lease ends. Whatever is due can
be leased, which is also how a dead worker's runs are recovered. Times are epoch milliseconds on the store's clock.

A call whose reply was lost is sent again, so repeating one must do no harm. Calls that are in flight together may take
effect in any order.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from flarestep.core.model._status import RunFilter, State, StepWindow
from flarestep.core.model.finding._overview import CountRow, Survey
from flarestep.core.sharing._cell import Request
from flarestep.core.values._durations import DAY
from flarestep.core.values._errors import InvalidInputError, SendError, show
from flarestep.core.values._names import digest
from flarestep.runtime._rows import (
    DEFAULT_RETENTION,
    EventRow,
    Lease,
    LeasedRun,
    LeasedRuns,
    NewRun,
    Outlook,
    Retention,
    RunRow,
    Signal,
    StepPage,
    StepRow,
    Verdict,
)

WORK = ""
"""The topic announced when a run gets a `due` time other than a lease. Run ids are topics too."""
BLOCKED = "!"
"""The topic announced when a build has failed to move a run, so that workers with other code can try."""
EVERYTHING = "*"
"""The topic announced when announcements may have been missed."""
ALARM = "!alarm "
"""How the topic begins that is announced when an alarm gets a time. The time follows."""

MAX_BUILDS = 16
"""How many of the builds that have failed to move a run are remembered. The oldest is forgotten first."""
LONGEST_REPRIEVE = DAY
"""How long at most `prune` leaves a run that another still needs before it looks again."""
SWEEPER_PATIENCE = 30 * DAY
"""For how long after a `sweep` the ids of pruned runs are kept for the next."""


class StoreUnavailableError(SendError):
    """The store is unreachable, locked or full. The call may or may not have taken effect."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retryable=True, status_code=503)


class LeaseLostError(Exception):
    """The lease that a request came with is not current, and nothing was written."""


class Reply(asyncio.Future[Any]):
    """What a store may return to save a turn of the event loop: it tells one observer the moment it is settled."""

    observer: Callable[[asyncio.Future[Any]], None] | None = None

    def tell_observer(self) -> None:
        observer, self.observer = self.observer, None
        if observer is not None:
            observer(self)


def alarm_topic(due: int) -> str:
    return f"{ALARM}{due}"


def cell_topic(key: str) -> str:
    """Announced when the cell's state or items change."""
    return f"!cell {digest(key)[:16]}"


def check_namespace(namespace: str) -> str:
    if not isinstance(namespace, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", namespace):
        raise InvalidInputError(
            f"The namespace {show(namespace)} is not legal. Use 1 to 64 letters, digits, '_', '.', '-'."
        )
    return namespace


@runtime_checkable
class Store(Protocol):
    """May be used from several event loops. Any call may raise `StoreUnavailableError`."""

    namespace: str

    def now(self) -> int:
        """The store's time as near as it is known, without I/O."""

    def watch(self, listener: Callable[[Sequence[str]], None]) -> Callable[[], None]:
        """Call `listener` on the current loop with the topics that any process announces. Returns how to stop.

        A run's id is announced when it ends or blocks, and when it gets an event or a request while running.
        Announcements are hints: they follow the commit, and they can be lost.
        """

    def close(self) -> None: ...

    # What clients do.

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        """False for an id that exists, which is left as it is. A run with a future `start_at` is scheduled."""

    def read(self, run_id: str) -> Awaitable[RunRow | None]: ...

    def history(self, run_id: str) -> Awaitable[tuple[str, Sequence[StepRow]] | None]:
        """The envelope, and the steps by position, then by key."""

    def history_page(self, run_id: str, window: StepWindow) -> Awaitable[StepPage | None]:
        """The steps at the next `window.limit` positions, in the order of `history` or its reverse."""

    def list_runs(
        self, where: RunFilter, limit: int, cursor: str | None
    ) -> Awaitable[tuple[Sequence[RunRow], str | None]]:
        """Newest first, without `output` or `unread`, and the next page's cursor if any. `where.key` is ignored.

        Runs are ordered by `troubled_at` if `where.is_of_trouble`, and then by creation. A store that must not be held
        up may give a page that is short, or even empty, and still has a cursor.
        """

    def count_runs(self, where: RunFilter) -> Awaitable[Sequence[CountRow]]:
        """How many runs `list_runs` would give, by workflow and then by the state's name. No row is of zero."""

    def workflows(self) -> Awaitable[Sequence[str]]:
        """Those that have runs, in order."""

    def survey(self, workflow: str | None) -> Awaitable[Survey]:
        """Of one workflow or of all. Its cost does not grow with the complete runs.

        A run is due if its `due` has come, be that the end of a lease. An ending counts in the slot of its time, from
        that of `ENDINGS_MILLIS` ago on, whatever has become of the run.
        """

    def outlook(self, run_id: str) -> Awaitable[Outlook]:
        """An empty one for a run that has ended or is missing."""

    def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Awaitable[Verdict]:
        """Buffer an event, and wake the run if it is parked for that type.

        An id that the run has had for this type is OK and ignored. Otherwise a finished run is ENDED.
        """

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]:
        """Post an event, unless the run has had its id. True if a run or a generation was started for it.

        A generation that it starts has the priority and the group of `run`.

        A run that is missing is created. One that is complete or cancelled begins a generation with this envelope.
        Any other, a failed one too, keeps the event together with the envelope. If it then ends complete or cancelled
        with such an event unconsumed, the first by type and then by age gives up its envelope to begin a generation.
        `cancel` drops the envelopes that are there by then. From now on, `restart` keeps the run's events.
        """

    def cancel(self, run_id: str) -> Awaitable[Verdict]:
        """Finish the run now, unless it is running or has an undoable step: then set `ending` and let a worker do it.

        This lifts a pause. OK if the run is cancelled or has an `ending`; ENDED if it finished otherwise.
        A run that ends here gets the retention that `attend` last gave for its workflow, or else the default.
        """

    def pause(self, run_id: str) -> Awaitable[Verdict]:
        """A running run is asked to park; any other is paused at once. ENDED if finished or it has an `ending`."""

    def resume(self, run_id: str) -> Awaitable[Verdict]:
        """Withdraw a pause, and make a paused, waiting or blocked run due, not before `start_at`. ENDED if finished."""

    def restart(self, run_id: str, token: str, *, repeat_effects: bool) -> Awaitable[Verdict]:
        """Drop steps, events, outcome and lease, and queue the run. The `token` of the last restart does nothing.

        Unless `repeat_effects`: HAS_EFFECTS if a claimed step was ever recorded, and CHILD_PRUNED if a run that this
        one started has been pruned, since that would start afresh.
        """

    def retry(self, run_id: str, note: StepRow) -> Awaitable[Verdict]:
        """Queue a failed run again with all its steps, and add `note` at the position after the last.

        OK, and no change, if it has a step with that key. Otherwise NOT_FAILED, or UNDONE if an undo was ever recorded.
        """

    def served(self, workflows: Sequence[str]) -> Awaitable[Sequence[str]]:
        """Those of the workflows that some worker attends now, in the order given."""

    def ask(self, key: str, request: Request[Any], lease: Lease | None = None) -> Awaitable[Any]:
        """Decide a request and make its change, as `Coordinator` and `Cell` describe. May raise `LeaseLostError`.

        Whenever a run ends, the alarms that watch it become due. `prune` clears the cells that belong to a run.
        """

    # What workers do.

    def next_alarm(self) -> Awaitable[int | None]:
        """When the earliest alarm of any cell is due."""

    def ring_alarms(self, limit: int) -> Awaitable[int | None]:
        """Ring up to `limit` due alarms, earliest first and each atomically. Returns `next_alarm` after that."""

    def attend(self, worker: str, workflows: Sequence[str], millis: int, retention: int) -> Awaitable[None]:
        """Say that a worker serves these workflows for `millis` from now, which is 0 when it leaves."""

    def lease_due(
        self,
        workflows: Sequence[str],
        limit: int,
        lease_millis: int,
        only: Sequence[str] | None = None,
        asked_at: int | None = None,
    ) -> Awaitable[LeasedRuns]:
        """Lease due runs of these workflows. With `only`, those ids instead, of any workflow and longest due first.

        Higher priority goes first. Within a priority the workflows take turns, and within a workflow its groups do,
        the runs without one counting as a group. A group that had no due run goes before the one that was served last.
        Within a group the longest due goes first. Turns are stored, so they hold across calls and workers.

        A lease that ran out after `asked_at` is left alone: what held this call up has held up its renewal too.
        """

    def lease_blocked(
        self, workflows: Sequence[str], build: str, limit: int, lease_millis: int
    ) -> Awaitable[Sequence[LeasedRun]]:
        """Lease blocked runs of these workflows that some build has failed to move, and that `build` has not.

        Its cost does not grow with the runs that `build` has tried already.
        """

    def renew(self, leases: Sequence[Lease], lease_millis: int) -> Sequence[Signal | None]:
        """Blocks, and is called from a thread of its own, so that a stalled event loop keeps its leases.

        None for a lease that was not renewed because an application's transaction has locked its run.
        """

    def record(self, lease: Lease, step: StepRow) -> Awaitable[Signal]:
        """Write or replace a step. One that is done resets `recoveries`."""

    def set_recoveries(self, lease: Lease, recoveries: int) -> Awaitable[Signal]:
        """Replace the count, so that a run which only waits its turn is not blamed if its worker dies meanwhile."""

    def take_event(self, lease: Lease, wait: StepRow, event_type: str) -> Awaitable[tuple[Signal, StepRow]]:
        """Advance a wait and return its row. One already stored as done is returned as it is.

        Otherwise it is done with the data of the oldest event of the type that arrived by `wake_at`, which is consumed;
        or done with no data if `wake_at` has come; or stored as waiting, with the data that it came with.
        Being done resets `recoveries`.
        """

    def skip_event(self, lease: Lease, event_type: str, event_id: str, line: str) -> Awaitable[Signal]:
        """Forget an event's id, so that it can be posted again, and make `line` the last of the run's `skipped`.

        Those hold each line once, are the latest `MAX_SKIPPED_EVENTS`, and last until a restart.
        """

    def buffered_types(self, run_id: str) -> Awaitable[Sequence[str]]:
        """The types of the run's unconsumed events."""

    def park(
        self,
        lease: Lease,
        state: State,
        wake_at: int | None,
        event_types: Sequence[str],
        holds: Sequence[str],
        build: str | None = None,
        cause: str | None = None,
    ) -> Awaitable[Signal]:
        """Give the lease up, leaving the run waiting, blocked or queued until `wake_at` or an event of these types.

        It is paused instead if that was asked. It is queued and due now if such an event is already buffered, if it is
        queued with no `wake_at`, or if it got an `ending` since it was leased that `begin_ending` has not seen.
        Returns GO or LOST.

        With BLOCKED, a `build` joins those that have failed to move the run. Any other `park` forgets them all, and so
        do an end and a restart. `holds` may be any text.

        `cause` replaces the run's, and is `UNKNOWN_CAUSE` if BLOCKED has none. If it is another, `troubled_at` is now.
        """

    def begin_ending(self, lease: Lease, ending: str) -> Awaitable[str | None]:
        """Commit the run to being undone, and lift a pause. Returns the `ending` in force, or None if LOST."""

    def continue_run(self, lease: Lease, envelope: str, held: Sequence[EventRow]) -> Awaitable[Signal]:
        """Put `held` back and begin a generation, paused if that was asked. END, and no change, if it has an `ending`.

        A generation is queued with a new envelope and no steps, and nothing that earlier steps marked the run with. It
        keeps the unconsumed events and the ids of the last `REMEMBERED_EVENT_IDS` consumed, but none of a reserved
        type. It is not the starter of the runs that were created before it began.
        """

    def finish(
        self,
        lease: Lease,
        state: State,
        output: str | None,
        error: str | None,
        retention: int = DEFAULT_RETENTION.usual,
        held: Sequence[EventRow] = (),
        cause: str | None = None,
        runs: Sequence[NewRun] = (),
    ) -> Awaitable[Signal]:
        """End the run, and keep it for `retention`. END, and no change, if it must be cancelled instead.

        `held` is put back, unless the run fails and can be retried: its replay will find those events in their waits.
        Whenever a run ends, here or in `cancel`, its parent gets an empty event of type `child_event_type(id)`.

        A failed run has `cause`, or else `UNKNOWN_CAUSE`, and its `troubled_at` is now. No other ended run has either.

        `runs` are created if, and only if, the run ends here.
        """

    def cursors(self) -> Awaitable[Mapping[str, int]]:
        """Where each schedule's cursor stands."""

    def advance_cursor(self, key: str, expected: int | None, to: int, runs: Sequence[NewRun]) -> Awaitable[int | None]:
        """If a schedule's cursor is `expected`, move it and create the runs. Returns the cursor as it then stands."""

    def prune(self, limit: int, migrated: Retention) -> Awaitable[tuple[Sequence[str], bool]]:
        """Delete up to `limit` runs past their retention, with all they own. Returns their ids, and if more remain.

        Runs that ended under format 1 have no retention of their own, and get `migrated`.

        A run is kept while its parent is unfinished or can be retried, and while its starter has been restarted and is
        in either condition. It is then reprieved for as long as it has been finished, within `LONGEST_REPRIEVE`.
        """

    def sweep(self, swept: Sequence[str], limit: int) -> Awaitable[Sequence[str]]:
        """Forget the ids `swept`, and return up to `limit` others of pruned runs, whose blobs may still be there.

        `prune` keeps such ids only within `SWEEPER_PATIENCE` of a sweep, so a store without blobs has none.
        """
