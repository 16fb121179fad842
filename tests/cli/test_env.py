"""`--env` gives a self-hosted workflow the `ctx.env` that it has in a Worker."""

import pytest

APP = """
from types import SimpleNamespace

from flarestep import Registry, current_step, workflow

settings = SimpleNamespace(GREETING="Hello")


@workflow("greet")
async def greet(ctx):
    return await ctx.step("greet", lambda: current_step().env.GREETING)


registry = Registry([greet])
"""


@pytest.fixture(autouse=True)
def app(folder, monkeypatch):
    (folder / "app.py").write_text(APP)
    monkeypatch.setenv("FLARESTEP_URL", "sqlite:///runs.db")


def test_run_passes_it_on(cli):
    assert cli("run", "greet", "--env", "app:settings").out == '"Hello"\n'


def test_tick_passes_it_on(cli):
    cli("dispatch", "greet", "--id", "a")
    cli("tick", "--env", "app:settings")
    assert cli("result", "greet", "a", "--timeout", "1m").out == '"Hello"\n'


def test_an_installed_timer_is_given_its_name(cli):
    assert "--env app:settings" in cli("cron", "install", "--dry-run", "--env", "app:settings").out


@pytest.mark.parametrize("words", ["run greet", "worker", "tick", "serve --work", "cron install --dry-run"])
def test_a_wrong_name_starts_nothing(cli, folder, words):
    assert "has nothing named 'setings'" in cli(*words.split(), "--env", "app:setings", code=2).err
    assert not (folder / "runs.db").exists()
