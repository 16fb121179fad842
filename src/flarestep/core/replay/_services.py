import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flarestep.core.ports import Adapter, BlobStore
from flarestep.core.replay._interceptor import Interceptor
from flarestep.core.replay.tasks._deadlines import Deadlines
from flarestep.core.sharing._port import Coordinator, coordinator_of
from flarestep.core.values._json import MAX_VALUE_BYTES


@dataclass(frozen=True, slots=True)
class Services:
    """What a backend lends to its runs, beside the engine."""

    adapter: Adapter
    env: Any = None
    blobs: BlobStore | None = None
    run_in_thread: Callable[[Callable[[], Any]], asyncio.Future[Any]] | None = None
    """Runs a sync body. Where there are no threads, the body runs in place."""
    deadlines: Deadlines | None = None
    """One timer for every run, where they share an event loop."""
    wakes_runs: bool = False
    """Whether a run is sure to be woken when its child ends, or when other code could unblock it. If not, it checks."""
    has_database: bool = False
    """Whether the engine can commit a step's record together with the step's own writes."""
    build: str = ""
    """Stands for the deployed code, if that is known."""
    is_crash: Callable[[BaseException], bool] = lambda _: False
    """Knows the errors by which the platform stops whatever Python is running. They are not the workflow's."""
    interceptor: Interceptor | None = None
    is_traced: bool = True
    """False where a run is only being checked, so that it leaves no trace and waits at no limit."""
    is_encrypted: bool = False
    """If so, the text of an error is kept out of the log too."""
    digest_key: str = field(default="", repr=False)
    """An encrypted run's own secret, for the digests of its data that are stored in clear."""
    max_value_bytes: int = MAX_VALUE_BYTES
    """Of a record's value, a result, and the state of a next generation."""

    @property
    def coordinator(self) -> Coordinator | None:
        """None in a Worker that lacks the class, where `Replay.coordinator_for` blocks the run."""
        return coordinator_of(self.adapter)
