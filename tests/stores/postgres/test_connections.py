"""The pool, a pooler, and a server or a network that goes away."""

import asyncio
import os
import subprocess
import time
import uuid

import pytest

from flarestep import AsyncClient, Context, InvalidInputError, Runtime, workflow
from flarestep.core.model._status import State
from flarestep.runtime._rows import Signal
from flarestep.runtime._store import EVERYTHING, WORK, StoreUnavailableError
from flarestep.runtime.execution._leases import persist
from flarestep.runtime.stores.sql.postgres.link import _flights, _wire
from flarestep.runtime.stores.sql.postgres.link._herald import Herald
from flarestep.runtime.stores.sql.postgres.link._wire import Wire
from scripts.benchmarks.harness._serving import serving
from scripts.servers.postgres import PgBouncer, PostgresServer
from scripts.servers.proxy import Proxy
from tests.stores.postgres.test_setup import WITNESS
from tests.stores.support import LEASE, Ear, new, start, state_of, step, steps_of

AWAITING_STANDBY = "pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name = 'flarestep'"


async def double(number: int) -> int:
    return 2 * number


@workflow("child")
async def child(ctx: Context, number: int) -> int:
    return await ctx.step("double", double, number)


@workflow("parent")
async def parent(ctx: Context, number: int) -> int:
    doubled = await ctx.call(child, number)
    return doubled + await ctx.wait_for_event("go", int, timeout="1h")


@pytest.fixture(scope="module")
def pooler(shared_postgres):
    # Each transaction gets the server's connection that has been idle longest, so nothing can rely on the last.
    with PgBouncer(shared_postgres, settings={"default_pool_size": "3", "server_round_robin": "1"}) as pooler:
        yield pooler


async def test_workflows_run_behind_pgbouncer_and_leave_nothing_on_its_connections(backend_on, shared_postgres, pooler):
    database = shared_postgres.new_database().rpartition("/")[2]
    shared_postgres.sql(f"ALTER DATABASE {database} SET synchronous_commit = off")
    backend = backend_on(url := pooler.url_of(database))
    backend.open().migrate()
    backend.sql(WITNESS)
    async with serving(Runtime([parent, child], url)), AsyncClient(url) as client:
        runs = [await client.dispatch(parent, number, group=str(number % 2)) for number in range(10)]
        await asyncio.gather(*[run.send_event("go", 1) for run in runs])
        assert [await run.result() for run in runs] == [2 * number + 1 for number in range(10)]
    assert backend.sql("SELECT DISTINCT * FROM public.seen") == [("on", "read committed")]
    left = (
        "SELECT current_setting('enable_seqscan'), current_setting('lock_timeout'),"
        " (SELECT count(*) FROM pg_prepared_statements) + (SELECT count(*) FROM pg_listening_channels())"
    )
    assert {row for _ in range(6) for row in backend.sql(left)} == {("on", "0", 0)}


async def test_behind_pgbouncer_a_store_polls_unless_it_can_listen_directly(backend_on, shared_postgres, pooler):
    backend = backend_on(pooler.url)
    polling, sender = Ear(backend.open()), backend.open()
    backend.place += f"?listen_port={shared_postgres.port}"
    listening = Ear(backend.open())
    await listening.hears(EVERYTHING)
    await sender.create([new()])
    await listening.hears(WORK)
    for _ in range(2):
        polling.topics.clear()
        await polling.hears(EVERYTHING)


async def test_a_run_that_its_creator_could_work_on_is_announced_to_the_others_too(backend):
    ear, store = Ear(backend.open()), backend.open()
    await ear.hears(EVERYTHING)
    await store.attend("worker", ["orders"], LEASE, 1)
    await store.create([new()])
    assert await ear.hears(WORK)


async def test_more_topics_than_one_notification_holds_are_all_heard(backend):
    ear, store = Ear(backend.open()), backend.open()
    await ear.hears(EVERYTHING)
    await store.create([new(f"{number:0100}") for number in range(200)])
    leases = [run.lease for run in (await store.lease_due(["orders"], 200, LEASE)).runs]
    await asyncio.gather(*[store.finish(lease, State.COMPLETE, "1", None) for lease in leases])
    assert all([await ear.hears(lease.id) for lease in leases])


async def test_a_batch_of_the_commonest_transitions_takes_one_round_trip(store, monkeypatch):
    monkeypatch.setattr(Herald, "tell_soon", lambda *_: None)  # its thread sends notices whenever their time comes
    await start(store, "warm")
    await store.finish((await start(store, "first")), State.COMPLETE, "1", None)
    await store.create([new("turn")])
    await store.lease_due(["orders"], 1, LEASE)
    trips, send = [], Wire.send
    monkeypatch.setattr(Wire, "send", lambda *args: trips.append(1) or send(*args))
    await asyncio.gather(*[store.create([new(str(number))]) for number in range(50)])
    leases = [run.lease for run in (await store.lease_due(["orders", "mail"], 50, LEASE)).runs]
    await asyncio.gather(*[store.record(lease, step(claimed=True)) for lease in leases])
    await asyncio.gather(*[store.finish(lease, State.COMPLETE, "1", None) for lease in leases])
    rows = await asyncio.gather(*[store.read(lease.id) for lease in leases])
    assert (len(trips), [row.state for row in rows]) == (5, [State.COMPLETE] * 50)


