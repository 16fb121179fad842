"""The package works once it is installed outside the checkout. `python -m scripts.installs` tries each extra too."""

import subprocess
import tomllib

import pytest

from scripts.environment import ROOT
from scripts.installs.fresh import built_wheel, git_url, install
from scripts.installs.uses import USES

USER_SCRIPT = """
import asyncio
import sys
from decimal import Decimal
from pathlib import Path

import flarestep
from flarestep import Context, Registry, workflow
from flarestep.testing import FakeWorkflowBinding

package = Path(flarestep.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").is_file()


def double(amount: Decimal) -> Decimal:
    print("doubling", amount)
    return amount * 2


@workflow("double")
async def doubling(ctx: Context, amount: Decimal) -> Decimal:
    await ctx.sleep("pause", 0.01)
    return await ctx.step("double", double, amount)


async def main():
    for _ in range(2):
        print("SQLite:", repr(await doubling.run(Decimal("1.10"), id="same", store="sqlite:///runs.db")))
    async with FakeWorkflowBinding(Registry([doubling])) as binding:
        run = await binding.client.dispatch(doubling, Decimal("3.30"))
        print("fake:", repr(await run.result(timeout=60)))


asyncio.run(main())
"""


@pytest.mark.parametrize("distribute", [built_wheel, git_url])
def test_a_users_script_runs_in_a_fresh_environment(distribute, tmp_path):
    python = install(tmp_path / "venv", distribute(tmp_path / "clone"))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "main.py").write_text(USER_SCRIPT)

    result = subprocess.run([python, "-I", "main.py"], cwd=elsewhere, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "doubling 1.10",
        "SQLite: Decimal('2.20')",
        "SQLite: Decimal('2.20')",
        "doubling 3.30",
        "fake: Decimal('6.60')",
    ]


def test_the_script_has_a_use_for_every_extra():
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]) == set(USES)
