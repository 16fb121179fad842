"""What holds a run up. A hold is a sleep or a wait with a role of its own, so that every backend's history shows it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from flarestep.core.model._failure import Failure
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._names import digest
from flarestep.core.values._sealed import KEYS_VARIABLE, is_sealed, key_id_of, why_unreadable

HoldState: TypeAlias = Literal[
    "in-flight", "unresolved", "undecodable", "diverged", "arguments", "undo", "bug", "limit", "coordinator",
    "key", "altered",
]  # fmt: skip
AnswerKind: TypeAlias = Literal["done", "not-done", "keep"]

EXPECTS = "expects"
"""The attribute of an effect's doubt that holds the shape of its result."""

_DEPLOY = {
    "undecodable": "Deploy code that reads what was stored",
    "diverged": "Deploy the earlier code again, or put the change under ctx.patched",
    "arguments": "Deploy code that passes the same arguments, in the same order",
    "undo": "Deploy code that has this step and its undo again",
    "bug": "Deploy a fix",
    "limit": "Raise limits.steps in wrangler.toml, which needs a paid plan, together with max_steps, and deploy",
    "coordinator": "Add the Coordinator class and its binding, which `flarestep check` prints, and deploy",
    "key": f"Give every worker all the keys, in {KEYS_VARIABLE}",
    "altered": "Restore it from a backup",
}
_MEANINGS: dict[tuple[str, AnswerKind], str] = {
    ("unresolved", "done"): "if it took effect",
    ("unresolved", "not-done"): "to run it again",
    ("undecodable", "done"): "to replace the stored value",
    ("undecodable", "not-done"): "to pass over the stored event",
    ("diverged", "done"): "if it is done already",
    ("diverged", "not-done"): "to let it happen",
    ("diverged", "keep"): "if it was only renamed, to keep the stored results",
    ("arguments", "done"): "if it is done already",
    ("arguments", "not-done"): "to run it with the new arguments",
    ("arguments", "keep"): "to keep the stored results under that name",
    ("undo", "keep"): "to leave the step as it is and undo the others",
}
_ANY_KEY = "any"
_SPELLINGS = {"done": "Done(result)", "not-done": "NotDone()", "keep": "Keep()"}


@dataclass(frozen=True, slots=True)
class Hold:
    """A step that holds its run up. `state` says how:

    - `in-flight`: a side effect is in doubt and may still land. This one moves on by itself.
    - `unresolved`: a side effect is in doubt, and neither `recover` nor an operator has settled it.
    - `undecodable`: today's code cannot read a stored value.
    - `diverged`: today's code asks for something new at a place that the run has passed.
    - `arguments`: today's code would take a stored result for other arguments.
    - `undo`: the run has failed, and today's code lacks the undo of a finished step.
    - `bug`: the run would have ended on a programming error.
    - `limit`: the run has used all the steps that Cloudflare allows it.
    - `coordinator`: the run needs a coordinator, and its Worker has none.
    - `key`: the run's data is encrypted with a key that the worker lacks.
    - `altered`: the run's encrypted data is not as it was written.
    """

    step: str
    state: HoldState
    attempt: int = 0
    event_type: str = ""
    """Addresses an answer to this hold, and to no other."""
    reason: str = ""
    """What was recorded, and what the code now asks for."""
    refuses: tuple[AnswerKind, ...] = ()
    """The answers that other holds in this state take, but not this one."""
    traceback: str = ""
    """That of a bug."""
    expects: str = field(default="", compare=False)
    """The shape of the result that a `Done` needs. That of an effect in doubt is in its history."""

    @property
    def blocks(self) -> bool:
        return self.state != "in-flight"

    @property
    def awaits_code(self) -> bool:
        """Whether a deploy can mend it."""
        return self.state in _DEPLOY

    @property
    def is_unreadable(self) -> bool:
        """Whether it is there for encrypted data that cannot be opened."""
        return self.state in ("key", "altered")

    @property
    def answers(self) -> dict[AnswerKind, str]:
        """What an operator can answer, and when to."""
        return {
            kind: when for (state, kind), when in _MEANINGS.items() if state == self.state and kind not in self.refuses
        }

    @property
    def advice(self) -> str:
        """What to do first, in words that suit code, the command and the inspector alike."""
        if self.state == "in-flight":
            return "The effect may still land. It is checked once its claim_ttl has passed."
        if self.state == "unresolved":
            return (
                f"Ask the provider whether attempt {self.attempt} took effect. Resuming the run asks its recover again."
            )
        return f"{_DEPLOY[self.state]}. The run then goes on by itself, or at once when it is resumed."

    @property
    def remedy(self) -> str:
        calls = [f"run.resolve({self.step!r}, {_SPELLINGS[kind]}) {when}" for kind, when in self.answers.items()]
        lead = "Or call" if self.awaits_code else "To answer, call"
        return f"{self.advice} {lead} {'; or '.join(calls)}." if calls else self.advice

    def __str__(self) -> str:
        return f'At step "{self.step}": {self.reason} {self.remedy}'.replace(":  ", ": ", 1)


def block_key(step: StepKey, state: HoldState, occasion: object) -> StepKey:
    """`occasion` keeps a late answer from reaching a block that recurs after the run has moved on."""
    return step.plus(Role.BLOCK, f"-{state}-{occasion}", "wait")


