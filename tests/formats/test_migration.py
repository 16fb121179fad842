"""Stores that the first release wrote, and still has open, meet this one."""

import asyncio
import os
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from flarestep import AsyncClient, NotFoundError, Runtime, SendError, State
from flarestep.runtime import SQLiteStore
from tests.formats import shop
from tests.formats.released import unpack_first_release
from tests.formats.shop import batch, nightly, order
from tests.support import PATIENCE, wait_for

BOTH_STORES = pytest.mark.parametrize("kind", ["sqlite", "redis"])


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    return unpack_first_release(tmp_path_factory.mktemp("released"))


@pytest.fixture
def released(released_source, tmp_path):
    """Starts a command of the shop's under the first release."""

    @contextmanager
    def start(command, url):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        arguments = [sys.executable, shop.__file__, command, url, tmp_path]
        environment = os.environ | {"PYTHONPATH": str(released_source)}
        with subprocess.Popen(arguments, cwd=released_source, env=environment, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def fill(released, url):
    with released("fill", url) as process:
        _, errors = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, errors
    return url


def ledger(folder):
    path = folder / "ledger"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


async def everything_in(client):
    return [(status, await client.get(status.workflow, status.id).history()) async for status in client.runs()]


@BOTH_STORES
async def test_released_runs_go_on_and_are_pruned_by_the_worker_that_finds_them(released, store_url, kind, tmp_path):
    url = fill(released, store_url(kind))
    charges = ledger(tmp_path)
    async with Runtime([order, batch, nightly("0 2 * * *")], url, env=tmp_path) as runtime:
        client = runtime.client
        before = await everything_in(client)
        assert await runtime.tick() == []  # the schedule has been edited, so it catches up nothing
        assert await everything_in(client) == before
        assert {history.envelope.salt for _, history in before} == {""}
        with pytest.raises(SendError, match="may since have been pruned"):
            await client.get(batch, "batch").restart()
        await client.get(order, "wait").send_event("go")
        await runtime.process_ready()
        assert (await client.get(order, "wait").result(timeout=0), ledger(tmp_path)) == ("wait", charges)
        await client.get(order, "at-once").restart(repeat_effects=True)
        await runtime.process_ready()
        assert ledger(tmp_path)[-1] in charges  # with the provider key that it had
    async with Runtime([], url, retention=0) as hasty:
        await hasty.tick()
        assert {status.id async for status in hasty.client.runs()} == {"wait", "at-once", "fail"}
    async with Runtime([], url, dead_letter_retention=0) as hasty:
        await hasty.tick()
        with pytest.raises(NotFoundError):
            await hasty.client.get(order, "fail").status()


@BOTH_STORES
async def test_released_runs_are_found_and_counted_before_and_after_the_migration(released, store_url, kind, tmp_path):
    url = fill(released, store_url(kind))
    async with Runtime([order], url, env=tmp_path) as runtime:
        client = runtime.client
        states = Counter([status.state async for status in client.runs()])
        for _ in range(2):
            overview = await client.overview()
            assert overview.counts.by_state == (await client.counts()).by_state == states
            assert [(group.state, group.cause, group.runs) for group in overview.causes] == [("failed", "unknown", 1)]
            assert [status.id async for status in client.runs(cause="unknown")] == ["fail"]
            assert (await client.counts(tags={"a": "1"})).total == 0
            await client.get(order, "wait").resume()
            await runtime.process_ready()
        await client.dispatch(order, "fail", id="anew")
        await runtime.process_ready()
        assert [status.id async for status in client.runs(state="failed")] == ["anew", "fail"]
        assert (await client.counts(state="failed", troubled_after="2000-01-01T00:00Z")).total == 2


@BOTH_STORES
async def test_a_released_client_outlasts_reading_and_is_refused_after_a_write(released, store_url, kind):
    url = fill(released, store_url(kind))
    async with AsyncClient(url) as client:
        await everything_in(client)
        with released("request", url) as process:
            assert process.stdout.readline() == "waiting\n"
            await client.dispatch(order, "wait", delay="1 day")
            before = await everything_in(client)
            answers = process.communicate("\n", timeout=PATIENCE)[0].splitlines()
        assert [("format 2" in answer, "Upgrade flarestep" in answer) for answer in answers] == [(True, True)] * 7
        assert await everything_in(client) == before
    with released("fill", url) as process:
        assert "is in format 2" in process.communicate(timeout=PATIENCE)[1]


@BOTH_STORES
async def test_a_released_worker_stops_in_mid_charge_and_nothing_is_repeated(released, store_url, kind, tmp_path):
    url = store_url(kind)
    with released("serve", url) as process:
        wait_for(lambda: ledger(tmp_path), "the charge to begin")
        async with AsyncClient(url) as client:
            await client.get(order, "slowly").send_event("go")
        (tmp_path / "gate").touch()
        last_words = process.communicate(timeout=PATIENCE)[1].splitlines()[-1]
        assert (process.returncode, "format 2" in last_words, "Upgrade flarestep" in last_words) == (1, True, True)
    async with Runtime([order], url, env=tmp_path) as runtime:
        serving = asyncio.create_task(runtime.serve())
        assert await runtime.client.get(order, "slowly").result(timeout=PATIENCE) == "slowly"
    await serving
    words, _, keys = zip(*ledger(tmp_path), strict=True)
    # SQLite lets it record the charge. To Redis it has crashed, so the provider is asked.
    assert (words, len(set(keys))) == (("charge",) if kind == "sqlite" else ("charge", "recover"), 1)


OPENER = """
import sys
from flarestep import Client
with Client(sys.argv[1]) as client:
    client.page()
    print(flush=True), input()
    print(client.dispatch("order", "wait", id="new").created)
"""


@BOTH_STORES
async def test_processes_that_start_together_migrate_once(released, store_url, kind):
    url = fill(released, store_url(kind))
    async with AsyncClient(url) as client:
        before, pipe = await everything_in(client), asyncio.subprocess.PIPE
        command = [sys.executable, "-c", OPENER, url]
        processes = [await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe) for _ in range(4)]
        for process in processes:
            await process.stdout.readline()
        outputs = await asyncio.gather(*[process.communicate(b"\n") for process in processes])
        assert sorted(output for output, _ in outputs) == [b"False\n"] * 3 + [b"True\n"]
        assert (await everything_in(client))[1:] == before


