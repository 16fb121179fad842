"""Steps behind limits, and steps that a provider turns away."""

from cases.journal import count, gate, note
from flarestep import Context, Debounce, Done, Limit, NonRetryableError, Retry, RetryAfter, current_step, workflow

ONCE = Retry(attempts=1)
single = Limit("single", concurrency=1)
paced = Limit("paced", rate="2/300ms")


async def hold() -> int:
    await note("in")
    await gate("open")
    return current_step().attempt


async def give_back(*_) -> None:
    await note("undo")


async def find() -> Done[int]:
    await note("recover")
    return Done(-1)


@workflow("limits/held")
async def held(ctx: Context, job: tuple[str, bool]) -> int:
    key, is_effect = job
    options = {"side_effect": True, "recover": find, "claim_ttl": "10ms"} if is_effect else {}
    return await ctx.step("hold", hold, limit=single.per(key), retry=ONCE, **options)


@workflow("limits/undone")
async def undone(ctx: Context, key: str) -> None:
    await ctx.step("reserve", note, "reserve", undo=give_back, limit=single.per(key), retry=ONCE)
    await ctx.wait_for_event("go", timeout="1h")
    raise NonRetryableError("It was told to.")


@workflow("limits/paced")
async def pace(ctx: Context, key: str) -> list[int]:
    async def stamp() -> int:
        return ctx._scope.replay.now()

    def call(ctx, number):
        return ctx.step("call", stamp, limit=paced.per(key), retry=ONCE, side_effect=number % 2 == 0)

    return await ctx.map("calls", call, range(6))


async def refused_twice(label: str = "call") -> int:
    if await note(label) < 3:
        raise RetryAfter("30ms")
    return current_step().attempt


async def undo_refused_twice(*_) -> None:
    await refused_twice("undo")


@workflow("limits/turned-away")
async def turned_away(ctx: Context, is_effect: bool) -> None:
    attempt = await ctx.step("call", refused_twice, retry=ONCE, side_effect=is_effect, undo=undo_refused_twice)
    raise NonRetryableError(f"attempt {attempt}")


@workflow("limits/holds-back")
async def holds_back(ctx: Context, key: str) -> None:
    async def call() -> None:
        await note("call")
        if not await count("open"):
            raise RetryAfter("1h")

    await ctx.step("call", call, limit=single.per(key))


@workflow("limits/whole-run", limit=single.per)
async def whole_run(ctx: Context, key: str) -> str:
    await ctx.step("in", note, "in")
    ending = await ctx.wait_for_event("go", timeout="1h")
    if ending == "child":
        return await ctx.call(whole_run, key)
    if ending == "fail":
        await ctx.step("reserve", note, "reserve", undo=slow_undo)
        raise NonRetryableError("It was told to.")
    if ending == "again":
        await ctx.continue_as_new(key)
    return "done"


async def slow_undo(*_) -> None:
    await note("undo")
    await gate("open")


@workflow("limits/debounced", debounce=Debounce("3s", key=lambda job: job[0]))
async def debounced(ctx: Context, job: tuple[str, int]) -> int:
    await ctx.step("in", note, "in")
    if job[1] < 0:
        raise NonRetryableError("It is negative.")
    return job[1]


@workflow("limits/raced")
async def raced(ctx: Context, job: tuple[str, bool]) -> str:
    key, is_effect = job

    async def pay(ctx):
        await ctx.step("pay", note, "pay", limit=single.per(key), side_effect=is_effect, undo=give_back)

    async def give_up(ctx):
        if await ctx.wait_for_event("go", timeout="1h") == "fail":
            await ctx.step("check", fail_until_repaired, retry=ONCE)

    return (await ctx.race("race", {"pay": pay, "give up": give_up}))[0]


async def fail_until_repaired() -> None:
    if not await count("repaired"):
        raise ConnectionError("It is down.")
    if not await count("pay"):
        raise RetryAfter("100ms")
