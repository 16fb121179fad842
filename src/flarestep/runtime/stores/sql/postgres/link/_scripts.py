"""A script is a generator that yields whole transactions, each of one round trip, and gets their results.

It holds no lock between them and never blocks, so an event loop can drive it as well as a thread.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, TypeAlias

from flarestep.runtime.stores.sql.postgres.link._dialect import Query, Result

Request: TypeAlias = tuple[Sequence[Query], Collection[str]]
"""Statements, and the topics that other processes are to hear after their commit, whatever they did."""
Script: TypeAlias = Generator[Request, list[Result], list[Any]]
"""Returns an answer for each call. A `RefusedError` is thrown into it."""

UNDECIDED: Any = object()
"""The answer to a call that the script has left to the shared transition."""


class Batch:
    """What a script knows of its store, and what it has to tell."""

    __slots__ = ("fixed_time", "namespace", "server_time", "topics")

    def __init__(self, namespace: str, fixed_time: int | None) -> None:
        self.namespace, self.fixed_time = namespace, fixed_time
        self.topics: list[str] = []
        self.server_time: int | None = None


Author: TypeAlias = Callable[[Batch, Sequence[Any]], Script]
"""Writes the script for the arguments of some calls."""
