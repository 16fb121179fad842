"""A worker goes on, or at least ends, whatever a step does to its process."""

import asyncio
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from flarestep import Client, Context, Done, NotDone, Retry, RunFailedError, Runtime, State, StepBlockedError, workflow
from flarestep.core.replay.tasks import _deadlines
from flarestep.runtime.process import _threads
from scripts.servers.ports import free_port
from tests.runtime.test_runtime import serving
from tests.support import PATIENCE, wait_for


@pytest.fixture
def start(tmp_path):
    """Starts the command on the store of `client`."""
    shutil.copy(Path(__file__).with_name("hanging_app.py"), tmp_path / "app.py")
    processes = []

    def start(*words):
        with (tmp_path / "log").open("ab") as log:
            command = [sys.executable, "-m", "flarestep", *words, "--url", "sqlite:///runs.db"]
            processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def client(tmp_path):
    with Client(f"sqlite:///{tmp_path}/runs.db") as client:
        yield client


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_a_step_can_end_the_processes_that_it_forks(start, client, command):
    worker = start("worker") if command == "worker" else start("serve", "--work", "--port", str(free_port()))
    for _ in range(2):
        assert client.dispatch("forks").result(timeout=PATIENCE) == [[-signal.SIGTERM, 10]] * 2
    worker.terminate()
    assert worker.wait(PATIENCE) == 0


@pytest.mark.parametrize("in_a_task", [False, True])
def test_a_step_that_blocks_the_loop_is_named_and_its_neighbours_move_on(start, client, tmp_path, in_a_task):
    first = start("worker", "--lease", "2s")
    plain, effect = client.dispatch("neighbour", False, id="plain"), client.dispatch("neighbour", True, id="effect")
    wait_for(lambda: (tmp_path / "plain").exists() and (tmp_path / "effect").exists(), "the neighbours")
    blocker = client.dispatch("blocker", in_a_task, id="guilty")
    wait_for((tmp_path / "blocks").exists, "the block")
    second = start("worker", "--lease", "2s")

    assert plain.result(timeout=PATIENCE) == second.pid
    log = " ".join((tmp_path / "log").read_text().split())
    assert 'Step "block" of run "guilty" of "blocker" has blocked the event loop' in log
    assert "time.sleep(3600)" in log
    # Their leases would have run out at the same moment as that of the plain run.
    assert (effect.status().state, effect.history().steps[0].state) == ("running", "running")
    assert (blocker.status().state, (tmp_path / "blocks").read_text()) == ("running", "block\n")
    first.terminate()
    assert first.wait(PATIENCE) == -signal.SIGTERM


@pytest.mark.parametrize("command", ["run", "tick", "worker"])
def test_a_hung_thread_does_not_keep_its_process_alive(start, client, command):
    run = client.dispatch("hangs", id="hung")
    process = start("run", "hangs", "--id", "hung") if command == "run" else start(command)
    with pytest.raises(RunFailedError, match="TimeoutError"):
        run.result(timeout=PATIENCE)
    if command == "worker":
        process.terminate()
    assert process.wait(PATIENCE) >= 0


@pytest.fixture
def hang():
    """A body that hangs until the test is over."""
    is_over = threading.Event()

    def hang() -> None:
        is_over.wait()

    yield hang
    is_over.set()


async def test_hung_threads_do_not_fill_the_pool_and_a_body_that_waits_for_a_thread_does_not_time_out(
    monkeypatch, hang
):
    monkeypatch.setattr(_threads, "_MOST_BODIES", 2)

    @workflow("crowd", step_retry=Retry(attempts=1))
    async def crowd(ctx: Context):
        hung = [ctx.step("hang", hang, timeout=0.4) for _ in range(6)]
        outcomes = await asyncio.gather(*hung, ctx.step("quick", lambda: 1, timeout=0.4), return_exceptions=True)
        return [outcome if outcome == 1 else outcome.failure.type for outcome in outcomes]

    assert await crowd.run(store="memory://") == [*["TimeoutError"] * 6, 1]


