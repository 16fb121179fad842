"""The Workers that the benchmarks run on workerd."""

from collections.abc import Mapping
from pathlib import Path

from scripts.environment import ROOT
from scripts.workerd import LocalWorker

TOKEN = "a-token-for-benchmarks"


def benchmark_worker(secrets: Mapping[str, str] = {}, *, has_coordinator: bool = False) -> LocalWorker:
    config = Path(__file__).with_name("coordinated.toml" if has_coordinator else "wrangler.toml")
    return LocalWorker(
        config, variables={"FLARESTEP_TOKEN": TOKEN, **secrets}, sources=[ROOT / "scripts"], shortcuts=False
    )


def empty_worker() -> LocalWorker:
    return LocalWorker(Path(__file__).with_name("empty.toml"), shortcuts=False)
