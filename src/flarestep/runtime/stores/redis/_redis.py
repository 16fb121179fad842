from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from flarestep.core.model._status import RunFilter, State, StepWindow
from flarestep.core.model.finding._overview import CountRow, Survey
from flarestep.core.sharing._cell import Request
from flarestep.core.values._durations import wall_clock
from flarestep.core.values._names import child_event_type
from flarestep.runtime._rows import (
    DEFAULT_RETENTION,
    EventRow,
    Lease,
    LeasedRun,
    LeasedRuns,
    NewRun,
    Outlook,
    Progress,
    Retention,
    RunRow,
    Signal,
    StepPage,
    StepRow,
    Verdict,
)
from flarestep.runtime._store import check_namespace
from flarestep.runtime.stores._batcher import Batcher
from flarestep.runtime.stores._builds import name_of_build
from flarestep.runtime.stores._lanes import lane_of
from flarestep.runtime.stores._listeners import Listener, Listeners
from flarestep.runtime.stores.redis import _rows as rows
from flarestep.runtime.stores.redis._cells import Cells
from flarestep.runtime.stores.redis._finding import count_runs, read_page, write_search, write_survey
from flarestep.runtime.stores.redis._pipeline import Call, Pipeline
from flarestep.runtime.stores.redis._replicas import Replicas
from flarestep.runtime.stores.redis._scripts import scripts
from flarestep.runtime.stores.redis._server import Server
from flarestep.runtime.stores.redis._subscriber import Subscriber

if TYPE_CHECKING:
    import redis

Result = TypeVar("Result")


