"""Finds a backend's runs, and takes snapshots of them. It only reads."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from flarestep.client._async_client import AsyncClient
from flarestep.client._locate import at_either_id
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._records import kind_of, read_record
from flarestep.core.model._status import History, State
from flarestep.core.ports import Adapter, BlobStore
from flarestep.core.values._errors import InvalidInputError, NotFoundError, SendError
from flarestep.core.values._json import loads
from flarestep.core.values._sealed import SealedError
from flarestep.histories._snapshots import Snapshot

LIVE = (State.SCHEDULED, State.QUEUED, State.RUNNING, State.WAITING, State.BLOCKED, State.PAUSED)
_PAGE = 1000
_ALTERED = SealedError.__name__


async def find_runs(
    client: AsyncClient, workflow: str | None, states: Sequence[State], on_page: Callable[[int], object]
) -> list[RunAddress]:
    """It may include runs of other workflows, since Cloudflare's list does not say which one an instance runs."""
    found: dict[RunAddress, None] = {}

    async def add(**where: Any) -> None:
        cursor = None
        while True:
            page = await client.page(limit=_PAGE, cursor=cursor, **where)
            for run in page.runs:
                if run.state in states or (run.state is State.UNKNOWN and states == LIVE):
                    found[RunAddress(run.workflow, run.instance_id)] = None
            on_page(len(found))
            if (cursor := page.cursor) is None:
                return

    # Twice over, since a run that changes its state meanwhile can slip between two lists.
    by_state: list[dict[str, Any]] = [{"workflow": workflow, "state": state} for state in (*states, *states[::-1])]
    for filters in (by_state, [{"workflow": workflow}]):  # Cloudflare refuses some states, and some workflows
        try:
            for where in filters:
                await add(**where)
            return list(found)
        except SendError as error:
            if error.status_code != HTTPStatus.NOT_IMPLEMENTED:
                raise
    await add()
    return list(found)


async def take_snapshot(adapter: Adapter, run: RunAddress, blobs: BlobStore | None) -> Snapshot:
    """Raises `NotFoundError` if there is no such run. Its id may be the one that it was dispatched with."""
    try:
        history = await at_either_id(*run, adapter.history)
    except (InvalidInputError, SealedError) as error:  # such as a newer format, or a missing key
        return Snapshot(run, History([]), adapter.now(), problem=str(error))
    if altered := next((step.error for step in history.steps if step.error and step.error.type == _ALTERED), None):
        return Snapshot(run, History([]), adapter.now(), problem=altered.message)
    snapshot = Snapshot(history.envelope.address if history.envelope else run, history, adapter.now())
    try:
        return snapshot if blobs is None else snapshot._replace(blobs=await _read_blobs(history, blobs))
    except Exception as error:
        return snapshot._replace(problem=f"The blob store answered {type(error).__name__}. Check the access to it.")


async def _read_blobs(history: History, blobs: BlobStore) -> dict[str, str]:
    texts = {}
    for step in history.steps:
        if step.record is not None and kind_of(step.record) == "blob":
            key = loads(read_record(step.record).json)
            with suppress(NotFoundError):  # the check says so, if the code comes to need it
                texts[key] = await blobs.get(key)
    return texts
