"""The conformance suite's backends, able to swap one release of `releases.py` for the other under live runs."""

import asyncio
import importlib.util
import re
import shutil
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from flarestep import Runtime, SendError
from scripts.workerd import LocalWorker
from tests.conformance import backends
from tests.conftest import CONFORMANCE_APP

OLD, NEW = False, True


def source_of(release):
    text = Path(__file__).with_name("releases.py").read_text().replace("NEW = False\n", "")
    return re.sub(r"\bNEW\b", str(release), text)


def load(release, folder):
    (file := folder / "releases.py").write_text(source_of(release))
    sys.modules["releases"] = module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("releases", file)
    )
    exec(compile(file.read_text(), file, "exec"), vars(module))  # the loader's cache would go stale
    return module.registry


class Fake(backends.Fake):
    @classmethod
    @asynccontextmanager
    async def deployed(cls, folder, monkeypatch):
        monkeypatch.setattr(backends._Routed, "registry", load(OLD, folder))
        async with cls.open() as backend:
            backend.folder = folder
            yield backend

    async def deploy(self, release):
        backends._Routed.registry = load(release, self.folder)
        await self.crash()


class SelfHosted(backends.SelfHosted):
    release = OLD

    def serve(self):
        self.runtimes = [Runtime(load(self.release, self.folder), self.url, env=self.env)]
        self.serving = [asyncio.create_task(self.runtimes[0].serve())]

    async def deploy(self, release):
        await self.runtimes[0].aclose()
        self.release = release
        self.serve()


def project(release, folder):
    """The conformance Worker, with a release in the place of its workflows."""
    cases, app = folder / str(release) / "worker/cases", CONFORMANCE_APP.parent
    cases.mkdir(parents=True, exist_ok=True)
    (cases / "__init__.py").write_text(source_of(release))
    for name in ("wrangler.toml", "worker/entry.py", "worker/cases/journal.py"):
        shutil.copy(app / name, cases.parents[1] / name)
    (cases / "alerts.py").write_text("ALERTS = {}\n")
    return cases.parents[1] / "wrangler.toml"


async def together_on_workerd(scenarios, folder):
    """Run them side by side, so that each real redeploy serves them all. Returns the error of each, or None."""
    waiting, running = [], set(scenarios)

    def redeploy(release):
        server.kill()
        server.deploy(project(release, folder))
        server.start()

    async def redeploy_if_all_wait():
        if waiting and len(waiting) == len(running):
            ((release,), turns) = {release for release, _ in waiting}, [turn for _, turn in waiting]
            waiting.clear()
            await asyncio.to_thread(redeploy, release)
            for turn in turns:
                turn.set()

    class Worker(backends.Worker):
        async def deploy(self, release):
            waiting.append((release, turn := asyncio.Event()))
            await redeploy_if_all_wait()
            await turn.wait()
            for run in self.runs:  # after a restart the local engine leaves an instance alone until it gets an event
                with suppress(SendError):
                    await run.send_event("wake")

    async def play(name):
        try:
            async with Worker.open(server.url, backends.TOKEN, server) as backend:
                await scenarios[name](backend)
        finally:
            running.remove(name)
            await redeploy_if_all_wait()

    with LocalWorker(project(OLD, folder), variables={"FLARESTEP_TOKEN": backends.TOKEN}) as server:
        return dict(zip(scenarios, await asyncio.gather(*map(play, scenarios), return_exceptions=True), strict=True))
