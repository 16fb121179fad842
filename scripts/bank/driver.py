"""Orders the transfers, each in a transaction of the producer's own, and injects faults meanwhile."""

import random
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psycopg

from flarestep import Client, SendError
from scripts.bank.app import Transfer, make_transfer
from scripts.bank.audit import OPENING_BALANCE, find_violations
from scripts.faults.workers import LEASE_SECONDS, Workers
from scripts.servers.ports import LOOPBACK
from scripts.servers.postgres import USER, PostgresServer
from scripts.servers.proxy import Proxy

T = TypeVar("T")
Faults = dict[str, Callable[[random.Random], None]]

_ACCOUNTS = 100
_MOST_OPEN = 300  # so that the faults are spread over the work, and not only over the orders
_PATIENCE_SECONDS = 120
_STEPS_COMMIT = b"; COMMIT"
_OUTAGES = (psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout, sqlite3.OperationalError)


@dataclass
class Report:
    transfers: int
    faults: Counter[str]
    lost_commits: int
    violations: list[str]
    seconds: float


class _Teller:
    """A producer. Its own commits are cut off too, so it learns from its table which of them went through."""

    def __init__(self, url: str, client: Client) -> None:
        self._url, self._client = url, client
        self._connection: Any = None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def insist(self, work: Callable[[Any], T]) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                self._connection = self._connection or self._connect()
                result = work(self._connection)
                self._connection.commit()
                return result
            except (*_OUTAGES, SendError) as error:
                if not getattr(error, "retryable", True) or time.monotonic() > deadline:
                    raise
                self.close()
                time.sleep(0.1)

    def _connect(self) -> Any:
        if self._url.startswith("sqlite"):
            connection = sqlite3.connect(self._url.removeprefix("sqlite:///"), timeout=60, check_same_thread=False)
            connection.execute("PRAGMA wal_autocheckpoint = 0")
            return connection
        return psycopg.connect(self._url, target_session_attrs="read-write")

    def sql(self, statement: str) -> list[Any]:
        def execute(connection: Any) -> list[Any]:
            cursor = connection.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

        return self.insist(execute)

    def order(self, transfers: Sequence[Transfer]) -> None:
        for transfer in transfers:
            if transfer.number % 10 == 0:
                self.insist(partial(self._regret, replace(transfer, number=-1 - transfer.number)))
            self.insist(partial(self._order, transfer))

    def _regret(self, transfer: Transfer, connection: Any) -> None:
        self._order(transfer, connection)
        connection.rollback()

    def _order(self, transfer: Transfer, connection: Any) -> None:
        # The row of a commit that was cut off is written again, since only a write waits for the standby to have it.
        insert = "INSERT INTO orders VALUES ({:d}, 1) ON CONFLICT (number) DO UPDATE SET tries = orders.tries + 1"
        if connection.execute(f"{insert.format(transfer.number)} RETURNING tries").fetchall() == [(1,)]:
            # With no id, so that nothing but the transaction keeps an order from having two runs, or none.
            tags = {"transfer": str(transfer.number)}
            run = self._client.dispatch(make_transfer, transfer, tags=tags, transaction=connection)
            if transfer.way == "approved":
                run.send_event("approval", transaction=connection)


def _plan(count: int, chance: random.Random) -> list[Transfer]:
    ways: Any = ["at once"] * 3 + ["in two"] * 4 + ["approved"] * 2 + ["refused"]
    pairs = (chance.sample(range(_ACCOUNTS), 2) for _ in range(count))
    return [Transfer(n, a, b, chance.randint(1, 9_999), chance.choice(ways)) for n, (a, b) in enumerate(pairs)]


