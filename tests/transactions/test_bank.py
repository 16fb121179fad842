"""A short version of `python -m scripts.bank`, and proof that its audit can fail."""

from scripts.bank.app import Transfer
from scripts.bank.audit import OPENING_BALANCE, find_violations
from scripts.bank.driver import run_bank


def test_every_balance_is_exact_on_postgres_through_faults_and_a_failover(tmp_path):
    faults = {"kill": 1, "freeze": 1, "drop": 1, "lost commits": 2, "restart": 1, "failover": 1}
    report = run_bank("postgres", tmp_path, 150, faults, seed=7)
    assert report.violations == []
    assert report.lost_commits > 0


def test_every_balance_is_exact_on_sqlite(tmp_path):
    assert run_bank("sqlite", tmp_path, 100, {"kill": 2, "freeze": 1}, seed=7).violations == []


def test_the_audit_notices_a_repeated_credit_and_a_second_run():
    transfers, balances = [Transfer(0, 1, 2, 5, "in two")], {1: OPENING_BALANCE - 5, 2: OPENING_BALANCE + 10}
    found = find_violations(transfers, balances, [(0, 1, -5), (0, 2, 5), (0, 2, 5)], [(0, "complete")] * 2)
    assert [violation.partition(":")[0] for violation in found] == ["wrong balance", "entry made 2 times", "wrong runs"]
