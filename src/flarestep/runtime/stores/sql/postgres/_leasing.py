"""Finds the runs to lease, passing over those that others have locked. `Store` says what each transition means.

While only the plain lane of one workflow has due runs there is nothing to choose, and leasing takes one round trip.
Otherwise a second reads what each lane offers, and a third takes so many runs from each. Workers that choose at the
same moment may serve the same lane, but never the same run.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from typing import Any

from flarestep.runtime._rows import LONG_HISTORY_ROWS, Lease, LeasedRun, LeasedRuns, LongHistory, StepRow
from flarestep.runtime.stores._builds import name_of_build
from flarestep.runtime.stores._lanes import PLAIN_LANE, PLAIN_RANK, TURN_STEP
from flarestep.runtime.stores.sql._rows import ENDING_UNSEEN, PAUSING, STEP_COLUMNS, list_lane, read_step
from flarestep.runtime.stores.sql.postgres._lanes import LANES, NAMES, SETTLE, WAKE, runs_of
from flarestep.runtime.stores.sql.postgres._schema import IS_CURRENT, check_format
from flarestep.runtime.stores.sql.postgres._sets import NOW
from flarestep.runtime.stores.sql.postgres._transaction import HOLD, PostgresTransaction
from flarestep.runtime.stores.sql.postgres._turns import Offer, plan_turns
from flarestep.runtime.stores.sql.postgres._window import WIDE, Window
from flarestep.runtime.stores.sql.postgres.link._dialect import Query, Result, json_rows
from flarestep.runtime.stores.sql.postgres.link._scripts import Batch, Request, Script
from flarestep.runtime.stores.sql.postgres.link._wire import PATIENCE_SECONDS, RefusedError

_LOCKED_PAUSE_MILLIS = 20  # before a worker asks again for a due run that someone has locked

# The parameters: ?3 says which runs, ?4 how many, ?5 the length of a lease, ?6 when the request was made, and ?7 and
# ?8 are a `Span`.
_FREE = f"due BETWEEN ?7 AND {NOW} AND (due <= coalesce(?6, {NOW}) OR state != 'running')"
_PICK = "SELECT ctid AS place, due AS was_due, epoch AS last_epoch"
# The time keeps an epoch from recurring even after the database is restored from a backup.
_LEASED = f"""leased AS (
    UPDATE flarestep_runs AS run SET state = 'running', recoveries = recoveries + (state = 'running')::integer,
        epoch = greatest(CASE epoch WHEN 0 THEN (SELECT highest FROM flarestep_epochs) ELSE epoch END + 1, {NOW}),
        flags = flags & ~{ENDING_UNSEEN}, due = {NOW} + ?5, updated_at = {NOW}, awaited = NULL, hold_names = NULL
    FROM picked WHERE run.ctid = place
    RETURNING was_due, seq, workflow, lane, last_epoch, id, epoch, recoveries, ending, flags
)"""
_RESULT = "SELECT *, (SELECT envelope FROM flarestep_envelopes WHERE run = seq) FROM leased"
_OF_NAME = "namespace = ?1 AND workflow = name"
_SURVEY = f"""survey AS MATERIALIZED (
    SELECT name, (SELECT due FROM {runs_of("name", "''")} AND due BETWEEN ?7 AND {NOW} + ?8 ORDER BY due LIMIT 1)
            AS plain_due,
        (SELECT due FROM flarestep_lanes WHERE {_OF_NAME} AND due <= {NOW} + ?8 ORDER BY due LIMIT 1) AS listed_due,
        (SELECT true FROM flarestep_stirs WHERE {_OF_NAME} LIMIT 1) AS is_stirred
    FROM {NAMES}
)"""
_HAS_CHOICE = f"count(*) FILTER (WHERE plain_due <= {NOW}) > 1 OR bool_or(is_stirred OR listed_due <= {NOW}) IS TRUE"
_OUTLOOK = (
    f"WITH {_SURVEY} SELECT {NOW}, min(least(plain_due, listed_due)), {_HAS_CHOICE}, bool_or(is_stirred),"
    " (SELECT version FROM flarestep_format) FROM survey"
)
_TURNS = f"{NAMES}, LATERAL (SELECT * FROM flarestep_turns WHERE {_OF_NAME} {{}} OFFSET 0) AS its_turns"
_LEASE_WITHOUT_CHOICE = f"""
WITH {_SURVEY}, picked AS MATERIALIZED (
    SELECT first.* FROM survey, LATERAL (
        {_PICK} FROM {runs_of("name", "''")} AND {_FREE} ORDER BY due, seq LIMIT ?4 FOR UPDATE SKIP LOCKED
    ) AS first
    WHERE plain_due <= {NOW} AND NOT (SELECT {_HAS_CHOICE} FROM survey) AND {IS_CURRENT}
), {_LEASED}, sent_back AS (
    INSERT INTO flarestep_turns
    SELECT ?1, served.workflow, '{PLAIN_RANK}', last + {TURN_STEP}, last + {TURN_STEP}
    FROM (SELECT workflow FROM leased LIMIT 1) AS served, LATERAL (
        SELECT coalesce(max(turn), 0) AS last, coalesce(max(turn) FILTER (WHERE name != served.workflow), 0) AS others,
            max(turn) FILTER (WHERE name = served.workflow AND plain_turn = turn) AS own
        FROM {_TURNS.format(f"AND rank = '{PLAIN_RANK}'")}
    ) AS standing WHERE (own > others) IS NOT TRUE
    ON CONFLICT (namespace, workflow, rank) DO UPDATE SET turn = excluded.turn, plain_turn = excluded.plain_turn
) {_RESULT}
"""
_FREE_IN_LANE = f"{runs_of('name', 'ready.lane')} AND {_FREE} ORDER BY due"
# Each lane that is ahead takes at least one run, so a lane far back need not be counted far.
_OFFERS = f"""
SELECT ready.rank, ready.turn, ready.due, ready.seq, name, ready.lane,
    (SELECT count(*) FROM (SELECT FROM {_FREE_IN_LANE} LIMIT ?4 - ahead) AS some_runs)
