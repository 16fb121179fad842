"""Runs one workflow again and again, each time from the same state, and collects what its trials find."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from inspect import isawaitable
from typing import Any, TypedDict, TypeVar

from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._keys import StepKey
from flarestep.core.model._status import RunStatus, State
from flarestep.core.ports import make_event
from flarestep.core.values._codec import encode_input
from flarestep.core.values._durations import Duration, from_epoch_millis, to_millis
from flarestep.core.values._names import check_event_type, to_instance_id
from flarestep.testing._errors import SandboxError
from flarestep.testing._step_names import is_named, quote_all
from flarestep.testing.driver._driver import Driver, SandboxOptions
from flarestep.testing.driver._world import View, view_of, world_of
from flarestep.testing.trials._outcome import Outcome
from flarestep.testing.trials._trial import Trial

T = TypeVar("T", bound=Trial)

_MOST_FINDINGS = 10


class TrialOptions(TypedDict, total=False):
    events: Mapping[str, Any] | Iterable[tuple[str, Any]]
    """The types and payloads of the events that the run is sent."""
    cancel_after: Duration
    fails_with: type[BaseException] | str
    """The error, or its name, that the run is meant to end in."""
    may_repeat: Sequence[str]
    only: Sequence[str]
    """The steps to try it at."""
    observe: Callable[[], Any]
    """Reads the state that counts as an effect, instead of all that the steps can reach."""
    reset: Callable[[], Any]
    """Clears state outside the process before each rerun."""
    check: Callable[[], Any]
    """Makes assertions after each rerun."""


class Reruns:
    def __init__(
        self,
        template: Driver,
        workflow: Workflow[Any, Any],
        payload: Any,
        variables: Mapping[str, Any],
        options: TrialOptions,
        versions: Sequence[Workflow[Any, Any]] = (),
    ) -> None:
        """`versions` are workflows that trials will run beside the template's."""
        self._template, self._workflow, self._payload, self._options = template, workflow, payload, options
        events = options.get("events", ())
        self._events = list(events.items() if isinstance(events, Mapping) else events)
        self.may_repeat, self._only = (_names(options.get(key, ())) for key in ("may_repeat", "only"))
        self._world = world_of([*template.workflows.values(), *versions], {**variables, "env": template.env})
        self._findings: dict[str, str] = {}
        self._reset_database = template.database.bookmark()

    async def play(
        self, begin: Callable[[Driver, Callable[[], View]], T], *, explore: bool = False, shift: int = 0
    ) -> tuple[T, Outcome]:
        """`explore` adds the steps' functions to what is watched. `shift` starts later, and replays at each step."""
        self._world.reset()
        self._reset_database()
        await _call(self._options.get("reset"))
        self._look()  # here, a mistake in observe= is not taken for a step's failure
        template = self._template
        own = SandboxOptions(start=from_epoch_millis(template.store.time + shift), always_replay=shift > 0)
        driver = Driver(**template.options | own)
        try:
            driver.register(template.workflows.values())
            driver.watcher.mocks = template.watcher.mocks
            driver.dead_ends.may_time_out = template.dead_ends.may_time_out
            driver.dead_ends.how_to_send = "Pass events={{{!r}: ...}}"
            if explore:
                driver.watcher.on_function = lambda fn: self._world.add(_name_of(fn), fn)
            trial = begin(driver, self._look)
            status = await self._see_through(trial)
            await self._check(trial)
            return trial, Outcome.of(status, [run async for run in driver.client.runs()])
        finally:
            await driver.aclose()

    async def then_go_back(self, search: Awaitable[None], begin: Callable[[Driver, Callable[[], View]], Trial]) -> None:
        """Await the search, and then leave all as it is now, which is as the undisturbed trial `begin` leaves it."""
        go_back = self._bookmark()
        try:
            await search
            if "reset" in self._options:  # state outside the process cannot be put back, only made again
                await self.play(begin)
                go_back = self._bookmark()
        finally:
            for restore in go_back:
                restore()

    def _bookmark(self) -> list[Callable[[], None]]:
        return [self._world.bookmark(), self._template.database.bookmark()]

    def _look(self) -> View:
        if "observe" not in self._options:
            return self._world.view()
        observed = self._options["observe"]()
        if asyncio.iscoroutine(observed):
            observed.close()
            raise SandboxError("observe= is an async function. Pass a plain one.")
        return view_of("observe()", observed, self._world.packages)

    async def _see_through(self, trial: Trial) -> RunStatus:
        driver = trial.driver
        run = await driver.client.dispatch(self._workflow, self._payload)
        address = RunAddress(run.workflow, to_instance_id(run.workflow, run.id))
        events = [
            (event_type, make_event(encode_input(payload, f'"{check_event_type(event_type)}" event')))
            for event_type, payload in self._events
        ]
        await trial.begin(address, events)
        if "cancel_after" in self._options:
            until = driver.store.time + to_millis(self._options["cancel_after"], "cancel_after")
            await driver.advance_to(until, trial.intervene)
            if not (await run.status()).state.finished:
                await run.cancel()
        status = await _finish(trial, address)
        # Runs that it dispatched and did not await have effects too.
        ended = {address.instance_id}
        while others := [s async for s in driver.client.runs() if s.instance_id not in ended]:
            for other in reversed(others):
                ended.add(other.instance_id)
                if other.workflow in driver.workflows:
                    await _finish(trial, RunAddress(other.workflow, other.instance_id))
        return status

    async def _check(self, trial: Trial) -> None:
        try:
            await _call(self._options.get("check"))
        except AssertionError as error:
            trial.findings[f"Failed check: {error or 'an assertion in check= does not hold'}"] = None

    # What the options ask for.

    def check_failure(self, status: RunStatus, when: str) -> None:
        """A run that fails early by mistake would pass every trial, having tested nothing."""
        if status.error is not None and (name := status.error.type.rpartition(".")[2]) != self._meant_error:
            raise SandboxError(f"{when}: {status.to_error()}\nIf the test means it to, pass fails_with={name!r}.")

    def check_ending(self, status: RunStatus, when: str) -> None:
        self.check_failure(status, when)
        if status.error is None and self._meant_error is not None:
            raise SandboxError(
                f'{when}, "{status.workflow}" is {status.state}, but fails_with= is {self._meant_error}.'
            )
        if "cancel_after" in self._options and status.state is State.COMPLETE:
            raise SandboxError(f'"{status.workflow}" is complete before it can be cancelled. Lower cancel_after=.')

    @property
    def _meant_error(self) -> str | None:
        meant = self._options.get("fails_with")
        return meant if meant is None or isinstance(meant, str) else meant.__name__

    def check_names(self, taken: Iterable[str]) -> None:
        steps = [step for step in dict.fromkeys(taken) if StepKey.parse(step).role is None]
        for name in (*self.may_repeat, *self._only):
            if not any(is_named(step, name) for step in steps):
                raise SandboxError(f'The run took no step "{name}". It took {quote_all(steps)}.')

    def is_chosen(self, step: str) -> bool:
        return not self._only or any(is_named(StepKey.parse(step).path, name) for name in self._only)

    # Findings.

    def add(self, findings: Iterable[str], where: str) -> None:
        for finding in findings:
            if all(_gist(finding) != _gist(known) for known in self._findings):
                self._findings[finding] = where

    @property
    def has_seen_enough(self) -> bool:
        return len(self._findings) >= _MOST_FINDINGS

    def raise_findings(self, verb: str) -> None:
        if self._findings:
            lines = [f"- {finding}\n  Seen {where}." for finding, where in self._findings.items()]
            raise SandboxError("\n".join([f'"{self._workflow.name}" is not safe to {verb}.', *lines]))


async def _finish(trial: Trial, run: RunAddress) -> RunStatus:
    return await trial.driver.skip_until(run, lambda status: status.state.finished, trial.intervene)


async def _call(callback: Callable[[], Any] | None) -> None:
    if callback is not None and isawaitable(result := callback()):
        await result


def _names(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _name_of(fn: Any) -> str:
    """A method's state is best named after its object."""
    return type(getattr(fn, "__self__", fn)).__name__


def _gist(finding: str) -> str:
    """Leaves out what differs when one fault shows in several trials: ids, counts and a map's indexes."""
    return re.sub(r"wf_[\w-]+|#\d+|(?<=/)\d+(?=/)|`[^`]*`( went from \S+ to \S+)?|once|twice|\d+ times", "", finding)
