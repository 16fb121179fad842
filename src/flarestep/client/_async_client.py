from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, overload

import pydantic

from flarestep.client._async_run import AsyncRun
from flarestep.client._finding import ListOptions as ListOptions
from flarestep.client._finding import Target as Target
from flarestep.client._finding import check_option_names, check_page_size, finder_of, lister_of, make_filter
from flarestep.client._joining import within
from flarestep.client._urls import open_adapter
from flarestep.client.bulk._methods import AsyncBulkMethods
from flarestep.core.define._workflow import Workflow, name_of, result_codec_of, retention_of, write_payload
from flarestep.core.model._envelope import Envelope, make_envelope
from flarestep.core.model._status import RunPage, RunStatus
from flarestep.core.ports import Adapter, Starter, make_event
from flarestep.core.values._codec import encode_input
from flarestep.core.values._durations import Duration, Time
from flarestep.core.values._errors import InvalidInputError, SendError, WorkflowError, unsupported
from flarestep.core.values._names import check_event_type, check_text
from flarestep.core.values._tags import Tags

if TYPE_CHECKING:
    from flarestep.core.model.finding._overview import Counts, Overview

P = TypeVar("P")
R = TypeVar("R")

_NAMING_OPTIONS = ("id", "idempotency_key")


class CommonOptions(TypedDict, total=False):
    delay: Duration | None
    at: Time | None
    trace_id: str | None
    priority: int | None
    group: str | None
    metadata: dict[str, Any] | None


class _Joinable(CommonOptions, total=False):
    transaction: object
    """An open transaction on the store's database. The call then takes effect if that commits, and only then."""


class DispatchOptions(_Joinable, total=False):
    id: str | None
    idempotency_key: str | None
    tags: Tags | None


class SendOptions(DispatchOptions, total=False):
    event_id: str | None


class BatchOptions(_Joinable, total=False):
    id: Callable[[Any], str] | None
    idempotency_key: Callable[[Any], str] | None
    tags: Tags | Callable[[Any], Tags] | None


