"""One run for each customer, which answers their messages in order, and one for each refund."""

from typing import Annotated

import services
from pydantic import BaseModel, Field
from services import Order

from flarestep import Context, EventTimeoutError, Limit, Registry, Retry, StepFailedError, workflow

model = Limit("model", rate="20/s")  # One budget for all conversations.

APOLOGY = "Sorry, I cannot answer just now. Please write again later."


class Message(BaseModel):
    id: Annotated[str, Field(min_length=1, max_length=100)]
    text: Annotated[str, Field(min_length=1, max_length=4000)]


class Approval(BaseModel):
    approved: bool


@workflow("support/conversation", step_timeout="1 minute")
async def conversation(ctx: Context, customer: str) -> None:
    while not ctx.should_continue_as_new:
        try:
            message = await ctx.wait_for_event("message", Message, timeout="30 days")
        except EventTimeoutError:
            return  # The customer's next message starts the run again.
        await take_turn(ctx, customer, message)
    await ctx.continue_as_new(customer)  # The transcript is in D1, so there is nothing else to carry over.


async def take_turn(ctx: Context, customer: str, message: Message) -> None:
    question = await ctx.step("save message", services.save_question, customer, message.id, message.text)
    await ctx.publish({"message": message.id, "stage": "thinking"})
    try:
        answer = await ctx.step("ask model", services.ask_model, question, limit=model, retry=Retry(attempts=3))
    except StepFailedError:  # A failed run would leave every later message unanswered.
        answer = services.Answer(text=APOLOGY)

    text = answer.text
    if answer.refund_order is not None:
        # The model only proposes. D1 says whose order it is and what it cost, and a person decides.
        order = await ctx.step("mark order", services.mark_for_refund, customer, answer.refund_order, message.id)
        if order is None:
            text = "That is not one of your orders, or its refund has been asked for already."
        else:
            await ctx.dispatch(refund, order, id=order.id)
    await ctx.step("save answer", services.save, customer, "agent", message.id, text)
    await ctx.publish({"message": message.id, "stage": "answered", "text": text})


@workflow("support/refund", step_timeout="30s")
async def refund(ctx: Context, order: Order) -> bool:
    """A run of its own, so that the conversation goes on while this waits."""
    try:
        approved = (await ctx.wait_for_event("approval", Approval, timeout="7 days")).approved
    except EventTimeoutError:
        approved = False
    if approved:
        await ctx.step("refund", services.pay_back, order, side_effect=True, recover=services.find_refund)
    note = f"The refund of order {order.id} was {'paid' if approved else 'not approved'}."
    await ctx.step("save note", services.save, order.customer, "note", order.id, note)
    return approved


registry = Registry([conversation, refund])
