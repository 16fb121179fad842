"""Races the transitions of a Postgres store against each other: `python -m scripts.races [ROUNDS]`.

Each contender is a store of its own, on a thread and with connections of its own. A race returns what went wrong.
"""

import asyncio
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import State
from flarestep.core.sharing._cell import Cell, Clear, Request
from flarestep.core.values._names import child_event_type
from flarestep.runtime import PostgresStore
from flarestep.runtime._rows import Lease, NewRun, Progress, Signal, StepRow, Verdict
from flarestep.runtime._store import Store
from scripts.servers.postgres import PostgresServer

Call: TypeAlias = Callable[[Store], Awaitable[Any]]

_CONTENDERS = 8
_LEASE_MILLIS = 600_000
_LONGEST_HEAD_START = 0.002


class Track:
    def __init__(self, url: str, seed: int) -> None:
        self._stores = [
            PostgresStore(f"{url}{'&' if '?' in url else '?'}max_connections=6") for _ in range(_CONTENDERS)
        ]
        self._loops = [asyncio.new_event_loop() for _ in self._stores]
        self._threads = [threading.Thread(target=loop.run_forever, daemon=True) for loop in self._loops]
        self.chance, self.store = random.Random(seed), self._stores[0]
        self.outcomes: Counter[str] = Counter()
        """Who won how often, which shows that the races were close."""
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        for store, loop, thread in zip(self._stores, self._loops, self._threads, strict=True):
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
            store.close()

    async def race(self, *calls: Call) -> list[Any]:
        async def start(call: Call, store: Store, delay: float) -> Any:
            time.sleep(delay)  # the loop's own timers round up to a millisecond
            return await call(store)

        running = [
            asyncio.run_coroutine_threadsafe(
                start(call, self._stores[lane], self.chance.uniform(0, _LONGEST_HEAD_START)), self._loops[lane]
            )
            for call, lane in zip(calls, self.chance.sample(range(_CONTENDERS), len(calls)), strict=True)
        ]
        return await asyncio.gather(*map(asyncio.wrap_future, running))

    async def start(self, run_id: str, **fields: Any) -> Lease:
        await self.store.create([NewRun(run_id, "raced", "{}", **fields)])
        return (await self.store.lease_due([], 1, _LEASE_MILLIS, [run_id])).runs[0].lease

    async def state_of(self, run_id: str) -> State | None:
        return row.state if (row := await self.store.read(run_id)) else None


async def parking_against_an_event(track: Track, name: str) -> str | None:
    lease = await track.start(name)
    await track.race(
        lambda store: store.park(lease, State.WAITING, None, ["go"], []),
        lambda store: store.post_event(name, "go", "1", "{}"),
        lambda store: store.post_event(name, "other", "1", "{}"),
    )
    return None if (state := await track.state_of(name)) is State.QUEUED else f"is {state} beside its event"


async def children_against_their_parent(track: Track, name: str) -> str | None:
    """They end, and are cancelled, while it parks for one of them. In half of the rounds it is cancelled too."""
    parent, is_cancelled = await track.start(name), track.chance.random() < 0.5
    children = [await track.start(f"{name}-{number}", parent_id=name) for number in range(3)]
    await track.store.park(children[2], State.WAITING, None, [], [])
    awaited = child_event_type(track.chance.choice(children).id)

    async def finish(child: Lease, store: Store) -> None:
        if await store.finish(child, State.COMPLETE, "1", None) is Signal.END:
            await store.finish(child, State.CANCELLED, None, None)

    await track.race(
        lambda store: store.park(parent, State.WAITING, None, [awaited], []),
        *(partial(finish, child) for child in children[:2]),
        *(partial(lambda child, store: store.cancel(child.id), child) for child in children[1:]),
        *([lambda store: store.cancel(name)] if is_cancelled else []),
    )
    state = await track.state_of(name)
    track.outcomes[f"the parent was {state}"] += 1
    if not all([(its := await track.state_of(child.id)) and its.finished for child in children]):
        return "has a child that did not end"
    if state is State.CANCELLED and is_cancelled:
        return None
    if state is not State.QUEUED or len(await track.store.buffered_types(name)) != len(children):
        return f"is {state}, and has not heard of each child's end"
    (leased,) = (await track.store.lease_due([], 1, _LEASE_MILLIS, [name])).runs
    return None if (leased.ending is not None) == is_cancelled else "lost its cancel"


