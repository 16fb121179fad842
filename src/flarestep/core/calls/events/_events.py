"""`ctx.wait_for_event`. What the journal says became of an event holds, whatever today's model and timeout say."""

from __future__ import annotations

import asyncio
from functools import partial
from itertools import count
from typing import Any

from flarestep.core.calls.events._listener import Listener, Wait, timer_of
from flarestep.core.calls.events._mailbox import Mailbox
from flarestep.core.model._answers import Done
from flarestep.core.model._holds import Explanation
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import read_record, write_record
from flarestep.core.model._skipped import SkippedEvent
from flarestep.core.ports import Event, StepCall
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.journal._call import Call, Weight
from flarestep.core.replay.journal._journal import Journal, constant
from flarestep.core.replay.tasks._blame import blame
from flarestep.core.values._codec import Codec, UnfitValueError
from flarestep.core.values._durations import LONGEST, MINUTE
from flarestep.core.values._errors import EventTimeoutError


async def wait_for_event(scope: Scope, key: StepKey, event_type: str, codec: Codec, timeout_millis: int) -> Any:
    if (given := await scope.gate.catch_up(call := Call(key, Weight.PROGRESS, codec))) is not None:
        return given.value
    return await _EventCall(scope, call.key, event_type, codec, timeout_millis).result()


class _EventCall:
    """A series of turns, `mail`, `mail@next2` and so on, until one has an event to return or the time is up."""

    def __init__(self, scope: Scope, key: StepKey, event_type: str, codec: Codec, timeout_millis: int) -> None:
        self._scope, self._key, self._codec, self._timeout_millis = scope, key, codec, timeout_millis
        self._replay, self._journal = scope.replay, scope.replay.journal
        self._mailbox = Mailbox.of(scope.replay, event_type)
        self._deadline_note = key.plus(Role.UNTIL)
        self._is_retried = self._is_made_again(self._deadline_note)
        self._deadline = self._began_at() + timeout_millis
        self._is_in_parts = self._journal.has(self._deadline_note) or (
            timeout_millis > LONGEST and (self._is_retried or not _has_turn(self._journal, key))
        )
        """Cloudflare waits for a year at most, so a longer wait records its deadline and takes a turn for each year."""

    def _is_made_again(self, key: StepKey) -> bool:
        return self._journal.stored(key) is not key

    def _began_at(self) -> int:
        """As near as the records tell."""
        if not self._is_retried:
            return self._scope.clock
        retry = list(self._journal.entries.values())[self._replay.retries[-1].position]
        return max(self._scope.clock, read_record(retry.record or "").at)

    async def result(self) -> Any:
        for number in count(1):
            turn, following = self._turn(number), self._turn(number + 1)
            has_whole_timeout = not self._is_in_parts and (number == 1 or self._is_made_again(turn))
            listener = await self._begin(turn, has_whole_timeout)
            try:
                delivery = await self._scope.park(turn.plus(Role.WAITED), self._mailbox.receive(listener))
                reading = delivery and _Reading(self._mailbox, listener, delivery.event, self._codec)
                answer = await reading.read(following) if reading else None
            except asyncio.CancelledError:
                listener.release()
                raise
            listener.has_ended = True
            if delivery is None:
                # Version 1 adopted strays that had expired.
                if not (listener.has_adopted or self._has_another_part(following)):
                    raise self._timeout(turn, timer_of(turn), turn.plus(Role.ADOPT))
                continue
            if answer is not None:
                self._scope.advance_clock(delivery.sent_at)
                return answer.value
            if has_whole_timeout and not listener.has_adopted and delivery.waiting_since is not None:
                self._deadline = max(self._deadline, delivery.waiting_since + self._timeout_millis)
            if not await self._has_time(following, has_whole_timeout or delivery.sent_at < self._deadline):
                raise self._timeout(_too_late_for(following))
        raise AssertionError

    def _turn(self, number: int) -> StepKey:
        return self._key if number == 1 else self._key.plus(Role.NEXT, number, "wait")

    async def _begin(self, turn: StepKey, has_whole_timeout: bool) -> Listener:
        gate, now = self._scope.gate, self._replay.now
        if self._is_retried and turn is not self._key and not _has_turn(self._journal, turn):
            await self._replay.frontier.wait_for_turn()  # the retry may not be due yet
        async with gate.admission(turn):
            if self._is_in_parts and turn is self._key:
                self._deadline = await gate.note(self._deadline_note, partial(constant, now() + self._timeout_millis))
            millis = self._timeout_millis if has_whole_timeout else max(self._deadline - now(), 1)
            self._mailbox.codec = self._codec
            return self._mailbox.begin(self._scope, turn, self._deadline, min(millis, LONGEST))

    def _has_another_part(self, following: StepKey) -> bool:
        return self._is_in_parts and (_has_turn(self._journal, following) or self._replay.now() < self._deadline)

    async def _has_time(self, following: StepKey, came_in_time: bool) -> bool:
        """Whether the call goes on after it has passed over an event."""
        journal, too_late = self._journal, _too_late_for(following)
        if _has_turn(journal, following) or (came_in_time and not journal.has(too_late)):
            return True
        await asyncio.shield(journal.sleep(too_late, 1))
        return False

    def _timeout(self, *records: StepKey) -> EventTimeoutError:
        """A retry of the run makes `records` again. The turns before the last one stand."""
        self._scope.advance_clock(self._deadline)
        error = EventTimeoutError(
            f'No "{self._mailbox.event_type}" event reached {self._replay} within {self._timeout_millis / 1000:g} s, '
            f'at step "{self._key}". Send it sooner, raise timeout=, or catch this error.'
        )
        return blame(error, self._key.text, self._deadline_note.id, *(key.id for key in records))


