"""What the REST adapter makes of a run that has continued as new on workerd."""

import asyncio
from itertools import count

import pytest

from flarestep import SendError
from flarestep.histories._snapshots import Snapshot
from flarestep.histories._verdicts import check
from tests.client.test_rest_on_workerd import api, connect  # noqa: F401
from tests.conformance.backends import PATIENCE, TOKEN, Worker, registry


async def test_events_that_rest_and_wrangler_left_with_a_generation_reach_the_next(api, conformance_worker):  # noqa: F811
    async with Worker.open(conformance_worker.url, TOKEN) as worker, connect(api, workflow="conformance") as rest:
        run = await worker.start("generations/gated")
        await worker.until_noted(run, "at the gate")
        for message in "aba":
            await rest.get(run.workflow, run.id).send_event("message", message, id=message)
        instance = f"/conformance/instances/{(await run.status()).instance_id}"
        api.app.explorer.post(f"{instance}/events/message", json="as wrangler sends it").raise_for_status()
        await worker.write(run, "open")
        await worker.until_at(run, "message#4")
        await run.send_event("message", "bye")
        assert await run.result(timeout=PATIENCE) == ["a", "b", "as wrangler sends it"]


async def test_an_event_that_rest_sends_during_the_handover_is_delivered_or_refused(api, conformance_worker):  # noqa: F811
    async with Worker.open(conformance_worker.url, TOKEN) as worker, connect(api, workflow="conformance") as rest:
        run, acknowledged = await worker.start("generations/gated"), []
        await worker.until_noted(run, "at the gate")

        async def send_until_refused(sender):
            with pytest.raises(SendError, match=r"later generation|has ended"):
                for number in count():
                    await rest.get(run.workflow, run.id).send_event("message", f"{sender}{number}")
                    acknowledged.append(f"{sender}{number}")

        await asyncio.gather(*map(send_until_refused, "ab"), worker.write(run, "open"))
        await run.send_event("message", "bye")
        assert sorted(await run.result(timeout=PATIENCE)) == sorted(acknowledged)


async def test_rest_refuses_the_run_and_lets_its_current_instance_be_replayed(api, conformance_worker):  # noqa: F811
    async with Worker.open(conformance_worker.url, TOKEN) as worker, connect(api, workflow="conformance") as rest:
        run = await worker.start("generations/chat", {})
        for message in "abc":
            await run.send_event("message", message, id=message)
        await worker.until_noted(run, "c")
        await worker.until_at(run, "message#2")
        by_rest = rest.get(run.workflow, run.id)
        for request in (by_rest.result, lambda: by_rest.send_event("message", "d")):
            with pytest.raises(SendError, match="later generation"):
                await request()
        listed = [status.instance_id for status in (await rest.page(limit=30)).runs]
        instance_id = (await run.status()).instance_id
        assert instance_id not in listed
        histories = [await rest.get(run.workflow, each).history() for each in listed if "-generation-" in each]
        (history,) = (each for each in histories if each.envelope and each.envelope.origin == instance_id)
        assert [step.event_id for step in history.steps if step.kind == "wait"] == ["c", None]
        snapshot = Snapshot(history.envelope.address, history, rest.adapter.now())
        assert (await check(snapshot, registry, None)).outcome == "continues"
        await run.cancel()
