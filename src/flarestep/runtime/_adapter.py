"""The Adapter over a Store."""

from __future__ import annotations

import asyncio
import copy
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import starmap
from typing import TYPE_CHECKING, cast

from flarestep.client._joining import NO_SHARED_DATABASE
from flarestep.client._keys import host_keys
from flarestep.core.model._answers import LOOK_AGAIN, is_nudge
from flarestep.core.model._envelope import Envelope, RunAddress
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import read_holds
from flarestep.core.model._records import earlier_errors_of, value_in
from flarestep.core.model._refusals import (
    has_been_undone,
    has_ended,
    has_not_failed,
    may_have_ended,
    no_such_run,
    would_repeat_effects,
)
from flarestep.core.model._skipped import SkippedEvent
from flarestep.core.model._status import (
    TROUBLED,
    History,
    Pending,
    RunFilter,
    RunPage,
    RunStatus,
    State,
    StepInfo,
    StepKind,
    StepWindow,
)
from flarestep.core.model._unread import UnreadEvent
from flarestep.core.model._unreadable import readable_history, readable_status
from flarestep.core.model.finding._labels import KEY_TAG, ids_named_by, read_labels
from flarestep.core.model.finding._overview import CountRow, Counts, Overview
from flarestep.core.ports import Action, Event, make_event
from flarestep.core.replay._current import CURRENT, CurrentStep
from flarestep.core.sharing._port import Coordinator
from flarestep.core.values._durations import from_epoch_millis
from flarestep.core.values._errors import WorkflowError, unsupported
from flarestep.core.values._json import loads
from flarestep.core.values._sealed import SealedError, is_sealed
from flarestep.runtime._coordinator import StoreCoordinator
from flarestep.runtime._formats import (
    fresh_salt,
    new_run,
    read_awaited,
    read_delivery,
    read_envelope,
    retry_note,
    write_event,
)
from flarestep.runtime._key_use import KeyUse
from flarestep.runtime._open import OpenStore, open_store
from flarestep.runtime._rows import Outlook, Progress, RunRow, StepRow, Verdict
from flarestep.runtime._store import Store, StoreUnavailableError
from flarestep.runtime._topics import Topics
from flarestep.runtime.transactions._database import Producer, database_of
from flarestep.runtime.transactions._libraries import reach

if TYPE_CHECKING:
    from flarestep.core.sealing._keyring import Keyring

_RUNS_PER_TRANSITION = 500  # a larger batch would keep workers from the store for too long
_MOST_OF_ONE_KEY = 1000
_STARTS_RUNS = re.compile(r"@(call|dispatch|batch\d+)$")
_OVERDUE_MILLIS = 1000  # a run that has been due for less is just on its way to a worker


