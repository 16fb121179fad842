"""The engine over a store, asked directly, as the core asks it."""

import asyncio
import time

from flarestep.core.ports import Claim, Entry, StepCall
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.runtime._adapter import _step_info
from flarestep.runtime._rows import NewRun, Progress, StepRow
from flarestep.runtime.execution._engine import StoreEngine
from flarestep.runtime.execution._leases import Holding
from flarestep.runtime.execution._lifecycle import Lifecycle

RECORD = '{"v":1,"at":1,"value":7}'


async def take_over(store, clock):
    """Lease the one run, as a worker does once the last has died."""
    await store.create([NewRun("run", "flow", "")])
    clock.advance("1m")
    (leased,), _ = await store.lease_due(["flow"], 1, 1000)
    holding = Holding(leased.lease, time.monotonic(), 60_000)
    return leased.lease, StoreEngine(store, Lifecycle(holding, 0), leased.steps, Tasks())


async def answer(_):
    return RECORD


async def test_the_journal_is_what_earlier_executions_began_without_undos(store, clock):
    lease, engine = await take_over(store, clock)
    assert await engine.journal() == []
    for row in [
        StepRow("step:pay", 1, Progress.DONE, 1, 0, claimed=True, undoable=True, data=RECORD),
        StepRow("wait:reply", 2, Progress.DONE, 0, 0, data="[]\n1"),
        StepRow("step:flaky", 3, Progress.WAITING, 1, 0, data='{"v":1,"at":1,"failure":{}}'),
        StepRow("sleep:a:b", 4, Progress.WAITING, 0, 0),
        StepRow("undo:pay", 5, Progress.DONE, 1, 0, data=RECORD),
    ]:
        await store.record(lease, row)

    _, engine = await take_over(store, clock)
    await engine.do(StepCall("new", answer, 1, 1000))
    assert await engine.journal() == [
        Entry("step", "pay", True, True, True, RECORD),
        Entry("wait", "reply", True),
        Entry("step", "flaky", False),
        Entry("sleep", "a:b", False),
    ]


async def test_an_unfinished_claim_gives_its_fingerprint_back_and_history_shows_no_output(store, clock):
    async def interrupt(fingerprint):
        begun = asyncio.Event()

        async def hang(_):
            begun.set()
            await asyncio.Event().wait()

        _, engine = await take_over(store, clock)
        engine.do(call := StepCall("pay", hang, 1, 1000, Claim(fingerprint)))
        await begun.wait()
        engine.cancel_work(everything=True)
        return call.claim.fingerprint

    assert [await interrupt(fingerprint) for fingerprint in ("first", "second", "third")] == ["first"] * 3
    _, (row,) = await store.history("run")
    step = _step_info(row)
    assert (step.state, step.output_json, step.error) == ("running", None, None)


async def test_a_claim_that_version_1_stored_has_no_fingerprint(store, clock):
    lease, _ = await take_over(store, clock)
    await store.record(lease, StepRow("step:pay", 1, Progress.RUNNING, 1, 0, claimed=True))
    _, engine = await take_over(store, clock)
    await engine.do(call := StepCall("pay", answer, 1, 1000, Claim("new")))
    assert call.claim.fingerprint == ""
