import asyncio
from functools import partial
from itertools import chain
from typing import Any, ClassVar
from urllib.parse import urlsplit

from flarestep.cloudflare._configured import Configured
from flarestep.cloudflare._platform import platform
from flarestep.core.cron._cron import Cron
from flarestep.core.define._cron_runs import cron_envelope
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope
from flarestep.core.ports import Adapter
from flarestep.core.values._durations import MINUTE, SECOND, Duration, to_millis
from flarestep.core.values._errors import SendError, WorkflowError
from flarestep.protocol._endpoint import MAX_BODY_BYTES, Endpoint, Request
from flarestep.protocol._rate_limit import RateLimit

_CRON_PAUSE_SECONDS = (1, 2, 5, 10, 30)


async def handle_request(
    request: Any, adapter: Adapter, *, token: str | None, registry: Registry | None = None, prefix: str = ""
) -> Any:
    """Serve the dispatch routes under `prefix` from inside your own `fetch`."""
    return await _serve(request, Endpoint(adapter, token, registry), prefix)


async def _serve(request: Any, endpoint: Endpoint, prefix: str) -> Any:
    method, url, authorization = platform.read_request(request)
    parts, prefix = urlsplit(url), f"/{prefix.strip('/')}".rstrip("/")
    if not parts.path.startswith(f"{prefix}/"):
        return platform.respond(404, "Not Found", "text/plain")
    read_body = partial(platform.read_body, request, MAX_BODY_BYTES)
    last_event_id = platform.read_header(request, "last-event-id")
    inner = Request(method, parts.path.removeprefix(prefix), parts.query, authorization, read_body, last_event_id)
    reply = await endpoint.handle(inner)
    if reply.chunks is not None:
        return platform.respond_in_chunks(reply.chunks, reply.content_type)
    return platform.respond(reply.status, reply.body, reply.content_type)


class DispatchEntrypoint(Configured, platform.WorkerBase):  # type: ignore[misc]
    """Serves the dispatch routes and fires schedules. Subclass it under the name `Default`."""

    token_secret: ClassVar[str] = "FLARESTEP_TOKEN"
    prefix: ClassVar[str] = ""
    retention: ClassVar[Duration] = "3 days"
    """How long Cloudflare keeps finished instances, and so recognises a repeat. Cron catch-up stays inside it."""
    rate_limit: ClassVar[int | None] = None
    """The most `POST /dispatch` requests that one isolate takes in a second. It answers the rest with 429."""
    _rate_limiter: ClassVar[RateLimit | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        to_millis(cls.retention, "retention")
        cls._rate_limiter = None if cls.rate_limit is None else RateLimit(cls.rate_limit)

    async def fetch(self, request: Any) -> Any:
        token = getattr(self.env, self.token_secret, None)
        token = token if isinstance(token, str) else None
        return await _serve(
            request, Endpoint(self._adapter(), token, self._registry(), self._rate_limiter), self.prefix
        )

    async def scheduled(self, controller: Any, env: Any = None, ctx: Any = None) -> None:
        from flarestep.cloudflare.triggers._bookmarks import Bookmarks
        from flarestep.cloudflare.triggers._triggers import due_without_cursor

        adapter, retention = self._adapter(), to_millis(self.retention, "retention")
        fired_at, trigger = int(platform.member(controller, "scheduledTime")), platform.member(controller, "cron")
        problems: list[WorkflowError] = []

        async def owed(workflow: Workflow[Any, Any], cron: Cron) -> list[Envelope]:
            own = retention if workflow.retention is None else workflow.retention.shortest_on_cloudflare
            due = due_without_cursor(cron, fired_at, min(retention, own), trigger=trigger or None)
            if cron.missed == "skip" and not due:
                return []
            since = now = fired_at - fired_at % MINUTE
            try:
                since = await Bookmarks(adapter, workflow.name, cron).in_force_since(now)
            except WorkflowError as error:  # a later firing catches up, and what is due now must not wait for it
                problems.append(error)
            return [cron_envelope(workflow, cron, time, max(adapter.now(), fired_at)) for time in due if time >= since]

        due = await asyncio.gather(*(owed(workflow, cron) for workflow in self._registry() for cron in workflow.crons))
        problems[:0] = await self._start_all(adapter, list(chain.from_iterable(due)))
        if problems:  # which shows in the trigger's own log
            raise problems[0]

    async def _start_all(self, adapter: Adapter, due: list[Envelope]) -> list[WorkflowError]:
        """Start every run that can be started, and return why the others were not."""
        refused: list[WorkflowError] = []
        for seconds in (*_CRON_PAUSE_SECONDS, 0):
            again = []
            for envelope, result in zip(due, await adapter.create(due), strict=True):
                if seconds and isinstance(result, SendError) and result.retryable:
                    again.append(envelope)
                elif isinstance(result, WorkflowError):
                    refused.append(result)
            if not (due := again):
                break
            await platform.pause(self._find_binding(due[0].name), seconds * SECOND)
        return refused
