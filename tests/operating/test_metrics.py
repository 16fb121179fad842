import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from flarestep import (
    AsyncClient,
    Client,
    Context,
    InvalidInputError,
    Limit,
    NonRetryableError,
    Retry,
    Runtime,
    workflow,
)
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.metrics import _standing
from flarestep.runtime.metrics._endpoint import read_address
from scripts.servers.ports import LOOPBACK, free_port, is_listening
from tests.conformance.backends import eventually
from tests.support import wait_for

HOURLY = Limit("hourly", rate="1/h")


async def work(how: str) -> None:
    if how == "refuse":
        raise NonRetryableError("card 4242")
    if how == "time out":
        raise TimeoutError


@workflow("job", step_retry=Retry(attempts=2, initial="1h"))
async def job(ctx: Context, how: str):
    if how == "many":
        await ctx.map("items", lambda ctx, _: ctx.step("item", int), range(3))
        for number in range(60):
            await ctx.step(f"step {number}", int)
    await ctx.step("work", work, how, limit=HOURLY.per("secret-key") if how == "limited" else None)


@pytest.fixture(autouse=True)
def _no_cache(monkeypatch):
    monkeypatch.setattr(_standing, "_FRESH_SECONDS", 0)


class Scraper:
    def __init__(self, http):
        self.http, self.text, self.samples = http, "", []

    async def read(self):
        self.text = (await self.http.get("/metrics")).raise_for_status().text
        self.samples = [each for family in text_string_to_metric_families(self.text) for each in family.samples]

    def labels(self, name, label):
        return {each.labels[label] for each in self.samples if each.name == f"flarestep_{name}"}

    def value(self, name, **labels):
        found = [s.value for s in self.samples if s.name == f"flarestep_{name}" and labels.items() <= s.labels.items()]
        return sum(found) if found else None

    async def until(self, name, value, **labels):
        async def probe():
            await self.read()
            return self.value(name, **labels) == value

        await eventually(probe, lambda: f"{name} {labels} to be {value}, and not {self.value(name, **labels)}")


@asynccontextmanager
async def serving(url):
    port = free_port()
    async with (
        Runtime([job], url, metrics=port) as runtime,
        httpx.AsyncClient(base_url=f"http://{LOOPBACK}:{port}", trust_env=False, verify=False, timeout=30) as http,
    ):
        task = asyncio.create_task(runtime.serve())
        await asyncio.sleep(0)
        yield runtime, Scraper(http)
    await task
    assert not is_listening(port)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_it_shows_the_runs_the_queue_the_attempts_and_the_waiters(store_url, kind):
    async with serving(store_url(kind)) as (runtime, scraper):
        await scraper.read()
        assert scraper.value("runs", state="failed") == scraper.value("run_duration_seconds_count") == 0
        await runtime.client.dispatch_many(job, ["ok", "ok", "refuse", "time out", "limited", "limited", "limited"])
        await runtime.client.dispatch("nobody's")
        await scraper.until("runs", 3, workflow="job", state="waiting")
        await scraper.until("run_duration_seconds_count", 4)
        await scraper.until("unserved", 1, workflow="nobody's")

    states = {state: scraper.value("runs", workflow="job", state=state) for state in ("complete", "failed", "queued")}
    assert states == {"complete": 3, "failed": 1, "queued": 0}
    outcomes = [scraper.value("attempts_total", step="work", outcome=each) for each in ("complete", "failed")]
    assert (outcomes, scraper.value("attempt_duration_seconds_count"), scraper.value("attempts_under_way")) == (
        [3, 2],
        5,
        0,
    )
    assert scraper.value("run_duration_seconds_count", state="failed") == scraper.value("runs_retrying") == 1
    assert scraper.value("limit_waiters", limit="hourly") == 2
    assert (scraper.value("queue_runs", workflow="nobody's"), scraper.value("queue_age_seconds", workflow="job")) == (
        1,
        0,
    )
    assert scraper.value("queue_age_seconds", workflow="nobody's") >= 1
    assert "secret-key" not in scraper.text and "card" not in scraper.text


async def test_names_that_hold_an_id_cannot_make_series_without_end():
    async with serving("memory://") as (runtime, scraper):
        await (await runtime.client.dispatch(job, "many")).result()
        for number in range(110):
            await runtime.client.dispatch(f'stray "{number}"')
        await scraper.read()
    assert len(scraper.labels("attempts_total", "step")) == 51
    assert (scraper.value("attempts_total", step="item"), scraper.value("attempts_total", step="(other)")) == (3, 12)
    assert len(scraper.labels("runs", "workflow")) == 102
    assert (scraper.value("runs", workflow="(other)"), scraper.value("runs", state="queued")) == (10, 110)


async def test_an_outage_drops_the_figures_of_the_store_and_keeps_the_workers(monkeypatch):
    async def unavailable(*_):
        raise StoreUnavailableError("It is down.")

    async with serving("memory://") as (runtime, scraper):
        await (await runtime.client.dispatch(job, "ok")).result()
        await scraper.until("store_up", 1)
        monkeypatch.setattr(AsyncClient, "overview", unavailable)
        await scraper.read()
    assert (scraper.value("store_up"), scraper.value("runs"), scraper.value("attempts_total")) == (0, None, 1)


async def test_a_port_in_use_is_named_and_no_run_is_leased():
    with socket.create_server((LOOPBACK, 0)) as taken:
        async with Runtime([job], "memory://", metrics=taken.getsockname()[1]) as runtime:
            run = await runtime.client.dispatch(job, "ok")
            with pytest.raises(InvalidInputError, match="a port of its own"):
                await runtime.serve()
            assert (await run.status()).state == "queued"


def test_an_address_is_on_loopback_unless_it_names_a_host():
    assert {read_address(each) for each in (9464, " 9464 ", ":9464")} == {("127.0.0.1", 9464)}
    assert (read_address("localhost:80"), read_address("[::1]:80")) == (("localhost", 80), ("::1", 80))
    for bad in (0, True, "", "70000", "http://localhost:80", "localhost"):
        with pytest.raises(InvalidInputError, match="Give a port"):
            read_address(bad)


def test_a_worker_without_metrics_loads_and_intercepts_nothing():
    program = (
        "import sys, flarestep; runtime = flarestep.Runtime([], 'memory://')\n"
        "print(runtime._deployment.services.interceptor, [m for m in sys.modules if 'metrics' in m or 'promet' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "None []\n"


@pytest.mark.parametrize("command", [["worker"], ["serve"]], ids=" ".join)
def test_the_commands_answer_prometheus(tmp_path, command):
    (tmp_path / "app.py").write_text("from flarestep import Registry\nregistry = Registry([])")
    url, port = f"sqlite:///{tmp_path}/runs.db", free_port()
    with Client(url) as client:
        client.dispatch("job")
    own_port = ["--port", str(free_port())] * (command[0] == "serve")
    words = [sys.executable, "-m", "flarestep", *command, *own_port, "--url", url, "--metrics", str(port)]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            wait_for(lambda: is_listening(port) or process.poll() is not None, "the port")
            assert process.poll() is None, process.stderr.read()
            reply = httpx.get(f"http://{LOOPBACK}:{port}/metrics", trust_env=False, timeout=30)
            assert 'flarestep_runs{state="queued",workflow="job"} 1.0' in reply.text
        finally:
            process.kill()
