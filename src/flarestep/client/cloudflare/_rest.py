"""Cloudflare's REST API for Workflows."""

from __future__ import annotations

import asyncio
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from flarestep.client._batches import Results, creation_json, send_batches
from flarestep.client._keys import host_keys
from flarestep.client._reply import REPEATABLE, Reply, UnconfirmedError
from flarestep.client._transport import DEFAULT_RETRY, Transport, path_segment
from flarestep.client.cloudflare._allowance import allowance_of
from flarestep.client.cloudflare._errands import is_errand_id
from flarestep.client.cloudflare._instances import Change, InstanceAdapter
from flarestep.client.cloudflare._listing import LARGEST_PAGE, Listing
from flarestep.client.cloudflare._look import Instance
from flarestep.client.cloudflare._rest_steps import KINDS, explains_a_block, is_cut, log_step
from flarestep.client.cloudflare._step_log import StepLog
from flarestep.client.cloudflare._wording import refusal_in
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._refusals import has_ended, no_such_run
from flarestep.core.model._status import RunFilter, RunPage, RunStatus, State
from flarestep.core.model._wire import decoded, read_time
from flarestep.core.ports import Event
from flarestep.core.values._durations import Duration, to_iso
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError, WorkflowError, unsupported
from flarestep.core.values._json import dumps
from flarestep.core.values._names import MAX_WORKFLOW_NAME_LENGTH, to_cloudflare_name
from flarestep.core.values._retry import Retry

if TYPE_CHECKING:
    import httpx

_API = "https://api.cloudflare.com/client/v4"
_INTERNAL_ERROR = 10001
_OUTPUTS_AT_ONCE = 8
_CLOSING_SECONDS = (0.05, 0.25, 0.5, 1, 2, 4, 8, 0)
_REREAD_SECONDS = 60.0
_POLLS_REMEMBERED = 10_000
_OTHER_ROUTES = ("batch", "terminate", "terminateAll", ".", "..")  # in the place of an id, these address no instance
_STATUS_WORDS = {State.FAILED: "errored", State.CANCELLED: "terminated"} | {
    state: state.value for state in (State.QUEUED, State.RUNNING, State.WAITING, State.PAUSED, State.COMPLETE)
}


class _Poll(NamedTuple):
    progress: str
    next_reading: float
    """When the steps are worth reading, if the progress is still the same."""


