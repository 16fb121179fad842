"""One worker process of a fault run: `serve.py FOLDER URL LEASE SABOTAGE`."""

import asyncio
import dataclasses
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from flarestep import Runtime
from flarestep.core.calls import _permits
from flarestep.core.replay.journal import _frontier
from flarestep.runtime._blob_stores import FolderBlobs
from flarestep.runtime.execution import _engine
from flarestep.runtime.stores.sql import _leases as _sqlite_leases
from flarestep.runtime.stores.sql import _rows as _sqlite_rows
from scripts.faults.witness import Log
from scripts.faults.worker import faults_app


class FileWitness(faults_app.Witness):
    def __init__(self, log: Log) -> None:
        self._log = log

    async def say(self, *words: object) -> None:
        self._log.write(" ".join(map(str, words)))

    async def has_fired(self, run: str, step: str) -> bool:
        return self._log.has_fired(run, step)

    async def release(self) -> str:
        return os.environ["RELEASE"]


class FailingBlobs(FolderBlobs):
    """Out of reach until the time that the file `blobs-down` was last set to."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "blobs")
        self._outage = folder / "blobs-down"

    async def _check(self) -> None:
        with suppress(FileNotFoundError):
            if time.time() < self._outage.stat().st_mtime:
                await faults_app.say("refusal", "blobs")
                raise ConnectionError("The blob store is down.")

    async def put(self, key: str, text: str) -> None:
        await self._check()
        await super().put(key, text)

    async def get(self, key: str) -> str:
        await self._check()
        return await super().get(key)


async def serve(folder: Path, url: str, lease: float) -> None:
    """Children are kept for no time, so that each pruning finds some whose parents still need them."""
    parents = Runtime([faults_app.mixed], url, lease=lease, concurrency=40, blobs=FailingBlobs(folder))
    children = Runtime([faults_app.child, faults_app.in_turn], url, lease=lease, concurrency=10, retention=0)

    async def serve_parents() -> None:
        await parents.serve()  # which is the one that hears SIGTERM
        children.stop()

    await asyncio.gather(serve_parents(), children.serve())


def install_release(folder: Path) -> None:
    """A worker knows its build by its source files, so each release has one of its own."""
    (source := folder / "releases" / str(os.getpid())).mkdir(parents=True, exist_ok=True)
    (source / "release.py").write_text(f"RELEASE = {os.environ['RELEASE']!r}\n")
    sys.path.append(str(source))


def sabotage(what: str) -> None:
    """Take a protection out, to show that the checker notices."""
    leases: Any = _sqlite_leases
    engine: Any = _engine.StoreEngine
    if what == "fencing":
        leases._held = lambda db, lease: _sqlite_rows.find(db, lease.id)
    elif what == "claims":
        do = engine.do
        engine.do = lambda self, call, *kind: do(self, dataclasses.replace(call, claim=None, undo=None), *kind)
    elif what == "frontier":
        frontier: Any = _frontier.Frontier
        frontier._expected = lambda *_: None
    elif what == "limits":
        permit: Any = _permits.Permit
        permit.take = lambda *_, **__: asyncio.sleep(0)


if __name__ == "__main__":
    folder, url, lease, what = sys.argv[1:]
    faults_app.use(FileWitness(Log(Path(folder))))
    install_release(Path(folder))
    sabotage(what)
    asyncio.run(serve(Path(folder), url, float(lease)))
