"""Renews leases, without letting a run that someone keeps locked cost the others theirs."""

from collections.abc import Sequence

from flarestep.runtime._store import Lease, Signal
from flarestep.runtime.stores.sql import _leases as worker
from flarestep.runtime.stores.sql.postgres._batches import renew_all
from flarestep.runtime.stores.sql.postgres._client import Client, Transition
from flarestep.runtime.stores.sql.postgres._transaction import RENEWING, PostgresTransaction
from flarestep.runtime.stores.sql.postgres.link._scripts import UNDECIDED

_TRIES_TOGETHER = 2  # most of the runs that the first finds locked are only recording a step


def renew(client: Client, leases: Sequence[Lease], lease_millis: int) -> list[Signal]:
    """Blocks. Raises unless it has an answer for each, since a holder counts on a lease that it hears is renewed."""
    signals = dict.fromkeys(leases, UNDECIDED)
    for _ in range(_TRIES_TOGETHER):
        if left := [lease for lease, signal in signals.items() if signal is UNDECIDED]:
            client.flights.run(flight := client.flight_of(renew_all, [(lease, lease_millis) for lease in left]))
            signals.update(zip(left, flight.answers or (), strict=True))
    for lease, signal in signals.items():
        if signal is UNDECIDED:
            signals[lease] = client.run(Transition(_renew_alone, (lease, lease_millis)))
    for signal in signals.values():
        if isinstance(signal, Exception):
            raise signal
    return [signals[lease] for lease in leases]


def _renew_alone(db: PostgresTransaction, lease: Lease, lease_millis: int) -> Signal:
    db.lock = RENEWING
    return worker.renew(db, [lease], lease_millis)[0]
