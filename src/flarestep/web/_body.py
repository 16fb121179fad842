"""Request bodies, read no further than a limit and no longer than a deadline."""

import asyncio
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

DEADLINE_SECONDS = 30.0
MAX_BYTES_HELD = 64 * 1024 * 1024
_CONNECTION_BYTES = 64 * 1024  # charged to each upload, which caps their number too
_MAX_FIELDS = 70  # a page of runs may be ticked


class Uploads:
    """The bodies that are on their way. Past the cap the oldest are cut off, so stalled ones keep nobody out."""

    def __init__(self) -> None:
        self._held: dict[asyncio.Timeout, int] = {}
        self.bytes_held = 0

    async def read_body(self, request: Request, limit: int) -> bytes | None:
        """None for a body over the limit."""
        if int(request.headers.get("content-length", 0)) > limit:
            return None
        body, deadline = bytearray(), asyncio.timeout(DEADLINE_SECONDS)
        try:
            async with deadline:
                self._held[deadline] = 0
                self._charge(deadline, _CONNECTION_BYTES)
                async for chunk in request.stream():
                    if len(body) + len(chunk) > limit:
                        return None
                    body += chunk
                    self._charge(deadline, len(chunk))
            return bytes(body)
        except ClientDisconnect:
            raise HTTPException(400, "The request was cut short.") from None
        except TimeoutError:
            problem = "The request's body took too long to arrive, so nothing was changed. Send it again."
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        finally:
            self.bytes_held -= self._held.pop(deadline, 0)
            body.clear()  # an error's traceback would keep it

    def _charge(self, upload: asyncio.Timeout, size: int) -> None:
        if upload in self._held:
            self._held[upload] += size
            self.bytes_held += size
        while self.bytes_held > MAX_BYTES_HELD:
            self.bytes_held -= self._held.pop(oldest := next(iter(self._held)))
            if not oldest.expired():
                oldest.reschedule(0)

    async def read_form(self, request: Request, limit: int) -> dict[str, str]:
        if (body := await self.read_body(request, limit)) is None:
            raise HTTPException(413, "The form is too large, and nothing was changed. A value may be up to 1 MiB.")
        try:
            return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=_MAX_FIELDS))
        except ValueError:
            raise HTTPException(400, "The form cannot be read. Reload the page and send it again.") from None
