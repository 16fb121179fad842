"""Tells whether an application's transaction is on a given database.

Addresses cannot, since poolers and host names differ, and nor can anything stored, which a restored backup has too.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from flarestep.runtime.stores.sql.postgres.link._address import Address
from flarestep.runtime.transactions._database import Transaction, on_another_database

WHERE_AM_I = (
    "SELECT current_database()::text, floor(date_part('epoch', pg_postmaster_start_time()) * 1000000)::bigint,"
    " current_setting('transaction_isolation')"
)


class Identity:
    def __init__(self, address: Address, ask: Callable[[], Awaitable[Sequence[Any]]]) -> None:
        """`ask` gives the row of `WHERE_AM_I` from the database that is meant."""
        self._address, self._ask = address, ask
        self._known: tuple[Any, ...] | None = None

    async def check(self, transaction: Transaction) -> str:
        """Refuses any other database. Returns the transaction's isolation."""
        if transaction.dialect != "postgresql":
            raise on_another_database("SQLite", f"Postgres at {self._address}")
        if self._known is None:  # first, since that makes the tables, which an earlier snapshot would find empty
            self._known = tuple((await self._ask())[:2])
        name, started_at, isolation = await transaction.run(lambda execute: execute(WHERE_AM_I).fetchall()[0])
        if (name, started_at) != self._known:  # it may have been restarted since
            self._known = tuple((await self._ask())[:2])
        if (name, started_at) != self._known:
            theirs = f'the database "{name}"' + " of another server" * (started_at != self._known[1])
            raise on_another_database(theirs, f"Postgres at {self._address}")
        return str(isolation)
