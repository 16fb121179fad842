"""Stands in for `_pyodide` off the platform, so that a Worker's module imports and the fake binding can drive it.

JavaScript objects are dicts here, requests and responses are httpx's, and promises are futures.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from typing import Any

from flarestep.core.values._json import dumps, loads


class _Entrypoint:
    def __init__(self, ctx: Any, env: Any) -> None:
        self.ctx, self.env = ctx, env


class PlatformError(Exception):
    """A JavaScript error."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(f"{name}: {message}")
        self.name, self.message = name, message


WorkflowBase: Any = _Entrypoint
WorkerBase: Any = _Entrypoint
DurableBase: Any = _Entrypoint
_TASKS: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly


def js_object(members: dict[str, Any]) -> Any:
    return members


def parse_json(text: str) -> Any:
    return _as_javascript_has_it(loads(text))


def _as_javascript_has_it(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_javascript_has_it(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_javascript_has_it(item) for item in value]
    if type(value) in (int, float) and abs(value) < 1e300:
        number = float(value)
        return int(number) if number.is_integer() and abs(number) < 1e21 else number
    return value


def write_json(value: Any) -> str:
    return dumps(value)


def member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def is_nothing(value: Any) -> bool:
    return value is None


def keep(callback: Callable[..., Any]) -> Any:
    return callback


keep_for_ever = keep


def dispose(stub: Any) -> None:
    stub.dispose()


def raw(binding: Any) -> Any:
    return binding


def env_of(binding: Any) -> Any:
    return getattr(binding, "env", None)


def cipher(key: bytes) -> Any:
    from flarestep.core.sealing._aes import HostCipher

    return HostCipher(key)


def clock_of(platform_object: Any) -> Callable[[], int]:
    """The fake's objects carry its virtual clock."""
    clock: Callable[[], int] = platform_object.now
    return clock


async def pause(platform_object: Any, millis: int) -> None:
    await platform_object.pause(millis)


async def let_settle(_millis: int) -> None:
    """A test should not have to move the clock for it. The fake's engine answers within a few turns of the loop."""
    for _ in range(20):
        await asyncio.sleep(0)


async def wait_at_most(platform_object: Any, work: asyncio.Future[Any], millis: int) -> None:
    await platform_object.wait_at_most(work, millis)


def in_background(platform_object: Any, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task: asyncio.Task[Any] = platform_object.spawn(work)
    return task


def outlive(_ctx: Any, work: Coroutine[Any, Any, Any]) -> None:
    _TASKS.add(task := asyncio.create_task(work))
    task.add_done_callback(_TASKS.discard)


def sql_of(storage: Any) -> Callable[[str, Sequence[Any]], Sequence[Any]]:
    return lambda sql, values: storage.sql.exec(sql, *values)


async def linger(_round_trip_seconds: float) -> None:
    await asyncio.sleep(0)


class Pump:
    def __init__(self, subscription: Any) -> None:
        self._buffer: list[dict[str, Any]] = []
        self._pull = asyncio.ensure_future(self._fill(subscription))
        self.pulls = [self._pull]
        self._pull.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _fill(self, subscription: Any) -> None:
        while not (item := await subscription.next())["done"]:
            self._buffer.append(item["value"])

    def widen(self, requests_in_flight: int) -> None:
        """One request at a time is enough here, where none has to travel."""

    def raise_any_error(self) -> None:
        if self._pull.done():
            self._pull.result()

    def count(self) -> int:
        return len(self._buffer)

    def take(self, fields: Sequence[str]) -> str:
        taken, self._buffer = self._buffer, []
        return dumps([{name: event[name] for name in fields if name in event} for event in taken])

    def close(self) -> None:
        self._pull.cancel()


def describe_error(error: BaseException) -> tuple[str, str]:
    return (error.name, error.message) if isinstance(error, PlatformError) else (type(error).__name__, str(error))


class Deferred:
    def __init__(self) -> None:
        self.promise: Any = asyncio.get_running_loop().create_future()

    def resolve(self, value: str | None) -> None:
        if not self.promise.done():
            self.promise.set_result(value)

    def reject(self, name: str, message: str) -> None:
        if not self.promise.done():
            self.promise.set_exception(PlatformError(name, message))


def fail_run(name: str, message: str) -> Any:
    raise PlatformError(name, message)


def respond(status: int, body: str, content_type: str) -> Any:
    import httpx

    return httpx.Response(status, content=body, headers={"content-type": content_type})


def respond_in_chunks(chunks: AsyncGenerator[str, None], content_type: str) -> Any:
    import httpx

    return httpx.Response(
        200, content=(chunk.encode() async for chunk in chunks), headers={"content-type": content_type}
    )


def read_header(request: Any, name: str) -> str | None:
    return request.headers.get(name) or None


def read_request(request: Any) -> tuple[str, str, str | None]:
    return request.method, str(request.url), request.headers.get("authorization")


async def read_body(request: Any, limit: int) -> bytes | None:
    body: bytes = await request.aread()
    return None if len(body) > limit else body
