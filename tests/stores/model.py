"""The Store port in plain dicts, written from its docstrings. It shares no code with the stores."""

from dataclasses import dataclass, field

from flarestep.core.model._status import State
from flarestep.core.values._names import child_event_type
from flarestep.runtime._rows import (
    CANCELLING,
    DEFAULT_RETENTION,
    LeasedRun,
    NewRun,
    Outlook,
    Progress,
    RunRow,
    Signal,
    Verdict,
)
from flarestep.runtime._store import LONGEST_REPRIEVE
from tests.stores.model_turns import Turns


@dataclass
class Life:
    """What a restart drops."""

    steps: dict = field(default_factory=dict)
    ever_recorded: list = field(default_factory=list)
    events: list = field(default_factory=list)
    event_ids: set = field(default_factory=set)
    starts: dict = field(default_factory=dict)
    skipped: list = field(default_factory=list)
    recoveries: int = 0
    pausing: bool = False
    ending: str | None = None
    seen_ending: str | None = None
    outcome: tuple = (None, None)
    builds: frozenset = frozenset()
    has_lost_child: bool = False
    trouble: tuple = (None, None)


@dataclass
class Run:
    new: NewRun
    created_at: int
    life: Life = field(default_factory=Life)
    state: State = State.QUEUED
    due: int | None = None
    updated_at: int = 0
    expires_at: int = 0
    lease: object = None
    token: str | None = None
    awaited: tuple = ()
    holds: tuple = ()
    has_starts: bool = False
    began_at: int = 0


