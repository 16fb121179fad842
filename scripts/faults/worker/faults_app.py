"""The workflow under test. It follows a plan, and tells a witness outside the system what it really does.

The witness also says which release of the code this is. Each number is a safe change to the one before it. A bad
release has mistakes, which have to block the runs that they meet until it is rolled back.
"""

import asyncio
import os
import random
import signal
import time
import uuid
import zlib
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from flarestep import Context, Done, EventTimeoutError, Limit, NonRetryableError, NotDone, Registry, Retry, workflow

# Longer than any freeze, as a real one has to be longer than any request.
CLAIM_TTL_SECONDS = 4
_RETRY = Retry(attempts=8, initial=0.05)
PROVIDER = Limit("provider", rate="25/s", concurrency=3)
_TURNS = Limit("turns", concurrency=1)


class Witness(ABC):
    @abstractmethod
    async def say(self, *words: object) -> None: ...

    @abstractmethod
    async def has_fired(self, run: str, step: str) -> bool: ...

    @abstractmethod
    async def release(self) -> str: ...


_witnesses: list[Witness] = []


def use(witness: Witness) -> None:
    _witnesses[:] = [witness]


async def say(*words: object) -> None:
    await _witnesses[0].say(*words)


@dataclass
class Plan:
    name: str
    moves: list[str]
    ending: str = "complete"
    results: list[Any] = field(default_factory=list)
    """Those of the moves that earlier generations have made."""


class Release(NamedTuple):
    number: int
    mistake: str
    may_be_behind: bool = False
    """It has passed over a fee that a later release may have paid. Its plain steps then leave no mark that counts."""

    async def see(self, run: str, step: str, token: str) -> None:
        if not self.may_be_behind:
            await say("saw", run, step, token)


class Refused(NonRetryableError):
    pass


async def work(run: str, step: str) -> str:
    """Each execution returns another token, so a record that is replaced cannot go unnoticed."""
    await say("body", run, step)
    await asyncio.sleep(random.uniform(0, 0.02))
    return uuid.uuid4().hex


async def charge(run: str, step: str) -> str:
    await asyncio.sleep(random.uniform(0, 0.02))
    await say("fire", run, step)
    await asyncio.sleep(random.uniform(0, 0.05))
    return "receipt"


async def charge_at_limit(run: str, step: str) -> str:
    await say("enter", run, step, token := uuid.uuid4().hex)
    receipt = await charge(run, step)
    await say("leave", run, step, token)
    return receipt


async def find_charge(run: str, step: str) -> Done[str] | NotDone:
    await say("recover", run, step)
    return Done("receipt") if await _witnesses[0].has_fired(run, step) else NotDone()


async def refund(_receipt: str, run: str, step: str) -> None:
    await say("undo", run, step)


async def work_on_much(run: str, step: str) -> str:
    """Too large for a record, so it goes to the blob store."""
    return await work(run, step) + "." * 2**20


def fork_and_terminate() -> int | None:
    import multiprocessing  # a Worker has no processes

    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(2,))).start()
    child.terminate()
    child.join()
    return child.exitcode


async def kill_the_worker(run: str) -> None:
    await say("poison", run)
    os.kill(os.getpid(), signal.SIGKILL)


async def refuse() -> None:
    raise Refused


async def pay(
    ctx: Context, run: str, step: str, release: Release, *, limit: Limit | None = None, undo: Any = refund
) -> str:
    name, body = step, charge if limit is None else charge_at_limit
    # Only where it has fired, so that no run comes to depend on the new name.
    if release.mistake == "renamed" and await _witnesses[0].has_fired(run, step):
        await say("misled", run, step)
        name += " renamed"
    options: Any = {"recover": find_charge, "claim_ttl": CLAIM_TTL_SECONDS, "undo": undo, "limit": limit}
    receipt: str = await ctx.step(name, body, run, step, side_effect=True, **options)
    return receipt


