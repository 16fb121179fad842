"""What the stores' bookkeeping means for users: salts, retention, children, and runs that no worker has."""

from contextlib import closing

import pytest

from flarestep import Context, NonRetryableError, NotFoundError, Runtime, SendError, State, workflow
from flarestep.core.values._durations import DAY, MINUTE
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._formats import read_envelope


@pytest.fixture(params=["memory", "redis", "postgres"])
def backend(request, backend_of):
    with closing(backend_of(request.param)) as backend:
        yield backend


@workflow("charge")
async def charge(ctx: Context, amount: int) -> int:
    await ctx.step("charge", ctx.env.append, amount, side_effect=True, returns=type(None))
    return amount


@workflow("starter")
async def starter(ctx: Context, how: str) -> None:
    if how == "call":
        await ctx.call(charge, 5)
    elif how == "dispatch":
        await ctx.dispatch(charge, 5)
    elif how == "by key":
        await ctx.dispatch(charge, 5, idempotency_key="invoice-1")
    else:
        await ctx.dispatch_many(charge, [5])
    await ctx.sleep("cool off", "3 days")


async def pass_time(runtime, clock, millis):
    clock.now += millis
    await runtime.tick()
    await runtime.process_ready()


async def test_each_stored_run_has_a_salt_of_its_own_that_is_never_sent(store, clock):
    async with Runtime([charge], store, env=[]) as runtime:
        run = await runtime.client.dispatch(charge, 1, id="one")
        first = (await run.history()).envelope
        await runtime.process_ready()
        await runtime.client.dispatch(charge, 1, id="one")
        await run.restart(repeat_effects=True)
        assert (await run.history()).envelope.salt == first.salt != ""
        assert first.salt not in first.to_json()
        await runtime.process_ready()
        await pass_time(runtime, clock, 8 * DAY)
        await runtime.client.dispatch(charge, 1, id="one")
        assert (await run.history()).envelope.salt not in ("", first.salt)


def test_a_stored_envelope_may_be_older_or_have_more_keys_but_not_be_newer():
    head = '["orders","trace","key",1,null,{},null%s]\n{}'
    assert read_envelope("wf_1", head % "").salt == ""
    assert read_envelope("wf_1", head % ',{"v":2,"salt":"ab","later":1}').salt == "ab"
    with pytest.raises(InvalidInputError, match=r"format 3.*Upgrade"):
        read_envelope("wf_1", head % ',{"v":3}')


async def test_a_worker_with_a_shorter_retention_prunes_nobody_elses_runs(store, clock):
    async with (
        Runtime([charge], store, env=(charges := []), retention="90 days") as billing,
        Runtime([], store, retention="1m") as hasty,
    ):
        await billing.client.dispatch(charge, 1, id="paid")
        await billing.process_ready()
        await (await billing.client.dispatch(charge, 2, id="cancelled")).cancel()
        await pass_time(hasty, clock, 89 * DAY)
        assert not any([(await billing.client.dispatch(charge, 3, id=name)).created for name in ("paid", "cancelled")])
        await pass_time(hasty, clock, 2 * DAY)
        assert ((await hasty.client.page()).runs, charges) == ([], [1])


@pytest.mark.parametrize("how", ["call", "dispatch", "by key", "many"])
async def test_a_plain_restart_never_charges_through_a_child_again(store, clock, how):
    async with Runtime([starter, charge], store, env=(charges := [])) as runtime:
        run = await runtime.client.dispatch(starter, how)
        await runtime.process_ready()
        await run.restart()
        await runtime.process_ready()
        await pass_time(runtime, clock, 3 * DAY)
        await pass_time(runtime, clock, 5 * DAY)
        with pytest.raises(SendError, match=r"since been pruned.*repeat_effects=True"):
            await run.restart()
        assert charges == [5]
        await run.restart(repeat_effects=True)
        await runtime.process_ready()
        assert charges == [5, 5]


@pytest.mark.parametrize("how", ["call", "dispatch"])
async def test_an_id_that_is_used_again_gets_new_children(store, clock, how):
    charges = []
    async with (
        Runtime([starter], store, retention="1m") as starters,
        Runtime([charge], store, env=charges, retention="90 days") as billing,
    ):
        for _ in range(2):
            assert (await starters.client.dispatch(starter, how, id="again")).created
            for runtime in (starters, billing, starters):
                await runtime.process_ready()
            await pass_time(starters, clock, 3 * DAY)
            await pass_time(starters, clock, DAY)
        assert (charges, len((await billing.client.page()).runs)) == ([5, 5], 2)


@workflow("fragile")
async def fragile(ctx: Context) -> str:
    def ship() -> str:
        if not ctx.env:
            raise NonRetryableError("no stock")
        return "shipped"

    return await ctx.step("ship", ship)


@workflow("parent")
async def parent(ctx: Context) -> str:
    return await ctx.call(fragile)


async def test_a_retried_childs_result_is_kept_for_its_parents_retry(store, clock):
    async with Runtime([parent, fragile], store, env=(stock := [])) as runtime:
        run = await runtime.client.dispatch(parent)
        await runtime.process_ready()
        child = runtime.client.get(fragile, (await runtime.client.page(workflow="fragile")).runs[0].id)
        stock.append(1)
        await child.retry()
        await runtime.process_ready()
        await pass_time(runtime, clock, 20 * DAY)
        await run.retry()
        await runtime.process_ready()
        assert await run.result(timeout=0) == "shipped"
        await pass_time(runtime, clock, 2 * DAY)
        with pytest.raises(NotFoundError):
            await child.status()


async def test_an_overdue_run_says_when_no_live_worker_has_its_workflow(store, clock):
    async def unserved():
        listed = {status.id: status.unserved for status in (await producer.client.page()).runs}
        assert listed == {"due": (await due.status()).unserved, "later": False}
        return listed["due"]

    async with Runtime([], store) as producer:
        async with Runtime([charge], store) as worker:
            await worker.process_ready()
            due = await producer.client.dispatch(charge, 1, id="due")
            await producer.client.dispatch(charge, 1, id="later", delay="1 day")
            clock.now += MINUTE - 1
            assert not await unserved()
        assert await unserved()
        assert (await due.status()).state is State.QUEUED
        await store.attend("killed", ["charge"], MINUTE, 0)
        assert not await unserved()
        clock.now += MINUTE
        assert await unserved()


async def test_only_an_overdue_run_costs_a_second_call(store, clock, monkeypatch):
    async with Runtime([], store) as producer:
        run = await producer.client.dispatch(charge, 1)
        monkeypatch.setattr(store, "served", None)
        assert not (await run.status()).unserved
        clock.now += MINUTE
        with pytest.raises(TypeError):
            await run.status()
