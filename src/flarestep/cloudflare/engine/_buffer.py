"""The events that the engine holds for waits which have not begun. They are lost when an instance ends or restarts.

So an instance whose run may go on takes them out first. The engine does not say when its buffer is empty. The instance
therefore sends itself an *end mark* of each type, and waits for events of that type until the mark comes.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from flarestep.client.cloudflare._closing import is_unread, unread_name
from flarestep.client.cloudflare._instances import event_payload
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._calls import Calls
from flarestep.core.define._awaited import awaited_types, computes_a_type
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import RunAddress
from flarestep.core.ports import Delivery, Event, HeldEvent
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._durations import SECOND
from flarestep.core.values._json import dumps
from flarestep.core.values._names import to_cloudflare_name

_END_MARK = "flarestep's end mark"  # no JSON, so that no wait of the workflow's could take it for an event
_PATIENCE = 10 * SECOND  # for an end mark that is lost

Wait = Callable[[str, str, int], asyncio.Future[Delivery | None]]


class Buffer:
    def __init__(self, calls: Calls, wait: Wait) -> None:
        """`wait` takes a name, a type as Cloudflare spells it, and a timeout."""
        self._calls, self._journal, self._wait = calls, calls.journal, wait
        self._taken_out: dict[str, Delivery] = {}
        self._unused: dict[str, deque[str]] = {}
        self._given: dict[str, str] = {}
        self.is_loaded = False

    async def load(self) -> None:
        """Before a replay: fetch the events that earlier executions took out."""
        waits = [each for each in self._journal.begun.values() if each.kind == "wait"]
        self._given |= {each.name: each.source for each in waits if each.source is not None}
        self._unused, used, self.is_loaded = {}, set(self._given.values()), True
        ended = [each for each in waits if is_unread(each.name) and each.done and not each.timed_out]
        answers = [self._wait(each.name, each.event_type, _PATIENCE) for each in ended]
        await until_answered(self._calls, *(f"wait:{each.name}" for each in ended))
        for wait, answer in zip(ended, answers, strict=True):
            if answer.done() and (delivery := answer.result()) is not None:
                self._keep(wait.name, wait.event_type, delivery, is_used=wait.name in used)

    def _keep(self, name: str, event_type: str, delivery: Delivery, *, is_used: bool = False) -> None:
        if delivery.event.json != _END_MARK:
            self._taken_out[name] = delivery
            if not is_used:
                self._unused.setdefault(event_type, deque()).append(name)

    def source_for(self, wait: str, event_type: str) -> str | None:
        """The wait that took out the event which this one gets. Those events are older than any that the engine has."""
        if wait not in self._given and self._unused.get(event_type) and f"wait:{wait}" not in self._journal.begun:
            self._given[wait] = self._unused[event_type].popleft()
        return self._given.get(wait)

    def delivery_of(self, source: str) -> Delivery | None:
        """None if the engine would not give it again, which it does only to an execution that is being stopped."""
        return self._taken_out.get(source)

    def unused(self, types: Iterable[str]) -> list[HeldEvent]:
        spelled = {to_cloudflare_name(each): each for each in types}
        return [
            HeldEvent(spelled.get(event_type, event_type), self._taken_out[name])
            for event_type, names in self._unused.items()
            for name in names
        ]

    async def drain(self, types: Iterable[str], has_room: Callable[[], bool] = lambda: True) -> bool:
        """Take out every event of these types. False if it had to stop for want of steps."""
        earlier = [each for each in self._journal.begun.values() if each.kind == "wait" and is_unread(each.name)]
        left_open = {each.event_type: each.name for each in earlier if not each.done}
        number = len(earlier)
        for event_type in dict.fromkeys([*left_open, *sorted(map(to_cloudflare_name, types))]):
            mark = Event(os.urandom(8).hex(), _END_MARK)
            with suppress(platform.PlatformError):
                await send_to_itself(self._calls, event_type, mark)
            while True:
                if (name := left_open.pop(event_type, None)) is None:
                    if not has_room():
                        return False
                    name = unread_name(number := number + 1)
                delivery = await self._wait(name, event_type, _PATIENCE)
                if delivery is None or delivery.event == mark:
                    break
                self._keep(name, event_type, delivery)
        return True


def types_named_by(workflow: Workflow[Any, Any] | None, run: RunAddress) -> set[str]:
    if workflow is not None and computes_a_type(workflow):
        LOGGER.warning(
            "The code of %s computes an event type. If Cloudflare is holding an event of a type that the run has not "
            "waited for yet, it will drop it. Send it again once the run has been retried or has continued as new.",
            run,
        )
    return set() if workflow is None else awaited_types(workflow)


async def until_answered(calls: Calls, *call_ids: str) -> None:
    """With a value or with an error, of which a replay is never told."""
    if pending := [answer for call_id in call_ids if (answer := calls.asked.get(call_id)) is not None]:
        await asyncio.wait(pending)


def send_to_itself(calls: Calls, event_type: str, event: Event) -> Any:
    text = f'{{"type":{dumps(event_type)},"payload":{event_payload(event)}}}'
    return calls.journal.instance.sendEvent(platform.parse_json(text))
