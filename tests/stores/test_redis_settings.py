"""Which servers are fit to hold runs, and a server that is one node of a cluster."""

from contextlib import ExitStack, closing
from functools import partial

import pytest
import redis
import redis.asyncio

from flarestep import AsyncClient
from flarestep.core.model._status import State
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._store import EVERYTHING, StoreUnavailableError
from flarestep.runtime.stores.redis._fitness import count_replicas, inspect, read_info
from flarestep.runtime.stores.redis._redis import RedisStore
from scripts.servers.ports import free_port
from scripts.servers.redis import RedisServer
from tests.stores.support import (
    Ear,
    RedisBackend,
    new,
    prune,
    put_in,
    state_of,
    step,
    steps_of,
)
from tests.support import wait_for


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def backend(server):
    with closing(RedisBackend(server.url)) as backend:
        yield backend


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "allkeys-random"])
async def test_a_server_that_evicts_is_refused_after_a_reconnect_too(backend, store, policy):
    await store.create([new()])
    backend.command("CONFIG SET", "maxmemory-policy", policy)
    backend.command("CLIENT KILL", "TYPE", "normal")
    for refusing, error in ((store, StoreUnavailableError), (backend.open(), InvalidInputError)):
        with pytest.raises(error, match=f"maxmemory-policy is {policy}.*noeviction"):
            await refusing.cancel("run")
    backend.command("CONFIG SET", "maxmemory-policy", "volatile-lru")
    assert await state_of(store) is State.QUEUED


@pytest.mark.parametrize(
    ("setting", "value"),
    [("appendonly", "no"), ("appendfsync", "everysec"), ("appendfsync", "no"), ("no-appendfsync-on-rewrite", "yes")],
)
async def test_a_server_that_would_lose_writes_is_refused_unless_that_is_accepted(server, backend, setting, value):
    backend.command("CONFIG SET", setting, value)
    for url in (server.url, f"{server.url}?accept_data_loss=false"):
        with pytest.raises(InvalidInputError, match=f"has {setting} {value}, .*accept_data_loss=true"):
            async with AsyncClient(url) as client:
                await client.dispatch("orders")
    async with AsyncClient(f"{server.url}?namespace=cache&accept_data_loss=true") as client:
        assert (await client.dispatch("orders")).created
    assert await backend.open(accept_data_loss=True).create([new()]) == [True]


def test_data_loss_is_not_accepted_by_a_vague_answer():
    with pytest.raises(InvalidInputError, match="neither true nor false"):
        RedisStore("redis://127.0.0.1?accept_data_loss=no")


async def test_a_missing_log_is_seen_without_config(backend, store):
    backend.command("CONFIG SET", "appendonly", "no")
    backend.command("ACL SETUSER", "default", "-config")
    with pytest.raises(InvalidInputError, match="has appendonly no"):
        await store.create([new()])


@pytest.mark.parametrize("hidden", [["-config"], ["-config", "-info"]])
async def test_a_server_that_hides_its_settings_is_used_with_one_warning(backend, store, caplog, hidden):
    backend.command("ACL SETUSER", "default", *hidden)
    assert await store.create([new()]) == [True]
    backend.command("CLIENT KILL", "TYPE", "normal")
    assert await store.create([new()]) == [False]
    assert caplog.text.count("appendfsync always") == 1


def test_what_info_leaves_out_is_taken_from_config_or_let_pass():
    assert "maxmemory-policy noeviction" in inspect("host", {"aof_enabled": "1"}, {}, accept_data_loss=False)
    with pytest.raises(InvalidInputError, match="could evict"):
        inspect("host", {}, {"maxmemory-policy": "allkeys-lru"}, accept_data_loss=True)


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ([], 0),
        (["slave0:state=send_bulk"], 0),
        (["min_slaves_good_slaves:0"], 1),
        (["min_slaves_good_slaves:2", "slave0:state=online", "slave1:state=online"], 2),
    ],
)
def test_a_write_waits_for_each_online_replica_and_for_one_if_the_server_needs_any(lines, count):
    assert count_replicas(read_info("\r\n".join(["# Replication", "role:master", *lines, ""]))) == count


async def test_a_durable_server_gets_no_warning(store, caplog):
    await store.create([new()])
    assert caplog.records == []


def test_an_old_server_is_refused():
    with pytest.raises(InvalidInputError, match=r"version 6\.2\.14.*7\.0 or later"):
        inspect("host", {"redis_version": "6.2.14"}, {}, accept_data_loss=False)


async def test_a_store_follows_its_slot_round_a_cluster(tmp_path):
    with ExitStack() as stack:
        bus_ports, servers, nodes = [free_port(), free_port()], [], []
        for port in bus_ports:
            settings = {"cluster-enabled": "yes", "cluster-port": str(port), "cluster-allow-replica-migration": "no"}
            servers.append(stack.enter_context(RedisServer(tmp_path / str(port), settings=settings)))
            nodes.append(stack.enter_context(redis.Redis.from_url(servers[-1].url, decode_responses=True)))
        seed, owner = [partial(node.execute_command, "CLUSTER") for node in nodes]
        backend = stack.enter_context(closing(RedisBackend(servers[0].url)))
        store = backend.open()
        with pytest.raises(StoreUnavailableError):
            await store.read("run")
        owner("ADDSLOTSRANGE", 0, 16383)
        seed("MEET", "127.0.0.1", servers[1].port, bus_ports[1])
        wait_for(lambda: all("cluster_state:ok" in node("INFO") for node in (seed, owner)), "the cluster")
        wait_for(lambda: seed("MYID") in owner("NODES"), "the nodes to meet")
        ear = Ear(backend.open())
        await ear.hears(EVERYTHING)
        await put_in(store, State.COMPLETE, steps=[step()])
        assert await ear.hears("run")

        slot = owner("KEYSLOT", f"{{{backend.namespace}}}")
        seed("SETSLOT", slot, "IMPORTING", owner("MYID"))
        owner("SETSLOT", slot, "MIGRATING", seed("MYID"))
        with pytest.raises(StoreUnavailableError, match="moving the namespace"):
            await store.create([new("meanwhile")])
        nodes[1].migrate("127.0.0.1", servers[0].port, owner("GETKEYSINSLOT", slot, 100), 0, 5000)
        for node in (seed, owner):
            node("SETSLOT", slot, "NODE", seed("MYID"))
        with pytest.raises(StoreUnavailableError, match="moving the namespace"):
            await store.read("run")
        assert await steps_of(store) == [step()]
        backend.clock.now += 1
        assert await prune(store) == (["run"], False)
