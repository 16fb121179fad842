import shlex

import pytest


@pytest.fixture
def crowd(cli, store):
    """Two failed runs, a complete one, and one that no worker has taken."""
    cli("dispatch", "fragile", '"first"', "--key", "order 1", "--tag", "customer=c-42", "--tag", " shop = a=b ")
    cli("dispatch", "fragile", '"second"', "--id", "second", "--tag", "customer=c-7")
    cli("dispatch", "echo", "1", "--tag", "customer=c-42")
    while cli("counts", "--state", "failed", "--json").records[0]["total"] < 2:
        cli("tick", code=(0, 1))
    cli("dispatch", "elsewhere", "--no-check")


def test_runs_are_listed_and_counted_by_tag_key_and_cause(cli, crowd):
    (run,) = cli("list", "--tag", "customer=c-42", "--state", "Failed", "--json").records
    assert (run["key"], run["tags"]) == ("order 1", {"customer": "c-42", "shop": "a=b"})
    assert (run["cause"], run["troubled_at"]) == ("ConnectionError in ship", run["updated_at"])
    assert cli("list", "--key", "order 1", "--json").records == [run]
    assert "order 1" in cli("show", "fragile", run["id"]).out
    heading, *lines = cli("list", "--cause", " ConnectionError  in ship", "--troubled-since", "1h").out.splitlines()
    assert (heading.split(), len(lines)) == (["STATE", "WORKFLOW", "ID", "KEY", "TAGS", "SINCE"], 2)
    assert cli("list", "--state", "failed", "--troubled-until", "1h").err == "No runs match.\n"
    assert "as `flarestep overview` prints it" in cli("counts", "--cause", "ConnectionError").err
    assert [line.split() for line in cli("counts", "--tag", "customer=c-42").out.splitlines()] == [
        ["WORKFLOW", "COMPLETE", "FAILED", "TOTAL"],
        ["echo", "1", "0", "1"],
        ["fragile", "0", "1", "1"],
        ["(all)", "1", "1", "2"],
    ]


def test_the_overview_leads_to_the_runs_of_a_cause(cli, crowd):
    shown = cli("overview")
    assert "elsewhere: 1 run due, the oldest for" in shown.out
    assert "2 failed" in shown.out
    command = shlex.split(shown.err.partition("group: ")[2])
    assert len(cli(*command[1:], "--json").records) == 2
    (record,) = cli("overview", "--workflow", "fragile", "--json").records
    assert [(each["cause"], each["runs"]) for each in record["causes"]] == [("ConnectionError in ship", 2)]


def test_a_schedule_has_its_last_runs(cli, shop):
    cli("dispatch", "report")
    cli("tick")
    assert len(cli("list", "--workflow", "report", "--json").records) == 2
    assert [run["state"] for run in cli("list", "--schedule", "nightly", "--json").records] == ["complete"]


@pytest.mark.parametrize(
    ("tags", "complaint"), [(["a"], "name=value"), (["a=1", "a=2"], "given twice"), (["a b=1"], "not legal")]
)
def test_a_bad_tag_is_refused(cli, shop, tags, complaint):
    options = [word for tag in tags for word in ("--tag", tag)]
    for command in (["dispatch", "echo", "1"], ["list"]):
        assert complaint in cli(*command, *options, code=2).err
