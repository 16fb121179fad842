"""One attempt of a step that is a transaction. It is tried until it commits, or fails by a fault of its own."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Any

from flarestep.core.model._failure import Failure
from flarestep.core.ports import Postponed, StepCall
from flarestep.core.replay._logging import LOGGER
from flarestep.runtime._rows import Progress, Signal, StepRow
from flarestep.runtime._store import Store
from flarestep.runtime.execution._leases import persist
from flarestep.runtime.execution._lifecycle import Lifecycle
from flarestep.runtime.transactions._database import ConflictError, CutOffError, Terms, database_of

# A body can bring either upon itself every time, so in the end they have to cost an attempt.
MOST_CONFLICTS = 200
MOST_CUT_OFFS = 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.004, 1.0


class Transacting:
    def __init__(
        self, store: Store, life: Lifecycle, call: StepCall, begun: StepRow, work_on: Callable[[StepCall | None], None]
    ) -> None:
        """`work_on` is told None while a commit may be on its way, which is then seen through like any other write."""
        transaction, database = call.transaction, database_of(store)
        assert transaction is not None and database is not None
        self._store, self._database, self._life, self._call, self._work_on = store, database, life, call, work_on
        self._row = begun
        times = (call.timeout_millis, life.holding.lease_millis)
        self._terms = Terms(life.lease, begun.key, transaction.isolation, transaction.is_async, *times)
        self._signal: Signal | None = None
        transaction.run = self._run

    def conclude(self, row: StepRow) -> tuple[StepRow, Awaitable[Signal]]:
        """The row that the attempt comes to, and what is left to write. A commit's own row is never written again."""
        if self._signal is None:
            row = self._done(row) if row.progress is Progress.DONE else row
            return row, self._store.record(self._life.lease, row)
        return self._row, self._clear_recoveries(self._signal)

    def _done(self, row: StepRow) -> StepRow:
        return row._replace(progress=Progress.DONE, ended_at=self._store.now(), claimed=row.key.startswith("step:"))

    async def _clear_recoveries(self, signal: Signal) -> Signal:
        """A commit need not write to the run's own row."""
        if signal is Signal.LOST or not self._life.recoveries:
            return signal
        return max(signal, await persist(self._store.set_recoveries, self._life.lease, 0))

    async def _run(self, body: Callable[[Any], Awaitable[str]]) -> str:
        async def write(connection: Any) -> StepRow:
            self._row = self._done(self._row._replace(data=await body(connection)))
            self._work_on(None)
            return self._row

        conflicts = cut_offs = 0
        while self._signal is None:
            if tries := conflicts + cut_offs:
                await self._back_off(tries)
            try:
                self._signal = await persist(self._transact, write)
            except ConflictError as error:
                if (conflicts := conflicts + 1) == MOST_CONFLICTS:
                    raise error.__cause__ or error from None
            except CutOffError as error:
                if not await self._has_committed(error) and (cut_offs := cut_offs + 1) == MOST_CUT_OFFS:
                    raise ConnectionError(str(error)) from None
        return self._row.data or ""

    async def _back_off(self, tries: int) -> None:
        self._work_on(self._call)
        await asyncio.sleep(random.uniform(0, min(_FIRST_PAUSE_SECONDS * 2**tries, _LONGEST_PAUSE_SECONDS)))
        if not self._life.may_start:
            raise Postponed(0, Failure("RolledBack", "It was rolled back, and is tried again when the run goes on."))

    async def _transact(self, write: Callable[[Any], Awaitable[StepRow]]) -> Signal:
        self._work_on(self._call)
        return await self._database.transact(self._terms, write)

    async def _has_committed(self, error: CutOffError) -> bool:
        if (stored := await persist(error.settle)) is None:
            LOGGER.warning('Step "%s" of run %s was rolled back. %s', self._call.name, self._life.lease.id, error)
            return False
        self._row, self._signal = stored, Signal.GO
        return True
