"""A generation's side: it tells the coordinator which events it has taken, and how it ends."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from flarestep.client.cloudflare._closing import is_unread
from flarestep.client.cloudflare._marks import split_receipt
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._calls import Calls
from flarestep.cloudflare.generations._mail import key_of
from flarestep.cloudflare.generations._requests import Close, Locate, Take
from flarestep.core.calls._generations import next_envelope
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import write_record
from flarestep.core.ports import Delivery, Engine, HeldEvent, StepCall
from flarestep.core.replay._interceptor import Outcome
from flarestep.core.sharing._port import Coordinator
from flarestep.core.values._durations import MINUTE

_HANDOVER = StepKey.of_run(Role.HANDOVER)
SUPERSEDED_OUTCOME = Outcome(next_payload_json="null")


class Handover:
    def __init__(
        self, coordinator: Coordinator, engine: Engine, calls: Calls, envelope: Envelope, *, continues: bool
    ) -> None:
        self._coordinator, self._engine, self._calls, self._envelope = coordinator, engine, calls, envelope
        self._run, self._instance = envelope.address, calls.journal.run
        self._key = key_of(self._run)
        self.is_needed = continues or envelope.origin is not None
        """If not, the coordinator knows nothing of the run, and is told nothing."""
        self._receipts: dict[tuple[str, str], int] = {}
        self._taken: set[tuple[str, str]] = set()  # those without a receipt, of which the coordinator knows nothing
        self._unconfirmed: list[int] = []
        self._confirming: asyncio.Task[None] | None = None
        self._has_news = self._is_closing = False
        self._last_wait: str | None = None

    async def is_superseded(self) -> bool:
        """An instance that has handed its run on must not run other code, which might go further."""
        if _HANDOVER.id not in self._calls.journal.begun:
            return False
        return (await self._coordinator.ask(self._key, Locate(self._run), by=self._engine)).instance != self._instance

    # Events.

    def note_delivery(self, wait: str, event_type: str, delivery: Delivery) -> Delivery:
        receipt, event_id = split_receipt(delivery.event.id)
        if receipt is not None:
            self.is_needed = True
            self._receipts[event_type, event_id] = receipt
            self._unconfirmed.append(receipt)
            delivery = delivery._replace(event=delivery.event._replace(id=event_id))
        else:
            self._taken.add((event_type, event_id))
        if self.is_needed and self._is_news(wait) and self._unconfirmed:
            self._has_news = True
            if self._confirming is None or self._confirming.done():
                self._confirming = self._calls.run_errand(self._confirm())
        return delivery

    def _is_news(self, wait: str) -> bool:
        """A replay confirms once, at its last event, in case the execution before it was cut short."""
        journal = self._calls.journal
        if self._last_wait is None:
            ended = (each for each in reversed(journal.begun.values()) if each.kind == "wait" and each.done)
            self._last_wait = next((each.name for each in ended if not (each.timed_out or is_unread(each.name))), "")
        if wait == self._last_wait:
            self._last_wait = ""
        return not (self._last_wait and journal.is_done(f"wait:{wait}"))

    async def _confirm(self) -> None:
        while self._has_news and not self._is_closing:
            self._has_news, latest, self._unconfirmed = False, self._unconfirmed, []
            await self._coordinator.ask(self._key, Take(self._run, self._instance, latest), by=self._engine)

    def note_skip(self, call: StepCall) -> StepCall:
        assert call.skips is not None
        self._taken.discard((call.skips.type, call.skips.id))
        if (receipt := self._receipts.get((call.skips.type, call.skips.id))) is None:
            return call

        async def attempt(number: int) -> str:
            await self._coordinator.ask(self._key, Take(self._run, self._instance, [], receipt), by=self._engine)
            return await call.attempt(number)

        return dataclasses.replace(call, attempt=attempt)

    # The end.

    async def close(
        self,
        outcome: Outcome,
        held_events: Callable[[], Sequence[HeldEvent]],
        take_unread: Callable[[], Awaitable[Sequence[HeldEvent]]],
    ) -> Outcome:
        """The outcome that the instance ends with. If the run has been cancelled meanwhile, there is none."""
        engine, state = self._engine, outcome.next_payload_json
        if not self._calls.takes_new_calls or self._calls.rebuilding.done():  # the engine has other plans for it
            await self._calls.loop.create_future()
        if outcome.failure is None:
            await engine.do(StepCall(_HANDOVER.text, self._write_mark, 1, MINUTE))
        self._is_closing = True
        # Those that came straight to the instance, from the REST API or wrangler, are nowhere else.
        buffered = [(kind, each.event) for kind, each in (() if state is None else await take_unread())]
        strangers = [(kind, event) for kind, event in buffered if split_receipt(event.id)[0] is None]
        if self._confirming is not None:
            await self._confirming
        held = [(self._receipts.get((kind, each.event.id)), kind, each.event) for kind, each in held_events()]
        unknown = [(kind, event) for receipt, kind, event in held if receipt is None]
        unknown += [(kind, event) for kind, event in strangers if (kind, event.id) not in self._taken]
        following = None if state is None else next_envelope(self._envelope, state, engine.now())
        if (seal := self._calls.journal.seal) is not None:
            following, unknown = await seal.seal_for_next(self._run.instance_id, following, unknown)
        request = Close(
            self._run,
            self._instance,
            list(self._unconfirmed),
            [receipt for receipt, _, _ in held if receipt is not None],
            unknown,
            outcome.failure is not None,
            None if following is None else following.to_json(),
        )
        verdict = await self._coordinator.ask(self._key, request, by=engine)
        if verdict == "cancelled":
            await self._await_termination()
        return SUPERSEDED_OUTCOME if verdict == "superseded" and outcome.failure is None else outcome

    async def _write_mark(self, _number: int) -> str:
        return write_record("value", "null", self._engine.now())

    async def _await_termination(self) -> None:
        """Whoever cancelled it terminates it, unless they die first. A second terminate would undo it twice."""
        calls = self._calls
        while True:
            await platform.pause(calls.step, MINUTE)
            if calls.takes_new_calls:
                with suppress(platform.PlatformError):
                    await calls.journal.instance.terminate(platform.js_object({"rollback": True}))
            if not calls.takes_new_calls:
                await calls.loop.create_future()
