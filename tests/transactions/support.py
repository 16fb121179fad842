"""An application's database with one table, on SQLite or on Postgres. Its SQL suits both."""

import asyncio
import inspect
import sqlite3
from contextlib import asynccontextmanager, closing

import psycopg

from flarestep import Retry, Runtime
from tests.support import PATIENCE

AT_ONCE = Retry(attempts=3, initial="1ms")


class Database:
    def __init__(self, url):
        self.url, self.is_postgres = url, url.startswith("postgresql")
        self.path = None if self.is_postgres else url.removeprefix("sqlite:///")

    def connect(self):
        return psycopg.connect(self.url) if self.is_postgres else sqlite3.connect(self.path, timeout=PATIENCE)

    def sql(self, *statements):
        with closing(self.connect()) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
            return rows

    def entries(self):
        return [cents for (cents,) in self.sql("SELECT cents FROM entries ORDER BY cents")]


def enter(connection, cents: int) -> int:
    connection.execute(f"INSERT INTO entries VALUES ({cents})")
    return cents


async def execute(connection, statement):
    """An async body gets an async connection on Postgres, and a plain one on SQLite."""
    cursor = connection.execute(statement)
    return await cursor if inspect.isawaitable(cursor) else cursor


async def enter_async(connection, cents: int) -> int:
    await execute(connection, f"INSERT INTO entries VALUES ({cents})")
    return cents


@asynccontextmanager
async def serving(workflows, url, **options):
    async with Runtime(workflows, url, **options) as runtime:
        task = asyncio.create_task(runtime.serve())
        try:
            yield runtime.client
        finally:
            runtime.stop()
            await task


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(0.01)
