"""The verbs on SQLite and Redis, and the commands that execute runs."""

import json
import os
import re
import shlex
import signal
import socket
import sys

import pytest

from scripts.servers.ports import LOOPBACK, free_port, is_listening
from tests.support import wait_for

ORDER = '{"number": 7}'


def state(cli, workflow, run_id):
    return cli("show", workflow, run_id, "--json").records[0]["state"]


def test_a_repeated_dispatch_starts_nothing(cli, store, journal):
    first, second = (cli("dispatch", "shop/order", ORDER, "--key", "a key", "--json").records[0] for _ in range(2))
    assert (first["created"], second) == (True, first | {"created": False})
    assert "flarestep worker" in cli("show", "shop/order", first["id"]).out
    assert "it is queued" in cli("result", "shop/order", first["id"], "--timeout", "0", code=7).err
    cli("tick")
    assert cli("result", "shop/order", first["id"]).out == "7\n"
    assert journal().count("packed 7") == 1


def test_run_resumes_by_id_without_its_payload(cli, store, journal):
    cli("run", "approval", ORDER, "--id", "a", "--no-wait", code=7)
    assert "approve times out at" in cli("show", "approval", "a").out
    cli("send", "approval", "a", "approve", '{"by": "finance", "big": 9007199254740993}')
    assert json.loads(cli("run", "approval", "--id", "a").out) == {"by": "finance", "big": 2**53 + 1}
    assert journal() == ["reserved"]


def test_pause_resume_and_cancel(cli, store, journal):
    cli("run", "approval", ORDER, "--id", "a", "--no-wait", code=7)
    cli("pause", "approval", "a")
    assert state(cli, "approval", "a") == "paused"
    assert cli("resume", "approval", "a", "--json").records == [
        {"workflow": "approval", "id": "a", "action": "resume", "was": "paused", "effect": "resumed"}
    ]
    assert state(cli, "approval", "a") != "paused"
    cli("cancel", "approval", "a")
    cli("tick")
    assert "was cancelled" in cli("result", "approval", "a", code=1).err
    assert "released" in journal()
    assert "has ended" in cli("pause", "approval", "a", code=4).err
    assert "There is no run" in cli("pause", "approval", "b", code=3).err


def test_a_failure_is_shown_and_retried(cli, store, folder, journal):
    assert "flarestep show fragile f" in cli("run", "fragile", '"no route"', "--id", "f", code=1).err
    shown = cli("show", "fragile", "f").out
    assert re.search(r"^pack +step +complete +1 .*^rest +sleep +complete .*^ship +step +failed +2 ", shown, re.M | re.S)
    assert "ship: ConnectionError: no route" in shown
    assert "Traceback" not in shown
    assert "raise ConnectionError(reason)" in cli("show", "fragile", "f", "--full").out
    assert re.search(r"^failed +fragile +f .*no route", cli("list", "--state", "Failed").out, re.M)
    (folder / "mended").touch()
    cli("retry", "fragile", "f")
    assert cli("run", "fragile", "--id", "f").out == '"shipped"\n'
    assert journal() == ["packed"]
    cli("restart", "fragile", "f")
    cli("run", "fragile", "--id", "f")
    assert journal() == ["packed", "packed"]


@pytest.mark.parametrize(("choice", "result", "charges"), [(0, "by hand", 1), (1, "second receipt", 2)])
def test_the_remedy_for_a_blocked_step_can_be_copied(cli, store, journal, monkeypatch, choice, result, charges):
    url = os.environ["FLARESTEP_URL"]
    monkeypatch.setenv("FLARESTEP_URL", "sqlite:///another.db")
    cli("run", "pay", "--id", "p", "--url", url, code=6)
    assert "--repeat-effects" in cli("restart", "pay", "p", "--url", url, code=4).err
    remedy = re.findall(r"^  flarestep (.*)", cli("show", "pay", "p", "--url", url).out, re.M)[choice]
    remedy = remedy.replace("RESULT_JSON", """'"by hand"'""")
    assert "attempt 1, not 2" in cli(*shlex.split(remedy.replace("--attempt 1", "--attempt 2")), code=4).err
    cli(*shlex.split(remedy))
    assert cli("run", "pay", "--id", "p", "--url", url, "--json").records[0]["output"] == result
    assert journal() == ["charged"] * charges


