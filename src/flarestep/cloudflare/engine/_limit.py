"""Cloudflare's limit on the steps of an instance. A run that reaches it blocks, and nothing is undone."""

import asyncio
from itertools import count

from flarestep.client.cloudflare._marks import CLAIM_MARK, limit_key
from flarestep.cloudflare.engine._calls import Calls
from flarestep.core.model._holds import Hold, turn_key
from flarestep.core.model._keys import Role
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._durations import DAY


class StepLimit:
    """It counts all that was ever begun, since the hosted engine may count steps that no replay asks for."""

    def __init__(self, calls: Calls, max_steps: int) -> None:
        self._calls, self._max_steps = calls, max_steps
        self._costs: dict[str, int] = {}
        for call_id, begun in calls.journal.begun.items():
            if begun.kind != "sleep":
                self._costs.setdefault(call_id.removesuffix(CLAIM_MARK), 2 if call_id.endswith(CLAIM_MARK) else 1)
        self._used = sum(self._costs.values())
        self._is_reached = False

    @property
    def room(self) -> int:
        return 0 if self._is_reached else max(self._max_steps - self._used, 0)

    def admits(self, call_id: str, cost: int) -> bool:
        if call_id in self._costs:
            return True
        if self._is_reached or self._used + cost > self._max_steps:
            self._block(call_id)
            return False
        self._costs[call_id] = cost
        self._used += cost
        return True

    def note_refusal(self, call_id: str) -> None:
        """The engine's own limit has proved to be lower than `max_steps`."""
        is_logged = f"{call_id}{CLAIM_MARK}" in self._calls.asked or call_id in self._calls.journal.begun
        self._used -= 0 if is_logged else self._costs.get(call_id.removesuffix(CLAIM_MARK), 0)
        self._block(call_id)

    def _block(self, call_id: str) -> None:
        if not self._is_reached:
            self._is_reached = True
            name = call_id.partition(":")[2]
            LOGGER.warning('The %s is blocked at step "%s": it has used all its steps.', self._calls.journal.run, name)
            self._calls.run_errand(self._sleep_on(name))

    async def _sleep_on(self, refused: str) -> None:
        """A day at a time, since waking may bring an execution with a higher limit."""
        calls, key = self._calls, limit_key(refused, self._used)
        if calls.reporter is not None and key.id not in calls.journal.begun:
            reason = f"The run has used all its {self._used:,} steps."
            await calls.reporter.tell_of_block(Hold(key.before(Role.BLOCK).text, "limit", reason=reason))
        for turn in count(1):
            name = turn_key(key, turn).text
            if calls.journal.is_done(call_id := f"sleep:{name}"):
                continue
            begun = calls.journal.begun.get(call_id)
            wake_at, woken = begun.wake_at if begun else calls.now() + DAY, asyncio.Event()
            calls.call(call_id, lambda: calls.step.sleep(name, DAY), lambda _: woken.set())  # noqa: B023
            await woken.wait()
            if calls.now() < wake_at - DAY // 2:  # only a replay that collects undos skips a sleep
                return calls.note_rebuilding()
