import asyncio
import gc
import logging
import threading
import time
import weakref
from contextlib import asynccontextmanager

import pytest

from flarestep import (
    AsyncClient,
    Client,
    Context,
    InvalidInputError,
    Retry,
    RunFailedError,
    Runtime,
    SendError,
    State,
    StepBlockedError,
    workflow,
)
from flarestep.runtime import SQLiteStore
from flarestep.runtime._store import StoreUnavailableError
from tests.stores.test_sqlite import pragma


@asynccontextmanager
async def serving(*args, **options):
    async with Runtime(*args, **options) as runtime:
        task = asyncio.create_task(runtime.serve())
        yield runtime
    await task


@workflow("nap")
async def nap(ctx: Context, seconds: float) -> float:
    await ctx.sleep("nap", seconds)
    return seconds


async def test_concurrency_bounds_the_runs_that_execute_and_sleepers_do_not_count(url):
    active, peak, filled = set(), 0, asyncio.Event()

    @workflow("busy")
    async def busy(ctx: Context):
        async def work() -> None:
            nonlocal peak
            active.add(ctx.run_id)
            peak = max(peak, len(active))
            if peak == 3:
                filled.set()
            await filled.wait()
            await asyncio.sleep(0.03)
            active.remove(ctx.run_id)

        await ctx.step("work", work)

    async with serving([nap, busy], url, concurrency=3) as runtime:
        await runtime.client.dispatch_many(nap, [3600] * 10)
        for run in await runtime.client.dispatch_many(busy, [None] * 12):
            await run.result(timeout=30)
    assert peak == 3


async def test_a_parent_holds_no_slot_while_it_awaits_its_children(url):
    @workflow("parent")
    async def parent(ctx: Context) -> list[float]:
        return await ctx.map("all", lambda c, _: c.call(nap, 0.01), range(40))

    async with serving([nap, parent], url, concurrency=1) as runtime:
        assert await (await runtime.client.dispatch(parent)).result(timeout=60) == [0.01] * 40


async def test_a_sleeping_run_holds_no_memory(url):
    class Held:
        pass

    held = weakref.WeakSet()

    @workflow("sleeper")
    async def sleeper(ctx: Context):
        held.add(_local := Held())
        await ctx.step("first", lambda: 1)
        await ctx.sleep("nap", "1h")

    async with serving([sleeper], url) as runtime:
        runs = await runtime.client.dispatch_many(sleeper, [None] * 20)
        while {(await run.status()).state for run in runs} != {State.WAITING}:
            await asyncio.sleep(0.01)
        async with asyncio.timeout(30):
            while held:
                await asyncio.sleep(0.05)
                gc.collect()


async def test_a_finished_run_is_freed_without_the_collector(url):
    envelopes = []

    class Held:
        pass

    @workflow("brief")
    async def brief(ctx: Context):
        ctx.envelope.metadata["held"] = held = Held()
        envelopes.append(weakref.ref(held))
        await ctx.step("charge", lambda: 1, returns=int, side_effect=True, undo=lambda _: None)
        return await ctx.step("last", lambda: 1)

    async with Runtime([brief], url) as runtime:
        gc.disable()
        try:
            await runtime.client.dispatch_many(brief, [None] * 5)
            await runtime.process_ready()
            async with asyncio.timeout(30):
                while any(held() for held in envelopes):
                    await asyncio.sleep(0.01)
        finally:
            gc.enable()
    assert len(envelopes) == 5


async def test_a_wait_for_a_new_run_reads_it_only_once_it_has_ended(url, monkeypatch):
    async with serving([nap], url) as runtime:
        await (await runtime.client.dispatch(nap, 0, id="old")).result()
        reads, read = [], runtime.store.read
        monkeypatch.setattr(runtime.store, "read", lambda run_id: reads.append(run_id) or read(run_id))
        for _ in range(50):  # a store that has only just begun to listen may say that it has missed something
            reads.clear()
            run = await runtime.client.dispatch(nap, 0)
            status = await runtime.client.adapter.status(run._address, 600)
            if len(reads) == 1:
                break
        assert (status.state, len(reads)) == (State.COMPLETE, 1)
        # Neither an id that was taken nor a run that has ended meanwhile waits for an announcement.
        ended = await runtime.client.dispatch(nap, 0)
        while not (await ended.status()).settled:
            await asyncio.sleep(0.01)
        async with asyncio.timeout(60):
            for run in (await runtime.client.dispatch(nap, 0, id="old"), ended):
                assert (await runtime.client.adapter.status(run._address, 600)).state is State.COMPLETE


