"""A run for each payload of a file.

Nothing is kept between attempts. Each run's idempotency key follows from its payload, so the backend itself knows
which lines have started. These keys address stored runs, so the way they are made never changes.
"""

import asyncio
import json
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import IO, Any

from flarestep.cli._exits import ExitCode, describe
from flarestep.cli._inputs import Entry, open_text, read_entries
from flarestep.cli._terminal import Terminal, count_of
from flarestep.client._async_client import AsyncClient, CommonOptions, Target
from flarestep.client._batches import split_batches
from flarestep.core.define._workflow import name_of, retention_of, write_payload
from flarestep.core.model._envelope import Envelope, make_envelope
from flarestep.core.values._durations import wall_clock
from flarestep.core.values._errors import InvalidInputError, WorkflowError, show
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._names import check_text, digest

_MOST_LINES_NAMED = 20


class Bulk:
    def __init__(
        self, terminal: Terminal, target: Target, options: CommonOptions, *, key_field: str | None, batch: str | None
    ) -> None:
        self._terminal, self._target, self._options = terminal, target, options
        self._key_field = key_field
        self._prefix = "" if batch is None else f"{check_text(batch, 'batch name', 200)}:"
        self._repeats: Counter[str] = Counter()
        self._first_with_key: dict[str, tuple[str, str]] = {}
        self._good = self._bad = self._started = self._existing = self._refused = 0
        self._envelope("key", "{}")  # a bad option is not the fault of every line

    def run(self, url: str, name: str, *, skip_bad: bool) -> ExitCode:
        # What was checked is what is sent, even from a pipe or from a file that changes meanwhile.
        with tempfile.TemporaryFile("w+", encoding="utf-8") as checked:
            with open_text(name) as file, self._terminal.progress() as progress:
                entries = read_entries(file, "standard input" if name == "-" else name)
                self._check(progress.track(entries, description="Checking"), checked, name_all=skip_bad)
            if self._bad and not skip_bad:
                raise InvalidInputError(
                    f"Nothing was started: {self._bad:,} of {count_of(self._bad + self._good, 'payload')} cannot be "
                    "used. Mend the file, or pass --skip-bad to start the rest."
                )
            checked.seek(0)
            try:
                asyncio.run(self._send(url, checked))
            finally:
                self._summarize()
        return ExitCode.FAILED if self._bad or self._refused else ExitCode.OK

    def _check(self, entries: Iterable[Entry], checked: IO[str], *, name_all: bool) -> None:
        for place, value, problem in entries:
            if problem is None:
                try:
                    payload = write_payload(self._target, value)
                    self._envelope(key := self._prefix + self._key(place, value), payload)
                    checked.write(dumps([place, key, payload]) + "\n")
                    self._good += 1
                    continue
                except InvalidInputError as error:
                    problem = describe(error)
            self._bad += 1
            if name_all or self._terminal.as_json or self._bad <= _MOST_LINES_NAMED:
                self._complain(place, problem)

    def _key(self, place: str, value: Any) -> str:
        content = digest(
            unicodedata.normalize("NFC", json.dumps(_canonical(value), sort_keys=True, ensure_ascii=False))
        )
        if self._key_field is None:
            self._repeats[content] += 1  # two identical lines are two runs
            return f"line:{content}:{self._repeats[content]}"
        own = _canonical(value.get(self._key_field)) if isinstance(value, dict) else None
        if type(own) not in (str, int) or own == "":
            raise InvalidInputError(f"It has no text or whole number under {show(self._key_field)} to be its key.")
        first_place, first_content = self._first_with_key.setdefault(str(own), (place, content))
        if first_content != content:
            raise InvalidInputError(f"Its key {show(own)} is that of {first_place}, whose payload differs.")
        return str(own)

    def _envelope(self, key: str, payload: str) -> Envelope:
        envelope = make_envelope(name_of(self._target), payload, wall_clock(), idempotency_key=key, **self._options)
        envelope.retention = retention_of(self._target)
        return envelope

    async def _send(self, url: str, checked: IO[str]) -> None:
        async with AsyncClient(url) as client:
            with self._terminal.progress() as progress:
                task = progress.add_task("Dispatching", total=self._good)
                for batch in split_batches(enumerate(checked)):
                    rows = [loads(row) for row in batch.values()]
                    envelopes = [self._envelope(key, payload) for _, key, payload in rows]
                    results = await client.adapter.create(envelopes)
                    for (place, *_), envelope, result in zip(rows, envelopes, results, strict=True):
                        self._count(place, envelope, result)
                    for result in results:
                        # Anything but a bad payload would befall the remaining lines too.
                        if isinstance(result, WorkflowError) and not isinstance(result, InvalidInputError):
                            raise result
                    progress.advance(task, len(rows))

    def _count(self, place: str, envelope: Envelope, result: bool | WorkflowError) -> None:
        if isinstance(result, bool):
            self._started += result
            self._existing += not result
            self._terminal.record({**_position(place), "id": envelope.run_id, "created": result})
        elif isinstance(result, InvalidInputError):
            self._refused += 1
            self._complain(place, describe(result))

    def _complain(self, place: str, problem: str) -> None:
        self._terminal.record({**_position(place), "error": problem})
        self._terminal.note((f"{place.capitalize()}: ", "red"), problem)

    def _summarize(self) -> None:
        bad = self._bad + self._refused
        left = self._good - self._started - self._existing - self._refused
        self._terminal.record({"started": self._started, "existing": self._existing, "bad": bad, "unconfirmed": left})
        others = {"existed already": self._existing, "bad and not started": bad, "not confirmed": left}
        rest = "".join(f"; {number:,} {words}" for words, number in others.items() if number)
        self._terminal.line(f"Started {count_of(self._started, 'run')}{rest}.")
        if left:
            self._terminal.note("Run the same command again to start the rest. No line will run twice.")
        elif not self._good + bad:
            self._terminal.note("The file holds no payloads.")
        elif self._existing:
            self._terminal.note("To run those payloads a second time, pass --batch with a new name.")


def _position(place: str) -> dict[str, int]:
    unit, number = place.split()
    return {unit: int(number)}


def _canonical(value: Any) -> Any:
    """Tools that rewrite JSON turn 2.0 into 2."""
    if isinstance(value, dict):
        return {key: _canonical(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_canonical(member) for member in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
