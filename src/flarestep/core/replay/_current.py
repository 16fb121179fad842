from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Literal, Protocol, TypeAlias

from flarestep.core.model._envelope import Envelope
from flarestep.core.ports import BlobStore
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._names import digest

Phase: TypeAlias = Literal["step", "recover", "undo"]

# The scope whose workflow code is running, or the step whose body is.
CURRENT: ContextVar[object] = ContextVar("flarestep_current", default=None)


def run_identity(envelope: Envelope) -> tuple[str, ...]:
    """What provider keys and child ids are made from. The salt tells apart runs that share an id."""
    return (envelope.name, envelope.id, envelope.salt) if envelope.salt else (envelope.name, envelope.id)


class Publisher(Protocol):
    async def publish(self, step: CurrentStep, value: Any) -> None: ...


class CurrentStep:
    """What a step body, a `recover` or an `undo` can know about itself."""

    __slots__ = ("_blobs", "_publisher", "attempt", "env", "envelope", "has_published", "name", "phase")

    def __init__(
        self,
        envelope: Envelope,
        name: str,
        attempt: int,
        phase: Phase,
        env: Any = None,
        blobs: BlobStore | None = None,
        publisher: Publisher | None = None,
    ) -> None:
        self.envelope = envelope
        self.env = env
        """The same object as `ctx.env`."""
        self._blobs = blobs
        self._publisher = publisher
        self.name = name
        """The step's identity: its scope path, its name and, from the second use, a count."""
        self.attempt = attempt
        self.phase = phase
        self.has_published = False

    async def publish(self, value: Any) -> None:
        """Add an item to the run's stream, marked with this step and attempt. It is sent in the background."""
        if self._publisher is not None:
            self.has_published = True
            await self._publisher.publish(self, value)

    @property
    def run_id(self) -> str:
        return self.envelope.run_id

    @property
    def idempotency_key(self) -> str:
        """A key for the provider: the same for every attempt and for `recover`, and another one for `undo`."""
        purpose = "undo" if self.phase == "undo" else "step"
        return digest(purpose, *run_identity(self.envelope), self.name)


def current_step() -> CurrentStep:
    """The step whose body is running."""
    current = CURRENT.get()
    if not isinstance(current, CurrentStep):
        raise InvalidInputError(
            "current_step() was called outside a step. Call it inside a function passed to ctx.step."
        )
    return current
