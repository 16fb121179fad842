"""A process has one batch under way for a key. The requests that come meanwhile are decided together in the next.

Contention therefore makes the batches larger, and not the round trips more.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple

from flarestep.core.sharing._alarms import ring
from flarestep.core.sharing._cell import Request, check_name, decide
from flarestep.core.sharing._draft import Draft, NotLoaded
from flarestep.runtime._rows import Lease
from flarestep.runtime._store import LeaseLostError
from flarestep.runtime.stores.cells._snapshot import Snapshot

_MAX_BATCH = 128
_GUESSING_ROUNDS = 4


class Question(NamedTuple):
    what: Request[Any] | str
    """A request, or the name of an alarm to ring."""
    lease: Lease | None


class Batches:
    def __init__(self, settle: Callable[[str, Sequence[Question]], Awaitable[list[Any]]]) -> None:
        """`settle` makes a batch's change to a cell, and gives a reply or an error for each question."""
        self._settle = settle
        self._waiting: dict[tuple[asyncio.AbstractEventLoop, str], list[tuple[Question, asyncio.Future[Any]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def ask(self, key: str, what: Request[Any] | str, lease: Lease | None) -> Any:
        loop = asyncio.get_running_loop()
        if (loop, check_name(key, "key")) not in self._waiting:
            self._waiting[loop, key] = []
            # It serves many runs, so it must not pass for a task of the one that asked first.
            self._tasks.add(task := asyncio.Task(self._serve(loop, key), context=Context()))
            task.add_done_callback(self._tasks.discard)
        self._waiting[loop, key].append((Question(what, lease), answer := loop.create_future()))
        return await answer

    async def _serve(self, loop: asyncio.AbstractEventLoop, key: str) -> None:
        waiting = self._waiting[loop, key]
        batch = waiting[:0]
        try:
            while waiting:
                batch, waiting[:] = waiting[:_MAX_BATCH], waiting[_MAX_BATCH:]
                try:
                    results = await self._settle(key, [question for question, _ in batch])
                except Exception as error:
                    results = [error] * len(batch)
                for (_, answer), result in zip(batch, results, strict=True):
                    if not answer.done():
                        answer.set_exception(result) if isinstance(result, Exception) else answer.set_result(result)
        finally:
            del self._waiting[loop, key]
            for _, answer in (*batch, *waiting):
                answer.cancel()


def snapshot_for(batch: Sequence[Question]) -> Snapshot:
    return Snapshot([lease.id for _, lease in batch if lease is not None], len(batch) - 1)


class Decisions:
    """Those of one batch, in order, on a snapshot that has been fetched once."""

    def __init__(self, key: str, batch: Sequence[Question], snapshot: Snapshot) -> None:
        self._key, self._batch, self._snapshot, self._rounds = key, batch, snapshot, 0
        snapshot.relied_on.clear()
        self.results: list[Any] = []
        self.draft = Draft(snapshot)

    def advance(self) -> bool:
        """Whether all are made. If not, fetch what the snapshot wants, and call it again."""
        with suppress(NotLoaded):
            for question in self._batch[len(self.results) :]:
                self.results.append(self._answer(question))
            return True
        # What the later ones would read now is most often what they will read in their turn.
        self._rounds += 1
        with self._snapshot.guessing():
            for what, _ in self._batch[len(self.results) :][: None if self._rounds <= _GUESSING_ROUNDS else 1]:
                if not isinstance(what, str):
                    with suppress(Exception):
                        decide(self._key, what, self._snapshot.now, self.draft)
        return False

    def _answer(self, question: Question) -> Any:
        (what, lease), snapshot, draft = question, self._snapshot, self.draft
        if lease is not None and not snapshot.holds(lease):
            return LeaseLostError()
        if not isinstance(what, str):
            try:
                reply, change = decide(self._key, what, snapshot.now, draft)
            except Exception as error:
                return error
        elif what in snapshot.due_alarms and what not in draft.alarms and not draft.is_cleared:
            reply, change = None, ring(self._key, what, snapshot.due_alarms[what], snapshot.now, draft)
        else:
            return None
        draft.absorb(change)
        return reply
