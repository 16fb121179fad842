import asyncio
import signal
import sys
from contextlib import ExitStack, closing

import pytest
import redis
import redis.asyncio

from flarestep.core.model._status import State
from flarestep.core.values._durations import wall_clock
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._rows import Signal
from flarestep.runtime._store import EVERYTHING, WORK, StoreUnavailableError
from flarestep.runtime.stores.redis._redis import RedisStore
from scripts.servers.redis import RedisServer
from tests.stores.support import (
    LEASE,
    Ear,
    RedisBackend,
    new,
    note,
    prune,
    put_in,
    snapshot,
    start,
    step,
    steps_of,
    wait,
)

PASSWORD = "correct-horse"


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def backend(server):
    with closing(RedisBackend(server.url)) as backend:
        yield backend


async def test_a_restarted_server_has_everything_and_costs_no_call(server, store):
    lease = await start(store)
    await store.record(lease, step(data="1"))
    await store.post_event("run", "approval", "1", "yes")
    before = await snapshot(store)
    server.kill()
    server.start()
    assert await snapshot(store) == before
    assert await store.finish(lease, State.COMPLETE, "1", None) is Signal.GO


async def test_a_server_that_is_down_is_an_outage(server, store):
    lease = await start(store)
    server.kill()
    with pytest.raises(StoreUnavailableError, match=str(server.port)):
        await store.record(lease, step())
    with pytest.raises(StoreUnavailableError):
        store.renew([lease], LEASE)
    server.start()
    assert await store.record(lease, step()) is Signal.GO


async def test_constructing_a_store_does_not_connect(backend):
    before = backend.command("INFO")["total_connections_received"]
    assert backend.open(clock=None).now() > 0
    assert backend.command("INFO")["total_connections_received"] == before + 1


async def test_a_frozen_server_times_out_and_stalls_no_loop(server):
    with closing(RedisStore(f"{server.url}?socket_timeout=0.5")) as store:
        lease = await start(store)
        store._pipeline._reply_seconds = 0  # so that the call begins on the loop
        server._process.send_signal(signal.SIGSTOP)
        recording = asyncio.ensure_future(store.record(lease, step()))
        await asyncio.sleep(0.02)
        assert not recording.done()
        with pytest.raises(StoreUnavailableError, match="Timeout"):
            await recording
        server._process.send_signal(signal.SIGCONT)
        assert await store.create([new(), new("other")]) == [False, True]


async def test_a_late_reply_is_awaited_and_the_call_not_sent_again(server, store):
    await store.read("run")
    store._pipeline._reply_seconds = 0
    server._process.send_signal(signal.SIGSTOP)
    creating = store.create([new()])
    await asyncio.sleep(0.02)
    server._process.send_signal(signal.SIGCONT)
    assert await creating == [True]


@pytest.mark.parametrize("count", [1, 3])
async def test_flushed_scripts_are_loaded_again(backend, store, count):
    await store.read("run")
    backend.command("SCRIPT FLUSH")
    assert await asyncio.gather(*[store.create([new(str(index))]) for index in range(count)]) == [[True]] * count


async def test_concurrent_calls_share_a_round_trip(backend, store):
    lease = await start(store)
    backend.command("CONFIG RESETSTAT")
    await asyncio.gather(*[store.record(lease, step(f"step:{index}")) for index in range(100)])
    info = backend.command("INFO", "all")
    assert info["cmdstat_evalsha"]["calls"] == 100
    assert info["total_reads_processed"] < 20
    assert not [name for name in info if name.startswith("cmdstat_script")]


async def test_the_subscriber_reconnects_and_announces_everything(server, backend, store):
    ear = Ear(store)
    await ear.hears(EVERYTHING)
    server.kill()
    ear.topics.clear()
    server.start()
    assert await ear.hears(EVERYTHING)
    await backend.open().create([new()])
    assert await ear.hears(WORK)


