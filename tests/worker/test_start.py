"""What is done at a Worker's import, so that no run has to do it."""

import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from flarestep import Context, workflow
from flarestep.cloudflare import bytecode
from flarestep.core.define._functions import prepare_steps
from flarestep.core.values import _signatures


class Receipt(BaseModel):
    number: int


async def charge() -> list[Receipt]: ...


def open_connection() -> "NoSuchType": ...  # noqa: F821


async def pay(ctx: Context) -> None:
    open_connection()
    await ctx.step("charge", charge)


@workflow("order")
async def order(ctx: Context) -> None:
    await pay(ctx)


def test_the_validators_of_steps_are_built_ahead_and_other_functions_do_no_harm():
    assert charge not in _signatures._bodies
    prepare_steps(order)
    assert _signatures._bodies[charge].codec.decode('[{"number":1}]') == [Receipt(number=1)]


def test_every_dependency_gets_bytecode_while_the_upload_has_room(tmp_path, monkeypatch, capsys):
    sources = {
        "flarestep/core/run.py": "a = 1",
        "flarestep/cli/main.py": "a = 1",
        "six.py": "a = 1",
        "shop/deep/er.py": "a = 1",
        "shop/template.py": "{{ no Python }}",
        "shop/tests/test_it.py": "a = 1",
        "huge/data.py": f"a = {'x' * 50_000!r}",
    }
    for name, source in sources.items():
        (path := tmp_path / "python_modules" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)

    def compiled():
        return {file.name.partition(".")[0] for file in Path().rglob("*.pyc")}

    monkeypatch.chdir(tmp_path)
    assert subprocess.check_output([sys.executable, bytecode.__file__], stderr=subprocess.STDOUT) == b""
    assert compiled() == {"run", "six", "er", "data"}
    monkeypatch.setattr(bytecode, "_ROOM", 80_000)
    bytecode._compile_vendored()
    assert (compiled(), "bytecode of huge" in capsys.readouterr().out) == ({"run", "six", "er"}, True)
