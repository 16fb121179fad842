"""A double click sends a form twice, and the browser shows only the second reply. Both get the outcome of the first."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

_REMEMBERED_SECONDS = 10


class Submissions:
    def __init__(self) -> None:
        self._outcomes: dict[str, asyncio.Task[str]] = {}

    async def once(self, key: str, perform: Callable[[], Coroutine[Any, Any, str]]) -> str:
        if (outcome := self._outcomes.get(key)) is None:
            outcome = self._outcomes[key] = asyncio.create_task(perform())
            outcome.add_done_callback(partial(self._expire, key))
        return await asyncio.shield(outcome)

    def _expire(self, key: str, outcome: asyncio.Task[str]) -> None:
        if outcome.cancelled() or outcome.exception():  # what was refused may be tried again
            del self._outcomes[key]
        else:
            outcome.get_loop().call_later(_REMEMBERED_SECONDS, self._outcomes.pop, key)