@pytest.mark.parametrize("most", [3, 6])
async def test_many_loops_share_a_bounded_number_of_connections(backend_on, shared_postgres, most):
    """The server refuses the role any more."""
    shared_postgres.sql(f"CREATE ROLE {(role := f'r{uuid.uuid4().hex}')} LOGIN CONNECTION LIMIT {most}")
    backend_on(shared_postgres.url).open().migrate(grant=[role])
    store = backend_on(f"{shared_postgres.url_of('postgres', role)}?max_connections={most}").open()
    await Ear(store).hears(EVERYTHING)

    async def work(name):
        leases = await asyncio.gather(*[start(store, f"{name}-{number}") for number in range(8)])
        await asyncio.gather(*[store.record(lease, step()) for lease in leases], *map(store.history, name))
        return leases

    lease = await start(store)
    renewing = asyncio.to_thread(lambda: [store.renew([lease], LEASE) for _ in range(30)])
    *done, _ = await asyncio.gather(*[asyncio.to_thread(asyncio.run, work(name)) for name in "abcd"], renewing)
    assert [len(leases) for leases in done] == [8] * 4


async def test_a_loop_that_ends_in_mid_call_gives_its_connection_up(backend_on, shared_postgres):
    with Proxy(shared_postgres.port) as proxy:
        store = backend_on(proxy.url_for(shared_postgres.url)).open()

        async def abandon():
            await store.read("run")
            proxy.is_silent = True
            store.read("run")
            await asyncio.sleep(0.02)
            proxy.is_silent = False

        for _ in range(7):
            await asyncio.to_thread(asyncio.run, abandon())
        assert await store.read("run") is None
        assert len(store._client.flights._on_loops) < 4


async def test_a_network_that_falls_silent_or_is_cut_is_an_outage(backend_on, shared_postgres, monkeypatch):
    with Proxy(shared_postgres.port) as proxy:
        store = backend_on(proxy.url_for(shared_postgres.url)).open()
        lease = await start(store)
        for request in (lambda: store.record(lease, step()), lambda: store.pause("run")):
            for is_cut in (False, True):
                await store.read("run")
                with monkeypatch.context() as patch:
                    for module in (_wire, _flights) if not is_cut else ():
                        patch.setattr(module, "REPLY_SECONDS", 0.05)
                    proxy.is_silent = True
                    waiting = request()
                    if is_cut:
                        await asyncio.sleep(0.05)
                        proxy.cut()
                    with pytest.raises(StoreUnavailableError, match="is unavailable"):
                        await waiting
                proxy.is_silent = False
        assert await store.record(lease, step()) is Signal.GO


async def test_a_restart_and_a_failover_lose_nothing_that_was_acknowledged(backend_on):
    with PostgresServer() as primary, PostgresServer(standby_of=primary) as standby:
        url = primary.url.replace(f":{primary.port}", f":{primary.port},127.0.0.1:{standby.port}")
        store = backend_on(url).open()
        ear, lease = Ear(store), await start(store)
        await ear.hears(EVERYTHING)

        # With the standby away, a commit that is cut short leaves a run that only the primary has.
        standby.kill()
        for attempt in range(2):
            creating = store.create([new("unsure")])
            while not primary.sql(
                f"SELECT {'pg_terminate_backend(pid)' if not attempt else 'pid'} FROM {AWAITING_STANDBY}"
            ):
                assert not creating.done()
                await asyncio.sleep(0.02)
            if not attempt:
                with pytest.raises(StoreUnavailableError):
                    await creating
        await asyncio.to_thread(standby.start)
        assert await creating == [False]

        for number, recover in enumerate((primary.start, standby.promote)):
            assert await store.record(lease, step(f"before {number}")) is Signal.GO
            primary.kill()
            ear.topics.clear()
            with pytest.raises(StoreUnavailableError):
                await store.read("run")
            waiting = asyncio.ensure_future(persist(store.record, lease, step(f"during {number}")))
            await asyncio.to_thread(recover)
            assert await waiting is Signal.GO
            await ear.hears(EVERYTHING)
        assert (len(await steps_of(store)), await state_of(store)) == (4, State.RUNNING)


async def test_the_servers_clock_decides_whatever_this_machines_says(backend, monkeypatch):
    now, true_time = time.time() * 1000, time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: true_time() + 3600 * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 10**9)
    store = backend.open(clock=None)
    await start(store)
    row = await store.read("run")
    assert now - 1 <= row.created_at <= row.due - LEASE < now + 600_000
    assert abs(store.now() - true_time() / 10**6) < 600_000


async def test_over_tls_with_a_password(backend_on):
    with PostgresServer() as server:
        subject = ["-nodes", "-subj", "/CN=127.0.0.1", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        files = ["-keyout", "server.key", "-out", "server.crt"]
        subprocess.run(["openssl", "req", "-x509", *subject, *files], cwd=server.data, check=True, capture_output=True)
        os.chown(server.data / "server.key", server.data.stat().st_uid, -1)
        server.sql("CREATE ROLE shop LOGIN SUPERUSER PASSWORD 'p@ss/w%rd'", "ALTER SYSTEM SET ssl = on")
        (server.data / "pg_hba.conf").write_text("hostssl all shop 127.0.0.1/32 scram-sha-256\n")
        server.kill()
        server.start()
        options = f"?sslmode=verify-full&sslrootcert={server.data}/server.crt"
        with pytest.raises(InvalidInputError, match="password authentication failed"):
            await backend_on(server.url_of("postgres", "shop:guess") + options).open().read("run")
        backend = backend_on(server.url_of("postgres", "shop:p%40ss%2Fw%25rd") + options)
        store, ear = backend.open(), Ear(backend.open())
        await ear.hears(EVERYTHING)
        lease, output = await start(store), "x" * 3_000_000
        assert await store.finish(lease, State.COMPLETE, output, None) is Signal.GO
        assert (await store.read("run")).output == output
        await ear.hears("run")
