"""The dispatch endpoint. Its statuses and phrases are those that the TypeScript SDK expects."""

import codecs
import hashlib
import hmac
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from flarestep.client._async_client import starter_of
from flarestep.client._batches import MAX_BATCH_ITEMS
from flarestep.client._finding import make_window, read_steps
from flarestep.client._locate import at_either_id
from flarestep.client._reply import NO_TOKEN_CONFIGURED, NO_WORKFLOW_NAME
from flarestep.client._streams import control, read_cursor, read_page
from flarestep.core.define._registry import Registry
from flarestep.core.model._envelope import Envelope, check_json, write_parsed
from flarestep.core.model._holds import hold_at
from flarestep.core.model._wire import write_history, write_status
from flarestep.core.ports import Action, Adapter, make_event
from flarestep.core.values._durations import to_iso
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, WorkflowError
from flarestep.core.values._json import MAX_MESSAGE_BYTES, dumps, loads
from flarestep.core.values._names import check_event_type, check_text
from flarestep.protocol._finding import ROUTES, find, flag, number
from flarestep.protocol._items import SEND_READABLE_JSON, Unreadable, read_items
from flarestep.protocol._rate_limit import RateLimit
from flarestep.protocol._streaming import open_events

MAX_BODY_BYTES = MAX_MESSAGE_BYTES
# Length is the defence against guessing. A limit on wrong guesses would let any stranger lock the producers out.
SHORTEST_TOKEN = 16
_LONGEST_WAIT_SECONDS = 20.0
_CONTROLS = ("cancel", "pause", "resume", "restart", "retry")


class Request(NamedTuple):
    method: str
    path: str
    """Below the endpoint's mount point, still percent-encoded."""
    query: str
    authorization: str | None
    read_body: Callable[[], Awaitable[bytes | None]]
    """Gives None, without reading on, for a body over `MAX_BODY_BYTES`."""
    last_event_id: str | None = None


class Response(NamedTuple):
    status: int
    body: str
    content_type: str = "application/json"
    chunks: AsyncGenerator[str, None] | None = None
    """If there are any, they are the body, and each is sent as it comes."""


def _error(status: int, message: str) -> Response:
    return Response(status, dumps({"error": message}))


def _plain(status: int, message: str) -> Response:
    return Response(status, message, "text/plain; charset=utf-8")


def tokens_match(offered: str, expected: str) -> bool:
    # Comparing digests takes the same time whatever the lengths.
    first, second = (hashlib.sha256(text.encode(errors="replace")).digest() for text in (offered, expected))
    return hmac.compare_digest(first, second)


