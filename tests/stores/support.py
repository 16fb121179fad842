"""What the store tests share: a clock to set, a way to open each backend, and short ways into each state."""

import asyncio
import re
import sqlite3
import sys
import uuid
from contextlib import closing

import psycopg
import redis

from flarestep.core.model._envelope import make_envelope
from flarestep.core.model._status import State
from flarestep.core.model.finding._labels import write_labels
from flarestep.runtime._rows import DEFAULT_RETENTION, NewRun, Progress, Signal, StepRow
from flarestep.runtime.stores.redis._redis import RedisStore
from flarestep.runtime.stores.redis._scripts import REDIS_FORMAT
from flarestep.runtime.stores.sql.postgres._schema import POSTGRES_FORMAT
from flarestep.runtime.stores.sql.postgres._store import PostgresStore
from flarestep.runtime.stores.sql.sqlite._schema import SQLITE_FORMAT
from flarestep.runtime.stores.sql.sqlite._store import SQLiteStore

START = 1_800_000_000_000
LEASE = 30_000
FINISHED = [State.COMPLETE, State.FAILED, State.CANCELLED]
UNFINISHED = [State.QUEUED, State.SCHEDULED, State.RUNNING, State.WAITING, State.BLOCKED, State.PAUSED]


class Clock:
    def __init__(self):
        self.now = START

    def __call__(self):
        return self.now


class Backend:
    """Opens stores on one place, in a namespace that nothing else has used, and closes them all."""

    def __init__(self, place):
        self.place, self.clock, self.namespace = str(place), Clock(), uuid.uuid4().hex
        self._opened = []

    def open(self, **options):
        self._opened.append(
            self.store_class(self.place, **{"namespace": self.namespace, "clock": self.clock} | options)
        )
        return self._opened[-1]

    def close(self):
        for store in self._opened:
            store.close()

    async def spawn(self, body):
        """Start a process that runs `body` as a coroutine with `store` open, on the real clock."""
        name = self.store_class.__name__
        program = (
            f"import asyncio\nfrom {self.store_class.__module__} import {name}\n"
            f"from flarestep.runtime._store import *\nstore = {name}({self.place!r}, namespace={self.namespace!r})\n"
            "async def main():\n" + "".join(f"    {line}\n" for line in body) + "asyncio.run(main())\nstore.close()"
        )
        pipe = asyncio.subprocess.PIPE
        return await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdin=pipe, stdout=pipe)


class SQLiteBackend(Backend):
    store_class, format = SQLiteStore, SQLITE_FORMAT

    def set_format(self, version):
        with closing(sqlite3.connect(self.place)) as connection, connection:
            connection.execute("UPDATE flarestep_format SET version = ?", (version,))

    def leftovers(self, store):
        """The tables that hold anything of a run."""
        connection = store._connection._file.sqlite
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        tables -= {"flarestep_format", "flarestep_epochs", "flarestep_turns", "flarestep_endings"}
        return [table for table in tables if connection.execute(f"SELECT 1 FROM {table}").fetchall()]


class RedisBackend(Backend):
    store_class, format = RedisStore, REDIS_FORMAT

    def command(self, *words):
        with redis.Redis.from_url(self.place, decode_responses=True) as client:
            return client.execute_command(*words)

    def set_format(self, version):
        self.command("HSET", f"flarestep:{{{self.namespace}}}:meta", "format", version)

    def leftovers(self, store):
        """The keys that hold anything of a run."""
        return [
            key for key in self.command("KEYS", f"*{self.namespace}*") if not re.search(r"}:(meta|endings:\d+)$", key)
        ]


class PostgresBackend(Backend):
    store_class, format = PostgresStore, POSTGRES_FORMAT

    def sql(self, statement, *values):
        with psycopg.connect(self.place, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def set_format(self, version):
        self.sql("UPDATE flarestep.format SET version = %s", version)

    def leftovers(self, store):
        """The tables that hold anything of a run of this namespace, or of a run that is gone."""
        owners = self.sql(
            "SELECT table_name, min(column_name) FROM information_schema.columns WHERE table_schema = 'flarestep'"
            " AND column_name IN ('namespace', 'run') AND table_name NOT IN ('turns', 'endings') GROUP BY 1"
        )
        ours = {"namespace": f"namespace = '{self.namespace}'", "run": "run NOT IN (SELECT seq FROM flarestep.runs)"}
        found = [f"SELECT '{table}' FROM flarestep.{table} WHERE {ours[column]}" for table, column in owners]
        return self.sql(" UNION ".join(found))


class Ear:
    """Collects a store's announcements."""

    def __init__(self, store):
        self.topics = set()
        self.stop = store.watch(self.topics.update)

    async def hears(self, topic):
        async with asyncio.timeout(10):
            while topic not in self.topics:
                await asyncio.sleep(0.001)
        return True


def new(run_id="run", workflow="orders", **fields):
    return NewRun(run_id, workflow, f'{{"for":"{run_id}"}}', **fields)


def labels(tags):
    return write_labels(make_envelope("orders", "null", START, tags=tags))


def step(key="step:charge", position=0, progress=Progress.DONE, **fields):
    return StepRow(key, position, progress, **{"attempts": 1, "started_at": START} | fields)


def note(number=1, position=0):
    return step(f"step:@retry{number}", position, ended_at=START, data="%1,again")


def wait(key="wait:approval", wake_at=START + 1000):
    return step(key, progress=Progress.WAITING, wake_at=wake_at)


async def lease_one(store, run_id="run"):
    (leased,) = (await store.lease_due(["orders"], 1, LEASE, only=[run_id])).runs
    return leased


async def start(store, run_id="run", **fields):
    """Create a run and return its lease."""
    assert await store.create([new(run_id, **fields)]) == [True]
    return (await lease_one(store, run_id)).lease


async def put_in(store, state, run_id="run", *, steps=(), **fields):
    """Make a run in this state. One that is parked awaits the event type `approval`."""
    if state in (State.QUEUED, State.SCHEDULED) and not steps:
        await store.create([new(run_id, start_at=store.now() + 5000 if state is State.SCHEDULED else None, **fields)])
    else:
        lease = await start(store, run_id, **fields)
        for row in steps:
            await store.record(lease, row)
        if state.finished:
            assert await store.finish(lease, state, '"output"', '"error"', 0) is Signal.GO
        elif state is State.PAUSED:
            await store.park(lease, State.WAITING, None, ["approval"], [])
            await store.pause(run_id)
        elif state is not State.RUNNING:
            await store.park(lease, state, None, ["approval"], [])
    assert await state_of(store, run_id) is state


async def prune(store, limit=9):
    """The runs that `put_in` finishes are kept for no time, so they go as soon as the clock has moved."""
    return await store.prune(limit, DEFAULT_RETENTION)


async def state_of(store, run_id="run"):
    return (await store.read(run_id)).state


async def standing(store, run_id="run"):
    row = await store.read(run_id)
    return row.state, row.due


async def steps_of(store, run_id="run"):
    return list((await store.history(run_id))[1])


async def snapshot(store, run_id="run"):
    return await store.read(run_id), await store.history(run_id), await store.buffered_types(run_id)