def test_list_filters_and_pages(cli, store, folder):
    (folder / "many").write_text("".join(f"{number}\n" for number in range(130)))
    cli("dispatch", "echo", "--lines", "many")
    cli("dispatch", "shop/order", ORDER, "--id", "later", "--delay", "1h")
    assert len(cli("list", "--limit", "0", "--json").records) == 131
    assert [run["id"] for run in cli("list", "--workflow", "shop/order", "--json").records] == ["later"]
    assert [run["id"] for run in cli("list", "--state", "scheduled", "--since", "1h ago", "--json").records] == [
        "later"
    ]
    assert cli("list", "--until", "2020-01-01T00:00Z").err == "No runs match.\n"
    listed = cli("list")
    assert (len(listed.out.splitlines()), "--limit 0" in listed.err) == (51, True)


def test_tick_fires_a_schedule_once(cli, store, journal):
    (outcome,) = cli("tick", "--json").records
    assert ([run["workflow"] for run in outcome["scheduled"]], outcome["executed"]) == (["report"], 1)
    assert cli("tick", "--quiet")[1:] == ("", "")
    assert journal() == ["reported"]


def test_a_payload_from_a_file_or_a_pipe(cli, shop, folder, spawn):
    (folder / "payload.json").write_bytes('\ufeff{\r\n  "name": "Zoë"\r\n}\r\n'.encode())
    assert json.loads(cli("run", "echo", "@payload.json", "--url", "memory://").out) == {"name": "Zoë"}
    assert spawn("run", "echo", "-").communicate("[1]")[0].split() == ["[", "1", "]"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_worker_finishes_its_step(cli, shop, folder, journal, spawn, stop):
    worker = spawn("worker")
    assert cli("dispatch", "shop/order", ORDER, "--wait").out == "7\n"
    cli("dispatch", "slow")
    wait_for(lambda: "entered" in journal(), "the step to begin")
    worker.send_signal(stop)
    (folder / "gate").touch()
    assert worker.wait() == 0
    assert "left" in journal()
    assert re.search(r"info shop/order \S+: Packed", worker.stderr.read())


def test_serve_shows_a_new_token_once_and_takes_every_verb(cli, shop, spawn, monkeypatch):
    port = free_port()
    server = spawn("serve", "--work", "--port", port, "--json")
    token = json.loads(server.stdout.readline())["token"]
    wait_for(lambda: is_listening(port), "the server")
    monkeypatch.setenv("FLARESTEP_URL", f"http://127.0.0.1:{port}")
    assert "FLARESTEP_TOKEN" in cli("list", code=4).err
    monkeypatch.setenv("FLARESTEP_TOKEN", token)
    cli("dispatch", "fragile", '"down"', "--id", "f", "--wait", code=1)
    assert [run["id"] for run in cli("list", "--state", "failed", "--json").records] == ["f"]
    cli("retry", "fragile", "f")
    taken = cli("serve", "--url", "sqlite:///runs.db", "--port", port, code=2)
    assert "cannot listen" in taken.err
    server.terminate()
    assert token not in repr([server.communicate(), taken])
    assert server.returncode == 0


def test_serve_refuses_a_short_token_before_it_claims_to_serve(cli, shop, monkeypatch):
    monkeypatch.setenv("FLARESTEP_TOKEN", "hunter22")
    with socket.create_server((LOOPBACK, 0)) as taken:  # so that a server which does start ends at once
        outcome = cli("serve", "--port", taken.getsockname()[1], code=2)
    assert (outcome.out, "16 characters" in outcome.err, "hunter22" in outcome.err) == ("", True, False)


def test_serve_names_the_extra_that_it_lacks(cli, shop, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "`server` extra" in cli("serve", code=2).err


def test_a_narrow_terminal_cuts_the_error_and_not_the_id(cli, shop, monkeypatch):
    cli("run", "fragile", json.dumps("long " * 30), "--id", "f" * 20, code=1)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    row = re.sub(r"\x1b\[[\d;]*m", "", cli("list").out).splitlines()[1]
    assert (len(row), "f" * 20 in row, row[-1]) == (80, True, "…")
