"""Runs a run's undos, last step first, each as a durable step of its own."""

import asyncio
from dataclasses import replace
from functools import partial

from flarestep.core.model._failure import Failure, undo_missing
from flarestep.core.model._records import has_result, kind_of, read_record, write_failure, write_record
from flarestep.core.ports import StepCall, UndoCall, UndoFailed
from flarestep.runtime._rows import Progress, StepRow
from flarestep.runtime.execution._engine import StoreEngine

_MISSING = undo_missing(None).type
_MOST_NAMED = 20


def steps_to_undo(engine: StoreEngine) -> list[StepRow]:
    begun = [row for row in engine.rows.values() if row.undoable and row.attempts]
    return sorted((row for row in begun if _needs_undo(engine, row)), key=lambda row: row.position, reverse=True)


def _record_of(row: StepRow) -> str | None:
    return row.data if row.progress is Progress.DONE else None


def _needs_undo(engine: StoreEngine, row: StepRow) -> bool:
    if (undo := engine.undos.get(row.key)) is not None:
        return undo.applies(_record_of(row))
    return has_result(_record_of(row)) or (row.claimed and row.progress is not Progress.DONE)


async def undo_all(engine: StoreEngine) -> Failure | None:
    """What was left undone. An undo that fails stops the earlier ones, and one that is unknown does not."""
    unknown: list[str] = []
    for row in steps_to_undo(engine):
        name = row.key.removeprefix("step:")
        if (undo := engine.undos.get(row.key)) is None:
            unknown.append(name)
            continue
        if undo.is_moot is not None and f"undo:{name}" not in engine.rows and await undo.is_moot():
            continue  # with no record, since the store refuses to retry a run that has one
        call = StepCall(name, partial(_attempt, engine, undo, _record_of(row)), undo.max_attempts, undo.timeout_millis)
        call.transaction = undo.transaction
        if kind_of(text := await asyncio.shield(engine.do(call, "undo"))) == "failure":
            if (failure := read_record(text).failure).type == _MISSING:
                unknown.append(name)
                continue
            return replace(failure, message=f"{failure.message} {_unknown(unknown)}") if unknown else failure
    return Failure(_MISSING, _unknown(unknown), unknown[0]) if unknown else None


def _unknown(steps: list[str]) -> str:
    listed = ", ".join(f'"{step}"' for step in steps[:_MOST_NAMED])
    rest = f" and {len(steps) - _MOST_NAMED:,} more" if len(steps) > _MOST_NAMED else ""
    return f"A replay of the workflow did not give the undo of {listed}{rest}. Undo that by hand."


async def _attempt(engine: StoreEngine, undo: UndoCall, record: str | None, number: int) -> str:
    try:
        await undo.attempt(record, number)
    except UndoFailed as failed:
        return write_failure(failed.failure, engine.now())
    return write_record("value", "null", engine.now())
