"""One shard of the index, inside its Durable Object.

A report can be lost, and a terminate from outside makes none. So each row is checked against Cloudflare now and then,
which is also how the shard learns that a run's retention has ended.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.coordinator import _shard_rows
from flarestep.cloudflare.coordinator._shard_rows import Row, Rows
from flarestep.cloudflare.coordinator._storage import Storage
from flarestep.cloudflare.index._entries import LISTED_COLUMNS, SHARDS, Report, Standing, read_listed
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import RunFilter, RunStatus, State
from flarestep.core.model.finding._labels import KEY_TAG, ids_named_by
from flarestep.core.model.finding._overview import CountRow, Survey
from flarestep.core.replay._logging import LOGGER
from flarestep.core.sharing.index import _search
from flarestep.core.sharing.index._paging import FEW_RUNS, window_of
from flarestep.core.sharing.index._survey import survey
from flarestep.core.sharing.index._tables import gather_old_endings
from flarestep.core.values._durations import DAY, SECOND
from flarestep.core.values._errors import NotFoundError
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._retention import OwnRetention

_LOOKS_AT_ONCE = 25
_PATIENCE = 10 * SECOND
_AT_WORK = (State.RUNNING, State.WAITING)


class Instances(Protocol):
    async def engine_state(self, run: RunAddress) -> State: ...

    async def status(self, run: RunAddress) -> RunStatus: ...


class Shard:
    def __init__(
        self, ctx: Any, instances_of: Callable[[str], Instances], retention_of: Callable[[str], OwnRetention | None]
    ) -> None:
        self._ctx, self._instances_of, self._retention_of = ctx, instances_of, retention_of
        self._storage = Storage(ctx.storage, _shard_rows.TABLES)

    async def answer(self, shard: int, verb: str, text: str) -> str:
        arguments, rows = loads(text), Rows(self._storage)
        reply: Any = None
        if verb == "report":
            self._storage.transact(lambda: self._take(rows, shard, arguments[0]))
        elif not self._storage.has_tables:
            reply = Survey([], [], [], [], []) if verb == "survey" else []
        elif verb == "look" and (row := rows.find(*arguments)) is not None:
            await self._mend(rows.expect_change(row, rows.now))
        elif verb == "list":
            reply = _list(rows, _read_filter(arguments[0]), *arguments[1:])
            rows.doubt([found[1] for found in reply[: 1 + 2 * arguments[1] // SHARDS]])  # those that the page will have
        elif verb == "count":
            reply = _count(rows, _read_filter(*arguments))
        elif verb == "survey":
            reply = survey(rows, *arguments)
        await self._plan_waking()
        return dumps(reply)

    def _take(self, rows: Rows, shard: int, reports: list[Any]) -> None:
        for report in map(Report.read, reports):
            rows.take(report, shard, self._retention_of(report.workflow))

    async def _plan_waking(self) -> None:
        if self._storage.has_tables and (moment := Rows(self._storage).next_look()) is not None:
            # Looks that are not urgent wait for the next round moment, so that one waking serves many.
            step = _shard_rows.FIRST_LOOK // 2 if moment > self._storage.now() + _shard_rows.SOON else 1
            await self._storage.wake_by(-(-moment // step) * step)

    async def wake(self) -> None:
        storage = self._storage
        storage.note_waking()
        await asyncio.gather(*map(self._mend, Rows(storage).due(_LOOKS_AT_ONCE)))
        storage.transact(lambda: gather_old_endings(Rows(storage)))
        if Rows(storage).next_look() is not None:
            await self._plan_waking()
        elif storage.value("SELECT 1 FROM flarestep_endings LIMIT 1"):
            await storage.wake_by(storage.now() + DAY)
        else:
            await storage.erase()

    async def _mend(self, row: Row) -> None:
        looking = platform.in_background(self._ctx, self._look(row))
        await platform.wait_at_most(self._ctx, looking, _PATIENCE)
        problem = "There was no answer." if looking.cancel() else looking.exception()
        rows = Rows(self._storage)
        if rows.find(row.id) != row:  # the run has reported meanwhile, and knows better
            return
        if problem is not None and not isinstance(problem, NotFoundError):
            LOGGER.warning("The index cannot look at the %s, and will again. %s", _address(row), problem)
            rows.put_off(row, rows.pause(row, State.UNKNOWN))
        elif problem is not None:
            self._storage.transact(lambda: rows.delete(row))
        else:
            rows.set(row, looking.result(), self._retention_of(row.workflow))

    async def _look(self, row: Row) -> Standing:
        """Raises `NotFoundError` if Cloudflare has no such run."""
        instances, known = self._instances_of(row.workflow), row.standing
        if not row.has_generations:
            state = await instances.engine_state(_address(row))
            if state is known.state and state not in _AT_WORK and not row.is_changing:
                return known  # at much less cost than a status
        status = await instances.status(_address(row))
        # A status does not show a step between its attempts, which only the run itself can report.
        if status.state is State.UNKNOWN or (known.state is State.WAITING and status.state in _AT_WORK):
            return known
        return Standing.of(status.state, status.error, status.holds)


def _address(row: Row) -> RunAddress:
    return RunAddress(row.workflow, row.id)


def _read_filter(fields: dict[str, Any]) -> RunFilter:
    return replace(RunFilter(**fields), state=fields["state"] and State(fields["state"]))


def _list(rows: Rows, where: RunFilter, limit: int, cursor: str | None) -> list[list[Any]]:
    """Each is a run's place in the order, and then its `LISTED_COLUMNS`."""
    window = window_of(where, limit, cursor)
    if where.key is None:
        return _read(rows, where, "seq", [seq for _, seq in _search.find_places(rows, where, limit, window)])
    ids = [each for name in _search.workflows(rows) for each in ids_named_by(name, where.key)]
    indexed = _search.find_places(rows, replace(where, tags={KEY_TAG: where.key}), FEW_RUNS, window)
    found = [*_read(rows, where, "id", ids), *_read(rows, where, "seq", [seq for _, seq in indexed])]
    by_seq = {row[1]: row for row in found if (row[0], row[1]) < window.before and where.admits(read_listed(row[2:]))}
    return list(by_seq.values())


def _read(rows: Rows, where: RunFilter, column: str, values: list[Any]) -> list[list[Any]]:
    time = "coalesce(troubled_at, 0)" if where.is_of_trouble else "created_at"
    query = (
        f"SELECT {time}, seq, {LISTED_COLUMNS} FROM flarestep_runs WHERE {column} IN (SELECT value FROM json_each(?))"
    )
    return sorted(map(list, rows.all(query, (dumps(values),))), key=lambda row: row[:2], reverse=True)


def _count(rows: Rows, where: RunFilter) -> list[CountRow]:
    if where.key is None:
        return _search.count_runs(rows, where)
    runs = (read_listed(row[2:]) for row in _list(rows, where, FEW_RUNS, None))
    return [CountRow(run.workflow, run.state, 1) for run in runs]
