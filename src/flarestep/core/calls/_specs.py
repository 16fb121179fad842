"""Reads what a step or a child is given. This happens as the call is made, before its body can change anything."""

from collections.abc import Callable
from typing import Any

from flarestep.core.calls._steps import StepSpec
from flarestep.core.define._workflow import read_timeout
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import Fingerprint
from flarestep.core.replay._interceptor import Invocation
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.journal._call import Call, Weight
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._durations import Duration
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._fingerprint import digest_arguments, digest_function
from flarestep.core.values._retry import Retry, check_retry
from flarestep.core.values._signatures import can_take, describe_body


def step_spec(
    scope: Scope,
    key: StepKey,
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    retry: Retry | None = None,
    timeout: Duration | None = None,
    returns: Any = None,
    side_effect: bool = False,
    undo: Callable[..., Any] | None = None,
    *,
    waits: bool = False,
    rolls_back: bool = False,
) -> StepSpec:
    replay = scope.replay
    codec, is_async = describe_body(fn, returns)
    millis = replay.workflow.step_timeout_millis if timeout is None else read_timeout(timeout)
    policy = replay.workflow.step_retry if retry is None else check_retry(retry, "retry")
    if undo is not None:
        _check_undo(undo, len(args), rolls_back)
    if side_effect and not (codec.typed or rolls_back):
        raise InvalidInputError(
            "A side effect must declare its result, or the result could turn out unstorable after the effect. "
            "Annotate the function (-> None will do) or pass returns=."
        )
    weight = Weight.EFFECT if side_effect or undo is not None else Weight.PROGRESS if waits else Weight.PLAIN
    # A plain step is known by its arguments alone, unless a retry could set it aside and have to recognise it.
    thorough = weight is Weight.EFFECT or replay.has_met_error
    fingerprint = digest_arguments(fn, args, env=replay.services.env, thorough=thorough)
    if thorough:
        in_handler = weight is Weight.EFFECT and replay.tasks.is_in_handler()
        fingerprint = str(Fingerprint(fingerprint, digest_function(fn), undo is not None, in_handler))
    call = Call(key, weight, codec, fingerprint, scope.is_positional, side_effect)
    return StepSpec(call, Invocation(fn, args, is_async, millis, side_effect), policy, undo)


def child_call(scope: Scope, key: StepKey, payload: Any, codec: Codec = PLAIN) -> Call:
    arguments = digest_arguments(None, (payload,), env=scope.replay.services.env, thorough=True)
    undoable = key.role == Role.CALL  # its undo is to cancel the child
    fingerprint = Fingerprint(arguments, "", undoable, scope.replay.tasks.is_in_handler())
    return Call(key, Weight.EFFECT, codec, str(fingerprint), scope.is_positional)


def _check_undo(undo: Callable[..., Any], arguments: int, gets_connection: bool) -> None:
    """Before the step runs, since a refund that cannot be called would otherwise be found only when it is owed."""
    check_callable(undo, "undo")
    if not can_take(undo, count := gets_connection + 1 + arguments):
        first = "the connection, the step's result" if gets_connection else "the step's result"
        raise InvalidInputError(
            f"undo={undo.__name__} cannot be called with {count} argument{'s' if count > 1 else ''}. "
            f"Make it take {first}, and then each of the step's arguments."
        )


def check_callable(callback: object, what: str) -> None:
    if callback is not None and not callable(callback):
        raise InvalidInputError(f"{what}= is {show(callback)}. Pass a function.")
