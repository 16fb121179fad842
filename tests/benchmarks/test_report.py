from xml.etree import ElementTree

import pytest

from scripts.benchmarks import peers
from scripts.benchmarks.harness._chart import bar_chart
from scripts.benchmarks.harness._measure import WrongResultError, medians, timed
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._report import Table, Target, targets_table

RESULTS = {
    "flarestep-sqlite": {"w1": 6000.0, "w2": 1500.0, "w3": 2.0},
    "dbos-sqlite": {"w1": 1000.0, "w2": 100.0, "w3": 12.0},
    "restate": {"w1": 1200.0, "w2": 400.0, "w3": 5.0},
    "absurd": {"w1": 1500.0, "w2": 300.0, "w3": 8.0},
}


def test_a_table_is_markdown_with_its_figures_rounded_and_on_the_right():
    table = Table("Title", ["Name", "Rate"], [["a", 12345.6], ["b", 0.012345], ["c", 7], ["d", None]], "A note.")
    assert table.to_markdown().splitlines() == [
        *["### Title", "", "A note.", ""],
        *["| Name | Rate |", "| --- | ---: |", "| a | 12,346 |", "| b | 0.0123 |", "| c | 7 |", "| d | - |"],
    ]


def test_a_verdict_follows_the_comparison():
    targets = [Target("", 2, "at least", 2), Target("", 2, "under", 2), Target("", None, "at most", 2)]
    assert [row[-1] for row in targets_table("", targets).rows] == ["met", "**missed**", "not measured"]


def test_the_best_peer_is_chosen_for_each_workload_and_is_never_flarestep():
    found = {target.what: (target.measured, target.verdict) for target in peers.targets(RESULTS)}
    assert found["flarestep, SQLite: W1 / the best peer"] == (4, "**missed**")
    assert found["flarestep, SQLite: W2 / the best peer"] == (3.75, "**missed**")
    assert found["flarestep, SQLite: W3 / the best peer"] == (0.4, "**missed**")
    assert found["flarestep, SQLite: W3 / DBOS on SQLite"] == (pytest.approx(1 / 6), "met")
    assert found["flarestep, SQLite: W2 / DBOS on SQLite"] == (15, "met")
    assert found["flarestep, Redis: W1 / the best peer"] == (None, "not measured")


def test_the_chart_draws_bars_in_proportion_and_keeps_labels_as_text():
    chart = ElementTree.fromstring(bar_chart(Table("T", ["System", "Rate"], [["a <b>", 50.0], ["c", 10.0]]), ["more"]))
    _, first, second = (int(bar.get("width")) for bar in chart.findall("{*}rect"))
    assert first == 5 * second
    assert "a <b>" in [text.text for text in chart.findall("{*}text")]


def test_each_figure_has_its_own_median():
    assert medians([{"a": 1, "b": 9}, {"a": 3, "b": 7}, {"a": 100, "b": 8}]) == {"a": 3, "b": 8}


async def test_a_wrong_result_gets_no_time():
    async def work():
        return 41

    with pytest.raises(WrongResultError, match="The sum gave 41, not 42"):
        await timed(work(), 42, "The sum")


def test_only_narrows_the_lists_that_it_names_and_refuses_an_unknown_name(tmp_path):
    assert Options(tmp_path, only=("b",)).choose(["a", "b"], ["x", "y"]) == [["b"], ["x", "y"]]
    with pytest.raises(SystemExit, match=r"no z\. Give --only some of: a, b"):
        Options(tmp_path, only=("z",)).choose(["a", "b"])
