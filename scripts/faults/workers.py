"""Worker processes that faults kill and freeze."""

import math
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from scripts.environment import ROOT
from scripts.faults.checker import Freeze

LEASE_SECONDS = 1.0
_WORKERS = 3


class Workers:
    """Each is started again when it has been killed, by a fault or by a run. It finds its release in `RELEASE`."""

    def __init__(self, log: Path, module: str, *arguments: str) -> None:
        self._command, self._log = [sys.executable, "-m", module, *arguments], log
        self.release = "1"
        self._canaries: dict[int, tuple[str, float]] = {}  # by worker, another release and until when
        self._draining: set[int] = set()
        self._processes = [self._start(self.release) for _ in range(_WORKERS)]
        self.freezes: list[Freeze] = []
        self._exit_codes: set[int] = set()
        self._is_closing = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise)
        self._supervisor.start()

    def _start(self, release: str) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._command, cwd=ROOT, stdout=log, stderr=log, env=os.environ | {"RELEASE": release}
            )

    def _supervise(self) -> None:
        while not self._is_closing.wait(0.02):
            for index, process in enumerate(self._processes):
                release, until = self._canaries.get(index, (self.release, math.inf))
                if time.monotonic() > until:
                    del self._canaries[index]
                    self._drain(process)
                elif (code := process.poll()) == -signal.SIGKILL or (
                    code in (0, -signal.SIGTERM) and process.pid in self._draining
                ):
                    self._processes[index] = self._start(release)
                elif code is not None:
                    self._exit_codes.add(code)

    def _drain(self, process: subprocess.Popen[bytes]) -> None:
        self._draining.add(process.pid)
        process.terminate()

    def deploy(self, chance: random.Random) -> None:
        """One worker gets the next release now, and each of the others when it is next killed."""
        self.release = str(int(self.release) + 1)
        self._drain(chance.choice(self._processes))

    def deploy_a_mistake(self, chance: random.Random) -> None:
        """One worker gets it, and is then rolled back."""
        release, seconds = f"{self.release} bad", chance.uniform(4, 6)
        self._canaries[index := chance.randrange(_WORKERS)] = release, time.monotonic() + seconds
        self._drain(self._processes[index])

    def kill(self, chance: random.Random) -> None:
        chance.choice(self._processes).kill()

    def freeze(self, chance: random.Random) -> None:
        process, began = chance.choice(self._processes), time.time()
        process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS * chance.uniform(1.2, 2))
        process.send_signal(signal.SIGCONT)
        self.freezes.append(Freeze(process.pid, began, time.time()))

    def close(self) -> None:
        self._is_closing.set()
        self._supervisor.join()
        for process in self._processes:
            process.kill()
            process.wait()
        if self._exit_codes:
            raise RuntimeError(f"A worker exited by itself, with {self._exit_codes}:\n{self._log.read_text()[-3000:]}")
