"""One action on the runs that a filter picks or that were ticked: the question, the start and the progress.

The question fixes its runs, by the time at which it was asked or by how each ticked run stood. So a confirmation that
comes late or twice reaches no run that has got into trouble since.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from starlette.exceptions import HTTPException
from starlette.responses import Response

from flarestep.client.bulk._action import BulkAction
from flarestep.client.bulk._controlling import UNFINISHED, ControlName
from flarestep.client.bulk._planning import plan_control, plan_resolution
from flarestep.core.model._holds import Hold
from flarestep.core.model._keys import StepKey, unescape
from flarestep.core.model._status import RunStatus, State
from flarestep.core.model.finding._overview import CountRow, Counts
from flarestep.core.values._durations import from_epoch_millis, to_epoch_millis, to_iso
from flarestep.core.values._errors import InvalidInputError, NotFoundError, show
from flarestep.core.values._names import digest
from flarestep.web._answers import AnswerForm, forms_for
from flarestep.web._filters import RETRYING, Filter
from flarestep.web._jobs import Job
from flarestep.web._visit import Visit
from flarestep.web.pages._actions import check_confirmed, read_answer_form

_SAMPLE = 5
_RUNS_READ_FOR_CHOICES = 100
_QUICK_SECONDS = 0.3


class Action(NamedTuple):
    name: str
    verb: str
    past: str
    states: list[State]
    meaning: str


ACTIONS = {
    each.name: each
    for each in (
        Action("retry", "Retry", "retried", [State.FAILED], "Each goes on from its failure, with its finished steps."),
        Action(
            "resume",
            "Resume",
            "resumed",
            [State.PAUSED, State.BLOCKED],
            "A paused run goes on. A blocked one looks again, with the code that is deployed now.",
        ),
        Action("resolve", "Answer", "answered", [State.BLOCKED], "Each gets the same answer."),
        Action("cancel", "Cancel", "cancelled", UNFINISHED, "Each stops for good, and its steps are undone."),
    )
}


class Choice(NamedTuple):
    """An answer that blocked runs can share."""

    step: str
    attempt: int
    form: AnswerForm


def actions_for(state: str) -> list[Action]:
    """Those that a list of runs in this state offers. An answer needs a list of blocked runs alone."""
    if not state:
        return [action for action in ACTIONS.values() if action.name != "resolve"]
    return [action for action in ACTIONS.values() if (State.WAITING if state == RETRYING else state) in action.states]


class _Request:
    def __init__(self, visit: Visit) -> None:
        self._client = visit.client
        self.fields: Mapping[str, str] = {**visit.request.query_params, **visit.form}
        if (action := ACTIONS.get(self.fields.get("action", ""))) is None:
            raise InvalidInputError(f"The action {show(self.fields.get('action'))} is unknown. Start from a list.")
        self.action, self.where = action, Filter.read(self.fields)
        self.ticked = [value.split(" ") for name, value in visit.form.items() if name.startswith("run-")]
        self.is_by_filter = visit.request.method == "GET" or "by_filter" in visit.form
        if not self.is_by_filter and (not self.ticked or any(len(each) < 2 for each in self.ticked)):
            raise InvalidInputError("No run is selected, so nothing was changed. Tick some, and try again.")
        if self.is_by_filter and not self.where.query():
            raise InvalidInputError("The filter is empty, and would pick every run. Choose a workflow or a state.")
        self.asked_at = visit.form.get("asked_at") or to_iso(visit.client.adapter.now() + 1)
        self.back = visit.url(self.where.page, **self.where.query())

    @property
    def options(self) -> dict[str, Any]:
        options = {name: value for name, value in self.where.options.items() if value}
        is_of_trouble = self.where.is_of_trouble or self.action.name in ("retry", "resolve")
        return options | {"troubled_before" if is_of_trouble else "created_before": self.asked_at}

    async def statuses(self) -> list[RunStatus]:
        """Of the ticked runs that can take the action and, once the question has been asked, still stand as then."""

        async def read(run_id: str, workflow: str, *standing: str) -> RunStatus | None:
            with suppress(NotFoundError):
                status = await self._client.get(workflow, run_id).status()
                if status.state in self.action.states and standing in ((), (_standing(status, self.action),)):
                    return status
            return None

        return list(filter(None, await asyncio.gather(*(read(*each) for each in self.ticked))))

    async def plan(self) -> BulkAction:
        options = self.options if self.is_by_filter else {"runs": await self.statuses()}
        adapter, name = self._client.adapter, cast(ControlName, self.action.name)
        if self.action.name == "resolve":
            kind, attempt, step = self.choice
            return await plan_resolution(adapter, step, read_answer_form(kind, {}), attempt, options)
        plan = await plan_control(adapter, name, options)
        if "created_before" not in options or (name == "cancel" and not self.where.state):
            return plan
        # No filter goes by when a run became paused or began to wait.
        asked_at = from_epoch_millis(to_epoch_millis(self.asked_at))
        unchanged = [run for run in plan.runs if run.updated_at is None or run.updated_at < asked_at]
        return await plan_control(adapter, name, {"runs": unchanged})

    @property
    def choice(self) -> tuple[str, int, str]:
        kind, attempt, step = [*self.fields.get("choice", "").split(" ", 2), "", ""][:3]
        if kind not in ("not-done", "keep") or not (attempt.isascii() and attempt.isdigit() and len(attempt) < 9):
            raise InvalidInputError("No answer is chosen, so nothing was changed. Start from the list again.")
        return kind, int(attempt), step


def _standing(status: RunStatus, action: Action) -> str:
    """A cancel is meant for a run however far it has come since."""
    signs = (status.state, str(status.troubled_at), *(hold.event_type for hold in status.holds))
    return "any" if action.name == "cancel" else digest(*signs)[:12]


async def ask(visit: Visit) -> Response:
    request, client = _Request(visit), visit.client
    action, choices, chosen = request.action, [], None
    if request.is_by_filter:
        only: dict[str, Any] = (
            {"state": action.states[0]} if len(action.states) == 1 and not request.where.state else {}
        )
        runs = (await client.page(limit=_RUNS_READ_FOR_CHOICES, **request.options | only)).runs
    else:
        runs = await request.statuses()
    if action.name == "resolve":
        choices = _choices_among(await asyncio.gather(*(_with_holds(visit, run) for run in runs)))
    if action.name == "resolve" and "choice" in request.fields:
        chosen = next((each for each in choices if (each.form.kind, each.attempt, each.step) == request.choice), None)
        counts = (plan := await request.plan()).counts
        runs = list(plan.runs)
    elif request.is_by_filter:
        counts = await client.counts(**request.options)
    else:
        counts = Counts.from_rows(CountRow(run.workflow, run.state, 1) for run in runs)
    runs = [run for run in runs if run.state in action.states]
    fields = {"by_filter": "1"} if request.is_by_filter else {
        f"run-{number}": f"{run.instance_id} {run.workflow} {_standing(run, action)}" for number, run in enumerate(runs)
    }  # fmt: skip
    return visit.render(
        "many.html",
        action=action,
        where=request.where,
        is_by_filter=request.is_by_filter,
        total=sum(counts.of(state) for state in action.states),
        ticked=len(request.ticked),
        counts=counts,
        sample=runs[:_SAMPLE],
        choices=choices,
        chosen=chosen,
        fields=fields | {"action": action.name, "asked_at": request.asked_at},
        back=request.back,
    )


async def _with_holds(visit: Visit, listed: RunStatus) -> tuple[Hold, ...]:
    """Not every backend lists them."""
    with suppress(NotFoundError):
        return listed.holds or (await visit.client.get(listed.workflow, listed.id).status()).holds
    return ()


def _choices_among(holds_of_runs: list[tuple[Hold, ...]]) -> list[Choice]:
    """`Done` is not among them, since each run has a result of its own."""
    holds = (hold for holds in holds_of_runs for hold in holds if hold.blocks)
    choices = (
        Choice(_without_scope(hold.step), hold.attempt, form)
        for hold in holds
        for form in forms_for(hold)
        if form.kind != "done"
    )
    return list(dict.fromkeys(choices))


def _without_scope(step: str) -> str:
    """So that one answer serves all the items of a `map`."""
    key = StepKey.parse(step)
    return unescape(key.path.removeprefix(key.scope)) or step


async def start(visit: Visit) -> Response:
    request, job_id, counted = _Request(visit), visit.form.get("form_id", ""), visit.form.get("counted", "")
    if request.action.name in ("cancel", "resolve"):
        check_confirmed(visit.form)
    if not (job_id and "asked_at" in visit.form and counted.isascii() and counted.isdigit() and len(counted) < 12):
        raise InvalidInputError("This form does not say what was counted, so nothing was changed. Start from a list.")
    if (job := visit.jobs.get(job_id)) is None:
        visit.jobs.add(job_id, job := Job(visit.client.adapter, request.plan, int(counted), request.back))
    await asyncio.wait([job.work], timeout=_QUICK_SECONDS)
    return visit.redirect("progress", job=job_id, action=request.action.name)


def _job_of(visit: Visit) -> Job:
    if (job := visit.jobs.get(visit.param("job"))) is None or visit.param("action") not in ACTIONS:
        raise HTTPException(
            404,
            "This server does not know of that action: it has been restarted, or another process has it. "
            "The lists show how the runs stand, and it is safe to ask again for those that are left.",
        )
    return job


async def progress(visit: Visit) -> Response:
    job, at = _job_of(visit), {"job": visit.param("job"), "action": visit.param("action")}
    visit.keep_current(None if job.work.done() else 1, "progress", **at)
    return visit.render("progress.html", job=job, action=ACTIONS[at["action"]], at=at)


async def stop(visit: Visit) -> Response:
    _job_of(visit).is_stopped = True
    return visit.redirect("progress", job=visit.param("job"), action=visit.param("action"))
