"""The JavaScript `step` object of one execution, as Cloudflare's local engine was seen to behave."""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from flarestep.cloudflare._cpython import PlatformError
from flarestep.testing.fake import _limits as limits
from flarestep.testing.fake._clock import FakeClock


@dataclass
class Slot:
    """What the engine stores for one step, sleep or wait."""

    name: str
    done: bool = False
    value: Any = None
    error: PlatformError | None = None
    attempts: int = 0
    due: int | None = None
    config: dict[str, Any] | None = None
    has_rollback: bool = False


class Shared(Protocol):
    """What the executions of one instance share."""

    clock: FakeClock
    max_steps: int
    slots: dict[str, Slot]
    rollbacks: dict[str, Any]
    is_collecting_rollbacks: bool
    is_rolling_back: bool

    @property
    def events(self) -> Mapping[str, deque[dict[str, Any]]]: ...

    @property
    def is_running_a_step(self) -> bool: ...

    def log(self, type: str, **facts: Any) -> None: ...

    def next_event(self) -> asyncio.Future[None]: ...

    def running_a_step(self) -> AbstractContextManager[None]: ...

    async def pause_if_asked(self, step: FakeStep) -> None: ...


class FakeStep:
    def __init__(self, instance: Shared) -> None:
        self._instance, self._clock = instance, instance.clock
        self._counts: Counter[str] = Counter()
        self.now = instance.clock.now
        self.aborted: asyncio.Future[PlatformError] = asyncio.get_running_loop().create_future()
        self.tasks: set[asyncio.Task[Any]] = set()

    @property
    def _collecting(self) -> bool:
        """The phase is the instance's, so a live execution gets the same answers as the replay that collects."""
        return self._instance.is_collecting_rollbacks

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._clock.note_move()
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        task.add_done_callback(lambda _: self._clock.note_move())
        return task

    def _slot(self, kind: str, name: str, variant: object = "") -> tuple[str, Slot]:
        """A repeated name is a new occurrence."""
        family = f"{kind}:{variant}:{name}"
        self._counts[family] += 1
        key = f"{family}-{self._counts[family]}"
        return key, self._instance.slots.get(key) or Slot(f"{name}-{self._counts[family]}")

    async def _until(self, due: int, *others: asyncio.Future[Any]) -> None:
        timer = self._clock.at(due)
        try:
            signals: list[asyncio.Future[Any]] = [timer, self.aborted, *others]
            await asyncio.wait(signals, return_when=asyncio.FIRST_COMPLETED)
        finally:
            timer.cancel()
        if self.aborted.done():
            raise self.aborted.result()

    async def pause(self, millis: int) -> None:
        """The library's own wait, on the fake's clock. Inside a rollback handler it does not count as work."""
        with self._clock.working(-1 if self._instance.is_running_a_step else 0):
            await self._clock.at(self.now() + millis)

    async def wait_at_most(self, work: asyncio.Future[Any], millis: int) -> None:
        """The library's wait for a body that may outlast an attempt."""
        await self._clock.wait_at_most(work, millis)

    def do(self, name: str, config: dict[str, Any], body: Callable[..., Any], options: Any = None) -> asyncio.Task[Any]:
        return self._start(self._do(name, *self._slot("do", name), config, body, options))

    async def _do(
        self,
        name: str,
        key: str,
        slot: Slot,
        config: dict[str, Any],
        body: Callable[..., Any],
        options: Any,
    ) -> Any:
        instance = self._instance
        if instance.is_rolling_back:
            raise limits.fatal("Cannot execute steps during rollback phase")
        # As documented, the limit is on the instance. The local engine counts only the calls of one execution.
        is_at_limit = key not in instance.slots and len(instance.slots) >= instance.max_steps
        if is_at_limit and sum(each.startswith("do:") for each in instance.slots) >= instance.max_steps:
            raise limits.fatal(f"The limit of {instance.max_steps} steps has been reached.")
        limits.check_step_name(name)
        limits.check_config(name, config)
        if options is not None:
            limits.check_config(name, options["rollbackConfig"])
            instance.rollbacks.setdefault(key, options)
        if not slot.done and slot.error is None:
            if self._collecting:
                return None
            await instance.pause_if_asked(self)
            slot.has_rollback = slot.has_rollback or options is not None
            await self.attempt_until_done("", key, slot, config, lambda attempt: body({"attempt": attempt}))
            await instance.pause_if_asked(self)
        if slot.error is not None:
            raise slot.error
        return slot.value

    async def attempt_until_done(
        self, prefix: str, key: str, slot: Slot, config: dict[str, Any], call: Callable[[int], Any]
    ) -> None:
        instance = self._instance
        if key not in instance.slots:
            instance.slots[key] = slot
            instance.log(f"{prefix}step_started", stepName=slot.name, config={"timeout": config["timeout"]})
        slot.config = slot.config or config  # the first one holds
        while True:
            if slot.due is not None:
                await self._until(slot.due)
            slot.attempts, slot.due = slot.attempts + 1, None  # stored before the body starts
            instance.log(f"{prefix}attempt_started", stepName=slot.name, attempt=slot.attempts)
            try:
                slot.value, slot.done = await self._attempt(slot, call), True
            except PlatformError as error:
                facts = {"stepName": slot.name, "error": {"name": error.name, "message": error.message}}
                instance.log(f"{prefix}attempt_errored", attempt=slot.attempts, **facts)
                is_final = error.name == "NonRetryableError"
                if is_final or slot.attempts > slot.config["retries"]["limit"]:
                    instance.log(f"{prefix}step_errored", **facts)
                    slot.error = None if is_final else error  # a NonRetryableError is not stored
                    raise
                if callable(delay := config["retries"]["delay"]) and prefix:
                    raise PlatformError("NonRetryableDelayError", "The delay function has been disposed") from None
                slot.due = self.now() + (delay(facts) if callable(delay) else delay)
            else:
                instance.log(f"{prefix}attempt_completed", stepName=slot.name, attempt=slot.attempts)
                return instance.log(f"{prefix}step_completed", stepName=slot.name, output=slot.value)

    async def _attempt(self, slot: Slot, call: Callable[[int], Any]) -> Any:
        assert slot.config is not None
        with self._instance.running_a_step():
            if inspect.isawaitable(value := call(slot.attempts)):
                try:
                    value = await asyncio.wait_for(value, slot.config["timeout"] / 1000)
                except TimeoutError:
                    raise _timeout(slot.config["timeout"]) from None
        if limits.size_of(value) > limits.MIB:
            raise PlatformError("WorkflowInternalError", f"Step {slot.name} output is too large.")
        return value

    def sleep(self, name: str, millis: int) -> asyncio.Task[None]:
        # The duration is part of a sleep's key, so another duration on replay is another sleep.
        return self._start(self._sleep(*self._slot("sleep", name, millis), millis))

    def sleepUntil(self, name: str, epoch_millis: int) -> asyncio.Task[None]:
        return self.sleep(name, epoch_millis - self.now())

    async def _sleep(self, key: str, slot: Slot, millis: int) -> None:
        if self._collecting or slot.done:
            return
        if millis < 0:
            raise PlatformError("Error", "You can't sleep until a time in the past, time-traveler")
        if millis > limits.YEAR_MILLIS:
            raise limits.fatal("A sleep can last 365 days at most")
        if slot.due is None:
            slot.due, self._instance.slots[key] = self.now() + millis, slot
            self._instance.log("sleep_started", stepName=slot.name, durationMs=millis)
        await self._until(slot.due)
        slot.done = True
        self._instance.log("sleep_completed", stepName=slot.name)

    def waitForEvent(self, name: str, options: dict[str, Any]) -> asyncio.Task[Any]:
        return self._start(self._wait(*self._slot("wait", name), options["type"], options["timeout"]))

    async def _wait(self, key: str, slot: Slot, event_type: str, timeout: int) -> Any:
        instance = self._instance
        if instance.is_rolling_back:
            raise limits.fatal("Cannot execute steps during rollback phase")
        if self._collecting or slot.done:
            return slot.value
        limits.check_event_type(event_type)
        if not 1000 <= timeout <= limits.YEAR_MILLIS:
            raise limits.fatal("A wait lasts from 1 second to 365 days")
        if key not in instance.slots:
            instance.slots[key] = slot
            instance.log("wait_started", stepName=slot.name, eventType=event_type)
        slot.due = self.now() + timeout if slot.due is None else slot.due
        while slot.error is None and not instance.events[event_type]:
            if self.now() >= slot.due:
                slot.error = _timeout(timeout)
                instance.log("wait_timed_out", stepName=slot.name)
            else:
                await self._until(slot.due, instance.next_event())
        if slot.error is not None:
            raise slot.error
        slot.value, slot.done = instance.events[event_type].popleft(), True
        instance.log("wait_completed", stepName=slot.name)
        return slot.value


def _timeout(millis: int) -> PlatformError:
    return PlatformError("WorkflowTimeoutError", f"Execution timed out after {millis}ms")
