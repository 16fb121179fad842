"""The place that a failing run leaves for `retry()` to restart it from. `_closing` explains the marks."""

import asyncio
import os

from flarestep.client.cloudflare._closing import note_and_point
from flarestep.cloudflare.engine._buffer import until_answered
from flarestep.cloudflare.engine._calls import Calls
from flarestep.core.model._failure import Failure
from flarestep.core.model._records import write_record
from flarestep.core.ports import Engine, Postponed, StepCall
from flarestep.core.values._durations import MINUTE
from flarestep.core.values._json import dumps

_STOPPED = Failure("Stopped", "The run was stopped while it was failing.")


async def write_retry_point(engine: Engine, calls: Calls, failure: Failure) -> None:
    """The note begins before the point, so a restart keeps it, and ends after it, so no crash leaves it there alone."""
    note, point = note_and_point(os.urandom(6).hex())  # no later failure has the name that a late restart looks for
    marked: list[asyncio.Future[None]] = []

    async def attempt(_number: int) -> str:
        if not marked:
            marked.append(engine.sleep(point, 0))
        await until_answered(calls, f"sleep:{point}")
        if not marked[0].done() or calls.rebuilding.done():
            raise Postponed(MINUTE, _STOPPED)
        return write_record("value", dumps({"again": failure.records, "aside": failure.set_aside}), engine.now())

    await engine.do(StepCall(note, attempt, 1, MINUTE, may_wait=True))
