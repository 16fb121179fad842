"""The reads that Postgres makes in its own way. `Store` says what each one means."""

from collections.abc import Sequence
from typing import Any

from flarestep.core.model.finding._overview import MAX_COUNTED_DUE, DueRow, Survey
from flarestep.core.sharing.index import _survey
from flarestep.runtime._rows import RunRow
from flarestep.runtime.stores.sql._reads import RUN_ROW_COLUMNS, UNREAD, run_row, with_unread
from flarestep.runtime.stores.sql._rows import FINISHED, Transaction
from flarestep.runtime.stores.sql.postgres._lanes import runs_of
from flarestep.runtime.stores.sql.postgres._schema import IS_CURRENT
from flarestep.runtime.stores.sql.postgres._sets import SetStatement
from flarestep.runtime.stores.sql.postgres.link._scripts import UNDECIDED, Batch, Script

_SEQ_IF_UNREAD = f"CASE WHEN state IN {FINISHED} THEN (SELECT run FROM {UNREAD} found.seq LIMIT 1) END"
_READ = SetStatement(
    "wanted text",
    f"""
    SELECT {RUN_ROW_COLUMNS}, {_SEQ_IF_UNREAD} FROM GIVEN
    LEFT JOIN LATERAL (SELECT * FROM flarestep_runs WHERE id = wanted AND namespace = ?1 LIMIT 1) AS found ON true
    WHERE {IS_CURRENT}
    """,
)
_OF_WORKFLOW = "namespace = ?1 AND workflow = ?2"
_DUE = f"""
SELECT count(*), min(due) FROM (
    SELECT due FROM ({{}}) AS busy, LATERAL (
        SELECT due FROM {runs_of("?2", "busy.lane")} AND due <= ?3 ORDER BY due LIMIT {MAX_COUNTED_DUE}
    ) AS due_runs LIMIT {MAX_COUNTED_DUE}
) AS counted
"""
_DUE_BY_LANES = (
    _DUE.format("SELECT '' AS lane"),
    _DUE.format(f"""
    SELECT lane FROM (
        (SELECT lane, due FROM flarestep_lanes WHERE {_OF_WORKFLOW} AND due <= ?3 ORDER BY due LIMIT {MAX_COUNTED_DUE})
        UNION ALL (SELECT lane, ?3 FROM flarestep_stirs WHERE {_OF_WORKFLOW} LIMIT {MAX_COUNTED_DUE})
    ) AS listed GROUP BY lane ORDER BY min(due)
    """),
)


def read_all(batch: Batch, calls: Sequence[tuple[str]]) -> Script:
    (result,) = yield [_READ.of(batch.namespace, None, calls)], ()
    if not result.rows:  # the store is in another format
        return [UNDECIDED] * len(calls)
    found: dict[str, Any] = {row[0]: UNDECIDED if row[-1] else run_row(row[:-1]) for row in result.rows if row[0]}
    return [found.get(run_id) for (run_id,) in calls]


def read(db: Transaction, run_id: str) -> RunRow | None:
    row = db.one(*_READ.of(db.namespace, None, [(run_id,)]))
    return None if row[0] is None else with_unread(db, row)


def survey(db: Transaction, workflow: str | None) -> Survey:
    found = _survey.survey(db, workflow)
    names = dict.fromkeys(row.workflow for row in found.states)
    asked = {name: [db.execute(query, (db.namespace, name, db.now)) for query in _DUE_BY_LANES] for name in names}
    due = []
    for name, cursors in asked.items():
        if lanes := [row for cursor in cursors for row in cursor.fetchall() if row[0]]:
            due.append(DueRow(name, min(sum(row[0] for row in lanes), MAX_COUNTED_DUE), min(row[1] for row in lanes)))
    return found._replace(due=due)
