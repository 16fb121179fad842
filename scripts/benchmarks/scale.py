"""Self-hosted at scale: many sleeping runs, long runs, and a crowded store."""

from collections.abc import Iterator
from itertools import product

from scripts.benchmarks.harness._measure import Figures, medians
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._processes import figures_from
from scripts.benchmarks.harness._report import MOST_GROWTH, Cell, Table, Target, targets_table
from scripts.benchmarks.harness._stores import fresh_store

_STORES = {"sqlite": "SQLite", "redis": "Redis"}
_LABELS = _STORES | {"postgres": "Postgres"}  # only for finding runs, since Postgres has a suite of its own
_LONG_RUNS = {
    "map": "map, a step each",
    "map-sleep": "map, a sleep each",
    "map-call": "map, a child each",
    "resume": "resume in a new process",
}


def tables(options: Options) -> Iterator[Table]:
    every_store, cases = options.choose(_LABELS, ["sleeping", *_LONG_RUNS, "crowd", "turns", "finding"])
    stores = [store for store in every_store if store in _STORES]
    targets: list[Target] = []
    if "sleeping" in cases:
        yield _sleeping_table(stores, options, targets)
    if long_runs := [case for case in cases if case in _LONG_RUNS]:
        yield _long_runs_table(stores, long_runs, options, targets)
    if "crowd" in cases:
        yield _crowd_table(stores, options, targets)
    if "turns" in cases:
        yield _turns_table(stores, options, targets)
    if "finding" in cases:
        yield _finding_table(every_store, options, targets)
    yield targets_table("Targets at scale", targets)


def _case(name: str, url: str, count: int) -> Figures:
    return figures_from("scripts.benchmarks.scale_cases", name, url, str(count))


def _on_fresh_store(name: str, store: str, count: int, options: Options) -> Figures:
    def sample() -> Figures:
        with fresh_store(store) as url:
            if name == "resume":
                _case("suspend", url, count)
            return _case(name, url, count)

    return medians(sample() for _ in range(options.rounds_or(1)))


def _sleeping_table(stores: list[str], options: Options, targets: list[Target]) -> Table:
    count = 50 if options.quick else 100_000
    rows: list[list[Cell]] = []
    for store in stores:
        got, label = _on_fresh_store("sleeping", store, count, options), _STORES[store]
        share = got["after"] / got["before"]
        rows.append([label, got["megabytes"], got["before"], got["after"], share])
        targets.append(Target(f"{label}: MB added by the sleeping runs", got["megabytes"], "under", 20))
        targets.append(Target(f"{label}: dispatch rate beside them / without", share, "at least", 0.8))
    columns = ["Store", "Worker's added MB", "Runs/s before", "Runs/s after", "Ratio"]
    note = "Each has run up to its sleep. The rate is of other runs, dispatched one at a time and awaited."
    return Table(f"{count:,} sleeping runs", columns, rows, note)


def _long_runs_table(stores: list[str], cases: list[str], options: Options, targets: list[Target]) -> Table:
    counts = (4, 40) if options.quick else (1000, 10_000)
    rows: list[list[Cell]] = []
    for store in stores:
        for case in cases:
            few, many = (_on_fresh_store(case, store, count, options) for count in counts)
            label, growth = f"{_STORES[store]}: {_LONG_RUNS[case]}", many["seconds"] / few["seconds"] / 10
            # Below a megabyte, resident memory says more about the allocator than about the run.
            memory_growth = many["megabytes"] / max(few["megabytes"], 1) / 10
            rows.append([label, few["seconds"], many["seconds"], few["megabytes"], many["megabytes"]])
            targets.append(Target(f"{label}: growth of the time for each item", growth, "at most", MOST_GROWTH))
            targets.append(Target(f"{label}: growth of the memory for each", memory_growth, "at most", MOST_GROWTH))
    columns = ["Work", *(f"{count:,}: {unit}" for unit in ("s", "peak added MB") for count in counts)]
    return Table("Long runs", columns, rows, "By the number of items, or of steps to replay. Values are 100 bytes.")


def _turns_table(stores: list[str], options: Options, targets: list[Target]) -> Table:
    count = 100 if options.quick else 10_000
    rows: list[list[Cell]] = []
    for store in stores:
        label, ahead = _STORES[store], _on_fresh_store("backlog", store, count, options)
        few, many = (_on_fresh_store("groups", store, groups, options) for groups in (10, count))
        rows.append([label, *ahead.values(), few["due"], many["due"], many["asleep"]])
        growth = max(many[name] / few[name] for name in few)
        targets.append(Target(f"{label}: runs of a backlog that go before a newcomer", max(ahead.values()), "under", 1))
        targets.append(Target(f"{label}: growth of a lease's time with the groups", growth, "at most", MOST_GROWTH))
    newcomers = [f"Ahead of {name}" for name in ("another workflow", "another group", "a higher priority")]
    columns = ["Store", *newcomers, "10 groups: ms", f"{count:,} groups: ms", f"{count:,} asleep: ms"]
    note = f"How many of {count:,} queued runs are leased before a new one, and the median time of one lease."
    return Table("Priorities and turns", columns, rows, note)


def _finding_table(stores: list[str], options: Options, targets: list[Target]) -> Table:
    count, measured = 300 if options.quick else 1_000_000, {}
    for store, crowd in product(stores, ("usual", "outage")):
        with fresh_store(store) as url:
            got = figures_from("scripts.benchmarks.finding", crowd, url, str(count))
        measured[label := f"{_LABELS[store]}, {crowd}"] = got
        targets.append(Target(f"{label}: the slowest request that finds runs, ms", max(got.values()), "under", 100))
    rows: list[list[Cell]] = [[name, *(got[name] for got in measured.values())] for name in measured[label]]
    note = "Median ms, with pages of 50. Usually 75% are complete. In the outage 45% have failed and 45% are queued."
    return Table(f"Finding among {count:,} runs", ["Request", *measured], rows, note)


def _crowd_table(stores: list[str], options: Options, targets: list[Target]) -> Table:
    small, large = (10, 100) if options.quick else (1000, 1_000_000)
    rows: list[list[Cell]] = []
    for store in stores:
        with fresh_store(store) as url:
            few, many = _case("crowd", url, small), _case("crowd", url, large - small)
        rows += [[f"{_STORES[store]}: {name}", few[name], many[name], many[name] / few[name]] for name in few]
        worst = max(many[name] / few[name] for name in few)
        targets.append(Target(f"{_STORES[store]}: worst growth in the crowded store", worst, "at most", MOST_GROWTH))
    columns = ["Request", f"{small:,} runs: ms", f"{large:,} runs: ms", "Growth"]
    return Table("A crowded store", columns, rows, "Medians. The crowd is of runs that are scheduled for later.")
