"""The steps: whatever touches D1, KV, the model or the payment provider."""

import json
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel
from workers import fetch

from flarestep import Done, NotDone, RetryAfter, current_step

DEFAULT_INSTRUCTIONS = "You are a shop's support agent. Be brief."


class Question(BaseModel):
    instructions: str
    messages: list[dict[str, str]]


class Answer(BaseModel):
    text: str
    refund_order: str | None = None


class Order(BaseModel):
    id: str
    customer: str
    cents: int


async def save(customer: str, role: str, id: str, text: str) -> None:
    sql = "INSERT OR IGNORE INTO messages (customer, role, id, text) VALUES (?, ?, ?, ?)"
    await current_step().env.DB.prepare(sql).bind(customer, role, id, text).run()


async def save_question(customer: str, id: str, text: str) -> Question:
    await save(customer, "customer", id, text)
    env = current_step().env
    instructions = await env.SETTINGS.get("instructions") or DEFAULT_INSTRUCTIONS  # Staff edit it without a deploy.
    sql = "SELECT role, text FROM messages WHERE customer = ? ORDER BY position DESC LIMIT 20"
    latest = await env.DB.prepare(sql).bind(customer).all()
    return Question(instructions=instructions, messages=latest.results[::-1])


async def ask_model(question: Question) -> Answer:
    """It reads nothing first, since a limit counts on a step making its call as soon as it begins."""
    return Answer.model_validate(await _call("POST", current_step().env.MODEL_URL, question.model_dump()))


async def mark_for_refund(customer: str, order_id: str, message_id: str) -> Order | None:
    """Only one message ever gets an order. It gets it again if this step is repeated."""
    sql = """UPDATE orders SET refund_asked_in = ?3
             WHERE customer = ?1 AND id = ?2 AND coalesce(refund_asked_in, ?3) = ?3
             RETURNING id, customer, cents"""
    row = await current_step().env.DB.prepare(sql).bind(customer, order_id, message_id).first()
    return None if row is None else Order(**row)


async def pay_back(order: Order) -> str:
    step = current_step()
    fields = {"order": order.id, "cents": order.cents, "key": step.idempotency_key}
    return str((await _call("POST", step.env.REFUNDS_URL, fields))["id"])


async def find_refund(_: Order) -> Done[str] | NotDone:
    """After a crash or a lost reply, the provider says whether the refund arrived."""
    step = current_step()
    found = await _call("GET", f"{step.env.REFUNDS_URL}?{urlencode({'key': step.idempotency_key})}")
    return Done(found[0]["id"]) if found else NotDone()


async def _call(method: str, url: str, fields: Any = None) -> Any:
    body = None if fields is None else json.dumps(fields)
    response = await fetch(url, method=method, headers={"content-type": "application/json"}, body=body)
    text = await response.text()
    if response.status == 429:
        raise RetryAfter(response.headers.get("retry-after"))
    if not response.ok:
        raise ConnectionError(f"The provider answered a {method} with status {response.status}")
    return json.loads(text)
