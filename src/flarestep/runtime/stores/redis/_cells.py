"""Cells in Redis: read one, decide in Python, and write the change unless the cell has changed meanwhile.

A process has one such attempt under way for a key. The requests that come meanwhile are decided together in the next,
so contention makes the batches larger and not the attempts more. A process that keeps losing to others reserves the
next write for a moment, which is only for fairness: the version alone keeps a change right.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from itertools import count
from typing import Any, NamedTuple

from flarestep.core.sharing._alarms import ring
from flarestep.core.sharing._cell import Request, check_name, decide
from flarestep.core.sharing._draft import Draft, NotLoaded
from flarestep.runtime._rows import Lease
from flarestep.runtime._store import LeaseLostError
from flarestep.runtime.stores.redis._snapshot import Snapshot

_MAX_BATCH = 128
_LOSSES_BEFORE_A_TURN = 2
_TURN_MILLIS = 250
_TURN_POLL_SECONDS = 0.002
_GUESSING_ROUNDS = 3


class _Question(NamedTuple):
    what: Request[Any] | str
    """A request, or the name of an alarm to ring."""
    lease: Lease | None
    answer: asyncio.Future[Any]


class Cells:
    def __init__(self, script: Callable[..., Awaitable[Any]]) -> None:
        """`script` takes a script's name and its words."""
        self._script = script
        self._lanes: dict[tuple[asyncio.AbstractEventLoop, str], tuple[list[_Question], asyncio.Task[None]]] = {}

    async def ask(self, key: str, what: Request[Any] | str, lease: Lease | None) -> Any:
        loop = asyncio.get_running_loop()
        if (lane := (loop, check_name(key, "key"))) not in self._lanes:
            # It serves many runs, so it must not pass for a task of the one that asked first.
            self._lanes[lane] = ([], asyncio.Task(self._serve(loop, key), context=Context()))
        self._lanes[lane][0].append(question := _Question(what, lease, loop.create_future()))
        return await question.answer

    async def next_alarm(self) -> int | None:
        earliest = (await self._script("due_alarms", "0"))[1]
        return None if earliest is None else int(float(earliest))

    async def ring_alarms(self, limit: int) -> int | None:
        due = [member.split("\0") for member in (await self._script("due_alarms", str(limit)))[0]]
        await asyncio.gather(*(self.ask(key, name, None) for key, name in due))
        return await self.next_alarm()

    async def _serve(self, loop: asyncio.AbstractEventLoop, key: str) -> None:
        waiting = self._lanes[loop, key][0]
        batch: list[_Question] = []
        try:
            while waiting:
                batch, waiting[:] = waiting[:_MAX_BATCH], waiting[_MAX_BATCH:]
                try:
                    results = await self._settle(key, batch)
                except Exception as error:
                    results = [error] * len(batch)
                for (_, _, answer), result in zip(batch, results, strict=True):
                    if not answer.done():
                        answer.set_exception(result) if isinstance(result, Exception) else answer.set_result(result)
        finally:
            del self._lanes[loop, key]
            for question in (*batch, *waiting):
                question.answer.cancel()

    async def _settle(self, key: str, batch: Sequence[_Question]) -> list[Any]:
        leased = [lease.id for _, lease, _ in batch if lease is not None]
        snapshot = Snapshot(key, leased, [what for what, _, _ in batch if isinstance(what, str)], len(batch) - 1)
        losses = 0
        while True:
            wants_turn = losses >= _LOSSES_BEFORE_A_TURN
            if (attempt := await self._decide_all(key, batch, snapshot, wants_turn)) is not None:
                results, draft = attempt
                must_write = draft.has_changes or wants_turn  # writing, even nothing, gives the turn back
                if not must_write or await self._script("write_cell", *snapshot.write_words(draft)):
                    return results
            losses += 1

    async def _decide_all(
        self, key: str, batch: Sequence[_Question], snapshot: Snapshot, wants_turn: bool
    ) -> tuple[list[Any], Draft] | None:
        """None if the cell changed between two reads."""
        results: list[Any] = []
        await self._read(key, snapshot, wants_turn)
        snapshot.relied_on.clear()
        draft, version = Draft(snapshot), snapshot.version
        for round_number in count():
            with suppress(NotLoaded):
                for question in batch[len(results) :]:
                    results.append(_answer(key, question, snapshot, draft))
                return results, draft
            # What the later ones would read now is most often what they will read in their turn.
            for question in batch[len(results) + 1 :] if round_number < _GUESSING_ROUNDS else ():
                with suppress(NotLoaded):
                    _answer(key, question, snapshot, draft, is_guess=True)
            await self._read(key, snapshot, wants_turn)
            if snapshot.version != version:
                break
        return None

    async def _read(self, key: str, snapshot: Snapshot, wants_turn: bool) -> None:
        while wants_turn and not await self._script("take_turn", key, str(_TURN_MILLIS)):
            await asyncio.sleep(_TURN_POLL_SECONDS)
        snapshot.load(await self._script("read_cell", *snapshot.read_words()))


def _answer(key: str, question: _Question, snapshot: Snapshot, draft: Draft, *, is_guess: bool = False) -> Any:
    what, lease, _ = question
    if lease is not None and not snapshot.holds(lease):
        return LeaseLostError()
    if not isinstance(what, str):
        try:
            reply, change = decide(key, what, snapshot.now, draft)
        except Exception as error:
            return error
    elif what in snapshot.due_alarms and what not in draft.alarms and not (draft.is_cleared or is_guess):
        reply, change = None, ring(key, what, snapshot.due_alarms[what], snapshot.now, draft)
    else:
        return None
    if not is_guess:
        draft.absorb(change)
    return reply
