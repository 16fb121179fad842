"""The conversation benchmark at a tiny size. It raises unless each message is taken once and in order."""

from scripts.benchmarks import conversation
from scripts.benchmarks.harness._options import Options


def test_a_conversation_outlives_a_kill_of_its_worker_processes_on_both_stores(tmp_path):
    table, _ = conversation.tables(Options(tmp_path, quick=True, only=("sqlite", "redis")))
    assert [row[:4] for row in table.rows] == [["sqlite", 60, 7, 1], ["redis", 60, 7, 1]]
