"""Authenticated HTTP requests, with the retries that are safe."""

from __future__ import annotations

import asyncio
import ipaddress
import random
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from time import time
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from flarestep.client._reply import Reply, UnconfirmedError
from flarestep.core.values._durations import Duration, to_millis
from flarestep.core.values._errors import InvalidInputError, SendError, show
from flarestep.core.values._retry import Retry, check_retry

if TYPE_CHECKING:
    import httpx

DEFAULT_RETRY = Retry(attempts=5, initial="250ms", multiplier=2, max_interval="8s", jitter=0.25)
MAX_CONNECTIONS = 100
_LONGEST_RETRY_AFTER = 60.0  # a longer wait is left to the caller
_BELIEVABLE_RETRY_AFTER = 3600.0
_MALFORMED_URL = "The URL is malformed. Write it as https://host/path."
_MAX_REPLY_BYTES = 128 * 1024 * 1024  # a whole history, outputs included


class Transport:
    def __init__(
        self,
        base_url: str,
        token: str | None,
        timeout: Duration,
        retry: Retry,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        self._token = _check_token(token)
        self._base, self._is_loopback = _check_url(base_url, has_token=self._token is not None)
        self._timeout = to_millis(timeout, "timeout") / 1000
        if not self._timeout:
            raise InvalidInputError(f"The timeout {show(timeout)} leaves no time for a request. Use a longer one.")
        self.retry, self._transport = check_retry(retry, "retry"), transport
        # A connection belongs to one event loop. A second `asyncio.run`, or the child of a fork, needs its own.
        self._clients: dict[asyncio.AbstractEventLoop, httpx.AsyncClient] = {}

    def __str__(self) -> str:
        return self._base

    def _connect(self) -> httpx.AsyncClient:
        import httpx  # slow to import, and absent from a Worker that has no use for it

        if (loop := asyncio.get_running_loop()) not in self._clients:
            for ended in [other for other in list(self._clients) if other.is_closed()]:
                self._clients.pop(ended, None)
            self._clients[loop] = httpx.AsyncClient(
                headers={"authorization": f"Bearer {self._token}"} if self._token else {},
                transport=self._transport,
                trust_env=not self._is_loopback,  # a proxy would read a token sent in the clear
                verify=self._base.startswith("https:"),  # loading certificates takes longer than a local request
                limits=httpx.Limits(max_connections=MAX_CONNECTIONS, max_keepalive_connections=20),
            )
        return self._clients[loop]

    async def aclose(self) -> None:
        if (client := self._clients.pop(asyncio.get_running_loop(), None)) is not None:
            await client.aclose()

    async def request(
        self,
        method: str,
        path: str,
        *,
        query: dict[str, Any] | None = None,
        body: str | None = None,
        resend: bool = True,
        extra_seconds: float = 0,
        take_turn: Callable[[], Awaitable[None]] | None = None,
    ) -> Reply:
        """The last reply, whatever its status. Without `resend`, a request that may have arrived is not repeated."""
        import httpx

        attempt, may_have_arrived = 0, False
        while True:
            attempt += 1
            last = attempt >= self.retry.attempts
            if take_turn is not None:
                await take_turn()
            try:
                reply = await self._send(method, path, query, body, extra_seconds)
            except (httpx.InvalidURL, UnicodeError):
                raise InvalidInputError(_MALFORMED_URL) from None
            except httpx.RequestError as error:
                unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)
                may_have_arrived = may_have_arrived or not unsent
                message = self.redact(f"{method} {self._base}{path} failed with {error!r}.")
                if not (resend or unsent):
                    raise UnconfirmedError(message) from None
                if last:
                    outcome = "It may have arrived" if may_have_arrived else "It was not sent"
                    raise SendError(f"{message} {outcome}.", retryable=True) from None
                await self.pause(attempt)
                continue
            too_long = (reply.retry_after or 0) > _LONGEST_RETRY_AFTER
            if last or too_long or not reply.is_transient or not (resend or reply.status == 429):
                return reply
            may_have_arrived = may_have_arrived or reply.status != 429
            await self.pause(attempt, reply.retry_after)

    async def pause(self, attempt: int, at_least: float | None = None) -> None:
        await asyncio.sleep(max(self.retry.delay_after(attempt, str(random.random())) / 1000, at_least or 0))

    async def _send(
        self, method: str, path: str, query: dict[str, Any] | None, body: str | None, extra_seconds: float
    ) -> Reply:
        stream = self._connect().stream(
            method,
            self._base + path,
            params=query,
            content=body,
            headers={} if body is None else {"content-type": "application/json"},
            timeout=self._timeout + extra_seconds,
        )
        async with stream as response:
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > _MAX_REPLY_BYTES:
                    remedy = "Check the URL, or give history() a limit to read it in pages."
                    raise SendError(f"{self._base} sent over {_MAX_REPLY_BYTES:,} bytes. {remedy}", retryable=False)
            retry_after = _read_retry_after(response.headers.get("retry-after"))
            return Reply(response.status_code, bytes(content), retry_after, response.headers.get("location", ""))

    def refusal(self, reply: Reply, reason: str, hint: str = "", *, resend: bool = True) -> SendError:
        if reply.status in (401, 403):
            hint = "Check the token."
        elif 300 <= reply.status < 400:
            reason = f"a redirect to {reply.location.partition('?')[0]}"
            hint = "The token is not sent on. Use the final URL, and check that no login page is in front of it."
        reason = self.redact(reason).strip().rstrip(".") or "no reason given"
        message = f"{self._base} answered {reply.status}: {reason}. {hint}".strip()
        if reply.is_transient and not resend and reply.status != 429:
            return UnconfirmedError(message, reply.status)
        return SendError(message, retryable=reply.is_transient, status_code=reply.status, retry_after=reply.retry_after)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that takes a reply apart."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = self.redact(repr(error))
            message = f"{self._base} answered in a form that is not understood ({problem}). Check the URL."
            raise SendError(message, retryable=False) from None

    def redact(self, text: str) -> str:
        """Text from the other side, made fit for an error. It is cut only afterwards, lest half a token be left."""
        # A token so short that it occurs in ordinary words would garble the message, and is no secret anyway.
        return (text.replace(self._token, "[token]") if self._token and len(self._token) >= 6 else text)[:1000]


def path_segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def _read_retry_after(value: str | None) -> float | None:
    if value is None:
        return None
    try:
        seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0), _BELIEVABLE_RETRY_AFTER)


def _check_token(token: str | None) -> str | None:
    if not isinstance(token, str | None):
        raise InvalidInputError(f"The token is a {type(token).__name__}. Pass it as a string.")
    token = (token or "").strip()  # one read from a file ends with a newline
    if not re.fullmatch(r"[ -~]*", token):
        raise InvalidInputError("The token holds a line break or a character outside ASCII. Copy it again.")
    return token or None


def _check_url(url: str, *, has_token: bool) -> tuple[str, bool]:
    try:
        parts = urlsplit(url.strip())
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https") or " " in url.strip() or not url.strip().isprintable():
        raise InvalidInputError(_MALFORMED_URL)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidInputError("The URL has credentials, a query or a fragment. Drop them and pass token=.")
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if has_token and parts.scheme == "http" and not is_loopback:
        raise InvalidInputError(f"The token would go to {host} over plain HTTP. Use https://.")
    return parts.geturl().rstrip("/"), is_loopback