def unreadable_key(name: str, key_id: str | None) -> StepKey:
    """For the step or wait of this name, whose data is still sealed. With no key, there is no explanation to store.

    `key_id` is None if the data has been altered, and empty if the worker lacks a key to write with.
    """
    step = StepKey.parse(name)
    step = StepKey.parse(step.path) if step.path else StepKey.of_run(Role.WORKFLOW if name else Role.PAYLOAD)
    return block_key(step, "altered", "data") if key_id is None else block_key(step, "key", key_id or _ANY_KEY)


def resolve_key(step: StepKey, firing: int, doubted_at: int) -> StepKey:
    # The time keeps an answer from reaching the same firing after a restart or a retry.
    return step.plus(Role.RESOLVE, f"{firing}-{doubted_at}", "wait")


def turn_key(hold: StepKey, turn: int) -> StepKey:
    """A hold opens another wait after each answer that settles nothing."""
    return hold if turn == 1 else hold.extended(f".{turn}")


def explanation_key(hold: StepKey, explanation: str) -> StepKey:
    return hold.plus(Role.WHY, f"-{digest(explanation)[:6]}")


class Explanation(NamedTuple):
    """The parts of a `Hold` that its name has no room for."""

    reason: str = ""
    refuses: tuple[AnswerKind, ...] = ()
    traceback: str = ""
    expects: str = ""

    @classmethod
    def of_bug(cls, bug: Failure, more: str = "") -> Explanation:
        places = [line.strip() for line in bug.traceback.splitlines() if line.lstrip().startswith('File "')]
        where = f" ({places[-1]})" if places else ""
        reason = f"{bug.type}: {bug.message[:600].rstrip('.')}{where}. That looks like a bug, so nothing is undone."
        return cls(f"{reason} {more}".rstrip(), (), bug.traceback[-2_000:])

    @classmethod
    def from_dict(cls, facts: dict[str, Any]) -> Explanation:
        texts = {name: facts.get(name, "") for name in ("reason", "traceback", "expects")}
        return cls(refuses=tuple(facts.get("refuses", ())), **texts)

    def to_json(self) -> str:
        return dumps(self._asdict())


def answer_address(hold: StepKey) -> str:
    """The event type of answers to a hold, which is the same for all its turns."""
    return "@" + hold.text


def hold_at(name: str, explanations: Mapping[str, str] = {}) -> Hold | None:
    """The hold that a pending sleep or wait stands for. `explanations` are by `answer_address`."""
    if "@" not in name:
        return None
    key = StepKey.parse(name, "wait").without(Role.AGAIN)
    if (role := key.role) not in (Role.SETTLE, Role.RESOLVE, Role.STALE, Role.BLOCK):
        return None
    step, detail = key.before(Role(role)), key.roles[-1][1].partition(".")[0]
    address = answer_address(step.plus(Role(role), detail))
    number, _, rest = detail.partition("-")
    if role in (Role.SETTLE, Role.RESOLVE):
        if not number.isdecimal():
            return None
        is_settling = role == Role.SETTLE
        return Hold(
            step.text, "in-flight" if is_settling else "unresolved", int(number), "" if is_settling else address
        )
    if (state := "undecodable" if role == Role.STALE else rest.partition("-")[0]) not in _DEPLOY:
        return None
    explanation = _explain(state, rest.partition("-")[2], explanations.get(address))
    return Hold(step.text, cast(HoldState, state), 0, address, *explanation)


def _explain(state: str, occasion: str, stored: str | None) -> Explanation:
    if stored is not None and is_sealed(stored):
        return Explanation(f"The reason {why_unreadable(key_id_of(stored))}.")
    if stored is not None or state not in ("key", "altered"):
        return Explanation.from_dict(loads(stored or "{}"))
    if occasion == _ANY_KEY:
        return Explanation("The run's data has to be encrypted, and the worker has no usable key.")
    return Explanation(f"What is stored for it {why_unreadable(occasion if state == 'key' else None)}.")


def holds_among(pending_names: Iterable[str], explanations: Mapping[str, str] = {}) -> tuple[Hold, ...]:
    return tuple(filter(None, (hold_at(name, explanations) for name in pending_names)))


def explanations_among(outputs: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """Picks them from a history, given as the name and the output of each step."""
    keys = ((StepKey.parse(name), output) for name, output in outputs if output and "@" in name)
    return {answer_address(key.before(Role.WHY)): output for key, output in keys if key.role == Role.WHY}


def write_holds(pending_names: Iterable[str], explanations: Mapping[str, str]) -> list[str]:
    """As a store keeps them: a name, and on a second line its explanation if it has one."""
    holds = ((name, hold) for name in pending_names if (hold := hold_at(name)))
    return [f"{name}\n{explanations.get(hold.event_type, '')}".rstrip() for name, hold in holds]


def read_holds(stored: Iterable[str]) -> tuple[Hold, ...]:
    lines = [text.partition("\n") for text in stored]
    explanations = {hold.event_type: more for name, _, more in lines if more and (hold := hold_at(name))}
    return holds_among((name for name, _, _ in lines), explanations)
