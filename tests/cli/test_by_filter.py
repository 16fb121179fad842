import io
from datetime import UTC, datetime

import pytest


@pytest.fixture
def typed(monkeypatch):
    return lambda text: monkeypatch.setattr("sys.stdin", io.StringIO(text))


def states(cli):
    return {each["id"]: each["state"] for each in cli("list", "--json").records}


def test_a_retry_shows_the_count_and_does_nothing_until_it_is_told_to(cli, shop, typed, folder):
    for name in ("a", "b"):
        cli("run", "fragile", '"no lorry"', "--id", name, code=1)
    by_filter = ("retry", "--workflow", "fragile")
    typed("\n")
    declined = cli(*by_filter, code=1)
    assert (declined.out.split()[3:6], "Retry 2 runs? [y/N]" in declined.err) == (["fragile", "failed", "2"], True)
    typed("")
    assert "Pass --yes" in cli(*by_filter, code=2).err
    assert cli(*by_filter, "--json", code=2).records == [
        {"action": "retry", "matched": 2, "workflows": {"fragile": {"failed": 2}}}
    ]
    assert "fragile  b  ConnectionError in ship" in cli(*by_filter, "--dry-run", "--yes").out
    assert states(cli) == {"a": "failed", "b": "failed"}

    typed(" Yes\r\n")
    assert "Retried 2 of 2 runs." in cli(*by_filter).out
    assert states(cli) == {"a": "queued", "b": "queued"}
    assert "No run that can take a retry matches" in cli(*by_filter, "--yes").out


def test_a_cancel_and_a_resume_take_tags_and_report_each_run(cli, shop):
    for name, customer in (("a", "c-1"), ("b", "c-1"), ("c", "c-2")):
        cli("dispatch", "echo", "1", "--id", name, "--tag", f"customer={customer}")
        cli("pause", "echo", name)
    _, *outcomes, summary = cli("cancel", "--tag", "customer=c-1", "--yes", "--json").records
    assert sorted((each["id"], each["verdict"]) for each in outcomes) == [("a", "done"), ("b", "done")]
    assert summary == {"action": "cancel", "total": 2, "done": 2, "skipped": 0, "refused": 0, "failed": 0, "left": 0}
    cli("resume", "--state", "Paused", "-y")
    assert states(cli) == {"a": "cancelled", "b": "cancelled", "c": "queued"}


def test_one_answer_needs_the_time_that_was_checked_and_a_refusal_is_named(cli, shop, journal):
    cli("run", "pay", "--id", "a", code=6)
    by_filter = ("resolve", "--workflow", "pay", "--step", "charge Ada's card", "--yes")
    checked = ("--checked-until", datetime.now(UTC).isoformat())
    assert "Pass --checked-until" in cli(*by_filter, "--not-done", code=2).err
    assert "--checked-until" in cli(*by_filter, "--not-done", "--checked-until", "5m", code=2).err
    assert "stays put" in cli(*by_filter, "--not-done", "--troubled-until", "5m", code=2).err
    assert "Resolve them one at a time" in cli(*by_filter, *checked, "--done", '"ch_1"', code=2).err
    refused = cli(*by_filter, *checked, "--keep", code=4).out
    assert "Refused pay a: " in refused and "Answered 0 of 1 run; 1 refused." in refused
    assert "Answered 1 of 1 run." in cli(*by_filter, *checked, "--not-done").out
    cli("tick")
    assert (journal().count("charged"), states(cli)["a"]) == (2, "complete")


@pytest.mark.parametrize(
    "words",
    [
        ("cancel",),
        ("cancel", "echo"),
        ("cancel", "echo", "--state", "queued"),
        ("cancel", "echo", "a", "--dry-run"),
        ("cancel", "--workflow", "echo", "--key", ""),
        ("cancel", "--workflow", ""),
        ("resolve", "--workflow", "echo", "--keep"),
    ],
)
def test_a_missing_word_never_widens_a_command(cli, shop, words):
    cli("dispatch", "echo", "1", "--id", "a")
    cli(*words, "--yes", code=2)
    assert states(cli) == {"a": "queued"}