@pytest.mark.parametrize(
    ("setting", "value", "reason"), [("maxmemory", 1, "Raise maxmemory"), ("min-replicas-to-write", 1, "replicas")]
)
async def test_a_server_that_refuses_writes_applies_no_part_of_one(backend, store, setting, value, reason):
    lease = await start(store)
    await store.post_event("run", "approval", "1", "yes")
    await put_in(store, State.FAILED, "failed", steps=[step()])
    before = [await snapshot(store), await snapshot(store, "failed")]
    backend.command("CONFIG SET", setting, value)
    # Most of these begin by deleting, which a full server would allow.
    refusals = await asyncio.gather(
        store.create([new("new")]),
        store.take_event(lease, wait(), "approval"),
        store.finish(lease, State.COMPLETE, "1", None),
        store.retry("failed", note()),
        store.restart("failed", "token", repeat_effects=True),
        return_exceptions=True,
    )
    assert [(type(error), reason in str(error)) for error in refusals] == [(StoreUnavailableError, True)] * 5
    assert [await snapshot(store), await snapshot(store, "failed")] == before
    backend.command("CONFIG SET", setting, 0)
    assert await store.finish(lease, State.COMPLETE, "1", None) is Signal.GO


async def test_a_full_server_still_renews_and_prunes(backend, store):
    lease = await start(store)
    await put_in(store, State.COMPLETE, "old")
    backend.command("CONFIG SET", "maxmemory", 1)
    assert store.renew([lease], LEASE) == [Signal.GO]
    backend.clock.now += 1
    assert await prune(store) == (["old"], False)


async def test_a_call_that_fills_the_server_is_applied_whole(backend, store):
    await store.read("run")
    backend.command("CONFIG SET", "maxmemory", backend.command("INFO")["used_memory"] + 2_000_000)
    assert await store.create([new(str(index)) for index in range(5000)]) == [True] * 5000
    with pytest.raises(StoreUnavailableError, match="maxmemory"):
        await store.create([new()])
    assert await store.history("4999") == (new("4999").envelope, [])


async def test_a_demoted_server_is_an_outage(backend, store, tmp_path):
    lease = await start(store)
    with RedisServer(tmp_path / "primary") as primary:
        primary.kill()
        backend.command("REPLICAOF", "127.0.0.1", primary.port)
        with pytest.raises(StoreUnavailableError, match=r"read.?only"):
            await store.record(lease, step())
    backend.command("REPLICAOF", "NO", "ONE")
    assert await store.record(lease, step()) is Signal.GO


async def test_a_server_busy_with_a_script_is_an_outage(server, backend, store):
    lease = await start(store)
    backend.command("CONFIG SET", "busy-reply-threshold", 1)
    spin = "local stop = redis.call('TIME')[1] + 20; while tonumber(redis.call('TIME')[1]) < stop do end"
    with ExitStack() as stack:
        spinner, killer = [redis.Connection(host="127.0.0.1", port=server.port) for _ in range(2)]
        stack.callback(spinner.disconnect)
        stack.callback(killer.disconnect)
        killer.connect()
        spinner.send_command("EVAL", spin, 0)
        with pytest.raises(StoreUnavailableError, match="BUSY"):
            for _ in range(1000):
                await store.record(lease, step())
        killer.send_command("SCRIPT", "KILL")
        killer.read_response()
        with pytest.raises(redis.ResponseError):
            spinner.read_response()
    assert await store.record(lease, step()) is Signal.GO


async def test_a_user_who_may_not_publish_still_commits(backend):
    backend.command("ACL SETUSER", "default", "resetchannels")
    store = backend.open()
    ear = Ear(store)
    assert await store.create([new()]) == [True]
    assert await ear.hears(WORK)


@pytest.mark.parametrize(
    "options", [{}, {"decode_responses": True}, {"protocol": 2}, {"protocol": 3}, {"encoding": "latin-1"}]
)
async def test_a_users_own_client_lends_its_settings_and_stays_open(server, options):
    with redis.Redis("127.0.0.1", server.port, db=3, **options) as client:
        connection_id = client.client_id()
        with closing(RedisStore(client)) as store:
            assert await Ear(store).hears(EVERYTHING)
            await put_in(store, State.COMPLETE, steps=[step(data="żółć")])
            assert await steps_of(store) == [step(data="żółć")]
        assert (client.client_id(), client.exists("flarestep:{default}:run:run")) == (connection_id, 1)


