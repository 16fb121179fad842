import asyncio
import io
import json
import sqlite3
import sys
import uuid
from contextlib import closing
from types import SimpleNamespace

import pytest

from flarestep import Client, State, Workflow
from flarestep.cli._backend import Backend
from flarestep.cli.commands import _checking
from flarestep.testing import SandboxError
from scripts.servers.ports import free_port, is_listening
from tests.client import loopback
from tests.client.loopback import Loopback
from tests.client.rest_translator import ACCOUNT, RestTranslator
from tests.conformance.backends import TOKEN
from tests.support import wait_for

APP = """
import pathlib, types
from flarestep import Registry, workflow

settings = types.SimpleNamespace(NAME="charge")

def note(text: str) -> str:
    with pathlib.Path("journal").open("a") as file:
        file.write(text + "\\n")
    return text

@workflow("billing")
async def billing(ctx, customer: str):
    print("the app talks")
    plan = await ctx.wait_for_event("plan", int, timeout="1d")
    for month in range(plan):
        await ctx.step("charge", note, f"{customer} {month}", side_effect=True, undo=lambda *_: note("undone"))
    await ctx.sleep("month", "30 days")

@workflow("report")
async def report(ctx, size: int):
    text = await ctx.step("render", lambda: "x" * size)
    await ctx.sleep(f"keep {len(text)}", "1 day")

registry = Registry([billing, report])
"""


@pytest.fixture
def edit(folder):
    def write(old="", new=""):
        assert old in APP
        (folder / "app.py").write_text(APP.replace(old, new))

    return write


@pytest.fixture
def live(cli, shop, edit):
    """Two runs that have charged, one that waits for its event, a report, and one that has ended."""

    def start():
        edit()
        for customer, plan in {"ann": 1, "bob": 3, "cy": None, "gone": None}.items():
            cli("dispatch", "billing", json.dumps(customer), "--id", customer)
            if plan:
                cli("send", "billing", customer, "plan", plan)
        cli("dispatch", "report", "5", "--id", "small")
        cli("cancel", "billing", "gone")
        cli("tick")

    return start


def rename(edit):
    edit('step("charge"', 'step("payment"')


def test_it_lists_the_runs_that_would_block_and_touches_nothing(cli, store, live, edit, journal):
    live()
    before = journal(), cli("list", "--json").out, cli("show", "billing", "bob", "--json").out
    assert cli("replay").out == "Of 4 runs: 4 would go on.\n"
    rename(edit)
    heading, reason, remedy, runs, _, summary = cli("replay", code=1).out.splitlines()
    assert heading == '2 runs of "billing" would block at "payment"'
    assert 'asks for the side effect "payment"' in reason
    assert 'gone on to the side effect "charge"' in reason
    assert "ctx.patched" in remedy
    assert sorted(runs.removeprefix("  Runs: ").split(", ")) == ["ann", "bob"]
    assert summary == "Of 4 runs: 2 would block; 2 would go on."
    assert (journal(), cli("list", "--json").out, cli("show", "billing", "bob", "--json").out) == before


def test_filters_and_json(cli, live, edit, folder):
    live()
    rename(edit)
    cause, totals = cli("replay", "--json", "--workflow", "billing", code=1).records
    assert (cause["outcome"], cause["state"], cause["step"]) == ("blocks", "diverged", "payment")
    assert totals == {"runs": 3, "continues": 1, "heals": 0, "blocks": 2, "fails": 0, "unserved": 0, "unchecked": 0}
    assert "1 would go on" in cli("replay", "--workflow", "report").out
    assert "1 would go on" in cli("replay", "--state", "cancelled").out
    (folder / "ids").write_text("cy\nbob\n")
    assert "1 would block; 1 would go on" in cli("replay", "--workflow", "billing", "--id", "@ids", code=1).out
    assert "Did you mean" in cli("replay", "--workflow", "biling", code=3).err
    assert "nobody" in cli("replay", "--workflow", "billing", "--id", "nobody", code=3).err
    assert "--workflow" in cli("replay", "--id", "ann", code=2).err
    assert "no database" in cli("replay", "--url", "sqlite:///typo.db", code=3).err


def test_runs_whose_workflow_is_gone_or_whose_history_is_unreadable_are_causes(cli, live, edit):
    live()
    edit("[billing, report]", "[billing]")
    assert '1 run of "report" would have no worker' in cli("replay", code=1).out
    edit()
    with closing(sqlite3.connect("runs.db")) as db, db:
        db.execute("""UPDATE flarestep_steps SET data = replace(data, '"v":2', '"v":9') WHERE key = 'step:render'""")
    assert '1 run of "report" could not be checked' in cli("replay", code=1).out


def test_many_runs_are_shared_among_processes(cli, live, edit, folder, monkeypatch):
    live()
    rename(edit)
    alone = cli("replay", "--json", code=1).records
    monkeypatch.setattr(_checking, "_RUNS_PER_PROCESS", 1)
    monkeypatch.setattr(_checking, "_BATCH", 1)
    monkeypatch.setattr(_checking.os, "cpu_count", lambda: 2)
    shared = cli("replay", "--json", "--save", "saved.jsonl", code=1).records
    assert (sorted(shared[0]["ids"]), shared[1]) == (sorted(alone[0]["ids"]), alone[1])
    assert len((folder / "saved.jsonl").read_text().splitlines()) == 4
    assert "nobody" in cli("replay", "--workflow", "billing", "--id", "ann", "--id", "nobody", code=3).err


def test_the_environment(cli, live, edit):
    live()
    edit('step("charge"', 'step(f"{ctx.env.NAME}"')
    assert "--env MODULE:NAME" in cli("replay", code=1).out
    cli("replay", "--env", "app:settings")
    assert "nothing named" in cli("replay", "--env", "app:typo", code=2).err


