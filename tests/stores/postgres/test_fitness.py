"""Which servers are fit to hold runs."""

import subprocess

import pytest

from flarestep import AsyncClient, InvalidInputError, SendError
from scripts.programs.postgres import postgres_programs
from scripts.servers.postgres import PostgresServer
from tests.support import wait_for


@pytest.fixture
def server():
    with PostgresServer(settings={"wal_level": "logical"}) as server:
        server.sql("CREATE ROLE shop LOGIN", "CREATE DATABASE shop OWNER shop")
        yield server


def url_of(server):
    """An ordinary role, from which Postgres hides most of what it knows about other connections."""
    return server.url_of("shop", user="shop")


def configure(server, name, value):
    server.sql(f"ALTER SYSTEM SET {name} = '{value}'", "SELECT pg_reload_conf()")
    wait_for(lambda: server.sql(f"SHOW {name}") == value, name)


async def dispatch(url):
    async with AsyncClient(url) as client:
        return (await client.dispatch("orders")).created


async def test_a_server_without_fsync_is_refused_and_one_that_was_fit_is_waited_for(server):
    async with AsyncClient(url := url_of(server)) as running:
        await running.dispatch("orders")
        configure(server, "fsync", "off")
        with pytest.raises(InvalidInputError, match=r"has fsync off.*accept_data_loss=true"):
            await dispatch(url)
        assert await dispatch(f"{url}?accept_data_loss=true")

        server.sql("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = 'shop'")
        with pytest.raises(SendError, match="has fsync off") as refusal:
            await running.dispatch("orders")
        assert refusal.value.retryable
        configure(server, "fsync", "on")
        assert (await running.dispatch("orders")).created


async def test_a_standby_must_be_waited_for_unless_loss_is_accepted(server):
    url = url_of(server)
    with PostgresServer(standby_of=server):
        assert await dispatch(url)
        configure(server, "synchronous_standby_names", "")
        with pytest.raises(InvalidInputError, match=r"does not wait for its standby.*synchronous_standby_names"):
            await dispatch(url)
        assert await dispatch(f"{url}?accept_data_loss=True")


@pytest.mark.parametrize(
    "reader",
    [
        ["pg_receivewal", "--directory=."],
        ["pg_recvlogical", "--slot=changes", "--create-slot", "--start", "--file=out"],
    ],
    ids=["a backup", "a reader of changes"],
)
async def test_a_reader_of_the_log_that_cannot_take_over_is_no_standby(server, tmp_path, reader):
    command = [postgres_programs() / reader[0], *reader[1:], f"--dbname={server.url}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_for(lambda: server.sql("SELECT state FROM pg_stat_replication") == "streaming", "the reader")
            assert await dispatch(url_of(server))
        finally:
            process.kill()
