"""Samples, their checks and their medians. The peers' environment loads this too, so it needs no package."""

import statistics
import time
from collections.abc import Awaitable, Iterable, Mapping
from typing import TypeAlias

Figures: TypeAlias = dict[str, float]


class WrongResultError(Exception):
    """The work was not done right, so its time means nothing."""


def check(got: object, expected: object, what: str) -> None:
    if got != expected:
        raise WrongResultError(f"{what} gave {got!r:.200}, not {expected!r:.200}")


async def timed(work: Awaitable[object], expected: object, what: str) -> float:
    """The seconds that `work` takes to give the expected result. It must not have started yet."""
    began = time.perf_counter()
    got = await work
    seconds = time.perf_counter() - began
    check(got, expected, what)
    return seconds


def medians(samples: Iterable[Mapping[str, float]]) -> Figures:
    rounds = list(samples)
    return {name: statistics.median(sample[name] for sample in rounds) for name in rounds[0]}
