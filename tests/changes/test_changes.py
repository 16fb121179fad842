"""Changes of code under live runs, on the fake binding and on each store."""

import pytest

from tests.changes.deploys import Fake, SelfHosted
from tests.changes.scenarios import SCENARIOS, SELF_HOSTED_ONLY


@pytest.mark.parametrize("name", SCENARIOS)
async def test_on_the_fake(name, tmp_path, monkeypatch):
    async with Fake.deployed(tmp_path, monkeypatch) as backend:
        await SCENARIOS[name](backend)


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
@pytest.mark.parametrize("name", SCENARIOS | SELF_HOSTED_ONLY)
async def test_self_hosted(name, kind, store_url, tmp_path):
    async with SelfHosted.open(store_url(kind), tmp_path) as backend:
        await (SCENARIOS | SELF_HOSTED_ONLY)[name](backend)
