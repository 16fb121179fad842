"""The pytest plugin. It loads in every run of pytest, so the kit is imported only when a fixture asks for it."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pytest

from flarestep import testing
from flarestep.testing.fake._workers_import import stand_in_for_workers

if TYPE_CHECKING:
    from flarestep.testing import AsyncSandbox, RecordingAdapter, Sandbox

_SANDBOXES = pytest.StashKey["list[Sandbox | AsyncSandbox]"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    stand_in_for_workers()  # now, since a conftest may import the Worker's modules
    parser.getgroup("flarestep").addoption(
        "--flarestep-replay", action="store_true", help="make every sandbox replay its runs after each step"
    )


def pytest_configure(config: pytest.Config) -> None:
    options = "env=, start=, always_replay=, max_steps=, blobs=, database="
    config.addinivalue_line("markers", f"flarestep({options}): set up the test's sandbox")


@pytest.hookimpl(hookwrapper=True)  # the newer `wrapper=` would stop an older pytest from starting at all
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    # Here and not in the fixtures' teardown, where an unused mock would be an error beside a test that passed.
    __tracebackhide__ = True
    outcome = yield
    for each in item.stash.get(_SANDBOXES, []):
        try:
            each.verify(outcome.exception)
        except AssertionError as error:
            outcome.force_exception(error)


def _options(request: pytest.FixtureRequest) -> dict[str, Any]:
    options = {"always_replay": request.config.getoption("flarestep_replay")}
    for marker in reversed(list(request.node.iter_markers("flarestep"))):
        if marker.args:
            raise pytest.UsageError("pytest.mark.flarestep takes options by name, such as always_replay=True.")
        options |= marker.kwargs
    return options


@pytest.fixture
def sandbox(request: pytest.FixtureRequest) -> Iterator[Sandbox]:
    """A flarestep client with a store, a worker and a virtual clock of its own."""
    with closing(testing.Sandbox(**_options(request))) as made:
        request.node.stash.setdefault(_SANDBOXES, []).append(made)
        yield made


@pytest.fixture
def async_sandbox(request: pytest.FixtureRequest) -> Iterator[AsyncSandbox]:
    """`sandbox` for an async test, on whose event loop it runs the workflows."""
    import asyncio

    made = testing.AsyncSandbox(**_options(request))
    request.node.stash.setdefault(_SANDBOXES, []).append(made)
    yield made
    # Not an async fixture, which would depend on one async plugin. Between calls nothing is tied to a loop.
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(made.aclose())


@pytest.fixture
def recorder() -> RecordingAdapter:
    """A flarestep adapter that keeps what a producer sends. Use it as `Client(recorder)`."""
    return testing.RecordingAdapter()
