"""What only a store promises of cells. `tests/conformance/test_cells.py` has what every backend does."""

import asyncio

import pytest
from cases.cells import Append, Do, ReadLog

from flarestep import InvalidInputError
from flarestep.core.model._status import State
from flarestep.core.sharing._cell import Request
from flarestep.runtime._rows import DEFAULT_RETENTION, NewRun
from flarestep.runtime._store import LeaseLostError, alarm_topic, cell_topic
from tests.conformance.test_cells import call
from tests.stores.support import LEASE, Ear

RUN = ["w", "a"]


def do(store, *calls, key="key"):
    return store.ask(key, Do(list(calls)))


async def leased(store):
    await store.create([NewRun("a", "w", "{}")])
    return (await store.lease_due(["w"], 1, LEASE)).runs[0].lease


class Meddle(Request[None], kind="test.meddle", writes=False):
    def decide(self, cell) -> None:
        cell.put("a", "b")


class SetBadAlarm(Request[None], kind="test.set-bad-alarm"):
    def decide(self, cell) -> None:
        cell.set_alarm(cell.now - 1, Do([call("put", "log/bad", "bad"), call("refuse")]), "bad")


async def test_only_the_current_lease_may_ask(store, clock):
    old = await leased(store)
    assert await store.ask("key", Append("first"), old) == 1
    clock.now += LEASE
    new = await leased(store)
    asks = [store.ask("key", Append(label), lease) for label, lease in (("old", old), ("new", new))]
    refusal, number = await asyncio.gather(*asks, return_exceptions=True)
    assert (type(refusal), number) == (LeaseLostError, 2)
    await store.finish(new, State.COMPLETE, "1", None)
    with pytest.raises(LeaseLostError):
        await store.ask("key", Append("late"), new)
    assert await store.ask("key", ReadLog()) == ["first", "new"]


async def test_a_reader_may_not_write(store):
    with pytest.raises(InvalidInputError, match="writes=False"):
        await store.ask("key", Meddle())


async def test_alarms_ring_when_due_earliest_first_and_are_announced(store, clock):
    ear, start = Ear(store), clock.now
    assert await store.next_alarm() is None
    await do(store, call("alarm_in", 30, "late", "a"), call("alarm_in", 10, "early", "b"), call("alarm_in", 20, "mid"))
    await ear.hears(alarm_topic(start + 10))
    assert await store.ring_alarms(9) == await store.next_alarm() == start + 10
    clock.now += 30
    assert await store.ring_alarms(2) == start + 30
    await ear.hears(cell_topic("key"))
    assert await asyncio.gather(store.ring_alarms(9), store.ring_alarms(9)) == [None, None]
    assert await store.ask("key", ReadLog()) == ["early", "mid", "late"]


async def test_an_alarm_that_raises_is_kept_and_holds_up_no_other(store, clock, caplog):
    await store.ask("key", SetBadAlarm())
    await do(store, call("alarm_in", 0, "good"))
    assert await store.ring_alarms(9) == clock.now + 30_000
    assert (await store.ask("key", ReadLog()), "test.do failed" in caplog.text) == (["good"], True)


async def test_a_watch_outlives_a_restart_and_is_due_as_its_run_ends(store, clock):
    await leased(store)
    await do(store, call("watch", RUN))
    await store.restart("a", "token", repeat_effects=False)
    assert await store.next_alarm() is None
    await store.finish(await leased(store), State.COMPLETE, "1", None)
    assert await store.next_alarm() == clock.now


