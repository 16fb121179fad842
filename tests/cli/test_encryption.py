"""The command on an encrypted store, through a rotation."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from flarestep.runtime import _key_use
from tests.encryption.app.worker import cards
from tests.encryption.deployments import NEW, OLD, VARIABLE, id_of

NUMBER = "4111111111111111"


@pytest.fixture(autouse=True)
def app(folder, monkeypatch):
    shutil.copy(cards.__file__, folder / "app.py")
    monkeypatch.setenv("FLARESTEP_URL", "sqlite:///runs.db")
    monkeypatch.setenv(VARIABLE, OLD)


def uses(cli, code=0):
    *keys, _ = cli("keys", "--json", code=code).records
    return {each["key"]: (each["live_runs"], each["ended_runs"], each["can_drop"]) for each in keys}


def test_a_new_key_is_all_that_it_prints(cli, monkeypatch):
    keys = [cli("keys", "new").out for _ in range(2)]
    monkeypatch.setenv(VARIABLE, ",".join(keys))
    assert cli("run", "echo", f'"{NUMBER}"').out.strip() == f'"{NUMBER}"'
    assert len(uses(cli)) == 2


def test_it_says_when_an_old_key_can_be_dropped(cli, monkeypatch):
    old, new = id_of(OLD), id_of(NEW)
    cli("run", "echo", '"done"', "--id", "ended")
    cli("send", "chat", "talk", "say", '"one"', "--or-start", "[]")
    monkeypatch.setenv(VARIABLE, f"{NEW},{OLD}")
    assert uses(cli) == {new: (0, 0, False), old: (1, 1, False)}

    cli("tick")  # the chat continues as new
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as database:
        database.execute("UPDATE flarestep_runs SET expires_at = 0 WHERE workflow = 'echo'")
    cli("tick")
    assert uses(cli) == {new: (1, 0, False), old: (0, 0, False)}  # some process may still be writing with it
    monkeypatch.setattr(_key_use, "_NOTED_EVERY", 0)
    assert uses(cli) == {new: (1, 0, False), old: (0, 0, True)}
    assert "It can be dropped." in cli("keys").out

    monkeypatch.setenv(VARIABLE, OLD)
    cli("send", "chat", "talk", "unread", '"late"')
    monkeypatch.setenv(VARIABLE, NEW)
    assert uses(cli, code=1)[old] == (1, 0, False)


def test_the_commands_read_with_the_key_and_name_it_when_it_is_missing(cli, monkeypatch):
    order = f'{{"seed": "", "card": "{NUMBER}"}}'
    cli("dispatch", "everything", order, "--id", "big", "--metadata", '{"card": ""}')
    cli("tick", "--blobs", "blobs")
    assert NUMBER in cli("show", "everything", "big").out
    assert cli("replay", "--blobs", "blobs", "--json").records[-1]["runs"] == 1

    for keys in (NEW, None):
        monkeypatch.setenv(VARIABLE, keys) if keys else monkeypatch.delenv(VARIABLE)
        missing = f"the key {id_of(OLD)}, which is missing from {VARIABLE}"
        assert "everything" in cli("list").out
        assert missing in cli("show", "everything", "big", code=4).err
        assert missing in cli("watch", "everything", "big", code=4).err
        assert missing in cli("replay", "--blobs", "blobs", code=1).out
        assert f"Missing: add it to {VARIABLE}." in cli("keys", code=1).out
    assert "this process has no key" in cli("dispatch", "echo", '""', code=4).err


def test_a_key_that_is_typed_in_the_wrong_place_is_not_repeated(cli):
    assert OLD[:40] not in cli("keys", OLD, code=2).err


def test_check_wants_the_secret_required_and_well_formed(cli, monkeypatch):
    def messages(code=0):
        findings = cli("check", "--json", code=code).records[0]["findings"]
        return [f"{each['level']}: {each['message']}" for each in findings if VARIABLE in each["message"]]

    monkeypatch.delenv(VARIABLE)
    cli("init", "shop")
    monkeypatch.chdir("shop")
    config, local = Path("wrangler.toml"), Path(".dev.vars")
    assert messages() == []
    local.write_text(f'{VARIABLE} = "{OLD}"\r\n')
    assert "would store data in clear" in messages()[0]
    config.write_text(config.read_text().replace('required = ["', f'required = ["{VARIABLE}", "'))
    assert messages() == []
    local.write_text(f"{VARIABLE}={OLD[1:]}")
    assert messages(code=1)[0].startswith("error: The keys in .dev.vars cannot be used. Key 1 of")
    local.write_text("")
    assert "is missing from .dev.vars" in messages()[0]
    config.write_text(f'{config.read_text()}\n[vars]\n{VARIABLE} = "{OLD}"\n')
    assert "is under vars" in messages(code=1)[0]
