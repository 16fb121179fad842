"""Gets each call of a store to Postgres: in a batch if a script can take it, and else in a transaction of its own."""

import asyncio
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from flarestep.core.values._durations import wall_clock
from flarestep.runtime._store import Reply
from flarestep.runtime.stores._batcher import Batcher, Lane, settle
from flarestep.runtime.stores._forks import ForkAware
from flarestep.runtime.stores.sql.postgres._schema import prepare
from flarestep.runtime.stores.sql.postgres._transaction import PostgresTransaction
from flarestep.runtime.stores.sql.postgres.link._address import Address
from flarestep.runtime.stores.sql.postgres.link._channel import Channel
from flarestep.runtime.stores.sql.postgres.link._dialect import Query, Result
from flarestep.runtime.stores.sql.postgres.link._flights import Flight, Flights
from flarestep.runtime.stores.sql.postgres.link._herald import Herald
from flarestep.runtime.stores.sql.postgres.link._pool import Pool
from flarestep.runtime.stores.sql.postgres.link._scripts import UNDECIDED, Author, Batch
from flarestep.runtime.stores.sql.postgres.link._server import Server
from flarestep.runtime.stores.sql.postgres.link._wire import BEGIN, COMMIT, PATIENCE_SECONDS, RefusedError, Wire

_BEGIN_READING: Query = ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", ())
_MOST_TOGETHER = 32
_OWN_CONNECTIONS = 2  # one listens, and one renews leases
_MOST_ON_LOOPS = 4  # one for each kind of batch


class Subject(NamedTuple):
    """What a transition is about. It is locked first."""

    name: str
    is_run: bool = False


class Transition(NamedTuple):
    apply: Callable[..., Any]
    args: tuple[Any, ...]
    subject: Subject | None = None
    writes: bool = True


class _Waiting(NamedTuple):
    transition: Transition
    reply: Reply
    deadline: float


