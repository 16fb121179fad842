"""Real worker processes, killed, frozen, drained and cut off from their store."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from flarestep import AlreadyClaimedError, Client, RunFailedError, SendError, State
from scripts.servers.redis import RedisServer
from tests.runtime import app
from tests.support import wait_for

LEASE = 2  # seconds; long enough that a live worker keeps it on a busy machine


class Fleet:
    def __init__(self, folder):
        self.journal, self.processes = folder / "journal", []
        self.journal.touch()

    def start(self, url, *, mode="serve", lease=LEASE, **options):
        command = [sys.executable, app.__file__, mode, url, str(lease)]
        self.processes.append(subprocess.Popen(command, env=os.environ | {"JOURNAL": str(self.journal)}, **options))
        return self.processes[-1]

    def lines(self, run_id):
        return [line.split()[1] for line in self.journal.read_text().splitlines() if line.split()[0] == run_id]

    def until(self, run_id, label, times=1):
        wait_for(lambda: self.lines(run_id).count(label) >= times, label)

    def open(self, run_id):
        with self.journal.open("a") as journal:
            journal.write(f"{run_id} open\n")


@pytest.fixture
def fleet(tmp_path):
    yield (fleet := Fleet(tmp_path))
    for process in fleet.processes:
        process.kill()
        process.communicate()


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


def test_two_processes_share_a_thousand_runs_and_execute_each_once(fleet, client, url):
    fleet.start(url, lease=30), fleet.start(url, lease=30)
    warmed = set()
    wait_for(
        lambda: (
            warmed.update(run.result(timeout=30) for run in client.dispatch_many("one", [None] * 150))
            or len(warmed) == 2
        ),
        "both workers",
    )
    runs = client.dispatch_many("one", [{"n": n} for n in range(1000)], id=lambda payload: f"n{payload['n']}")
    assert {run.result(timeout=60) for run in runs} <= warmed
    executed = [line for line in fleet.journal.read_text().splitlines() if line.startswith("n")]
    assert sorted(executed) == sorted(f"n{n} ran" for n in range(1000))


def test_a_run_killed_in_mid_step_is_recovered_by_another_worker(fleet, client, url):
    first = fleet.start(url)
    run = client.dispatch("held")
    fleet.until(run.id, "hold")
    first.kill()
    second = fleet.start(url)
    fleet.until(run.id, "hold", times=2)
    fleet.open(run.id)
    assert run.result(timeout=30) == [second.pid, second.pid]
    assert fleet.lines(run.id) == ["before", "hold", "hold", "open", "after"]


def freeze(process, run):
    while True:  # a process frozen inside a transaction would hold SQLite's lock, which is another test
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            return run.resume()
        except SendError:
            process.send_signal(signal.SIGCONT)


def test_a_worker_frozen_past_its_lease_writes_nothing_when_it_thaws(fleet, client, url):
    first = fleet.start(url)
    run = client.dispatch("held")
    fleet.until(run.id, "hold")
    freeze(first, run)
    second = fleet.start(url, lease=120)
    fleet.until(run.id, "hold", times=2)
    freeze(second, run)
    fleet.open(run.id)
    first.send_signal(signal.SIGCONT)
    assert client.dispatch("one").result(timeout=30) == first.pid  # so it has had its turn to write
    second.send_signal(signal.SIGCONT)
    run.result(timeout=30)
    steps = run.history().steps
    assert int(steps[1].output_json) == second.pid
    assert [fleet.lines(run.id).count(label) for label in ("before", "after")] == [1, 1]


def test_an_effect_is_not_fired_again_after_a_kill(fleet, client, url):
    first = fleet.start(url)
    run = client.dispatch("charge")
    fleet.until(run.id, "charged")
    first.kill()
    fleet.start(url)
    assert run.result(timeout=30) == 0
    assert fleet.lines(run.id) == ["charged", "recover"]


def test_sigterm_keeps_the_lease_until_the_step_ends_and_then_hands_the_run_on(fleet, client, url):
    first = fleet.start(url)
    run = client.dispatch("held")
    fleet.until(run.id, "hold")
    second = fleet.start(url)
    first.terminate()
    wait_for(lambda: client.dispatch("one").result(timeout=30) == second.pid, "the second worker")
    time.sleep(1.5 * LEASE)  # by when it would have the run, had the lease not been renewed
    assert first.poll() is None
    fleet.open(run.id)
    assert first.wait(timeout=30) == 0
    assert run.result(timeout=30) == [first.pid, second.pid]
    assert fleet.lines(run.id) == ["before", "hold", "open", "after"]


def test_a_step_that_blocks_the_loop_keeps_its_lease(fleet, client, url):
    fleet.start(url), fleet.start(url)
    run = client.dispatch("blocks-the-loop")
    run.result(timeout=30)
    assert fleet.lines(run.id) == ["block"]


def test_a_step_that_kills_every_worker_fails_its_run_in_the_end(fleet, client, url):
    run = client.dispatch("poison")
    worker = fleet.start(url, lease=0.5)
    while not run.status().state.finished:
        assert len(fleet.processes) < 20
        worker = worker if worker.poll() is None else fleet.start(url, lease=0.5)
        time.sleep(0.02)
    with pytest.raises(RunFailedError, match='Step "die" failed: WorkerCrashed'):
        run.result()
    assert fleet.lines(run.id) == ["reserve", *["die"] * 11, "release"]


def test_a_restart_of_redis_loses_no_run_and_puts_no_effect_in_doubt(fleet, tmp_path):
    with RedisServer(tmp_path / "redis") as server, Client(server.url) as client:
        fleet.start(server.url), fleet.start(server.url)
        run, later = client.dispatch("charge"), client.dispatch("one", delay=5)
        fleet.until(run.id, "charged")
        server.kill()
        with pytest.raises(SendError) as raised:
            client.dispatch("one")
        assert raised.value.retryable
        time.sleep(2 * LEASE)
        server.start()
        later.result(timeout=30)
        fleet.open(run.id)
        assert run.result(timeout=30) != 0
        assert fleet.lines(run.id) == ["charged", "open"]


def test_a_locked_database_delays_a_step_and_does_not_fail_it(fleet, tmp_path):
    with Client(url := f"sqlite:///{tmp_path}/runs.db") as client:
        worker = fleet.start(url)
        run = client.dispatch("held")
        fleet.until(run.id, "hold")
        with closing(sqlite3.connect(tmp_path / "runs.db", timeout=30, isolation_level=None)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            fleet.open(run.id)
            time.sleep(6)  # longer than the lease, and than one call's patience
            assert run.status().state is State.RUNNING
        assert run.result(timeout=30) == [worker.pid, worker.pid]
        assert fleet.lines(run.id) == ["before", "hold", "open", "after"]


def test_competing_schedulers_make_one_run_of_each_occurrence(fleet, client, url):
    for _ in range(3):
        fleet.start(url, mode="cron", lease=30)
    wait_for(lambda: len(list(client.runs(state="complete"))) >= 50, "the runs")
    times = [line.split()[1] for line in fleet.journal.read_text().splitlines()]
    assert 50 <= len(times) == len(set(times)) <= 52


async def test_a_one_shot_run_is_refused_while_its_process_lives_and_resumed_once_it_has_died(fleet, url, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(fleet.journal))
    first = fleet.start(url, mode="run")
    fleet.until("once", "hold")
    with pytest.raises(AlreadyClaimedError, match='run "once" of "held"'):
        await app.held.run(id="once", store=url)
    first.kill()
    first.wait()
    fleet.open("once")
    assert await app.held.run(id="once", store=url) == [os.getpid(), os.getpid()]
    assert fleet.lines("once") == ["before", "hold", "open", "hold", "after"]


def test_an_idle_worker_hears_of_a_dispatch_and_does_not_spin(fleet, client, url):
    def wake_ups():
        statuses = Path(f"/proc/{worker.pid}/task").glob("*/status")
        lines = [line for status in statuses for line in status.read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))

    worker = fleet.start(url, lease=30)
    client.dispatch("one").result(timeout=30)
    began, before = time.monotonic(), wake_ups()
    time.sleep(2)
    assert wake_ups() - before < 20 * (time.monotonic() - began)
    # Found only by its poll every 2 s, these would take 40 s.
    began = time.monotonic()
    for _ in range(20):
        client.dispatch("one").result(timeout=30)
    assert time.monotonic() - began < 30
