"""The port's values as the Lua scripts take and give them. `lua/prelude.lua` states the conventions."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from flarestep.core.model._status import State, StepWindow
from flarestep.core.model._unread import MAX_UNREAD_EVENTS
from flarestep.core.model.finding._labels import tags_among
from flarestep.runtime._rows import (
    STEP_ORDER,
    EventRow,
    Lease,
    LeasedRun,
    LeasedRuns,
    LongHistory,
    NewRun,
    Outlook,
    Progress,
    RunRow,
    Signal,
    StepPage,
    StepRow,
)
from flarestep.runtime.stores._lanes import lane_of

_PROGRESS = {str(progress.value): progress for progress in Progress}


def write_text(text: str | None) -> str:
    return "" if text is None else "=" + text


def read_text(word: str | None) -> str | None:
    return word[1:] if word else None


def write_number(number: int | None) -> str:
    return "" if number is None else str(number)


def read_number(word: str | None) -> int | None:
    return int(word) if word else None


def write_list(words: Collection[str]) -> list[str]:
    return [str(len(words)), *words]


def write_holds(holds: Sequence[str]) -> str:
    return json.dumps(list(holds)) if holds else ""


def write_runs(runs: Sequence[NewRun]) -> list[str]:
    words = [str(len(runs))]
    for run in runs:
        words += (run.id, run.workflow, run.envelope, write_number(run.start_at))
        words += (write_text(run.parent_id), run.starter_id or "", lane_of(run))
        words += ("", "") if run.labels is None else (run.labels, "\n".join(tags_among(run.labels)))
    return words


def write_held(held: Sequence[EventRow]) -> list[str]:
    """The newest first, since each is put in front."""
    return [str(len(held)), *(word for event in reversed(held) for word in event)]


def write_step(step: StepRow) -> tuple[str, str, str]:
    """Its key, its row, and the marks that it leaves on its run."""
    key, position, progress, attempts, started_at, ended_at, wake_at, claimed, undoable, data = step
    row = (
        f"{int(progress)},{write_number(ended_at)},{position},{attempts},{started_at},{write_number(wake_at)},"
        f"{int(claimed)},{int(undoable)},{write_text(data)}"
    )
    return key, row, "has_effect " * claimed + "has_undoable " * undoable + "undone" * key.startswith("undo:")


def read_step(key: str, row: str) -> StepRow:
    progress, ended_at, position, attempts, started_at, wake_at, claimed, undoable, data = row.split(",", 8)
    return StepRow(
        key,
        int(position),
        _PROGRESS[progress],
        int(attempts),
        int(started_at),
        int(ended_at) if ended_at else None,
        int(wake_at) if wake_at else None,
        claimed == "1",
        undoable == "1",
        read_text(data),
    )


def _read_steps(keys_and_rows: list[str]) -> list[StepRow]:
    steps = map(read_step, keys_and_rows[::2], keys_and_rows[1::2])
    return sorted(steps, key=STEP_ORDER)


def read_row(reply: Any) -> RunRow:
    created_at, workflow, state, updated_at, due, error, holds, skipped, labels, cause, since, output, run_id = reply
    return RunRow(
        run_id,
        workflow,
        State(state),
        created_at,
        int(updated_at),
        read_number(due),
        read_text(output),
        read_text(error),
        json.loads(holds) if holds else [],
        tuple(skipped.split("\n")) if skipped else (),
        (),
        labels,
        cause,
        read_number(since),
    )


def read_run(reply: Any) -> RunRow | None:
    if reply is None:
        return None
    row, unread = reply
    return read_row(row)._replace(unread=_read_unread(unread)) if unread else read_row(row)


def read_outlook(reply: Any) -> Outlook:
    if reply is None:
        return Outlook()
    pausing, is_cancelling, is_failing, unread = reply
    return Outlook(bool(pausing), bool(is_cancelling), bool(is_failing), _read_unread(unread))


def _read_unread(reply: Any) -> tuple[tuple[str, str], ...]:
    events = [(event_type, event_id or "") for event_type, ids in sorted(reply) for event_id in ids]
    return tuple(events[:MAX_UNREAD_EVENTS])


def write_window(window: StepWindow) -> list[str]:
    return [str(window.limit), write_number(window.after), "-1" if window.newest_first else "1"]


def read_step_page(window: StepWindow, reply: Any) -> StepPage | None:
    if reply is None:
        return None
    envelope, steps, total, has_more = reply
    return StepPage(envelope, _read_steps(steps)[:: -1 if window.newest_first else 1], total, bool(has_more))


def read_history(reply: Any) -> tuple[str, list[StepRow]] | None:
    if reply is None:
        return None
    envelope, steps = reply
    return envelope, _read_steps(steps)


def _read_journal(reply: list[str] | int) -> list[StepRow] | LongHistory:
    return LongHistory(reply) if isinstance(reply, int) else _read_steps(reply)


def read_leased(reply: Any) -> list[LeasedRun]:
    return [
        LeasedRun(Lease(run_id, epoch), envelope, _read_journal(steps), recoveries, read_text(ending), bool(pausing))
        for run_id, epoch, envelope, steps, recoveries, ending, pausing in reply
    ]


def read_due(reply: Any) -> LeasedRuns:
    leased, next_due = reply
    return LeasedRuns(read_leased(leased), next_due)


def read_created(reply: Any) -> list[bool]:
    return [created == 1 for created in reply]


def read_signals(reply: Any) -> list[Signal]:
    return [Signal(signal) for signal in reply]


def read_pruned(reply: Any) -> tuple[list[str], bool]:
    deleted, more = reply
    return deleted, more == 1


def read_cursors(reply: Any) -> dict[str, int]:
    return dict(zip(reply[::2], map(int, reply[1::2]), strict=True))
