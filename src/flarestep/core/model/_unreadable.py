"""What a client does with data that is still sealed. A made-up outcome could make a parent undo real work."""

import dataclasses

from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._status import History, RunStatus
from flarestep.core.values._sealed import SealedError, is_sealed, unreadable


def readable_status(status: RunStatus) -> RunStatus:
    """Raises `SealedError` if the run's outcome cannot be read."""
    if status.output_json is not None and is_sealed(status.output_json):
        raise unreadable(f"The result of {RunAddress(status.workflow, status.instance_id)}", status.output_json)
    if status.error is not None and (sealed := status.error.sealed or (status.error.undo and status.error.undo.sealed)):
        raise unreadable(f"The error of {RunAddress(status.workflow, status.instance_id)}", sealed)
    return status


def readable_history(run: RunAddress, history: History) -> History:
    """Raises `SealedError` for a missing key. What has been altered is left out, so that the rest can be looked at."""
    if history.envelope is not None and is_sealed(history.envelope.payload_json):
        _unless_key_is_missing(unreadable(f"The payload of {run}", history.envelope.payload_json))
        history = dataclasses.replace(history, envelope=None, complete=False)
    for step in history.steps:
        texts = (step.record, step.output_json, step.error.sealed if step.error else None)
        if sealed := next(filter(is_sealed, texts), None):
            error = _unless_key_is_missing(unreadable(f'What is stored for step "{step.name}" of {run}', sealed))
            step.record, step.output_json, step.error = None, None, Failure(type(error).__name__, str(error), step.name)
            history = dataclasses.replace(history, complete=False)
    return history


def _unless_key_is_missing(error: SealedError) -> SealedError:
    if error.key_id is not None:
        raise error
    return error