class Endpoint:
    """Without a `registry`, workflow names and payloads are left for the worker to check."""

    def __init__(
        self, adapter: Adapter, token: str | None, registry: Registry | None = None, rate_limit: RateLimit | None = None
    ) -> None:
        self._adapter, self._registry, self._rate_limit = adapter, registry, rate_limit
        self._token = (token or "").strip()

    async def handle(self, request: Request) -> Response:
        route, _, run_id = request.path.strip("/").partition("/")
        if (request.method, route, run_id) == ("GET", "health", ""):
            return Response(200, '{"status":"ok"}')
        if not self._token:
            return _plain(500, NO_TOKEN_CONFIGURED)
        if len(self._token) < SHORTEST_TOKEN:
            return _plain(500, f"{NO_TOKEN_CONFIGURED}: set a token of {SHORTEST_TOKEN} characters or more")
        scheme, _, offered = (request.authorization or "").partition(" ")
        if not (tokens_match(offered.strip(), self._token) and scheme.lower() == "bearer"):
            return _plain(401, "Unauthorized")
        try:
            return await self._route(request, route, unquote(run_id), dict(parse_qsl(request.query)))
        except InvalidInputError as error:
            return _error(400, str(error))
        except NotFoundError as error:
            return _error(404, str(error))
        except SendError as error:
            return _error(error.status_code if error.status_code in (409, 423, 429, 501, 503) else 502, str(error))

    async def _route(self, request: Request, route: str, run_id: str, query: dict[str, str]) -> Response:
        adapter = self._adapter
        match request.method, route, bool(run_id):
            case "POST", "dispatch" | "send-or-start", False:
                if self._rate_limit is not None and not self._rate_limit.admits(adapter.now()):
                    return _error(429, "Rate limit exceeded")
                body = await request.read_body()
                return await (self._dispatch(body) if route == "dispatch" else self._send_or_start(body, query))
            case "GET", _, False if route in ROUTES:
                return Response(200, await find(adapter, route, request.query))
            case "GET", "status", True:
                wait = min(number(query, "wait", 0), _LONGEST_WAIT_SECONDS)
                status = await self._at(run_id, query, lambda run: adapter.status(run, wait))
                return Response(200, write_status(status, run_id))
            case "GET", "items", True:
                after, wait = read_cursor(query.get("after")), min(number(query, "wait", 0), _LONGEST_WAIT_SECONDS)
                page = await self._at(run_id, query, lambda run: read_page(adapter, run, after, wait))
                return Response(200, dumps({"items": page.items, "ended": page.has_ended}))
            case "GET", "stream", True:
                cursor = request.last_event_id or query.get("after")
                return Response(
                    200, "", "text/event-stream", await open_events(adapter, *_names(run_id, query), cursor)
                )
            case "GET", "keys", is_about_a_run:
                from flarestep.client._key_survey import key_facts, keys_of

                if not is_about_a_run:
                    return Response(200, dumps((await key_facts(adapter))._asdict()))
                return Response(200, dumps({"keys": await self._at(run_id, query, lambda run: keys_of(adapter, run))}))
            case "GET", "history", True:
                limit = int(number(query, "limit", 0)) if "limit" in query else None
                window = make_window(limit, query.get("cursor"), flag(query, "newest_first"))
                return Response(200, write_history(await self._at(run_id, query, partial(read_steps, adapter, window))))
            case "POST", "events", True:
                if (body := await request.read_body()) is None:
                    return _error(413, "Payload too large")
                event_type, event = _event_type(query.get("type")), make_event(_event_json(body), query.get("id"))
                await self._at(run_id, query, lambda run: adapter.send_event(run, event_type, event))
            case "POST", verb, True if verb in _CONTROLS:
                repeat = verb == "restart" and query.get("repeat_effects", "").lower() == "true"
                action = Action.RESTART_REPEATING_EFFECTS if repeat else Action(verb)
                await self._at(run_id, query, lambda run: control(adapter, run, action))
            case _:
                return _plain(404, "Not Found")
        return Response(200, '{"ok":true}')

    async def _at(self, run_id: str, query: dict[str, str], request: Callable[[Any], Awaitable[Any]]) -> Any:
        return await at_either_id(*_names(run_id, query), request)

    async def _dispatch(self, body: bytes | None) -> Response:
        if body is None:
            return _error(413, "Payload too large")
        try:
            items = read_items(_without_bom(body))
        except ValueError as error:
            detail = f'The body is not JSON with an "events" array: {error}. Nothing was dispatched.'
            return Response(400, dumps({"error": "Missing events array", "detail": detail}))
        if len(items) > MAX_BATCH_ITEMS:
            return _error(413, f"Too many events; maximum is {MAX_BATCH_ITEMS}")
        now = self._adapter.now()
        checked = [self._check(item, index, now) for index, item in enumerate(items)]
        good = [envelope for envelope in checked if isinstance(envelope, Envelope)]
        results = iter(await self._adapter.create(good) if good else ())
        instances, errors = [], []
        for index, (item, envelope) in enumerate(zip(items, checked, strict=True)):
            sent_id = _sent_id(item)
            result = next(results) if isinstance(envelope, Envelope) else envelope
            if isinstance(result, WorkflowError):
                retryable = isinstance(result, SendError) and result.retryable
                errors.append({"id": sent_id, "index": index, "error": str(result), "retryable": retryable})
            elif isinstance(envelope, Envelope):
                instances.append(_accepted(envelope, sent_id, now, created=result))
        reply = {"ids": [instance["id"] for instance in instances], "instances": instances}
        return Response(200, dumps(reply | ({"errors": errors} if errors else {})))

    async def _send_or_start(self, body: bytes | None, query: dict[str, str]) -> Response:
        if body is None:
            return _error(413, "Payload too large: the run's envelope and the event share one request of 1 MiB")
        try:
            data = loads(_without_bom(body))
        except ValueError as error:
            raise InvalidInputError(f"The body is not JSON: {error}. {SEND_READABLE_JSON}") from None
        if not isinstance(data, dict) or "run" not in data:
            raise InvalidInputError('The body has no "run". Send {"run": <envelope>, "event": <payload>}.')
        if isinstance(envelope := self._check(data["run"], 0, self._adapter.now()), WorkflowError):
            raise envelope
        if envelope.scheduled_millis is not None:
            raise InvalidInputError("A run that is started for an event starts at once. Leave scheduledAt out.")
        event = make_event(check_json(write_parsed(data.get("event"), "event"), "event"), query.get("id"))
        created = await starter_of(self._adapter).send_or_start(envelope, check_event_type(query.get("type")), event)
        return Response(200, dumps({"ok": True, "created": created}))

    def _check(self, item: Any, index: int, now: int) -> Envelope | WorkflowError:
        try:
            if isinstance(item, Unreadable):
                raise InvalidInputError(f"The envelope cannot be read: {item.problem}. {SEND_READABLE_JSON}")
            if isinstance(item, dict) and "payload" not in item:
                raise InvalidInputError("The envelope has no payload. Send {} for none.")
            envelope = Envelope.from_wire(item, now=now).check_received()
        except InvalidInputError as error:
            return InvalidInputError(f"Invalid event structure at index {index}: {error}")
        try:
            if self._registry is not None:
                self._registry[envelope.name].read_payload(envelope.payload_json)
        except WorkflowError as error:
            return error
        return envelope


