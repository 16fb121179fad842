"""The suites at tiny sizes, without the peers. Each workload raises if its results are wrong."""

from scripts.benchmarks import peers, scale, wide, worker
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.wide._cases import CASES


def run(suite, folder, *only):
    return list(suite.tables(Options(folder, quick=True, only=only)))


def column(table, name):
    return [row[table.columns.index(name)] for row in table.rows]


def test_the_workloads_run_on_both_stores(tmp_path):
    tables = run(peers, tmp_path, "flarestep-sqlite", "flarestep-redis", "plain", "apart", "sync")
    usual = ["System", "W1 steps/s", "W2 runs/s", "W3 ms"]
    assert [table.columns for table in tables] == [[*usual, "W4 runs/s"], usual, usual]
    assert [column(table, "System") for table in tables] == [["flarestep, SQLite", "flarestep, Redis"]] * 3


def test_every_case_at_scale_runs(tmp_path):
    tables = run(scale, tmp_path, "sqlite")
    assert [len(table.rows) for table in tables] == [1, 4, 5, 1, 15, 15]


def test_every_feature_runs_through_a_client(tmp_path):
    table, _ = run(wide, tmp_path, "async-sqlite")
    assert set(column(table, "Feature")) == set(CASES) - {"replay"}
    assert set(column(table, "Values")) == {"100 B", "50 KB", "500 KB"}


def test_the_other_interfaces_give_a_history(tmp_path):
    *tables, _ = run(wide, tmp_path, "client", "server", "command", "sandbox", "rest", "history")
    assert [column(table, "Feature") for table in tables] == [["history", "history"]] * 5


def test_on_workerd_flarestep_is_billed_the_steps_of_the_bare_sdk(tmp_path):
    table, _ = run(worker, tmp_path, "steps")
    assert column(table, "flarestep, billed") == column(table, "Bare SDK, billed") == [2, 2, 2]