async def make_move(ctx: Context, run: str, step: str, move: str, release: Release) -> Any:
    match move:
        case "step":
            await release.see(run, step, await ctx.step(step, work, run, step))
        case "blob":
            await release.see(run, step, (await ctx.step(step, work_on_much, run, step)).rstrip("."))
        case "fork":
            return await ctx.step(step, fork_and_terminate)
        case "effect":
            return await pay(ctx, run, step, release)
        case "limited":
            return await pay(ctx, run, step, release, limit=PROVIDER)
        case "fee":
            if release.number > 1 and await ctx.patched(step):
                await say("paid", run, step, await pay(ctx, run, step, release, undo=None))
        case "turn":
            return await ctx.call(in_turn, f"{run}.{step}")
        case "sleep":
            await ctx.sleep(step, 0.3)
        case "event":
            event = await ctx.wait_for_event(step, str, timeout="1h")
            with suppress(EventTimeoutError):  # it is sent twice, and must not come again
                return [event, await ctx.wait_for_event(step, str, timeout=1)]
            return [event]
        case "race":
            return await ctx.race(
                step,
                {"event": lambda c: c.wait_for_event(step, str, timeout="1h"), "timer": lambda c: c.sleep(step, "1h")},
            )
        case "map":
            moves = ["effect", "step", "effect"]
            return await ctx.map(
                step, lambda c, i: make_move(c, run, f"{step}.{i}", moves[i], release), range(3), concurrency=2
            )
        case "child":
            return await ctx.call(child, Plan(f"{run}.{step}", ["step", "effect"]))
    return None


async def follow(ctx: Context, plan: Plan) -> list[Any]:
    number, _, is_bad = (await _witnesses[0].release()).partition(" ")
    mistake = "typo" if _key_of(plan.name) < "2" else "renamed"
    # Code that cannot replay a run cannot undo it either, so the runs that are to be undone are spared.
    release, results = Release(int(number), mistake if is_bad and plan.ending == "complete" else ""), list(plan.results)
    if release.number % 2 == 0:
        await ctx.step("added", work, plan.name, "added")
    for index, move in list(enumerate(plan.moves))[len(results) :]:
        if move == "continue":
            await ctx.continue_as_new(replace(plan, results=[*results, None]))
        if move == "fee" and release.number == 1:
            release = release._replace(may_be_behind=True)
        result = await make_move(ctx, plan.name, f"m{index}", move, release)
        results.append(list(result) if isinstance(result, tuple) else result)
        if release.mistake == "typo" and move != "fee":  # after a record, without which a bug fails a run
            await say("misled", plan.name, f"m{index}")
            raise NameError("name 'reciept' is not defined")
    if plan.ending == "fail":
        await ctx.step("refuse", refuse)
    if plan.ending == "poison":
        await ctx.step("poison", kill_the_worker, plan.name)
    if plan.ending == "cancel":
        await ctx.step("ready", say, "ready", plan.name)
        await ctx.wait_for_event("never", timeout="1h")
    return results


@workflow("mixed", step_retry=_RETRY)
async def mixed(ctx: Context, plan: Plan) -> list[Any]:
    return await follow(ctx, plan)


@workflow("child", step_retry=_RETRY)
async def child(ctx: Context, plan: Plan) -> list[Any]:
    await say("child", plan.name, ctx.run_id)
    return await follow(ctx, plan)


def _key_of(name: str) -> str:
    return str(zlib.crc32(name.encode()) % 8)


@workflow("in-turn", step_retry=_RETRY, limit=lambda name: _TURNS.per(_key_of(name)))
async def in_turn(ctx: Context, name: str) -> None:
    await ctx.step("open", say, "open", name, _key_of(name))
    await ctx.sleep("hold", 0.05)
    await ctx.step("close", say, "close", name, _key_of(name))


registry = Registry([mixed, child, in_turn])
