"""Which parts of a run's rows are sealed, and the place that each is bound to."""

from collections.abc import Sequence
from typing import cast

from flarestep.core.model._failure import Failure
from flarestep.core.sealing._failures import place_of, with_text
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import Seal
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._sealed import ALTERED, is_sealed
from flarestep.runtime._rows import CANCELLING, EventRow, Lease, NewRun, Progress, RunRow, StepRow

_METADATA, _EXTRAS = 5, 7  # in the head of a stored envelope


class RunSeal:
    """A step is bound to its run's salt too, and so to one generation in one namespace. Only the envelope has that."""

    __slots__ = ("_salt", "_seal", "digest_key")

    def __init__(self, keys: Keyring, run_id: str) -> None:
        self._seal, self._salt, self.digest_key = Seal(keys, run_id), "", ""

    def seal_run(self, run: NewRun) -> NewRun:
        return run._replace(envelope=self.seal_envelope(run.envelope))

    def seal_envelope(self, envelope: str) -> str:
        if self._seal.writes_clear:
            return envelope
        line, _, payload = envelope.partition("\n")
        head = loads(line)
        metadata, head[_METADATA] = head[_METADATA], {}
        sealed = self._seal.seal(f"{dumps(metadata)}\n{payload}", f"envelope {head[0]} {head[_EXTRAS]['salt']}")
        return f"{dumps(head)}\n{sealed}"

    def open_envelope(self, envelope: str) -> str:
        """It comes before any step is sealed or opened."""
        line, _, body = envelope.partition("\n")
        try:
            head = loads(line)
            self._salt = head[_EXTRAS].get("salt", "") if len(head) > _EXTRAS else ""
        except (ValueError, TypeError, AttributeError):  # it is for its reader to fail on, and not all that were leased
            return envelope
        self._seal.is_strict = is_sealed(body)
        if is_sealed(text := self._seal.open(body, f"envelope {head[0]} {self._salt}")):
            return f"{line}\n{text}"
        if not is_sealed(body):
            return envelope
        self.digest_key = self._seal.digest_key(body)
        metadata, _, payload = text.partition("\n")
        head[_METADATA] = loads(metadata)
        return f"{dumps(head)}\n{payload}"

    def seal_step(self, row: StepRow) -> StepRow:
        return row._replace(data=self._seal.seal(row.data, f"{self._salt} {row.key}")) if row.data else row

    def open_step(self, row: StepRow) -> StepRow:
        is_wait = row.key.startswith("wait:")
        # An open wait has only names from the code, for a person to read. No replay uses them, so none needs a key.
        if not row.data or (is_wait and row.progress is not Progress.DONE):
            return row
        text = self._seal.open(row.data, f"{self._salt} {row.key}", is_record=not is_wait)
        # A store moves an event into its wait as it is, and the worker may have died before it sealed that anew.
        return row._replace(data=self._open_event(row.data)[1] if is_wait and text == ALTERED else text)

    def open_steps(self, rows: Sequence[StepRow]) -> list[StepRow]:
        return [self.open_step(row) for row in rows]

    def seal_event(self, event_type: str, data: str) -> str:
        """It is not bound to a generation, since one that is unread goes on to the next."""
        return data if self._seal.writes_clear else self._seal.seal(f"{event_type}\n{data}", "event")

    def _open_event(self, sealed: str) -> tuple[str | None, str]:
        """The type that it was sent with, if that is known, and its data."""
        if is_sealed(text := self._seal.open(sealed, "event")) or not is_sealed(sealed):
            return None, text
        sent_as, _, data = text.partition("\n")
        return sent_as, data

    def open_taken(self, wait: StepRow, event_type: str) -> tuple[StepRow, StepRow | None]:
        """The row of a wait that has just got an event, and the row to store, which binds the event to that wait."""
        sent_as, data = self._open_event(wait.data or "")
        if sent_as not in (None, event_type):  # only now can that be seen, so it is noted for the next lease
            return wait._replace(data=ALTERED), wait._replace(data=f"{ALTERED} {wait.data}")
        row = self.open_step(wait) if data == ALTERED else wait._replace(data=data)  # it may be bound already
        return row, None if is_sealed(row.data) else self.seal_step(row)

    def seal_held(self, held: Sequence[EventRow]) -> list[EventRow]:
        return [event._replace(data=self.seal_event(event.type, event.data)) for event in held]

    def seal_ending(self, ending: str) -> str:
        return ending if ending == CANCELLING else self._seal.seal(ending, f"{self._salt} ending")

    def open_ending(self, ending: str | None) -> str | None:
        if ending is None or ending == CANCELLING:
            return ending
        return self._seal.open(ending, f"{self._salt} ending", is_record=True)

    # What a status shows is read without the envelope, and so without the salt.

    def seal_output(self, output: str) -> str:
        return self._seal.seal(output, "output")

    def seal_error(self, error: str) -> str:
        failure = Failure.from_dict(loads(error))
        return dumps(with_text(failure, self._seal.seal(error, place_of(failure))).to_dict())

    def seal_hold(self, hold: str) -> str:
        name, _, explanation = hold.partition("\n")
        return f"{name}\n{self._seal.seal(explanation, f'hold {name}')}" if explanation else hold

    def open_row(self, row: RunRow) -> RunRow:
        return row._replace(
            output=row.output and self._seal.open(row.output, "output"),
            error=row.error and self._open_error(row.error),
            holds=[self._open_hold(hold) for hold in row.holds] if row.holds else row.holds,
        )

    def _open_error(self, error: str) -> str:
        if not (failure := Failure.from_dict(loads(error))).sealed:
            return error
        text = self._seal.open(failure.sealed, place_of(failure)) if is_sealed(failure.sealed) else ALTERED
        return dumps(with_text(failure, text).to_dict())

    def _open_hold(self, hold: str) -> str:
        name, _, explanation = hold.partition("\n")
        return f"{name}\n{self._seal.open(explanation, f'hold {name}')}" if explanation else hold


class SealedLease(Lease):
    """Carries its run's seal from `lease_due` to each write, so that the store has nothing to remember or forget."""

    seal: RunSeal


def seal_of(lease: Lease) -> RunSeal:
    return cast(SealedLease, lease).seal
