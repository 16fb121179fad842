"""How long an import and the command's help take, each in a fresh process with bytecode, and a Worker's import."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks.harness._install import peers_python
from scripts.benchmarks.harness._measure import Figures, check, medians
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._processes import COMMAND, output_of
from scripts.benchmarks.harness._report import Cell, Table, Target, targets_table
from scripts.benchmarks.worker import import_millis
from scripts.workerd import LocalWorker

_OURS = ["import flarestep", "from flarestep import workflow, Client, Runtime"]
_PEER = "import dbos"
_HELP = "flarestep --help"
_WITH_FASTAPI = "A new project that adds FastAPI"
_ROUTES = """
from fastapi import FastAPI
from workers import asgi

api = FastAPI()


@api.post("/people")
async def greet(person: Person) -> Person:
    return person
"""
_WITHOUT_FLARESTEP = """
from pydantic import BaseModel
from workers import DurableObject, Response, WorkerEntrypoint, WorkflowEntrypoint


class Person(BaseModel):
    name: str


class Workflows(WorkflowEntrypoint):
    async def run(self, event, step): ...


class Coordinator(DurableObject): ...


class Default(WorkerEntrypoint):
    async def fetch(self, request):
        return Response("ok")
"""


def tables(options: Options) -> Iterator[Table]:
    got = medians([_round() for _ in range(1 + options.rounds_or(9))][1:])  # The first round writes the bytecode.
    rows: list[list[Cell]] = [[f"`{name}`", millis, millis / got[_PEER]] for name, millis in got.items()]
    note = "The package loads its exports on first use. The command's time includes the interpreter's start."
    yield Table("Start-up", ["What", "ms", "Ratio to DBOS"], rows, note)
    imports = [Target(f"`{name}` / `{_PEER}`", got[name] / got[_PEER], "at most", 0.5) for name in _OURS]
    on_workerd = _worker_imports(options.rounds_or(5))
    note = "Each has the settings that `flarestep init` writes, so its dependencies come as bytecode."
    yield Table("Import on workerd", ["Worker", "ms"], [[*row] for row in on_workerd.items()], note)
    others = [
        Target(f"`{_HELP}`, ms", got[_HELP], "under", 300),
        Target(f"{_WITH_FASTAPI}, ms", on_workerd[_WITH_FASTAPI], "under", 900),
    ]
    yield targets_table("Targets at start-up", imports + others)


def _worker_imports(rounds: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        _output(COMMAND, "init", project := Path(folder, "shop"))
        entry = project / "src/entry.py"
        sources = {
            "A new project": entry.read_text(),
            _WITH_FASTAPI: f"{entry.read_text()}\nfrom app import Person\n{_ROUTES}",
            "The same routes without flarestep": _WITHOUT_FLARESTEP + _ROUTES,
        }
        figures = {}
        for name, source in sources.items():
            entry.write_text(source)
            worker = LocalWorker(project / "wrangler.toml", requirements=["fastapi"], shortcuts=False)
            figures[name] = import_millis(worker, rounds)
        return figures


def _round() -> Figures:
    figures = {statement: _import_millis(sys.executable, statement) for statement in _OURS}
    return figures | {_PEER: _import_millis(peers_python(), _PEER), _HELP: _help_millis()}


def _output(*command: str | Path) -> str:
    return output_of(*command, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})


def _import_millis(python: str | Path, statement: str) -> float:
    program = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return 1000 * float(_output(python, "-c", program))


def _help_millis() -> float:
    began = time.perf_counter()
    check("dispatch" in _output(COMMAND, "--help"), True, "Looking for a subcommand in the help")
    return 1000 * (time.perf_counter() - began)