async def test_nothing_is_left_of_a_cell_that_is_emptied_expired_or_pruned_with_its_run(backend, store, clock):
    lease = await leased(store)
    filled = call("state", a=1), call("put", "a", "1"), call("put", "b", "2")
    await do(store, *filled, call("watch", RUN), call("belong_to", RUN), call("alarm_in", 5, "x"), key="cleared")
    await do(store, call("clear"), key="cleared")
    await do(store, *filled[1:], key="emptied")
    await do(store, call("remove", "a"), call("trim", "b"), key="emptied")
    await do(store, *filled, call("expire_in", 1000), key="expired")
    await do(store, *filled, call("belong_to", ["w", "never"]), key="orphan")
    await do(store, *filled, call("belong_to", RUN), call("watch", RUN), key="owned")
    await store.finish(lease, State.COMPLETE, "1", None)
    clock.now += DEFAULT_RETENTION.usual + 1
    assert await store.ring_alarms(9) is None
    assert await store.ask("owned", ReadLog()) == ["complete"]
    assert await store.prune(9, DEFAULT_RETENTION) == (["a"], False)
    assert backend.leftovers(store) == []


async def test_a_cell_goes_only_with_its_latest_owner(store, clock):
    lease = await leased(store)
    await store.create([NewRun("b", "w", "{}")])
    await do(store, call("put", "log/1", "kept"), call("belong_to", RUN))
    await do(store, call("belong_to", ["w", "b"]))
    await store.finish(lease, State.COMPLETE, "1", None, 0)
    clock.now += 1
    assert await store.prune(9, DEFAULT_RETENTION) == (["a"], False)
    assert await store.ask("key", ReadLog()) == ["kept"]


async def test_namespaces_share_no_cell(shared):
    one, other = shared.open(), shared.open(namespace=f"{shared.namespace}-other")
    await do(one, call("put", "log/1", "mine"), call("alarm_in", 0, "mine"))
    assert (await other.ask("key", ReadLog()), await other.next_alarm()) == ([], None)


class Pop(Request[str], kind="test.pop"):
    """Its second read depends on its first, and both on the request before it."""

    def decide(self, cell) -> str:
        rank, name = cell.first(1, "queue/")[0]
        cell.remove(rank)
        return cell.get(f"name/{name}")


async def test_several_stores_that_contend_for_a_large_cell_each_get_their_own_items(shared):
    stores = [shared.open() for _ in range(3)]
    await do(stores[0], *(call("put", rank, str(n)) for n in range(150) for rank in (f"queue/{n:03}", f"name/{n}")))
    popped = await asyncio.gather(*(stores[n % 3].ask("key", Pop()) for n in range(150)))
    assert sorted(map(int, popped)) == list(range(150))


async def test_another_process_wakes_a_reader(shared):
    store = shared.open()
    ear = Ear(store)
    await ear.hears("*")
    body = ["from flarestep.core.sharing._cell import Clear", "await store.ask('key', Clear())"]
    await (await shared.spawn(body)).wait()
    await ear.hears(cell_topic("key"))


async def test_redis_decides_the_requests_of_one_process_together(backend_of, monkeypatch):
    backend = backend_of("redis")
    store, scripts = backend.open(), []
    submit = store._submit
    monkeypatch.setattr(store, "_submit", lambda script, *rest: scripts.append(script) or submit(script, *rest))
    numbers = await asyncio.gather(*(store.ask("key", Append("x")) for _ in range(500)))
    backend.close()
    assert (numbers, len(scripts)) == (list(range(1, 501)), 8)


async def test_sqlite_does_the_same_work_however_many_cells_and_items_there_are(backend_of):
    async def work(size):
        backend = backend_of("memory")
        store, steps = backend.open(), []
        await asyncio.gather(*(do(store, call("state", a=1), call("expire_in", 9), key=str(n)) for n in range(size)))
        await do(store, *(call("put", f"log/{n:05}", "x") for n in range(size)))
        store._connection._file.sqlite.set_progress_handler(lambda: steps.append(1), 1)
        reads = call("first", 3, after="log/00002"), call("last", 3), call("get", "log/00004")
        await do(store, *reads, call("trim", "log/", before="log/00002"), call("alarm_in", 0, "x"))
        await store.ring_alarms(9)
        backend.close()
        return len(steps)

    assert await work(2000) <= 1.05 * await work(10)
