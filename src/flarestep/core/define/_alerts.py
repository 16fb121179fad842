"""Which failures and blocks raise an alert, and the run that an alert is."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from enum import StrEnum
from typing import Any

from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope, make_envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Hold
from flarestep.core.model._status import RunStatus, State
from flarestep.core.model.finding._causes import cause_of
from flarestep.core.values._codec import UnfitValueError, codec_for
from flarestep.core.values._durations import from_epoch_millis
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._json import byte_size
from flarestep.core.values._names import digest

# Whatever a run starts inherits its trace id, so that id shows how many alerts have led to a run.
_FIRST_TRACE, _SECOND_TRACE = "alert1_", "alert2_"
_ROOMY_BYTES = 200_000  # an envelope may hold its payload twice, escaped and encrypted


class Certainty(StrEnum):
    """How much is known when an alert is dispatched. Its idempotency key begins with this."""

    KNOWN = "alert:known:"
    ENDING = "alert:ending:"  # the run is about to end, and its undos may fail yet
    SUSPECTED = "alert:suspected:"  # Cloudflare's engine has given an error, from which it may recover

    @classmethod
    def of(cls, envelope: Envelope) -> Certainty:
        return next((each for each in cls if envelope.idempotency_key.startswith(each)), cls.KNOWN)


class Alerts:
    def __init__(self, on_failure: Workflow[Any, Any] | None, on_blocked: Workflow[Any, Any] | None) -> None:
        self._codec = codec_for(RunStatus)
        self._on_failure = self._check(on_failure, "on_failure")
        self._on_blocked = self._check(on_blocked, "on_blocked")
        self.names = {each.name for each in (on_failure, on_blocked) if each is not None}

    def _check(self, alert: Workflow[Any, Any] | None, option: str) -> Workflow[Any, Any] | None:
        if alert is None:
            return None
        if not isinstance(alert, Workflow):
            raise InvalidInputError(f'{option} is {show(alert)}. Pass a workflow, decorated with @workflow("alert").')
        try:
            alert.read_payload(self.write(RunStatus("workflow", "id", State.FAILED, error=Failure("Error", ""))))
        except InvalidInputError as error:
            raise InvalidInputError(
                f'{option} gives "{alert.name}" the status of a run, which its payload does not take. '
                f"Annotate the payload as RunStatus. {error}"
            ) from None
        return alert

    def write(self, status: RunStatus) -> str:
        """No error may be too much for its alert, since the run could then not end."""
        with suppress(UnfitValueError):
            text = self._codec.encode(dataclasses.replace(status, error=_trimmed(status.error)))[0]
            if byte_size(text) <= _ROOMY_BYTES:
                return text
        brief = _trimmed(status.error, attributes={}, typed_attributes={})
        return self._codec.encode(dataclasses.replace(status, error=brief))[0]

    def read(self, text: str) -> RunStatus:
        status: RunStatus = self._codec.decode(text)
        return status

    def _covers(self, run: Envelope) -> bool:
        """An alert raises none. A run that it starts may raise one more, and there the chain ends."""
        return run.name not in self.names and not run.trace_id.startswith(_SECOND_TRACE)

    def covers_failure_of(self, run: Envelope) -> bool:
        return self._on_failure is not None and self._covers(run)

    def covers_block_of(self, run: Envelope) -> bool:
        return self._on_blocked is not None and self._covers(run)

    def of_failure(
        self,
        run: Envelope,
        state: State,
        error: Failure,
        occasion: str,
        now: int,
        certainty: Certainty = Certainty.KNOWN,
    ) -> Envelope:
        """`occasion` sets this failure apart from the run's others, and is the same when it is reported again."""
        status = RunStatus(run.name, run.id, state, error=error)
        return self._envelope(self._on_failure, run, status, certainty + _name(run, "failed", occasion), now)

    def of_block(self, run: Envelope, hold: Hold, occasion: str, now: int) -> Envelope:
        status = RunStatus(run.name, run.id, State.BLOCKED, holds=(hold,))
        return self._envelope(self._on_blocked, run, status, Certainty.KNOWN + _name(run, "blocked", occasion), now)

    def _envelope(
        self, alert: Workflow[Any, Any] | None, run: Envelope, status: RunStatus, key: str, now: int
    ) -> Envelope:
        assert alert is not None
        status = dataclasses.replace(status, created_at=run.created_at, updated_at=from_epoch_millis(now))
        status = dataclasses.replace(status, key=run.given_key, tags=run.tags, cause=cause_of(status))
        trace = (_SECOND_TRACE if run.trace_id.startswith(_FIRST_TRACE) else _FIRST_TRACE) + digest(key)
        priority = max(run.priority, 0)  # or a backlog of the run's kind would keep its alert waiting
        return make_envelope(
            alert.name, self.write(status), now, idempotency_key=key, trace_id=trace, priority=priority
        )


def _trimmed(error: Failure | None, **more: Any) -> Failure | None:
    """What a retry needs has no bound, and is of no use to a reader."""
    return error and dataclasses.replace(error, records=(), set_aside=(), undo=_trimmed(error.undo, **more), **more)


def _name(run: Envelope, what: str, occasion: str) -> str:
    return digest(run.name, run.id, run.salt, what, occasion)
