"""What happened to one call, in order: its earlier errors, its retries, and how a doubt about it was settled."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from flarestep.client.views._calls import Call, Part
from flarestep.client.views._outcomes import found_no_effect, is_firing
from flarestep.core.model._answers import read_answer
from flarestep.core.model._failure import Failure
from flarestep.core.model._keys import Role
from flarestep.core.values._json import loads

_ANSWERS = {
    "done": "An operator answered that it happened.",
    "not-done": "An operator answered that it did not happen.",
    "keep": "An operator answered that the stored results stand.",
    None: "The run was told to look again.",
}


class Line(NamedTuple):
    at: datetime | None
    text: str
    error: Failure | None = None


def story_of(call: Call) -> list[Line]:
    """Empty for a call whose state and outcome say it all."""
    lines: list[Line] = []
    retries = firings = 0
    for part in call.parts:
        if (again := int(part.key.detail(Role.AGAIN) or 0)) > retries:
            retries = again
            lines.append(Line(part.step.started_at, "The run was retried, and made this call again."))
        if call.kind == "effect" and is_firing(part):
            firings += 1
            lines += _firing(part, firings) if len(call.steps) > 1 else ()
        else:
            lines += _lines(call, part)
    return lines


def _firing(part: Part, number: int) -> Iterator[Line]:
    step = part.step
    if step.ended_at is not None:
        ending = {"complete": "succeeded", "in-doubt": "was left in doubt"}.get(step.state, "failed")
        yield Line(step.ended_at, f"Attempt {number} {ending}.", step.error)


def _lines(call: Call, part: Part) -> Iterator[Line]:
    step, at = part.step, part.step.ended_at
    if part.role == Role.RECOVER and at is not None:
        if step.error is None or found_no_effect(step.error):
            yield Line(at, f"Its recover found that it {'did not happen' if step.error else 'had happened'}.")
        else:
            yield Line(at, "Its recover could not tell whether it had happened.", step.error)
    elif part.role in (Role.RESOLVE, Role.BLOCK, Role.STALE) and (step.kind, step.state) == ("wait", "complete"):
        unseen = "An operator answered, or told the run to look again."
        yield Line(at, unseen if step.output_json is None else _ANSWERS[read_answer(step.output_json)[0]])
    elif part.role == Role.MISFIT and step.output_json:
        yield Line(at, f"The result in that answer did not fit: {loads(step.output_json)}.")
    elif part.role == Role.INVALID:
        facts = loads(step.output_json or "null")
        yield Line(at, f"An event did not fit, and was skipped{': ' + facts['reason'] if type(facts) is dict else ''}.")
    elif call.kind in ("step", "dispatch"):
        for earlier in step.earlier_errors:
            yield Line(earlier.at, f"Attempt {earlier.attempt} failed.", Failure(earlier.type, earlier.message))
        if step.state == "failed" and step is not call.steps[-1]:
            yield Line(at, f"Attempt {step.attempts} failed, which was its last.", step.error)
