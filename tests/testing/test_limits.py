"""Limits, RetryAfter and debouncing on virtual time."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from flarestep import (
    Context,
    Debounce,
    Done,
    InvalidInputError,
    Limit,
    NonRetryableError,
    NotDone,
    Registry,
    Retry,
    RetryAfter,
    RunFailedError,
    Runtime,
    State,
    current_step,
    pipeline,
    step,
    workflow,
)
from flarestep.testing import FakeWorkflowBinding
from tests.conformance.test_limits import until_at_limit


def nothing() -> None:
    pass


@pytest.mark.parametrize("rate", ["20", "0/s", "-1/s", "1.5/s", "20/", "20/0s", "20/fortnight", "20/5", "20/-5s", 20])
def test_a_wrong_rate_is_refused(rate):
    with pytest.raises(InvalidInputError, match="calls per period"):
        Limit("api", rate=rate)


@pytest.mark.parametrize(
    "define",
    [
        lambda: Limit("api"),
        lambda: Limit("", concurrency=1),
        lambda: Limit("api", concurrency=0),
        lambda: Limit("api", concurrency=1).per(None),
        lambda: Limit("api", concurrency=1).per(""),
        lambda: step("call", limit="20/s"),
        lambda: pipeline("p", limit="20/s"),
        lambda: pipeline("p", debounce="1s"),
        lambda: Debounce(0),
        lambda: Debounce("1m", max_wait="1s"),
        lambda: Debounce("1m", key="customer"),
    ],
)
def test_a_wrong_definition_is_refused(define):
    with pytest.raises(InvalidInputError):
        define()


@pytest.mark.parametrize(
    ("when", "millis"),
    [
        ("30s", 30_000),
        ("120", 120_000),
        (timedelta(seconds=2), 2000),
        ("Thu, 01 Jan 1970 00:01:00 GMT", 60_000),
        ("1970-01-01T00:00:05Z", 5000),
        (datetime(1960, 1, 1, tzinfo=UTC), 1),
        ("soon", 1000),
        (None, 1000),
    ],
)
def test_retry_after_reads_durations_times_and_headers(when, millis):
    assert RetryAfter(when).millis_from(0) == millis


def test_a_backlog_is_served_at_the_rate_and_no_faster(sandbox):
    times = []

    @workflow("calling")
    async def calling(ctx: Context, _: int) -> None:
        async def call() -> None:
            times.append(ctx._scope.replay.now())

        await ctx.step("call", call, limit=Limit("api", rate="20/s"), side_effect=True)

    sandbox.register(calling)
    sandbox.dispatch_many(calling, range(200))
    sandbox.advance("10s")
    assert len(times) == 200
    assert min(later - earlier for earlier, later in zip(times, times[20:], strict=False)) >= 1000


def test_waiters_go_by_priority_and_then_take_turns(sandbox):
    order, api = [], Limit("api", rate="1/m")

    async def body(ctx: Context, label: str) -> None:
        await ctx.step("call", order.append, label, limit=api)

    sandbox.register(one := workflow("one")(body), two := workflow("two")(body))
    for label in ("first", "a1", "a2", "a3"):
        sandbox.dispatch(one, label)
    for label in ("g1", "g2"):
        sandbox.dispatch(one, label, group="g")
    sandbox.dispatch(two, "other")
    sandbox.dispatch(one, "urgent", priority=1)
    sandbox.advance("8m")
    assert order == ["first", "urgent", "a1", "a2", "g1", "other", "a3", "g2"]


def test_retry_after_has_a_bound(sandbox, monkeypatch):
    monkeypatch.setattr("flarestep.runtime.execution._engine.MOST_POSTPONEMENTS", 5)
    attempts = []

    async def refuse() -> None:
        attempts.append(current_step().attempt)
        raise RetryAfter("1s")

    @workflow("refused")
    async def refused(ctx: Context) -> None:
        await ctx.step("call", refuse, retry=Retry(attempts=1))

    with pytest.raises(RunFailedError, match="RetryAfter"):
        sandbox.run(refused)
    assert attempts == [1] * 6


def test_limits_and_debouncing_survive_a_crash_at_every_point(sandbox):
    charges, asked = set(), set()

    async def charge() -> None:
        if (key := current_step().idempotency_key) not in asked:
            asked.add(key)
            raise RetryAfter("5s")
        charges.add(key)

    async def find() -> Done[None] | NotDone:
        return Done(None) if current_step().idempotency_key in charges else NotDone()

    @workflow("paying", limit=Limit("runs", concurrency=1), debounce=Debounce("1s"))
    async def paying(ctx: Context) -> None:
        api = Limit("api", rate="1/s", concurrency=1)
        await ctx.step("look", nothing, limit=api)
        await ctx.step("charge", charge, side_effect=True, recover=find, limit=api)

    sandbox.crash_everywhere(paying)
    assert charges


@pytest.mark.parametrize("is_added", [True, False], ids=["added", "removed"])
def test_a_deploy_can_add_or_remove_limits_anywhere(sandbox, is_added):
    def version(api, **options):
        @workflow("paying", **options)
        async def paying(ctx: Context) -> None:
            await ctx.step("look", nothing, limit=api)
            await ctx.step("charge", nothing, side_effect=True, limit=api)
            await ctx.sleep("rest", "1s")

        return paying

    free = version(None)
    limited = version(Limit("api", rate="1/m"), limit=Limit("runs", concurrency=1), debounce=Debounce("1s"))
    report = sandbox.deploy_everywhere(*((free, limited) if is_added else (limited, free)))
    assert (report.effects, report.blocked) == (["charge"], {})


def test_a_step_under_its_own_runs_limit_blocks_with_the_reason(sandbox):
    single = Limit("single", concurrency=1)

    @workflow("greedy", limit=single)
    async def greedy(ctx: Context) -> None:
        await ctx.step("call", nothing, limit=single, side_effect=True)

    sandbox.register(greedy)
    status = sandbox.dispatch(greedy).status()
    assert status.state is State.BLOCKED
    assert "different limits or keys" in status.holds[0].reason


def test_a_grandchild_that_needs_the_permit_fails(sandbox):
    @workflow("top", limit=Limit("single", concurrency=1))
    async def top(ctx: Context) -> None:
        await ctx.call(middle)

    @workflow("middle")
    async def middle(ctx: Context) -> None:
        await ctx.call(top)

    sandbox.register(middle)
    with pytest.raises(RunFailedError, match="different limits or keys"):
        sandbox.run(top)


def test_a_retried_run_waits_for_a_permit_again(sandbox):
    calls = []

    def fail_at_first() -> None:
        calls.append(current_step().run_id)
        if len(calls) == 1:
            raise NonRetryableError("Not yet.")

    @workflow("job", limit=Limit("single", concurrency=1))
    async def job(ctx: Context) -> None:
        await ctx.step("work", fail_at_first)
        await ctx.sleep("rest", "1h")

    sandbox.register(job)
    first = sandbox.dispatch(job, id="a")
    sandbox.dispatch(job, id="b")
    first.retry()
    sandbox.advance("59m")
    assert calls == ["a", "b"]
    sandbox.advance("2m")
    assert calls == ["a", "b", "a"]


def test_max_wait_closes_a_burst_and_a_cancelled_run_is_passed_over(sandbox):
    @workflow("echo", debounce=Debounce("10s", max_wait="20s"))
    async def echo(ctx: Context, number: int) -> int:
        return number

    sandbox.register(echo)
    runs = []
    for number in range(6):
        sandbox.advance("8s")
        runs.append(sandbox.dispatch(echo, number))
    runs.pop().cancel()
    assert [run.result() for run in runs] == [2, 2, 2, 4, 4]


@pytest.mark.parametrize(("is_limited", "is_effect", "requests"), [(0, 0, 0), (1, 0, 2), (1, 1, 2)])
async def test_an_uncontended_step_makes_two_requests(is_limited, is_effect, requests):
    limit = Limit("api", rate="20/s", concurrency=5) if is_limited else None
    flow = pipeline("flow").then(step("call", limit=limit, side_effect=bool(is_effect))(nothing))
    assert await costs_of(flow) == (1 + is_effect, requests)


async def test_an_uncontended_run_makes_two_requests():
    flow = pipeline("flow", limit=Limit("runs", concurrency=1)).then(step("call")(nothing))
    assert await costs_of(flow) == (1, 2)


async def test_a_lone_debounced_run_makes_two_requests():
    flow = pipeline("flow", debounce=Debounce("50ms")).then(step("call")(nothing))
    assert await costs_of(flow) == (2, 2)


@pytest.mark.parametrize(("is_effect", "steps"), [(False, 1), (True, 5)])
async def test_retry_after_needs_no_coordinator(is_effect, steps):
    replies = [429, 200]

    @step("call", side_effect=is_effect, retry=Retry(attempts=1))
    def call() -> None:
        if replies.pop(0) == 429:
            raise RetryAfter("10ms")

    assert await costs_of(pipeline("flow").then(call), coordinator=False) == (steps, 0)


async def test_a_waiter_leaves_the_only_worker_slot_to_others():
    api = Limit("api", rate="1/h")
    limited = pipeline("limited").then(step("call", limit=api)(nothing))
    free = pipeline("free").then(step("call")(nothing))
    async with Runtime([limited, free], "memory://", concurrency=1) as runtime:
        serving = asyncio.create_task(runtime.serve())
        await (await runtime.client.dispatch(limited)).result(timeout=60)
        waiter = await runtime.client.dispatch(limited)
        await until_at_limit(waiter)
        await (await runtime.client.dispatch(free)).result(timeout=60)
        serving.cancel()
        await asyncio.wait([serving])


async def costs_of(flow, **options):
    async with FakeWorkflowBinding(Registry([flow]), **options) as fake:
        run = await fake.client.dispatch(flow)
        await run.result()
        return fake.billed_steps(run), fake.coordinator_requests()


@pytest.mark.parametrize(("rate", "errors"), [("1/500ms", []), ("1/5s", ["Waiting"])])
async def test_on_cloudflare_only_a_long_wait_ends_an_attempt(rate, errors):
    call = step("call", limit=Limit("api", rate=rate))(nothing)
    flow = pipeline("flow").then(call).then(call.named("again"))
    async with FakeWorkflowBinding(Registry([flow])) as fake:
        await (run := await fake.client.dispatch(flow)).result(timeout=10)
        log = (await fake.get((await run.status()).instance_id)).history
    assert [each["error"]["name"] for each in log if each["type"] == "attempt_errored"] == errors
