import os

import pytest

from tests.conformance.backends import TOKEN, Fake, SelfHosted, Worker
from tests.conformance.shared_crash import report_outcome, shares_a_crash

CLOUDFLARE = ["fake", "workerd"]
SELF_HOSTED = ["sqlite", "redis", "postgres"]

collect_ignore = ["app"]  # once it is vendored for a deploy, it holds other packages' tests


def pytest_generate_tests(metafunc):
    """A test picks its backends by the fixture it asks for, so none is ever skipped."""
    remote = metafunc.config.getoption("--worker-url")
    choices = {
        "backend": ["url"] if remote else CLOUDFLARE + SELF_HOSTED,
        "crashable": CLOUDFLARE + SELF_HOSTED,
        "on_cloudflare": ["url"] if remote else CLOUDFLARE,
        "on_local_cloudflare": CLOUDFLARE,
        "self_hosted": SELF_HOSTED,
        "on_workerd": ["workerd"],
    }
    for fixture, names in choices.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize("opener", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    """With --worker-url, only the tests that reach that Worker run."""
    if not config.getoption("--worker-url"):
        return
    if not os.environ.get("FLARESTEP_TOKEN"):
        raise pytest.UsageError("--worker-url needs the Worker's token. Set FLARESTEP_TOKEN.")
    config.hook.pytest_deselected(items=[item for item in items if not _is_remote(item)])
    items[:] = filter(_is_remote, items)


def _is_remote(item):
    return hasattr(item, "callspec") and item.callspec.params.get("opener") == "url"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if shares_a_crash(pyfuncitem):
        report_outcome(pyfuncitem)
        return True


@pytest.fixture
def opener(request, store_url, tmp_path):
    match request.param:
        case "fake":
            return Fake.open()
        case "workerd":
            server = request.getfixturevalue("conformance_worker")
            return Worker.open(server.url, TOKEN, server)
        case "url":
            return Worker.open(request.config.getoption("--worker-url").rstrip("/"), os.environ["FLARESTEP_TOKEN"])
        case kind:
            # A test that kills its worker waits out the lease. The others must not lose theirs to a busy machine.
            return SelfHosted.open(store_url(kind), tmp_path, lease=30 if "backend" in request.fixturenames else 2)


async def _opened(opener):
    async with opener as backend:
        yield backend


backend = pytest.fixture(_opened, name="backend")
crashable = pytest.fixture(_opened, name="crashable")
on_cloudflare = pytest.fixture(_opened, name="on_cloudflare")
on_local_cloudflare = pytest.fixture(_opened, name="on_local_cloudflare")
self_hosted = pytest.fixture(_opened, name="self_hosted")
on_workerd = pytest.fixture(_opened, name="on_workerd")