async def test_a_unix_socket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unix")
    with RedisServer(folder, settings={"unixsocket": "s"}), closing(RedisStore(f"unix://{folder}/s")) as store:
        assert await store.create([new()]) == [True]


def test_an_asyncio_client_is_refused(server):
    with pytest.raises(InvalidInputError, match=r"redis\.asyncio.*synchronous redis\.Redis"):
        RedisStore(redis.asyncio.from_url(server.url))


def test_a_missing_package_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(InvalidInputError, match="`redis` extra"):
        RedisStore(server.url)


@pytest.mark.parametrize(
    "url",
    [
        "http://:{}@127.0.0.1",
        "redis://:{}/x@127.0.0.1",
        "redis://:{}#x@127.0.0.1",
        "redis://127.0.0.1:{}",
        "redis://127.0.0.1?passwd={}",
    ],
)
def test_an_unreadable_url_is_refused_and_not_shown(url):
    with pytest.raises(InvalidInputError, match="cannot be read") as caught:
        RedisStore(url.format(PASSWORD))
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("directive", ["requirepass another", "rename-command AUTH LOGIN"])
async def test_a_password_is_never_shown(tmp_path, caplog, directive):
    # A server quotes the arguments of a command that it does not know.
    (tmp_path / "extra.conf").write_text(directive)
    settings = {"include": str(tmp_path / "extra.conf")}
    with (
        RedisServer(tmp_path, settings=settings) as server,
        closing(RedisStore(server.url.replace("//", f"//:{PASSWORD}@"))) as store,
    ):
        Ear(store)
        with pytest.raises((InvalidInputError, StoreUnavailableError)) as caught:
            await store.read("run")
        async with asyncio.timeout(10):
            while not caplog.records:
                await asyncio.sleep(0.005)
    assert PASSWORD not in f"{caught.value} {caught.value.__cause__} {caught.value.__context__} {caplog.text} {store!r}"


async def test_a_wrong_password_is_refused_but_a_changed_one_is_an_outage(backend, store):
    await store.create([new()])
    with redis.Redis.from_url(backend.place) as client:
        client.config_set("requirepass", PASSWORD)
        client.client_kill_filter(_type="normal", skipme=True)
    with pytest.raises(StoreUnavailableError, match="refused access"):
        await store.read("run")
    with pytest.raises(InvalidInputError, match="refused access"):
        await backend.open().read("run")


@pytest.mark.parametrize("skew", [-3_600_000, 3_600_000])
async def test_time_is_the_servers(backend, monkeypatch, skew):
    for module in ("_redis", "_pipeline"):
        monkeypatch.setattr(f"flarestep.runtime.stores.redis.{module}.wall_clock", lambda: wall_clock() + skew)
    store = backend.open(clock=None)
    await store.create([new()])
    assert abs(store.now() - wall_clock()) < 5000
    assert abs((await store.read("run")).created_at - wall_clock()) < 5000


async def test_keys_share_a_tag_and_only_those_of_the_chart_expire(backend, store):
    await put_in(store, State.WAITING, steps=[step()], workflow="a}{b")
    await store.post_event("run", "other", "1", "")
    await store.advance_cursor("nightly", None, 1, [new("queued")])
    await put_in(store, State.FAILED, "failed")
    assert {key.partition("}")[0] for key in backend.command("KEYS", "*")} == {"flarestep:{" + backend.namespace}
    expiring = [key for key in backend.command("KEYS", "*") if backend.command("PTTL", key) >= 0]
    assert [key.split(":")[2] for key in expiring] == ["endings"]


async def test_a_forked_process_makes_its_own_connections(backend):
    process = await backend.spawn(
        [
            "import os",
            "async def create(run_id):",
            "    print(await store.create([NewRun(run_id, 'orders', '')]), await store.read('none'), flush=True)",
            "await create('before')",
            "if not os.fork(): asyncio.run(create('child')), store.close(), os._exit(0)",
            "os.wait(), await create('after')",
        ]
    )
    assert (await process.communicate())[0] == b"[True] None\n" * 3
