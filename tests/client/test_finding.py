"""What the client makes of tags, filters and overviews, whichever backend has the runs."""

import uuid
from contextlib import closing

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flarestep import AsyncClient, InvalidInputError, SendError, State
from flarestep.client import HttpAdapter
from flarestep.client._finding import cut_page
from flarestep.core.model._envelope import Envelope, make_envelope
from flarestep.core.model._status import History, StepWindow
from flarestep.core.model.finding._overview import SLOT_MILLIS, EndingRow, Overview, Survey
from flarestep.core.values._durations import HOUR
from flarestep.core.values._json import loads
from flarestep.runtime import SQLiteStore
from flarestep.runtime._adapter import StoreAdapter
from flarestep.runtime._open import OpenStore
from tests.stores.support import START, Clock

SEEDED = settings(max_examples=50, derandomize=True, deadline=None, database=None)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def memory(clock):
    with closing(SQLiteStore(clock=clock)) as store:
        async with AsyncClient(StoreAdapter(OpenStore(store, lambda: None))) as client:
            yield client


@pytest.mark.parametrize(
    ("tags", "complaint"),
    [
        (["a"], "Pass a dict"),
        ({str(number): "x" for number in range(11)}, "11 tags; the limit is 10"),
        ({"a": None}, "value of the tag 'a' is None"),
        ({"a": True}, "value of the tag 'a' is True"),
        ({"a": " "}, "non-empty"),
        ({"a": "x" * 257}, "the limit is 256"),
        ({"a": "x\ny"}, "control character"),
        ({"a=b": "c"}, "not legal"),
        ({"@key": "c"}, "not legal"),
        ({1: "c"}, "tag name is 1"),
        ({"a": "1", " A": "2"}, "given twice"),
    ],
)
async def test_bad_tags_are_refused_and_start_nothing(memory, tags, complaint):
    for attempt in (memory.dispatch("orders", tags=tags), memory.page(tags=tags)):
        with pytest.raises(InvalidInputError, match=complaint):
            await attempt
    assert (await memory.counts()).total == 0


async def test_a_number_or_a_uuid_is_its_text(memory):
    user = uuid.uuid4()
    run = await memory.dispatch("orders", tags={"order": 42, " user ": user})
    assert (await run.status()).tags == {"order": "42", "user": str(user)}
    assert (await memory.counts(tags={"Order": "42 ", "user": user})).total == 1
    assert (await memory.counts(tags={"USER": user}, key=run.id)).total == 1


@SEEDED
@given(st.dictionaries(st.text("aZ9_é", min_size=1), st.text('a1\\"=&%é😀', min_size=1), max_size=10))
def test_tags_cross_the_wire_unchanged(tags):
    sent = make_envelope("orders", "{}", START, tags=tags)
    assert Envelope.from_wire(loads(sent.to_json()), now=START).tags == tags


async def test_every_key_that_a_run_shows_finds_it(memory):
    plain, keyed = await memory.dispatch("orders"), await memory.dispatch("refunds", idempotency_key="idem_mine")
    named = await memory.dispatch("orders", id="order-1")
    foreign = {"id": "theirs", "name": "orders", "idempotencyKey": "their key"}
    await memory.adapter.create([Envelope.from_wire(foreign, now=START)])
    keys = {(await plain.history()).envelope.idempotency_key: plain.id, "idem_mine": keyed.id, "their key": "theirs"}
    for key, run_id in (keys | {"order-1": named.id, (await named.status()).instance_id: named.id}).items():
        assert [run.id async for run in memory.runs(key=key)] == [run_id]


async def test_a_mistyped_filter_is_refused(memory):
    with pytest.raises(InvalidInputError, match="filter option 'tag' is unknown"):
        await memory.counts(tag="a=1")


async def test_overdue_runs_without_a_worker_are_unserved(memory, clock):
    await memory.dispatch_many("orders", [1, 2])
    await memory.dispatch("refunds")
    await memory.adapter._store.attend("worker", ["refunds"], 2 * HOUR, 0)
    clock.now += HOUR
    overview = await memory.overview()
    assert [(each.name, each.due, each.unserved) for each in overview.workflows] == [
        ("orders", 2, True),
        ("refunds", 1, False),
    ]
    assert (overview.at - overview.workflows[0].due_since).total_seconds() == 3600


def test_a_chart_has_equal_bars_up_to_now():
    now = START + 7 * SLOT_MILLIS + 1
    slots = [EndingRow(START + back * SLOT_MILLIS, State.FAILED, 1) for back in (-100, 0, 6, 7)]
    overview = Overview.from_surveys([Survey([], [], [], [], slots)] * 2, now)
    assert [bar.failed for bar in overview.chart("1h", 6)] == [0, 0, 2, 0, 0, 4]
    assert (len(overview.chart()), sum(bar.failed for bar in overview.chart())) == (48, 8)


@SEEDED
@given(st.integers(0, 9), st.integers(1, 4), st.booleans())
def test_the_pages_of_a_whole_history_add_up_to_it(count, limit, newest_first):
    steps, cursor = [], None
    while True:
        page = cut_page(History(list(range(count))), StepWindow(limit, cursor and int(cursor), newest_first))
        steps += page.steps
        if (cursor := page.cursor) is None:
            break
    assert steps == sorted(range(count), reverse=newest_first)


async def test_an_endpoint_that_would_pass_over_a_filter_is_not_believed():
    older = httpx.MockTransport(lambda _: httpx.Response(200, json={"runs": [], "cursor": None}))
    async with AsyncClient(HttpAdapter("http://localhost", token="token", transport=older)) as client:
        assert (await client.page(state="failed")).runs == []
        with pytest.raises(SendError, match="cannot filter runs by tag"):
            await client.page(state="failed", tags={"a": "1"})


async def test_rest_refuses_what_needs_the_index():
    async with AsyncClient(
        "cloudflare://account/shop", token="token", base_url="http://127.0.0.1/never-called"
    ) as rest:
        for attempt in (rest.page(tags={"a": "1"}), rest.page(cause="x"), rest.counts(), rest.overview()):
            with pytest.raises(SendError, match="REST API cannot reach") as refusal:
                await attempt
            assert refusal.value.status_code == 501