class StoreAdapter:
    def __init__(self, opened: OpenStore, keys: Keyring | None = None) -> None:
        self._store, self.keys = opened.store, keys
        self.key_use = KeyUse(opened.store, keys)
        self._release: Callable[[], None] | None = opened.release
        self._topics = Topics(opened.store)
        self.coordinator: Coordinator = StoreCoordinator(opened.store, self._topics)
        if keys is not None:
            from flarestep.core.sealing._streams import SealedStreams
            from flarestep.runtime.sealing._store import sealed_store

            self._store, self.coordinator = sealed_store(opened.store, keys), SealedStreams(self.coordinator, keys)
        self._producer: Producer = self._store

    @property
    def store(self) -> Store:
        """The one that seals and opens, if there are keys."""
        return self._store

    @classmethod
    def open(cls, url: str, *, namespace: str | None = None, encryption_keys: str | None = None) -> StoreAdapter:
        keys = host_keys(encryption_keys)
        return cls(open_store(url, namespace), keys)

    def now(self) -> int:
        return self._store.now()

    async def aclose(self) -> None:
        self._topics.close()
        release, self._release = self._release, None
        if release is not None:
            release()

    async def within(self, transaction: object) -> StoreAdapter:
        if (database := database_of(self._store)) is None:
            raise unsupported(NO_SHARED_DATABASE)
        joined = copy.copy(self)
        joined._producer = database.join(await reach(transaction))
        joined.key_use = self.key_use.within_transaction()
        return joined

    async def create(self, envelopes: Sequence[Envelope]) -> list[bool | WorkflowError]:
        results: list[bool | WorkflowError] = []
        starter_id = step.envelope.id if isinstance(step := CURRENT.get(), CurrentStep) else None
        if is_noted := len(envelopes) == 1 and self._producer is self._store:
            self._topics.note(envelopes[0].id)  # so that a wait for its result can skip the first read
        try:
            await self.key_use.check(self._producer)
            for first in range(0, len(envelopes), _RUNS_PER_TRANSITION):
                batch = envelopes[first : first + _RUNS_PER_TRANSITION]
                results += await self._producer.create([new_run(each, fresh_salt(), starter_id) for each in batch])
        except (StoreUnavailableError, SealedError) as error:
            results += [error] * (len(envelopes) - len(results))
        finally:
            if is_noted and results != [True]:
                self._topics.take_note(envelopes[0].id)
        return results

    async def _read(self, run: RunAddress) -> RunRow:
        if (row := await self._store.read(run.instance_id)) is None:
            raise no_such_run(run)
        return row

    async def _describe(self, rows: Sequence[RunRow]) -> list[RunStatus]:
        long_ago = self.now() - _OVERDUE_MILLIS
        overdue = {row.id: row.workflow for row in rows if row.due is not None and row.due < long_ago}
        served = await self._store.served(list(set(overdue.values()))) if overdue else ()
        return [_status(row, unserved=row.id in overdue and row.workflow not in served) for row in rows]

    async def status(self, run: RunAddress, wait_seconds: float = 0) -> RunStatus:
        if wait_seconds <= 0:
            return readable_status((await self._describe([await self._read(run)]))[0])
        loop = asyncio.get_running_loop()
        deadline = loop.time() + wait_seconds
        if self._topics.take_note(run.instance_id):
            with self._topics.listening(run.instance_id) as heard_or:
                await heard_or(deadline)
        while True:
            with self._topics.listening(run.instance_id) as heard_or:
                row = await self._read(run)
                if (status := _status(row)).settled:
                    return readable_status(status)
                if loop.time() >= deadline:
                    return (await self._describe([row]))[0]
                await heard_or(deadline)

    async def history(self, run: RunAddress) -> History:
        ahead = await self._store.outlook(
            run.instance_id
        )  # first, so that an event taken meanwhile shows in one of them
        if (found := await self._store.history(run.instance_id)) is None:
            raise no_such_run(run)
        steps = [_step_info(row) for row in found[1]]
        envelope, buffered = read_envelope(run.instance_id, found[0]), tuple(starmap(UnreadEvent, ahead.unread))
        return readable_history(run, History(steps, envelope, pending=_pending(ahead), buffered=buffered))

    async def history_page(self, run: RunAddress, window: StepWindow) -> History:
        if (page := await self._store.history_page(run.instance_id, window)) is None:
            raise no_such_run(run)
        steps, envelope = [_step_info(row) for row in page.steps], read_envelope(run.instance_id, page.envelope)
        cursor = str(page.steps[-1].position) if page.has_more else None
        return readable_history(run, History(steps, envelope, cursor=cursor, total=page.total))

    async def send_event(self, run: RunAddress, event_type: str, event: Event) -> None:
        if not is_nudge(event_type, event.json):
            await self.key_use.check(self._producer)
        data = write_event(event, self.now())
        _enforce(await self._producer.post_event(run.instance_id, event_type, event.id, data), run, "take an event")

    async def send_or_start(self, envelope: Envelope, event_type: str, event: Event) -> bool:
        await self.key_use.check(self._producer)
        run = new_run(envelope, fresh_salt())
        return await self._producer.send_or_start(run, event_type, event.id, write_event(event, self.now()))

    async def control(self, run: RunAddress, action: Action) -> None:
        store, run_id = self._store, run.instance_id
        match action:
            case Action.CANCEL:
                _enforce(await store.cancel(run_id), run, "be cancelled")
            case Action.PAUSE:
                _enforce(await store.pause(run_id), run, "be paused")
            case Action.RESUME:
                await self._resume(run)
            case Action.RETRY:
                _enforce(await self._retry(run), run, "be retried")
            case _:
                repeat = action is Action.RESTART_REPEATING_EFFECTS
                if not repeat and await self._started_runs_untracked(run):
                    raise would_repeat_effects(run, "started runs that may since have been pruned")
                _enforce(await store.restart(run_id, uuid.uuid4().hex, repeat_effects=repeat), run, "be restarted")

    async def _resume(self, run: RunAddress) -> None:
        holds = [hold for hold in read_holds((await self._read(run)).holds) if hold.blocks]
        for number, hold in enumerate(holds):
            with may_have_ended(number > 0):
                await self.send_event(run, hold.event_type, make_event(LOOK_AGAIN))
        with may_have_ended(bool(holds)):
            _enforce(await self._store.resume(run.instance_id), run, "be resumed")

    async def _retry(self, run: RunAddress) -> Verdict:
        while (row := await self._read(run)).state is State.FAILED:
            found = await self._store.history(run.instance_id)
            if found is not None and row == await self._read(run):  # so the steps and the error are of one failure
                return await self._store.retry(
                    run.instance_id, retry_note(found[1], readable_status(_status(row)).error, self.now())
                )
        return Verdict.NOT_FAILED

    async def _started_runs_untracked(self, run: RunAddress) -> bool:
        """Format 1, whose runs have no salt, did not note when a run's children were pruned."""
        if (found := await self._store.history(run.instance_id)) is None:
            return False
        envelope, steps = found
        return not read_envelope(run.instance_id, envelope).salt and any(_STARTS_RUNS.search(row.key) for row in steps)

    async def list_runs(self, where: RunFilter, limit: int, cursor: str | None) -> RunPage:
        if where.key is not None:
            return RunPage(await self._find_by_key(where, where.key), None)
        rows: list[RunRow] = []
        while len(rows) < limit:
            more, cursor = await self._store.list_runs(where, limit - len(rows), cursor)
            rows += more
            if cursor is None:
                break
        return RunPage(await self._describe(rows), cursor)

    async def _find_by_key(self, where: RunFilter, key: str) -> list[RunStatus]:
        names = await self._store.workflows() if where.workflow is None else [where.workflow]
        ids = {run_id for name in names for run_id in ids_named_by(name, key)}
        named = [row._replace(output=None) for row in await asyncio.gather(*map(self._store.read, ids)) if row]
        indexed, _ = await self._store.list_runs(replace(where, tags={KEY_TAG: key}), _MOST_OF_ONE_KEY, None)
        rows = sorted({row.id: row for row in (*named, *indexed)}.values(), key=lambda row: (-row.created_at, row.id))
        return [status for status in await self._describe(rows) if where.admits(status)]

    async def count_runs(self, where: RunFilter) -> Counts:
        if where.key is None:
            return Counts.from_rows(await self._store.count_runs(where))
        return Counts.from_rows(
            CountRow(run.workflow, run.state, 1) for run in await self._find_by_key(where, where.key)
        )

    async def overview(self, workflow: str | None) -> Overview:
        survey = await self._store.survey(workflow)
        overdue = [row.workflow for row in survey.due if row.since < self.now() - _OVERDUE_MILLIS]
        served = await self._store.served(overdue) if overdue else ()
        return Overview.from_surveys([survey], self.now(), [name for name in overdue if name not in served])


