"""The Worker's index on workerd, when runs are started and ended behind its back."""

import uuid

from flarestep import State
from tests.client.test_rest_on_workerd import api, connect  # noqa: F401
from tests.conformance.backends import TOKEN, Worker
from tests.conformance.test_finding import until_listed


async def test_the_index_follows_a_run_that_rest_starts_and_terminates(api, conformance_worker):  # noqa: F811
    tags = {"test": uuid.uuid4().hex}
    async with Worker.open(conformance_worker.url, TOKEN) as worker, connect(api, workflow="conformance") as rest:
        run = await rest.dispatch("finding/any", "wait", idempotency_key=tags["test"], tags=tags)
        (listed,) = await until_listed(worker, [State.WAITING], tags=tags)
        assert (listed.id, listed.key, (await run.status()).tags) == (run.id, tags["test"], tags)
        await run.cancel()
        await until_listed(worker, [State.CANCELLED], tags=tags)