class Client(ForkAware):
    def __init__(self, address: Address, namespace: str, clock: Callable[[], int] | None) -> None:
        self._namespace, self._clock = namespace, clock
        shared = address.max_connections - _OWN_CONNECTIONS
        on_loops = min(shared // 2, _MOST_ON_LOOPS)
        self.server = Server(address, prepare)
        self.channel = Channel(self.server, namespace)
        self._pool = Pool(self.server, shared - on_loops)
        self.herald = Herald(self._pool, self.channel)
        self.flights = Flights(self._pool, self.herald, on_loops)
        self._queues: dict[object, list[_Waiting]] = {}
        self._lock = threading.Lock()
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._queues, self._lock = {}, threading.Lock()

    def close(self) -> None:
        self.herald.tell_now()
        self.channel.close()
        self._pool.close()
        self.flights.close()

    def flight_of(self, author: Author, calls: Sequence[Any]) -> Flight:
        batch = Batch(self._namespace, self._clock() if self._clock else None)
        return Flight(author(batch, calls), batch, len(calls))

    def submit(self, transition: Transition, reply: Reply | None = None) -> Reply:
        """Calls about one subject share a transaction, and so one thread, however long its lock keeps them."""
        if reply is None:
            reply = Reply(loop=asyncio.get_running_loop())
        key = transition.subject or object()
        with self._lock:
            is_first = key not in self._queues
            self._queues.setdefault(key, []).append(_Waiting(transition, reply, time.monotonic() + PATIENCE_SECONDS))
        if is_first:
            self._pool.in_thread(partial(self._serve, key))
        return reply

    def _serve(self, key: object) -> None:
        with self._lock:
            waiting = self._queues[key][:_MOST_TOGETHER]
        answers, topics = self._attempt([each.transition for each in waiting])
        again, settled = [], dict[asyncio.AbstractEventLoop, tuple[list[Reply], list[Any]]]()
        for each, answer in zip(waiting, answers, strict=True):
            if _is_contention(answer) and time.monotonic() < each.deadline:
                again.append(each)
            else:
                replies, results = settled.setdefault(each.reply.get_loop(), ([], []))
                replies.append(each.reply)
                results.append(self._translate(answer))
        if topics:
            self.channel.listeners.announce(topics)
        for loop, (replies, results) in settled.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(settle, replies, results)
        if again:
            time.sleep(random.uniform(0, 0.01))  # or two that met crosswise would do so again
        with self._lock:
            (queue := self._queues[key])[: len(waiting)] = again
            if not queue:
                del self._queues[key]
                return
        self._pool.in_thread(partial(self._serve, key))  # behind the other subjects

    def run_unless_locked(self, transition: Transition) -> Any:
        """Blocks. Gives the result or the error, or None after a short wait for a lock."""
        answer = self._attempt([transition])[0][0]
        return None if _is_contention(answer) else self._translate(answer)

    def _translate(self, answer: Any) -> Any:
        return self.server.translate(answer) if isinstance(answer, Exception) else answer

    def _attempt(self, transitions: Sequence[Transition]) -> tuple[list[Any], list[str]]:
        wire = None
        try:
            with self._pool.borrowed() as wire:
                return self._transact(wire, transitions)
        except Exception as error:
            if len(transitions) == 1 or wire is None or wire.is_busy or _is_contention(error):
                return [error] * len(transitions), []
        # A value that cannot be stored must not fail the calls that it came with.
        alone = [self._attempt([transition]) for transition in transitions]
        return [answers[0] for answers, _ in alone], [topic for _, topics in alone for topic in topics]

    def _transact(self, wire: Wire, transitions: Sequence[Transition]) -> tuple[list[Any], list[str]]:
        _, _, subject, writes = transitions[0]
        opening, sent_at = [BEGIN if writes else _BEGIN_READING, *wire.opening], wall_clock()

        def trip(queries: Sequence[Query]) -> Sequence[Result]:
            wire.send([*opening, *queries])
            skipped = len(opening)
            opening.clear()
            return wire.receive()[skipped:]

        db = PostgresTransaction(trip, self._namespace, self._clock() if self._clock else None, writes=writes)
        try:
            if subject is not None:
                (db.lock_run if subject.is_run else db.hold)(subject.name)
            answers = [transition.apply(db, *transition.args) for transition in transitions]
            wire.send([*db.take_unsent(), COMMIT], notices := self.herald.notices_now(db.topics))
            wire.receive()
        except Exception as error:
            if not opening and not wire.is_busy and not isinstance(error, RefusedError):
                trip([("ROLLBACK", ())])
            raise
        if db.topics and not notices:
            self.herald.tell_soon(db.topics)
        if db.server_time is not None:
            self.server.note_time(db.server_time, sent_at)
        return answers, list(db.topics)


def _is_contention(answer: object) -> bool:
    return isinstance(answer, RefusedError) and answer.is_contention


class Scripted(Batcher[tuple[Any, ...]]):
    """The calls of one kind. Kinds do not wait for each other, so a dispatch never queues behind a worker's batch.

    `otherwise` gives the transition for a call that the script leaves undecided. Without it, such a call has failed.
    """

    def __init__(self, client: Client, author: Author, otherwise: Callable[..., Transition] | None) -> None:
        super().__init__(lambda calls: ())
        self._client, self._author, self._otherwise = client, author, otherwise

    def _hand_over(self, lane: Lane[tuple[Any, ...]], calls: list[tuple[Any, ...]], futures: list[Reply]) -> bool:
        flight = self._client.flight_of(self._author, calls)
        self._client.flights.launch(flight, lane.loop, partial(self._land, lane, calls, futures))
        return True

    def _land(
        self, lane: Lane[tuple[Any, ...]], calls: list[tuple[Any, ...]], futures: list[Reply], flight: Flight
    ) -> None:
        client, answers = self._client, flight.answers or ()
        if flight.batch.topics:
            client.channel.listeners.announce(flight.batch.topics, on_loop=lane.loop)
        if UNDECIDED in answers:
            decided = []
            for call, future, answer in zip(calls, futures, answers, strict=True):
                if answer is not UNDECIDED:
                    decided.append((future, answer))
                elif self._otherwise is not None:
                    client.submit(self._otherwise(*call), future)
                else:
                    assert flight.error is not None
                    decided.append((future, client.server.translate(flight.error)))
            futures, answers = [future for future, _ in decided], [answer for _, answer in decided]
        settle(futures, answers, lane)
