from asyncio import Future, get_running_loop
from collections.abc import Callable
from typing import Any

from flarestep.core.ports import Delivery, Engine, StepCall
from flarestep.core.values._codec import PLAIN, Codec
from flarestep.core.values._errors import check_count


def check_max_steps(max_steps: int | None) -> int | None:
    if max_steps is not None:
        check_count(max_steps, "max_steps")
    return max_steps


class LimitedEngine:
    """Counts steps as Cloudflare's limit does, and starts none beyond it."""

    def __init__(self, engine: Engine, *, max_steps: int, on_excess: Callable[[str], None]) -> None:
        self._engine, self._max_steps, self._on_excess = engine, max_steps, on_excess
        self._taken = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def steps_left(self) -> int:
        return self._max_steps - self._taken

    def do(self, call: StepCall) -> Future[str]:
        fits = self._take(call.name, 2 if call.claim else 1)
        return self._engine.do(call) if fits else get_running_loop().create_future()

    def wait_for_event(
        self, name: str, event_type: str, timeout_millis: int, codec: Codec = PLAIN
    ) -> Future[Delivery | None]:
        if not self._take(name, 1):
            return get_running_loop().create_future()
        return self._engine.wait_for_event(name, event_type, timeout_millis, codec)

    def _take(self, name: str, steps: int) -> bool:
        self._taken += steps
        if self._taken > self._max_steps:
            self._on_excess(name)
        return self._taken <= self._max_steps
