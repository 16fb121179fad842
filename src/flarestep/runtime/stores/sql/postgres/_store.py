import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from flarestep.core.model._status import RunFilter, State
from flarestep.core.model.finding._overview import CountRow, Survey
from flarestep.core.sharing._cell import Request
from flarestep.core.sharing.index import _search as search
from flarestep.core.sharing.index._paging import window_of
from flarestep.core.values._durations import wall_clock
from flarestep.runtime._rows import (
    DEFAULT_RETENTION,
    EventRow,
    Lease,
    LeasedRun,
    LeasedRuns,
    NewRun,
    Retention,
    RunRow,
    Signal,
    StepRow,
)
from flarestep.runtime._store import check_namespace
from flarestep.runtime.stores._listeners import Listener
from flarestep.runtime.stores.cells._batches import Batches
from flarestep.runtime.stores.sql import _cells as cells
from flarestep.runtime.stores.sql import _leases as worker
from flarestep.runtime.stores.sql import _reads as reads
from flarestep.runtime.stores.sql import _upkeep as upkeep
from flarestep.runtime.stores.sql._store import SQLStore
from flarestep.runtime.stores.sql.postgres import _batches as batches
from flarestep.runtime.stores.sql.postgres import _leasing as leasing
from flarestep.runtime.stores.sql.postgres import _queries as queries
from flarestep.runtime.stores.sql.postgres._cells import settle
from flarestep.runtime.stores.sql.postgres._client import Client, Scripted, Subject, Transition
from flarestep.runtime.stores.sql.postgres._renewing import renew
from flarestep.runtime.stores.sql.postgres._schema import Migration, migrate
from flarestep.runtime.stores.sql.postgres._transaction import name_of_cell
from flarestep.runtime.stores.sql.postgres._upkeep import gather_endings, ring_earliest, settle_lanes
from flarestep.runtime.stores.sql.postgres._window import Window
from flarestep.runtime.stores.sql.postgres.link._address import read_address
from flarestep.runtime.stores.sql.postgres.transactions._database import PostgresDatabase


class PostgresStore(SQLStore):
    """A store in a schema of a Postgres database, which the processes of many machines can share.

    `clock` replaces the server's clock, and is for tests.
    """

    def __init__(self, url: str, *, namespace: str = "default", clock: Callable[[], int] | None = None) -> None:
        address = read_address(url)
        is_in_url = namespace == "default" and address.namespace
        self.namespace, self._clock = check_namespace(is_in_url or namespace), clock
        self._client = client = Client(address, self.namespace, clock)
        self.database = PostgresDatabase(client, self.namespace, clock)
        self._served_here: Sequence[str] = ()
        self._creations = Scripted(client, batches.create_all, lambda *args: Transition(batches.create, args))
        self._leases = Scripted(client, partial(leasing.lease_all_due, Window()), None)
        self._writes = Scripted(client, batches.write_all, _write_alone)
        self._cells = Batches(lambda key, batch: self._write(name_of_cell(key), settle, key, batch))
        self._reads = Scripted(client, queries.read_all, lambda *args: Transition(queries.read, args, writes=False))

    def __repr__(self) -> str:
        return f"PostgresStore({self._client.server.address!r})"

    def now(self) -> int:
        return self._clock() if self._clock else wall_clock() + self._client.server.clock_offset

    def watch(self, listener: Listener) -> Callable[[], None]:
        stop = self._client.channel.listeners.add(listener)
        self._client.channel.listen()
        return stop

    def close(self) -> None:
        self.database.close()
        self._client.close()

    def migrate(self, *, grant: Sequence[str] = ()) -> Migration:
        """Create or upgrade the tables now, as the first use would, and let these roles use them. Blocks."""
        return migrate(self._client.server, [grant] if isinstance(grant, str) else grant)

    def _read(self, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._client.submit(Transition(apply, args, writes=False))

    def _write(self, subject: str | None, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._client.submit(Transition(apply, args, None if subject is None else Subject(subject)))

    def _move(self, run_id: str, apply: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return self._client.submit(Transition(apply, args, Subject(run_id, is_run=True)))

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        if len(runs) == 1 and runs[0].workflow in self._served_here:
            self._client.herald.begin_lull()  # other workers would only race this process's own for the run
        return self._creations.submit((runs,))

    def read(self, run_id: str) -> Awaitable[RunRow | None]:
        return self._reads.submit((run_id,))

    def list_runs(
        self, where: RunFilter, limit: int, cursor: str | None
    ) -> Awaitable[tuple[Sequence[RunRow], str | None]]:
        return self._read(reads.list_runs, where, limit, window_of(where, limit, cursor))

    def count_runs(self, where: RunFilter) -> Awaitable[Sequence[CountRow]]:
        return self._read(search.count_runs, where)

    def workflows(self) -> Awaitable[Sequence[str]]:
        return self._read(search.workflows)

    def survey(self, workflow: str | None) -> Awaitable[Survey]:
        return self._read(queries.survey, workflow)

    def ask(self, key: str, request: Request[Any], lease: Lease | None = None) -> Awaitable[Any]:
        if not request.writes:
            return self._read(cells.ask, key, request, lease)
        return self._cells.ask(key, request, lease)

    def ring_alarms(self, limit: int) -> Awaitable[int | None]:
        async def ring() -> int | None:
            for _ in range(limit):
                if not await self._write(None, ring_earliest):
                    break
            return await self.next_alarm()

        return asyncio.ensure_future(ring())

    def attend(self, worker: str, workflows: Sequence[str], millis: int, retention: int) -> Awaitable[None]:
        self._served_here = workflows if millis else ()
        return self._write("workers", upkeep.attend, worker, workflows, millis, retention)

    def lease_due(
        self,
        workflows: Sequence[str],
        limit: int,
        lease_millis: int,
        only: Sequence[str] | None = None,
        asked_at: int | None = None,
    ) -> Awaitable[LeasedRuns]:
        if only is not None:
            return self._write(None, leasing.lease_named, only, limit, lease_millis, asked_at)
        return self._leases.submit((workflows, limit, lease_millis, asked_at))

    def lease_blocked(
        self, workflows: Sequence[str], build: str, limit: int, lease_millis: int
    ) -> Awaitable[Sequence[LeasedRun]]:
        return self._write(None, leasing.lease_blocked, workflows, build, limit, lease_millis)

    def renew(self, leases: Sequence[Lease], lease_millis: int) -> Sequence[Signal | None]:
        return renew(self._client, leases, lease_millis)

    def record(self, lease: Lease, step: StepRow) -> Awaitable[Signal]:
        return self._writes.submit((lease, step))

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
        call = (lease, state, output, error, retention, held, cause)
        return self._client.submit(_write_alone(*call, runs)) if held or runs else self._writes.submit(call)

    def prune(self, limit: int, migrated: Retention) -> Awaitable[tuple[Sequence[str], bool]]:
        async def prune() -> Any:
            await self._write(None, settle_lanes)
            return await self._write("prune", upkeep.prune, limit, migrated, gather_endings)

        return asyncio.ensure_future(prune())


def _write_alone(lease: Lease, *rest: Any) -> Transition:
    return Transition(worker.record if len(rest) == 1 else worker.finish, (lease, *rest), Subject(lease.id, True))
