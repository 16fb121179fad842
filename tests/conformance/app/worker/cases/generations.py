"""Runs that continue as new, and runs that are started for an event."""

import asyncio

from pydantic import BaseModel

from cases import journal
from cases.common import checkpoint
from flarestep import Context, NonRetryableError, current_step, workflow


class Chat(BaseModel):
    turns: int = 2
    heard: list[str] = []
    keys: list[str] = []


async def write(label: str) -> str:
    step = current_step()
    await journal.write(step.env, step.run_id, label)
    return step.idempotency_key


async def unwrite(_key: str, label: str) -> None:
    await write(f"undo {label}")


async def until_open() -> None:
    step = current_step()
    await journal.write(step.env, step.run_id, "at the gate")
    while "open" not in await journal.read(step.env, step.run_id):
        await asyncio.sleep(0.05)


@workflow("generations/chat")
async def chat(ctx: Context, state: Chat) -> Chat:
    for _ in range(state.turns):
        message = await ctx.wait_for_event("message", str, timeout="10m")
        if message == "bye":
            return state
        if message == "fail":
            raise NonRetryableError("It was asked to fail.")
        state.heard.append(message)
        state.keys.append(await ctx.step("reply", write, message, side_effect=True, undo=unwrite))
    await ctx.continue_as_new(state)


@workflow("generations/gated")
async def gated(ctx: Context, heard: list[str] | None) -> list[str]:
    """Its first generation takes no message, so that they pile up."""
    if heard is None:
        await ctx.step("gate", until_open)
        await ctx.continue_as_new([])
    while (message := await ctx.wait_for_event("message", str, timeout="10m")) != "bye":
        heard.append(message)
        if message == "stop":
            await checkpoint(ctx, "on")
    return heard


@workflow("generations/parent")
async def parent(ctx: Context) -> list[str]:
    return await ctx.call(spawning, [])


@workflow("generations/spawning")
async def spawning(ctx: Context, children: list[str]) -> list[str]:
    children = [*children, await ctx.call(named)]
    if len(children) < 3:
        await ctx.continue_as_new(children)
    return children


@workflow("generations/named")
async def named(ctx: Context) -> str:
    return ctx.run_id


@workflow("generations/racing")
async def racing(ctx: Context, has_raced: bool = False) -> list[str]:
    async def loser(ctx: Context) -> None:
        await ctx.wait_for_event("message", str, timeout="10m")

    if not has_raced:
        await ctx.race("either", {"loser": loser, "go": checkpoint})
        await checkpoint(ctx, "on")
        await ctx.continue_as_new(True)
    return [await ctx.wait_for_event("message", str, timeout="10m") for _ in range(2)]


@workflow("generations/one-message")
async def one_message(ctx: Context, name: str) -> str:
    message = await ctx.wait_for_event("message", str, timeout="10m")
    await ctx.step("note", write, f"{name} got {message}")
    if message == "slow":
        await ctx.step("gate", until_open)
    return message


@workflow("second/generations/counting")
async def counting(ctx: Context, counts: list[int]) -> list[int]:
    steps = 0
    while not ctx.should_continue_as_new and steps < 18:
        steps += await ctx.step("one", lambda: 1)
    if not counts:
        await checkpoint(ctx)
        await ctx.continue_as_new([steps])
    return [*counts, steps]
