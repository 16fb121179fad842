from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from flarestep.client._finding import make_window, read_steps
from flarestep.client._joining import within
from flarestep.client._locate import at_either_id
from flarestep.client._reply import UnconfirmedError
from flarestep.client._streams import StreamItem, control, follow
from flarestep.core.model._answers import Answer, read_answer, write_answer
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import History, RunStatus, State
from flarestep.core.ports import Action, Adapter, make_event
from flarestep.core.values._codec import Codec, UnfitValueError, encode_input
from flarestep.core.values._durations import Duration, to_millis
from flarestep.core.values._errors import InvalidInputError, SendError, WorkflowError, conflict, show
from flarestep.core.values._names import check_event_type, to_instance_id

R = TypeVar("R")
T = TypeVar("T")

_FIRST_POLL_SECONDS = 0.5
_LONGEST_POLL_SECONDS = 10.0
_OUTAGE_PATIENCE_SECONDS = 600.0
_LAST_LOOK_SECONDS = 10.0  # how far past a timeout an answer is still waited for
_CANCEL_CHECK_SECONDS = (0, 0.5, 1, 2, 4)


class AsyncRun(Generic[R]):
    """A handle on one run. Making one costs no request."""

    __slots__ = ("_adapter", "_codec", "created", "id", "workflow")

    def __init__(self, adapter: Adapter, workflow: str, id: str, codec: Codec, *, created: bool = False) -> None:
        self._adapter, self._codec = adapter, codec
        self.workflow, self.id = workflow, id
        self.created = created
        """Whether the request that gave this handle made the run. A resend after a lost reply finds it made."""

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.workflow}>"

    @property
    def _address(self) -> RunAddress:
        return RunAddress(self.workflow, to_instance_id(self.workflow, self.id))

    def _ask(self, request: Callable[[RunAddress], Awaitable[T]]) -> Awaitable[T]:
        return at_either_id(self.workflow, self.id, request)

    async def status(self) -> RunStatus:
        return await self._ask(self._adapter.status)

    async def history(
        self, *, limit: int | None = None, cursor: str | None = None, newest_first: bool = False
    ) -> History:
        """The run's steps so far, and its envelope. With a `limit` it is a page, whose `cursor` leads to the next."""
        return await self._ask(partial(read_steps, self._adapter, make_window(limit, cursor, newest_first)))

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the result. Raises `RunFailedError`, `StepBlockedError`, or `TimeoutError` as the run goes on."""
        status = await self._settled(math.inf if timeout is None else to_millis(timeout, "timeout") / 1000)
        if status.state is not State.COMPLETE:
            raise status.to_error()
        try:
            result: R = self._codec.decode(status.output_json or "null")
        except UnfitValueError as error:
            raise InvalidInputError(
                f"The result of {self._address} does not fit the declared type: {error}. Read status().output."
            ) from None
        return result

    async def _settled(self, seconds: float) -> RunStatus:
        now = asyncio.get_running_loop().time
        last_heard, deadline, interval = now(), now() + seconds, _FIRST_POLL_SECONDS
        while True:
            asked = now()
            pause = hold = max(min(interval, deadline - asked), 0)
            try:
                asking = self._ask(lambda run: self._adapter.status(run, hold))  # noqa: B023
                if seconds == math.inf:
                    status = await asking
                else:
                    async with asyncio.timeout_at(deadline + _LAST_LOOK_SECONDS) as limit:
                        status = await asking
                if status.settled:
                    return status
                last_heard, state = now(), status.state.value
            except TimeoutError:
                if seconds == math.inf or not limit.expired():
                    raise
                state = "out of reach"
            except SendError as error:
                if not error.retryable or now() > last_heard + _OUTAGE_PATIENCE_SECONDS:
                    raise
                pause, state = max(pause, error.retry_after or 0), f"out of reach ({error})"
            if now() >= deadline:
                raise TimeoutError(f"The {self._address} is {state} after {seconds:g} s. It goes on; wait again later.")
            await asyncio.sleep(min(asked + pause, deadline) - now())
            interval = min(interval * 1.5, _LONGEST_POLL_SECONDS)

    async def stream(self, *, after: str | None = None) -> AsyncIterator[StreamItem]:
        """What the run publishes, from the start or `after` an item's cursor, until it has ended and all is read."""
        async for items in follow(self._adapter, self.workflow, self.id, after):
            for item in items:
                yield item

    async def send_event(
        self, type: str, payload: Any = None, *, id: str | None = None, transaction: object = None
    ) -> None:
        """Send an event, which waits for the run if it is early. A run takes an event with a given `id` once.

        With an open `transaction` on the store's database, the event is sent if that commits, and only then.
        """
        event = make_event(encode_input(payload, f'"{check_event_type(type)}" event'), id)
        adapter = await within(self._adapter, transaction)
        await self._ask(lambda run: adapter.send_event(run, type, event))

    async def resolve(self, step: str, answer: Answer, *, attempt: int | None = None) -> None:
        """Tell a blocked step what became of it: `Done(result)`, `NotDone()` to have it run, or `Keep()`.

        With `attempt`, the answer is refused if the step has since been blocked at another.
        """
        if attempt is not None and type(attempt) is not int:
            raise InvalidInputError(f"The attempt is {show(attempt)}. Pass its number, from status().holds.")
        event, status = make_event(write_answer(answer)), await self.status()
        holds = status.holds or ((await self.history()).doubts if status.state is State.RUNNING else ())
        hold = next((hold for hold in holds if hold.step == step), None)
        if hold is None:
            instead = f'It is blocked at "{status.blocked_step}"' if status.blocked_step else f"It is {status.state}"
            raise conflict(f'The {self._address} is not blocked at step "{step}". {instead}.')
        if attempt not in (None, hold.attempt):
            raise conflict(
                f'Step "{step}" of {self._address} is held at attempt {hold.attempt}, not {attempt}, so the answer '
                "was not sent. Look into that attempt before you answer."
            )
        if not hold.blocks:
            raise conflict(f'Step "{step}" of {self._address} cannot be resolved yet. {hold.remedy}')
        if read_answer(event.json)[0] not in hold.answers:
            raise conflict(f'Step "{step}" of {self._address} cannot take {type(answer).__name__}. {hold.remedy}')
        await self._ask(lambda run: self._adapter.send_event(run, hold.event_type, event))

    async def cancel(self) -> None:
        """Stop the run and undo its steps. It may still be undoing when this returns."""
        try:
            await self._control(Action.CANCEL)
        except UnconfirmedError:
            # Sending it again could start a second rollback beside the first, so the run is watched instead.
            if not await self._shows_cancelling():
                raise

    async def _shows_cancelling(self) -> bool:
        with suppress(WorkflowError):
            for seconds in _CANCEL_CHECK_SECONDS:
                await asyncio.sleep(seconds)
                if (state := (await self.status()).state).finished:
                    return state is State.CANCELLED
                if any(step.kind == "undo" for step in (await self.history()).steps):
                    return True
        return False

    async def pause(self) -> None:
        """Hold the run once the steps that are under way have ended."""
        await self._control(Action.PAUSE)

    async def resume(self) -> None:
        await self._control(Action.RESUME)

    async def restart(self, *, repeat_effects: bool = False) -> None:
        """Forget every step and run from the start. Refused once a side effect has begun, unless `repeat_effects`."""
        await self._control(Action.RESTART_REPEATING_EFFECTS if repeat_effects else Action.RESTART)

    async def retry(self) -> None:
        """Run a failed run on from the failure that ended it, keeping its other steps."""
        await self._control(Action.RETRY)

    async def _control(self, action: Action) -> None:
        await self._ask(lambda run: control(self._adapter, run, action))
