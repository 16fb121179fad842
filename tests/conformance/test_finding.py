"""Listing, counting and the overview. Tests share a Worker, so each tags its runs."""

import uuid
from datetime import timedelta

import pytest
from cases import finding as cases

from flarestep import State
from tests.conformance.backends import PATIENCE, eventually


@pytest.fixture
def tags():
    return {"test": f"ö={uuid.uuid4().hex} &'%"}


async def listed(backend, **where):
    return [run async for run in backend.client.runs(**where)]


async def until_listed(backend, states, **where):
    """The index of a Worker follows its runs by a moment. `states` are newest first."""
    seen = []

    async def probe():
        seen[:] = await listed(backend, **where)
        return [run.state for run in seen] == states

    await eventually(probe, lambda: f"{states}: {seen}")
    return seen


async def test_runs_are_found_in_every_state_with_their_causes(backend, tags):
    client, fates = backend.client, ["complete", "fail", "bug", "retry", "wait", "work"]
    runs = {fate: await backend.start(cases.any_fate, fate, tags=tags | {"fate": fate}) for fate in fates}
    runs["later"] = await backend.start(cases.any_fate, "complete", delay="1h", tags=tags | {"fate": "later"})
    expected = {
        "complete": (State.COMPLETE, None),
        "fail": (State.FAILED, "ConnectionError in ship/it"),
        "bug": (State.BLOCKED, "bug (KeyError)"),
        "retry": (State.WAITING, "ConnectionError in ship"),
        "wait": (State.WAITING, None),
        "work": (State.RUNNING, None),
        "later": (State.SCHEDULED, None),
    }
    for fate, (state, cause) in expected.items():
        (found,) = await until_listed(backend, [state], tags=tags | {"fate": fate})
        assert (found.id, found.cause, found.tags) == (runs[fate].id, cause, tags | {"fate": fate})
        assert [run.id for run in await listed(backend, tags=tags, cause=cause or "none")] == [found.id] * bool(cause)
    assert [run.id for run in await listed(backend, tags=tags, retrying=True)] == [runs["retry"].id]
    (failed,), (blocked,) = [await listed(backend, tags=tags, state=state) for state in ("failed", "blocked")]
    assert (failed.error.type, blocked.holds[0].state) == ("ConnectionError", "bug")
    assert await listed(backend, tags=tags, state="failed", troubled_after=failed.troubled_at) == []
    just_before = failed.troubled_at - timedelta(milliseconds=1)
    assert await listed(backend, tags=tags, state="failed", troubled_after=just_before) == [failed]

    counts = await client.counts(tags=tags)
    assert (counts.total, counts.of("waiting"), list(counts.by_workflow)) == (7, 2, [cases.any_fate.name])
    overview = await client.overview(cases.any_fate)
    assert {(group.state, group.cause) for group in overview.causes} >= {each for each in expected.values() if each[1]}
    assert overview.retrying >= 1
    assert overview.workflows[0].since[State.FAILED] <= failed.troubled_at
    assert sum(bar.failed for bar in overview.chart("1h", 12)) >= 1

    await backend.write(runs["work"], "open")
    await until_listed(backend, [State.COMPLETE], tags=tags | {"fate": "work"})
    await runs["wait"].pause()
    await until_listed(backend, [State.PAUSED], tags=tags | {"fate": "wait"})
    for fate in ("bug", "retry", "wait", "later"):
        await runs[fate].cancel()
    await until_listed(backend, [State.CANCELLED] * 4, tags=tags, state="cancelled")
    assert [run.id for run in await listed(backend, tags=tags, troubled_after="2000-01-01T00:00Z")] == [failed.id]


async def test_pages_give_each_run_once_and_a_key_finds_its_run(backend, tags):
    client, stem = backend.client, uuid.uuid4().hex
    runs = await client.dispatch_many(
        cases.any_fate,
        [f"{stem} {number}" for number in range(5)],
        idempotency_key=lambda fate: f"order {fate}",
        tags=lambda fate: tags | {"number": int(fate[-1])},
    )
    named = await backend.start(cases.any_fate, "complete", tags=tags)
    everything = await until_listed(backend, [State.COMPLETE] * 6, tags=tags)
    first = await client.page(tags=tags, limit=4)
    rest = await client.page(tags=tags, limit=4, cursor=first.cursor)
    assert (first.runs + rest.runs, rest.cursor) == (everything, None)
    assert [run.created_at for run in everything] == sorted((run.created_at for run in everything), reverse=True)
    (found,) = await listed(backend, key=f" order {stem} 3\n")
    assert (found.id, found.key, found.tags["number"]) == (runs[3].id, f"order {stem} 3", "3")
    assert ((status := await runs[3].status()).key, status.tags) == (found.key, found.tags)
    assert [(run.id, run.key) for run in await listed(backend, key=named.id)] == [(named.id, None)]
    assert [(await client.counts(key=named.id, state=state)).total for state in ("complete", "failed")] == [1, 0]


async def test_children_inherit_tags(backend, tags):
    await backend.start(cases.family, tags=tags | {"Role": "head"})
    await until_listed(backend, [State.COMPLETE] * 3, tags=tags, state="complete")
    await until_listed(backend, [State.WAITING], tags=tags, state="waiting")
    found = await listed(backend, tags=tags, workflow=cases.any_fate)
    own = sorted((run.tags.get("Role", ""), run.tags.get("role", ""), run.tags.get("part", "")) for run in found)
    assert own == [("", "awaited", ""), ("head", "", ""), ("head", "", "2")]
    assert (await backend.client.counts(tags=tags | {"ROLE": "head"})).total == 3


async def test_a_run_with_generations_is_listed_once_and_as_live(backend, tags):
    run = await backend.client.send_or_start(cases.generations, 2, "other", id=f"t-{uuid.uuid4().hex}", tags=tags)
    backend.runs.append(run)
    await backend.until_at(run)
    (found,) = await until_listed(backend, [State.WAITING], tags=tags)
    assert (found.id, (await run.history()).envelope.tags) == (run.id, tags)
    assert (await backend.client.counts(workflow=cases.generations, state="complete", tags=tags)).total == 0
    await run.cancel()
    await until_listed(backend, [State.CANCELLED], tags=tags)


async def test_a_history_comes_in_pages_from_either_end(backend):
    run = await backend.start(cases.family)
    await run.result(timeout=PATIENCE)
    whole = (await run.history()).steps
    for newest_first in (False, True):
        pages = [await run.history(limit=2, newest_first=newest_first)]
        while pages[-1].cursor is not None:
            pages.append(await run.history(limit=2, newest_first=newest_first, cursor=pages[-1].cursor))
        assert [step.name for page in pages for step in page.steps] == [s.name for s in whole[:: -newest_first or 1]]
        assert (len(pages), {page.total for page in pages}) == ((len(whole) + 1) // 2, {len(whole)})
