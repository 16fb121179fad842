"""Saves a backend's state as text, and opens it again at the time when it was saved."""

import json
import sqlite3
import subprocess
import time
from collections import deque
from contextlib import asynccontextmanager, closing

import psycopg
import redis

from flarestep import Runtime
from flarestep.cloudflare._cpython import PlatformError
from flarestep.core.values._formats import RECORD_FORMAT
from flarestep.runtime import PostgresStore, RedisStore, SQLiteStore
from flarestep.runtime.stores.redis._scripts import REDIS_FORMAT
from flarestep.runtime.stores.sql.postgres._schema import POSTGRES_FORMAT
from flarestep.runtime.stores.sql.sqlite._schema import SQLITE_FORMAT
from flarestep.testing import FakeR2Bucket, FakeWorkflowBinding
from flarestep.testing.fake._instance import FakeInstance
from flarestep.testing.fake._step import Slot
from scripts.programs.postgres import postgres_programs
from scripts.servers.postgres import PostgresServer
from scripts.servers.redis import RedisServer
from tests.formats.workflows import registry


class Blobs(dict):
    async def put(self, key, text):
        self[key] = text

    async def get(self, key):
        return self[key]


def clock_from(saved):
    offset = saved["time"] - time.time() * 1000 if saved else 0
    return lambda: int(time.time() * 1000 + offset)


class Opened:
    def __init__(self, client, settle, save):
        self.client, self.settle, self.save = client, settle, save


@asynccontextmanager
async def _self_hosted(store, saved, dump):
    blobs = Blobs(saved["blobs"] if saved else {})
    with closing(store):
        async with Runtime(registry, store, blobs=blobs) as runtime:

            async def settle():
                await runtime.tick()
                for _ in range(3):
                    await runtime.process_ready()
                    time.sleep(0.05)

            yield Opened(runtime.client, settle, lambda: {"time": store.now(), "blobs": blobs, "data": dump()})


def sqlite(folder, saved=None):
    def dump():
        with closing(sqlite3.connect(folder / "runs.db")) as connection:
            return list(connection.iterdump())

    if saved:
        with closing(sqlite3.connect(folder / "runs.db")) as connection:
            connection.executescript("\n".join(saved["data"]))
    return _self_hosted(SQLiteStore(folder / "runs.db", clock=clock_from(saved)), saved, dump)


@asynccontextmanager
async def redis_keys(folder, saved=None):
    with RedisServer(folder) as server, redis.Redis.from_url(server.url, decode_responses=True) as client:
        readers = {
            "string": client.get,
            "hash": client.hgetall,
            "list": lambda key: client.lrange(key, 0, -1),
            "set": lambda key: sorted(client.smembers(key)),
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        writers = {
            "string": client.set,
            "hash": lambda key, value: client.hset(key, mapping=value),
            "list": lambda key, value: client.rpush(key, *value),
            "set": lambda key, value: client.sadd(key, *value),
            "zset": client.zadd,
        }
        for key, (kind, value) in (saved["data"] if saved else {}).items():
            writers[kind](key, value)

        def dump():
            return {key: [kind := client.type(key), readers[kind](key)] for key in sorted(client.scan_iter())}

        async with _self_hosted(RedisStore(server.url, clock=clock_from(saved)), saved, dump) as opened:
            yield opened


@asynccontextmanager
async def postgres(_folder, saved=None):
    with PostgresServer() as server:
        if saved:
            with psycopg.connect(server.url) as connection:
                connection.execute("\n".join(saved["data"]))

        def dump():
            command = [postgres_programs() / "pg_dump", "--inserts", "--no-owner", "--schema=flarestep", server.url]
            lines = subprocess.check_output(command, text=True).split("\n")
            return [line for line in lines if line and not line.startswith(("--", "\\"))]  # the latter are for psql

        async with _self_hosted(PostgresStore(server.url, clock=clock_from(saved)), saved, dump) as opened:
            yield opened


@asynccontextmanager
async def cloudflare(_folder, saved=None):
    """What Cloudflare would hold of each instance: its params, step records, buffered events and outcome."""
    async with FakeWorkflowBinding(registry, env={"BLOBS": FakeR2Bucket()}) as fake:
        if saved:
            fake._clock._offset = saved["time"] - fake.now()
            fake.env.BLOBS.objects.update(saved["blobs"])
            for instance_id, state in saved["data"].items():
                await _restore(fake, instance_id, state)

        def save():
            data = {instance_id: _state_of(instance) for instance_id, instance in fake._instances.items()}
            return {"time": fake.now(), "blobs": fake.env.BLOBS.objects, "data": data}

        yield Opened(fake.client, lambda: fake.advance(5), save)


def _state_of(instance):
    slots = {key: vars(slot) | {"config": None, "error": None} for key, slot in instance.slots.items()}
    assert not any(isinstance(slot.error, PlatformError) for slot in instance.slots.values())
    events = {event_type: list(queue) for event_type, queue in instance.events.items()}
    state = {
        "event": instance._event,
        "facts": instance._facts,
        "slots": slots,
        "events": events,
        "log": instance.history,
    }
    return json.loads(json.dumps(state))


async def _restore(fake, instance_id, state):
    instance = fake._instances[instance_id] = FakeInstance(instance_id, None, fake._run, fake._clock, 1024)
    await instance.stop()
    instance._event, instance._facts, instance.history = state["event"], state["facts"], state["log"]
    instance.slots = {key: Slot(**slot) for key, slot in state["slots"].items()}
    instance.events.update({event_type: deque(queue) for event_type, queue in state["events"].items()})
    await instance.crash()


BACKENDS = {"sqlite": sqlite, "redis": redis_keys, "postgres": postgres, "cloudflare": cloudflare}


def current_fixture(backend):
    store_format = {"sqlite": SQLITE_FORMAT, "redis": REDIS_FORMAT, "postgres": POSTGRES_FORMAT, "cloudflare": 1}[
        backend
    ]
    return f"{backend}-records{RECORD_FORMAT}-store{store_format}"
