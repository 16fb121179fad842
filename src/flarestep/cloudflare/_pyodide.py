"""The way to JavaScript inside a Python Worker. `_cpython` has the same names for everywhere else."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import js
import workers
from pyodide.ffi import JsException, create_once_callable, create_proxy, jsnull, to_js

from flarestep.core.values._durations import wall_clock
from flarestep.core.values._json import loads

WorkflowBase: Any = workers.WorkflowEntrypoint
WorkerBase: Any = workers.WorkerEntrypoint
DurableBase: Any = workers.DurableObject
PlatformError: type[Exception] = JsException
_TASKS: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly


def js_object(members: dict[str, Any]) -> Any:
    return to_js(members, dict_converter=js.Object.fromEntries)


def parse_json(text: str) -> Any:
    return js.JSON.parse(text)


def write_json(value: Any) -> str:
    # Much quicker than converting member by member, and it gives dates their time zone.
    return str(js.JSON.stringify(value))


def member(value: Any, name: str) -> Any:
    found = getattr(value, name, None)
    return None if found is jsnull else found


def is_nothing(value: Any) -> bool:
    return value is None or value is jsnull


def keep(callback: Callable[..., Any]) -> Any:
    """A function that outlives the call it is passed to. It is freed when the engine lets go of it."""
    return create_proxy(callback)


def keep_for_ever(callback: Callable[..., Any]) -> Any:
    """A function to pass again and again. Binding it hides the method by which the engine would free it."""
    return _bind(js.Function.prototype.call, create_proxy(callback), None)


def dispose(stub: Any) -> None:
    js.Reflect.apply(js.Reflect.get(stub, js.Symbol.dispose), stub, js.Array.new())


def raw(binding: Any) -> Any:
    """The JavaScript object behind one of the SDK's wrappers, which convert every value and lack some calls."""
    return workers.python_to_rpc(binding)


def env_of(_binding: Any) -> Any:
    return workers.env


def cipher(key: bytes) -> Any:
    from flarestep.cloudflare._webcrypto import WebCipher

    return WebCipher(key)


def clock_of(_platform_object: Any) -> Callable[[], int]:
    return wall_clock


async def pause(_platform_object: Any, millis: int) -> None:
    await asyncio.sleep(millis / 1000)


async def let_settle(millis: int) -> None:
    await asyncio.sleep(millis / 1000)


async def wait_at_most(_platform_object: Any, work: asyncio.Future[Any], millis: int) -> None:
    await asyncio.wait([work], timeout=millis / 1000)


