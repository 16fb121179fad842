"""Cells in Redis: read one, decide in Python, and write the change unless the cell has changed meanwhile.

A process that keeps losing to others reserves the next write for a moment, which is only for fairness: the version
alone keeps a change right.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from flarestep.runtime.stores.cells._batches import Batches, Decisions, Question, snapshot_for
from flarestep.runtime.stores.cells._snapshot import Snapshot
from flarestep.runtime.stores.redis._cell_words import load, read_words, write_words

_LOSSES_BEFORE_A_TURN = 2
_TURN_MILLIS = 250
_TURN_POLL_SECONDS = 0.002


class Cells:
    def __init__(self, script: Callable[..., Awaitable[Any]]) -> None:
        """`script` takes a script's name and its words."""
        self._script = script
        self.ask = Batches(self._settle).ask

    async def next_alarm(self) -> int | None:
        earliest = (await self._script("due_alarms", "0"))[1]
        return None if earliest is None else int(float(earliest))

    async def ring_alarms(self, limit: int) -> int | None:
        due = [member.split("\0") for member in (await self._script("due_alarms", str(limit)))[0]]
        await asyncio.gather(*(self.ask(key, name, None) for key, name in due))
        return await self.next_alarm()

    async def _settle(self, key: str, batch: Sequence[Question]) -> list[Any]:
        snapshot, alarm_names = snapshot_for(batch), [what for what, _ in batch if isinstance(what, str)]
        losses = 0
        while True:
            wants_turn = losses >= _LOSSES_BEFORE_A_TURN
            version = await self._read(key, snapshot, alarm_names, wants_turn)
            decisions = Decisions(key, batch, snapshot)
            while not decisions.advance():
                if await self._read(key, snapshot, alarm_names, wants_turn) != version:
                    break
            else:
                draft = decisions.draft
                must_write = draft.has_changes or wants_turn  # writing, even nothing, gives the turn back
                if not must_write or await self._script("write_cell", *write_words(key, version, snapshot, draft)):
                    return decisions.results
            losses += 1

    async def _read(self, key: str, snapshot: Snapshot, alarm_names: list[str], wants_turn: bool) -> str:
        """Gives the cell's version."""
        while wants_turn and not await self._script("take_turn", key, str(_TURN_MILLIS)):
            await asyncio.sleep(_TURN_POLL_SECONDS)
        return load(snapshot, alarm_names, await self._script("read_cell", *read_words(key, snapshot, alarm_names)))
