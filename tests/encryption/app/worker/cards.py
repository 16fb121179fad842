"""Workflows that put a card number in every place where a run stores data. Each place gets a number of its own."""

import hashlib

from flarestep import Context, NonRetryableError, Ref, Registry, Retry, RunStatus, current_step, workflow

calls = []


def card(seed: str, place: str) -> str:
    return f"4{int(hashlib.sha256(f'{seed} {place}'.encode()).hexdigest(), 16)}"[:16]


class Declined(NonRetryableError):
    def __init__(self, message="", *, number):
        super().__init__(message)
        self.number = number


async def give(seed: str, place: str, padding: int = 0) -> str:
    return card(seed, place) + " " * padding


async def put_away(seed: str) -> Ref[str]:
    await current_step().publish(card(seed, "step's item"))
    return await Ref.store(card(seed, "ref"))


async def fetch(ref: Ref[str]) -> str:
    return await ref.load()


async def charge(_number: str) -> str:
    calls.append(f"charge {current_step().envelope.run_id}")
    return "charged"


async def refund(_result: str, _number: str) -> None:
    calls.append(f"refund {current_step().envelope.run_id}")


@workflow("echo")
async def echo(ctx: Context, text: str) -> str:
    return text


@workflow("everything")
async def everything(ctx: Context, order: dict[str, str]) -> list[str]:
    seed = order["seed"]
    await ctx.step("charge", charge, card(seed, "argument"), side_effect=True, undo=refund)
    seen = [
        order["card"],
        ctx.envelope.metadata["card"],
        await ctx.step("small", give, seed, "result"),
        (await ctx.step("large", give, seed, "large result", 30_000)).strip(),
        (await ctx.step("huge", give, seed, "blob", 1_100_000)).strip(),
        await ctx.step("fetch", fetch, await ctx.step("put away", put_away, seed)),
        await ctx.call(echo, card(seed, "child")),
    ]
    await ctx.publish(card(seed, "item"))
    return [*seen, await ctx.wait_for_event("card", str, timeout="1h"), card(seed, "output")]


@workflow("order")
async def order(ctx: Context, number: str) -> list[str]:
    """It rests between two charges, with something to undo."""
    await ctx.step("charge", charge, number, side_effect=True, undo=refund)
    first, second = [await ctx.step(name, give, number, name) for name in ("first", "second")]
    answers = [await ctx.wait_for_event("go", str, timeout="400h") for _ in range(2)]
    await ctx.step("charge again", charge, number, side_effect=True)
    return [first, second, *answers]


@workflow("parent")
async def parent(ctx: Context, number: str) -> str:
    await ctx.step("charge", charge, number, side_effect=True, undo=refund)
    return await ctx.call(patient, number)


@workflow("patient")
async def patient(ctx: Context, number: str) -> str:
    await ctx.wait_for_event("go", timeout="1h")
    return number


@workflow("chat")
async def chat(ctx: Context, state: list[str]) -> list[str]:
    if (message := await ctx.wait_for_event("say", str, timeout="1h")) == "end":
        return state
    await ctx.continue_as_new([*state, message, card(message, "state")])


@workflow("trouble")
async def trouble(ctx: Context, case: dict[str, str]) -> str:
    seed, kind = case["seed"], case["kind"]

    async def decline() -> str:
        if kind == "retry" and calls.count(f"decline {ctx.run_id}"):
            return card(seed, "retried")
        calls.append(f"decline {ctx.run_id}")
        raise Declined(f"{card(seed, kind)} was declined", number=card(seed, f"{kind}'s attribute"))

    async def stumble() -> str:
        raise ConnectionError(f"no answer for {card(seed, kind)}")

    async def botch(_result: str) -> None:
        raise NonRetryableError(f"no refund to {card(seed, 'undo')}")

    match kind:
        case "attempt":
            return await ctx.step("stumble", stumble, retry=Retry(attempts=2, initial="1h", max_interval="1h"))
        case "doubt":
            return await ctx.step("stumble", stumble, side_effect=True, claim_ttl=0.001)
        case "bug":
            await ctx.now()
            return {}[card(seed, kind)]
        case "ending":
            await ctx.step("reserve", lambda: "reserved", undo=botch)
    return await ctx.step("decline", decline)


@workflow("busy")
async def busy(ctx: Context, number: str) -> tuple[str, str]:
    """One branch is between two attempts while the other waits for an event."""

    async def stumble_once() -> str:
        if current_step().attempt == 1:
            raise ConnectionError
        return "up"

    await ctx.step("charge", charge, number, side_effect=True, undo=refund)
    return await ctx.parallel(
        "both",
        lambda ctx: ctx.step("stumble", stumble_once, retry=Retry(attempts=2, initial="1h", max_interval="1h")),
        lambda ctx: ctx.wait_for_event("go", str, timeout="2h"),
    )


@workflow("entry")
async def entry(ctx: Context, number: str) -> list[str]:
    def enter(_connection: object, seed: str) -> str:
        return card(seed, "transaction")

    return [await ctx.transaction("enter", enter, number), await ctx.wait_for_event("go", str, timeout="1h")]


@workflow("sized")
async def sized(ctx: Context, size: int) -> str:
    """A negative size is that of the run's own result."""

    async def noise() -> str:
        return hashlib.shake_128(b"").hexdigest(abs(size) // 2)

    return await noise() if size < 0 else (await ctx.step("noise", noise))[:8]


@workflow("alert")
async def alert(ctx: Context, status: RunStatus) -> str:
    return str(status.error or status.holds[0])


registry = Registry(
    [echo, everything, order, parent, patient, chat, trouble, busy, entry, sized], on_failure=alert, on_blocked=alert
)
