"""W4's order, and the work that every system does on it: five steps and a charge, each a short call to a service."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import wraps
from typing import Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")

SERVICE_SECONDS = 0.001
_LINES = 20  # about 3 KB of JSON


class Line(BaseModel):
    sku: str
    title: str
    quantity: int
    price: Decimal
    added_at: datetime


class Address(BaseModel):
    street: str
    city: str
    postcode: str
    country: str


class Order(BaseModel):
    id: str
    customer: str
    placed_at: datetime
    ship_to: Address
    lines: list[Line]


class Stage(BaseModel):
    order: str
    service: str
    amount: Decimal
    at: datetime


def order_number(number: int) -> Order:
    placed_at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=number)
    lines = [
        Line(
            sku=f"SKU-{number:06}-{line:02}",
            title=f"Item {line} of order {number}, in its usual size and colour",
            quantity=1 + line % 3,
            price=Decimal(199 + 37 * line + number % 100) / 100,
            added_at=placed_at - timedelta(minutes=line),
        )
        for line in range(_LINES)
    ]
    address = Address(street=f"{number} Main Street", city="Springfield", postcode="12345", country="US")
    return Order(id=f"o-{number}", customer=f"c-{number % 97}", placed_at=placed_at, ship_to=address, lines=lines)


def total_of(order: Order) -> Decimal:
    return sum((line.price * line.quantity for line in order.lines), Decimal())


def price(order: Order) -> Stage:
    return Stage(order=order.id, service="price", amount=total_of(order), at=order.placed_at)


def pass_on(service: str, before: Stage) -> Stage:
    return Stage(order=before.order, service=service, amount=before.amount, at=before.at + timedelta(seconds=1))


def charge(order: Order, before: Stage) -> Stage:
    return Stage(order=order.id, service="charge", amount=before.amount, at=before.at + timedelta(seconds=1))


BEFORE_THE_CHARGE = ("tax", "reserve")
AFTER_THE_CHARGE = ("ship", "notify")


def blocking(work: Callable[..., T]) -> Callable[..., T]:
    @wraps(work)
    def call(*args: Any) -> T:
        time.sleep(SERVICE_SECONDS)
        return work(*args)

    return call


def awaiting(work: Callable[..., T]) -> Callable[..., Coroutine[Any, Any, T]]:
    @wraps(work)
    async def call(*args: Any) -> T:
        await asyncio.sleep(SERVICE_SECONDS)
        return work(*args)

    return call
