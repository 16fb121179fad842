"""What the command says about a run that stands still, and that the commands it prints work as they stand."""

import json
import shlex
import shutil

import pytest

from flarestep import Client
from flarestep.cli._backend import Backend
from flarestep.cli._holds import explain
from flarestep.core.model._holds import Hold, HoldState
from flarestep.core.model._status import RunStatus, State
from tests.web import deploys
from tests.web.deploys import CHANGES

URL = ("--url", "sqlite:///runs.db")
RUN = ("checkout", "order-1", *URL)


@pytest.fixture
def deploy(cli, folder, monkeypatch):
    """Executes the run as far as it goes, with the changed code."""
    shutil.copy(deploys.__file__, folder / "app.py")

    def deploy(change="", run_id="order-1", *, code=7):
        monkeypatch.setenv("CHANGE", change)
        for _ in range(50):  # an effect in doubt first sits out its claim_ttl
            outcome = cli("run", "checkout", "--id", run_id, "--no-wait", *URL, code=(code, 7))
            if outcome.code == code and "In doubt" not in outcome.err:
                return outcome
        raise AssertionError(outcome)

    return deploy


@pytest.fixture
def block(cli, deploy):
    def block(change, run_id="order-1"):
        deploy(run_id=run_id)
        cli("send", "checkout", run_id, "packed", *URL)
        return deploy(change, run_id, code=6)

    return block


def commands_in(text):
    return [line.strip() for line in text.splitlines() if line.startswith("  ") and " flarestep " in line]


def timeline(cli):
    lines = cli("show", *RUN).out.partition("STEP")[2].partition("\n\n")[0].splitlines()[1:]
    return [tuple(part.strip() for part in line.split("  ") if part)[:3] for line in lines]


@pytest.mark.parametrize("change", CHANGES)
def test_every_view_says_what_happened_and_what_to_do(cli, block, change):
    expected, ran = CHANGES[change], block(change)
    records = [cli(*words, "--json", code=code).records[0] for words, code in views()]
    [hold] = records[0]["holds"]
    assert all(record["holds"] == [hold] for record in records)
    assert (hold["state"], hold["step"], list(hold["answers"])) == (expected.state, expected.step, expected.answers)
    assert expected.says in hold["reason"]
    assert ("{}[MARKUP]" in hold["traceback"]) is (change == "typo")
    assert hold["commands"].keys() == {"resume", *expected.answers}
    for outcome in (ran, *(cli(*words, code=code) for words, code in views())):
        text = outcome.out + outcome.err
        assert all(
            part in text for part in (hold["reason"], hold["advice"], *map(str.strip, hold["traceback"].splitlines()))
        )
        assert commands_in(text) == list(hold["commands"].values())
    unusual = [row[1:] for row in timeline(cli) if row[1] in ("block", "note") or row[2] == "blocked"]
    assert unusual == [("effect" if change == "timeout" else "block", "blocked")]


def views():
    return [(("show", *RUN), 0), (("result", *RUN), 6), (("list", *URL), 0)]


@pytest.mark.parametrize("state", HoldState.__args__)
def test_every_state_of_a_hold_has_words(state):
    hold = Hold("charge", state)
    text = explain(Backend("memory://"), RunStatus("checkout", "order-1", State.BLOCKED, holds=(hold,)))
    assert hold.advice in text
    assert len(commands_in(text)) == len(hold.answers) + hold.blocks


@pytest.mark.parametrize(
    ("change", "answer", "code"),
    [
        ("renamed", "keep", 7),
        ("added", "done", 7),
        ("added", "not-done", 7),
        ("shifted", "keep", 7),
        ("retyped", "done", 7),
        ("no undo", "keep", 1),
    ],
)
def test_a_printed_command_settles_the_block(cli, block, deploy, change, answer, code):
    block(change)
    command = cli("show", *RUN, "--json").records[0]["holds"][0]["commands"][answer]
    cli(*shlex.split(command.replace("RESULT_JSON", "7"))[1:])
    assert commands_in(cli("show", *RUN).out) == []
    deploy(change, code=code)
    assert {state for _, kind, state in timeline(cli) if kind == "block"} == {"cleared"}
    assert change == "retyped" or (f"{CHANGES[change].step}: answered {answer}", "note", "noted") in timeline(cli)