class _Watch(Request[None], kind="races.watch"):
    run: RunAddress

    def decide(self, cell: Cell) -> None:
        cell.watch(self.run, Clear())


async def a_watch_against_the_end(track: Track, name: str) -> str | None:
    """This is how a limit gets its permit back."""
    lease = await track.start(name)
    await track.race(
        lambda store: store.ask(name, _Watch(RunAddress("raced", name))),
        lambda store: store.finish(lease, State.COMPLETE, "1", None),
    )
    is_due = await track.store.next_alarm() is not None
    await track.store.ask(name, Clear())
    return None if is_due else "ended unseen by its watch"


async def a_claim_against_a_takeover(track: Track, name: str) -> str | None:
    """If the old holder may fire a side effect, the new one must know of it."""
    await track.store.create([NewRun(name, name, "{}", priority=track.chance.randint(0, 1))])
    lease = (await track.store.lease_due([name], 1, 0)).runs[0].lease
    claim = StepRow("step:charge", 0, Progress.RUNNING, 1, 0, claimed=True)
    signal, *takeovers = await track.race(
        lambda store: store.record(lease, claim), *[lambda store: store.lease_due([name], 1, _LEASE_MILLIS)] * 3
    )
    takeovers.append(await track.store.lease_due([name], 1, _LEASE_MILLIS))
    track.outcomes[f"the claim got {signal.name}"] += 1
    seen = [run.steps for takeover in takeovers for run in takeover.runs]
    return (
        None if seen == [[claim] if signal is Signal.GO else []] else f"got {signal.name}, and was leased with {seen}"
    )


async def groups_against_workers(track: Track, name: str) -> str | None:
    """Runs join and leave the same few lanes while several workers lease from them."""

    def runs(batch: int) -> list[NewRun]:
        return [NewRun(f"{name}-{batch}-{n}", name, "{}", group=track.chance.choice("ab")) for n in range(3)]

    await track.store.create(runs(0))
    _, _, cancelled, *answers = await track.race(
        *(partial(lambda batch, store: store.create(batch), runs(batch)) for batch in (1, 2)),
        lambda store: store.cancel(f"{name}-0-0"),
        *[lambda store: store.lease_due([name], 2, _LEASE_MILLIS)] * 4,
    )
    answers.append(await track.store.lease_due([name], 100, _LEASE_MILLIS))
    leased = [run.lease.id for answer in answers for run in answer.runs]
    is_gone = cancelled is Verdict.OK and await track.state_of(f"{name}-0-0") is State.CANCELLED
    return None if len(leased) == len(set(leased)) == 9 - is_gone else f"leased {sorted(leased)}"


RACES = [
    parking_against_an_event,
    children_against_their_parent,
    a_watch_against_the_end,
    a_claim_against_a_takeover,
    groups_against_workers,
]


@contextmanager
def track_on(url: str, seed: int) -> Iterator[Track]:
    track = Track(url, seed)
    try:
        yield track
    finally:
        track.close()


async def run_race(track: Track, race: Callable[[Track, str], Awaitable[str | None]], rounds: int) -> list[str]:
    names = [f"{race.__name__}-{number}" for number in range(rounds)]
    return [f"{name} {fault}" for name in names if (fault := await race(track, name))]


def main() -> int:
    rounds, violations = int(sys.argv[1]) if sys.argv[1:] else 2000, []
    with PostgresServer() as server, track_on(server.url, seed=1) as track:
        for race in RACES:
            violations += (found := asyncio.run(run_race(track, race, rounds)))
            print(f"{race.__name__.replace('_', ' ')}: {rounds:,} rounds, {len(found)} violations", flush=True)
        print(dict(track.outcomes), *violations[:20], sep="\n")
    return int(bool(violations))


if __name__ == "__main__":
    sys.exit(main())
