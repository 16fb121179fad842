"""One instance of the fake engine, with the methods of Cloudflare's instance handle."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flarestep.cloudflare._cpython import PlatformError
from flarestep.core.model._params import read_params
from flarestep.core.values._durations import to_iso
from flarestep.core.values._errors import InvalidInputError
from flarestep.testing.fake import _limits as limits
from flarestep.testing.fake._clock import FakeClock
from flarestep.testing.fake._step import FakeStep, Slot

_FINISHED = ("complete", "errored", "terminated")
_ABORTS = {f"Aborting engine: User called {verb}" for verb in ("pause", "restart", "terminate")}


class FakeInstance:
    def __init__(
        self,
        id: str,
        params: Any,
        run: Callable[[Any, FakeStep], Awaitable[Any]],
        clock: FakeClock,
        max_steps: int,
        workflow: str = "",
        *,
        queued: bool = False,
    ) -> None:
        self.id, self.clock, self.max_steps, self._run = id, clock, max_steps, run
        self._event = {"payload": params, "instanceId": id, "timestamp": to_iso(clock.now()), "workflowName": workflow}
        self._news: asyncio.Future[None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._steps: list[FakeStep] = []
        self._queue()
        if not queued:
            self.start()

    def _queue(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.events: defaultdict[str, deque[dict[str, Any]]] = defaultdict(deque)
        self.history: list[dict[str, Any]] = []
        self.ended_at: int | None = None
        self._facts: dict[str, Any] = {"status": "queued", "output": None, "error": None}
        self._paused_at = self._steps_running = 0
        self.rollbacks: dict[str, Any] = {}
        self.is_collecting_rollbacks = self.is_rolling_back = False
        self.log("workflow_queued")

    def start(self) -> None:
        if self._facts["status"] == "queued":
            self.log("workflow_started", params=self._event["payload"])
            self._execute()

    def log(self, type: str, **facts: Any) -> None:
        self.history.append({"type": type, "timestamp": self.clock.now(), **facts})
        self._announce()

    def _announce(self) -> None:
        self.clock.note_move()
        if self._news is not None:
            self._news.set_result(None)
            self._news = None

    def next_event(self) -> asyncio.Future[None]:
        """Done when an event arrives or the log grows."""
        self._news = self._news or asyncio.get_running_loop().create_future()
        return self._news

    @property
    def origin(self) -> str | None:
        """The id of the run that it is a generation of, if the coordinator started it."""
        with suppress(InvalidInputError):
            return read_params(self._event["payload"], self.id, self.clock.now()).origin
        return None

    @property
    def is_finished(self) -> bool:
        return self._facts["status"] in _FINISHED

    def _set_status(self, status: str, logged: str, **facts: Any) -> None:
        self._facts |= {"status": status, **facts}
        self.ended_at = self.clock.now() if self.is_finished else None
        self.log(f"workflow_{logged}", **facts)

    def _spawn(self, work: Any) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _new_step(self) -> FakeStep:
        self._steps = [step for step in self._steps if step.tasks or not step.aborted.done()]
        self._steps.append(FakeStep(self))
        return self._steps[-1]

    def _execute(self) -> None:
        self.rollbacks = {}
        self.is_collecting_rollbacks = self.is_rolling_back = False
        self._set_status("running", "running")
        self._spawn(self._run_to_end(self._new_step()))

    async def _run_to_end(self, step: FakeStep) -> None:
        try:
            output = await self._run(self._event, step)
        except Exception as error:
            name, message = (
                (error.name, error.message) if isinstance(error, PlatformError) else ("PythonError", repr(error))
            )
            if message not in _ABORTS:
                await self._roll_back()
                self._set_status("errored", "errored", error={"name": name, "message": message})
        else:
            self._set_status("complete", "completed", output=output)
        if self.is_finished:
            for task in step.tasks:
                task.cancel()

    async def _roll_back(self) -> None:
        if not (eligible := [(key, slot) for key, slot in reversed(self.slots.items()) if self._awaits_undo(key)]):
            return
        self.log("rollback_started")
        step = self._new_step()
        for key, slot in eligible:
            if (options := self.rollbacks.get(key)) is None:
                self.log("rollback_step_errored", stepName=slot.name, error={"name": "RollbackMissing", "message": ""})
                return
            undo = self.slots.get(f"rollback:{key}") or Slot(slot.name)
            try:
                call = lambda _attempt: options["rollback"]({"output": slot.value})  # noqa: B023, E731
                await step.attempt_until_done("rollback_", f"rollback:{key}", undo, options["rollbackConfig"], call)
            except PlatformError:
                return

    def _awaits_undo(self, key: str) -> bool:
        undo = self.slots.get(f"rollback:{key}")
        return self.slots[key].has_rollback and not (undo is not None and undo.done)

    @property
    def is_running_a_step(self) -> bool:
        return self._steps_running > 0

    @contextmanager
    def running_a_step(self) -> Iterator[None]:
        self._steps_running += 1
        try:
            with self.clock.working():
                yield
        finally:
            self._steps_running = max(self._steps_running - 1, 0)
            asyncio.get_running_loop().call_soon(self._pause_when_idle)

    def _pause_when_idle(self) -> None:
        if self._facts["status"] == "waitingForPause" and not self._steps_running:
            self._paused_at = self.clock.now()
            self._set_status("paused", "paused")
            self._abort("pause")

    async def pause_if_asked(self, step: FakeStep) -> None:
        self._pause_when_idle()
        while self._facts["status"] == "waitingForPause":
            await asyncio.wait([self.next_event()])
        if step.aborted.done():
            raise step.aborted.result()

    def _abort(self, verb: str) -> None:
        for step in self._steps:
            if not step.aborted.done():
                step.aborted.set_result(PlatformError("Error", f"Aborting engine: User called {verb}"))

    async def stop(self) -> None:
        """End every task at once, keeping what is stored."""
        self._abort("terminate")
        tasks = {*self._tasks, *(task for step in self._steps for task in step.tasks)} - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        # Shielded, since one of them may be stopping the instance too, and so waiting for this task.
        await asyncio.shield(asyncio.gather(*tasks, return_exceptions=True))
        self.rollbacks = {}

    async def crash(self) -> None:
        await self.stop()
        if self._facts["status"] == "running":
            self._execute()

    async def status(self) -> dict[str, Any]:
        return dict(self._facts)

    async def pause(self) -> None:
        if self._facts["status"] == "running":
            self._set_status("waitingForPause", "waiting_for_pause")
            self._pause_when_idle()

    async def resume(self) -> None:
        if self._facts["status"] == "waitingForPause":
            self._set_status("running", "running")
        elif self._facts["status"] == "paused":
            for slot in self.slots.values():
                if slot.due is not None:
                    slot.due += self.clock.now() - self._paused_at
            self._execute()

    async def terminate(self, options: dict[str, Any] | None = None) -> None:
        if self.is_finished:
            raise limits.binding_error(
                "instance.cannot_terminate", "Cannot terminate instance since its on a finite state"
            )
        await asyncio.wait([terminating := self._spawn(self._terminate(bool(options and options.get("rollback"))))])
        if not (terminating.cancelled() and self.is_finished):  # or else another terminate has done the job
            terminating.result()

    async def _terminate(self, rollback: bool) -> None:
        if rollback:
            if not self.rollbacks and any(slot.has_rollback for slot in self.slots.values()):
                self.is_collecting_rollbacks = True
                with suppress(PlatformError):
                    await self._run(self._event, self._new_step())
                self.is_collecting_rollbacks = False
            self.is_rolling_back = True
            await self._roll_back()
        self._set_status("terminated", "terminated")
        await self.stop()

    async def restart(self, options: dict[str, Any] | None = None) -> None:
        erased = self._keys_from(**options["from"]) if options and "from" in options else None
        await self.stop()
        slots, history = self.slots, self.history
        self._queue()
        if erased is None:
            return self.start()
        names = {slots.pop(key).name for key in erased}
        self.slots = slots
        self.history = history[:2] + [each for each in history if "stepName" in each and each["stepName"] not in names]
        for key, slot in slots.items():  # with its timer gone, a sleep ends when next asked for, and a wait begins anew
            slot.due = self.clock.now() if key.startswith("sleep:") else None
        return self._execute()

    def _keys_from(self, name: str, type: str = "do", count: int = 1) -> list[str]:
        """Those of a step and of all that began after it. Undos stay, though their steps may not."""
        keys = [key for key in self.slots if not key.startswith("rollback:")]
        for place, key in enumerate(keys):
            if key.startswith(type.removesuffix("ForEvent")) and self.slots[key].name == f"{name}-{count}":
                return keys[place:]
        raise limits.binding_error("instance.cannot_restart", f'Step "{name}" not found in execution history')

    async def sendEvent(self, event: dict[str, Any]) -> None:
        limits.check_event_type(event["type"])
        limits.check_message_size(event.get("payload"))
        if self.is_finished:
            raise limits.binding_error("instance.in_finite_state", "The instance has finished")
        self.events[event["type"]].append({**event, "timestamp": to_iso(self.clock.now())})
        self._announce()

    send_event = sendEvent

    async def subscribe(self, options: dict[str, Any] | None = None) -> _Subscription:
        self.clock.note_move()
        return _Subscription(self, **(options or {}))


class _Subscription:
    def __init__(self, instance: FakeInstance, filter: list[str] | None = None, cursor: int = 0) -> None:
        self._instance, self._types, self._read = instance, filter, cursor
        self._disposed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def next(self) -> dict[str, Any]:
        history = self._instance.history
        if self._read < len(history):
            self._instance.clock.note_move()
        while not self._disposed.done():
            while self._read < len(history):
                self._read += 1
                if self._types is None or history[self._read - 1]["type"] in self._types:
                    return {"done": False, "value": {"eventId": self._read, **history[self._read - 1]}}
            if self._instance.is_finished:
                break
            await asyncio.wait([self._instance.next_event(), self._disposed], return_when=asyncio.FIRST_COMPLETED)
        return {"done": True}

    def dispose(self) -> None:
        self._disposed.set_result(None)
