"""The commonest transitions, with one statement for all the calls of a batch and one round trip for the batch.

Each statement touches only the runs that are in the plainest of conditions and that nobody has locked. Any other call
gets `UNDECIDED`, and the shared transition then decides it. A statement finds a run again by the `ctid` of the version
that it locked, and so passes over one that has changed since the statement began.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flarestep.core.model._status import State
from flarestep.core.model.finding._causes import UNKNOWN_CAUSE
from flarestep.core.model.finding._labels import tags_among
from flarestep.runtime._rows import Lease, NewRun, Progress, Signal, StepRow
from flarestep.runtime._store import WORK
from flarestep.runtime.stores._lanes import lane_of
from flarestep.runtime.stores.sql._rows import (
    ENDING_UNSEEN,
    HAS_EFFECT,
    HAS_STARTS,
    HAS_UNDOABLE,
    PAUSING,
    STEP_COLUMNS,
    UNDONE,
)
from flarestep.runtime.stores.sql.postgres._schema import IS_CURRENT
from flarestep.runtime.stores.sql.postgres._sets import NOW, SetStatement
from flarestep.runtime.stores.sql.postgres._transaction import RENEWING, PostgresTransaction
from flarestep.runtime.stores.sql.postgres.link._dialect import Query, json_rows
from flarestep.runtime.stores.sql.postgres.link._scripts import UNDECIDED, Batch, Script
from flarestep.runtime.stores.sql.postgres.link._wire import RefusedError

_NEW_RUN = (
    "id text, workflow text, envelope text, start_at bigint, parent_id text, starter_id text, labels text, lane text,"
    " tags text"
)
_CREATE = f"""
WITH numbered AS MATERIALIZED (
    SELECT nextval('flarestep_runs_seq_seq') AS seq, {NOW} AS now, * FROM GIVEN WHERE {IS_CURRENT}
), made AS (
    INSERT INTO flarestep_runs (
        seq, namespace, id, workflow, state, created_at, updated_at, start_at, due, parent_id, starter_id, labels, lane
    )
    SELECT seq, ?1, id, workflow, CASE WHEN start_at > now THEN 'scheduled' ELSE 'queued' END, now, now, start_at,
        greatest(now, start_at), parent_id, starter_id, labels, lane
    FROM numbered ON CONFLICT (id, namespace) DO NOTHING RETURNING seq
), outcomes AS MATERIALIZED (
    SELECT *, seq IN (SELECT seq FROM made) AS is_made FROM numbered
), enveloped AS (
    INSERT INTO flarestep_envelopes SELECT seq, envelope FROM outcomes WHERE is_made
){{indexing}}
SELECT is_made FROM outcomes
"""
_STIRRING = """, stirred AS (
    INSERT INTO flarestep_stirs SELECT DISTINCT ?1, workflow, lane, false FROM {} WHERE lane != ''
)"""
_TAGGING = """, tagged AS (
    INSERT INTO flarestep_tags SELECT ?1, value ->> 0, now, seq FROM outcomes, jsonb_array_elements(tags::jsonb)
    WHERE is_made
)"""
_CREATE_PLAIN = SetStatement(_NEW_RUN, _CREATE.format(indexing=""))
_CREATE_ANY = SetStatement(_NEW_RUN, _CREATE.format(indexing=_STIRRING.format("outcomes") + _TAGGING))
# A run whose sender was cut off in mid-commit can be seen before the synchronous standby has it. Taking a lock is a
# write, and the commit of a write waits for the standby.
_CONFIRM = SetStatement(
    "id text",
    "SELECT FROM GIVEN, LATERAL ("
    "SELECT FROM flarestep_runs WHERE id = given.id AND namespace = ?1 FOR KEY SHARE SKIP LOCKED) AS existing",
)


def _held(condition: str, lock: str = "FOR UPDATE") -> str:
    return f"""GIVEN, LATERAL (
        SELECT ctid AS place, seq FROM flarestep_runs
        WHERE id = given.id AND namespace = ?1 AND epoch = given.epoch AND state = 'running' AND {condition}
        {lock} SKIP LOCKED
    ) AS held"""


_UNDISTURBED = f"recoveries = 0 AND ending IS NULL AND flags & {PAUSING} = 0"
_KEEPS_TURN = f"(lane = '' OR due > {NOW})"  # a lease that has run out may be the last due run of its lane
_MARK = SetStatement(
    "id text, epoch bigint, marks integer",
    "UPDATE flarestep_runs SET flags = flags | given.marks"
    f" FROM {_held(f'{_UNDISTURBED} AND flags & given.marks != given.marks')} WHERE flarestep_runs.ctid = place",
)
_FENCED = _held(f"{_UNDISTURBED} AND flags & given.marks = given.marks")
# A step that is done is never replaced here, since this statement could be one that its sender gave up on long ago.
_WRITE_STEPS = f"""
    INSERT INTO flarestep_steps AS stored (run, {STEP_COLUMNS}) SELECT seq, {STEP_COLUMNS} FROM {{}}
    ON CONFLICT (run, key) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in StepRow._fields[1:])}
    WHERE stored.progress != {Progress.DONE:d} RETURNING 1
