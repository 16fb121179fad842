"""An open transaction of each library, on either database. It commits unless the block raises."""

import sqlite3
from collections.abc import Callable
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psycopg
import pytest


class Opened(NamedTuple):
    handle: Any
    execute: Callable[[str], Any]


def as_dict(cursor, row):
    return {"row": row}


@contextmanager
def plain_sqlite3(db):
    with closing(db.connect()) as connection, connection:
        connection.row_factory = as_dict
        yield Opened(connection, connection.execute)


@contextmanager
def sqlite3_begun_by_hand(db):
    with closing(sqlite3.connect(db.path, isolation_level=None, timeout=60)) as connection, connection:
        connection.execute("BEGIN")
        yield Opened(connection, connection.execute)


@contextmanager
def plain_psycopg(db):
    with psycopg.connect(db.url, row_factory=psycopg.rows.dict_row, cursor_factory=psycopg.RawCursor) as connection:
        yield Opened(connection, connection.execute)


@contextmanager
def psycopg_block(db):
    with psycopg.connect(db.url, autocommit=True) as connection, connection.transaction():
        yield Opened(connection, connection.execute)


@contextmanager
def plain_psycopg2(db):
    import psycopg2.extras

    with closing(psycopg2.connect(db.url, cursor_factory=psycopg2.extras.RealDictCursor)) as connection, connection:
        yield Opened(connection, connection.cursor().execute)


@contextmanager
def engine_of(db, **options):
    import sqlalchemy

    engine = sqlalchemy.create_engine(db.url.replace("postgresql:", "postgresql+psycopg:"), **options)
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def sqlalchemy_session(db):
    from sqlalchemy import orm, text

    with engine_of(db) as engine, orm.Session(engine) as session:
        yield Opened(session, lambda statement: session.execute(text(statement)))
        session.commit()


@contextmanager
def sqlalchemy_scoped_session(db):
    from sqlalchemy import orm, text

    with engine_of(db) as engine, closing(session := orm.scoped_session(orm.sessionmaker(engine))):
        yield Opened(session, lambda statement: session.execute(text(statement)))
        session.commit()


@contextmanager
def sqlalchemy_connection(db):
    with engine_of(db) as engine, engine.connect() as connection:
        yield Opened(connection, connection.exec_driver_sql)
        connection.commit()


@contextmanager
def django_of(db):
    import django
    from django import db as django_db
    from django.conf import settings

    if not settings.configured:
        settings.configure()
        django.setup()
    url = urlsplit(db.url)
    server = {"NAME": url.path[1:], "USER": url.username, "HOST": url.hostname, "PORT": url.port}
    backend = f"django.db.backends.{url.scheme.replace('sqlite', 'sqlite3')}"
    database = {"ENGINE": backend, **(server if db.is_postgres else {"NAME": db.path})}
    with closing(django_db.ConnectionHandler({"default": database})["default"]) as connection:
        django_db.connections["default"] = connection
        yield django_db.connection


@contextmanager
def django_atomic(db):
    from django.db import transaction

    with django_of(db) as connection, transaction.atomic():
        yield Opened(connection, lambda statement: connection.cursor().execute(statement))


@asynccontextmanager
async def async_psycopg(db):
    async with await psycopg.AsyncConnection.connect(db.url, row_factory=psycopg.rows.dict_row) as connection:
        yield Opened(connection, connection.execute)


@asynccontextmanager
async def plain_asyncpg(db):
    import asyncpg

    async with asyncpg.create_pool(db.url, min_size=1) as pool, pool.acquire() as connection, connection.transaction():
        yield Opened(connection, connection.execute)


@asynccontextmanager
async def async_engine_of(db, driver, **options):
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine(db.url.replace(":", f"+{driver if db.is_postgres else 'aiosqlite'}:", 1), **options)
    try:
        yield engine
    finally:
        await engine.dispose()


@asynccontextmanager
async def sqlalchemy_async_session(db):
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import AsyncSession

    async with async_engine_of(db, "asyncpg") as engine, AsyncSession(engine) as session, session.begin():
        yield Opened(session, lambda statement: session.execute(text(statement)))


@asynccontextmanager
async def sqlalchemy_async_connection(db):
    async with async_engine_of(db, "psycopg") as engine, engine.connect() as connection:
        yield Opened(connection, connection.exec_driver_sql)
        await connection.commit()


def _on(**libraries):
    cases = [pytest.param(kind, each, id=f"{kind}-{each.__name__}") for kind in libraries for each in libraries[kind]]
    return pytest.mark.parametrize(("db", "library"), cases, indirect=["db"])


_ON_BOTH = [sqlalchemy_session, sqlalchemy_scoped_session, sqlalchemy_connection, django_atomic]
_ASYNC_ON_BOTH = [sqlalchemy_async_session, sqlalchemy_async_connection]
BLOCKING = _on(
    sqlite=[plain_sqlite3, sqlite3_begun_by_hand, *_ON_BOTH],
    postgres=[plain_psycopg, psycopg_block, plain_psycopg2, *_ON_BOTH],
)
ASYNC = _on(sqlite=_ASYNC_ON_BOTH, postgres=[async_psycopg, plain_asyncpg, *_ASYNC_ON_BOTH])
