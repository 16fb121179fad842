"""Blocks a run until other code or an operator can move it, and keeps what operators have answered."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from flarestep.core.model._answers import LOOK_AGAIN, read_answer
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._holds import (
    AnswerKind,
    Explanation,
    Hold,
    HoldState,
    answer_address,
    block_key,
    explanation_key,
    hold_at,
    turn_key,
)
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.replay._logging import LOGGER
from flarestep.core.replay._services import Services
from flarestep.core.replay.journal._journal import Journal, constant, read_note
from flarestep.core.values._codec import PLAIN, Codec, UnfitValueError
from flarestep.core.values._durations import DAY, LONGEST, MINUTE
from flarestep.core.values._json import loads

_SEE_STATUS = "Its status has the reason, which may quote encrypted data."


class Ruling(NamedTuple):
    """An operator's answer, as the journal keeps it."""

    kind: AnswerKind
    json: str = ""
    instead_of: str | None = None
    """The id of the recorded call that the block named."""
    position: float = float("inf")


class Blocker:
    def __init__(self, journal: Journal, run: RunAddress, services: Services) -> None:
        self.journal, self.run, self.services = journal, run, services
        self._looks = 0
        self.on_block: Callable[[StepKey, Hold, int], Awaitable[None]] | None = None
        """Is told of a block in each execution that waits in it, with the time at which it was explained."""
        self.rulings: dict[tuple[str, HoldState], Ruling] = {}
        """By the id of the call, and by what had blocked it."""
        for position, key in journal.marked:
            self._looks += key.kind == "wait" and key.role in (Role.BLOCK, Role.STALE)
            if key.role == Role.ANSWER and (note := journal.value_of(key)):
                self.rulings[note["call"], note["state"]] = Ruling._make([*note["ruling"], position])

    def open(self, key: StepKey, why: Explanation, codec: Codec = PLAIN, *, block: StepKey | None = None) -> OpenHold:
        """`block` is the key of an earlier hold, if this one only carries that block on."""
        return OpenHold(self, key, why, codec, block or key)

    def key_of_block(self, key: StepKey, state: HoldState, progress: int) -> StepKey:
        """The same as in the last execution, unless the run has made calls since. Its last is at `progress`."""
        start = block_key(key, state, "").id
        for position, stored in self.journal.marked:
            # Its explanation is stored first, and an execution may have ended between the two.
            earlier = stored.before(Role.WHY, "wait") if stored.role == Role.WHY else stored
            if position > progress and earlier.id.startswith(start) and earlier.id[len(start) :].isdecimal():
                return earlier
        return block_key(key, state, self.journal.size)

    def patience(self) -> int:
        """How long to wait before looking for new code. Each look costs a step, so they grow rarer."""
        self._looks += 1
        return LONGEST if self.services.wakes_runs else int(min(MINUTE * 4 ** min(self._looks - 1, 9), DAY))

    async def ruling(
        self,
        key: StepKey,
        state: HoldState,
        progress: int,
        why: Explanation,
        codec: Codec = PLAIN,
        instead_of: str | None = None,
    ) -> Ruling:
        """Block until an operator answers, and record the answer where a replay finds it without blocking."""
        if (key.id, state) not in self.rulings:
            kind, json = await self.open(self.key_of_block(key, state, progress), why, codec).answer()
            note = {"call": key.id, "state": state, "ruling": [kind, json, instead_of]}
            await self.journal.write(key.plus(Role.ANSWER, f"-{state}-{key.kind}"), note)
            self.rulings[key.id, state] = Ruling(kind, json, instead_of)
        return self.rulings[key.id, state]


class OpenHold:
    """One hold, as a series of waits for an operator's event."""

    def __init__(self, blocker: Blocker, key: StepKey, why: Explanation, codec: Codec, block: StepKey) -> None:
        self._blocker, self._key, self._codec, self._block = blocker, key, codec, block
        self._explanation = why._replace(expects=codec.shape).to_json()
        hold = hold_at(key.text, {answer_address(key): self._explanation})
        assert hold is not None
        self._hold, self._is_announced = dataclasses.replace(hold, reason=why.reason), False
        self.turn = 1

    @property
    def next_wait(self) -> StepKey:
        return turn_key(self._key, self.turn)

    async def answer(self) -> tuple[AnswerKind, str]:
        while True:
            kind, json = await self.look()
            if kind is not None:
                return kind, json

    async def look(self) -> tuple[AnswerKind | None, str]:
        """Wait once. The kind is None if the time ran out, the run was resumed, or the answer does not fit."""
        journal, hold, wait = self._blocker.journal, self._hold, self.next_wait
        patience, explained_at = LONGEST, None
        if not journal.is_done(wait):
            explained_at = None if self._is_announced else await self._announce(is_news=not journal.has(wait))
            patience = self._blocker.patience() if hold.awaits_code and not journal.has(wait) else LONGEST
        self.turn += 1
        waiting = journal.wait(wait, hold.event_type, patience)  # first, so that an alert finds the run blocked
        if explained_at is not None and self._blocker.on_block is not None:
            await self._blocker.on_block(self._block, hold, explained_at)
        delivery = await asyncio.shield(waiting)
        kind, json = read_answer(delivery.event.json if delivery else LOOK_AGAIN)
        try:
            if kind == "done":
                self._codec.decode(json)
        except UnfitValueError as error:
            why = self._codec.describe_misfit(json) if self._blocker.services.is_encrypted else error
            LOGGER.warning('The result given for step "%s" of %s does not fit: %s.', hold.step, self._blocker.run, why)
            if not journal.has(self.next_wait):  # so that whoever answered can learn what was wrong
                await journal.write(wait.plus(Role.MISFIT), self._codec.describe_misfit(json))
            return None, ""
        return kind if kind in hold.answers else None, json

    async def _announce(self, *, is_news: bool) -> int:
        """Returns when its explanation was stored, or 0 if it has none."""
        journal, hold, services = self._blocker.journal, self._hold, self._blocker.services
        self._is_announced = True
        if is_news:
            reason = _SEE_STATUS if services.is_encrypted and hold.reason else hold.reason
            LOGGER.warning('The %s is blocked at step "%s": %s %s', self._blocker.run, hold.step, reason, hold.remedy)
        if not hold.awaits_code:  # an effect in doubt is explained by its own records
            return 0
        journal.explanations[hold.event_type] = self._explanation
        key = explanation_key(self._key, services.digest_key + self._explanation)
        return (await read_note(journal.note(key, partial(constant, loads(self._explanation)))))[1]
