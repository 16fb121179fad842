import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from flarestep.core.model._keys import StepKey
from flarestep.core.replay._replay import Lineage, Replay
from flarestep.core.replay.journal._journal import read_note

T = TypeVar("T")


class Ledger:
    """A numbered series of recorded decisions, for what depends on the order in which branches happen to move.

    Replay reads the entries in order, whichever branch asks, so `decide` is called only once all earlier ones apply.
    """

    def __init__(
        self, replay: Replay, lineage: Lineage, key: StepKey, decide: Callable[[], Any], apply: Callable[[Any], None]
    ) -> None:
        self._replay, self._lineage, self._key, self._decide, self._apply = replay, lineage, key, decide, apply
        self._entries = 0
        self._next: asyncio.Future[str] | None = None
        self._decided: list[Any] = []
        self.last_at = 0

    @property
    def last_key(self) -> StepKey:
        return self._key.extended(self._entries)

    @property
    def next_key(self) -> StepKey:
        return self._key.extended(self._entries + (self._next is None))

    @property
    def is_replaying(self) -> bool:
        return self._replay.journal.has(self.next_key)

    async def read_until(self, settled: Callable[[], bool]) -> None:
        while not settled():
            if self._next is None:
                self._entries += 1
                if not self._replay.journal.has(self.last_key):
                    self._replay.before_sealing[self] = self._decide_now
                self._replay.frontier.may_hide_undos(self.last_key)
                self._next = self._replay.note(self._lineage, self.last_key, self._make_entry)
            pending = self._next
            entry, at = await read_note(pending)
            if self._next is pending:
                self._next, self.last_at = None, at
                self._apply(entry)

    async def ask(self, questions: dict[str, T], name: str, question: T, settled: Callable[[], bool]) -> None:
        """`read_until`, with a question left meanwhile where `decide` looks for them."""
        questions[name] = question
        try:
            await self.read_until(settled)
        finally:
            del questions[name]

    def _decide_now(self) -> None:
        """An engine may ask for the entry after the tasks are cancelled, when each would seem to have ended."""
        self._decided.append(self._decide())

    async def _make_entry(self) -> Any:
        self._replay.before_sealing.pop(self, None)
        return self._decided.pop() if self._decided else self._decide()