def _enforce(verdict: Verdict, run: RunAddress, request: str) -> None:
    match verdict:
        case Verdict.MISSING:
            raise no_such_run(run)
        case Verdict.ENDED:
            raise has_ended(run, request)
        case Verdict.HAS_EFFECTS:
            raise would_repeat_effects(run)
        case Verdict.CHILD_PRUNED:
            raise would_repeat_effects(run, "started a run that has since been pruned")
        case Verdict.NOT_FAILED:
            raise has_not_failed(run)
        case Verdict.UNDONE:
            raise has_been_undone(run)


def _status(row: RunRow, *, unserved: bool = False) -> RunStatus:
    is_troubled = row.cause is not None and row.state in TROUBLED
    return RunStatus(
        row.workflow,
        row.id,
        row.state,
        row.output,
        None if row.error is None else Failure.from_dict(loads(row.error)),
        read_holds(row.holds) if row.holds else (),
        from_epoch_millis(row.created_at),
        from_epoch_millis(row.updated_at),
        unserved=unserved,
        skipped_events=tuple(SkippedEvent.from_dict(loads(line)) for line in row.skipped),
        unread_events=tuple(UnreadEvent(*event) for event in row.unread) if row.unread else (),
        cause=row.cause if is_troubled else None,
        troubled_at=_time(row.troubled_at) if is_troubled else None,
        **read_labels(row.labels),
    )


def _pending(ahead: Outlook) -> Pending | None:
    return "cancel" if ahead.is_cancelling else "undo" if ahead.is_failing else "pause" if ahead.pausing else None


def _step_info(row: StepRow) -> StepInfo:
    key, _, _, attempts, began, ended, _, claimed, undoable, data = row
    if ended and data and key[:5] == "step:" and (value := value_in(data)):  # which a long history is nearly all of
        times = from_epoch_millis(began), from_epoch_millis(ended), None
        return StepInfo(key[5:], "step", "complete", attempts, *times, value, None, claimed, undoable, data)
    kind, _, name = key.partition(":")
    step = StepInfo(name, cast(StepKind, kind), "running", attempts, _time(began), _time(ended))
    step.wake_at, step.side_effect, step.undoable = _time(row.wake_at), row.claimed, row.undoable
    if row.progress is Progress.DONE:
        step.state = "complete"
    if is_sealed(row.data):
        step.record = row.data
    elif kind == "wait" and row.progress is not Progress.DONE:
        step.event_type, step.expects = read_awaited(row)
    elif kind == "wait":
        if delivery := read_delivery(row):
            step.output_json, step.event_id = delivery.event.json, delivery.event.id
            step.sent_at = _time(delivery.sent_at)
        step.state = "complete" if delivery else "failed"
    elif row.data is not None:
        step.absorb(row.data)
        step.earlier_errors = earlier_errors_of(row.data)
    if row.progress is Progress.RUNNING and row.wake_at is not None:  # it was shown for being slow
        step.attempts, step.wake_at = row.attempts + 1, None
    if row.progress is not Progress.DONE:
        step.state, step.record = "waiting" if row.progress is Progress.WAITING else "running", None
    return step


def _time(millis: int | None) -> datetime | None:
    return None if millis is None else from_epoch_millis(millis)