KILLED = """
import asyncio, itertools, os, signal, sys
from flarestep.runtime import SQLiteStore

async def migrate(path, last):
    store, count = SQLiteStore(path), itertools.count()
    await store.read("none")
    store._connection._file.sqlite.set_trace_callback(
        lambda _: next(count) == last and os.kill(os.getpid(), signal.SIGKILL)
    )
    await store.cancel("none")

for last in itertools.count():
    if not os.fork():
        asyncio.run(migrate(sys.argv[1], last))
        os._exit(0)
    if os.wait()[1] == 0:
        break
    print(flush=True), input()
"""


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def layout(path):
    with closing(sqlite3.connect(path)) as connection:
        columns = "SELECT m.name, c.name, c.type FROM sqlite_master m, pragma_table_info(m.name) c"
        indexes = "SELECT name, sql FROM sqlite_master WHERE type = 'index'"
        return {*connection.execute(columns), *connection.execute(indexes)}


async def test_a_kill_at_any_statement_leaves_sqlite_as_it_was_and_the_end_is_a_new_files_layout(released, tmp_path):
    path = tmp_path / "runs.db"
    fill(released, f"sqlite:///{path}")
    before, kills, pipe = dump(path), 0, subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", KILLED, path], stdin=pipe, stdout=pipe, bufsize=0) as process:
        while process.stdout.readline():
            assert dump(path) == before
            kills += 1
            process.stdin.write(b"\n")
    assert (process.returncode, kills > 15) == (0, True)
    with closing(SQLiteStore(tmp_path / "new.db")) as store:
        await store.read("none")
    decoys = {("flarestep_runs", "holds", "TEXT"), ("flarestep_epochs", "retired_epoch", "INTEGER")}
    assert layout(path) == layout(tmp_path / "new.db") | decoys

    with closing(sqlite3.connect(tmp_path / "restored.db")) as connection:
        connection.executescript("\n".join(dump(path)))
    async with AsyncClient(f"sqlite:///{tmp_path}/restored.db") as client:
        assert (await client.get(order, "wait").status()).state is State.WAITING
