import uuid
from datetime import UTC, datetime

from flarestep import NotDone, State
from tests.conformance.backends import eventually

ORDER = "second/alerts/order"


async def test_runs_are_retried_resolved_resumed_and_cancelled_by_tag(backend):
    client, tags = backend.client, {"test": uuid.uuid4().hex}
    failed, in_doubt, bug, waiting = [
        await backend.start(ORDER, how, tags=tags) for how in ("flaky", "in doubt", "bug", "refunded")
    ]
    counts = []

    async def are_listed():
        counts[:] = [(await client.counts(tags=tags)).by_state]
        return (counts[0].get(State.FAILED), counts[0].get(State.BLOCKED)) == (1, 2)

    await eventually(are_listed, lambda: f"the runs to be listed: {counts}")
    await backend.until_at(waiting)
    for run in (failed, in_doubt, bug):
        await backend.write(run, "mended")
    actions = [
        (await client.retry(tags=tags), failed),
        (await client.resume(tags=tags, cause="bug (KeyError) at look up"), bug),
        (await client.resolve("charge", NotDone(), tags=tags, troubled_before=datetime.now(UTC)), in_doubt),
    ]
    for action, run in actions:
        assert [(each.id, each.verdict) for each in action.outcomes] == [(run.id, "done")]
        await eventually(lambda run=run: is_complete(run), lambda run=run: f"{run} to complete")
    cancelled = await client.cancel(tags=tags)
    assert [each.id for each in cancelled.outcomes if each.verdict != "skipped"] == [waiting.id]
    await backend.until(waiting, State.CANCELLED)
    assert (await backend.journal(waiting), (await backend.journal(in_doubt)).count("fire")) == (
        ["charge", "refund"],
        2,
    )


async def is_complete(run):
    return (await run.status()).state is State.COMPLETE
