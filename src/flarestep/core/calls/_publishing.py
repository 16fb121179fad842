"""`ctx.publish` and `current_step().publish`. Neither leaves anything in the journal, so neither can block a run."""

import asyncio
from typing import Any

from flarestep.core.model._envelope import Envelope
from flarestep.core.replay._current import CURRENT, CurrentStep
from flarestep.core.replay._outlet import Outlet
from flarestep.core.replay._replay import Replay
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.tasks._tasks import Strand
from flarestep.core.sharing._stream import MAX_ITEM_BYTES
from flarestep.core.values._codec import encode_input
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._json import byte_size, dumps
from flarestep.core.values._names import digest
from flarestep.core.values.exact._notes import without_notes

_UNDO_PATIENCE_SECONDS = 1


def _write_item(envelope: Envelope, value: Any, step: CurrentStep | None = None) -> str:
    what = f"item that {envelope.address} publishes"
    text = without_notes(encode_input(value, what))
    if (size := byte_size(text)) > MAX_ITEM_BYTES:
        raise InvalidInputError(f"The {what} is {size:,} bytes; the limit is {MAX_ITEM_BYTES:,}. Publish it in parts.")
    origin = "" if step is None else f',"step":{dumps(step.name)},"attempt":{step.attempt}'
    return f'{{"value":{text}{origin}}}'


def _outlet_of(replay: Replay) -> Outlet:
    if replay.outlet is None:
        replay.outlet = Outlet(
            replay.envelope, replay.services, replay.journal.engine, replay.tasks, replay.workflow.retention
        )
    return replay.outlet


def _add(replay: Replay, text: str, mark: str | None = None, sent: asyncio.Future[None] | None = None) -> None:
    (outlet := _outlet_of(replay)).add(text, mark, sent)
    if outlet.sending is not None and outlet.sending not in replay.unsettled:
        replay.track((), outlet.sending)  # a reader stops at the run's end, so that comes after the last item


def write_own_item(scope: Scope, value: Any) -> str | None:
    """None where the run is only being checked."""
    if isinstance(current := CURRENT.get(), CurrentStep) and current.envelope is scope.envelope:
        raise InvalidInputError(
            f'Step "{current.name}" of {scope.replay} calls ctx.publish. In a step, use current_step().publish.'
        )
    is_checked = not scope.replay.services.is_traced or scope.replay.frontier.fingerprints is not None
    return None if is_checked else _write_item(scope.envelope, value)


async def publish(scope: Scope, text: str | None) -> None:
    """An item is known by its scope, its value and a count of equal ones, so that moving it in a deploy is harmless."""
    if text is None:
        return
    replay = scope.replay
    uses, identity = _outlet_of(replay).uses, digest(scope.prefix, replay.services.digest_key + text)
    uses[identity] += 1
    if scope.gate.has_lost or _is_behind(scope):
        return
    sent: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    _add(replay, text, f"{identity}.{uses[identity]}", sent)
    await sent


def _is_behind(scope: Scope) -> bool:
    """Whether an earlier execution surely went on from here. If it is not sure, the stream's marks decide."""
    replay = scope.replay
    if replay.retries or not replay.frontier.may_have_passed(scope.prefix):
        return False
    strand: Strand | None = replay.tasks.strand()
    while strand is not None:
        if strand.started:  # the calls of the workflow's own tasks cannot be told apart
            return False
        strand = strand.creator
    return True


async def publish_from_step(scope: Scope, step: CurrentStep, value: Any) -> None:
    """It does not wait for the stream, whose outage would otherwise time the step out and leave an effect in doubt."""
    replay, text = scope.replay, _write_item(step.envelope, value, step)
    assert scope.owner is not None
    if (loop := scope.owner.get_loop()) is not asyncio.get_running_loop():  # a sync body, in its thread
        loop.call_soon_threadsafe(_add, replay, text)
        return
    before = (outlet := _outlet_of(replay)).sending
    _add(replay, text)
    if step.phase == "undo" and outlet.sending is not None and outlet.sending is not before:
        await asyncio.wait([outlet.sending], timeout=_UNDO_PATIENCE_SECONDS)  # no replay is left to wait for it
    elif outlet.sending is not before:
        await asyncio.sleep(0)
