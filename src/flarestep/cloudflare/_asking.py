"""Asks a cell's Durable Object, and the form of its answer."""

from itertools import count
from typing import Any, TypeVar

from flarestep.cloudflare._platform import platform
from flarestep.core.ports import Engine
from flarestep.core.replay._logging import LOGGER
from flarestep.core.sharing._cell import Request, check_name, reply_schema, write_request
from flarestep.core.values._durations import SECOND
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, WorkflowError
from flarestep.core.values._json import dumps, loads

Reply = TypeVar("Reply")

_CLIENT_RETRIES = 2  # a deploy resets every object, and fails the calls that are under way
_LONGEST_PAUSE = 10 * SECOND
_REFUSED = "!"  # no JSON begins so
_PLAIN_ERRORS = (InvalidInputError, NotFoundError)


class DurableCoordinator:
    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    async def ask(
        self, key: str, request: Request[Reply], *, wait_seconds: float = 0, by: Engine | None = None
    ) -> Reply:
        message = (check_name(key, "key"), write_request(request), round(wait_seconds * SECOND))
        answer = await call_object(self._namespace, key, "ask", message, _CLIENT_RETRIES if by is None else None)
        if answer.startswith(_REFUSED):
            raise _read_refusal(answer)
        reply: Reply = reply_schema(request.kind).validate_json(answer)
        return reply


async def call_object(namespace: Any, key: str, method: str, message: tuple[Any, ...], retries: int | None) -> str:
    """With None for `retries`, an outage is waited out."""
    for failures in count():
        try:
            # A stub is of no use once a call to it has failed, so each call gets its own.
            answer: str = await getattr(namespace.getByName(key), method)(*message)
            break
        except platform.PlatformError as error:
            why = platform.describe_error(error)[1].strip().rpartition("\n")[2]
            if retries is not None and (failures == retries or platform.member(error, "overloaded")):
                raise SendError(f"The coordinator failed: {why}", retryable=True, status_code=503) from None
            if failures == _CLIENT_RETRIES:
                LOGGER.warning("Waiting for the coordinator: %s", why)
        await platform.pause(namespace, min(50 << min(failures, 8), _LONGEST_PAUSE))
    return answer


def write_reply(request: Request[Reply], reply: Reply) -> str:
    return reply_schema(request.kind).dump_json(reply).decode()


def write_refusal(error: Exception) -> str:
    """An exception would cross as a traceback, and could not be told from an outage."""
    if isinstance(error, SendError):
        return _REFUSED + dumps(("", str(error), {"retryable": error.retryable, "status_code": error.status_code}))
    kind = next((each.__name__ for each in _PLAIN_ERRORS if isinstance(error, each)), "")
    return _REFUSED + dumps((kind, str(error) if isinstance(error, WorkflowError) else repr(error), None))


def _read_refusal(answer: str) -> WorkflowError:
    kind, message, options = loads(answer.removeprefix(_REFUSED))
    if options is not None:
        return SendError(message, **options)
    return next((each for each in _PLAIN_ERRORS if each.__name__ == kind), WorkflowError)(message)
