"""The one way from a scope to the engine. A call is admitted by the frontier, then by each race around it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from flarestep.core.model._answers import Done
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.ports import Delivery, StepCall
from flarestep.core.replay._contest import Contender
from flarestep.core.replay._logging import HeldLines
from flarestep.core.replay._replay import Lineage, Replay
from flarestep.core.replay.journal._call import Call
from flarestep.core.replay.journal._journal import read_note
from flarestep.core.values._codec import Codec


class Gate:
    __slots__ = ("_lines", "_replay", "contenders", "lineage")

    def __init__(self, replay: Replay, lineage: Lineage, lines: HeldLines, contenders: tuple[Contender, ...]) -> None:
        self._replay, self.lineage, self._lines = replay, lineage, lines
        self.contenders = contenders
        """The race branches that the scope lies in, innermost first."""

    @property
    def is_open(self) -> bool:
        """Whether `admit` would let any call through at once."""
        return self._replay.frontier.is_clear and not (self._replay.has_met_error or self.contenders)

    @property
    def has_lost(self) -> bool:
        return any(contender.lost for contender in self.contenders)

    async def has_lost_on_record(self) -> bool:
        """`has_lost`, counting a winner that this replay has yet to read."""
        for contender in self.contenders:
            await contender.is_decided()
        return self.has_lost

    # Admission. What is admitted must reach the engine before its task next yields.

    async def admit(self, call: Call) -> Done[Any] | None:
        """Return once the call may start, or with the result that an operator has given for it."""
        given = None if self._replay.frontier.is_clear and not self._replay.has_met_error else await self.catch_up(call)
        if self.contenders and given is None:
            await self.admit_stage(call.key)
        elif call.mark is not None and given is None:  # a race's loser must reach the engine before the race ends
            await self._replay.frontier.before_resuming(call, call.mark)
        return given

    async def catch_up(self, call: Call) -> Done[Any] | None:
        """The frontier's part of `admit`."""
        replay, given = self._replay, None
        if not replay.frontier.is_clear:
            # A race must not wait for a call that is held until the code after the race has caught up.
            given = await replay.frontier.admit(call, partial(self._mark_reached, call.key))
            if replay.is_sealed:
                await replay.refuse()
        if replay.has_met_error and (trail := replay.tasks.strand().trail) is not None:
            trail.append(call.key.id)
        return given

    async def admit_stage(self, key: StepKey) -> None:
        """The races' part of `admit`, which is all that the later stages of a call need."""
        if self.contenders:
            async with self.admission(key):
                pass

    @asynccontextmanager
    async def admission(self, key: StepKey) -> AsyncIterator[None]:
        """`admit_stage` for a call that reaches the engine only at the end of the block."""
        try:
            for contender in self.contenders:
                is_retried = self._replay.journal.stored(key) is not key
                if not await contender.admits(self._ledger_name(key), is_retried=is_retried):
                    await self._stay_behind(contender, key)
            for contender in self.contenders:
                contender.move_on(self._replay.tasks.strand())
            yield
        finally:
            self._mark_reached(key)

    async def allows(self, key: StepKey) -> bool:
        """Admission for a stage that outlives its branch, and so has to be told no and not left waiting."""
        try:
            if not self._replay.journal.has(key):
                self._mark_reached(key)
                # A past loser is told so at once, since the replay may need its outcome in order to catch up.
                for contender in self.contenders:
                    if await contender.is_decided() and not await contender.allows(self._ledger_name(key)):
                        return False
                await self._replay.frontier.wait_for_turn()
            for contender in self.contenders:
                if not await contender.allows(self._ledger_name(key)):
                    return False
            return True
        finally:
            self._mark_reached(key)

    async def _stay_behind(self, loser: Contender, key: StepKey) -> None:
        if loser.is_over:
            await self._replay.refuse()
        loser.stopped = loser.stopped or loser.branch.prefix == self.lineage[0]
        self._mark_reached(key)
        await asyncio.get_running_loop().create_future()  # until the race cancels it

    def _mark_reached(self, key: StepKey) -> None:
        for contender in self.contenders:
            contender.mark_reached(self._ledger_name(key))

    def _ledger_name(self, key: StepKey) -> str:
        key = self._replay.journal.stored(key.without(Role.EARLY))
        return key.text if key.kind == "step" else key.id

    # Handing over.

    def step(self, key: StepKey, call: StepCall) -> asyncio.Future[str]:
        """The run does not end before the step does, even if its caller is cancelled."""
        return self._replay.follow(self.lineage, self._replay.journal.do(key, call))

    async def note(self, key: StepKey, decide: Callable[[], Awaitable[Any]]) -> Any:
        return (await read_note(self._replay.note(self.lineage, key, decide)))[0]

    def sleep(self, key: StepKey, millis: int) -> asyncio.Future[None]:
        self._before_parking(key)
        return self._replay.journal.sleep(key, millis)

    def sleep_until(self, key: StepKey, epoch_millis: int) -> asyncio.Future[None]:
        self._before_parking(key)
        return self._replay.journal.sleep_until(key, epoch_millis)

    def wait(self, key: StepKey, event_type: str, timeout_millis: int, codec: Codec) -> asyncio.Future[Delivery | None]:
        self._before_parking(key)
        return self._replay.journal.wait(key, event_type, timeout_millis, codec)

    def _before_parking(self, key: StepKey) -> None:
        if self._replay.journal.has(key):
            self._lines.drop()
        else:
            self._lines.write()
