"""A store that holds only ciphertext. What cannot be opened comes back still sealed, for its reader to refuse."""

from collections.abc import Awaitable, Sequence
from typing import Any

from flarestep.core.model._status import RunFilter, State, StepWindow
from flarestep.core.sealing._keyring import Keyring
from flarestep.runtime._rows import (
    DEFAULT_RETENTION,
    EventRow,
    Lease,
    LeasedRun,
    LeasedRuns,
    LongHistory,
    NewRun,
    Progress,
    RunRow,
    Signal,
    StepPage,
    StepRow,
    Verdict,
)
from flarestep.runtime._store import Store
from flarestep.runtime.sealing._producer import SealedDatabase, SealedProducer
from flarestep.runtime.sealing._rows import RunSeal, SealedLease, seal_of
from flarestep.runtime.transactions._database import database_of

WITHOUT_DATA = frozenset(
    """namespace now watch close cancel pause resume restart served next_alarm ring_alarms attend renew set_recoveries
    skip_event outlook buffered_types cursors prune sweep count_runs workflows survey ask""".split()  # noqa: SIM905
)
"""The members of the port that carry names and numbers alone. Streams are sealed before they are asked of a cell."""


def sealed_store(store: Store, keys: Keyring) -> Store:
    return SealedStore(store.inner if isinstance(store, SealedStore) else store, keys)


class SealedStore(SealedProducer):
    def __init__(self, store: Store, keys: Keyring) -> None:
        super().__init__(store, keys)
        self.inner = store

    @property
    def database(self) -> SealedDatabase | None:
        return None if (database := database_of(self.inner)) is None else SealedDatabase(database, self._keys)

    def __getattr__(self, name: str) -> Any:
        if name not in WITHOUT_DATA:  # so that a new method of the port cannot store its data in clear unnoticed
            raise AttributeError(f"An encrypted store has no {name!r}.")
        return getattr(self.inner, name)

    def _opened(self, run_id: str, envelope: str) -> tuple[RunSeal, str]:
        seal = RunSeal(self._keys, run_id)
        return seal, seal.open_envelope(envelope)

    # What clients do.

    async def read(self, run_id: str) -> RunRow | None:
        row = await self.inner.read(run_id)
        return row and RunSeal(self._keys, run_id).open_row(row)

    async def history(self, run_id: str) -> tuple[str, Sequence[StepRow]] | None:
        if (found := await self.inner.history(run_id)) is None:
            return None
        seal, envelope = self._opened(run_id, found[0])
        return envelope, seal.open_steps(found[1])

    async def history_page(self, run_id: str, window: StepWindow) -> StepPage | None:
        if (page := await self.inner.history_page(run_id, window)) is None:
            return None
        seal, envelope = self._opened(run_id, page.envelope)
        return page._replace(envelope=envelope, steps=seal.open_steps(page.steps))

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> tuple[Sequence[RunRow], str | None]:
        rows, following = await self.inner.list_runs(where, limit, cursor)
        return [RunSeal(self._keys, row.id).open_row(row) for row in rows], following

    async def retry(self, run_id: str, note: StepRow) -> Verdict:
        if (page := await self.inner.history_page(run_id, StepWindow(1))) is None:
            return Verdict.MISSING
        return await self.inner.retry(run_id, self._opened(run_id, page.envelope)[0].seal_step(note))

    # What workers do.

    async def lease_due(
        self,
        workflows: Sequence[str],
        limit: int,
        lease_millis: int,
        only: Sequence[str] | None = None,
        asked_at: int | None = None,
    ) -> LeasedRuns:
        runs, next_due = await self.inner.lease_due(workflows, limit, lease_millis, only, asked_at)
        return LeasedRuns([self._open_leased(run) for run in runs], next_due)

    async def lease_blocked(
        self, workflows: Sequence[str], build: str, limit: int, lease_millis: int
    ) -> Sequence[LeasedRun]:
        runs = await self.inner.lease_blocked(workflows, self._with_keys(build), limit, lease_millis)
        return [self._open_leased(run) for run in runs]

    def _with_keys(self, build: str) -> str:
        """The same code with other keys may be able to move a blocked run, and so counts as another build."""
        return " ".join([build, "keys", *sorted(self._keys.ids)])

    def _open_leased(self, run: LeasedRun) -> LeasedRun:
        lease = SealedLease(*run.lease)
        lease.seal, envelope = self._opened(lease.id, run.envelope)
        steps = run.steps if isinstance(run.steps, LongHistory) else lease.seal.open_steps(run.steps)
        ending, digest_key = lease.seal.open_ending(run.ending), lease.seal.digest_key
        return run._replace(lease=lease, envelope=envelope, steps=steps, ending=ending, digest_key=digest_key)

    def record(self, lease: Lease, step: StepRow) -> Awaitable[Signal]:
        return self.inner.record(lease, seal_of(lease).seal_step(step))

    async def take_event(self, lease: Lease, wait: StepRow, event_type: str) -> tuple[Signal, StepRow]:
        signal, stored = await self.inner.take_event(lease, wait, event_type)
        if stored.progress is not Progress.DONE or not stored.data or signal is Signal.LOST:
            return signal, seal_of(lease).open_step(stored)
        row, bound = seal_of(lease).open_taken(stored, event_type)
        return signal if bound is None else max(signal, await self.inner.record(lease, bound)), row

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
        holds = [seal_of(lease).seal_hold(hold) for hold in holds]
        build = None if build is None else self._with_keys(build)
        return self.inner.park(lease, state, wake_at, event_types, holds, build, cause)

    async def begin_ending(self, lease: Lease, ending: str) -> str | None:
        seal = seal_of(lease)
        return seal.open_ending(await self.inner.begin_ending(lease, seal.seal_ending(ending)))

    def continue_run(self, lease: Lease, envelope: str, held: Sequence[EventRow]) -> Awaitable[Signal]:
        following = RunSeal(self._keys, lease.id)
        return self.inner.continue_run(lease, following.seal_envelope(envelope), following.seal_held(held))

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
        seal = seal_of(lease)
        output, error = output and seal.seal_output(output), error and seal.seal_error(error)
        return self.inner.finish(
            lease, state, output, error, retention, seal.seal_held(held), cause, self._sealed(runs)
        )

    def advance_cursor(self, key: str, expected: int | None, to: int, runs: Sequence[NewRun]) -> Awaitable[int | None]:
        return self.inner.advance_cursor(key, expected, to, self._sealed(runs))
