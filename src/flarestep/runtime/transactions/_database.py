"""The ports to a database that holds both a store and an application's own tables.

A `Database` lends a step a transaction of flarestep's. A `Producer` writes into a transaction of the application's.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar

from flarestep.core.ports import Isolation
from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._rows import Lease, NewRun, Signal, StepRow, Verdict

T = TypeVar("T")
Body: TypeAlias = Callable[[Any], Awaitable[StepRow]]
"""Gets a connection, writes through it, and returns the step's row."""
Execute: TypeAlias = Callable[..., Any]
"""Takes a statement and perhaps its values, which are `?` on SQLite and `$1` on Postgres. Returns a cursor."""


class Terms(NamedTuple):
    lease: Lease
    key: str
    """That of the step's row."""
    isolation: Isolation
    is_async: bool
    timeout_millis: int
    lease_millis: int
    """How long a worker that has fallen silent may keep its locks, where the database can take them away."""


class ConflictError(Exception):
    """The transaction clashed with another and was rolled back. The database's error is its cause."""


class CutOffError(Exception):
    """The connection broke once the body had begun, so the transaction may have committed, or may still do so."""

    def __init__(self, message: str, settle: Callable[[], Awaitable[StepRow | None]]) -> None:
        super().__init__(message)
        self.settle = settle
        """Waits until that transaction has ended, and returns the step's row if it is durably done."""


def ended_by_body(how: str) -> InvalidInputError:
    return InvalidInputError(
        f"The body of a transaction {how}. flarestep commits its writes together with the step's record when it "
        "returns, and rolls them back when it raises. Leave both to flarestep, and use a savepoint to undo a part."
    )


class CannotEnd:
    """The first base of a connection that a body is lent."""

    def commit(self) -> NoReturn:
        raise ended_by_body("called commit()")

    def rollback(self) -> NoReturn:
        raise ended_by_body("called rollback()")

    def close(self) -> NoReturn:
        raise ended_by_body("called close()")

    def __enter__(self) -> NoReturn:
        raise ended_by_body("used `with connection:`, which commits")

    __aenter__ = __enter__


class Database(Protocol):
    async def transact(self, terms: Terms, body: Body) -> Signal:
        """Call the body in a new transaction, and commit that together with its row, under the lease's fence.

        Nothing is written if this returns LOST, or raises anything but `CutOffError`. It raises `StoreUnavailableError`
        only for what is no fault of the body's. If it is cancelled, the body's connection is of no more use, even to a
        thread that is still running.
        """


class Transaction(Protocol):
    """An application's open transaction, whichever library it belongs to. That library's errors pass through."""

    @property
    def dialect(self) -> Literal["sqlite", "postgresql"]: ...

    async def run(self, work: Callable[[Execute], T]) -> T:
        """Call `work` where it may block on the connection."""


def on_another_database(theirs: str, ours: str) -> InvalidInputError:
    return InvalidInputError(
        f"The transaction is on {theirs}, and the store is in {ours}, so they cannot commit together. Give the client "
        "the URL of the application's database."
    )


class Producer(Protocol):
    """The calls of `Store` that can be part of an application's transaction."""

    def create(self, runs: Sequence[NewRun]) -> Awaitable[Sequence[bool]]: ...

    def post_event(self, run_id: str, event_type: str, event_id: str, data: str) -> Awaitable[Verdict]: ...

    def send_or_start(self, run: NewRun, event_type: str, event_id: str, data: str) -> Awaitable[bool]: ...


class SharedDatabase(Database, Protocol):
    def join(self, transaction: Transaction) -> Producer:
        """Its calls refuse a transaction on another database. No verdict and no refusal harms the transaction."""


def database_of(store: object) -> SharedDatabase | None:
    """Redis has none, and nor has a store in memory, which no other connection can reach."""
    found: SharedDatabase | None = getattr(store, "database", None)
    return found
