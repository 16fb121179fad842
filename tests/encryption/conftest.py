import logging
from pathlib import Path

import pytest

from scripts.workerd import LocalWorker
from tests.conformance.backends import TOKEN
from tests.encryption.deployments import OLD, VARIABLE, Fake, OnWorkerd, SelfHosted


@pytest.fixture(autouse=True)
def no_keys_of_the_developers(monkeypatch, caplog):
    monkeypatch.delenv(VARIABLE, raising=False)
    caplog.set_level(logging.DEBUG, "flarestep")


@pytest.fixture(scope="session")
def encrypting_worker():
    variables = {"FLARESTEP_TOKEN": TOKEN, VARIABLE: OLD}
    with LocalWorker(Path(__file__).with_name("app") / "wrangler.toml", variables=variables) as worker:
        yield worker


@pytest.fixture
def deployed(request, store_url, tmp_path):
    """Opens a deployment of a kind, with some keys."""

    def open_deployment(kind, keys=OLD):
        match kind:
            case "fake":
                return Fake.open(keys)
            case "workerd":
                return OnWorkerd.open(request.getfixturevalue("encrypting_worker"), keys)
        return SelfHosted.open(store_url(kind), tmp_path, keys)

    return open_deployment
