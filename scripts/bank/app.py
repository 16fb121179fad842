"""The bank's workflow, and one of its worker processes: `app.py URL LEASE`. Its SQL suits Postgres and SQLite.

No table has a key that would drop a second write, so a transaction that is repeated or lost shows in the balances.
"""

import asyncio
import inspect
import sys
from dataclasses import dataclass
from typing import Any, Literal

from flarestep import Context, NonRetryableError, Runtime, workflow


@dataclass(frozen=True)
class Transfer:
    number: int
    source: int
    target: int
    cents: int
    way: Literal["at once", "in two", "approved", "refused"]


class Refused(NonRetryableError):
    pass


def _entry(transfer: Transfer, account: int, cents: int) -> str:
    return f"INSERT INTO entries VALUES ({transfer.number:d}, {account:d}, {cents:d})"


def _book(connection: Any, transfer: Transfer, account: int, cents: int) -> None:
    """It reads and then writes, which is right only if transactions that clash are tried again."""
    (balance,) = connection.execute(f"SELECT balance FROM accounts WHERE id = {account:d}").fetchone()
    connection.execute(f"UPDATE accounts SET balance = {balance + cents:d} WHERE id = {account:d}")
    connection.execute(_entry(transfer, account, cents))


def debit(connection: Any, transfer: Transfer) -> None:
    _book(connection, transfer, transfer.source, -transfer.cents)


def give_back(connection: Any, _result: None, transfer: Transfer) -> None:
    _book(connection, transfer, transfer.source, transfer.cents)


def move(connection: Any, transfer: Transfer) -> None:
    """Two of these can deadlock."""
    debit(connection, transfer)
    _book(connection, transfer, transfer.target, transfer.cents)


async def credit(connection: Any, transfer: Transfer) -> None:
    addition = f"UPDATE accounts SET balance = balance + {transfer.cents:d} WHERE id = {transfer.target:d}"
    for statement in (addition, _entry(transfer, transfer.target, transfer.cents)):
        if inspect.isawaitable(cursor := connection.execute(statement)):
            await cursor
    if transfer.way == "refused":
        raise Refused


@workflow("transfer")
async def make_transfer(ctx: Context, transfer: Transfer) -> None:
    if transfer.way == "at once":
        return await ctx.transaction("move", move, transfer)
    await ctx.transaction("debit", debit, transfer, undo=give_back)
    if transfer.way == "approved":
        await ctx.wait_for_event("approval", timeout="1 day")
    return await ctx.transaction("credit", credit, transfer, isolation="read committed")


if __name__ == "__main__":
    asyncio.run(Runtime([make_transfer], sys.argv[1], lease=float(sys.argv[2]), concurrency=20).serve())
