import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

from flarestep.core.model._status import State
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._rows import NewRun, Signal
from flarestep.runtime._store import WORK, StoreUnavailableError
from flarestep.runtime.stores.sql.sqlite import _connection
from flarestep.runtime.stores.sql.sqlite._store import SQLiteStore
from tests.stores.support import (
    LEASE,
    Ear,
    SQLiteBackend,
    new,
    start,
    state_of,
    step,
)


@pytest.fixture
def backend(tmp_path):
    with closing(SQLiteBackend(tmp_path / "runs.db")) as backend:
        yield backend


@pytest.fixture
def rival(backend):
    with closing(sqlite3.connect(backend.place, isolation_level=None, check_same_thread=False)) as connection:
        yield connection


def pragma(store, text):
    return store._connection._file.sqlite.execute(f"PRAGMA {text}").fetchall()[0][0]


async def test_commits_are_flushed_beside_an_applications_tables(store, rival):
    rival.execute("CREATE TABLE runs (id)")
    await store.create([new()])
    assert (pragma(store, "journal_mode"), pragma(store, "synchronous")) == ("wal", 2)
    assert rival.execute("SELECT * FROM runs").fetchall() == []


async def test_a_lock_is_waited_for_off_the_loop(store, rival):
    lease = await start(store)
    rival.execute("BEGIN IMMEDIATE")
    assert await state_of(store) is State.RUNNING
    recording = asyncio.ensure_future(store.record(lease, step()))
    await asyncio.sleep(0.05)
    assert not recording.done()
    rival.execute("COMMIT")
    assert await recording is Signal.GO


async def test_a_lock_that_stays_is_an_outage(store, rival, monkeypatch):
    lease = await start(store)
    monkeypatch.setattr(_connection, "_LOCK_PATIENCE_SECONDS", 0.05)
    rival.execute("BEGIN IMMEDIATE")
    with pytest.raises(StoreUnavailableError, match=r"runs\.db: database is locked"):
        await store.record(lease, step())
    with pytest.raises(StoreUnavailableError):
        store.renew([lease], LEASE)
    rival.execute("COMMIT")
    assert await store.record(lease, step()) is Signal.GO


async def test_a_full_database_applies_nothing_of_the_call(store):
    lease = await start(store)
    pragma(store, f"max_page_count = {pragma(store, 'page_count')}")
    runs = [new("small"), NewRun("large", "orders", "x" * 100_000)]
    refused, recorded = await asyncio.gather(
        store.advance_cursor("nightly", None, 1, runs), store.record(lease, step()), return_exceptions=True
    )
    assert isinstance(refused, StoreUnavailableError)
    assert "full" in str(refused)
    assert (recorded, await store.read("small")) == (Signal.GO, None)
    pragma(store, "max_page_count = 100000")
    assert await store.advance_cursor("nightly", None, 1, runs) == 1
    assert await state_of(store, "large") is State.QUEUED


async def test_another_kind_of_file_is_refused_and_untouched(store, tmp_path):
    (tmp_path / "runs.db").write_text("a letter " * 100)
    with pytest.raises(InvalidInputError, match="is not a SQLite database"):
        await store.create([new()])
    assert (tmp_path / "runs.db").read_text() == "a letter " * 100


async def test_a_damaged_file_is_an_outage(backend, store, tmp_path):
    await store.create([new()])
    store.close()
    content = (tmp_path / "runs.db").read_bytes()
    (tmp_path / "runs.db").write_bytes(content[:4096].ljust(len(content), b"\xff"))
    with pytest.raises(StoreUnavailableError, match="Restore it"):
        await backend.open().read("run")


async def test_a_missing_folder_is_refused_and_not_made(tmp_path):
    with closing(SQLiteStore(tmp_path / "typo" / "runs.db")) as store:
        Ear(store)
        with pytest.raises(InvalidInputError, match="does not exist"):
            await store.read("run")
    assert not (tmp_path / "typo").exists()


async def test_a_store_works_where_pipes_cannot_be_made(store, tmp_path, caplog):
    (tmp_path / "runs.db-wake").touch()
    ear = Ear(store)
    await store.create([new()])
    assert await ear.hears(WORK)
    assert "cannot be heard" in caplog.text


async def test_the_pipe_of_a_killed_process_is_cleared_away(backend, store, tmp_path):
    process = await backend.spawn(["store.watch(len)", "print(flush=True), input()"])
    await process.stdout.readline()
    process.kill()
    await process.communicate()
    assert len(list(tmp_path.glob("runs.db-wake/*/*"))) == 1
    await store.create([new()])
    assert list(tmp_path.glob("runs.db-wake/*/*")) == []


async def test_a_file_is_not_used_after_a_fork_that_python_was_not_told_of(backend, store, monkeypatch):
    await store.create([new()])
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        for refusing in (store, backend.open()):
            with pytest.raises(InvalidInputError, match="when this process forked"):
                await refusing.cancel("run")
    assert await state_of(store) is State.QUEUED


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in folder.rglob("*") if not path.is_dir()}


async def test_a_new_file_is_private_and_one_made_beforehand_keeps_its_mode(backend, store, tmp_path):
    Ear(store)
    await store.create([new()])
    assert modes(tmp_path) == {0o600}
    store.close()
    (tmp_path / "runs.db").chmod(0o660)
    Ear(shared := backend.open())
    await shared.create([new("other")])
    assert modes(tmp_path) == {0o660}


async def test_the_log_is_checkpointed_only_under_the_write_lock_and_stays_small(store, rival, tmp_path):
    def note_lock(_statement):
        try:
            rival.execute("BEGIN IMMEDIATE")
            rival.execute("ROLLBACK")
            locked.append(False)
        except sqlite3.OperationalError:
            locked.append(True)

    lease, file, locked, sizes = await start(store), store._connection._file, [], []
    rival.execute("PRAGMA busy_timeout = 0")
    file._checkpointer = file._connect()
    file._checkpointer.set_trace_callback(note_lock)
    for index in range(40):
        await store.record(lease, step(f"step:{index}", data="x" * 100_000))
        sizes.append((tmp_path / "runs.db-wal").stat().st_size)
    assert pragma(store, "wal_autocheckpoint") == 0
    assert locked == [True] * 5
    assert max(sizes) < 1_000_000


async def test_processes_that_write_and_checkpoint_together_leave_the_file_whole(backend, store, rival):
    body = [
        "import os",
        "for index in range(100): await store.create([NewRun(f'{os.getpid()}-{index}', 'orders', 'x' * 50_000)])",
    ]
    processes = [await backend.spawn(body) for _ in range(3)]
    assert [await process.wait() for process in processes] == [0] * 3
    assert rival.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert rival.execute("SELECT count(*) FROM flarestep_envelopes").fetchall() == [(300,)]
