"""Gets each event to a call that waits for it, whichever of the engine's waits the event lands in.

Mostly a turn opens a wait and gets the event that ends it, and nothing more is recorded. But an engine cannot cancel a
wait. When a race is lost or a task is cancelled, its wait goes on listening, or holds an event that nobody has used.
Such a wait is a *stray*.

- A stray's event goes to the turn that has listened longest, which *adopts* the stray and records so in `@adopt`. If
  that turn had a wait of its own, this becomes a stray in its place.
- A turn that begins while a stray is spare opens no wait, or a loop of races would pile them up. It keeps its time with
  a sleep, `@timer`, and records an empty `@adopt` if that ends first. If the stray expires, it opens a wait after all.

A replay decides none of this again. The journal says what each turn opened and what it adopted.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict, defaultdict
from functools import partial

from flarestep.core.calls.events._event_ids import EventIds
from flarestep.core.calls.events._listener import Listener, Wait, timer_of
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.ports import Delivery
from flarestep.core.replay._replay import Replay
from flarestep.core.replay._scope import Scope
from flarestep.core.replay.journal._journal import Journal, constant
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._durations import LONGEST


class Adoptions:
    """Which turn adopted which wait, in the whole run."""

    def __init__(self, journal: Journal) -> None:
        self.recorded: dict[str, str | None] = {}
        """By turn, from earlier executions. None if its time ran out."""
        self._holders: defaultdict[str, set[str]] = defaultdict(set)
        for _, stored in journal.marked:
            key = stored.without(Role.AGAIN)
            if key.role == Role.ADOPT and journal.is_done(key):
                self.recorded[key.before(Role.ADOPT).text] = journal.value_of(key)
            elif key.role == Role.TURN:  # inside a race, version 1 wrote them into the race's ledger
                for chosen in (journal.value_of(key) or {}).get("chosen", {}).values():
                    self.recorded |= {turn: wait for turn, wait in chosen.items() if wait is not None}
        for turn, wait in self.recorded.items():
            if wait is not None:
                self.hold(turn, wait)

    def hold(self, turn: str, wait: str) -> None:
        self._holders[wait].add(turn)

    def let_go(self, turn: str, wait: str) -> bool:
        """Whether the wait is free now. It is not if a turn that this replay has yet to reach adopted it."""
        self._holders[wait].discard(turn)
        return not self._holders[wait]


class Mailbox:
    """The waits of one event type, in one replay."""

    def __init__(self, replay: Replay, event_type: str, adoptions: Adoptions) -> None:
        self._replay, self.event_type, self._adoptions = replay, event_type, adoptions
        self.ids = EventIds(replay, event_type)
        self.codec: Codec = PLAIN
        """That of the latest call to begin a turn."""
        self._open_strays: set[str] = set()
        self._full_strays: dict[str, Wait] = {}  # those that hold an event
        self._listening: OrderedDict[Listener, None] = OrderedDict()  # oldest first
        self._waitless: OrderedDict[Listener, None] = OrderedDict()  # those of them that count on a stray

    @staticmethod
    def of(replay: Replay, event_type: str) -> Mailbox:
        mailboxes: dict[str, Mailbox] = replay.mailboxes
        if event_type not in mailboxes:
            adoptions = next(iter(mailboxes.values()))._adoptions if mailboxes else Adoptions(replay.journal)
            mailboxes[event_type] = Mailbox(replay, event_type, adoptions)
        return mailboxes[event_type]

    @property
    def _spare_strays(self) -> int:
        return len(self._open_strays) + len(self._full_strays) - len(self._waitless)

    @property
    def has_strays(self) -> bool:
        return bool(self._open_strays or self._full_strays)

    def unused(self) -> list[Delivery]:
        """The events in strays, oldest first, without copies of one that was taken."""
        keys = (StepKey.parse(name, "wait") for name in sorted(self._open_strays))
        just_ended = [Wait(key, self._replay.journal.wait(key, self.event_type, LONGEST)) for key in keys]
        waits = sorted([*self._full_strays.values(), *just_ended], key=Wait.order)
        return [each.delivery for each in waits if each.delivery and not self.ids.is_copy(each.delivery.event.id, each)]

    # A turn's life: `begin`, `receive`, and perhaps its release.

    def begin(self, scope: Scope, turn: StepKey, deadline: int, millis: int) -> Listener:
        """Hand the engine the turn's wait, or its timer."""
        journal, is_answered = self._replay.journal, turn.text in self._adoptions.recorded
        listener = Listener(scope, turn, deadline, self._take_back)
        if journal.has(timer_of(turn)) or (not journal.has(turn) and (is_answered or self._spare_strays > 0)):
            listener.timer = scope.gate.sleep(timer_of(turn), millis)
            listener.timer.add_done_callback(listener.wake)
        if journal.has(turn) or listener.timer is None:
            self._open(listener, millis)
        if (adopted := self._adoptions.recorded.get(turn.text)) not in (None, turn.text):
            self._give_up(listener, listener.wait)
            key = StepKey.parse(str(adopted), "wait")
            listener.wait = Wait(key, journal.wait(key, self.event_type, LONGEST))
        listener.is_replayed = is_answered or journal.is_done(turn)
        if not listener.is_replayed:
            self._listening[listener] = None
            if listener.wait is None:
                self._waitless[listener] = None
        self.ids.expect(listener)
        for contender in scope.gate.contenders:
            contender.listeners.append(listener)
        return listener

    async def receive(self, listener: Listener) -> Delivery | None:
        """Return once the listener holds a wait that has ended, or has run out of time."""
        with listener.attending():
            goes_on = not await listener.is_spent() if listener.is_replayed else await self._listen(listener)
            if not goes_on:
                self._stop_listening(listener)
                await listener.stay_behind()
            return None if listener.wait is None else await asyncio.shield(listener.wait.outcome)

    def _take_back(self, listener: Listener) -> None:
        self._stop_listening(listener)
        self._give_up(listener, listener.wait)

    # New decisions.

    async def _listen(self, listener: Listener) -> bool:
        """False if the listener has lost a race."""
        while True:
            while not (self._full_strays or listener.is_due or self._lacks_a_stray(listener)):
                await listener.doze()
            if await listener.may_decide() and self._best_wait(listener) is None:
                await self._let_strays_come()
            if not await listener.may_decide():
                return False
            if (best := self._best_wait(listener)) is not None or listener.is_due:
                await self._settle(listener, best or listener.wait)
                return True
            if self._lacks_a_stray(listener):
                del self._waitless[listener]
                self._open(listener, min(max(listener.deadline - self._replay.now(), 1), LONGEST))
                self._stir()

    def _lacks_a_stray(self, listener: Listener) -> bool:
        return listener in self._waitless and self._spare_strays < 0

    def _best_wait(self, listener: Listener) -> Wait | None:
        """The one with the oldest event. Once the listener's time is up, only an event sent in time counts."""
        waits = [
            each for each in self._full_strays.values() if not listener.is_due or each.sent_at <= listener.deadline
        ]
        if listener.wait is not None and listener.wait.delivery is not None:
            waits = [listener.wait, *self._full_strays.values()]
        return min(waits, key=Wait.order, default=None)

    async def _let_strays_come(self) -> None:
        """Before giving up on them, let the races that are over release their losers."""
        tasks, journal = self._replay.tasks, self._replay.journal
        await tasks.pass_turns()
        while journal.replaying:
            await asyncio.wait(journal.replaying)
            await tasks.pass_turns()

    async def _settle(self, listener: Listener, wait: Wait | None) -> None:
        """End the turn with this wait, or with none. Its own wait needs no record, since the engine has one."""
        own, listener.wait = listener.wait, wait
        if wait is not None and wait is own:
            return self._stop_listening(listener)
        if wait is not None:
            del self._full_strays[wait.name]
            self._adoptions.hold(listener.name, wait.name)
        if own is not None:
            self._open_strays.add(own.name)
        self._stop_listening(listener)
        try:
            await listener.scope.gate.note(listener.key.plus(Role.ADOPT), partial(constant, wait and wait.name))
        finally:
            # Others may count on it already, but not have its event: after a crash it could answer this turn too.
            self._open_strays.discard(listener.name)
            self._give_up(listener, own)

    def _open(self, listener: Listener, millis: int) -> None:
        listener.wait = Wait(listener.key, listener.scope.gate.wait(listener.key, self.event_type, millis, self.codec))
        listener.wait.outcome.add_done_callback(listener.wake)

    # Strays.

    def _give_up(self, listener: Listener, wait: Wait | None) -> None:
        if wait is not None and self._adoptions.let_go(listener.name, wait.name):
            self._open_strays.add(wait.name)
            if wait.outcome.done():
                self._note_end(wait)
            else:
                wait.outcome.add_done_callback(lambda _: self._note_end(wait))

    def _note_end(self, stray: Wait) -> None:
        if stray.name in self._open_strays:
            self._open_strays.remove(stray.name)
            # Only a check of a history ends a wait with an exception, when it cannot know what will come.
            if stray.outcome.exception() is None and stray.delivery is not None:
                self._full_strays[stray.name] = stray
            self._stir()

    def _stop_listening(self, listener: Listener) -> None:
        self._listening.pop(listener, None)
        self._waitless.pop(listener, None)
        self._stir()

    def _stir(self) -> None:
        """Wake only the listener that has something to do. When it has done it, it wakes the next."""
        if self._full_strays and self._listening:
            next(iter(self._listening)).wake()
        if self._spare_strays < 0:
            next(reversed(self._waitless)).wake()
