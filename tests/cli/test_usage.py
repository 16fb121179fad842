import json
import re
import subprocess
import sys

import pytest

from flarestep.cli._exits import ExitCode
from flarestep.cli._main import _COMMANDS
from scripts.environment import ROOT
from scripts.servers.ports import free_port

PAGE = (ROOT / "docs/command.md").read_text()


def test_help_loads_nothing_slow():
    script = "import sys; from flarestep.cli import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in result.stdout for name in _COMMANDS)
    slow = ("pydantic", "rich", "httpx", "asyncio", "sqlite3", "flarestep.core", "flarestep.client")
    assert [name for name in result.stderr.split() if name.startswith(slow)] == []


@pytest.mark.parametrize("name", _COMMANDS)
def test_each_command_has_help_and_is_documented(cli, name):
    assert _COMMANDS[name][1] in cli(name, "--help").out
    assert f"`{name}`" in PAGE


def test_each_exit_code_is_documented():
    assert re.findall(r"^\| (\d+) \|", PAGE, re.MULTILINE) == [str(code.value) for code in ExitCode]


def test_version(cli):
    assert re.fullmatch(r"flarestep \d\S+\n", cli("--version").out)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["list", "--url", ""], 2, "FLARESTEP_URL"),
        (["list", "--url", "runs.db"], 2, "sqlite:///file"),
        (["list", "--url", "@absent"], 2, "absent: No such file"),
        (["list", "--url", "sqlite:///app.py"], 2, "not a SQLite database"),
        (["list", "--since", "last tuesday"], 2, "a duration before now"),
        (["dispatch", "ecko"], 3, 'Did you mean "echo"'),
        (["dispatch", "echo", "{a: 1}"], 2, "Quote it for the shell"),
        (["dispatch", "echo", "x" * 5000], 2, "not JSON"),
        (["dispatch", "echo", "NaN"], 2, "not JSON"),
        (["dispatch", "echo", "app.py"], 2, "write @app.py"),
        (["dispatch", "echo", "@."], 2, "Is a directory"),
        (["dispatch", "shop/order", "{}"], 2, "number: Field required"),
        (["dispatch", "echo", "--id", "a", "--key", "b"], 2, "Both --id and --key"),
        (["dispatch", "echo", "--id", "a b"], 2, "any text as --key"),
        (["dispatch", "echo", "--at", "2027-01-01T09:00"], 2, "Add an offset"),
        (["dispatch", "echo", "--timeout", "soon"], 2, "not a duration"),
        (["dispatch", "echo", "--batch", "b"], 2, "only with --lines"),
        (["dispatch", "echo", "--lines", "f", "--id", "a"], 2, "--id is for one run"),
        (["dispatch", "echo", "--url", "memory://"], 4, "ends with this command"),
        (["resolve", "pay", "p", "charge"], 2, "either --done RESULT or --not-done"),
        (["run", "echo", "--app", "absent"], 2, "no module 'absent'"),
        (["run", "echo", "--app", "stagin/app.py"], 2, "no file stagin/app.py"),
        (["run", "echo", "--app", "app:other"], 2, "Did you mean --app app:registry"),
        (["run", "echo", "--app", ".app"], 2, "not a module's name"),
        (["worker", "--concurrency", "0"], 2, "from 1 up"),
        (["serve", "--lease", "5s"], 2, "only with --work"),
        (["lsit"], 2, "No such command"),
    ],
)
def test_a_mistake_gets_a_remedy_and_starts_nothing(cli, shop, folder, words, code, message):
    outcome = cli(*words, code=code)
    assert message in outcome.err
    assert "Traceback" not in outcome.err
    assert (outcome.out, (folder / "runs.db").exists()) == ("", False)


def test_a_mistyped_database_is_not_created(cli, folder):
    assert str(folder / "rusn.db") in cli("list", "--url", "sqlite:///rusn.db", code=3).err
    assert list(folder.iterdir()) == []


def test_an_error_is_json_when_asked(cli, shop):
    error = json.loads(cli("dispatch", "ecko", "--json", code=3).err)
    assert (error["error"], error["exit_code"]) == ("NotFoundError", 3)


def test_an_app_that_fails_to_import_is_located(cli, folder):
    (folder / "app.py").write_text("import flarestep\n\nimport stripe_not_installed\n")
    error = cli("cron", code=2).err
    assert "app.py, line 3: ModuleNotFoundError: No module named 'stripe_not_installed'" in error


@pytest.mark.parametrize(
    "app", ["flows/shop.py", "flows/shop", "flows/shop.py:registry", "flows.shop", "flows.shop:echo"]
)
def test_ways_to_name_the_app(cli, shop, folder, monkeypatch, app):
    (folder / "flows").mkdir()
    (folder / "flows/__init__.py").touch()
    (folder / "app.py").rename(folder / "flows/shop.py")
    monkeypatch.setenv("FLARESTEP_APP", app)
    assert cli("run", "echo", "7").out == "7\n"


def test_dispatch_leaves_another_programs_app_alone(cli, folder):
    (folder / "app.py").write_text("raise RuntimeError('imported')")
    assert cli("dispatch", "anything", "--id", "a", "--url", "sqlite:///runs.db").out == "a\n"


@pytest.mark.parametrize("password", ["hunter22", "hunter22@x", "hunter22/x", "hunter22#x", "hunter22?x", "[hunter22"])
def test_a_password_is_never_printed(cli, shop, password):
    url = f"redis://user:{password}@127.0.0.1:{free_port()}/0"
    is_well_formed = password in ("hunter22", "hunter22@x")
    outcomes = [
        cli("list", url, code=2),
        cli("list", "--url", url, code=5 if is_well_formed else 2),
        cli("list", "--url", url.replace("redis", "https"), code=2),
        cli("cron", "install", "--dry-run", "--url", url, code=2),
    ]
    assert "hunter22" not in repr(outcomes)


def test_a_token_is_never_printed(cli, shop, monkeypatch):
    monkeypatch.setenv("FLARESTEP_TOKEN", "secret-token")
    assert "secret-token" not in repr([cli("list", "secret-token", code=2), cli("run", "secret-token", code=3)])


def test_output_is_utf_8_whatever_the_locale(shop, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "flarestep", "run", "echo", json.dumps("Zoë")]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stdout) == (0, '"Zoë"\n'), done.stderr


def test_text_is_neither_markup_nor_an_escape(cli, shop):
    text = "[bold]x[/nothing] :smile: \x1b]0;title\x07 \x9b2J \u202e\r"
    shown = r"[bold]x[/nothing] :smile: \u001b]0;title\u0007 \u009b2J \u202e"
    outcomes = [
        cli("run", "fragile", json.dumps(text), "--id", "f", code=1),
        cli("show", "fragile", "f", "--full"),
        cli("run", "shop/order", json.dumps({"number": 1, "note": text})),
        echoed := cli("run", "echo", json.dumps(text)),
    ]
    assert all(shown in outcome.out + outcome.err for outcome in outcomes)
    for outcome in [*outcomes, cli("list"), cli("list", "--json")]:
        assert not re.search("[\x07\x1b\x9b\u202e\r]", outcome.out + outcome.err)
    assert json.loads(echoed.out) == text