class Model:
    def __init__(self, clock):
        self.now, self.runs, self.cursors = clock, {}, {}
        self.present_until, self.retentions = {}, {}
        self.turns = Turns(self.runs, clock)
        self.endings = []
        self.pruned = None  # until the first sweep

    def _become(self, run, state, due=None, awaited=(), holds=()):
        run.state, run.due, run.awaited, run.holds = state, due, awaited, holds
        run.updated_at, run.lease = self.now(), None
        self.turns.note_group(run.new)

    def _make_due(self, run):
        early = (run.new.start_at or 0) > self.now()
        self._become(run, *((State.SCHEDULED, run.new.start_at) if early else (State.QUEUED, self.now())))

    def _live_parent(self, run):
        parent = self.runs.get(run.new.parent_id)
        return parent if parent and not parent.state.finished else None

    def _deliver(self, run, event_type, data, event_id=None):
        run.life.events.append((event_type, self.now(), data, event_id))
        if event_type in run.awaited:
            self._make_due(run)

    def _end(self, run, state, outcome, retention, cause=None):
        self._become(run, state)
        self.endings.append((self.now(), run.new.workflow, state))
        run.life.trouble = (cause or "unknown", self.now()) if state is State.FAILED else (None, None)
        run.life.outcome, run.life.pausing, run.life.builds = outcome, False, frozenset()
        run.expires_at = self.now() + retention
        if parent := self._live_parent(run):
            self._deliver(parent, child_event_type(run.new.id), "")
        starting = [event for event in _unread(run) if event in run.life.starts]
        if starting and state is not State.FAILED:
            self._start_again(run, run.life.starts.pop(starting[0]))

    def _start_again(self, run, new):
        run.new = run.new._replace(priority=new.priority, group=new.group)
        self._begin_generation(run, new.envelope)

    def _begin_generation(self, run, envelope):
        run.life = _with_events(run, skipped=run.life.skipped)
        run.new, run.token, run.began_at = run.new._replace(envelope=envelope, start_at=None), None, self.now()
        self._make_due(run)

    def _put_back(self, run, held):
        known = [row for row in held if (row.type, row.id) in run.life.event_ids]
        run.life.events[:0] = [(row.type, self.now(), row.data, row.id) for row in known]

    def send_or_start(self, new, event_type, event_id, data):
        (started,), run = self.create([new]), self.runs[new.id]
        if (event_type, event_id) in run.life.event_ids:
            return False
        run.has_starts = True
        if run.state in (State.COMPLETE, State.CANCELLED):
            self._start_again(run, new)
            started = True
        run.life.event_ids.add((event_type, event_id))
        self._deliver(run, event_type, data, event_id)
        if not started:
            run.life.starts[event_type, event_id] = new
        return started

    def continue_run(self, lease, envelope, held):
        signal, run = self._signal(lease)
        if signal > Signal.PAUSE:
            return signal
        self._put_back(run, held)
        self._begin_generation(run, envelope)
        if signal is Signal.PAUSE:
            self._become(run, State.PAUSED)
        return Signal.GO

    def _signal(self, lease):
        run = self.runs.get(lease.id)
        if run is None or run.lease != lease:
            return Signal.LOST, None
        return max(Signal.GO, Signal(2 * (run.life.ending is not None)), Signal(run.life.pausing)), run

    def create(self, runs):
        created = []
        for new in runs:
            created.append(new.id not in self.runs)
            if created[-1]:
                self._make_due(self.runs.setdefault(new.id, Run(new, self.now())))
        return created

    def read(self, run_id):
        run = self.runs.get(run_id)
        return run and RunRow(
            run_id,
            run.new.workflow,
            run.state,
            run.created_at,
            run.updated_at,
            run.due,
            *run.life.outcome,
            list(run.holds),
            tuple(run.life.skipped),
            tuple(_unread(run)) if run.state.finished else (),
            run.new.labels,
            *run.life.trouble,
        )

    def history(self, run_id):
        run = self.runs.get(run_id)
        return run and (run.new.envelope, sorted(run.life.steps.values(), key=lambda row: (row.position, row.key)))

    def outlook(self, run_id):
        if (run := self.runs.get(run_id)) is None or run.state.finished:
            return Outlook()
        events, ending = sorted(run.life.events, key=lambda event: event[0]), run.life.ending
        unread = tuple((event_type, event_id or "") for event_type, _, _, event_id in events)
        return Outlook(run.life.pausing, ending == CANCELLING, ending not in (None, CANCELLING), unread)

    def buffered_types(self, run_id):
        return sorted({event[0] for event in self.runs[run_id].life.events}) if run_id in self.runs else []

    def post_event(self, run_id, event_type, event_id, data):
        run = self.runs[run_id]
        if (event_type, event_id) not in run.life.event_ids:
            if run.state.finished:
                return Verdict.ENDED
            run.life.event_ids.add((event_type, event_id))
            self._deliver(run, event_type, data, event_id)
        return Verdict.OK

    def cancel(self, run_id):
        run = self.runs[run_id]
        if run.state in (State.COMPLETE, State.FAILED):
            return Verdict.ENDED
        if run.state is not State.CANCELLED and run.life.ending is None:
            run.life.starts.clear()
            if run.lease or any(row.undoable for row in run.life.ever_recorded):
                run.life.ending, run.life.pausing = CANCELLING, False
                if not run.lease:
                    self._make_due(run)
            else:
                retention = self.retentions.get(run.new.workflow, DEFAULT_RETENTION.usual)
                self._end(run, State.CANCELLED, (None, None), retention)
        return Verdict.OK

    def pause(self, run_id):
        run = self.runs[run_id]
        if run.state.finished or run.life.ending is not None:
            return Verdict.ENDED
        if run.lease:
            run.life.pausing = True
        else:
            self._become(run, State.PAUSED, holds=run.holds)
        return Verdict.OK

    def resume(self, run_id):
        run = self.runs[run_id]
        run.life.pausing = False
        if run.state in (State.PAUSED, State.WAITING, State.BLOCKED):
            self._make_due(run)
        return Verdict.ENDED if run.state.finished else Verdict.OK

    def restart(self, run_id, token, *, repeat_effects):
        run = self.runs[run_id]
        if token != run.token:
            if any(row.claimed for row in run.life.ever_recorded) and not repeat_effects:
                return Verdict.HAS_EFFECTS
            if run.life.has_lost_child and not repeat_effects:
                return Verdict.CHILD_PRUNED
            run.life, run.token = _with_events(run) if run.has_starts else Life(), token
            self._make_due(run)
        return Verdict.OK

    def retry(self, run_id, note):
        run, life = self.runs[run_id], self.runs[run_id].life
        if note.key in life.steps:
            return Verdict.OK
        if run.state is not State.FAILED:
            return Verdict.NOT_FAILED
        if _is_undone(run):
            return Verdict.UNDONE
        life.steps[note.key] = note._replace(position=max([0, *(row.position for row in life.steps.values())]) + 1)
        kept = (life.steps, life.ever_recorded, life.events, life.event_ids, life.starts, life.skipped)
        run.life = Life(*kept, has_lost_child=life.has_lost_child)
        self._make_due(run)
        return Verdict.OK

    def lease_due(self, workflows, limit, lease_millis, only, leases):
        """Epochs are the store's to choose, so `leases` are the ones that it gave, by id."""
        runs = [
            run for run in self.runs.values() if (run.new.workflow in workflows if only is None else run.new.id in only)
        ]
        named, leased = (run for run in self.turns.due_runs() if run in runs), []
        while len(leased) < limit and (
            run := self.turns.next_in_turn(workflows) if only is None else next(named, None)
        ):
            leased.append(self._lease(run, lease_millis, leases.get(run.new.id)))
        return leased, min((run.due for run in runs if run.due is not None), default=None)

    def lease_blocked(self, workflows, build, limit, lease_millis, leases):
        """Which of the untried runs come first is the store's to choose too."""
        untried = {
            run_id: run
            for run_id, run in self.runs.items()
            if run.state is State.BLOCKED and run.new.workflow in workflows and run.life.builds
            if build not in run.life.builds
        }
        assert len(leases) == min(limit, len(untried))
        return [self._lease(untried[run_id], lease_millis, lease) for run_id, lease in leases.items()]

    def _lease(self, run, lease_millis, lease):
        life = run.life
        life.recoveries += run.lease is not None
        self._become(run, State.RUNNING, self.now() + lease_millis)
        run.lease, life.seen_ending = lease, life.ending
        return LeasedRun(lease, *self.history(run.new.id), life.recoveries, life.ending, life.pausing)

    def attend(self, worker, workflows, millis, retention):
        for workflow in workflows:
            self.present_until.setdefault(workflow, {})[worker] = self.now() + millis
            if millis:
                self.retentions[workflow] = retention

    def served(self, workflows):
        return [name for name in workflows if max(self.present_until.get(name, {}).values(), default=0) > self.now()]

    def renew(self, lease, lease_millis):
        signal, run = self._signal(lease)
        if run:
            run.due = self.now() + lease_millis
            self.turns.note_group(run.new)
        return signal

    def record(self, lease, step):
        signal, run = self._signal(lease)
        if run:
            run.life.steps[step.key] = step
            run.life.ever_recorded.append(step)
            if step.progress is Progress.DONE:
                run.life.recoveries = 0
        return signal

    def set_recoveries(self, lease, recoveries):
        signal, run = self._signal(lease)
        if run:
            run.life.recoveries = recoveries
        return signal

    def take_event(self, lease, wait, event_type):
        signal, run = self._signal(lease)
        if not run:
            return signal, wait
        if (stored := run.life.steps.get(wait.key)) and stored.progress is Progress.DONE:
            return signal, stored
        in_time = [event for event in run.life.events if event[0] == event_type and event[1] <= wait.wake_at]
        if in_time or wait.wake_at <= self.now():
            wait = wait._replace(progress=Progress.DONE, ended_at=self.now(), data=in_time[0][2] if in_time else None)
        if in_time:
            run.life.events.remove(in_time[0])
        return self.record(lease, wait), wait

    def skip_event(self, lease, event_type, event_id, line):
        signal, run = self._signal(lease)
        if run:
            run.life.event_ids.discard((event_type, event_id))
            run.life.starts.pop((event_type, event_id), None)
            run.life.skipped = [earlier for earlier in run.life.skipped if earlier != line] + [line]
        return signal

    def park(self, lease, state, wake_at, event_types, holds, build, cause=None):
        _, run = self._signal(lease)
        if not run:
            return Signal.LOST
        run.life.builds = run.life.builds | {build} if build and state is State.BLOCKED else frozenset()
        cause = cause or ("unknown" if state is State.BLOCKED else None)
        if cause != run.life.trouble[0]:
            run.life.trouble = (cause, cause and self.now())
        has_news = run.life.ending != run.life.seen_ending or set(event_types) & set(self.buffered_types(lease.id))
        if run.life.pausing:
            self._become(run, State.PAUSED, holds=holds)
            run.life.pausing = False
        elif has_news or (state, wake_at) == (State.QUEUED, None):
            self._make_due(run)
        else:
            self._become(run, state, wake_at, event_types, holds)
        return Signal.GO

    def begin_ending(self, lease, ending):
        _, run = self._signal(lease)
        if not run:
            return None
        run.life.ending = run.life.seen_ending = run.life.ending or ending
        run.life.pausing = False
        return run.life.ending

    def finish(self, lease, state, output, error, retention, held=(), cause=None, runs=()):
        signal, run = self._signal(lease)
        if not run or (run.life.ending == CANCELLING and state is not State.CANCELLED):
            return signal
        if state is not State.FAILED or _is_undone(run):
            self._put_back(run, held)
        self._end(run, state, (output, error), retention, cause)
        self.create(runs)
        return Signal.GO

    def advance_cursor(self, key, expected, to, runs):
        if self.cursors.get(key) == expected:
            self.cursors[key] = to
            self.create(runs)
        return self.cursors.get(key)

    def prune(self, limit, _migrated):
        expired = [run for run in self.runs.values() if run.state.finished and run.expires_at < self.now()]
        deleted = []
        for run in sorted(expired, key=lambda run: run.expires_at)[:limit]:
            earlier = dict(list(self.runs.items())[: list(self.runs).index(run.new.id)])
            starter = earlier.get(run.new.parent_id or run.new.starter_id)
            starter = starter if starter and starter.began_at <= run.created_at else None
            if starter and _may_go_on(starter) and (run.new.parent_id or starter.token):
                run.expires_at = self.now() + min(self.now() - run.updated_at, LONGEST_REPRIEVE)
                continue
            if starter:
                starter.life.has_lost_child = True
            deleted.append(self.runs.pop(run.new.id).new.id)
        if self.pruned is not None:
            self.pruned |= set(deleted)
        return deleted, len(expired) > limit

    def sweep(self, swept):
        self.pruned = (self.pruned or set()) - set(swept)
        return sorted(self.pruned)


def _unread(run):
    events = sorted(run.life.events, key=lambda event: event[0])
    return [(event_type, event_id) for event_type, _, _, event_id in events if not event_type.startswith("@")]


def _with_events(run, **more):
    return Life(
        events=[event for event in run.life.events if not event[0].startswith("@")],
        event_ids={event for event in run.life.event_ids if not event[0].startswith("@")},
        starts={event: envelope for event, envelope in run.life.starts.items() if event in _unread(run)},
        **more,
    )


def _is_undone(run):
    return any(row.key.startswith("undo:") for row in run.life.ever_recorded)


def _may_go_on(run):
    return not run.state.finished or (run.state is State.FAILED and not _is_undone(run))