async def test_a_body_that_waits_for_a_thread_never_runs_once_its_run_has_ended(monkeypatch):
    monkeypatch.setattr(_threads, "_MOST_BODIES", 1)
    calls, is_free, is_waiting = [], threading.Event(), asyncio.Event()

    @workflow("call")
    async def call(ctx: Context, label: str):
        if label == "late":
            is_waiting.set()
        await ctx.step("call", lambda: calls.append(label) or is_free.wait())

    async with serving([call], "memory://") as runtime:
        try:
            await runtime.client.dispatch(call, "first")
            late = await runtime.client.dispatch(call, "late")
            await is_waiting.wait()
            await late.cancel()
            with pytest.raises(RunFailedError, match="cancelled"):
                await late.result(timeout=30)
        finally:
            is_free.set()
        await (await runtime.client.dispatch(call, "next")).result(timeout=30)
    assert calls == ["first", "next"]


async def test_a_body_waits_while_the_system_refuses_another_thread(monkeypatch):
    refusals, start = [RuntimeError("can't start new thread")] * 2, threading.Thread.start

    def refuse(thread):
        if thread.name == "flarestep-step" and refusals:
            raise refusals.pop()
        start(thread)

    @workflow("sync", step_retry=Retry(attempts=1))
    async def sync(ctx: Context):
        return await ctx.step("one", lambda: 1)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert (await sync.run(store="memory://"), refusals) == (1, [])


@pytest.fixture
def hung_effect(monkeypatch, hang):
    monkeypatch.setattr(_deadlines, "_LAST_CHANCE_SECONDS", 0.01)

    def define(answer, fired):
        def charge() -> None:
            fired.append("charge")
            hang()

        @workflow("pay", step_retry=Retry(initial=0.001))
        async def pay(ctx: Context):
            options = {"timeout": 0.05, "claim_ttl": 0, "recover": lambda: answer, "undo": lambda _: None}
            await ctx.step("charge", charge, side_effect=True, **options)

        return pay

    return define


async def test_an_effect_whose_thread_hangs_is_not_fired_again_on_the_word_of_recover(hung_effect):
    pay = hung_effect(NotDone(), fired := [])
    async with Runtime([pay], "memory://") as runtime:
        with pytest.raises(StepBlockedError, match="Ask the provider"):
            await pay.run(id="a", store="memory://")
        run = runtime.client.get(pay, "a")
        assert (await run.history()).steps[0].error.type == "BodyStillRunning"
        await run.cancel()
        while not (status := await run.status()).state.finished:
            await runtime.process_ready()
    assert (fired, status.state) == (["charge"], State.CANCELLED)
    assert "may still" in status.error.undo.message


async def test_an_effect_whose_thread_hangs_is_done_if_recover_finds_it(hung_effect):
    assert await hung_effect(Done(None), fired := []).run(store="memory://") is None
    assert fired == ["charge"]


async def test_a_worker_drains_though_the_thread_of_an_effect_hangs(hung_effect):
    async with serving([pay := hung_effect(NotDone(), fired := [])], "memory://") as runtime:
        await runtime.client.dispatch(pay)
        while not fired:
            await asyncio.sleep(0.005)


async def test_an_undo_whose_thread_hangs_is_not_begun_a_second_time(hung_effect, hang, caplog):
    undone = []

    @workflow("book", step_retry=Retry(initial=0.001))
    async def book(ctx: Context):
        await ctx.step("book", asyncio.sleep, 0, timeout=0.05, undo=lambda *_: undone.append(1) or hang())
        raise ValueError("sold out")

    with pytest.raises(RunFailedError) as raised:
        await book.run(store="memory://")
    assert (undone, raised.value.status.error.undo.step) == ([1], "book")
    assert [record.levelname for record in caplog.records if "sold out" in record.message] == ["ERROR"]
