"""Charges against a loopback provider that allows 20 calls a second, while workers are killed."""

import argparse
import asyncio
import json
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from flarestep import Client, Run, Runtime, SendError, State
from scripts.benchmarks.charges.worker.charges_app import pay, registry
from scripts.benchmarks.harness._stores import fresh_store
from scripts.environment import ROOT
from scripts.workerd import LocalWorker

_RATE = 20
_WORKERS = 3
_TOKEN = "a-token-for-the-benchmark"


class Provider(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, has_rate: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.charges: Counter[str] = Counter()
        self.times: list[float] = []
        self.refusals = self.most_at_once = 0
        self._has_rate = has_rate
        self._open: Counter[str] = Counter()
        self._recent: deque[float] = deque(maxlen=_RATE)
        self._lock = threading.Lock()

    def work_on(self, account: str) -> None:
        with self._lock:
            self._open[account] += 1
            self.most_at_once = max(self.most_at_once, self._open[account])
        time.sleep(0 if self._has_rate else 0.1)
        with self._lock:
            self._open[account] -= 1

    def answer(self, method: str, path: str) -> int:
        with self._lock:
            now = time.monotonic()
            if self._has_rate and len(self._recent) == _RATE and now - self._recent[0] < 1:
                self.refusals += 1
                return 429
            self._recent.append(now)
            if method == "POST":
                self.charges[path] += 1
                self.times.append(now)
            return 200 if path in self.charges else 404


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_GET(self) -> None:
        self.server.work_on(self.path.split("/")[1])
        self.send_response(self.server.answer(self.command, self.path))
        self.end_headers()

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, *_: object) -> None:
        pass


def _start(backend: str, stack: ExitStack) -> tuple[Client, Callable[[], None]]:
    """A client, and what kills a worker and starts another."""
    if backend == "workerd":
        config = Path(__file__).with_name("charges") / "wrangler.toml"
        worker = stack.enter_context(LocalWorker(config, variables={"FLARESTEP_TOKEN": _TOKEN}))

        def restart() -> None:
            worker.kill()
            worker.start()

        return stack.enter_context(Client(worker.url, token=_TOKEN)), restart
    url = stack.enter_context(fresh_store(backend))
    processes: deque[subprocess.Popen[bytes]] = deque()

    def add() -> None:
        processes.append(process := subprocess.Popen([sys.executable, "-m", __spec__.name, "--serve", url], cwd=ROOT))
        stack.callback(process.wait)
        stack.callback(process.kill)

    def replace() -> None:
        processes.popleft().kill()
        add()

    for _ in range(_WORKERS):
        add()
    return stack.enter_context(Client(url)), replace


def _wake(runs: list[Run[None]], charged: set[str]) -> None:
    """The local engine resumes a run only for an event. Those that have charged hold up nobody, so they come last."""
    for run in sorted(runs, key=lambda run: run.id in charged):
        with suppress(SendError):
            run.send_event("wake")


def measure(backend: str, count: int, kills: int, limit: str) -> dict[str, float]:
    with ExitStack() as stack:
        provider = stack.enter_context(Provider(has_rate=limit != "concurrency"))
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        stack.callback(provider.shutdown)
        client, kill = _start(backend, stack)
        runs = client.dispatch_many(
            pay, [(f"http://127.0.0.1:{provider.server_port}/{n % 5}", limit) for n in range(count)]
        )
        deadline = time.monotonic() + 300 + count

        def await_charges(number: int) -> None:
            while len(provider.charges) < number and time.monotonic() < deadline:
                time.sleep(0.05)

        restarting = waking = 0.0
        for number in range(1, kills + 1):
            await_charges(count * number // (kills + 1))
            killed_at = time.monotonic()
            kill()
            restarting += (started_at := time.monotonic()) - killed_at
            if backend == "workerd":
                _wake(runs, {path.rpartition("/")[2] for path in list(provider.charges)})
            waking += time.monotonic() - started_at
        await_charges(count)
        unfinished = 0
        for run in runs:
            while not (status := run.status()).settled and time.monotonic() < deadline:
                time.sleep(0.05)
            unfinished += status.state is not State.COMPLETE
        return {
            "seconds from the first charge to the last": round(provider.times[-1] - provider.times[0], 2),
            "of those, restarting": round(restarting, 2),
            "of those, sending every run an event to wake it": round(waking, 2),
            "most calls at once for a key": provider.most_at_once,
            "429s": provider.refusals,
            "repeated charges": provider.charges.total() - len(provider.charges),
            "runs not complete": unfinished,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", choices=["sqlite", "redis", "postgres", "workerd"], default="sqlite")
    parser.add_argument("--charges", type=int, default=400)
    parser.add_argument("--kills", type=int, default=2)
    parser.add_argument("--limit", choices=["rate", "none", "concurrency"], default="rate")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        asyncio.run(Runtime(registry, options.serve, lease=2).serve())
    else:
        print(json.dumps(measure(options.backend, options.charges, options.kills, options.limit)))


if __name__ == "__main__":
    main()
