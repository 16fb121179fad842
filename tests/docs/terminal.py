"""Plays the walkthrough that is named on the command line, in the current folder.

Each command runs in a fork of this process, so that it starts as clean as in a shell but finds the library imported.
"""

import os
import re
import runpy
import shlex
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path

import pytest

from flarestep import Client, Runtime  # noqa: F401
from flarestep.cli import main as flarestep
from tests.docs.pages import BLOCK, FILE_NAME

COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
DEV_URL = "http://localhost:8787"


class Terminal:
    def __init__(self, servers: ExitStack) -> None:
        self._servers = servers
        self._dev_url = DEV_URL

    def play(self, page: Path) -> None:
        for language, block in BLOCK.findall(page.read_text()):
            if language == "python":
                Path(FILE_NAME.match(block)[1]).write_text(block)
            elif language == "console":
                for line, shown in COMMAND.findall(block):
                    self._enter(line, shown)

    def _enter(self, line: str, shown: str) -> None:
        match shlex.split(line.replace(DEV_URL, self._dev_url), comments=True):
            case ["cd", folder]:
                os.chdir(folder)
            case ["export", setting]:
                os.environ.update([setting.split("=", 1)])
            case ["uv", "run", "pywrangler", "dev"]:
                self._serve_on_workerd()
            case ["uv", "run", "--env-file", file, *words]:
                check(line, shown, *run(words, read_variables(file)))
            case ["uv", "run", *words] | ["uvx", "--from", _, *words] | [*words]:
                check(line, shown, *run(words, {}))

    def _serve_on_workerd(self) -> None:
        from scripts.workerd import LocalWorker

        worker = LocalWorker(Path("wrangler.toml").absolute(), variables=read_variables(".dev.vars"))
        self._dev_url = self._servers.enter_context(worker).url


def read_variables(file: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in Path(file).read_text().split())


def run(words: list[str], variables: dict[str, str]) -> tuple[int, str]:
    with tempfile.TemporaryFile("w+") as output:
        if (child := os.fork()) == 0:
            code = 1
            try:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(output.fileno(), stream.fileno())
                os.environ.update(variables)
                code = execute(words)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return code, output.read()


def execute(words: list[str]) -> int:
    match words:
        case ["flarestep", *arguments]:
            return flarestep(arguments)
        case ["pytest", *arguments]:
            return pytest.main(arguments)
        case ["python", script]:
            sys.path.insert(0, "")
            runpy.run_path(script, run_name="__main__")
            return 0
    raise ValueError(f"A walkthrough cannot run {shlex.join(words)}")


def check(line: str, shown: str, code: int, output: str) -> None:
    expected_code = int(stated[1]) if (stated := re.search(r"# exits with (\d+)", line)) else 0
    pattern = ".*?".join(re.escape(" ".join(part.split())) for part in re.split(r"…|\n", shown) if part.strip())
    if code != expected_code or not re.search(pattern, " ".join(output.split())):
        raise AssertionError(f"$ {line}\nThe page shows:\n{shown}\nIt exited with {code}, and printed:\n{output}")
    print(f"$ {line}\n{output}")


if __name__ == "__main__":
    with ExitStack() as stack:
        Terminal(stack).play(Path(sys.argv[1]))