async def test_runs_that_arrive_in_a_stream_all_start_and_are_leased_in_groups(url):
    sizes = []

    async with serving([nap], url) as runtime:
        lease_due = runtime.store.lease_due

        async def counting(*args):
            sizes.append(len((leased := await lease_due(*args)).runs))
            return leased

        runtime.store.lease_due = counting
        runs = [await runtime.client.dispatch(nap, 0) for _ in range(200)]
        assert [await run.result(timeout=60) for run in runs] == [0] * 200
    assert sum(sizes) == 200
    assert max(sizes) > 1


async def test_sync_steps_run_in_threads_side_by_side(url):
    meeting = threading.Barrier(40)

    @workflow("meet")
    async def meet(ctx: Context):
        return await ctx.map("all", lambda c, _: c.step("meet", meeting.wait, 20), range(40), concurrency=40)

    assert sorted(await meet.run(store=url)) == list(range(40))


async def test_recover_is_not_asked_before_the_thread_of_a_timed_out_effect_has_ended(url):
    from flarestep import Done

    order = []

    def charge() -> str:
        time.sleep(0.5)
        order.append("landed")
        return "late"

    @workflow("slow")
    async def slow(ctx: Context):
        recover = lambda: order.append("recover") or Done("found")  # noqa: E731
        return await ctx.step("charge", charge, side_effect=True, timeout=0.05, claim_ttl=0, recover=recover)

    assert await slow.run(store=url) == "found"
    assert order == ["landed", "recover"]


async def test_one_branch_is_woken_while_another_hangs(url):
    woken = asyncio.Event()

    @workflow("mixed")
    async def mixed(ctx: Context):
        async def sleeper(inner):
            await inner.sleep("nap", 0.1)
            await inner.wait_for_event("go", timeout="1h")
            woken.set()

        await ctx.parallel("both", sleeper, lambda c: c.step("hang", woken.wait))

    async with serving([mixed], url) as runtime:
        run = await runtime.client.dispatch(mixed)
        await asyncio.sleep(0.3)
        await run.send_event("go")
        await run.result(timeout=30)


async def test_a_task_busy_outside_any_step_is_not_suspended_with_its_sleeping_sibling(url):
    @workflow("dawdle")
    async def dawdle(ctx: Context):
        async def dawdler(inner):
            await asyncio.sleep(0.6)
            return await inner.step("late", lambda: "done")

        return list(await ctx.race("race", {"dawdler": dawdler, "sleeper": lambda c: c.sleep("nap", "1h")}))

    assert await asyncio.wait_for(dawdle.run(store=url), 30) == ["dawdler", "done"]


async def test_process_ready_does_what_is_due_and_returns(url):
    async with Runtime([nap], url) as runtime:
        quick, slow, later = [
            await runtime.client.dispatch(nap, 0),
            await runtime.client.dispatch(nap, 3600),
            await runtime.client.dispatch(nap, 0, delay="1h"),
        ]
        assert await runtime.process_ready() == 2
        assert [(await run.status()).state for run in (quick, slow, later)] == ["complete", "waiting", "scheduled"]
        assert await runtime.process_ready() == 0


async def test_a_worker_that_lacks_a_workflow_leaves_its_runs_for_one_that_has_it(store, clock):
    @workflow("other")
    async def other(ctx: Context):
        pass

    assert (await nap.advance(0.1, id="parked", store=store)).state is State.WAITING
    clock.advance(0.1)
    async with Runtime([other], store) as runtime:
        assert await runtime.process_ready() == 0
    assert await nap.run(0.1, id="parked", store=store) == 0.1


async def test_a_harmless_edit_lets_a_parked_run_resume(store, clock):
    calls = []

    def version(edited):
        @workflow("edited")
        async def edited_workflow(ctx: Context):
            if edited:
                await ctx.step("audit", calls.append, "audit")
            await ctx.step("charge", calls.append, "charge")
            await ctx.sleep("nap", 0.1 if not edited else "1h")
            return "done"

        return edited_workflow

    await version(False).advance(id="a", store=store)
    clock.advance(0.1)
    assert await asyncio.wait_for(version(True).run(id="a", store=store), 30) == "done"
    assert calls == ["charge", "audit"]


