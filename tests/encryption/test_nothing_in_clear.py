"""Plants card numbers wherever a run stores data, and searches all that the backend has stored or logged for them."""

import hashlib
import shutil
import subprocess
import uuid
from contextlib import asynccontextmanager, closing

import pytest
import redis

from flarestep import Done, State
from flarestep.core.values._fingerprint import digest_arguments
from flarestep.core.values._json import dumps
from flarestep.core.values._names import digest
from scripts.programs.postgres import postgres_programs
from scripts.servers.redis import RedisServer
from tests.conformance.backends import PATIENCE
from tests.encryption.app.worker import cards
from tests.encryption.deployments import OLD, SelfHosted
from tests.encryption.searching import found_in
from tests.transactions.support import Database

_TABLE_FILES = "SELECT pg_relation_filepath(oid) FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 't', 'i')"


class Planted(dict):
    """The numbers, and the digests that would give one away, by their place."""

    def __init__(self):
        self.seed = uuid.uuid4().hex

    def __missing__(self, place):
        return self.setdefault(place, cards.card(self.seed, place))


async def plant_in_a_whole_run(deployment, planted):
    order = {"seed": planted.seed, "card": planted["payload"]}
    run = await deployment.start("everything", order, metadata={"card": planted["metadata"]}, tags={"kind": "all"})
    await run.send_event("unread", planted["unread event"])
    await run.send_event("card", planted["event"])
    places = ["payload", "metadata", "result", "large result", "blob", "ref", "child", "event", "output"]
    assert await run.result(timeout=PATIENCE) == [planted[place] for place in places]
    assert [item.value async for item in run.stream()] == [planted["step's item"], planted["item"]]
    history = await run.history()
    assert (history.envelope.payload, history.envelope.metadata) == (order, {"card": planted["metadata"]})
    assert next(step.output_json for step in history.steps if step.name == "small") == dumps(planted["result"])

    argument = cards.card(planted.seed, "argument")
    planted["argument's digest"] = digest_arguments(cards.charge, [argument], env=None, thorough=True)
    planted["blob's name"] = hashlib.sha256(dumps(planted["ref"]).encode()).hexdigest()
    planted["item's mark"] = digest("", dumps({"value": planted["item"]}))


async def plant_in_generations(deployment, planted):
    run_id = f"chat-{planted.seed}"
    for message in (planted["first message"], planted["second message"], "end"):
        run = await deployment.client.send_or_start("chat", [planted["start"]], "say", message, id=run_id)
    planted["state"] = cards.card(planted["first message"], "state")
    assert (await run.result(timeout=PATIENCE))[:4] == [
        planted[place] for place in ("start", "first message", "state", "second message")
    ]


async def plant_in_errors(deployment, planted):
    runs = {
        kind: await deployment.start("trouble", {"seed": planted.seed, "kind": kind})
        for kind in ("failure", "ending", "bug", "doubt", "attempt", "retry")
    }
    error = (await deployment.until(runs["failure"], State.FAILED)).error
    assert (planted["failure"] in error.message, error.attributes) == (True, {"number": planted["failure's attribute"]})
    error = (await deployment.until(runs["ending"], State.FAILED)).error
    assert (planted["ending"] in error.message, planted["undo"] in error.undo.message) == (True, True)
    assert planted["bug"] in (await deployment.until(runs["bug"], State.BLOCKED)).holds[0].reason

    await deployment.until_alerted(planted["failure"])
    await deployment.until_alerted(planted["bug"])
    assert (await deployment.client.overview()).causes

    await deployment.until(runs["retry"], State.FAILED)
    await runs["retry"].retry()
    assert await runs["retry"].result(timeout=PATIENCE) == planted["retried"]

    await deployment.until(runs["doubt"], State.BLOCKED)
    assert planted["doubt"] in (await runs["doubt"].history()).steps[0].error.message
    await runs["doubt"].resolve("stumble", Done(planted["answer"]))
    await deployment.until(runs["doubt"], State.COMPLETE)
    assert await runs["doubt"].result() == planted["answer"]

    await deployment.until_at(runs["attempt"], "stumble")
    step = (await runs["attempt"].history()).steps[0]
    assert planted["attempt"] in step.error.message
    assert [each.message for each in step.earlier_errors] == [step.error.message]


async def plant_in_transactions(deployment, planted):
    with closing(Database(deployment.url).connect()) as connection:
        connection.execute("BEGIN" if deployment.url.startswith("sqlite") else "SELECT 1")
        run = await deployment.client.dispatch("entry", planted["joined payload"], transaction=connection)
        await run.send_event("go", planted["joined event"], transaction=connection)
        connection.commit()
    planted["transaction"] = cards.card(planted["joined payload"], "transaction")
    assert await run.result(timeout=PATIENCE) == [planted["transaction"], planted["joined event"]]


@asynccontextmanager
async def on_redis(folder, keys):
    with RedisServer(folder / "redis", settings={"rdbcompression": "no"}) as server:
        async with SelfHosted.open(server.url, folder, keys) as deployment:
            yield deployment
        with redis.Redis.from_url(server.url) as connection:
            connection.save()


@asynccontextmanager
async def on_postgres(server, folder, keys):
    """It copies the database's tables and the log of that time into `folder`, with a dump of what is compressed."""
    log_file = "SELECT pg_walfile_name(pg_current_wal_insert_lsn())"
    database, first = Database(server.new_database()), server.sql(log_file)
    async with SelfHosted.open(database.url, folder, keys) as deployment:
        yield deployment
    last = server.sql(log_file)
    for file in (server.data / "pg_wal").glob("0*"):
        if first <= file.name <= last:
            (folder / file.name).write_bytes(file.read_bytes().rstrip(b"\0"))
    for (path,) in database.sql("COMMIT", "CHECKPOINT", _TABLE_FILES):
        shutil.copy(server.data / path, folder)
    subprocess.run([postgres_programs() / "pg_dump", "--file", folder / "dump", database.url], check=True)


@pytest.mark.parametrize("keys", [OLD, None], ids=["encrypted", "control"])
@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres", "fake", "workerd"])
async def test_planted_numbers_are_found_only_without_keys(kind, keys, deployed, tmp_path, caplog, request):
    match kind:
        case "redis":
            opening = on_redis(tmp_path, keys)
        case "postgres":
            opening = on_postgres(request.getfixturevalue("shared_postgres"), tmp_path, keys)
        case _:
            opening = deployed(kind, keys)
    planted = Planted()
    async with opening as deployment:
        for plant in (plant_in_a_whole_run, plant_in_generations, plant_in_errors):
            await plant(deployment, planted)
        if kind in ("sqlite", "postgres"):
            await plant_in_transactions(deployment, planted)
        stored = set(deployment.stored())  # while SQLite has its log
    stored.update([] if deployment.is_cloudflare else deployment.stored(), [caplog.text.encode()])

    assert found_in(stored, planted | {"key": OLD}) == (set() if keys else set(planted))