def _names(run_id: str, query: dict[str, str]) -> tuple[str, str]:
    if "name" not in query:
        raise InvalidInputError(NO_WORKFLOW_NAME)
    return check_text(query["name"], "workflow name", 256), check_text(run_id, "run id", 271)


def _sent_id(item: Any) -> str:
    sent = item.id if isinstance(item, Unreadable) else item.get("id") if isinstance(item, dict) else None
    return sent[:200] if isinstance(sent, str) else "unknown"


def _accepted(envelope: Envelope, sent_id: str, now: int, *, created: bool) -> dict[str, Any]:
    scheduled = {} if envelope.scheduled_millis is None else {"scheduledAt": to_iso(envelope.scheduled_millis)}
    return {
        "id": sent_id,
        "name": envelope.name,
        "status": "scheduled" if scheduled else "queued",
        "traceId": envelope.trace_id,
        "idempotencyKey": envelope.idempotency_key,
        **scheduled,
        "createdAt": to_iso(envelope.created_millis),
        "updatedAt": to_iso(now),
        "created": created,
    }


def _event_type(text: str | None) -> str:
    """Of the reserved types, only an operator's answer may come from outside."""
    if text and (hold := hold_at(check_text(text, "event type", 300)[1:])) and hold.event_type == text:
        return text
    return check_event_type(text)


def _without_bom(body: bytes) -> bytes:
    return body.removeprefix(codecs.BOM_UTF8)  # as a file saved on Windows may begin


def _event_json(body: bytes) -> str:
    try:
        payload = loads(_without_bom(body or b"null"))
    except ValueError as error:
        raise InvalidInputError(f"The event is not JSON: {error}. Send its payload as the request's body.") from None
    return check_json(write_parsed(payload, "event"), "event")
