from scripts.benchmarks import postgres
from scripts.benchmarks.harness._options import Options


def test_the_benchmark_runs_at_a_tiny_size_without_the_peers(tmp_path):
    options = Options(tmp_path, quick=True, rounds=1, only=("flarestep", "delayed", "crowd"))
    delayed, crowd, _ = postgres.tables(options)
    assert delayed.rows[0][1] < 1000  # each step waits for a round trip of 1 ms
    assert len(crowd.rows) == 4
