"""Runs that kill their worker, and the runs beside them. The fault run does the same with real processes."""

import asyncio
from collections import Counter

import pytest

from flarestep import Context, Registry, Retry, RunStatus, Runtime, State, workflow


async def all_have_ended(runs):
    return all([(await run.status()).state.finished for run in runs])


class Fleet:
    """One worker at a time, which is started again whenever a run kills it."""

    def __init__(self, store, clock, **options):
        self.store, self.clock, self.options = store, clock, options
        self.killed, self.crashes, self.idle_workers = asyncio.Event(), 0, 0
        self.active, self.victims, self.undone = set(), Counter(), []

        @workflow("job", step_retry=Retry(attempts=1))
        async def job(ctx: Context, kind: str):
            await ctx.step("reserve", self.reserve, undo=lambda _: self.undone.append(kind))
            if kind == "kills between steps" and not self.undone and self.crashes < 11:
                await self.work(ctx.run_id, kind)
            await ctx.step("work", self.work, ctx.run_id, kind)

        @workflow("alert")
        async def alert(ctx: Context, status: RunStatus):
            await ctx.step("page", self.alerts.append, status.error.type)

        self.job, self.registry, self.alerts = job, Registry([job], on_failure=alert), []

    async def reserve(self):
        pass

    async def work(self, run_id, kind):
        self.active.add(run_id)
        await asyncio.sleep(0.03 if kind == "healthy" else 0.005)
        if kind != "healthy":
            self.victims.update(self.active - {run_id})
            self.killed.set()
        if self.killed.is_set():
            await asyncio.Event().wait()
        self.active.remove(run_id)

    async def serve_all(self, kinds):
        async with Runtime([self.job], self.store) as producer:
            runs = await producer.client.dispatch_many(self.job, kinds)
            # What a killed worker had already sent to the store can land after the clock has moved, and renew a lease.
            while (was_killed := await self.serve_until_killed()) or not await all_have_ended(runs):
                self.crashes, self.idle_workers = self.crashes + was_killed, self.idle_workers + (not was_killed)
                assert self.crashes < 100
                assert self.idle_workers <= self.crashes
                self.clock.advance("1m")
            return [await run.status() for run in runs]

    async def serve_until_killed(self):
        self.killed.clear()
        self.active.clear()
        async with Runtime(self.registry, self.store, **self.options) as runtime:
            working, killed = asyncio.create_task(runtime.process_ready()), asyncio.create_task(self.killed.wait())
            await asyncio.wait([working, killed], return_when=asyncio.FIRST_COMPLETED)
            for task in [*runtime._worker._tasks, working, killed]:  # nothing is written, as by a dead process
                task.cancel()
            await asyncio.wait([working, killed])
        return self.killed.is_set()


@pytest.mark.parametrize("poison", ["kills in a step", "kills between steps"])
async def test_only_the_run_that_kills_its_worker_fails(store, clock, poison):
    fleet = Fleet(store, clock)
    guilty, *others = await fleet.serve_all([poison, *["healthy"] * 20])
    assert (guilty.state, guilty.error.type) == (State.FAILED, "WorkerCrashed")
    assert {status.state for status in others} == {State.COMPLETE}
    assert (fleet.crashes, fleet.undone, fleet.alerts) == (11, [poison], ["WorkerCrashed"])
    assert 1 <= max(fleet.victims.values()) <= 4


async def test_several_guilty_runs_in_a_backlog_get_no_healthy_one_failed(store, clock):
    kinds = ["kills in a step" if number % 13 == 3 else "healthy" for number in range(40)]
    statuses = await Fleet(store, clock, concurrency=20).serve_all(kinds)
    assert [status.state for status in statuses] == ["complete" if kind == "healthy" else "failed" for kind in kinds]


async def test_a_suspect_runs_alone_only_until_it_completes_a_step(store, clock):
    order, busy_has_begun = [], asyncio.Event()

    async def note(label):
        order.append(label)

    @workflow("busy")
    async def busy(ctx: Context):
        busy_has_begun.set()
        while "suspect" not in order:
            await ctx.step("spin", asyncio.sleep, 0.001)
        await ctx.step("last", note, "busy")

    async def outlast_busy():
        while "busy" not in order:
            await asyncio.sleep(0.001)

    @workflow("suspect")
    async def suspect(ctx: Context):
        await ctx.step("first", note, "suspect")
        await ctx.step("second", outlast_busy)

    async with Runtime([busy, suspect], store, lease="1h") as runtime:
        accused = await runtime.client.dispatch(suspect)
        (leased,), _ = await store.lease_due(["suspect"], 1, 1000)
        await store.set_recoveries(leased.lease, 6)
        other = await runtime.client.dispatch(busy)
        working = asyncio.create_task(runtime.process_ready())
        await busy_has_begun.wait()
        await store.park(leased.lease, State.QUEUED, None, (), ())
        await asyncio.wait_for(working, 30)
        assert [(await run.status()).state for run in (accused, other)] == ["complete", "complete"]
