"""`ctx.continue_as_new` and `ctx.should_continue_as_new`. The backend makes the change of generation itself."""

import asyncio
import dataclasses
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from flarestep.core.define._continuing import continues
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.replay._current import CURRENT
from flarestep.core.replay._endings import Endings
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.journal._journal import constant
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._json import dumps
from flarestep.core.values._sealed import MAX_SEALED_BYTES, check_sealed_size


def next_envelope(envelope: Envelope, payload_json: str, now: int) -> Envelope:
    """The backend gives it a new salt, and so its own provider keys and children."""
    return dataclasses.replace(envelope, payload_json=payload_json, created_millis=now, scheduled_millis=None)


def _check_place(scope: Scope, name: str) -> None:
    if scope.prefix or CURRENT.get() is not scope or asyncio.current_task() is not scope.owner:
        raise InvalidInputError(
            f"In {scope.replay}, ctx.{name} is used in a branch, a task or a step. It is about the whole run, "
            "so return from there and use it in the workflow's own function."
        )


def write_state(scope: Scope, state: Any) -> str:
    replay = scope.replay
    _check_place(scope, "continue_as_new")
    if not continues(replay.workflow):
        raise InvalidInputError(
            f"The {replay} continues as new, but its function does not show that it may, so on Cloudflare its "
            "events would be lost. Write ctx.continue_as_new(...) in the workflow's own function."
        )
    if replay.workflow.debounce is not None:
        raise InvalidInputError(
            f"The {replay} is debounced, so a later run could take the place of its next generation. "
            "Continue as new in a child workflow."
        )
    try:
        text = replay.workflow.write_payload(state)
        next_envelope(replay.envelope, text, replay.now()).check_size()
        if replay.services.max_value_bytes == MAX_SEALED_BYTES:
            check_sealed_size(dumps(replay.envelope.metadata) + text, "state, with the run's metadata,")
    except InvalidInputError as error:
        raise InvalidInputError(f"The {replay} cannot continue as new with that state. {error}") from None
    return text


async def continue_as_new(scope: Scope, payload_json: str) -> NoReturn:
    """Workflow code is unwound as it is when a run is suspended, so that no handler of errors can stop it."""
    replay = scope.replay
    _check_place(scope, "continue_as_new")
    await Endings(replay).admit(scope.gate, None)
    await replay.coordinator_for(StepKey.of_run(Role.WORKFLOW), "continue_as_new")
    replay.next_payload_json = payload_json
    replay.seal()
    raise asyncio.CancelledError


def should_continue_as_new(scope: Scope) -> bool:
    """The first reading that is True is noted by its number. Every earlier one was False, and every later is True."""
    replay, journal = scope.replay, scope.replay.journal
    _check_place(scope, "should_continue_as_new")
    if replay.is_long or replay.is_sealed:
        return replay.is_long
    replay.length_readings += 1
    key = StepKey.of_run(Role.LONG, replay.length_readings)
    if not journal.has(key) and (not journal.is_long or replay.frontier.may_have_passed("")):
        return False
    replay.is_long = True
    note = replay.note(scope.gate.lineage, key, partial(constant, True))
    if not journal.is_done(key):  # nothing that follows from the answer may be stored before the answer is
        stop = ExitStack()
        stop.enter_context(replay.frontier.stopped())
        note.add_done_callback(lambda _: stop.close())
    return True
