"""What a Postgres store offers as the application's database: it lends transactions, and joins them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from flarestep.runtime._rows import NewRun, Verdict
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.stores.sql import _requests as requests
from flarestep.runtime.stores.sql._rows import find
from flarestep.runtime.stores.sql.postgres import _batches as batches
from flarestep.runtime.stores.sql.postgres._client import Client, Transition
from flarestep.runtime.stores.sql.postgres._transaction import PostgresTransaction
from flarestep.runtime.stores.sql.postgres.link._dialect import Query, Result, unescape
from flarestep.runtime.stores.sql.postgres.transactions._books import StoreBooks
from flarestep.runtime.stores.sql.postgres.transactions._identity import WHERE_AM_I, Identity
from flarestep.runtime.stores.sql.postgres.transactions._lending import PostgresLender
from flarestep.runtime.transactions._database import Execute, Producer, Transaction

T = TypeVar("T")

_SERIALIZATION_FAILURE, _DUPLICATE = "40001", "23505"


class PostgresDatabase:
    def __init__(self, client: Client, namespace: str, clock: Callable[[], int] | None) -> None:
        self._client, self._namespace, self._clock = client, namespace, clock
        lender = PostgresLender(client.server, StoreBooks(client, namespace))
        self.transact, self.close = lender.transact, lender.close
        self.identity = Identity(client.server.address, lambda: self.read(lambda db: db.one(WHERE_AM_I, ())))

    def join(self, transaction: Transaction) -> Producer:
        return _Joined(self, transaction)

    async def read(self, query: Callable[[PostgresTransaction], T]) -> T:
        """On a connection of the store's own."""
        result: T = await self._client.submit(Transition(query, (), writes=False))
        return result

    def apply(self, execute: Execute, transition: Callable[..., T], args: Sequence[Any]) -> T:
        def query(statement: Query) -> Result:
            cursor = execute(*self._client.server.dialect.bind(*statement))
            rows = [
                tuple(unescape(each) if isinstance(each, str) else each for each in row) for row in cursor.fetchall()
            ]
            if not rows and statement[0].endswith("version FROM flarestep_format"):
                raise StoreUnavailableError("The store's tables are newer than the transaction. Try it again.")
            return Result(rows, cursor.rowcount)

        fixed_time = self._clock() if self._clock else None
        db = PostgresTransaction(lambda queries: list(map(query, queries)), self._namespace, fixed_time)
        result = transition(db, *args)
        # Postgres delivers these when the transaction commits. This store's own listeners have no other way to hear.
        for statement in (*db.take_unsent(), *self._client.channel.notices(db.topics, to_self=True)):
            query(statement)
        return result


class _Joined:
    """Above READ COMMITTED, Postgres takes a duplicate that the transaction's snapshot lacks for an error."""

    def __init__(self, database: PostgresDatabase, transaction: Transaction) -> None:
        self._database, self._transaction = database, transaction

    async def _write(self, transition: Callable[..., T], *args: Any) -> T:
        """Wholly or not at all, and in either case the transaction can go on."""

        def write(execute: Execute) -> T:
            execute("SAVEPOINT flarestep")
            try:
                result = self._database.apply(execute, transition, args)
            except BaseException:
                with suppress(Exception):  # the connection has gone
                    execute("ROLLBACK TO flarestep")
                    execute("RELEASE flarestep")
                raise
            execute("RELEASE flarestep")
            return result

        return await self._transaction.run(write)

    async def create(self, runs: Sequence[NewRun]) -> Sequence[bool]:
        if await self._database.identity.check(self._transaction) == "read committed":  # where it is one write
            return await self._transaction.run(lambda execute: self._database.apply(execute, batches.create, [runs]))
        return await self._create_around_duplicates(runs)

    async def _create_around_duplicates(self, runs: Sequence[NewRun]) -> Sequence[bool]:
        try:
            return await self._write(batches.create, runs) if runs else []
        except Exception as error:
            if _code_of(error) != _SERIALIZATION_FAILURE:
                raise
            if not (taken := await self._database.read(lambda db: {run.id for run in runs if find(db, run.id)})):
                raise
        created = iter(await self._create_around_duplicates([run for run in runs if run.id not in taken]))
        return [run.id not in taken and next(created) for run in runs]

    async def _post(self, if_duplicate: T, transition: Callable[..., T], *args: Any) -> T:
        await self._database.identity.check(self._transaction)
        try:
            return await self._write(transition, *args)
        except Exception as error:
            if _code_of(error) != _DUPLICATE:
                raise
            return if_duplicate

    async def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Verdict:
        return await self._post(Verdict.OK, requests.post_event, run_id, event_type, event_id, data)

    async def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> bool:
        return await self._post(False, requests.send_or_start, run, event_type, event_id, data)


def _code_of(error: BaseException) -> str | None:
    """SQLAlchemy and Django raise errors of their own, from the driver's."""
    code: str | None = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return code if code or error.__cause__ is None else _code_of(error.__cause__)