FROM {NAMES}, LATERAL ((
    SELECT rank, turn, due, seq, lane, row_number() OVER (ORDER BY rank, turn, due, seq ROWS CURRENT ROW) - 1 AS ahead
    FROM flarestep_lanes AS ready
    WHERE {_OF_NAME} AND turn IS NOT NULL AND (SELECT true FROM {_FREE_IN_LANE} LIMIT 1)
    ORDER BY rank, turn, due, seq LIMIT ?4
) UNION ALL (
    SELECT '{PLAIN_RANK}',
        coalesce((SELECT plain_turn FROM flarestep_turns WHERE {_OF_NAME} AND rank = '{PLAIN_RANK}'), 0),
        due, seq, '', 0
    FROM {runs_of("name", "''")} AND {_FREE} ORDER BY due, seq LIMIT 1
)) AS ready
"""
_ALL_TURNS = f"SELECT name, rank, turn FROM {_TURNS.format('')}"
_LEASE_SHARES = f"""
WITH picked AS MATERIALIZED (
    SELECT first.* FROM jsonb_array_elements(?3::jsonb) AS share, LATERAL (
        {_PICK} FROM {runs_of("share ->> 0", "share ->> 1")} AND {_FREE}
        ORDER BY due, seq LIMIT (share ->> 2)::bigint FOR UPDATE SKIP LOCKED
    ) AS first WHERE {IS_CURRENT}
), {_LEASED}, stirred AS (
    INSERT INTO flarestep_stirs SELECT DISTINCT ?1, workflow, lane, false FROM leased WHERE lane != ''
) {_RESULT}
"""
_SET_TURNS = """
INSERT INTO flarestep_turns AS stored
SELECT ?1, value ->> 0, value ->> 1, (value ->> 2)::bigint, (value ->> 3)::bigint FROM jsonb_array_elements(?2::jsonb)
ON CONFLICT (namespace, workflow, rank)
DO UPDATE SET turn = excluded.turn, plain_turn = coalesce(nullif(excluded.plain_turn, 0), stored.plain_turn)
"""
_SET_LANE_TURNS = """
UPDATE flarestep_lanes AS served SET turn = (value ->> 2)::bigint FROM jsonb_array_elements(?2::jsonb), LATERAL (
    SELECT ctid AS place FROM flarestep_lanes WHERE namespace = ?1 AND workflow = value ->> 0 AND lane = value ->> 1
    LIMIT 1
) AS found WHERE served.ctid = place
"""
# In a statement after that of the lease, since the last holder's writes may be newer than that statement's snapshot.
_FIRST_STEPS = f"""
SELECT run, {STEP_COLUMNS} FROM jsonb_array_elements(?::jsonb) AS wanted, LATERAL (
    SELECT * FROM flarestep_steps WHERE run = (wanted ->> 0)::bigint LIMIT {LONG_HISTORY_ROWS}
) AS some_steps
"""
_NAMED = f"{NAMES}, LATERAL (SELECT * FROM flarestep_runs WHERE id = name AND namespace = ?1 OFFSET 0) AS named"
_LEASE_NAMED = f"""
WITH picked AS MATERIALIZED (
    SELECT first.* FROM (SELECT seq AS chosen FROM {_NAMED} WHERE {_FREE} ORDER BY due, seq LIMIT ?4) AS longest_due,
    LATERAL ({_PICK} FROM flarestep_runs WHERE seq = chosen AND {_FREE} FOR UPDATE SKIP LOCKED) AS first
), {_LEASED} {_RESULT}
"""
_BLOCKED = "flarestep_runs WHERE namespace = ?1 AND workflow = ?3 AND state = 'blocked'"
_NEXT_BUILDS = f"SELECT builds FROM {_BLOCKED} AND builds > ?2 ORDER BY builds LIMIT 1"
_LEASE_BLOCKED = f"""
WITH picked AS MATERIALIZED (
    {_PICK} FROM {_BLOCKED} AND builds = ?6 ORDER BY builds, seq LIMIT ?4 FOR UPDATE SKIP LOCKED
), {_LEASED} {_RESULT}
"""


def lease_all_due(window: Window, batch: Batch, calls: Sequence[tuple[Sequence[str], int, int, int | None]]) -> Script:
    answers = []
    for call in calls:
        answers.append((yield from _lease_due(window, batch, *call)))
    return answers


def _patiently(*queries: Query) -> Generator[Request, list[Result], list[Result]]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return (yield queries, ())
        except RefusedError as refusal:
            if not refusal.is_contention or time.monotonic() > deadline:
                raise


def _lease_due(
    window: Window, batch: Batch, workflows: Sequence[str], limit: int, lease_millis: int, asked_at: int | None
) -> Generator[Request, list[Result], LeasedRuns]:
    names = json_rows([[name] for name in dict.fromkeys(workflows)])
    span = window.span_for(names) if batch.fixed_time is None else WIDE  # a clock that is set may jump either way
    values = (batch.namespace, batch.fixed_time, names, max(limit, 0), lease_millis, asked_at, *span)
    leased, outlook = yield from _patiently((_LEASE_WITHOUT_CHOICE, (*values[:-1], 0)), (_OUTLOOK, values))
    rows = sorted(leased.rows)
    now, next_due, has_choice, is_stirred, version = outlook.rows[0]
    check_format(version)
    if has_choice and not rows:
        rows, outlook = yield from _lease_in_turns(values)
        now, next_due, _, is_stirred, _ = outlook.rows[0]
    if batch.fixed_time is None:
        batch.server_time = now
        window.note(names, span, next_due, now)
    if is_stirred:
        next_due = now
    elif limit > 0 and not rows and next_due is not None and next_due <= min(now, asked_at or now):
        next_due = now + _LOCKED_PAUSE_MILLIS
    steps = (yield from _patiently(query))[0].rows if (query := _steps_query(rows)) else []
    return LeasedRuns(_leased_runs(rows, steps), span.cap(next_due, now))


def _lease_in_turns(values: tuple[Any, ...]) -> Generator[Request, list[Result], tuple[list[Any], Result]]:
    namespace, limit = values[0], values[3]
    hold, settle = (HOLD, (namespace, LANES)), (SETTLE, values)
    *_, offers, turns = yield from _patiently(hold, settle, (WAKE, values), (_OFFERS, values), (_ALL_TURNS, values))
    plan = plan_turns(map(Offer._make, offers.rows), turns.rows, limit)
    shares = json_rows([(*lane, runs) for lane, runs in Counter(plan.order).items()])
    new_turns = [
        (workflow, rank, turn, plan.lane_turns.get((workflow, PLAIN_LANE), 0) if rank == PLAIN_RANK else 0)
        for (workflow, rank), turn in plan.turns.items()
    ]
    lane_turns = [(*lane, turn) for lane, turn in plan.lane_turns.items() if lane[1] != PLAIN_LANE]
    results = yield from _patiently(
        hold,
        (_LEASE_SHARES, (*values[:2], shares, *values[3:])),
        (_SET_TURNS, (namespace, json_rows(new_turns))),
        *([(_SET_LANE_TURNS, (namespace, json_rows(lane_turns))), settle] if lane_turns else []),
        (_OUTLOOK, values),
    )
    by_lane = defaultdict(list)
    for row in sorted(results[1].rows, reverse=True):
        by_lane[row[2:4]].append(row)
    return [by_lane[lane].pop() for lane in plan.order if by_lane[lane]], results[-1]


def lease_named(
    db: PostgresTransaction, run_ids: Sequence[str], limit: int, lease_millis: int, asked_at: int | None
) -> LeasedRuns:
    names = json_rows([[run_id] for run_id in dict.fromkeys(run_ids)])
    values = (db.namespace, db.now, names, max(limit, 0), lease_millis, asked_at, *WIDE)
    leased, next_due = db.execute(_LEASE_NAMED, values), db.execute(f"SELECT min(due) FROM {_NAMED}", values)
    return LeasedRuns(_take_up(db, sorted(leased.fetchall())), next_due.fetchall()[0][0])


def lease_blocked(
    db: PostgresTransaction, workflows: Sequence[str], build: str, limit: int, lease_millis: int
) -> list[LeasedRun]:
    name = name_of_build(build)
    rows: list[Any] = []
    firsts = {workflow: db.execute(_NEXT_BUILDS, (db.namespace, "", workflow)) for workflow in set(workflows)}
    for workflow, first in firsts.items():
        # Runs that the same builds have tried lie together in the index, and are passed over in one step.
        following = first.fetchall()
        while following and len(rows) < limit:
            if name not in (builds := following[0][0]):
                rows += db.all(
                    _LEASE_BLOCKED, (db.namespace, db.now, workflow, limit - len(rows), lease_millis, builds)
                )
            following = db.all(_NEXT_BUILDS, (db.namespace, builds, workflow))
    return _take_up(db, rows)


def _take_up(db: PostgresTransaction, rows: Sequence[Any]) -> list[LeasedRun]:
    for workflow, lane in {row[2:4] for row in rows}:
        list_lane(db, workflow, lane)
    return _leased_runs(rows, db.all(*query) if (query := _steps_query(rows)) else [])


def _steps_query(rows: Sequence[Any]) -> Query | None:
    leased_before = [row[1:2] for row in rows if row[4]]
    return (_FIRST_STEPS, (json_rows(leased_before),)) if leased_before else None


def _leased_runs(rows: Sequence[Any], step_rows: Sequence[Any]) -> list[LeasedRun]:
    steps_by_run = defaultdict(list)
    for row in step_rows:
        steps_by_run[row[0]].append(row[1:])
    runs = []
    for _, seq, _, _, last_epoch, run_id, epoch, recoveries, ending, flags, envelope in rows:
        steps: Sequence[StepRow] | LongHistory = LongHistory(last_epoch)
        if len(found := steps_by_run[seq]) < LONG_HISTORY_ROWS:
            steps = sorted(map(read_step, found), key=lambda step: (step.position, step.key))
        runs.append(LeasedRun(Lease(run_id, epoch), envelope, steps, recoveries, ending, bool(flags & PAUSING)))
    return runs
