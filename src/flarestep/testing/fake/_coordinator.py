"""A Durable Object namespace in this process. It runs the real `Coordinator` class, on real SQLite."""

import asyncio
import sqlite3
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context
from types import SimpleNamespace
from typing import Any, TypeVar

from flarestep.cloudflare._cpython import PlatformError
from flarestep.cloudflare.index._entries import KEY_PREFIX
from flarestep.testing.fake._clock import FakeClock

T = TypeVar("T")


class FakeNamespace:
    def __init__(self, construct: Callable[[Any], Any], clock: FakeClock) -> None:
        """`construct` makes an object from its `ctx`."""
        self.construct, self.clock = construct, clock
        self.objects: dict[str, FakeObject] = {}

    def getByName(self, name: str) -> "FakeObject":
        if name not in self.objects:
            self.objects[name] = FakeObject(self, is_index=name.startswith(KEY_PREFIX))
        return self.objects[name]

    def requests(self, *, of_index: bool) -> int:
        return sum(each.requests for each in self.objects.values() if each.is_index == of_index)

    async def pause(self, millis: int) -> None:
        self.clock.skip(millis)
        await asyncio.sleep(0)

    async def reset(self) -> None:
        await asyncio.gather(*(each.reset() for each in self.objects.values()))

    async def aclose(self) -> None:
        for each in self.objects.values():
            each.storage.cancel_alarm()
        await self.reset()
        for each in self.objects.values():
            each.storage.close()


class FakeObject:
    """Both the stub and the object's `ctx`."""

    def __init__(self, namespace: FakeNamespace, *, is_index: bool) -> None:
        self.is_index, self.requests = is_index, 0
        self._namespace, self._clock = namespace, namespace.clock
        self.storage = FakeStorage(self._clock, self._ring, is_index=is_index)
        self._instance: Any = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._alarm: asyncio.Task[None] | None = None

    def _awake(self) -> Any:
        self._instance = self._instance or self._namespace.construct(self)
        return self._instance

    async def ask(self, *arguments: Any) -> Any:
        return await self._call(self._awake().ask(*arguments))

    async def index(self, *arguments: Any) -> Any:
        return await self._call(self._awake().index(*arguments))

    async def _call(self, work: Coroutine[Any, Any, Any]) -> Any:
        self.requests += 1
        # A task of its own, since a caller that goes away does not stop the object.
        await asyncio.wait([call := self.spawn(work)])
        if call.cancelled():
            raise PlatformError("Error", "Durable Object reset because its code was updated.")
        if (error := call.exception()) is not None:
            raise PlatformError("PythonError", repr(error)) from error
        return call.result()

    def _ring(self) -> None:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier is not None:
                await asyncio.wait([earlier])
            await self._awake().alarm()

        self.requests += 1
        self._alarm = self.spawn(after(self._alarm))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.Task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)
        self._clock.note_move()
        return task

    async def wait_at_most(self, work: asyncio.Future[Any], millis: int) -> None:
        await self._clock.wait_at_most(work, millis)

    async def reset(self) -> None:
        """Lose all that is in memory. An alarm that is cut short rings again."""
        was_ringing, self._instance = self._alarm in self._tasks, None
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if was_ringing:
            await self.storage.setAlarm(self._clock.now())


class FakeStorage:
    def __init__(self, clock: FakeClock, ring: Callable[[], None], *, is_index: bool) -> None:
        self._is_index = is_index
        self._clock, self._ring, self.now = clock, ring, clock.now
        self._database: sqlite3.Connection | None = None
        self._timer: asyncio.Future[None] | None = None
        self.sql = SimpleNamespace(exec=self._execute)

    def _execute(self, sql: str, *values: Any) -> Sequence[Any]:
        self._clock.note_move()
        self._database = self._database or sqlite3.connect(":memory:", isolation_level=None)
        return self._database.execute(sql, [float(v) if type(v) is int else v for v in values]).fetchall()

    def transactionSync(self, write: Callable[[], None]) -> None:
        self._execute("BEGIN")
        try:
            write()
        except BaseException:
            self._execute("ROLLBACK")
            raise
        self._execute("COMMIT")

    def setAlarm(self, moment: int) -> asyncio.Future[None]:
        self.cancel_alarm()
        self._timer = self._clock.at(moment, is_chore=self._is_index)
        self._timer.add_done_callback(lambda timer: timer.cancelled() or self._ring())
        (done := asyncio.get_running_loop().create_future()).set_result(None)
        return done

    def cancel_alarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def deleteAll(self) -> None:
        self.close()

    def close(self) -> None:
        self.cancel_alarm()
        database, self._database = self._database, None
        if database is not None:
            database.close()
