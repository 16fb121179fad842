"""One request to the inspector, and the means to answer it."""

import uuid
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from datetime import datetime
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from flarestep.client._async_client import AsyncClient
from flarestep.core.define._registry import Registry
from flarestep.core.values._durations import from_epoch_millis
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, WorkflowError
from flarestep.core.values._json import dumps
from flarestep.core.values._names import digest
from flarestep.web._jobs import Jobs
from flarestep.web._submissions import Submissions
from flarestep.web._templates import TEMPLATES

T = TypeVar("T")


@dataclass(slots=True)
class Visit:
    request: Request
    client: AsyncClient
    registry: Registry | None
    submissions: Submissions
    jobs: Jobs
    form_key: str = ""
    """Empty until the visitor is known to have signed in."""
    form: dict[str, str] = field(default_factory=dict)
    form_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells the forms on the page that is being made from those on any other."""
    _refresh: str = ""

    @property
    def base(self) -> str:
        return quote(self.request.scope["root_path"])

    @property
    def here(self) -> str:
        """This page and its query, relative to the inspector."""
        scope = self.request.scope
        page, query = scope["path"].rpartition("/")[2], scope["query_string"].decode(errors="replace")
        return f"{quote(page)}?{quote(query, safe='%=&+/:,')}" if query else quote(page)

    @property
    def now(self) -> datetime:
        return from_epoch_millis(self.client.adapter.now())

    def param(self, name: str) -> str:
        return self.request.query_params.get(name, "").strip()

    def url(self, path: str = "", /, **query: object) -> str:
        given = {name: value for name, value in query.items() if value}
        return f"{self.base}/{path}?{urlencode(given)}" if given else f"{self.base}/{path}"

    def redirect(self, path: str = "", /, **query: object) -> Response:
        return RedirectResponse(self.url(path, **query), 303)

    def keep_current(self, seconds: int | None, path: str = "", /, **query: object) -> None:
        """Have the browser load this address after a while. The pages have no scripts, so that is how they update."""
        if seconds is not None and not self.param("still"):
            self._refresh = f"{seconds}; url={self.url(path, **query)}"

    async def once(self, perform: Callable[[], Coroutine[Any, Any, str]]) -> str:
        if "form_id" not in self.form:
            return await perform()
        return await self.submissions.once(digest(self.here, dumps(self.form)), perform)

    def render(self, template: str, status_code: int = 200, /, **values: Any) -> Response:
        query = {name: value for name, value in self.request.query_params.items() if name not in ("did", "still")}
        page = self.here.partition("?")[0]
        common = {
            "url": self.url,
            "now": self.now,
            "form_key": self.form_key,
            "form_id": self.form_id,
            "is_live": bool(self._refresh),
            "this_page": lambda **more: self.url(page, **query | more),
        }
        headers = {"Refresh": self._refresh} if self._refresh else None
        return HTMLResponse(TEMPLATES.get_template(template).render(common | values), status_code, headers)


def status_code_of(error: WorkflowError) -> int:
    if isinstance(error, NotFoundError):
        return 404
    if isinstance(error, InvalidInputError):
        return 400
    return error.status_code if isinstance(error, SendError) and error.status_code in (409, 423, 501, 503) else 502


async def if_supported(request: Awaitable[T]) -> T | None:
    """None from a backend that has no index of its runs."""
    try:
        return await request
    except SendError as error:
        if error.status_code != HTTPStatus.NOT_IMPLEMENTED:
            raise
    return None
