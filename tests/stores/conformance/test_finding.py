import asyncio

import pytest

from flarestep.core.model._status import RunFilter, State, StepWindow
from flarestep.core.model.finding._overview import MAX_CAUSES, SLOT_MILLIS
from flarestep.core.sharing.index._paging import FEW_RUNS
from flarestep.core.values._durations import DAY
from tests.stores.support import LEASE, START, labels, lease_one, new, note, prune, put_in, start, step

BOOM = "Boom in charge"


async def found(store, limit=100, **where):
    ids, cursor = [], None
    while True:
        rows, cursor = await store.list_runs(RunFilter(**where), limit, cursor)
        ids += [row.id for row in rows]
        if cursor is None:
            assert sum(row.runs for row in await store.count_runs(RunFilter(**where))) == len(ids)
            return ids


async def fail(store, lease, cause=BOOM):
    await store.finish(lease, State.FAILED, None, "{}", 0, (), cause)


async def test_failed_runs_are_in_order_of_failure(store, clock):
    leases = {run_id: await start(store, run_id) for run_id in "abc"}
    for run_id, cause in ("b", BOOM), ("c", "Other"), ("a", BOOM):
        clock.now += 1
        await fail(store, leases[run_id], cause)
    assert await found(store, 1, state=State.FAILED) == list("acb")
    assert await found(store, cause=BOOM) == list("ab")
    assert await found(store, troubled_after=START + 1, troubled_before=START + 3) == ["c"]
    assert await found(store) == list("cba")
    await store.retry("a", note())
    assert await found(store, cause=BOOM) == ["b"]


async def test_trouble_dates_from_the_first_park_with_its_cause(store, clock):
    lease = await start(store)
    for cause, since in ("bug at ship", START), ("bug at ship", START), ("diverged at ship", START + 20):
        await store.park(lease, State.BLOCKED, None, [], [], None, cause)
        assert (await store.survey(None)).causes == [("orders", State.BLOCKED, cause, 1, since, since)]
        clock.now += 10
        await store.resume("run")
        assert await found(store, cause=cause) == []
        lease = (await lease_one(store)).lease


async def test_a_waiting_run_with_a_cause_is_retrying(store):
    await store.park(await start(store, "retrying"), State.WAITING, START + 5, [], [], None, BOOM)
    await put_in(store, State.WAITING, "asleep")
    assert await found(store, retrying=True) == ["retrying"]
    assert await found(store, state=State.WAITING) == ["asleep", "retrying"]
    assert (await store.survey("orders")).retrying == [("orders", State.WAITING, 1)]


async def test_tags_outlive_a_generation_and_go_with_their_run(backend, store, clock):
    tags = {"customer": "c=4 2%", "région": "'ö'"}
    await store.continue_run(await start(store, labels=labels(tags)), "next", [])
    assert await found(store, tags=tags) == ["run"]
    assert await found(store, tags={"customer": "c=4"}) == []
    await fail(store, (await lease_one(store)).lease)
    clock.now += 1
    await prune(store)
    assert backend.leftovers(store) == []
    await store.create([new()])
    assert await found(store, tags=tags) == []


async def test_common_tags_and_states_that_seldom_meet(store, clock):
    """No range is short enough to read whole, and the only matches lie at the far end of each."""

    async def add(ids, tags, *, failing):
        await store.create([new(run_id, "orders" if failing else "idle", labels=labels(tags)) for run_id in ids])
        leased = await store.lease_due(["orders"], len(ids), LEASE)
        await asyncio.gather(*[fail(store, run.lease) for run in leased.runs])
        clock.now += 1

    await add(["a", "b"], {"x": "1", "y": "1"}, failing=True)
    await add([f"x{number}" for number in range(FEW_RUNS + 1)], {"x": "1"}, failing=False)
    await add([f"y{number}" for number in range(FEW_RUNS + 1)], {"y": "1"}, failing=True)
    assert await found(store, 1, tags={"x": "1", "y": "1"}) == ["b", "a"]
    assert await found(store, 1, tags={"x": "1"}, state=State.FAILED) == ["b", "a"]
    assert await found(store, 1, tags={"x": "1"}, workflow="orders") == ["b", "a"]
    assert await found(store, 1, state=State.FAILED, created_before=START + 1) == ["b", "a"]
    assert len(await found(store, 1000, tags={"y": "1"}, cause=BOOM)) == FEW_RUNS + 3


async def test_a_survey_has_the_commonest_causes_and_counts_every_run(store):
    for number, cause in enumerate([*(f"cause {number}" for number in range(MAX_CAUSES + 5)), "last", "last"]):
        await fail(store, await start(store, f"run{number}"), cause)
    survey = await store.survey(None)
    assert [(row.cause, row.runs) for row in survey.causes[:2]] == [("last", 2), ("cause 0", 1)]
    assert len(survey.causes) == MAX_CAUSES
    assert survey.states == [("orders", State.FAILED, MAX_CAUSES + 7, START)]


async def test_endings_are_known_for_a_day_and_counts_for_good(store, clock):
    await put_in(store, State.FAILED, "pruned")
    await store.finish(await start(store, "kept"), State.COMPLETE, "1", None, 9 * DAY)
    clock.now += DAY
    await prune(store)
    assert sorted((await store.survey(None)).endings) == [(START, State.COMPLETE, 1), (START, State.FAILED, 1)]
    clock.now += SLOT_MILLIS
    for _ in range(2):
        assert (await store.survey(None)).endings == []
        assert await store.count_runs(RunFilter()) == [("orders", State.COMPLETE, 1)]
        await prune(store)


async def test_due_runs_are_counted_in_every_lane(store, clock):
    await store.create([new("grouped", group="g"), new("later", start_at=START + 50)])
    clock.now += 1
    await store.create([new("plain"), new("urgent", priority=5), new("also", group="g")])
    assert (await store.survey(None)).due == [("orders", 4, START)]


@pytest.mark.parametrize(("newest_first", "expected"), [(False, ["ab", "cde", "f"]), (True, ["fe", "dcb", "a"])])
async def test_a_history_in_pages(store, newest_first, expected):
    rows = [step(key, position) for key, position in zip("fcadbe", [100, 9, 1, 9, 2, 10], strict=True)]
    await put_in(store, State.WAITING, steps=rows)
    pages, after = [], None
    while not pages or pages[-1].has_more:
        pages.append(await store.history_page("run", StepWindow(2, after, newest_first)))
        after = pages[-1].steps[-1].position
    assert ["".join(row.key for row in page.steps) for page in pages] == expected
    assert {(page.envelope, page.total) for page in pages} == {(new().envelope, 6)}
    assert await store.history_page("none", StepWindow(2)) is None