class AsyncClient(AsyncBulkMethods):
    """Starts and controls runs. `options` go to the adapter that the URL stands for, such as `token=`."""

    def __init__(self, target: str | Adapter, **options: Any) -> None:
        if not isinstance(target, str) and (options or not isinstance(target, Adapter)):
            raise InvalidInputError(
                f"A client takes a URL with options, or an adapter alone, not a {type(target).__name__}."
            )
        self.adapter = open_adapter(target, options) if isinstance(target, str) else target

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self.adapter.aclose()

    @overload
    async def dispatch(
        self, workflow: Workflow[P, R], payload: P = ..., **options: Unpack[DispatchOptions]
    ) -> AsyncRun[R]: ...
    @overload
    async def dispatch(
        self, workflow: str, payload: Any = None, **options: Unpack[DispatchOptions]
    ) -> AsyncRun[Any]: ...
    async def dispatch(
        self, workflow: Target, payload: Any = None, **options: Unpack[DispatchOptions]
    ) -> AsyncRun[Any]:
        """Start a run. With an `id` or an `idempotency_key`, a second dispatch finds the first run and its payload."""
        check_option_names(options, DispatchOptions.__optional_keys__, "dispatch")
        adapter = await self._adapter_within(options) if "transaction" in options else self.adapter
        envelope = self._envelope(workflow, payload, options)
        (result,) = await adapter.create([envelope])
        outcome = self._outcome(workflow, envelope, options, result)
        if isinstance(outcome, WorkflowError):
            raise outcome
        return outcome

    @overload
    async def dispatch_many(
        self, workflow: Workflow[P, R], payloads: Iterable[P], **options: Unpack[BatchOptions]
    ) -> list[AsyncRun[R]]: ...
    @overload
    async def dispatch_many(
        self, workflow: str, payloads: Iterable[Any], **options: Unpack[BatchOptions]
    ) -> list[AsyncRun[Any]]: ...
    async def dispatch_many(
        self, workflow: Target, payloads: Iterable[Any], **options: Unpack[BatchOptions]
    ) -> list[AsyncRun[Any]]:
        """Start a run for each payload. `id` and `idempotency_key` are functions of the payload, as `tags` may be.

        If some are refused the others still start, and the `SendError` lists both.
        """
        check_option_names(options, DispatchOptions.__optional_keys__, "dispatch")
        adapter = await self._adapter_within(options)
        items: dict[int, tuple[Envelope, dict[str, Any]]] = {}
        failed: dict[int, WorkflowError] = {}
        makers = _makers(options)
        for position, payload in enumerate(list_payloads(payloads)):
            try:
                own = {**options, **{key: check_text(make(payload), key, 512) for key, make in makers.items()}}
                if callable(tags := options.get("tags")):
                    own["tags"] = tags(payload)
                items[position] = self._envelope(workflow, payload, own), own
            except InvalidInputError as error:
                failed[position] = error
        results = await adapter.create([envelope for envelope, _ in items.values()]) if items else []
        started = []
        for (position, (envelope, own)), result in zip(items.items(), results, strict=True):
            if isinstance(outcome := self._outcome(workflow, envelope, own, result), WorkflowError):
                failed[position] = outcome
            else:
                started.append(outcome)
        if failed:
            raise _partial_failure(name_of(workflow), started, dict(sorted(failed.items())))
        return started

    @overload
    async def send_or_start(
        self, workflow: Workflow[P, R], payload: P, type: str, event: Any = None, **options: Unpack[SendOptions]
    ) -> AsyncRun[R]: ...
    @overload
    async def send_or_start(
        self, workflow: str, payload: Any, type: str, event: Any = None, **options: Unpack[SendOptions]
    ) -> AsyncRun[Any]: ...
    async def send_or_start(
        self, workflow: Target, payload: Any, type: str, event: Any = None, **options: Unpack[SendOptions]
    ) -> AsyncRun[Any]:
        """Send an event to the live run of this `id` or `idempotency_key`. If none is live, start one with `payload`.

        A run takes an event with a given `event_id` once. The handle's `created` says whether this call started one.
        """
        check_option_names(options, SendOptions.__optional_keys__ - {"delay", "at"}, "send_or_start")
        if all(options.get(name) is None for name in _NAMING_OPTIONS):
            raise InvalidInputError(
                "send_or_start has to know which run the event is for. Pass id= or idempotency_key=."
            )
        letter = make_event(encode_input(event, f'"{check_event_type(type)}" event'), options.pop("event_id", None))
        adapter = await self._adapter_within(options)
        envelope = self._envelope(workflow, payload, options)
        started = await starter_of(adapter).send_or_start(envelope, type, letter)
        run_id = options.get("id") or envelope.run_id
        return AsyncRun(self.adapter, envelope.name, run_id, result_codec_of(workflow), created=started)

    async def _adapter_within(self, options: _Joinable) -> Adapter:
        return await within(self.adapter, options.pop("transaction", None))

    def _envelope(self, workflow: Target, payload: Any, options: Any) -> Envelope:
        envelope = make_envelope(name_of(workflow), write_payload(workflow, payload), self.adapter.now(), **options)
        envelope.retention = retention_of(workflow)
        return envelope

    def _outcome(
        self, workflow: Target, envelope: Envelope, options: Mapping[str, Any], result: bool | WorkflowError
    ) -> AsyncRun[Any] | WorkflowError:
        if not isinstance(result, WorkflowError):
            run_id = options.get("id") or envelope.run_id
            return AsyncRun(self.adapter, envelope.name, run_id, result_codec_of(workflow), created=result)
        if isinstance(result, SendError) and result.retryable and not any(map(options.get, _NAMING_OPTIONS)):
            message = f'{result} To try again without risking a second run, pass id="{envelope.run_id}".'
            return SendError(message, retryable=True, status_code=result.status_code, retry_after=result.retry_after)
        return result

    @overload
    def get(self, workflow: Workflow[Any, R], id: str) -> AsyncRun[R]: ...
    @overload
    def get(self, workflow: str, id: str) -> AsyncRun[Any]: ...
    def get(self, workflow: Target, id: str) -> AsyncRun[Any]:
        """A handle on a run that was dispatched earlier."""
        return AsyncRun(self.adapter, name_of(workflow), check_text(id, "run id", 271), result_codec_of(workflow))

    async def page(self, *, limit: int = 50, cursor: str | None = None, **where: Unpack[ListOptions]) -> RunPage:
        """One page of runs, without outputs. The newest come first, or the latest to have failed or blocked."""
        wanted = make_filter(where)
        return await lister_of(self.adapter, wanted).list_runs(wanted, check_page_size(limit), cursor)

    async def runs(self, **where: Unpack[ListOptions]) -> AsyncIterator[RunStatus]:
        """Every run that matches, fetched a page at a time."""
        cursor = None
        while True:
            page = await self.page(limit=100, cursor=cursor, **where)
            for status in page.runs:
                yield status
            if (cursor := page.cursor) is None:
                return

    async def counts(self, **where: Unpack[ListOptions]) -> Counts:
        """How many runs match, by workflow and state."""
        return await finder_of(self.adapter, "Counting runs").count_runs(make_filter(where))

    async def overview(self, workflow: Target | None = None) -> Overview:
        """Counts, the causes of trouble, the age of the queue and the last day's endings."""
        return await finder_of(self.adapter, "An overview").overview(None if workflow is None else name_of(workflow))


def starter_of(adapter: Adapter) -> Starter:
    if not isinstance(adapter, Starter):
        raise unsupported(
            "send_or_start needs a store, or a Worker with the coordinator, which Cloudflare's REST API cannot reach. "
            "Use the URL of the Worker's dispatch endpoint."
        )
    return adapter


def _makers(options: Mapping[str, Any]) -> dict[str, Callable[[Any], str]]:
    makers = {key: options[key] for key in _NAMING_OPTIONS if options.get(key) is not None}
    if not all(map(callable, makers.values())):
        raise InvalidInputError("One id or key would make a whole batch one run. Pass a function of the payload.")
    return makers


def list_payloads(payloads: Iterable[Any]) -> list[Any]:
    # These can be iterated too, which would start a run for each key, character or field.
    if isinstance(payloads, Mapping | str | bytes | pydantic.BaseModel) or not isinstance(payloads, Iterable):
        raise InvalidInputError(f"dispatch_many got a {type(payloads).__name__}. Pass a list of payloads.")
    return list(payloads)


def _partial_failure(workflow: str, started: list[AsyncRun[Any]], failed: dict[int, WorkflowError]) -> SendError:
    position, first = next(iter(failed.items()))
    waits = [error.retry_after for error in failed.values() if isinstance(error, SendError) and error.retry_after]
    return SendError(
        f'{len(failed):,} of {len(failed) + len(started):,} runs of "{workflow}" did not start; see .failed and '
        f".started. Item {position}: {first}",
        retryable=all(isinstance(error, SendError) and error.retryable for error in failed.values()),
        retry_after=max(waits, default=None),
        started=started,
        failed=failed,
    )