@contextmanager
def _postgres(*, has_standby: bool) -> Iterator[tuple[str, Faults, list[Proxy]]]:
    with ExitStack() as stack:
        settings = {"max_connections": "200"}
        servers = [stack.enter_context(PostgresServer(settings=settings))]
        if has_standby:
            servers.append(stack.enter_context(PostgresServer(settings=settings, standby_of=servers[0])))
        proxies = [stack.enter_context(Proxy(server.port)) for server in servers]
        live = list(zip(servers, proxies, strict=True))

        def restart(chance: random.Random) -> None:
            (server := chance.choice(live)[0]).kill()
            time.sleep(LEASE_SECONDS * chance.uniform(0.3, 1.6))
            server.start()

        def lose_commits(chance: random.Random) -> None:
            for _ in range(5):
                live[0][1].lose(_STEPS_COMMIT, chance.choice(["request", "reply"]))

        def fail_over(chance: random.Random) -> None:
            """Without the standby, commits wait. Their connections break, and then the primary is lost with them."""
            (primary, proxy), (standby, _) = live.pop(0), live[0]
            standby.kill()
            time.sleep(LEASE_SECONDS / 2)
            waiting = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
            primary.sql(waiting)
            time.sleep(LEASE_SECONDS / 2)
            primary.kill()
            standby.start()
            standby.promote()
            proxy.cut()

        faults: Faults = {"drop": lambda _: live[0][1].cut(), "lost commits": lose_commits}
        hosts = ",".join(f"{LOOPBACK}:{proxy.port}" for proxy in proxies)
        yield f"postgresql://{USER}@{hosts}/postgres", faults | {"restart": restart, "failover": fail_over}, proxies


def _open_books(teller: _Teller) -> None:
    teller.sql("CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance BIGINT NOT NULL)")
    teller.sql("CREATE TABLE entries (transfer INTEGER, account INTEGER, cents BIGINT)")
    teller.sql("CREATE TABLE orders (number INTEGER PRIMARY KEY, tries INTEGER)")
    teller.sql(f"INSERT INTO accounts VALUES {', '.join(f'({n}, {OPENING_BALANCE})' for n in range(_ACCOUNTS))}")


def _wait_while(is_busy: Callable[[int], bool], count: Callable[[], int]) -> None:
    """Gives up once the count has stood still for long. The audit then says what is stuck."""
    last, deadline = -1, 0.0
    while is_busy(now := count()) and (now != last or time.monotonic() < deadline):
        if now != last:
            last, deadline = now, time.monotonic() + _PATIENCE_SECONDS
        time.sleep(0.05)


def _schedule(faults: Mapping[str, int], chance: random.Random) -> list[str]:
    schedule = [kind for kind, times in faults.items() for _ in range(times) if kind != "failover"]
    chance.shuffle(schedule)
    return schedule[: len(schedule) // 2] + ["failover"] * ("failover" in faults) + schedule[len(schedule) // 2 :]


def run_bank(backend: str, folder: Path, count: int, faults: Mapping[str, int], seed: int) -> Report:
    began, chance = time.monotonic(), random.Random(seed)
    transfers, schedule = _plan(count, chance), _schedule(faults, chance)
    with ExitStack() as stack:
        url, strike, proxies = f"sqlite:///{folder}/bank.db", Faults(), list[Proxy]()
        if backend == "postgres":
            url, strike, proxies = stack.enter_context(_postgres(has_standby="failover" in faults))
        client = stack.enter_context(Client(url))
        teller, auditor = (stack.enter_context(closing(_Teller(url, client))) for _ in range(2))
        _open_books(auditor)
        workers = stack.enter_context(
            closing(Workers(folder / "workers.log", "scripts.bank.app", url, str(LEASE_SECONDS)))
        )
        strike |= {"kill": workers.kill, "freeze": workers.freeze}
        ordering = stack.enter_context(ThreadPoolExecutor(1))

        def entries() -> int:
            return int(auditor.sql("SELECT count(*) FROM entries")[0][0])

        def unfinished() -> int:
            counts = auditor.insist(lambda _: client.counts())
            return sum(runs for state, runs in counts.by_state.items() if not state.finished)

        for number, kind in enumerate(schedule):  # each fault strikes while a fresh share of the transfers is under way
            share = transfers[number * count // len(schedule) : (number + 1) * count // len(schedule)]
            before, ordered = entries(), ordering.submit(teller.order, share)
            _wait_while(lambda now: now < before + len(share) // 2, entries)  # noqa: B023
            strike[kind](chance)
            ordered.result()
            _wait_while(lambda now: now > _MOST_OPEN, unfinished)
        _wait_while(bool, unfinished)
        runs = auditor.insist(lambda _: [(int(run.tags["transfer"]), run.state.value) for run in client.runs()])
        balances = dict(auditor.sql("SELECT id, balance FROM accounts"))
        violations = list(find_violations(transfers, balances, auditor.sql("SELECT * FROM entries"), runs))
    return Report(count, Counter(schedule), sum(proxy.lost for proxy in proxies), violations, time.monotonic() - began)