def test_a_large_result_needs_the_blobs_and_is_saved_with_its_run(cli, shop, edit):
    edit()
    cli("run", "report", "2000000", "--blobs", "blobs", "--no-wait", code=7)
    assert "--blobs" in cli("replay", code=1).out
    assert "--blobs" in cli("replay", "--blobs", "elsewhere", code=1).out
    cli("replay", "--blobs", "blobs", "--save", "saved.jsonl")
    cli("replay", "--from", "saved.jsonl")


def test_a_workers_blobs_are_read_where_it_puts_them_in_r2(monkeypatch):
    client = SimpleNamespace(get_object=lambda Bucket, Key: {"Body": io.BytesIO(f"{Bucket} {Key}".encode())})
    monkeypatch.setitem(sys.modules, "boto3", SimpleNamespace(client=lambda _: client))
    blobs = _checking._open_blobs(Backend("cloudflare://account/shop"), "s3://big")
    assert asyncio.run(blobs.get("run/abc")) == "big flarestep/run/abc"


def test_saved_histories_are_private_and_serve_the_command_and_the_kit(cli, live, edit, folder, sandbox, monkeypatch):
    live()
    (saved := folder / "saved.jsonl").touch(0o644)
    assert "Saved 3 runs" in cli("replay", "--workflow", "billing", "--save", saved).err
    assert saved.stat().st_mode & 0o777 == 0o600
    cli("replay", "--url", "sqlite:///typo.db", "--save", saved, code=3)
    assert [path.name for path in folder.glob("*saved*")] == ["saved.jsonl"]

    monkeypatch.delenv("FLARESTEP_URL")
    rename(edit)
    assert "2 would block; 1 would go on" in cli("replay", "--from", saved, code=1).out
    cli("replay", "--from", saved, "--id", "cy")
    cli("replay", "--from", saved, "--id", "nobody", code=3)

    exec(APP, app := {"__name__": "app"})
    assert sandbox.replay(saved, app["registry"]) == 3
    with pytest.raises(SandboxError, match="would have no worker"):
        sandbox.replay(saved)
    sandbox.register(Workflow("billing", only_sleeps))
    with pytest.raises(SandboxError, match=r'3 runs of "billing" would block at "nap"'):
        sandbox.replay(saved)

    for text, words in {saved.read_text()[:-20]: "Line 3", "": "no histories", '{"v":99}': "newer"}.items():
        saved.write_text(text)
        assert words in cli("replay", "--from", saved, code=2).err


async def only_sleeps(ctx, _customer: str):
    await ctx.sleep("nap", 1)


def test_through_serve(cli, live, edit, spawn, monkeypatch):
    live()
    monkeypatch.setenv("FLARESTEP_TOKEN", TOKEN)
    spawn("serve", "--port", port := free_port())
    wait_for(lambda: is_listening(port), "the server")
    assert "4 would go on" in cli("replay", "--url", f"http://127.0.0.1:{port}").out
    edit("{customer} {month}", "{customer} {month + 1}")
    assert "1 would block; 3 would go on" in cli("replay", "--url", f"http://127.0.0.1:{port}", code=1).out


ON_WORKERD = """
from cases import registry as deployed
from flarestep import Registry, workflow

@workflow("steps/long")
async def changed(ctx, size: int):
    await ctx.step("payment", str, side_effect=True)

registry = Registry([changed, *(each for each in deployed if each.name != changed.name)])
"""


def test_on_workerd_through_the_worker_and_through_rest(cli, folder, conformance_worker, monkeypatch):
    monkeypatch.setenv("FLARESTEP_URL", f"{conformance_worker.url}/flows")
    monkeypatch.setenv("FLARESTEP_TOKEN", TOKEN)
    (folder / "app.py").write_text(ON_WORKERD)
    with Client(f"{conformance_worker.url}/flows") as client:
        fresh, evented = (client.dispatch("steps/long", 5000, id=uuid.uuid4().hex) for _ in range(2))
        evented.send_event("text", "y" * 5000)
        for run, at in ((fresh, "text"), (evented, "go")):
            wait_for(lambda: (at, "waiting") in [(s.name, s.state) for s in run.history().steps], at)  # noqa: B023
        ids = "--workflow", "steps/long", "--id", fresh.id, "--id", evented.id

        listed = cli("replay", "--workflow", "steps/long", "--json", code=1).records
        assert {fresh.id, evented.id} <= {run_id for cause in listed[:-1] for run_id in cause["ids"]}
        assert "2 would block" in cli("replay", *ids, code=1).out
        (cause, totals) = cli("replay", *ids, "--app", "cases:registry", "--json", code=1).records
        assert (cause["outcome"], cause["ids"], totals["continues"]) == ("unchecked", [evented.id], 1)

        translator = RestTranslator(conformance_worker.url)
        with translator.explorer, Loopback(translator) as api:
            monkeypatch.setenv("CLOUDFLARE_API_BASE_URL", api.url)
            monkeypatch.setenv("CLOUDFLARE_API_TOKEN", loopback.TOKEN)
            rest = "--url", f"cloudflare://{ACCOUNT}/conformance", "--workflow", "steps/long"
            assert "2 would go on" in cli("replay", *rest, "--app", "cases:registry").out
            assert "2 would block" in cli("replay", *rest, code=1).out
            assert {seen.method for seen in api.seen} == {"GET"}
            assert any(seen.path.endswith("/step") for seen in api.seen)
        assert [run.status().state for run in (fresh, evented)] == [State.WAITING] * 2