async def test_a_payload_that_stops_fitting_blocks_a_run_under_way_and_fails_a_new_one(store, clock):
    @workflow("nap")
    async def changed(ctx: Context, seconds: list[int]):
        await ctx.sleep("nap", 0)

    assert (await nap.advance(1, id="old", store=store)).state is State.WAITING
    clock.advance(1)
    async with Runtime([changed], store) as runtime:
        new = await runtime.client.dispatch("nap", 1)
        await runtime.process_ready()
        with pytest.raises(RunFailedError, match="payload validation failed"):
            await new.result()
        with pytest.raises(StepBlockedError, match="@payload"):
            await runtime.client.get("nap", "old").result()
    assert await nap.run(1, id="old", store=store) == 1


async def test_a_one_shot_run_executes_its_children_and_nobody_elses(store, clock):
    @workflow("parent")
    async def parent(ctx: Context) -> float:
        return await ctx.call(nap, 0.3)

    async with Runtime([], store) as idle:
        stranger = await idle.client.dispatch(nap, 0)
        assert (await parent.advance(id="p", store=store)).state is State.WAITING
        clock.advance(0.3)
        assert await asyncio.wait_for(parent.run(id="p", store=store), 30) == 0.3
        assert await parent.run(id="p", store=store) == 0.3
        assert (await stranger.status()).state is State.QUEUED


async def test_listing_filters_and_pages(url):
    async with Runtime([nap], url) as runtime:
        client = runtime.client
        await client.dispatch_many(nap, [0] * 130)
        await client.dispatch("unserved", id="odd")
        await runtime.process_ready()
        assert len({status.id async for status in client.runs(workflow=nap, state="Complete")}) == 130
        assert [status.id async for status in client.runs(state=State.QUEUED)] == ["odd"]
        page = await client.page(limit=100)
        assert len(page.runs) + len((await client.page(limit=100, cursor=page.cursor)).runs) == 131
        assert (await client.page(created_before="2020-01-01T00:00Z")).runs == []