class RestAdapter(InstanceAdapter):
    """Creates and controls instances through Cloudflare's API, with no dispatch Worker in between.

    `workflow` is the `name` under `[[workflows]]`, or a function from a flarestep workflow's name to it. The other
    defaults come from `CLOUDFLARE_ACCOUNT_ID`, `CLOUDFLARE_API_TOKEN`, `CLOUDFLARE_API_BASE_URL` and
    `FLARESTEP_ENCRYPTION_KEYS`.
    """

    def __init__(
        self,
        workflow: str | Callable[[str], str] | None = None,
        *,
        account_id: str | None = None,
        token: str | None = None,
        base_url: str | None = None,
        timeout: Duration = 30,
        retry: Retry = DEFAULT_RETRY,
        transport: httpx.AsyncBaseTransport | None = None,
        encryption_keys: str | None = None,
    ) -> None:
        self.keys = host_keys(encryption_keys)
        account = _setting(account_id, "CLOUDFLARE_ACCOUNT_ID", "account_id")
        if not re.fullmatch(r"[\w-]+", account, re.ASCII):
            raise InvalidInputError("The Cloudflare account id is malformed. Copy it from `wrangler whoami`.")
        base = (base_url or os.environ.get("CLOUDFLARE_API_BASE_URL") or _API).strip().rstrip("/")
        url = f"{base}/accounts/{account}/workflows"
        self._http = Transport(url, _setting(token, "CLOUDFLARE_API_TOKEN", "token"), timeout, retry, transport)
        self._workflow = workflow
        self._allowance = allowance_of(url)
        self._listing = Listing(self._list_instances, self._is_superseded)
        self._polls: dict[RunAddress, _Poll] = {}

    async def aclose(self) -> None:
        await self._http.aclose()

    def _instances(self, workflow: str) -> str:
        if callable(self._workflow):
            name = self._workflow(workflow)
        else:
            name = self._workflow or to_cloudflare_name(workflow, MAX_WORKFLOW_NAME_LENGTH)
        if not name:
            raise NotFoundError(f"No Cloudflare Workflow for {workflow}. Return its name from the workflow= hook.")
        return f"/{path_segment(name)}/instances"

    async def _request(self, method: str, path: str, *, polling: bool = False, **options: Any) -> Reply:
        take_turn = partial(self._allowance.take, polling=polling)
        return await self._http.request(method, path, take_turn=take_turn, **options)

    def _result(self, reply: Reply, run: RunAddress | None = None, *, resend: bool = True) -> dict[str, Any]:
        data = reply.data
        if reply.status < 300 and data.get("success"):
            return data
        codes, reason = _errors(reply)
        if run is not None and refusal_in(reason, codes) in ("not-found", "invalid-id"):
            raise no_such_run(run)
        if run is not None and refusal_in(reason, codes) == "ended":
            raise has_ended(run, "take this request")
        hint = "Check the account, and that the workflow is deployed under this name." if reply.status == 404 else ""
        if _INTERNAL_ERROR in codes and reply.status < 300:  # it has been seen under a 200
            reply = reply._replace(status=500)
        raise self._http.refusal(reply, reason, hint, resend=resend)

    async def _create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        results: Results = {}
        firsts: dict[tuple[str, str], int] = {}
        repeats: dict[int, int] = {}
        groups: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        for position, envelope in enumerate(envelopes):
            try:
                path = self._instances(envelope.name)
            except NotFoundError as error:
                results[position] = error
                continue
            if (first := firsts.setdefault((path, envelope.id), position)) == position:
                groups[path].append((position, creation_json("instance_id", envelope)))
            else:
                repeats[position] = first
        for path, items in groups.items():
            results |= await send_batches(items, partial(self._create_batch, path, envelopes))
        for position, first in repeats.items():
            results[position] = False if results[first] is True else results[first]
        return [results[position] for position in range(len(envelopes))]

    async def _create_batch(
        self, path: str, envelopes: Sequence[Envelope], batch: dict[int, str], results: Results
    ) -> None:
        if len(batch) > 1:
            reply = await self._request("POST", f"{path}/batch", body=f"[{','.join(batch.values())}]")
            if not _is_duplicate(reply) and reply.status != 400:
                data = self._result(reply)
                with self._http.reading():
                    created = {item["id"] for item in data["result"] or ()}
                results.update({position: True for position in batch if envelopes[position].id in created})
        # What a batch does with a duplicate is not documented, so each run that it leaves out is asked about alone.
        for position in [position for position in batch if position not in results]:
            reply = await self._request("POST", path, body=batch[position])
            try:
                results[position] = not _is_duplicate(reply) and bool(self._result(reply))
            except SendError as error:
                if reply.status != 400:
                    raise
                results[position] = error

    async def _create_errand(self, errand: RunAddress, params_json: str) -> bool:
        body = f'{{"instance_id":"{errand.instance_id}","params":{params_json}}}'
        reply = await self._request("POST", self._instances(errand.workflow), body=body)
        return not _is_duplicate(reply) and bool(self._result(reply))

    async def _look(self, run: RunAddress, *, wait_seconds: float = 0, every_step: bool = False) -> Instance:
        if (instance := await self._read(run, wait_seconds, every_step)).is_superseded:
            raise _gone_on(run)
        return instance

    async def _read(self, run: RunAddress, wait_seconds: float = 0, every_step: bool = False) -> Instance:
        facts = await (self._poll(run) if wait_seconds else self._details(run))
        log, is_finished = StepLog(), State.read(facts.get("status")).finished
        with self._http.reading():
            entries = [entry for entry in facts.get("steps") or () if entry.get("type") in KINDS]
            complete = isinstance(facts.get("steps"), list) and len(facts["steps"]) >= facts.get("step_count", 0)
            cut = [entry for entry in entries if is_cut(entry)]
            wanted = [entry for entry in cut if every_step or (not is_finished and explains_a_block(entry))]
            for entry in cut:
                entry["output"] = None
        for first in range(0, len(wanted), _OUTPUTS_AT_ONCE):
            await asyncio.gather(*(self._fetch_output(run, each) for each in wanted[first : first + _OUTPUTS_AT_ONCE]))
        with self._http.reading():
            for entry in entries:
                log_step(log, entry)
            facts["output"] = decoded(facts.get("output"))
            complete = complete and all(entry["output"] is not None for entry in cut)
            found = await self._describe(run, facts, log, facts.get("params"), complete=complete)
        if found.status.settled:  # the next wait for it starts afresh
            self._polls.pop(run, None)
        return found

    async def _poll(self, run: RunAddress) -> dict[str, Any]:
        """Only the steps show a block, but a blocked run begins no more of them. So they are read once it rests."""
        summary = await self._summary(run, polling=True)
        state, now = State.read(summary.get("status")), asyncio.get_running_loop().time()
        progress, last = f"{summary.get('status')} {summary.get('step_count')}", self._polls.pop(run, None)
        if state is State.COMPLETE:
            return summary
        if not state.finished:
            poll = last if last is not None and last.progress == progress else _Poll(progress, -math.inf)
            is_due = poll is last and now > poll.next_reading
            # Nothing says which entries the count includes, so a run at rest is still read now and then.
            self._polls[run] = _Poll(progress, now + _REREAD_SECONDS) if is_due else poll
            if len(self._polls) > _POLLS_REMEMBERED:
                del self._polls[next(iter(self._polls))]
            if not is_due:
                return summary
        return await self._details(run, polling=True)

    async def _summary(self, run: RunAddress, *, polling: bool) -> dict[str, Any]:
        """The instance without its steps."""
        reply = await self._request("GET", self._path(run), query={"simple": "true"}, polling=polling)
        with self._http.reading():
            if _INTERNAL_ERROR in _errors(reply)[0] and _has_ended(facts := reply.data.get("result") or {}):
                return {**facts, "steps": None}
        return self._facts(reply, run) | {"steps": None}

    async def _details(self, run: RunAddress, *, polling: bool = False) -> dict[str, Any]:
        reply = await self._request("GET", self._path(run), polling=polling)
        # Cloudflare can fail for good at listing a finished instance's steps. Its outcome does not depend on them.
        if _INTERNAL_ERROR in _errors(reply)[0] and _has_ended(summary := await self._summary(run, polling=polling)):
            return summary
        return self._facts(reply, run)

    def _facts(self, reply: Reply, run: RunAddress) -> dict[str, Any]:
        data = self._result(reply, run)
        with self._http.reading():
            return {**data["result"]}

    async def _fetch_output(self, run: RunAddress, entry: dict[str, Any]) -> None:
        query = {"name": entry["name"], "type": entry["type"]}
        # A missing step is no missing run, so the run is not named.
        data = self._result(await self._request("GET", f"{self._path(run)}/step", query=query))
        with self._http.reading():
            entry["output"] = data["result"].get("output")

    def _path(self, run: RunAddress) -> str:
        if run.instance_id in _OTHER_ROUTES:
            raise no_such_run(run)
        return f"{self._instances(run.workflow)}/{path_segment(run.instance_id)}"

    async def _change(self, run: RunAddress, change: Change) -> None:
        body = dumps({"status": change} | ({"rollback": True} if change == "terminate" else {}))
        resend = change in REPEATABLE
        reply = await self._request("PATCH", f"{self._path(run)}/status", body=body, resend=resend)
        self._result(reply, run, resend=resend)

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None:
        """Cloudflare acknowledges an event even as its instance ends, though the run may go on without it."""
        await super().send_event(run, event_type, event)
        if not event_type.startswith("@"):
            await self._confirm_event(run, event.id)

    async def _confirm_event(self, run: RunAddress, event_id: str) -> None:
        """An instance that has not begun to close will still take the event, in a wait or as it closes."""
        is_over = False
        for seconds in _CLOSING_SECONDS:
            try:
                seen = await self._read(run, every_step=is_over)
            except WorkflowError as error:
                raise UnconfirmedError(f'The event "{event_id}" was sent to {run}, and then: {error}') from None
            assert seen.log is not None
            if seen.log.has_kept(event_id) or not (seen.log.is_closing or seen.is_superseded):
                return
            if is_over and seen.is_superseded:
                raise _gone_on(run, f'It has not got the event "{event_id}". ')
            if is_over:
                raise has_ended(run, "take an event")
            is_over = State.read(seen.word).finished
            await asyncio.sleep(0 if is_over else seconds)
        raise UnconfirmedError(f'The {run} was ending when it was sent the event "{event_id}".')

    async def _post_event(self, run: RunAddress, event_type: str, payload_json: str) -> None:
        reply = await self._request("POST", f"{self._path(run)}/events/{event_type}", body=payload_json)
        if refusal_in(*_errors(reply)[::-1]) == "ended":
            with suppress(NotFoundError):
                await self._look(run)  # which says so if only its first generation has ended
        self._result(reply, run)

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        """Lists a Cloudflare Workflow's instances. The list does not say which flarestep workflow each one runs."""
        if isinstance(self._workflow, str) and where.workflow is not None:
            raise unsupported(
                f'Cloudflare lists all instances of "{self._workflow}" and cannot pick those of "{where.workflow}". '
                "Leave workflow= out."
            )
        if where.workflow is None and not isinstance(self._workflow, str):
            raise InvalidInputError("Cloudflare lists one Workflow at a time. Pass workflow=, or name it in the URL.")
        if where.state is not None and where.state not in _STATUS_WORDS:
            raise unsupported(
                f"Cloudflare cannot list {where.state} runs. Filter by one of {', '.join(_STATUS_WORDS)}."
            )
        return await self._listing.page(where, limit, cursor)

    async def _list_instances(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        query = {
            "status": where.state and _STATUS_WORDS[where.state],
            "date_start": where.created_after is not None and to_iso(where.created_after),
            "date_end": where.created_before is not None and to_iso(where.created_before),
            "per_page": min(limit, LARGEST_PAGE),
            "direction": "desc",
            "cursor": cursor,
        }
        path = self._instances(where.workflow or "")
        data = self._result(await self._request("GET", path, query={k: str(v) for k, v in query.items() if v}))
        with self._http.reading():
            items = [item for item in data["result"] if not is_errand_id(item["id"])]
            runs = [_listed(where.workflow or str(self._workflow), item) for item in items]
            following = (data.get("result_info") or {}).get("cursor")
        return RunPage(runs, following if following and following != cursor else None)

    async def _is_superseded(self, listed: RunStatus) -> bool:
        with suppress(NotFoundError):
            run = RunAddress(listed.workflow, listed.instance_id)
            return (await self._read(run)).is_superseded
        return False


def _gone_on(run: RunAddress, consequence: str = "") -> SendError:
    return unsupported(
        f"The {run} has gone on in a later generation, which only the Worker's coordinator can find. {consequence}"
        "Use the URL of the Worker's dispatch endpoint in place of the REST API."
    )


def _listed(workflow: str, item: dict[str, Any]) -> RunStatus:
    created, modified = read_time(item.get("created_on")), read_time(item.get("modified_on"))
    return RunStatus(workflow, item["id"], State.read(item.get("status")), created_at=created, updated_at=modified)


def _setting(given: str | None, variable: str, parameter: str) -> str:
    if isinstance(value := given or os.environ.get(variable), str) and value.strip():
        return value.strip()
    raise InvalidInputError(f"Cloudflare's API needs {variable}. Set it, or pass {parameter}= as a string.")


def _errors(reply: Reply) -> tuple[list[Any], str]:
    listed = reply.data.get("errors")
    errors = [error for error in listed if isinstance(error, dict)] if isinstance(listed, list) else []
    reason = "; ".join(f"{error.get('message')} (code {error.get('code')})" for error in errors)
    return [error.get("code") for error in errors], reason or reply.text


def _is_duplicate(reply: Reply) -> bool:
    codes, reason = _errors(reply)
    return bool(codes) and refusal_in(reason, codes) == "duplicate"


def _has_ended(facts: dict[str, Any]) -> bool:
    return State.read(facts.get("status")).finished
