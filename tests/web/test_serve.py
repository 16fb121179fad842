import signal
import socket
import subprocess
import sys

import httpx
import pytest

from flarestep import Client, InvalidInputError, Registry
from flarestep.web import serve
from scripts.servers.ports import LOOPBACK, free_port, is_listening
from tests.support import wait_for
from tests.web import shop
from tests.web.support import TOKEN

PROGRAM = """
import asyncio, pathlib, sys
from flarestep import Registry, workflow
from flarestep.web import serve

async def slow() -> str:
    pathlib.Path("begun").touch()
    while not pathlib.Path("may-end").exists():
        await asyncio.sleep(0.01)
    return "ended"

@workflow("job")
async def job(ctx) -> str:
    return await ctx.step("slow", slow, side_effect=True)

serve("sqlite:///runs.db", token=sys.argv[1], registry=Registry([job]), port=int(sys.argv[2]), work=True, concurrency=2)
"""


def wait_beside(server, condition, what):
    wait_for(lambda: condition() or server.poll() is not None, what)
    assert server.poll() is None, server.stdout.read()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_works_on_loopback_drains_on_a_signal_and_logs_no_token(tmp_path, stop):
    port = free_port()
    url, command = f"http://{LOOPBACK}:{port}", [sys.executable, "-c", PROGRAM, TOKEN, str(port)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            wait_beside(server, lambda: is_listening(port), "the port")
            with Client(url, token=TOKEN) as client:
                client.dispatch("job", id="one")
            assert httpx.post(f"{url}/ui/sign-in?token={TOKEN}", trust_env=False).status_code == 401
            wait_beside(server, (tmp_path / "begun").exists, "the step to begin")
            server.send_signal(stop)
            with pytest.raises(subprocess.TimeoutExpired):
                server.wait(1)
            (tmp_path / "may-end").touch()
            log = server.communicate(timeout=60)[0]
        finally:
            server.kill()
    assert (server.returncode, url in log, TOKEN in log, "Traceback" in log) == (0, True, False, False), log
    with Client(f"sqlite:///{tmp_path}/runs.db") as client:
        assert [step.output_json for step in client.get("job", "one").history().steps] == ['"ended"']


def test_a_port_in_use_is_named_and_no_run_is_claimed(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    with Client(url) as client, socket.create_server((LOOPBACK, 0)) as taken:
        run, port = client.dispatch(shop.echo), taken.getsockname()[1]
        with pytest.raises(InvalidInputError, match=f"cannot listen on 127.0.0.1 port {port}"):
            serve(url, token=TOKEN, registry=shop.registry, port=port, work=True)
        assert run.status().state == "queued"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"work": True}, "Pass registry="),
        ({"concurrency": 5}, "concurrency is a worker's"),
        ({"port": 70_000}, "The port is 70000"),
        ({"host": " "}, "The host is empty"),
        ({"work": True, "registry": Registry([]), "concurrency": 0}, "The concurrency is 0"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(InvalidInputError, match=words):
        serve("memory://", token=TOKEN, **options)
