"""What any released version stored still opens, and its runs go on with no step repeated."""

import json
from pathlib import Path

import pytest

from flarestep import Done, SendError, State
from tests.formats.backends import BACKENDS, current_fixture
from tests.formats.workflows import ORDER, blocked, calls, child, dead, everything, ledgers

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("*.json"))


def test_the_current_formats_have_fixtures():
    assert set(map(current_fixture, BACKENDS)) <= {path.stem for path in FIXTURES}


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
async def test_stored_runs_open_and_go_on(path, tmp_path):
    calls.clear()
    kind = path.stem.partition("-")[0]
    async with BACKENDS[kind](tmp_path, json.loads(path.read_text())) as backend:
        client = backend.client
        finished = await client.dispatch(child, ORDER, idempotency_key="finished")
        assert (finished.created, await finished.result()) == (False, ORDER)
        assert (await client.get(child, "delayed").status()).state is State.SCHEDULED
        assert (await client.get(dead, "dead").status()).error.step == "ship"
        resumed, cancelled = client.get(everything, "resumed"), client.get(everything, "cancelled")
        assert (await resumed.history()).envelope.metadata == {"tenant": "acme"}

        await resumed.send_event("go", "now")
        await client.get(ledgers, "ledgers").send_event("go", 5)
        await cancelled.cancel()
        await client.get(blocked, "blocked").resolve("charge", Done("by hand"))
        await backend.settle()
        results = await resumed.result(timeout=0)
        assert [result.partition(":")[0] for result in results] == [
            "x", "y", "51", "found", "True", "True", "m0", "m1", "step", "r1", "True", "17000", "now", "[41]", "kept",
        ]  # fmt: skip
        assert (await cancelled.status()).state is State.CANCELLED
        assert await client.get(blocked, "blocked").result(timeout=0) == "by hand"
        assert await client.get(ledgers, "ledgers").result(timeout=0) == ["steps", "job", 1, "other", 2, [3, 4], 5]
        assert calls == ["undo y", "undo x"]

        if kind == "cloudflare":  # these failed before there were retry points
            with pytest.raises(SendError, match=r"previous version of flarestep.*restart\(\)"):
                await client.get(dead, "dead").retry()
        else:
            calls[:] = ["repaired"]
            await client.get(dead, "dead").retry()
            await backend.settle()
            assert (await client.get(dead, "dead").result(timeout=0), calls) == ("shipped", ["repaired"])
