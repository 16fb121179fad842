"""The inspector's routes, and the door that every one of them is behind."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import TypeAlias

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from flarestep.client._async_client import AsyncClient
from flarestep.core.define._registry import Registry
from flarestep.core.values._errors import SendError, WorkflowError
from flarestep.core.values._json import MAX_MESSAGE_BYTES
from flarestep.core.values._sealed import LOCKED
from flarestep.protocol._endpoint import tokens_match
from flarestep.web._body import Uploads
from flarestep.web._jobs import Jobs
from flarestep.web._sessions import SESSION_MILLIS, Sessions, cookie_name, is_from_another_origin
from flarestep.web._submissions import Submissions
from flarestep.web._visit import Visit, status_code_of
from flarestep.web.pages import _actions, _bulk, _find, _lists, _overview, _run, _schedules

Page: TypeAlias = Callable[[Visit], Awaitable[Response]]

_MAX_SIGN_IN_BYTES = 16 * 1024
_MAX_FORM_BYTES = 3 * MAX_MESSAGE_BYTES + _MAX_SIGN_IN_BYTES  # percent-encoding can triple a value
_OUTAGE_SECONDS = 3
_HEADINGS = {404: "That is not here", LOCKED: "That is encrypted, and this server cannot open it"}
_ASSETS = {"style.css": "text/css", "icon.svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Inspector:
    def __init__(self, client: AsyncClient, token: str, registry: Registry | None, uploads: Uploads) -> None:
        self._client, self._token, self._registry = client, token, registry
        self._sessions = Sessions(token)
        self._uploads, self._submissions, self._jobs = uploads, Submissions(), Jobs()
        self._sign_ins = Uploads()  # apart, or strangers could crowd out those who have the token

    def routes(self) -> list[Route]:
        private: list[tuple[str, str, Page]] = [
            ("GET", "/", _overview.overview),
            ("GET", "/runs", _lists.runs),
            ("GET", "/dead-letters", _lists.dead_letters),
            ("GET", "/blocked", _lists.blocked),
            ("GET", "/schedules", _schedules.schedules),
            ("GET", "/find", _find.find),
            ("GET", "/run", _run.run),
            ("POST", "/run", _actions.act),
            ("GET", "/value", _run.value),
            ("GET", "/many", _bulk.ask),
            ("POST", "/many", _bulk.ask),
            ("POST", "/progress", _bulk.start),
            ("GET", "/progress", _bulk.progress),
            ("POST", "/stop", _bulk.stop),
            ("GET", "/sign-out", _to_first_page),
            ("POST", "/sign-out", _sign_out),
            ("GET", "/{unknown:path}", _no_such_page),
        ]
        pages: list[tuple[str, str, Page]] = [
            *[("GET", f"/{name}", partial(_asset, name)) for name in _ASSETS],
            ("GET", "/sign-in", self._offer_sign_in),
            ("POST", "/sign-in", self._sign_in),
            *[(method, path, partial(self._admit, page)) for method, path, page in private],
        ]
        return [Route(path, partial(self._answer, page), methods=[method]) for method, path, page in pages]

    async def _answer(self, page: Page, request: Request) -> Response:
        visit = Visit(request, self._client, self._registry, self._submissions, self._jobs)
        try:
            if request.method == "POST" and is_from_another_origin(request):
                raise HTTPException(403, "This request came from another site, so nothing was changed.")
            response = await page(visit)
        except HTTPException as error:
            response = _explain(visit, error.status_code, error.detail)
            response.headers.update(error.headers or {})
        except WorkflowError as error:
            is_outage = isinstance(error, SendError) and error.retryable
            response = _explain(visit, status_code_of(error), str(error), is_outage=is_outage)
        response.headers.update(_HEADERS)
        return response

    async def _admit(self, page: Page, visit: Visit) -> Response:
        request, session = visit.request, _session_of(visit)
        if not self._sessions.is_live(session):
            problem = "You were signed out, so nothing was changed." if request.method == "POST" else None
            return visit.render("sign_in.html", 401, then=_way_back(visit), problem=problem)
        visit.form_key = self._sessions.form_key(session)
        if request.method == "POST":
            visit.form = await self._uploads.read_form(request, _MAX_FORM_BYTES)
            if not tokens_match(visit.form.get("form_key", ""), visit.form_key):
                raise HTTPException(403, "This form is from an earlier sign-in, so nothing was changed.")
        return await page(visit)

    async def _offer_sign_in(self, visit: Visit) -> Response:
        if self._sessions.is_live(_session_of(visit)):
            return visit.redirect()
        return visit.render("sign_in.html", then="", problem=None)

    async def _sign_in(self, visit: Visit) -> Response:
        form = await self._sign_ins.read_form(visit.request, _MAX_SIGN_IN_BYTES)
        then = form.get("then", "")
        if not tokens_match(form.get("token", "").strip(), self._token):
            return visit.render("sign_in.html", 401, then=then, problem="That is not this server's token.")
        response = visit.redirect(then)  # always below the inspector's own path
        response.set_cookie(
            cookie_name(visit.request),
            self._sessions.begin(_session_of(visit)),
            max_age=SESSION_MILLIS // 1000,
            path=visit.base,
            secure=visit.request.scope["scheme"] == "https" or visit.request.headers.get("origin", "")[:6] == "https:",
            httponly=True,
            samesite="lax",  # so that a link in an alert opens its run
        )
        return response


def _session_of(visit: Visit) -> str:
    return visit.request.cookies.get(cookie_name(visit.request), "")


def _way_back(visit: Visit) -> str:
    """The page that was asked for, or the one that a form came from."""
    page, mark, query = visit.here.partition("?")
    if visit.request.method == "GET" or page == "run":
        return visit.here
    return f"runs{mark}{query}" if page in ("many", "progress") else ""


def _explain(visit: Visit, status_code: int, problem: str, *, is_outage: bool = False) -> Response:
    is_form, advice = visit.request.method == "POST", None
    if is_outage and is_form:
        advice = "The request may or may not have arrived. Look at how the run stands before you send it again."
    elif is_outage:
        advice = "Nothing is known about the runs meanwhile. This page tries again by itself."
        visit.keep_current(_OUTAGE_SECONDS, visit.here)
    return visit.render(
        "problem.html",
        status_code,
        heading="The backend is out of reach" if is_outage else _HEADINGS.get(status_code, "That did not work"),
        problem=problem,
        advice=advice,
        typed={name: visit.form[name] for name in ("payload", "result") if name in visit.form},
        back=visit.url(_way_back(visit)) if is_form else None,  # a reload would only send the same form again
    )


async def _to_first_page(visit: Visit) -> Response:
    return visit.redirect()


async def _sign_out(visit: Visit) -> Response:
    response = visit.redirect()
    response.delete_cookie(cookie_name(visit.request), path=visit.base)
    return response


async def _asset(name: str, _: Visit) -> Response:
    return Response((files("flarestep.web") / "static" / name).read_bytes(), media_type=_ASSETS[name])


async def _no_such_page(_: Visit) -> Response:
    raise HTTPException(404, "There is no such page.")
