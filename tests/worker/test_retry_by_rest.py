"""`retry()` and `restart()` on workerd, with every request about the run going through the REST adapter."""

import asyncio

import pytest

from flarestep import SendError, State
from flarestep.histories._snapshots import Snapshot
from flarestep.histories._verdicts import check
from tests.client.test_rest_on_workerd import api, cloudflare_name, connect, rest  # noqa: F401
from tests.conformance import test_failures, test_retries
from tests.conformance.backends import registry


@pytest.mark.parametrize(
    "scenario",
    [
        test_retries.test_a_retry_repeats_no_effect_of_another_branch_and_keeps_the_provider_key,
        test_retries.test_retries_that_race_come_to_one,
        test_retries.test_events_that_no_wait_had_taken_outlast_two_retries_in_their_order,
        test_retries.test_cancelling_a_retried_parent_cancels_the_child_that_it_retried,
        test_failures.test_an_undone_run_refuses_a_retry,
    ],
    ids=lambda scenario: scenario.__name__.removeprefix("test_"),
)
async def test_the_scenario_holds(rest, scenario):  # noqa: F811
    await scenario(rest)


async def test_the_history_of_a_retried_run_can_be_checked_against_code(rest):  # noqa: F811
    run = await rest.start("retries/mail")
    for number in (1, 2):
        await run.send_event("job", number)
    await test_retries.fail(rest, run)
    await rest.write(run, "repaired")
    await test_retries.repair(rest, run)
    await rest.until_at(run, "job#3")
    history = await run.history()
    snapshot = Snapshot(history.envelope.address, history, rest.client.adapter.now())
    assert (await check(snapshot, registry, None)).outcome == "continues"
    await run.cancel()


async def test_a_listing_leaves_out_the_instance_that_carried_a_retry_out(rest, api):  # noqa: F811
    run = await test_retries.fail_beside_effects(rest)
    await run.retry()
    errand = next(seen.json["instance_id"] for seen in reversed(api.seen) if seen.method == "POST")
    async with connect(api, workflow="conformance") as client:
        listed = [status.instance_id for status in (await client.page(limit=5)).runs]
    assert (await run.status()).instance_id in listed
    assert errand.startswith("flarestep-errand-")
    assert errand not in listed


@pytest.mark.parametrize(
    ("state", "slow", "quick"),
    [
        ("failed", "restart", "retry"),
        ("failed", "restart", "restart"),
        ("failed", "retry", "restart"),
        ("complete", "restart", "restart"),
        ("waiting", "restart", "restart"),
    ],
)
async def test_a_request_that_is_slow_to_arrive_repeats_no_charge_made_meanwhile(rest, api, state, slow, quick):  # noqa: F811
    run = await rest.start("retries/stuck-before-a-charge", state)
    await rest.until(run, State(state))
    await rest.write(run, "repaired")
    has_decided, is_overtaken = asyncio.Event(), asyncio.Event()
    async with connect(api, workflow=cloudflare_name) as client:
        request = client.adapter._request

        async def held_up(method, path, **options):
            if method != "GET" and "pause" not in options["body"]:
                has_decided.set()
                await is_overtaken.wait()
            return await request(method, path, **options)

        client.adapter._request = held_up
        late = asyncio.create_task(getattr(client.get(run.workflow, run.id), slow)())
        await has_decided.wait()
        await getattr(run, quick)()
        await rest.until_noted(run, "charge")
        await rest.until_at(run)
        is_overtaken.set()
        if slow == quick and state == "failed":  # the two are taken for one
            await late
        else:
            with pytest.raises(SendError, match="Another caller has"):
                await late
    await rest.finish(run)
    assert (await rest.journal(run)).count("charge") == 1
