"""Finds the points at which a run can rest, deploys new code at each, and compares the effects with no deploy's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from flarestep.client._finding import check_option_names
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._holds import Hold
from flarestep.core.model._status import RunStatus
from flarestep.core.values._errors import InvalidInputError
from flarestep.histories._verdicts import reason_of
from flarestep.testing._errors import SandboxError
from flarestep.testing._step_names import quote_all
from flarestep.testing.driver._driver import Driver
from flarestep.testing.trials._deploy_trial import START, DeployTrial, RestPoint
from flarestep.testing.trials._firings import changed_effects
from flarestep.testing.trials._reruns import Reruns, TrialOptions


class DeployOptions(TrialOptions, total=False):
    may_block: bool
    """Whether a run may be blocked by the deploy. It still has to finish after a rollback."""


@dataclass(frozen=True, slots=True)
class DeployReport:
    """What was tried, and found harmless."""

    status: RunStatus
    """How the run ends with the old code alone."""
    deploys: list[str]
    effects: list[str]
    """The steps whose effects were counted, in either version. An effect of any other step is out of sight."""
    blocked: dict[str, Hold]
    """Each of the `deploys` that blocked a run, and why."""


async def deploy_everywhere(
    template: Driver,
    old: Sequence[Workflow[Any, Any]],
    new: Sequence[Workflow[Any, Any]],
    payload: Any,
    variables: Mapping[str, Any],
    options: DeployOptions,
) -> DeployReport:
    check_option_names(options, DeployOptions.__optional_keys__, "deploy_everywhere")
    if not (old and new):
        raise InvalidInputError("deploy_everywhere needs the old code and the new. Pass a workflow for each.")
    reruns = Reruns(template, old[0], payload, variables, options, [*old, *new])
    search = _Search(reruns, lambda plan: partial(DeployTrial, old=old, new=new, plan=plan), options)
    return await search.carry_out([each.name for each in new])


class _Search:
    def __init__(
        self, reruns: Reruns, trial: Callable[[RestPoint | None], Callable[..., DeployTrial]], options: DeployOptions
    ) -> None:
        self._reruns, self._trial, self._may_block = reruns, trial, options.get("may_block", False)

    async def carry_out(self, deployed: list[str]) -> DeployReport:
        reruns = self._reruns
        # A function that is found in the middle of a step looks like its effect, so each version is explored first.
        first, outcome = await reruns.play(self._trial(None), explore=True)
        reruns.check_ending(outcome.status, "With the old code alone")
        reruns.add(first.findings, "with the old code alone")
        reruns.raise_findings("deploy")
        if first.driver.workflows.keys().isdisjoint(deployed):
            raise SandboxError(
                f"The new code has {quote_all(deployed)}, and the run uses {quote_all(list(first.driver.workflows))}. "
                "A run stays with the name that it was dispatched under, so a renamed workflow would leave it with no "
                "worker. Give both versions the same name."
            )
        report = DeployReport(outcome.status, [], [], {})
        await reruns.then_go_back(self._try_each(report), self._trial(None))
        reruns.raise_findings("deploy")
        return report

    async def _try_each(self, report: DeployReport) -> None:
        reruns = self._reruns
        await reruns.play(self._trial(START), explore=True)
        old, old_outcome = await reruns.play(self._trial(None))
        new, new_outcome = await reruns.play(self._trial(START))
        reruns.check_failure(new_outcome.status, "With the new code alone")
        reruns.check_names(point.step for point in (*old.points, *new.points) if point != START)
        report.effects.extend({each.step: None for each in (*old.firings, *new.firings) if not each.is_undo})
        for point in old.points:
            if reruns.has_seen_enough or not (point == START or reruns.is_chosen(point.step)):
                continue
            where = f"with a deploy {point}"
            try:
                trial, outcome = (new, new_outcome) if point == START else await reruns.play(self._trial(point))
            except SandboxError as error:
                reruns.add([str(error)], where)
                continue
            if not trial.has_deployed:  # its branches took other turns this time
                continue
            report.deploys.append(str(point))
            is_rolled_back = trial.block is not None
            if trial.block is not None:
                report.blocked[str(point)] = trial.block[1]
                reruns.add([] if self._may_block else [_blocked(*trial.block)], where)
                where += ", and a rollback"
            endings = dict.fromkeys(
                [old_outcome.ending] if is_rolled_back else [old_outcome.ending, new_outcome.ending]
            )
            if outcome.ending not in endings:
                how = f"the run ended as {outcome.ending}, and with no deploy as {' or '.join(endings)}"
                reruns.add([f"Changed ending: {how}. Put the change under ctx.patched."], where)
            effects = changed_effects(
                trial.firings, old.firings, new.firings, reruns.may_repeat, ends_old=is_rolled_back
            )
            reruns.add([*effects, *trial.findings], where)


def _blocked(workflow: str, hold: Hold) -> str:
    advice = "Fix the bug" if hold.state == "bug" else "Put the change under ctx.patched"
    return (
        f'Blocked run: "{workflow}" was blocked at "{hold.step}". {reason_of(hold)} {advice}. '
        "If the test expects blocks, pass may_block=True."
    )
