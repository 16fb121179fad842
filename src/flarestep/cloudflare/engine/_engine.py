"""The Engine over the JavaScript `step` object, which unlike the SDK's wrapper has rollback and converts nothing."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from flarestep.client.cloudflare import _wording as wording
from flarestep.client.cloudflare._closing import rest_of_sleep, took_name
from flarestep.cloudflare._platform import member_json, platform, read_timestamp
from flarestep.cloudflare.engine._buffer import Buffer, send_to_itself
from flarestep.cloudflare.engine._calls import Calls
from flarestep.cloudflare.engine._journal import Begun
from flarestep.cloudflare.engine._limit import StepLimit
from flarestep.cloudflare.engine._retry_point import write_retry_point
from flarestep.cloudflare.engine._rollback import CATCHING_UP_SECONDS, add_a_handler
from flarestep.cloudflare.engine._steps import Steps
from flarestep.core.model._answers import LOOK_AGAIN
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import hold_at
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.ports import Delivery, Entry, Event, HeldEvent, StepCall, StepFuture, make_event
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._durations import LONGEST, SECOND
from flarestep.core.values._json import is_wrapped, loads
from flarestep.core.values._names import digest, to_cloudflare_name
from flarestep.core.values._sealed import is_sealed


class EventWatcher(Protocol):
    """Sees the events that waits get, and the steps that skip one. It may put another in the place of either."""

    def note_delivery(self, wait: str, event_type: str, delivery: Delivery) -> Delivery: ...

    def note_skip(self, call: StepCall) -> StepCall: ...


class CloudflareEngine:
    def __init__(self, calls: Calls, max_steps: int) -> None:
        self._calls, self._step, self._journal, self._max_steps = calls, calls.step, calls.journal, max_steps
        self._steps, self._limit = Steps(calls), StepLimit(calls, max_steps)
        self._steps_taken = 0
        self._buffer = Buffer(calls, self._wait)
        self._waits: dict[str, str] = {}  # the type of each of the workflow's own
        self.now = calls.now
        self.watcher: EventWatcher | None = None
        calls.on_step_limit = self._limit.note_refusal

    # For the entrypoint.

    def prepare(self) -> None:
        """Before a replay. What has been asked for already is not asked for again."""
        begun = self._journal.begun.values()
        if undoable := [each for each in begun if each.origin == "undoable" and not each.has_undo_ended]:
            # Once a rollback has begun the engine gives no event, and its log has none. So they are fetched first.
            for wait in begun:
                if wait.kind == "wait" and wait.done and not (wait.timed_out or wait.source):
                    self._ask_ahead_for(wait)
            if f"step:{undoable[-1].name}" not in self._calls.asked:
                self._steps.ask_ahead(undoable[-1].name)
        if holds := [each for each in begun if each.kind == "wait" and not each.done and _awaits_code(each.name)]:
            self._calls.run_errand(self._close_healed(holds))

    async def prepare_again(self) -> None:
        self._steps_taken = 0
        await self._journal.load(self._steps.attempts.never_ran)
        self._buffer.is_loaded = False

    async def catch_up(self) -> None:
        """Before `run` ends early, since the engine keeps the rollback handlers that it has been given."""
        await self._steps.rollbacks.catch_up()

    async def offer_every_undo(self) -> None:
        """The log does not say which steps of version 1 have undos, so each that is not reached gets a handler."""
        await self._calls.caught_up()
        unsure = [each.name for each in self._journal.steps() if each.done and each.origin in ("version 1", "unknown")]
        if asked := [self._steps.ask_ahead(name) for name in unsure if f"step:{name}" not in self._calls.asked]:
            await asyncio.wait(asked)

    async def prepare_to_resume_rollback(self, workflow: asyncio.Future[Any]) -> None:
        """Return once the replay has gone as far as the records take it, and the engine can go on with the undos."""
        # Rest alone is no sign of that, since an interceptor may be waiting for something of its own.
        ends = [workflow, self._calls.stalled]
        await asyncio.wait(ends, timeout=CATCHING_UP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.offer_every_undo(), CATCHING_UP_SECONDS)
        await self._steps.rollbacks.until_next_is_known()

    async def prepare_to_fail(self, failure: Failure, types: Callable[[], Iterable[str]]) -> None:
        """`types` gives the event types that the workflow's code names."""
        if self._limit.room and await self._steps.rollbacks.are_forgotten():
            await add_a_handler(self)
        await self._leave_retry_point(failure, types)

    async def _leave_retry_point(self, failure: Failure, types: Callable[[], Iterable[str]]) -> None:
        """Unless the failure is going to undo something, or the run has too few steps left. It then stays failed."""

        def has_room() -> bool:
            return self._limit.room > 1

        if await self._steps.has_anything_to_undo():
            return
        if await self._buffer.drain(self._may_be_buffered(types()), has_room) and self._limit.room:
            await write_retry_point(self, self._calls, failure)

    async def take_unread(self, types: Iterable[str]) -> list[HeldEvent]:
        """The events that no wait has got, of these types and of those that the workflow has waited for."""
        await self._buffer.drain(self._may_be_buffered(types))
        return self._buffer.unused({*types, *self._waits.values()})

    def _may_be_buffered(self, types: Iterable[str]) -> set[str]:
        """A wait that is open shows that the engine has no event of its type. It would also get the end mark."""
        waits = ((self._calls.asked.get(f"wait:{name}"), event_type) for name, event_type in self._waits.items())
        return {*types, *self._waits.values()} - {event_type for wait, event_type in waits if wait and not wait.done()}

    def cancel_bodies(self) -> None:
        self._steps.attempts.cancel()

    def _ask_ahead_for(self, wait: Begun) -> asyncio.Future[Any]:
        return self._calls.ask_ahead(
            f"wait:{wait.name}", partial(self._begin_wait, wait.name, wait.event_type, LONGEST)
        )

    async def _close_healed(self, holds: list[Begun]) -> None:
        """Code that no longer blocks would leave the hold's wait open, and the run would go on showing as blocked."""
        calls = self._calls
        await calls.caught_up()
        for hold in holds:
            if f"wait:{hold.name}" in calls.asked or not calls.takes_new_calls:
                continue
            answer = self._ask_ahead_for(hold)
            with suppress(platform.PlatformError):  # the next execution tries again
                await self._journal.instance.status()  # time for an answer that is there already
                if not answer.done():
                    await send_to_itself(calls, hold.event_type, make_event(LOOK_AGAIN))

    # The port.

    async def journal(self, *, with_records: bool = False) -> Sequence[Entry]:
        if not self._buffer.is_loaded:
            await self._buffer.load()
        return await self._journal.entries(with_records=with_records)

    def steps_left(self) -> int:
        return self._max_steps - self._steps_taken

    def _may_ask(self, call_id: str, cost: int) -> bool:
        self._steps_taken += cost
        if (begun := self._journal.begun.get(call_id)) is not None and begun.done:
            return True
        self._calls.note_unrecorded_call()
        if begun is not None and begun.kind == "step":
            return True
        return self._calls.takes_new_calls and (not cost or self._limit.admits(call_id, cost))

    def do(self, call: StepCall) -> asyncio.Future[str]:
        record = StepFuture(loop=self._calls.loop)
        if call.skips is not None and self.watcher is not None:
            call = self.watcher.note_skip(call)
        if self._may_ask(f"step:{call.name}", 2 if call.claim else 1):
            self._steps.do(call, record)
        return record

    def sleep(self, name: str, millis: int) -> asyncio.Future[None]:
        begun = self._journal.begun.get(f"sleep:{name}")
        # With another duration the engine would take it for a new sleep, and with no timer for one that is over.
        if begun is not None and (begun.millis != millis or begun.has_lost_its_timer):
            return self.sleep_until(name, begun.wake_at)
        return self._sleep(name, partial(self._step.sleep, name, millis), None)

    def sleep_until(self, name: str, epoch_millis: int) -> asyncio.Future[None]:
        begun = self._journal.begun.get(f"sleep:{name}")
        if begun is not None and abs(begun.wake_at - epoch_millis) > SECOND:  # the log has it only roughly
            epoch_millis = begun.wake_at
        logged = rest_of_sleep(name, self._journal.retries) if begun is not None and begun.has_lost_its_timer else name
        return self._sleep(name, partial(self._step.sleepUntil, logged, max(epoch_millis, 0)), epoch_millis)

    def _sleep(self, name: str, begin: Any, until: int | None) -> asyncio.Future[None]:
        woken: asyncio.Future[None] = self._calls.loop.create_future()
        call_id = f"sleep:{name}"

        def wake(_: Any = None) -> None:
            if not woken.done():
                woken.set_result(None)

        def is_past(_name: str, message: str) -> bool:
            """The engine refuses a past time, even when it replays a sleep that it has finished."""
            if past := until is not None and (wording.is_past_time(message) or until <= self.now()):
                wake()
            return past

        begun = self._journal.begun.get(call_id)
        if begun is not None and begun.done:
            wake()
            if until is not None or begun.is_closed:
                return woken
        else:
            self._calls.note_unrecorded_call()
        if self._calls.takes_new_calls:
            self._calls.call(call_id, begin, wake, is_past)
        return woken

    def wait_for_event(
        self, name: str, event_type: str, timeout_millis: int, codec: Codec = PLAIN
    ) -> asyncio.Future[Delivery | None]:
        def watched(delivery: Delivery) -> Delivery:
            return self.watcher.note_delivery(name, event_type, delivery) if self.watcher else delivery

        spelled, begun = to_cloudflare_name(event_type), self._journal.begun.get(f"wait:{name}")
        if not event_type.startswith("@") and hold_at(name) is None:
            self._waits[name] = event_type
        if (source := self._buffer.source_for(name, spelled)) is not None:
            return self._give_taken_out(name, source, watched)
        if begun is not None and begun.has_lost_its_timer and _has_whole_timeout(name):
            timeout_millis -= self.now() - begun.wake_at
        return self._wait(name, spelled, timeout_millis, watched)

    def _give_taken_out(
        self, name: str, source: str, watched: Callable[[Delivery], Delivery]
    ) -> asyncio.Future[Delivery | None]:
        given: asyncio.Future[Delivery | None] = self._calls.loop.create_future()
        if (delivery := self._buffer.delivery_of(source)) is not None and self._may_ask(f"wait:{name}", 1):
            if self._journal.is_done(f"wait:{name}"):
                given.set_result(watched(delivery))
            else:
                sleep = took_name(name, source)
                begin = partial(self._step.sleep, sleep, 0)
                self._calls.call(f"sleep:{sleep}", begin, lambda _: given.set_result(watched(delivery)))
        return given

    def _wait(
        self, name: str, event_type: str, timeout_millis: int, watched: Callable[[Delivery], Delivery] | None = None
    ) -> asyncio.Future[Delivery | None]:
        delivery: asyncio.Future[Delivery | None] = self._calls.loop.create_future()
        call_id = f"wait:{name}"

        def arrived(event: Any) -> None:
            if platform.is_nothing(event):
                self._calls.note_rebuilding()
            elif is_sealed((read := event if isinstance(event, Delivery) else _read_delivery(event)).event.json):
                self._journal.note_sealed(name, read.event.json)
            else:
                delivery.set_result(watched(read) if watched else read)

        def is_timeout(error: str, message: str) -> bool:
            if timed_out := wording.is_wait_timeout(error, message):
                delivery.set_result(None)
            return timed_out

        begun = self._journal.begun.get(call_id)
        if _awaits_code(name) and not (begun is not None and begun.done):
            self._calls.run_errand(self.offer_every_undo())
        if not self._may_ask(call_id, 1):
            return delivery
        if begun is not None and begun.timed_out:  # while collecting undos, the engine would answer as for an open wait
            delivery.set_result(None)
        else:
            begin = partial(self._begin_wait, name, event_type, timeout_millis)
            self._calls.call(call_id, begin, arrived, is_timeout)
        return delivery

    def _begin_wait(self, name: str, event_type: str, timeout_millis: int) -> Any:
        # Cloudflare's shortest wait is a second, and it reads 0 as a day. The first timeout given for a name holds.
        options = {"type": event_type, "timeout": min(max(timeout_millis, SECOND), LONGEST)}
        answer, seal = self._step.waitForEvent(name, platform.js_object(options)), self._journal.seal
        if seal is None:
            return answer
        return seal.delivery_from(answer, event_type, _read_delivery, not self._journal.is_done(f"wait:{name}"))


def _has_whole_timeout(wait: str) -> bool:
    """A later turn of a call is given only the time that is left."""
    key = StepKey.parse(wait, "wait")
    return key.has(Role.AGAIN) or not key.has(Role.NEXT)


def _awaits_code(wait: str) -> bool:
    return (hold := hold_at(wait)) is not None and hold.awaits_code


def _read_delivery(event: Any) -> Delivery:
    text, sent_at, event_id = member_json(event, "payload"), read_timestamp(event), None
    with suppress(ValueError):  # the wait skips an event that it cannot read
        if is_wrapped(payload := loads(text)):
            text, event_id = payload["json"], payload.get("id")
    # An event from another sender has no id. Its time and content serve, since the local engine can deliver it again.
    return Delivery(Event(digest(str(sent_at), text) if event_id is None else str(event_id), text), sent_at)
