"""Blocks a run whose data cannot be opened. No code of the workflow's runs, so nothing fails and nothing is undone.

Neither a Worker's secrets nor what the engine has answered change during an execution. So only a later one can go on,
and it closes the hold as it does any other that has healed.
"""

import asyncio
from itertools import count
from typing import Any

from flarestep.client.cloudflare._wording import TERMINATED
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._calls import Calls, Halt
from flarestep.core.model._holds import hold_at, turn_key
from flarestep.core.model._keys import StepKey
from flarestep.core.ports import Engine
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._durations import DAY, HOUR, MINUTE


async def stay_blocked(calls: Calls, engine: Engine, key: StepKey) -> Halt:
    """Returns the error with which `run` has to end, once the engine wants it to."""
    calls.journal.on_obstacle = lambda: None
    calls.run_errand(_hold(calls, engine, key))
    signals: list[asyncio.Future[Any]] = [calls.halted, calls.rebuilding]
    await asyncio.wait(signals, return_when=asyncio.FIRST_COMPLETED)
    return Halt("Error", TERMINATED) if calls.rebuilding.done() else calls.halted.result()


async def _hold(calls: Calls, engine: Engine, key: StepKey) -> None:
    journal, hold = calls.journal, hold_at(key.text)
    assert hold is not None
    last = next((each for each in reversed(journal.begun.values()) if each.name.startswith(key.text)), None)
    if last is None or last.done:
        LOGGER.warning("The %s is blocked. %s", journal.run, hold)
        if calls.reporter is not None:
            calls.run_errand(calls.reporter.tell_of_block(hold))
    while journal.has_rollback_begun:  # the engine takes no wait then, and the undos that are left need the data
        await platform.pause(calls.step, HOUR)
    for turn in count(1):
        if not journal.is_done((wait := turn_key(key, turn)).id):  # each look costs a step, so they grow rarer
            answer = engine.wait_for_event(wait.text, hold.event_type, min(MINUTE * 4 ** min(turn - 1, 9), DAY))
            calls.note_replay()  # none is coming, so the attempts of steps that wait for one are held back
            await answer
