"""The calls that put new data into a store, be it by the store's own connection or in an application's transaction."""

from collections.abc import Awaitable, Sequence
from typing import Any

from flarestep.core.sealing._keyring import Keyring
from flarestep.runtime._rows import NewRun, Signal, StepRow, Verdict
from flarestep.runtime.sealing._rows import RunSeal, seal_of
from flarestep.runtime.transactions._database import Body, CutOffError, Producer, SharedDatabase, Terms, Transaction


class SealedProducer:
    def __init__(self, producer: Producer, keys: Keyring) -> None:
        self._producer, self._keys = producer, keys

    def _sealed(self, runs: Sequence[NewRun]) -> list[NewRun]:
        return [RunSeal(self._keys, run.id).seal_run(run) for run in runs]

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]:
        return self._producer.create(self._sealed(runs))

    def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Awaitable[Verdict]:
        sealed = RunSeal(self._keys, run_id).seal_event(event_type, data)
        return self._producer.post_event(run_id, event_type, event_id, sealed)

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]:
        seal = RunSeal(self._keys, run.id)
        return self._producer.send_or_start(seal.seal_run(run), event_type, event_id, seal.seal_event(event_type, data))


class SealedDatabase:
    def __init__(self, database: SharedDatabase, keys: Keyring) -> None:
        self._database, self._keys = database, keys

    def join(self, transaction: Transaction) -> Producer:
        return SealedProducer(self._database.join(transaction), self._keys)

    async def transact(self, terms: Terms, body: Body) -> Signal:
        seal = seal_of(terms.lease)

        async def sealed_body(connection: Any) -> StepRow:
            return seal.seal_step(await body(connection))

        try:
            return await self._database.transact(terms, sealed_body)
        except CutOffError as error:
            settle = error.settle

            async def settle_and_open() -> StepRow | None:
                return (row := await settle()) and seal.open_step(row)

            error.settle = settle_and_open
            raise
