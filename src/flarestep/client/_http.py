"""The client's side of the dispatch protocol."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from flarestep.client._batches import Results, send_batches
from flarestep.client._finding import cut_page, size_of
from flarestep.client._reply import NO_WORKFLOW_NAME, REPEATABLE
from flarestep.client._streams import Page
from flarestep.client._transport import DEFAULT_RETRY, MAX_CONNECTIONS, Transport, path_segment
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._refusals import no_such_run
from flarestep.core.model._status import History, RunFilter, RunPage, RunStatus, StepWindow
from flarestep.core.model._wire import read_history, read_status
from flarestep.core.model.finding._overview import Counts, Overview
from flarestep.core.model.finding._wire import read_counts, read_overview, write_filter
from flarestep.core.ports import Action, Event
from flarestep.core.values._durations import LONGEST, Duration, wall_clock
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, WorkflowError, unsupported
from flarestep.core.values._names import to_run_id
from flarestep.core.values._retry import Retry

if TYPE_CHECKING:
    import httpx

# The protocol tells what is wrong with an item only by these phrases.
_INVALID = re.compile(r"invalid event structure|workflow payload validation failed", re.IGNORECASE)
_UNKNOWN = re.compile(r'unknown workflow|no cloudflare workflow binding|workflow ".*" is not registered', re.IGNORECASE)
_DUPLICATE = re.compile(
    r"instance.*already[ _]exists|refusing an unverified existing id|^cloudflare workflow receipt conflict for ",
    re.IGNORECASE,
)
_NOT_AT_THE_TYPESCRIPT_HANDLER = "No status binding"
_IDS_REMEMBERED = 10_000
_FIRST_FILTERS = ("name", "state", "after", "before")  # those of an endpoint that does not say which it knows


class HttpAdapter:
    """Talks to a dispatch endpoint: a Worker, `flarestep serve`, or the TypeScript SDK's handler.

    `token` defaults to `FLARESTEP_TOKEN`. `timeout` and `retry` apply to each request.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: Duration = 10,
        retry: Retry = DEFAULT_RETRY,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        token = os.environ.get("FLARESTEP_TOKEN") if token is None else token
        self._http = Transport(url, token, timeout, retry, transport)
        self._open_looks = 0
        self._is_typescript: bool | None = None
        """Whether the TypeScript SDK's handler is at the URL. None until a reply has shown it."""
        self._owners: dict[str, str] = {}
        """The workflows of the latest ids, which that handler does not keep apart."""

    def now(self) -> int:
        return wall_clock()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        results: Results = {}
        texts: dict[int, str] = {}
        try:
            for position, envelope in enumerate(envelopes):
                text = _as_its_caller_named_it(envelope).to_json()
                if (loss := self._lost_on_typescript(envelope, text)) and await self._meets_typescript():
                    results[position] = InvalidInputError(f"The TypeScript SDK's handler is at this URL. {loss}")
                else:
                    texts[position] = text
        except WorkflowError as error:
            return [error] * len(envelopes)
        results |= await send_batches(texts.items(), partial(self._create_batch, envelopes))
        return [results[position] for position in range(len(envelopes))]

    def _lost_on_typescript(self, envelope: Envelope, text: str) -> str | None:
        """What the TypeScript SDK's handler would get wrong, in some of its versions without a word."""
        if self._is_typescript is False:
            return None
        run = envelope.address
        if text.endswith('"payload":{}}') and envelope.payload not in (None, {}):
            if isinstance(envelope.payload, dict):
                return f"The payload of {run} is too large to reach it. Store the data elsewhere and pass a reference."
            return f'It would read the payload of {run} as {{}}. Send an object, such as {{"items": [...]}}.'
        if (envelope.scheduled_millis or 0) > envelope.created_millis + LONGEST:
            return f"It cannot hold {run} back for over 365 days. Choose a nearer start."
        if envelope.run_id != envelope.id:
            if (owner := self._owners.setdefault(envelope.run_id, envelope.name)) != envelope.name:
                return f'It would take {run} for the run of "{owner}" that has this id. Give it an id of its own.'
            if len(self._owners) > _IDS_REMEMBERED:
                del self._owners[next(iter(self._owners))]
        return None

    async def _meets_typescript(self) -> bool:
        """Both kinds of endpoint refuse a status request that names no workflow, each in its own words."""
        if self._is_typescript is None:
            reply = await self._http.request("GET", "/status/wf_")
            if reply.status not in (200, 400, 404, 405):
                raise self._http.refusal(reply, str(reply.data.get("error") or reply.text))
            self._is_typescript = reply.data.get("error") not in (None, NO_WORKFLOW_NAME)
        return self._is_typescript

    async def _create_batch(self, envelopes: Sequence[Envelope], batch: dict[int, str], results: Results) -> None:
        for attempt in range(1, self._http.retry.attempts + 1):
            if attempt > 1:
                await self._http.pause(attempt - 1)
            data = await self._call("POST", "/dispatch", body=f'{{"events":[{",".join(batch.values())}]}}')
            with self._http.reading():
                results.update(self._read_items(data, {position: envelopes[position].run_id for position in batch}))
                if any("created" in instance for instance in data.get("instances", ())):
                    self._is_typescript = False
            batch = {position: text for position, text in batch.items() if _is_worth_resending(results[position])}
            if not batch:
                return

    def _read_items(self, data: dict[str, Any], ids: dict[int, str]) -> Iterator[tuple[int, bool | WorkflowError]]:
        accepted = dict.fromkeys(data["ids"], True)
        for instance in reversed(data.get("instances", ())):
            accepted[instance["id"]] = instance.get("created", True)
        errors = data.get("errors", ())
        by_index = {error["index"]: error for error in errors if "index" in error}
        by_id = {error["id"]: error for error in errors if "index" not in error}
        for index, (position, run_id) in enumerate(ids.items()):
            if index not in by_index and run_id in accepted:
                yield position, accepted[run_id]
                accepted[run_id] = False
                continue
            error = by_index.get(index) or by_id.get(run_id) or {"error": "The reply does not mention this run."}
            reason = self._http.redact(str(error["error"]))
            if _INVALID.match(reason):
                yield position, InvalidInputError(reason)
            elif _UNKNOWN.match(reason):
                yield position, NotFoundError(reason)
            else:
                duplicate = index not in by_index and _DUPLICATE.search(reason)  # only the TypeScript handler's way
                yield position, False if duplicate else SendError(reason, retryable=error.get("retryable", True))

    async def status(self, run: RunAddress, wait_seconds: float = 0) -> RunStatus:
        # A held request takes up a connection, and many awaited runs must not starve a dispatch.
        hold = wait_seconds if self._open_looks < MAX_CONNECTIONS // 2 else 0
        self._open_looks += 1
        try:
            data = await self._call("GET", "/status", run, {"wait": f"{hold:.3f}"} if hold else {}, extra_seconds=hold)
        finally:
            self._open_looks -= 1
        with self._http.reading():
            _ = data["status"]
            return read_status(data, run)

    async def history(self, run: RunAddress) -> History:
        data = await self._call("GET", "/history", run)
        with self._http.reading():
            return read_history(data)

    async def history_page(self, run: RunAddress, window: StepWindow) -> History:
        query = _given(limit=size_of(window), cursor=window.after, newest_first=window.newest_first)
        data = await self._call("GET", "/history", run, query)
        with self._http.reading():
            history = read_history(data)
        return cut_page(history, window) if history.total is None else history  # an older endpoint gives it whole

    async def read_stream(self, run: RunAddress, after: int, wait_seconds: float) -> Page:
        hold = wait_seconds if self._open_looks < MAX_CONNECTIONS // 2 else 0
        self._open_looks += 1
        try:
            query = {"after": str(after), "wait": f"{hold:.3f}"}
            data = await self._call("GET", "/items", run, query, extra_seconds=hold)
        finally:
            self._open_looks -= 1
        with self._http.reading():
            page = Page([(int(number), str(text)) for number, text in data["items"]], bool(data["ended"]))
        if not (page.items or page.has_ended):
            await asyncio.sleep(wait_seconds - hold)
        return page

    async def ask_about_keys(self, run: RunAddress | None) -> dict[str, Any]:
        return await self._call("GET", "/keys", run)

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None:
        self._expect_ok(await self._call("POST", "/events", run, {"type": event_type, "id": event.id}, body=event.json))

    async def send_or_start(self, envelope: Envelope, event_type: str, event: Event) -> bool:
        query, body = {"type": event_type, "id": event.id}, f'{{"run":{envelope.to_json()},"event":{event.json}}}'
        data = await self._call("POST", "/send-or-start", query=query, body=body)
        with self._http.reading():
            return bool(data["created"])

    async def control(self, run: RunAddress, action: Action) -> None:
        repeat = action is Action.RESTART_REPEATING_EFFECTS
        verb = Action.RESTART if repeat else action
        query = {"repeat_effects": "true"} if repeat else {}
        self._expect_ok(await self._call("POST", f"/{verb}", run, query, resend=verb in REPEATABLE, extra_seconds=20))

    def _expect_ok(self, data: dict[str, Any]) -> None:
        """Some other service at the URL may answer 200 to anything."""
        with self._http.reading():
            _ = data["ok"]

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        query = write_filter(where)
        data = await self._call("GET", "/runs", query=query | _given(limit=limit, cursor=cursor))
        with self._http.reading():
            if ignored := query.keys() - set(data.get("filters", _FIRST_FILTERS)):
                raise unsupported(f"The endpoint cannot filter runs by {min(ignored)}. Upgrade flarestep there.")
            return RunPage(
                [read_status(row, RunAddress(row["name"], row["id"])) for row in data["runs"]], data["cursor"]
            )

    async def count_runs(self, where: RunFilter) -> Counts:
        data = await self._call("GET", "/counts", query=write_filter(where), extra_seconds=20)
        with self._http.reading():
            return read_counts(data)

    async def overview(self, workflow: str | None) -> Overview:
        data = await self._call("GET", "/overview", query=_given(name=workflow))
        with self._http.reading():
            return read_overview(data)

    async def _call(
        self,
        method: str,
        path: str,
        run: RunAddress | None = None,
        query: dict[str, Any] | None = None,
        *,
        body: str | None = None,
        resend: bool = True,
        extra_seconds: float = 0,
    ) -> dict[str, Any]:
        send = partial(self._http.request, method, body=body, resend=resend, extra_seconds=extra_seconds)
        if run is None:
            reply = await send(path, query=query)
        else:
            # Our own endpoint looks under both ids by itself. The TypeScript handler takes an id as it stands.
            for run_id in dict.fromkeys([to_run_id(*run), run.instance_id]):
                reply = await send(f"{path}/{path_segment(run_id)}", query={"name": run.workflow, **(query or {})})
                if reply.status != 404 or _NOT_AT_THE_TYPESCRIPT_HANDLER not in reply.text:
                    break
        data = reply.data
        if reply.status == 200 and data:
            return data
        reason = str(data.get("error") or reply.text)
        if reply.status == 404 and run is not None and "error" in data:
            raise NotFoundError(self._http.redact(reason)) if _UNKNOWN.match(reason) else no_such_run(run)
        if reply.status == 404 and _UNKNOWN.match(reason):
            raise NotFoundError(self._http.redact(reason))
        if reply.status == 400 and "error" in data:
            raise InvalidInputError(self._http.redact(reason))
        hint = f"Check that the URL is the base of a dispatch endpoint that has {method} {path}{'/:id' if run else ''}."
        raise self._http.refusal(reply, reason, hint if reply.status in (200, 404, 405) else "", resend=resend)


def _given(**query: object) -> dict[str, str]:
    return {key: str(value) for key, value in query.items() if value is not None}


def _as_its_caller_named_it(envelope: Envelope) -> Envelope:
    """Our own endpoint qualifies the id again. The TypeScript handler must get the one that its own client sends."""
    return envelope if envelope.run_id == envelope.id else dataclasses.replace(envelope, id=envelope.run_id)


def _is_worth_resending(result: bool | WorkflowError) -> bool:
    return isinstance(result, SendError) and result.retryable