def in_background(_platform_object: Any, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """A Durable Object lives on while it has calls under way."""
    return asyncio.create_task(work)


def outlive(ctx: Any, work: Coroutine[Any, Any, Any]) -> None:
    """Let the work go on after the entrypoint's method has returned."""
    ended = Deferred()
    _TASKS.add(task := asyncio.create_task(work))
    task.add_done_callback(_TASKS.discard)
    task.add_done_callback(lambda _: ended.resolve(None))
    raw(ctx).waitUntil(ended.promise)


def sql_of(storage: Any) -> Callable[[str, Sequence[Any]], Sequence[Any]]:
    """Executes a statement in a Durable Object's database, and gives its rows."""
    execute, array_from, stringify = storage.sql.exec, js.Array.from_, js.JSON.stringify

    def query(sql: str, values: Sequence[Any]) -> Sequence[Any]:
        cursor = execute(sql, *[jsnull if value is None else value for value in values])
        rows: Sequence[Any] = (
            loads(stringify(array_from(cursor.raw()))) if sql.lstrip().startswith(("SELECT", "WITH")) else ()
        )
        return rows

    return query


async def linger(round_trip_seconds: float) -> None:
    """Leave room for an answer that was sent before the last one and has been overtaken."""
    await asyncio.sleep(min(max(0.005, 2 * round_trip_seconds), 1))


class Pump:
    """Pulls a subscription's events into a buffer without running Python, which would cost far more than the call."""

    def __init__(self, subscription: Any) -> None:
        self._buffer = js.Set.new()
        # A subscription that is disposed of throws at once, on which `Array.fromAsync` spins. A rejection ends it.
        source = js_object({"next": _bind(js.Reflect.get(js.Promise, "try"), js.Promise, subscription.next)})
        js.Reflect.set(source, js.Symbol.asyncIterator, _bind(js.Object, None, source))
        self._pull = _bind(js.Array.fromAsync, js.Array, source, _bind(self._buffer.add, self._buffer), None)
        self._width = 0
        self.pulls: list[asyncio.Future[Any]] = []

    def widen(self, requests_in_flight: int) -> None:
        if (more := requests_in_flight - self._width) > 0:
            self._width += more
            self.pulls.append(js.Promise.allSettled(js.Array.from_(js_object({"length": more}), self._pull)))

    def raise_any_error(self) -> None:
        for outcome in (outcome for pull in self.pulls if pull.done() for outcome in pull.result()):
            if outcome.status == "rejected":
                raise outcome.reason

    def count(self) -> int:
        return int(self._buffer.size)

    def take(self, fields: Sequence[str]) -> str:
        """Empty the buffer into a JSON array, keeping only the members with these names."""
        if not self.count():
            return "[]"
        text = js.JSON.stringify(js.Array.from_(self._buffer), to_js(list(fields)))
        self._buffer.clear()
        return str(text)

    def close(self) -> None:
        """Nothing to do: disposing of the subscription ends the pulls."""


def _bind(function: Any, this: Any, *arguments: Any) -> Any:
    return js.Reflect.apply(js.Function.prototype.bind, function, to_js([this, *arguments]))


def describe_error(error: BaseException) -> tuple[str, str]:
    return str(getattr(error, "name", type(error).__name__)), str(getattr(error, "message", error))


def _js_error(name: str, message: str) -> Any:
    error = js.Error.new(message)
    error.name = name
    return error


@cache
def _promise_maker() -> Any:
    # Each look-up of a JavaScript attribute builds a proxy, which shows in the cost of a step.
    return js.Promise.withResolvers


class Deferred:
    """A promise that is settled from Python. An exception would reach the engine as a traceback instead."""

    __slots__ = ("_parts", "promise")

    def __init__(self) -> None:
        self._parts = _promise_maker()()
        self.promise = self._parts.promise

    def resolve(self, value: str | None) -> None:
        self._parts.resolve(value)

    def reject(self, name: str, message: str) -> None:
        self._parts.reject(_js_error(name, message))


def fail_run(name: str, message: str) -> Any:
    """What `run` returns in order to fail with exactly this error. The engine knows its aborts by exact message."""
    thenable = js.Object.new()
    thenable.then = create_once_callable(lambda _resolve, reject: reject(_js_error(name, message)))
    return thenable


def respond(status: int, body: str, content_type: str) -> Any:
    return workers.Response(body, status=status, headers={"content-type": content_type, "cache-control": "no-store"})


def respond_in_chunks(chunks: AsyncGenerator[str, None], content_type: str) -> Any:
    pipe, encoder = js.TransformStream.new(), js.TextEncoder.new()
    writer = pipe.writable.getWriter()

    async def pump() -> None:
        with suppress(JsException):  # the reader has gone
            try:
                async for chunk in chunks:
                    await writer.write(encoder.encode(chunk))
            finally:
                await chunks.aclose()
                await writer.close()

    _TASKS.add(task := asyncio.create_task(pump()))
    task.add_done_callback(_TASKS.discard)
    headers = {"content-type": content_type, "cache-control": "no-store"}
    return js.Response.new(pipe.readable, js_object({"headers": headers}))


def read_header(request: Any, name: str) -> str | None:
    return request.js_object.headers.get(name) or None


def read_request(request: Any) -> tuple[str, str, str | None]:
    """The method, the URL and the authorization header. The SDK's own `method` raises on an unusual verb."""
    inner = request.js_object
    return inner.method, inner.url, inner.headers.get("authorization") or None


async def read_body(request: Any, limit: int) -> bytes | None:
    if (stream := member(request.js_object, "body")) is None:
        return b""
    reader, body = stream.getReader(), bytearray()
    while not (chunk := await reader.read()).done:
        body += chunk.value.to_bytes()
        if len(body) > limit:
            await reader.cancel()
            return None
    return bytes(body)
