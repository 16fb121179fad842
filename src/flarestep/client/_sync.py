"""The blocking client. It has no logic of its own: it drives the async one on a loop in a background thread."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from flarestep.client._async_client import (
    AsyncClient,
    BatchOptions,
    DispatchOptions,
    ListOptions,
    SendOptions,
    Target,
    list_payloads,
)
from flarestep.client._async_run import AsyncRun
from flarestep.client._joining import Tether, tethered
from flarestep.client._streams import StreamItem, follow
from flarestep.client.bulk._blocking import BulkMethods
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._answers import Answer
from flarestep.core.model._status import History, RunPage, RunStatus
from flarestep.core.ports import Adapter
from flarestep.core.values._durations import Duration
from flarestep.core.values._errors import InvalidInputError, SendError

if TYPE_CHECKING:
    from flarestep.core.model.finding._overview import Counts, Overview

P = TypeVar("P")
R = TypeVar("R")
T = TypeVar("T")

_CLOSED = "The client is closed. Use its runs inside the `with` block, or open another."


class _Portal:
    """An async client and the thread that it lives on, in one process."""

    def __init__(self, client: AsyncClient) -> None:
        self.client, self.pid = client, os.getpid()
        self._is_closed, self._lock = False, threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="flarestep-client", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._loop.run_forever()
        for task in (tasks := asyncio.all_tasks(self._loop)):
            task.cancel()
        self._loop.run_until_complete(self._wind_up(tasks))
        self._loop.close()

    async def _wind_up(self, tasks: set[asyncio.Task[Any]]) -> None:
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.client.aclose()

    def run(self, request: Callable[[AsyncClient], Coroutine[Any, Any, T]], tether: Tether | None = None) -> T:
        if threading.current_thread() is self._thread:
            raise InvalidInputError("A function passed to the client called it, which would hang. Call it beforehand.")
        with self._lock:  # work handed to a loop that has stopped would never be answered
            if self._is_closed:
                raise InvalidInputError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(request(self.client), self._loop)
        try:
            if tether is not None:
                tether.serve_until(future)
            return future.result()
        except CancelledError:
            raise InvalidInputError(f"{_CLOSED} The request that was under way may have arrived.") from None
        finally:
            future.cancel()  # on Ctrl-C

    def close(self) -> None:
        if self.pid == os.getpid():
            with self._lock:
                self._is_closed = True
                # A turn later, so that work handed over just now has become a task, which winding up can cancel.
                self._loop.call_soon_threadsafe(self._loop.call_soon, self._loop.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join()


# Never collected: finalizing a parent's requests would take its sockets out of the poller that both processes share.
_inherited: list[_Portal] = []


class Client(BulkMethods):
    """`AsyncClient` for code that blocks. Threads can share one, and so can the children of a fork."""

    def __init__(self, target: str | Adapter, **options: Any) -> None:
        self._open = partial(AsyncClient, target, **options)
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._portal = _Portal(self._open())
        self._finalizer = weakref.finalize(self, self._portal.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def _call(self, request: Callable[[AsyncClient], Coroutine[Any, Any, T]], tether: Tether | None = None) -> T:
        if not self._finalizer.alive:
            raise InvalidInputError(_CLOSED)
        if self._portal.pid != os.getpid():  # a fork keeps neither the thread nor the right to its connections
            with self._lock:
                if self._portal.pid != os.getpid():
                    _inherited.append(self._portal)
                    self._start()
        return self._portal.run(request, tether)

    @overload
    def dispatch(self, workflow: Workflow[P, R], payload: P = ..., **options: Unpack[DispatchOptions]) -> Run[R]: ...
    @overload
    def dispatch(self, workflow: str, payload: Any = None, **options: Unpack[DispatchOptions]) -> Run[Any]: ...
    def dispatch(self, workflow: Target, payload: Any = None, **options: Unpack[DispatchOptions]) -> Run[Any]:
        run = self._call(lambda client: client.dispatch(workflow, payload, **options), tethered(options))
        return Run(self, workflow, run)

    @overload
    def dispatch_many(
        self, workflow: Workflow[P, R], payloads: Iterable[P], **options: Unpack[BatchOptions]
    ) -> list[Run[R]]: ...
    @overload
    def dispatch_many(
        self, workflow: str, payloads: Iterable[Any], **options: Unpack[BatchOptions]
    ) -> list[Run[Any]]: ...
    def dispatch_many(
        self, workflow: Target, payloads: Iterable[Any], **options: Unpack[BatchOptions]
    ) -> list[Run[Any]]:
        # Read here, since a lazy iterable such as a database cursor may be tied to the caller's thread.
        items = list_payloads(payloads)
        try:
            runs = self._call(lambda client: client.dispatch_many(workflow, items, **options), tethered(options))
        except SendError as error:
            error.started = [Run(self, workflow, run) for run in error.started]
            raise
        return [Run(self, workflow, run) for run in runs]

    @overload
    def send_or_start(
        self, workflow: Workflow[P, R], payload: P, type: str, event: Any = None, **options: Unpack[SendOptions]
    ) -> Run[R]: ...
    @overload
    def send_or_start(
        self, workflow: str, payload: Any, type: str, event: Any = None, **options: Unpack[SendOptions]
    ) -> Run[Any]: ...
    def send_or_start(
        self, workflow: Target, payload: Any, type: str, event: Any = None, **options: Unpack[SendOptions]
    ) -> Run[Any]:
        tether = tethered(options)
        run = self._call(lambda client: client.send_or_start(workflow, payload, type, event, **options), tether)
        return Run(self, workflow, run)

    @overload
    def get(self, workflow: Workflow[Any, R], id: str) -> Run[R]: ...
    @overload
    def get(self, workflow: str, id: str) -> Run[Any]: ...
    def get(self, workflow: Target, id: str) -> Run[Any]:
        return Run(self, workflow, self._portal.client.get(workflow, id))

    def page(self, *, limit: int = 50, cursor: str | None = None, **where: Unpack[ListOptions]) -> RunPage:
        return self._call(lambda client: client.page(limit=limit, cursor=cursor, **where))

    def runs(self, **where: Unpack[ListOptions]) -> Iterator[RunStatus]:
        page = self.page(limit=100, **where)
        yield from page.runs
        while page.cursor is not None:
            page = self.page(limit=100, cursor=page.cursor, **where)
            yield from page.runs

    def counts(self, **where: Unpack[ListOptions]) -> Counts:
        return self._call(lambda client: client.counts(**where))

    def overview(self, workflow: Target | None = None) -> Overview:
        return self._call(lambda client: client.overview(workflow))


class Run(Generic[R]):
    """`AsyncRun` for code that blocks."""

    __slots__ = ("_client", "_target", "created", "id", "workflow")

    def __init__(self, client: Client, target: Target, run: AsyncRun[R]) -> None:
        self._client, self._target = client, target
        self.workflow, self.id, self.created = run.workflow, run.id, run.created

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.workflow}>"

    def _call(self, request: Callable[[AsyncRun[R]], Coroutine[Any, Any, T]], tether: Tether | None = None) -> T:
        return self._client._call(lambda client: request(client.get(self._target, self.id)), tether)

    def status(self) -> RunStatus:
        return self._call(AsyncRun.status)

    def history(self, *, limit: int | None = None, cursor: str | None = None, newest_first: bool = False) -> History:
        return self._call(lambda run: run.history(limit=limit, cursor=cursor, newest_first=newest_first))

    def result(self, timeout: Duration | None = None) -> R:
        return self._call(lambda run: run.result(timeout))

    def stream(self, *, after: str | None = None) -> Iterator[StreamItem]:
        async def next_items(client: AsyncClient) -> list[StreamItem]:
            async with aclosing(follow(client.adapter, self.workflow, self.id, after, has_answered)) as pages:
                async for items in pages:
                    if items:
                        return items
            return []

        has_answered = False
        while items := self._client._call(next_items):
            after, has_answered = items[-1].cursor, True
            yield from items

    def send_event(self, type: str, payload: Any = None, *, id: str | None = None, transaction: object = None) -> None:
        tether = None if transaction is None else Tether(transaction)
        self._call(lambda run: run.send_event(type, payload, id=id, transaction=tether), tether)

    def resolve(self, step: str, answer: Answer, *, attempt: int | None = None) -> None:
        self._call(lambda run: run.resolve(step, answer, attempt=attempt))

    def cancel(self) -> None:
        self._call(AsyncRun.cancel)

    def pause(self) -> None:
        self._call(AsyncRun.pause)

    def resume(self) -> None:
        self._call(AsyncRun.resume)

    def restart(self, *, repeat_effects: bool = False) -> None:
        self._call(lambda run: run.restart(repeat_effects=repeat_effects))

    def retry(self) -> None:
        self._call(AsyncRun.retry)
