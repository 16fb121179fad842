"""The code that a worker executes, and one run's execution of it."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from flarestep.core._execution import Execution
from flarestep.core.define._registry import Registry
from flarestep.core.model._envelope import Envelope
from flarestep.core.ports import Engine
from flarestep.core.replay._interceptor import Outcome
from flarestep.core.replay._services import Services
from flarestep.core.replay.tasks._tasks import Tasks
from flarestep.runtime.execution._engine import StoreEngine


@dataclass(frozen=True)
class Deployment:
    registry: Registry
    services: Services

    @property
    def build(self) -> str:
        """Names this code. A run that one build has blocked is tried again by another."""
        return self.services.build

    def prepare(self, envelope: Envelope, engine: Engine, tasks: Tasks) -> Execution:
        return Execution(self.registry, envelope, engine, self.services, tasks)


class LiveRun(NamedTuple):
    """All that a run has in memory while its workflow's code is under way."""

    build: str
    envelope_bytes: int
    engine: StoreEngine
    tasks: Tasks
    execution: Execution
    workflow: asyncio.Task[Outcome]

    def is_parked(self, mark: int) -> bool:
        """Whether nothing has moved since `tasks.rest()` gave this mark."""
        return self.tasks.is_still_since(mark)

    def discard(self) -> None:
        self.engine.cancel_work(everything=True)
        self.execution.seal()
        self.engine.undos.clear()  # or they and the engine would keep each other, and the run's values, in memory
