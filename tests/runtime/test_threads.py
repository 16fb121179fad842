import asyncio
import threading
from contextlib import closing

import pytest

from flarestep.runtime.process._threads import Threads


@pytest.fixture
def threads():
    with closing(Threads()) as threads:
        yield threads


async def test_bodies_that_end_just_as_the_loop_stops_waiting_are_each_heard_once(threads):
    def spin(turns):
        return sum(range(turns))

    for turns in range(0, 60_000, 200):
        threads._body_seconds = 0
        assert await threads.run_step(lambda: spin(turns)) == turns * (turns - 1) // 2  # noqa: B023


async def test_a_slow_body_leaves_the_loop_free_and_its_error_arrives(threads):
    gate = threading.Event()

    def body():
        gate.wait()
        raise ValueError("late")

    outcomes = [threads.run_step(body) for _ in range(20)]
    assert not any(outcome.done() for outcome in outcomes)
    gate.set()
    assert [str(error) for error in await asyncio.gather(*outcomes, return_exceptions=True)] == ["late"] * 20