def test_an_answer_that_the_block_does_not_take_is_refused_in_the_commands_own_words(cli, block):
    block("added")
    error = cli("resolve", *RUN, "approval", "--keep", code=4).err
    assert ("`resolve --done RESULT` if" in error, "`resolve --not-done` to" in error) == (True, True)
    assert "run.resolve" not in error
    assert "Give one answer" in cli("resolve", *RUN, "approval", "--keep", "--not-done", code=2).err


def test_an_answer_about_changed_code_never_settles_an_effect_in_doubt(cli, block):
    block("timeout")
    assert "held at attempt 1" in cli("resolve", *RUN, "ship", "--attempt", "0", "--not-done", code=4).err


@pytest.mark.parametrize(("change", "name"), [("renamed", "-pay Ada's: diverged"), ("typo", "(run): bug")])
def test_a_healed_block_is_one_cleared_row(cli, block, deploy, change, name):
    block(change)
    for next_change, code in ((change, 6), ("", 7)):
        assert "It was blocked, and looks again" in cli("resume", *RUN).out
        deploy(next_change, code=code)
    cli("pause", *RUN)
    assert [row for row in timeline(cli) if row[2] != "complete"] == [
        (name, "block", "cleared"),
        ("delivered", "wait", "waiting"),
    ]


def test_a_wait_that_a_deploy_left_open_is_not_shown_as_waiting(cli, block, deploy):
    block("added")
    with Client(URL[1]) as client:
        client.get("checkout", "order-1").pause()
    cli("cancel", *RUN)
    deploy(code=1)
    steps = cli("show", *RUN, "--json").records[0]["steps"]
    assert [step["state"] for step in steps if step["role"] == "block"] == ["stopped"]


def test_a_patch_is_a_note(cli, deploy):
    deploy("patched")
    assert timeline(cli)[1:3] == [("fee: patched from use 1", "note", "noted"), ("fee", "effect", "complete")]


def test_resume_says_what_it_did(cli, block, deploy):
    def resume():
        return cli("resume", *RUN, "--json").records[0]["effect"]

    block("timeout")
    assert resume() == "looking"
    deploy("recover")
    assert "neither paused nor blocked" in cli("resume", *RUN).out
    cli("pause", *RUN)
    assert (resume(), resume()) == ("resumed", "unchanged")
    cli("send", *RUN, "delivered")
    assert json.loads(deploy("recover", code=0).out) == "found"
    assert "has ended" in cli("resume", *RUN, code=4).err


def test_a_list_explains_each_cause_once(cli, block):
    for number, change in enumerate(["added", "typo", "added", "added"]):
        block(change, f"order-{number}")
    listed = cli("list", *URL)
    assert len(listed.out.splitlines()) == 5
    assert [line for line in listed.err.splitlines() if line.startswith("Run ")] == [
        'Run "order-3" of "checkout", and 2 others like it:',
        'Run "order-1" of "checkout":',
    ]


def test_a_run_that_no_worker_has_says_so(cli, monkeypatch):
    cli("dispatch", "checkout", "--id", "order-1", *URL)
    monkeypatch.setattr("flarestep.runtime._adapter._OVERDUE_MILLIS", -1)
    for words, code in ((("show", *RUN), 0), (("list", *URL), 0), (("result", *RUN, "--timeout", "0"), 7)):
        outcome = cli(*words, code=code)
        assert 'no live worker has the workflow "checkout"' in outcome.out + outcome.err
        assert cli(*words, "--json", code=code).records[0]["unserved"] is True
