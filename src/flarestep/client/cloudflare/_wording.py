"""Cloudflare's errors have no classes. This is the one place that tells them apart by their words."""

import re
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

Refusal: TypeAlias = Literal["duplicate", "not-found", "invalid-id", "ended", "bad-request"]

TERMINATED = "Aborting engine: User called terminate"
ROLLBACK_MISSING = "RollbackMissing"

_ABORT = "Aborting engine:"
_ROUTINE = (f"{_ABORT} User called", f"{_ABORT} Grace period", "Durable Object reset")
_WAIT_TIMEOUT = re.compile(r"(?:\w*Error: )*Execution timed out after [\d.]+ ?ms\.?")
_STEP_LIMIT = re.compile(r"The limit of [\d,]+ steps has been reached")
# The prose around a token differs between the local engine and the hosted one.
_REFUSALS: dict[Refusal, tuple[tuple[str, ...], tuple[int, ...]]] = {
    "duplicate": (("instance.already_exists", "instance.duplicate_in_batch"), (10405, 10415)),
    "not-found": (("instance.not_found",), (10400,)),
    "invalid-id": (("invalid_id",), ()),
    "ended": (("cannot_terminate", "in_finite_state"), ()),
    "bad-request": (("(body)", "invalid_event_type"), (10002,)),
}


def refusal_in(message: str, codes: Iterable[Any] = ()) -> Refusal | None:
    """Why a binding or the REST API turned a request down. None if it may do otherwise next time."""
    listed = list(codes)
    for refusal, (tokens, numbers) in _REFUSALS.items():
        if any(token in message for token in tokens) or any(number in listed for number in numbers):
            return refusal
    return None


def abort_in(message: str) -> str | None:
    """The engine's word that the execution is over, as it has to get it back."""
    start = message.find(_ABORT)
    return None if start < 0 else message[start:]


def is_pause(abort: str) -> bool:
    return abort.startswith(_ABORT) and abort.endswith("pause")


def discards_steps(abort: str) -> bool:
    """Whether the steps in flight are lost with the execution."""
    return abort.startswith(_ABORT) and abort.endswith(("terminate", "restart", "delete"))


def may_be_fatal(message: str) -> bool:
    """Whether an error of the engine's may fail the instance. A request, hibernation and a deploy do not."""
    return not any(routine in message for routine in _ROUTINE)


def is_wait_timeout(name: str, message: str) -> bool:
    """A replay loses the error's name. Other things time out too, such as the engine's own storage."""
    return name == "WorkflowTimeoutError" or _WAIT_TIMEOUT.fullmatch(message) is not None


def is_past_time(message: str) -> bool:
    return "time in the past" in message


def is_step_limit(message: str) -> bool:
    return _STEP_LIMIT.search(message) is not None


def is_refused_for_rollback(message: str) -> bool:
    return "Cannot execute steps during rollback phase" in message


def is_cpu_limit(error: BaseException) -> bool:
    """The runtime raises this in whatever Python is running, before it stops the isolate. Its class is private."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_cpu_limit, error.exceptions))
    return type(error).__name__ == "CpuLimitExceeded" and not isinstance(error, Exception)
