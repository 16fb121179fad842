"""Renews leases, without letting a run that someone keeps locked cost the others theirs."""

from collections.abc import Sequence

from flarestep.runtime._rows import Lease, Signal
from flarestep.runtime.stores.sql import _leases as worker
from flarestep.runtime.stores.sql.postgres._batches import renew_all
from flarestep.runtime.stores.sql.postgres._client import Client, Transition
from flarestep.runtime.stores.sql.postgres._transaction import RENEWING, PostgresTransaction
from flarestep.runtime.stores.sql.postgres.link._scripts import UNDECIDED

_TRIES_TOGETHER = 2  # most of the runs that the first finds locked are only recording a step


def renew(client: Client, leases: Sequence[Lease], lease_millis: int) -> list[Signal | None]:
    """Blocks."""
    signals = dict.fromkeys(leases, UNDECIDED)
    for _ in range(_TRIES_TOGETHER):
        if left := [lease for lease, signal in signals.items() if signal is UNDECIDED]:
            client.flights.run(flight := client.flight_of(renew_all, [(lease, lease_millis) for lease in left]))
            signals.update(zip(left, flight.answers or (), strict=True))
    lock = RENEWING
    for lease, signal in signals.items():
        if signal is UNDECIDED:
            signal = signals[lease] = client.run_unless_locked(Transition(_renew_alone, (lease, lease_millis, lock)))
        if signal is None:  # one transaction may hold many runs, and a wait for each would outlast the other leases
            lock = f"{RENEWING} NOWAIT"
        elif isinstance(signal, Exception):
            raise signal
    return [signals[lease] for lease in leases]


def _renew_alone(db: PostgresTransaction, lease: Lease, lease_millis: int, lock: str) -> Signal:
    db.lock = lock
    return worker.renew(db, [lease], lease_millis)[0]
