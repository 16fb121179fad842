"""The ASGI app: the inspector under /ui, and the dispatch routes beside it."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.routing import Mount, Route

from flarestep.client._async_client import AsyncClient
from flarestep.core.define._registry import Registry
from flarestep.core.values._errors import InvalidInputError
from flarestep.protocol import _endpoint as protocol
from flarestep.web._body import Uploads
from flarestep.web._inspector import Inspector


def create_app(url_or_client: str | AsyncClient, *, token: str, registry: Registry | None = None) -> Starlette:
    """An ASGI app that executes no runs. It may be mounted under a prefix, and needs no lifespan.

    A `registry` lets it check payloads as they are dispatched, and show schedules. A client is the caller's to close.
    """
    token = check_token(token)
    if not isinstance(url_or_client, str | AsyncClient):
        raise InvalidInputError(f"The server takes a URL or an AsyncClient, not a {type(url_or_client).__name__}.")
    client = client_for(url_or_client, token) if isinstance(url_or_client, str) else url_or_client

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        if client is not url_or_client:
            await client.aclose()

    uploads = Uploads()
    dispatch = partial(_dispatch, protocol.Endpoint(client.adapter, token, registry), uploads)
    routes = [
        Route("/", _to_inspector),
        Route("/ui", _to_inspector),
        Mount("/ui", routes=Inspector(client, token, registry, uploads).routes()),
        Route("/{path:path}", dispatch, methods=["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


def client_for(url: str, token: str, **options: Any) -> AsyncClient:
    """A Worker is asked with the server's own token, unless the environment has one for it."""
    if url.strip().lower().startswith(("http:", "https:")) and not os.environ.get("FLARESTEP_TOKEN", "").strip():
        options["token"] = token
    return AsyncClient(url, **options)


def check_token(token: object) -> str:
    if not isinstance(token, str) or len(token.strip()) < protocol.SHORTEST_TOKEN:
        raise InvalidInputError(
            f"The server needs a token of {protocol.SHORTEST_TOKEN} characters or more, since whoever guesses it can "
            "start and cancel runs. Make one with `openssl rand -hex 32`."
        )
    return token.strip()


async def _to_inspector(request: Request) -> Response:
    inspector, query = f"{quote(request.scope.get('root_path', '').rstrip('/'))}/ui/", request.url.query
    return RedirectResponse(f"{inspector}?{query}" if query else inspector)


async def _dispatch(endpoint: protocol.Endpoint, uploads: Uploads, request: Request) -> Response:
    reply = await endpoint.handle(
        protocol.Request(
            request.method,
            quote(request.path_params["path"]),
            request.scope["query_string"].decode(errors="replace"),
            request.headers.get("authorization"),
            partial(uploads.read_body, request, protocol.MAX_BODY_BYTES),
            request.headers.get("last-event-id"),
        )
    )
    if reply.chunks is not None:
        headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(reply.chunks, reply.status, headers, reply.content_type)
    return Response(reply.body, reply.status, {"X-Content-Type-Options": "nosniff"}, reply.content_type)
