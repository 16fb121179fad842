"""A short version of `python -m scripts.faults`, and proof that its checker can fail."""

import pytest

from scripts.faults.checker import Line, find_violations
from scripts.faults.driver import run_faults


def reports(backend, folder, runs, faults, sabotage=""):
    """Where a fault strikes depends on the machine's timing, so a run that hit nothing is followed by another."""
    for seed in range(7, 11):
        (folder / str(seed)).mkdir()
        yield run_faults(backend, folder / str(seed), runs, faults, seed=seed, sabotage=sabotage)


@pytest.mark.parametrize("backend", ["sqlite", "redis", "postgres"])
def test_nothing_is_lost_or_repeated_self_hosted(backend, tmp_path):
    # The poison run kills 11 more workers.
    faults = {"kill": 4, "freeze": 3, "outage": 2, "fork": 1, "poison": 1, "prune": 2, "blob outage": 2}
    faults |= {"deploy": 1, "bad deploy": 1}
    faults |= {"dropped connections": 2} if backend == "postgres" else {}
    for report in reports(backend, tmp_path, 600, faults):
        assert report.violations == []
        if all(report.witnessed[kind] for kind in ("recover", "refusal", "pruned")):
            return
    pytest.fail("no fault struck an effect, a blob or a child, so little was proved")


def test_nothing_is_lost_or_repeated_on_workerd(tmp_path):
    # Each deploy kills it.
    report = run_faults("workerd", tmp_path, 40, {"deploy": 1, "bad deploy": 1, "pause": 2}, seed=7)
    assert report.violations == []
    assert report.witnessed["fire"] > 0


def test_the_checker_notices_when_fencing_is_taken_out(tmp_path):
    found = (
        each for report in reports("sqlite", tmp_path, 1000, {"freeze": 10}, "fencing") for each in report.violations
    )
    assert any(violation.startswith(("record changed", "recorded step ran")) for violation in found)


def test_the_checker_notices_when_claims_are_taken_out(tmp_path):
    found = (each for report in reports("sqlite", tmp_path, 1000, {"kill": 12}, "claims") for each in report.violations)
    assert any(violation.startswith("effect fired 2 times") for violation in found)


def calls(count, every, seconds):
    return [
        Line(n * every + late, 1, kind, "r", "m0", str(n))
        for n in range(count)
        for kind, late in [("enter", 0), ("leave", seconds)]
    ]


def turns(*lines):
    return [Line(time, 1, *line.split()) for time, line in enumerate(lines)]


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        (calls(3, 0.1, 1) + turns("open a 1", "open b 2", "close a 1", "open c 1", "open a 1"), set()),
        (calls(4, 0.1, 1), {"limit exceeded"}),
        (calls(26, 0.03, 0.01), {"rate exceeded"}),
        (turns("open a 1", "open b 1"), {"out of turn"}),
    ],
)
def test_the_checker_notices_a_limit_that_is_not_kept(lines, found):
    assert {violation.partition(":")[0] for violation in find_violations([], {}, lines, [])} == found