async def test_namespaces_keep_runs_apart(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    async with Runtime([nap], url, namespace="a") as runtime, AsyncClient(f"{url}?namespace=b") as other:
        await other.dispatch(nap, 0, id="x")
        assert (await runtime.client.dispatch(nap, 0, id="x")).created
        assert await runtime.process_ready() == 1
        assert (await other.get(nap, "x").status()).state is State.QUEUED


async def test_a_memory_store_is_shared_with_a_blocking_client_and_ends_with_its_last_user():
    def produce():
        with Client("memory://") as client:
            return client.dispatch(nap, 0.01, id="x").result(timeout=30)

    async with serving([nap], "memory://"):
        assert await asyncio.to_thread(produce) == 0.01
    async with AsyncClient("memory://") as client:
        assert (await client.page()).runs == []


class Flaky(SQLiteStore):
    """Fails each kind of call once after it has taken effect, as when a reply is lost."""

    def __init__(self, failing):
        super().__init__()
        self.failing = set(failing)

    async def _lose(self, name, call):
        result = await call
        if name in self.failing and result != ((), None) and (name != "lease_due" or result.runs):
            self.failing.remove(name)
            raise StoreUnavailableError("the reply was lost")
        return result

    def _write(self, subject, apply, *args):
        return self._lose(apply.__name__, super()._write(subject, apply, *args))


@pytest.mark.parametrize("call", ["lease_due", "record", "take_event", "park", "begin_ending", "finish"])
async def test_a_lost_reply_from_the_store_strands_and_repeats_nothing(call):
    calls = []

    @workflow("all", step_retry=Retry(attempts=1))
    async def everything(ctx: Context):
        await ctx.step("book", calls.append, "book", undo=lambda *_: calls.append("unbook"))
        await ctx.sleep("nap", 0.05)
        raise ValueError(await ctx.wait_for_event("go", timeout="1h"))

    store = Flaky([call])
    async with serving([everything], store, lease=0.5) as runtime:
        run = await runtime.client.dispatch(everything)
        await run.send_event("go", "value")
        with pytest.raises(RunFailedError, match="ValueError: value"):
            await run.result(timeout=30)
    assert (calls, store.failing) == (["book", "unbook"], set())


async def test_a_full_database_refuses_a_dispatch_and_holds_a_step_until_there_is_room(tmp_path):
    calls, may_return = [], asyncio.Event()

    @workflow("large")
    async def large(ctx: Context):
        async def make() -> str:
            calls.append("make")
            await may_return.wait()
            return "x" * 500_000

        return len(await ctx.step("make", make))

    def limit_pages(pages):
        with store._connection._lock:
            pragma(store, f"max_page_count = {pages}")

    store = SQLiteStore(tmp_path / "runs.db")
    async with serving([large], store) as runtime:
        run = await runtime.client.dispatch(large)
        limit_pages(40)
        may_return.set()
        with pytest.raises(SendError, match="full"):
            await runtime.client.dispatch("other", {"text": "x" * 500_000})
        await asyncio.sleep(0.3)
        assert (await run.status()).state is State.RUNNING
        limit_pages(10_000)
        assert await run.result(timeout=30) == 500_000
    assert calls == ["make"]


async def test_a_log_line_is_written_once_across_replays(url, caplog):
    @workflow("chatty")
    async def chatty(ctx: Context):
        ctx.logger.info("start")
        await ctx.step("a", lambda: ctx.logger.info("inside"))
        for turn in range(2):
            ctx.logger.info("turn %d", turn)
            await ctx.parallel("both", lambda c: c.sleep("nap", 0.05), lambda c: c.step("b", lambda: 1))
        ctx.logger.info("end")

    with caplog.at_level(logging.INFO, "flarestep"):
        await chatty.run(id="c", store=url)
    assert [record.getMessage() for record in caplog.records] == ["start", "inside", "turn 0", "turn 1", "end"]
    assert {(record.run_id, record.workflow) for record in caplog.records} == {("c", "chatty")}


@pytest.mark.parametrize("parks_with", ["sleep", "child"])
async def test_a_wide_map_that_parks_is_replayed_a_bounded_number_of_times(url, parks_with):
    replays = 0

    @workflow("wide")
    async def wide(ctx: Context):
        nonlocal replays
        replays += 1
        item = (lambda c, _: c.sleep("nap", 0.005)) if parks_with == "sleep" else (lambda c, _: c.call(nap, 0))
        return len(await ctx.map("all", item, range(1000)))

    async with serving([nap, wide], url) as runtime:
        assert await (await runtime.client.dispatch(wide)).result(timeout=120) == 1000
    assert replays < 30  # a hundred or more if it were suspended at every turn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "sqlite://runs.db"}, "sqlite:///runs.db for a relative path"),
        ({"store": "mysql://user:hunter2@db"}, "not a store's URL"),
        ({"store": "memory://?namespce=a"}, "'namespce' is unknown"),
        ({"concurrency": 0}, "concurrency is 0"),
        ({"lease": "soon"}, "not a duration"),
        ({"blobs": "ftp://x"}, "s3://bucket/prefix"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InvalidInputError, match=message) as raised:
        Runtime([nap], **{"store": "memory://settings", **options})
    assert "hunter2" not in str(raised.value)


async def test_a_run_that_ends_while_its_mail_is_being_read_is_not_parked_for_a_losers_timer():
    class SlowMail(SQLiteStore):
        async def buffered_types(self, run_id):
            reading.set()
            await asyncio.sleep(0.2)
            return await super().buffered_types(run_id)

    reading = asyncio.Event()

    @workflow("raced")
    async def raced(ctx: Context):
        branches = {
            "step": lambda c: c.step("hold", reading.wait),
            "event": lambda c: c.wait_for_event("never", timeout="1h"),
        }
        return (await ctx.race("race", branches))[0]

    async with serving([raced], SlowMail(), lease=0.4) as runtime:
        assert await (await runtime.client.dispatch(raced)).result(timeout=20) == "step"


async def test_a_one_shot_run_keeps_serving_a_slow_child_among_hundreds_that_have_ended():
    @workflow("child")
    async def child(ctx, number: int) -> int:
        await ctx.sleep("nap", 0 if number else 1)
        return number

    @workflow("parent")
    async def parent(ctx):
        return await ctx.map("all", lambda ctx, number: ctx.call(child, number), range(300))

    assert await asyncio.wait_for(parent.run(store="memory://"), 60) == list(range(300))


async def test_a_request_that_an_outage_held_up_does_not_take_the_workers_own_run(store, clock, monkeypatch):
    calls, may_end, lease_due = [], asyncio.Event(), store.lease_due

    async def held_up(*args):
        monkeypatch.undo()
        clock.advance("1h")
        try:
            return await lease_due(*args)
        finally:
            may_end.set()

    async def body():
        calls.append("ran")
        if len(calls) > 1:
            return
        monkeypatch.setattr(store, "lease_due", held_up)
        await may_end.wait()

    @workflow("slow")
    async def slow(ctx: Context):
        await ctx.step("only", body, timeout="1 day")

    async with serving([slow], store, lease="10m") as runtime:
        run = await runtime.client.dispatch(slow)
        await run.result(timeout=30)
    assert calls == ["ran"]
