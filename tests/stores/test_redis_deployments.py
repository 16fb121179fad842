"""Redis as it is deployed: behind TLS, and behind Sentinel."""

import asyncio
import subprocess
from contextlib import closing, contextmanager

import pytest
import redis

from flarestep import AsyncClient, Context, InvalidInputError, Runtime, SendError, State, workflow
from flarestep.runtime import RedisStore
from flarestep.runtime.stores.redis import _replicas
from scripts.servers.ports import LOOPBACK, free_port, is_listening
from scripts.servers.redis import RedisServer
from tests.support import wait_for


@workflow("approval")
async def approval(ctx: Context, text: str) -> str:
    await ctx.step("charge", ctx.env.append, "charged", side_effect=True, returns=type(None))
    await ctx.wait_for_event("go", timeout="1h")
    return await ctx.step("echo", str.upper, text, returns=str)


@pytest.fixture
def tls_url(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:{LOOPBACK}".split()
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"port": port, "cert-file": certificate, "key-file": key, "auth-clients": "no"}
    with RedisServer(tmp_path, settings={f"tls-{name}": str(value) for name, value in settings.items()}):
        yield f"rediss://{LOOPBACK}:{port}/0?ssl_ca_certs={certificate}"


@pytest.mark.parametrize("size", [10, 500_000])
async def test_runs_go_through_tls(tls_url, size):
    async with Runtime([approval], tls_url, env=(charges := [])) as worker, Runtime([], tls_url) as producer:
        serving = asyncio.create_task(worker.serve())
        runs = await producer.client.dispatch_many(approval, ["é" * size] * 5)
        await asyncio.gather(*(run.send_event("go") for run in runs))
        assert [await run.result(timeout=60) for run in runs] == ["É" * size] * 5
    await serving
    assert charges == ["charged"] * 5


async def test_a_certificate_that_is_not_trusted_is_refused(tls_url):
    async with Runtime([], tls_url.partition("?")[0]) as producer:
        with pytest.raises(SendError, match="certificate verify failed"):
            await producer.client.dispatch(approval, "text")


@contextmanager
def sentinel_of(primary, folder):
    port, config = free_port(), folder / "sentinel.conf"
    lines = [f"bind {LOOPBACK}", f"port {port}", f"sentinel monitor runs {LOOPBACK} {primary.port} 1"]
    config.write_text("\n".join([*lines, "sentinel down-after-milliseconds runs 1000", ""]))
    with subprocess.Popen(["redis-server", config, "--sentinel"], stdout=subprocess.DEVNULL, cwd=folder) as process:
        try:
            wait_for(lambda: is_listening(port), "Sentinel")
            yield redis.Sentinel([(LOOPBACK, port)])
        finally:
            process.kill()


@pytest.fixture
def pair(tmp_path):
    with (
        RedisServer(tmp_path / "primary", settings={"repl-diskless-sync-delay": "0"}) as primary,
        RedisServer(tmp_path / "replica", settings={"replicaof": f"{LOOPBACK} {primary.port}"}) as replica,
    ):
        wait_for_replica(primary)
        need_replicas(primary, 1)
        yield primary, replica


def wait_for_replica(primary):
    with redis.Redis.from_url(primary.url) as connection:
        # A message goes to the replicas too, and is not refused for the lack of them as a write would be.
        wait_for(lambda: connection.publish("probe", "") == 0 and connection.wait(1, 100), "the replica")


def need_replicas(server, count):
    with redis.Redis.from_url(server.url) as connection:
        connection.config_set("min-replicas-to-write", count)


async def test_a_primary_that_would_go_on_without_its_replicas_is_refused_unless_that_is_accepted(pair):
    primary, _ = pair
    need_replicas(primary, 0)
    async with AsyncClient(primary.url) as careful, AsyncClient(f"{primary.url}?accept_data_loss=true") as careless:
        with pytest.raises(InvalidInputError, match=r"has replicas .* Set min-replicas-to-write 1"):
            await careful.dispatch(approval, "text", id="once")
        assert (await careless.dispatch(approval, "text", id="once")).created


async def test_nothing_is_acknowledged_or_fired_that_a_failover_could_lose(pair, monkeypatch):
    monkeypatch.setattr(_replicas, "_PATIENCE_MILLIS", 200)
    primary, replica = pair
    async with Runtime([approval], primary.url, env=(charges := []), lease=2) as worker, asyncio.timeout(120):
        with redis.Redis.from_url(replica.url) as to_replica:
            to_replica.client_pause(120_000, all=False)  # it applies no write, and so confirms none
            serving = asyncio.create_task(worker.serve())
            for _ in range(2):  # the second finds the run there, and writes nothing
                with pytest.raises(SendError, match="0 of its 1 replicas") as refusal:
                    await worker.client.dispatch(approval, "text", id="once")
                assert refusal.value.retryable
            async with AsyncClient(f"{primary.url}?accept_data_loss=true") as careless:
                run = await careless.dispatch(approval, "text", id="once")
                assert (run.created, charges) == (False, [])
            replica.kill()
        with pytest.raises(SendError, match=r"Bring back a replica|0 of its 1 replicas") as refusal:
            await worker.client.dispatch(approval, "text", id="once")
        assert (refusal.value.retryable, charges) == (True, [])
        monkeypatch.undo()  # a replica that has just come back can take a second to confirm
        await asyncio.to_thread(replica.start)
        await asyncio.to_thread(wait_for_replica, primary)
        run = await worker.client.dispatch(approval, "text", id="once")
        await run.send_event("go")
        assert await run.result() == "TEXT"
    await serving
    assert charges == ["charged"]


async def test_a_worker_follows_sentinel_to_the_new_primary(pair, tmp_path):
    primary, _ = pair
    with sentinel_of(primary, tmp_path) as sentinel, closing(RedisStore(sentinel.master_for("runs"))) as store:
        wait_for(lambda: sentinel.discover_slaves("runs"), "Sentinel to find the replica")
        async with Runtime([approval], store, env=(charges := [])) as worker, asyncio.timeout(120):
            serving = asyncio.create_task(worker.serve())
            run = await worker.client.dispatch(approval, "text")
            while (await run.status()).state is not State.WAITING:
                await asyncio.sleep(0.02)
            primary.kill()
            while not await is_delivered(run):
                await asyncio.sleep(0.1)
            assert await run.result() == "TEXT"
        await serving
    assert charges == ["charged"]


async def is_delivered(run):
    try:
        await run.send_event("go", id="once")
    except SendError as error:
        if not error.retryable:
            raise
        return False
    return True
