"""flarestep beside DBOS, Restate and Absurd, at equal durability. `trial` defines the workloads."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from scripts.benchmarks.harness._chart import bar_chart
from scripts.benchmarks.harness._install import PEER_PACKAGES, RESTATE_SERVER, peers_python
from scripts.benchmarks.harness._measure import Figures, medians
from scripts.benchmarks.harness._options import Options
from scripts.benchmarks.harness._processes import figures_from, output_of
from scripts.benchmarks.harness._report import Cell, Table, Target, ratio, targets_table
from scripts.benchmarks.harness._stores import fresh_store, slow_disk
from scripts.programs.postgres import postgres_programs

Results: TypeAlias = Mapping[str, Figures]


class Entrant(NamedTuple):
    label: str
    system: str
    store: str


class Variant(NamedTuple):
    title: str
    flags: tuple[str, ...] = ()
    note: str = ""
    workloads: tuple[str, ...] = ("w1", "w2", "w3")
    has_slow_disk: bool = False


_ENTRANTS = {
    "flarestep-sqlite": Entrant("flarestep, SQLite", "flarestep", "sqlite"),
    "flarestep-redis": Entrant("flarestep, Redis", "flarestep", "redis"),
    "flarestep-postgres": Entrant("flarestep, Postgres", "flarestep", "postgres"),
    "dbos-sqlite": Entrant("DBOS, SQLite", "dbos", "sqlite"),
    "dbos-postgres": Entrant("DBOS, Postgres", "dbos", "postgres"),
    "restate": Entrant("Restate", "restate", "restate"),
    "absurd": Entrant("Absurd, Postgres", "absurd", "postgres"),
}
_WITHOUT_RESTATE = "Restate is left out: its server is linked statically, so the preloaded delay cannot reach it."
_VARIANTS = {
    "plain": Variant(
        "Beside the peers", note="The producer shares the worker's process.", workloads=("w1", "w2", "w3", "w4")
    ),
    "apart": Variant("With the producer in a separate process", ("--apart",)),
    "sync": Variant("With sync step bodies", ("--sync",), "Those of DBOS and Absurd are sync in every table."),
    "slow-disk": Variant("On a disk whose commits take 1 ms more", note=_WITHOUT_RESTATE, has_slow_disk=True),
    "busy": Variant("With 32 producers on that disk", ("--producers=32",), _WITHOUT_RESTATE, ("w4",), True),
}
_HEADINGS = {"w1": "W1 steps/s", "w2": "W2 runs/s", "w3": "W3 ms", "w4": "W4 runs/s"}
_CAPTIONS = [
    "one long run; more is better",
    "many short runs; more is better",
    "dispatch to result; less is better",
    "realistic orders; more is better",
]
_TARGETS: dict[str, list[tuple[str, str, Figures]]] = {
    "plain": [
        ("flarestep-sqlite", "the best peer", {"w1": 5, "w2": 5, "w3": 0.3}),
        ("flarestep-redis", "the best peer", {"w1": 2, "w2": 2, "w3": 0.5}),
        ("flarestep-sqlite", "DBOS on SQLite", {"w1": 6, "w2": 15, "w3": 0.2, "w4": 10}),
        ("flarestep-redis", "DBOS on SQLite", {"w1": 3, "w2": 6}),
    ],
    "apart": [("flarestep-redis", "the best peer", {"w3": 0.5})],
    "sync": [("flarestep-sqlite", "the best peer", {"w1": 4})],
    "busy": [
        (name, "the best peer", {"w4": 5}) for name, entrant in _ENTRANTS.items() if entrant.system == "flarestep"
    ],
}


def tables(options: Options) -> Iterator[Table]:
    names, workloads, variants = options.choose(_ENTRANTS, _HEADINGS, _VARIANTS)
    for variant in variants:
        # The variants get one round at half the size, to keep the suite short.
        is_plain = variant == "plain"
        size = 20 if options.quick else 1000 if is_plain else 500
        sizes = {
            each: size // 10 if each == "w3" else size for each in workloads if each in _VARIANTS[variant].workloads
        }
        if not sizes:
            continue
        rounds = options.rounds_or(3 if is_plain else 1)
        results = _compete(names, variant, sizes, rounds)
        table = results_table(results, _VARIANTS[variant], sizes, rounds)
        yield table
        if is_plain and not options.only:
            (options.output / "peers.svg").write_text(bar_chart(table, _CAPTIONS), encoding="utf-8")
            yield _versions()
        if measured := [target for target in targets(results, variant) if target.measured is not None]:
            yield targets_table(f"{_VARIANTS[variant].title}: the targets", measured)


def _compete(names: list[str], variant: str, sizes: Mapping[str, int], rounds: int) -> Results:
    is_slow = _VARIANTS[variant].has_slow_disk
    samples: dict[str, list[Figures]] = {name: [] for name in names if not (is_slow and name == "restate")}
    arguments = [*(f"{workload}={size}" for workload, size in sizes.items()), *_VARIANTS[variant].flags]
    with slow_disk() if is_slow else nullcontext():
        for name in list(samples) * rounds:
            _, system, store = _ENTRANTS[name]
            python = sys.executable if system == "flarestep" else peers_python()
            with fresh_store(store) as url:
                samples[name].append(figures_from("scripts.benchmarks.trial", system, url, *arguments, python=python))
    return {name: medians(figures) for name, figures in samples.items()}


def _references(results: Results) -> dict[str, Figures]:
    peers = [figures for name, figures in results.items() if _ENTRANTS[name].system != "flarestep"]
    best = {w: (min if w == "w3" else max)(peer[w] for peer in peers) for w in (peers[0] if peers else ())}
    return {"the best peer": best, "DBOS on SQLite": results.get("dbos-sqlite", {})}


def results_table(results: Results, variant: Variant, sizes: Mapping[str, int], rounds: int) -> Table:
    references = {name: figures for name, figures in _references(results).items() if figures}
    rows: list[list[Cell]] = [
        [
            _ENTRANTS[name].label,
            *(figures[workload] for workload in sizes),
            *(ratio(figures[workload], reference[workload]) for reference in references.values() for workload in sizes),
        ]
        for name, figures in results.items()
    ]
    ratios = [f"{workload.upper()} / {name}" for name in references for workload in sizes]
    amounts = ", ".join(f"{workload.upper()} {size:,}" for workload, size in sizes.items())
    note = f"{variant.note} Sizes: {amounts}. Interleaved rounds to a median: {rounds}.".strip()
    return Table(variant.title, ["System", *(_HEADINGS[workload] for workload in sizes), *ratios], rows, note)


def targets(results: Results, variant: str = "plain") -> Iterator[Target]:
    references = _references(results)
    for name, reference, bounds in _TARGETS.get(variant, ()):
        for workload, bound in bounds.items():
            measured = ratio(results.get(name, {}).get(workload), references[reference].get(workload))
            what = f"{_ENTRANTS[name].label}: {workload.upper()} / {reference}"
            yield Target(what, measured, "at most" if workload == "w3" else "at least", bound)


def _versions() -> Table:
    rows = [
        ["Packages", ", ".join(package.replace("==", " ") for package in PEER_PACKAGES)],
        ["Restate's server", RESTATE_SERVER.rpartition("@")[2]],
        ["Postgres", output_of(postgres_programs() / "postgres", "--version").split()[2]],
    ]
    return Table("The peers", ["Part", "Version"], rows)
