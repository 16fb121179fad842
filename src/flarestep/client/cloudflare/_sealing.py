"""What is sealed on its way to Cloudflare, and opened on its way back. It is loaded only if there are keys.

Envelopes and events are bound to the run, since the coordinator hands them from one generation to the next and has no
key. Records, errors and the output are bound to the instance.
"""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from flarestep.client.cloudflare._marks import split_receipt
from flarestep.client.cloudflare._step_log import StepLog
from flarestep.core.model._answers import is_nudge
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._packing import SHORTEST_PACKED, pack, pack_sealed, unpack
from flarestep.core.model._params import read_params
from flarestep.core.model._wire import read_error
from flarestep.core.ports import Event
from flarestep.core.sealing._failures import place_of, with_text
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import Seal
from flarestep.core.values._errors import InvalidInputError, WorkflowError
from flarestep.core.values._json import dumps, is_wrapped, loads, protect_output, wrap_exact
from flarestep.core.values._names import to_cloudflare_name
from flarestep.core.values._sealed import ALTERED, check_sealed_size, is_sealed

Created: TypeAlias = bool | WorkflowError
Mail: TypeAlias = list[tuple[str, Event]]

_LONGEST_TRACEBACK = 1_500  # as in a message that is not sealed


class InstanceSeal:
    def __init__(self, keys: Keyring, instance_id: str) -> None:
        self._keys, self._instance_id = keys, instance_id
        self._instance = self._run = Seal(keys, instance_id)
        self.digest_key = ""

    @property
    def writes_clear(self) -> bool:
        return self._instance.writes_clear

    async def seal_envelope(self, envelope: Envelope) -> Envelope:
        if self.writes_clear:
            return envelope
        metadata, payload = dumps(envelope.metadata), envelope.payload_json
        check_sealed_size(metadata + payload, f"payload of {envelope.address}, with its metadata,")
        sealed = await self._run.seal_async(f"{metadata}\n{payload}", f"envelope {envelope.name}")
        return dataclasses.replace(envelope, payload_json=sealed, metadata={}).check_size()

    async def open_envelope(self, envelope: Envelope) -> Envelope:
        """It comes before anything else of the instance is opened."""
        if envelope.origin not in (None, self._instance_id):
            self._run = Seal(self._keys, str(envelope.origin))
        sealed = envelope.payload_json
        if is_sealed(text := await self._run.open_async(sealed, f"envelope {envelope.name}")) or not is_sealed(sealed):
            return dataclasses.replace(envelope, payload_json=text)
        self._run.is_strict = self._instance.is_strict = True
        self.digest_key = self._run.digest_key(sealed)
        metadata, _, payload = text.partition("\n")
        return dataclasses.replace(envelope, payload_json=payload, metadata=loads(metadata))

    async def seal_event(self, event_type: str, event: Event) -> Event:
        if self.writes_clear or is_sealed(event.json) or is_nudge(event_type, event.json):
            return event
        text = f"{to_cloudflare_name(event_type)}\n{check_sealed_size(event.json, 'event')}"
        return event._replace(json=await self._run.seal_async(text, f"event {event.id}"))

    async def open_event(self, event_type: str | None, event_id: str, sealed: str) -> str:
        """`event_type` is as Cloudflare spells it."""
        place = f"event {split_receipt(event_id)[1]}"
        if (text := await self._run.open_async(sealed, place)) == ALTERED and self._run is not self._instance:
            text = await self._instance.open_async(sealed, place)  # REST can address a later generation by itself
        if is_sealed(text) or not is_sealed(sealed):
            return text
        sent_as, _, json = text.partition("\n")
        return json if event_type in (None, sent_as) else ALTERED

    async def seal_for_next(
        self, run_id: str, following: Envelope | None, events: Mail
    ) -> tuple[Envelope | None, Mail]:
        """What a generation leaves with the coordinator."""
        seal, sealed = InstanceSeal(self._keys, run_id), []
        for event_type, event in events:
            with suppress(InvalidInputError):  # only one that came in clear can be too large
                event = await seal.seal_event(event_type, event)
            sealed.append((event_type, event))
        return following and await seal.seal_envelope(following), sealed

    async def pack(self, step: str, record: str) -> str:
        if self.writes_clear:
            return pack(record)
        sealed = await self._instance.seal_async(record, f"step:{step}", deflate=len(record) >= SHORTEST_PACKED)
        return pack_sealed(sealed)

    async def unpack(self, step: str, stored: str) -> str:
        return await self._instance.open_async(unpack(stored), f"step:{step}", is_record=True)

    async def seal_failure(self, failure: Failure) -> Failure:
        if self.writes_clear:
            return failure
        brief = dataclasses.replace(
            failure, traceback=failure.traceback[-_LONGEST_TRACEBACK:], records=(), set_aside=()
        )
        return with_text(failure, await self._instance.seal_async(dumps(brief.to_dict()), place_of(failure)))

    async def open_failure(self, failure: Failure) -> Failure:
        if not is_sealed(failure.sealed):
            return with_text(failure, ALTERED) if failure.sealed else failure
        return with_text(failure, await self._instance.open_async(failure.sealed, place_of(failure)))

    async def protect_output(self, output: str) -> str:
        if self.writes_clear:
            return protect_output(output)
        return dumps(wrap_exact(await self._instance.seal_async(output, "output")))

    async def open_all(self, facts: dict[str, Any], log: StepLog, params: Any, now: int) -> Any:
        """Open in place what a client has read of an instance. Returns its params."""
        with suppress(InvalidInputError):
            if (stored := read_params(params, self._instance_id, now)) != (
                envelope := await self.open_envelope(stored)
            ):
                params = loads(envelope.to_json())
        if is_wrapped(output := facts.get("output", {})):
            facts["output"] = output | {"json": await self._instance.open_async(output["json"], "output")}
        for holder in (facts, facts.get("rollback") or {}):
            if (failure := read_error(holder.get("error"))) is not None:
                holder["error"] = {"failure": (await self.open_failure(failure)).to_dict()}
        for step, error, at in log.sealed_attempts:
            step.note_failed_attempt(await self.open_failure(error), at)
        for step in log.entries:
            step.error = step.error and await self.open_failure(step.error)
            if step.record is not None:
                record, step.output_json = await self.unpack(step.name, step.record), None
                step.absorb(record)
            elif step.kind == "wait" and step.output_json is not None:
                step.output_json = await self.open_event(None, step.event_id or "", step.output_json)
        return params


async def create_sealed(
    keys: Keyring, envelopes: Sequence[Envelope], create: Callable[[Sequence[Envelope]], Awaitable[list[Created]]]
) -> list[Created]:
    """An envelope that is too large once it is sealed is refused, and spoils no other."""
    sealed: list[Envelope | InvalidInputError] = []
    for envelope in envelopes:
        try:
            sealed.append(await InstanceSeal(keys, envelope.id).seal_envelope(envelope))
        except InvalidInputError as error:
            sealed.append(error)
    results = iter(await create([each for each in sealed if isinstance(each, Envelope)]))
    return [next(results) if isinstance(each, Envelope) else each for each in sealed]