class RedisStore:
    """A store in Redis 7 or later, which many machines can share.

    A client that is passed in lends its settings, and is neither used nor closed. `clock` replaces the server's clock,
    for tests. A server that a crash would cost writes is refused, unless `accept_data_loss` is set here or in the URL.
    """

    def __init__(
        self,
        url_or_client: str | redis.Redis,
        *,
        namespace: str = "default",
        clock: Callable[[], int] | None = None,
        accept_data_loss: bool = False,
    ) -> None:
        self.namespace, self._clock = check_namespace(namespace), clock
        self._prefix = f"flarestep:{{{namespace}}}:"
        self._name = os.urandom(6).hex()
        self._server = Server(url_or_client, self._prefix, accept_data_loss=accept_data_loss)
        self._listeners = Listeners()
        self._pipeline = Pipeline(self._server, Replicas(self._server, self._prefix), self._listeners)
        self._subscriber = Subscriber(self._server, f"{self._prefix}topics", self._sender, self._listeners)
        self._batcher = Batcher(self._pipeline.run, self._pipeline.try_in_place)
        self._cells = Cells(lambda script, *words: self._submit(script, lambda reply: reply, *words))

    def __repr__(self) -> str:
        return f"RedisStore({self._server.address!r}, namespace={self.namespace!r})"

    def now(self) -> int:
        return self._clock() if self._clock else wall_clock() + self._pipeline.clock_offset

    def watch(self, listener: Listener) -> Callable[[], None]:
        stop = self._listeners.add(listener)
        self._subscriber.listen()
        return stop

    def close(self) -> None:
        self._batcher.close()
        self._subscriber.close()
        self._pipeline.close()

    def _sender(self) -> str:
        return f"{self._name}{os.getpid()}"  # a forked copy is another sender

    def _call(self, script: str, read: Callable[[Any], Any], words: Sequence[str]) -> Call:
        now = str(self._clock()) if self._clock else ""
        _, sha, writes = scripts()[script]
        return Call(self._server.pack(("EVALSHA", sha, "1", self._prefix, now, self._sender(), *words)), read, writes)

    def _submit(self, script: str, read: Callable[[Any], Result], *words: str) -> Awaitable[Result]:
        return self._batcher.submit(self._call(script, read, words))

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        return self._submit("create", rows.read_created, *rows.write_runs(runs))

    def read(self, run_id: str) -> Awaitable[RunRow | None]:
        return self._submit("read", rows.read_run, run_id)

    def history(self, run_id: str) -> Awaitable[tuple[str, Sequence[StepRow]] | None]:
        return self._submit("history", rows.read_history, run_id)

    def history_page(self, run_id: str, window: StepWindow) -> Awaitable[StepPage | None]:
        return self._submit("history_page", partial(rows.read_step_page, window), run_id, *rows.write_window(window))

    def list_runs(
        self, where: RunFilter, limit: int, cursor: str | None
    ) -> Awaitable[tuple[Sequence[RunRow], str | None]]:
        return self._submit("list_runs", read_page, *write_search(where, limit, cursor))

    def count_runs(self, where: RunFilter) -> Awaitable[Sequence[CountRow]]:
        return count_runs(self._submit, where)

    def workflows(self) -> Awaitable[Sequence[str]]:
        return self._submit("workflows", sorted)

    def survey(self, workflow: str | None) -> Awaitable[Survey]:
        return self._submit("survey", Survey.read, *write_survey(workflow))

    def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Awaitable[Verdict]:
        return self._submit("post_event", Verdict, run_id, event_type, event_id, data)

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]:
        event = (run.id, f"{lane_of(run)}\n{run.envelope}", event_type, event_id, data)
        return self._submit("send_or_start", bool, *rows.write_runs([run]), *event)

    def cancel(self, run_id: str) -> Awaitable[Verdict]:
        return self._submit("cancel", Verdict, run_id, child_event_type(run_id))

    def pause(self, run_id: str) -> Awaitable[Verdict]:
        return self._submit("pause", Verdict, run_id)

    def resume(self, run_id: str) -> Awaitable[Verdict]:
        return self._submit("resume", Verdict, run_id)

    def restart(self, run_id: str, token: str, *, repeat_effects: bool) -> Awaitable[Verdict]:
        return self._submit("restart", Verdict, run_id, token, "1" if repeat_effects else "")

    def retry(self, run_id: str, note: StepRow) -> Awaitable[Verdict]:
        return self._submit("retry", Verdict, run_id, *rows.write_step(note))

    def served(self, workflows: Sequence[str]) -> Awaitable[Sequence[str]]:
        return self._submit("served", list, *rows.write_list(workflows))

    def ask(self, key: str, request: Request[Any], lease: Lease | None = None) -> Awaitable[Any]:
        return self._cells.ask(key, request, lease)

    def next_alarm(self) -> Awaitable[int | None]:
        return self._cells.next_alarm()

    def ring_alarms(self, limit: int) -> Awaitable[int | None]:
        return self._cells.ring_alarms(limit)

    def attend(self, worker: str, workflows: Sequence[str], millis: int, retention: int) -> Awaitable[None]:
        return self._submit("attend", lambda _: None, worker, str(millis), str(retention), *rows.write_list(workflows))

    def lease_due(
        self,
        workflows: Sequence[str],
        limit: int,
        lease_millis: int,
        only: Sequence[str] | None = None,
        asked_at: int | None = None,
    ) -> Awaitable[LeasedRuns]:
        script, names = ("lease_due", workflows) if only is None else ("lease_named", only)
        words = (str(max(limit, 0)), str(lease_millis), rows.write_number(asked_at), *rows.write_list(set(names)))
        return self._submit(script, rows.read_due, *words)

    def lease_blocked(
        self, workflows: Sequence[str], build: str, limit: int, lease_millis: int
    ) -> Awaitable[Sequence[LeasedRun]]:
        words = (name_of_build(build), str(limit), str(lease_millis), *rows.write_list(set(workflows)))
        return self._submit("lease_blocked", rows.read_leased, *words)

    def renew(self, leases: Sequence[Lease], lease_millis: int) -> Sequence[Signal]:
        words = [str(lease_millis), str(len(leases)), *(str(part) for lease in leases for part in lease)]
        signals: Sequence[Signal] | Exception = self._pipeline.run([self._call("renew", rows.read_signals, words)])[0]
        if isinstance(signals, Exception):
            raise signals
        return signals

    def record(self, lease: Lease, step: StepRow) -> Awaitable[Signal]:
        return self._submit("record", Signal, lease.id, str(lease.epoch), *rows.write_step(step))

    def set_recoveries(self, lease: Lease, recoveries: int) -> Awaitable[Signal]:
        return self._submit("set_recoveries", Signal, lease.id, str(lease.epoch), str(recoveries))

    def take_event(self, lease: Lease, wait: StepRow, event_type: str) -> Awaitable[tuple[Signal, StepRow]]:
        def read(reply: Any) -> tuple[Signal, StepRow]:
            signal, row = reply
            return Signal(signal), wait if row is None else rows.read_step(wait.key, row)

        assert wait.wake_at is not None
        step = rows.write_step(wait._replace(progress=Progress.WAITING))
        return self._submit("take_event", read, lease.id, str(lease.epoch), *step, event_type, str(wait.wake_at))

    def skip_event(self, lease: Lease, event_type: str, event_id: str, line: str) -> Awaitable[Signal]:
        return self._submit("skip_event", Signal, lease.id, str(lease.epoch), event_type, event_id, line)

    def outlook(self, run_id: str) -> Awaitable[Outlook]:
        return self._submit("outlook", rows.read_outlook, run_id)

    def buffered_types(self, run_id: str) -> Awaitable[Sequence[str]]:
        return self._submit("buffered_types", sorted, run_id)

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
        name = name_of_build(build) if state is State.BLOCKED and build is not None else ""
        words = (state, rows.write_number(wake_at), rows.write_holds(holds), name, *rows.write_list(event_types))
        return self._submit("park", Signal, lease.id, str(lease.epoch), cause or "", *words)

    def begin_ending(self, lease: Lease, ending: str) -> Awaitable[str | None]:
        return self._submit("begin_ending", rows.read_text, lease.id, str(lease.epoch), rows.write_text(ending))

    def continue_run(self, lease: Lease, envelope: str, held: Sequence[EventRow]) -> Awaitable[Signal]:
        return self._submit("continue_run", Signal, lease.id, str(lease.epoch), envelope, *rows.write_held(held))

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
        words = (state, rows.write_text(output), rows.write_text(error), str(retention), child_event_type(lease.id))
        lists = (*rows.write_runs(runs), *rows.write_held(held))
        return self._submit("finish", Signal, lease.id, str(lease.epoch), cause or "", *words, *lists)

    def cursors(self) -> Awaitable[Mapping[str, int]]:
        return self._submit("cursors", rows.read_cursors)

    def advance_cursor(self, key: str, expected: int | None, to: int, runs: Sequence[NewRun]) -> Awaitable[int | None]:
        words = (key, rows.write_number(expected), str(to), *rows.write_runs(runs))
        return self._submit("advance_cursor", rows.read_number, *words)

    def prune(self, limit: int, migrated: Retention) -> Awaitable[tuple[Sequence[str], bool]]:
        return self._submit("prune", rows.read_pruned, str(limit), str(migrated.usual), str(migrated.failed))

    def sweep(self, swept: Sequence[str], limit: int) -> Awaitable[Sequence[str]]:
        return self._submit("sweep", list, str(limit), *rows.write_list(swept))
