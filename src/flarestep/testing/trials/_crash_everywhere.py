"""Finds the points at which a workflow can crash, tries each, and compares the outcome with that of no crash."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from flarestep.client._finding import Target, check_option_names
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._status import RunStatus
from flarestep.core.values._durations import MINUTE
from flarestep.testing._errors import SandboxError
from flarestep.testing.driver._driver import Driver
from flarestep.testing.trials._crash_trial import CrashPoint, CrashTrial
from flarestep.testing.trials._outcome import Outcome
from flarestep.testing.trials._reruns import Reruns, TrialOptions

_SHIFT_MILLIS = MINUTE + 1001


@dataclass(frozen=True, slots=True)
class CrashReport:
    """What was tried, and found harmless."""

    status: RunStatus
    """How the run ends without a crash."""
    crashes: list[str]
    effects: list[str]
    """The steps that were seen to change something. An effect of any other step is out of sight."""
    blocked: list[str]
    """The side effects at which a crash would leave the run waiting for an operator."""


async def crash_everywhere(
    template: Driver, workflow: Target, payload: Any, variables: Mapping[str, Any], options: TrialOptions
) -> CrashReport:
    check_option_names(options, TrialOptions.__optional_keys__, "crash_everywhere")
    template.adopt(workflow)
    target = workflow if isinstance(workflow, Workflow) else template.registry[workflow]
    reruns = Reruns(template, target, payload, variables, options)
    clean, outcome = await reruns.play(_trial(reruns, ()), explore=True)
    reruns.check_ending(outcome.status, "With no crash at all")
    reruns.add(clean.findings, "with no crash")
    reruns.raise_findings("crash")
    reruns.check_names(point.step for point in clean.points)
    report = CrashReport(outcome.status, [], list(clean.effects), [])
    await reruns.then_go_back(_try_each(reruns, clean, outcome, report), _trial(reruns, ()))
    reruns.raise_findings("crash")
    return report


def _trial(reruns: Reruns, plan: Sequence[CrashPoint]) -> Callable[..., CrashTrial]:
    return partial(CrashTrial, plan=plan, may_repeat=reruns.may_repeat)


async def _try_each(reruns: Reruns, clean: CrashTrial, first: Outcome, report: CrashReport) -> None:
    # What differs between two runs that have no crash, such as ids and times, is no sign of harm.
    # Every trial replays after its crash, so it is enough for this one to do so at each step.
    _, second = await reruns.play(_trial(reruns, ()), shift=_SHIFT_MILLIS)
    expected, usual = first.shared_with(second), set(clean.points)
    plans: deque[tuple[CrashPoint, ...]] = deque((point,) for point in _choose(reruns, clean.points))
    while plans and not reruns.has_seen_enough:
        plan = plans.popleft()
        where = f"with a crash {', and then '.join(map(str, plan))}"
        try:
            trial, outcome = await reruns.play(_trial(reruns, plan))
        except SandboxError as error:
            reruns.add([str(error)], where)
            continue
        if len(trial.crashes) == len(plan):
            report.crashes.append(", then ".join(map(str, plan)))
        report.blocked.extend([step for step in trial.blocked if step not in report.blocked])
        reruns.add(trial.findings or outcome.departures_from(expected, plan[0].subject), where)
        if len(plan) == 1:  # it takes one crash to make a recover run, and another to crash in it
            recoveries = [point for point in trial.points if point.phase == "recover" and point not in usual]
            plans.extend((*plan, point) for point in _choose(reruns, recoveries))


def _choose(reruns: Reruns, points: list[CrashPoint]) -> list[CrashPoint]:
    """Of a step that is tried many times, the first attempt and the last."""
    last = {point._replace(execution=1): point for point in points}
    return [
        point
        for point in dict.fromkeys(points)
        if point.execution == 1 or last[point._replace(execution=1)] == point
        if reruns.is_chosen(point.step)
    ]
