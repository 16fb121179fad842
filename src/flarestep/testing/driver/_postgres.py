"""A sandbox's database in Postgres. Nothing of the store's goes there."""

from collections.abc import Sequence
from typing import Any

import psycopg

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._rows import Signal, StepRow
from flarestep.runtime.stores.sql.postgres.link._address import read_address
from flarestep.runtime.stores.sql.postgres.link._server import Server
from flarestep.runtime.stores.sql.postgres.transactions._identity import WHERE_AM_I, Identity
from flarestep.runtime.stores.sql.postgres.transactions._lending import Entry, PostgresLender
from flarestep.runtime.transactions._database import Body, Terms


class _NoBooks:
    def opening(self, terms: Terms) -> str:
        return ""

    def entry(self, terms: Terms, step: StepRow) -> Entry:
        return Entry({}, "")

    async def settle(self, terms: Terms) -> StepRow | None:
        raise InvalidInputError("The sandbox lost its connection to Postgres during a commit. Run the test again.")


class Postgres:
    def __init__(self, url: str) -> None:
        self._server = Server(read_address(url), lambda *_: None)
        self._lender = PostgresLender(self._server, _NoBooks())
        self.check = Identity(self._server.address, self._where_am_i).check
        self._reader: psycopg.Connection[Any] | None = None

    async def transact(self, terms: Terms, body: Body) -> Signal:
        return await self._lender.transact(terms, body)

    async def _where_am_i(self) -> Sequence[Any]:
        return self.read(WHERE_AM_I)[0]

    def read(self, query: str) -> Sequence[Sequence[Any]]:
        try:
            self._reader = self._reader or self._server.connect()
            return self._reader.execute(query).fetchall()
        except psycopg.errors.UndefinedTable:
            return []
        except psycopg.Error as error:
            raise self._server.translate(error) from None

    def close(self) -> None:
        self._lender.close()
        if self._reader is not None:
            self._reader.close()
