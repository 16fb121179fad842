"""Judges a fault run from the plans, the witness's lines and the final statuses. It imports nothing from flarestep."""

import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# A process frozen between taking a step on and its first line says that line late, just after it thaws.
_THAW_SECONDS = 0.5
_STATES = {"complete": "complete", "fail": "failed", "cancel": "cancelled", "poison": "failed"}
_ERRORS = {"fail": "Refused", "poison": "WorkerCrashed"}
_MOST_AT_ONCE, _MOST_A_SECOND = 3, 25  # the provider's limit


class Line(NamedTuple):
    time: float
    process: int
    kind: str
    run: str
    step: str = ""
    token: str = ""


class Freeze(NamedTuple):
    process: int
    began: float
    ended: float


def read_lines(text: str) -> list[Line]:
    rows = (row.split() for row in text.splitlines())
    return [Line(float(time), int(process), *words) for time, process, *words in rows]


def expected_output(plan: Mapping[str, Any]) -> list[Any]:
    """What the run returns when nothing goes wrong."""
    results: dict[str, Any] = {"effect": "receipt", "map": ["receipt", None, "receipt"], "child": [None, "receipt"]}
    results |= {"fork": -signal.SIGTERM, "limited": "receipt"}
    return [
        (results | {"event": [f"for m{index}"], "race": ["event", f"for m{index}"]}).get(move)
        for index, move in enumerate(plan["moves"])
    ]


def is_in_last_generation(plan: Mapping[str, Any], index: int) -> bool:
    return "continue" not in plan["moves"][index:]


def _effects(plan: Mapping[str, Any]) -> Iterator[tuple[str, str, bool]]:
    """Each with its run, its step, and whether the plan's failure would undo it."""
    for index, move in enumerate(plan["moves"]):
        steps = {"effect": [f"m{index}"], "limited": [f"m{index}"], "map": [f"m{index}.0", f"m{index}.2"]}.get(move, [])
        yield from ((plan["name"], step, is_in_last_generation(plan, index)) for step in steps)
        if move == "child":
            yield f"{plan['name']}.m{index}", "m1", False


def find_violations(
    plans: Iterable[Mapping[str, Any]],
    outcomes: Mapping[str, tuple[str, Any]],
    lines: Sequence[Line],
    freezes: Sequence[Freeze],
) -> list[str]:
    said: defaultdict[tuple[str, str, str], list[Line]] = defaultdict(list)
    for line in lines:
        said[line.kind, line.run, line.step].append(line)
    violations = [problem for plan in plans for problem in _check_run(plan, outcomes[plan["name"]], said)]
    violations += [*_check_provider(lines, freezes), *_check_turns(lines)]
    for (kind, run, step), sightings in list(said.items()):
        if kind == "restarted":
            violations.append(f"restarted though its child was pruned: {run}")
        if kind != "saw":
            continue
        if len({line.token for line in sightings}) > 1:
            violations.append(f"record changed: {run} {step}")
        recorded = sightings[0].time
        late = [line for line in said["body", run, step] if line.time > recorded]
        if any(not _was_caught_by_a_freeze(line, recorded, freezes) for line in late):
            violations.append(f"recorded step ran again: {run} {step}")
    return violations


def _check_provider(lines: Sequence[Line], freezes: Sequence[Freeze]) -> Iterator[str]:
    """A call that a kill cut short has no end, and one in a frozen process goes on after its permit has passed."""
    entered = {line.token: line for line in lines if line.kind == "enter"}
    calls = sorted(
        (entered[line.token].time, line.time)
        for line in lines
        if line.kind == "leave" and not any(_overlaps(freeze, entered[line.token], line) for freeze in freezes)
    )
    under_way: list[float] = []
    for number, (began, ended) in enumerate(calls):
        if len(under_way := [*(end for end in under_way if end > began), ended]) > _MOST_AT_ONCE:
            yield f"limit exceeded: {len(under_way)} calls at once at {began}"
        if number >= _MOST_A_SECOND and began - calls[number - _MOST_A_SECOND][0] < 1:
            yield f"rate exceeded: over {_MOST_A_SECOND} calls in the second before {began}"


def _overlaps(freeze: Freeze, first: Line, last: Line) -> bool:
    return freeze.process == first.process and freeze.began < last.time and first.time < freeze.ended + _THAW_SECONDS


def _check_turns(lines: Sequence[Line]) -> Iterator[str]:
    """Runs of one key take turns. A step may say its line again, so only the first counts."""
    seen, holders = set[tuple[str, str]](), dict[str, str]()
    for _, _, kind, run, key, _ in lines:
        if kind in ("open", "close") and (kind, run) not in seen:
            seen.add((kind, run))
            if (holder := holders.pop(key, run)) != run:
                yield f"out of turn: {run} beside {holder}"
            if kind == "open":
                holders[key] = run


def _was_caught_by_a_freeze(line: Line, recorded: float, freezes: Sequence[Freeze]) -> bool:
    return any(
        freeze.process == line.process and freeze.began < recorded and line.time < freeze.ended + _THAW_SECONDS
        for freeze in freezes
    )


def _check_run(
    plan: Mapping[str, Any], outcome: tuple[str, Any], said: Mapping[tuple[str, str, str], list[Line]]
) -> Iterator[str]:
    name, (state, output) = plan["name"], outcome
    if state != _STATES[plan["ending"]]:
        yield f"lost or stuck: {name} is {state}, not {_STATES[plan['ending']]}: {output}"
        return
    if output != (expected_output(plan) if state == "complete" else _ERRORS.get(plan["ending"])):
        yield f"wrong result: {name} gave {output}"
    undone_at = {}
    for step in (f"m{index}" for index, move in enumerate(plan["moves"]) if move == "fee"):
        # A run that had passed the place when a deploy added the fee does not pay it.
        if not bool(said["paid", name, step]) <= (fired := len(said["fire", name, step])) <= 1:
            yield f"effect fired {fired} times: {name} {step}"
    for run, step, is_undoable in _effects(plan):
        if (fired := len(said["fire", run, step])) != 1:
            yield f"effect fired {fired} times: {run} {step}"
        undos = said["undo", run, step]
        if bool(undos) != (state != "complete" and is_undoable):
            yield f"{'needless' if undos else 'missing'} undo: {run} {step}"
        elif undos and "." not in step:
            undone_at[step] = undos[0].time
    if list(undone_at.values()) != sorted(undone_at.values(), reverse=True):
        yield f"undone out of order: {name}"