def _too_late_for(turn: StepKey) -> StepKey:
    """Stands in for a turn that had no time left. It is a sleep, since a binding's status reads no steps."""
    return turn.plus(Role.UNTIL, kind="sleep")


def _has_turn(journal: Journal, turn: StepKey) -> bool:
    return journal.has(turn) or journal.has(timer_of(turn)) or journal.has(turn.plus(Role.ADOPT))


class _Reading:
    """What a turn makes of its event: it takes it, drops it as a copy, skips it as unfit, or blocks on it."""

    def __init__(self, mailbox: Mailbox, listener: Listener, event: Event, codec: Codec) -> None:
        assert listener.wait is not None
        self._type, self._ids = mailbox.event_type, mailbox.ids
        self._listener, self._event, self._codec = listener, event, codec
        self._wait: Wait = listener.wait
        self._gate, self._replay = listener.scope.gate, listener.scope.replay
        self._journal = self._replay.journal
        self._invalid = listener.key.plus(Role.INVALID)

    async def read(self, following: StepKey) -> Done[Any] | None:
        """None if the event is passed over."""
        try:
            with self._listener.attending():
                await self._ids.load()
                answer = None if await self._was_passed_over(following) else await self._judge()
        except UnfitValueError as problem:
            answer = await self._ask_operator(problem)
        if answer is None:
            self._ids.forget(self._event.id, self._wait)
        return answer

    async def _was_passed_over(self, following: StepKey) -> bool:
        journal = self._journal
        if _has_turn(journal, following) or journal.has(_too_late_for(following)):
            return True
        return self._has_note_of_misfit() and await self._gate.note(self._invalid, partial(constant, None)) != "stale"

    def _has_note_of_misfit(self) -> bool:
        """Version 1 also noted an event that blocked the run, as "stale". Its retry could leave an old note behind."""
        return self._journal.is_done(self._invalid) and self._journal.is_after(self._invalid, self._wait.key)

    async def _judge(self) -> Done[Any] | None:
        """Raises `UnfitValueError` if the run has taken the event, and a deploy has changed the model since."""
        listener, ids, event, codec = self._listener, self._ids, self._event, self._codec
        pinned, replaced = listener.key.plus(Role.READ), listener.key.plus(Role.STALE).plus(Role.READ)
        note = next(filter(self._journal.is_done, (replaced, pinned)), None)
        is_new = not (note or self._has_note_of_misfit() or await ids.was_judged(listener, self._wait))
        if is_new and not await listener.may_decide():
            await listener.stay_behind()
        is_copy, exact = ids.is_copy(event.id, self._wait), None
        try:
            exact = None if is_copy or note else codec.pin(event.json)
        except UnfitValueError:
            if is_new:
                await self._skip()
                return None
            await ids.take(listener, event.id, self._wait, is_new=False)
            raise
        await ids.take(listener, event.id, self._wait, is_new=is_new)
        if is_copy:
            return None
        if note is not None:
            return Done(codec.decode_stored(await self._gate.note(note, partial(constant, None))))
        if exact is None:
            return Done(codec.decode(event.json))
        # It would read differently each time, as with a `default_factory`, so the reading is recorded.
        if not is_new and self._replay.envelope.salt:  # version 1, which had no salt, recorded none
            codec.decode_stored(event.json)
        return Done(codec.decode(await self._gate.note(pinned, partial(constant, exact))))

    async def _skip(self) -> None:
        replay, event, key = self._replay, self._event, self._invalid
        step = self._listener.key.without(Role.NEXT).text
        skipped = SkippedEvent(self._type, event.id, step, self._codec.describe_misfit(event.json))

        async def attempt(_number: int) -> str:
            LOGGER.warning('Step "%s" of %s skips event %s: %s.', step, replay, event.id, skipped.reason)
            return write_record("value", skipped.to_json(), replay.now())

        await self._gate.step(key, StepCall(key.text, attempt, 1, MINUTE, skips=skipped))

    async def _ask_operator(self, problem: UnfitValueError) -> Done[Any] | None:
        stale = self._listener.key.plus(Role.STALE)
        await self._gate.admit_stage(stale)  # a loser's event may have come after the race
        why = Explanation(f"Its stored event is unreadable: {problem}.")
        hold = self._replay.blocker.open(self._listener.key.plus(Role.STALE, kind="wait"), why, self._codec)
        with self._replay.frontier.stopped():
            kind, json = await hold.answer()
            if kind != "done":
                return None
            # The answer has to hold even if a later deploy can read the event again.
            await self._gate.note(stale.plus(Role.READ), partial(constant, json))
        return Done(self._codec.decode(json))
