"""Stands in for the part of Cloudflare's `workers` package that a Worker's own routes and steps commonly use."""

from __future__ import annotations

import builtins
import json as json_module
from collections.abc import Mapping
from functools import cache
from http import HTTPMethod
from typing import Any

import httpx

from flarestep.cloudflare._cpython import WorkerBase as WorkerEntrypoint
from flarestep.cloudflare._cpython import WorkflowBase as WorkflowEntrypoint

__all__ = ["Request", "Response", "WorkerEntrypoint", "WorkflowEntrypoint", "fetch"]


class _Message:
    def __init__(self, body: str | builtins.bytes | None, headers: Mapping[str, str] | None) -> None:
        self.headers = httpx.Headers(headers)
        self.body_used = False
        self._body = body.encode() if isinstance(body, str) else body or b""

    async def bytes(self) -> builtins.bytes:
        if self.body_used:
            raise OSError("The body has been read already, and a Worker can read it only once.")
        self.body_used = True
        return self._body

    async def text(self) -> str:
        return (await self.bytes()).decode()

    async def json(self, **options: Any) -> Any:
        return json_module.loads(await self.bytes(), **options)


class Request(_Message):
    def __init__(
        self,
        url: str,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        body: str | builtins.bytes | None = None,
    ) -> None:
        super().__init__(body, headers)
        self.url, self.method = url, HTTPMethod.__members__.get(method.upper(), method)

    aread = _Message.bytes  # the dispatch routes also take httpx's requests, which have this name for it


class Response(_Message):
    def __init__(
        self,
        body: str | builtins.bytes | None = None,
        status: int | None = None,
        status_text: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(body, str | builtins.bytes | None):
            raise TypeError(f"A Response takes text or bytes, not {type(body).__name__}. Use Response.from_json.")
        super().__init__(body, headers)
        self.status, self.status_text = int(status or 200), status_text

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @staticmethod
    def from_json(data: Any, status: int = 200, status_text: str = "", headers: Any = None) -> Response:
        response = Response(json_module.dumps(data), status, status_text, headers)
        response.headers.setdefault("content-type", "application/json")
        return response

    @staticmethod
    def redirect(url: str, status: int = 302) -> Response:
        return Response(None, status, headers={"location": url})


_tls_settings = cache(httpx.create_ssl_context)  # reading the certificates takes longer than a local request


async def fetch(resource: str | Request, **options: Any) -> Response:
    request = resource if isinstance(resource, Request) else Request(resource, **options)
    try:
        async with httpx.AsyncClient(follow_redirects=True, timeout=None, verify=_tls_settings()) as client:
            content = await request.bytes()
            reply = await client.request(request.method, request.url, headers=request.headers, content=content)
    except httpx.RequestError as error:
        raise OSError(str(error)) from error
    return Response(reply.content, reply.status_code, reply.reason_phrase, reply.headers)


async def serve(handler: Any, request: httpx.Request) -> httpx.Response:
    """Call a Worker's `fetch` as the runtime would."""
    reply = await handler.fetch(Request(str(request.url), request.method, request.headers, await request.aread()))
    if isinstance(reply, httpx.Response):
        return reply
    reply.headers.pop("content-encoding", None)  # what `fetch` returned has been decoded
    return httpx.Response(reply.status, headers=reply.headers, content=await reply.bytes())
