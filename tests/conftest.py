import ast
import gc
import os
import sys
import uuid
from pathlib import Path

import pytest

from scripts.servers.postgres import PostgresServer
from scripts.servers.redis import RedisServer
from scripts.workerd import LocalWorker

CONFORMANCE_APP = Path(__file__).parent / "conformance/app/wrangler.toml"

# Container images often turn bytecode off. Each of the hundreds of processes here would then compile all it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# No test reaches Cloudflare's API by leaving the address out.
os.environ["CLOUDFLARE_API_BASE_URL"] = "http://127.0.0.1/never-called"


def parse_without_collecting(*args, parse=ast.parse, **options):
    """A finalizer that prints a traceback parses too, and inside another parse that is a SystemError (gh-106905)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return parse(*args, **options)
    finally:
        if was_enabled:
            gc.enable()


if sys.version_info < (3, 11, 8):  # pytest parses the modules that hypothesis imports in the middle of a test
    ast.parse = parse_without_collecting


def pytest_addoption(parser):
    parser.addoption("--worker-url", help="run the conformance suite on this Worker, with FLARESTEP_TOKEN")


@pytest.fixture(scope="session")
def conformance_worker():
    """The conformance Worker on workerd. Its dispatch routes are under /flows."""
    with LocalWorker(CONFORMANCE_APP, variables={"FLARESTEP_TOKEN": "conformance-token"}) as worker:
        yield worker


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    """One server for the tests that leave it running. Each uses a namespace of its own."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_postgres():
    """One server for the tests that leave it running. Each uses a namespace or a `new_database` of its own."""
    with PostgresServer(settings={"shared_buffers": "32MB"}) as server:
        yield server


@pytest.fixture
def store_url(request, tmp_path):
    """Gives the URL of an empty store, of the kind "sqlite", "redis" or "postgres"."""

    def url(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/runs.db"
        return f"{request.getfixturevalue(f'shared_{kind}').url}?namespace={uuid.uuid4().hex}"

    return url