"""
_RECORD = SetStatement(
    "id text, epoch bigint, marks integer, key text, position bigint, progress smallint, attempts bigint,"
    " started_at bigint, ended_at bigint, wake_at bigint, claimed smallint, undoable smallint, data text",
    f"""
    WITH fenced AS MATERIALIZED (SELECT * FROM {_FENCED}), written AS ({_WRITE_STEPS.format("fenced")})
    SELECT n FROM fenced WHERE (SELECT count(*) FROM written) = (SELECT count(*) FROM fenced)
    """,
    for_one=_WRITE_STEPS.format(_FENCED),
)
_ENDS_ALONE = f"flags & {HAS_STARTS} = 0 AND parent_id IS NULL AND NOT is_watched"
_FINISH = SetStatement(
    "id text, epoch bigint, state text, output text, error text, retention bigint, cause text",
    f"""
    WITH ended AS (
        UPDATE flarestep_runs AS run SET state = given.state, output = given.output, error = given.error,
            updated_at = {NOW}, expires_at = {NOW} + retention, due = NULL, flags = flags & ~{ENDING_UNSEEN},
            awaited = NULL, hold_names = NULL, builds = NULL, cause = given.cause,
            troubled_at = CASE WHEN given.cause IS NOT NULL THEN {NOW} END
        FROM {_held(f"{_UNDISTURBED} AND {_KEEPS_TURN} AND {_ENDS_ALONE}")} WHERE run.ctid = place
        RETURNING n, workflow, lane
    ){_STIRRING.format("ended")}
    SELECT n FROM ended
    """,
)
_RENEW = SetStatement(
    "id text, epoch bigint, millis bigint",
    f"""
    WITH renewed AS (
        UPDATE flarestep_runs AS run SET due = {NOW} + millis
        FROM {_held(f"{_KEEPS_TURN} AND ending IS NULL AND flags & {PAUSING} = 0", RENEWING)} WHERE run.ctid = place
        RETURNING n, workflow, lane
    ){_STIRRING.format("renewed")}
    SELECT n FROM renewed
    """,
)


def _creation(namespace: str, fixed_time: int | None, runs: Sequence[NewRun]) -> Query:
    rows, statement = [], _CREATE_PLAIN
    for run in runs:
        lane, tags = lane_of(run), json_rows([[tag] for tag in tags_among(run.labels)]) if run.labels else "[]"
        if lane or tags != "[]":
            statement = _CREATE_ANY
        origin = run.parent_id, run.parent_id or run.starter_id or ""
        rows.append((run.id, run.workflow, run.envelope, run.start_at, *origin, run.labels, lane, tags))
    return statement.of(namespace, fixed_time, rows)


def create(db: PostgresTransaction, runs: Sequence[NewRun]) -> list[bool]:
    """As the shared transition, in one statement."""
    created = [is_made for (is_made,) in db.all(*_creation(db.namespace, db.fixed_time, runs))]
    if any(created):
        db.announce(WORK)
    return created


def create_all(batch: Batch, calls: Sequence[tuple[Sequence[NewRun]]]) -> Script:
    runs = [run for (some,) in calls for run in some]
    (result,) = yield [_creation(batch.namespace, batch.fixed_time, runs)], [WORK]
    if len(result.rows) < len(runs):  # the store is in another format
        return [UNDECIDED] * len(calls)
    if (False,) in result.rows:
        existing = [(run.id,) for run, (is_made,) in zip(runs, result.rows, strict=True) if not is_made]
        with suppress(RefusedError):  # the others are committed, so the calls cannot be made again
            yield [_CONFIRM.of(batch.namespace, None, existing)], ()
    if (True,) in result.rows:
        batch.topics.append(WORK)
    rows = iter(result.rows)
    return [[next(rows)[0] for _ in some] for (some,) in calls]


def write_all(batch: Batch, calls: Sequence[tuple[Any, ...]]) -> Script:
    """Takes the arguments of `record` and of `finish`, so that they share a commit."""
    records, ends, marks = list[Any](), list[Any](), dict[Lease, int]()
    places: tuple[list[int], list[int]] = [], []
    for place, call in enumerate(calls):
        if len(call) == 2:
            lease, step = call
            if marked := step.claimed * HAS_EFFECT | step.undoable * HAS_UNDOABLE | (step.key[:5] == "undo:") * UNDONE:
                marks[lease] = marks.get(lease, 0) | marked
            records.append((*lease, marked, *step[:7], +step.claimed, +step.undoable, step.data))
            places[0].append(place)
        else:
            lease, state, output, error, retention, _, cause = call
            cause = cause or UNKNOWN_CAUSE if state is State.FAILED else None
            ends.append((*lease, state, output, error, retention, cause))
            places[1].append(place)
    sets = (_MARK, [(*lease, marked) for lease, marked in marks.items()]), (_RECORD, records), (_FINISH, ends)
    queries = [statement.of(batch.namespace, batch.fixed_time, rows) for statement, rows in sets if rows]
    results = yield queries, [end[0] for end in ends]
    answers: list[Any] = [UNDECIDED] * len(calls)
    if ends:
        for (n,) in results.pop().rows:
            answers[places[1][n - 1]] = Signal.GO
            batch.topics.append(ends[n - 1][0])
    if records:
        for (n,) in results.pop().rows:
            answers[places[0][n - 1]] = Signal.GO
    return answers


def renew_all(batch: Batch, calls: Sequence[tuple[Lease, int]]) -> Script:
    rows = [(*lease, millis) for lease, millis in calls]
    (result,) = yield [_RENEW.of(batch.namespace, batch.fixed_time, rows)], ()
    renewed = set(result.rows)
    return [Signal.GO if (n + 1,) in renewed else UNDECIDED for n in range(len(calls))]
