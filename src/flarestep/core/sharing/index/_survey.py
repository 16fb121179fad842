"""Reads from an index what an overview needs."""

from flarestep.core.model._status import TROUBLED, State
from flarestep.core.model.finding._overview import (
    MAX_CAUSES,
    CauseRow,
    CountRow,
    EndingRow,
    StateRow,
    Survey,
    commonest,
)
from flarestep.core.sharing.index._search import count_in, workflows
from flarestep.core.sharing.index._tables import Tables, first_slot

_RANGE = "FROM flarestep_runs WHERE namespace = ? AND workflow = ? AND state = ?"
_IN_TROUBLE = f"{_RANGE} AND cause IS NOT NULL"
_OF_CAUSE = "FROM flarestep_runs WHERE namespace = ?1 AND workflow = ?2 AND state = ?3 AND cause"
# It steps from cause to cause and counts each range, which is several times quicker than GROUP BY. The OFFSET
# keeps SQLite from counting once for each use of `runs`.
_COUNT_LIVE = f"""causes (name) AS (
    SELECT min(cause) {_OF_CAUSE} IS NOT NULL
    UNION ALL SELECT (SELECT min(cause) {_OF_CAUSE} > name) FROM causes WHERE name IS NOT NULL
), counted AS (
    SELECT name, (SELECT count(*) {_OF_CAUSE} = name) AS runs FROM causes WHERE name IS NOT NULL
    LIMIT {2**31} OFFSET 0
)"""
_COUNT_FAILED = """counted AS (
    SELECT cause AS name, sum(runs) AS runs FROM flarestep_endings WHERE namespace = ?1 AND workflow = ?2 AND state = ?3
    GROUP BY cause HAVING sum(runs) > 0
)"""
_COMMONEST = {
    state: f"""WITH RECURSIVE {_COUNT_FAILED if state.finished else _COUNT_LIVE}
SELECT name, runs, (SELECT min(troubled_at) {_OF_CAUSE} = name), (SELECT max(troubled_at) {_OF_CAUSE} = name), total
FROM (SELECT *, sum(runs) OVER () AS total FROM counted ORDER BY runs DESC, name LIMIT {MAX_CAUSES}) AS commonest"""
    for state in TROUBLED
}


def survey(db: Tables, workflow: str | None) -> Survey:
    """It has nothing about due runs."""
    states, causes, retrying = [], [], []
    for name in workflows(db) if workflow is None else [workflow]:
        for state in State:
            place = (db.namespace, name, state.value)
            if (since := db.all(f"SELECT min(created_at) {_RANGE}", place)[0][0]) is None:
                continue
            groups = db.all(_COMMONEST[state], place) if state in TROUBLED else []
            causes += [CauseRow(name, state, *group[:-1]) for group in groups]
            if groups and state is not State.WAITING:  # each of them has a cause, so they are counted already
                since = db.all(f"SELECT min(troubled_at) {_IN_TROUBLE}", place)[0][0]
                states.append(StateRow(name, state, groups[0][-1], since))
                continue
            states.append(StateRow(name, state, count_in(db, name, state), since))
            if groups:
                retrying.append(CountRow(name, state, groups[0][-1]))
    return Survey(states, commonest(causes), retrying, [], _endings(db, workflow))


def _endings(db: Tables, workflow: str | None) -> list[EndingRow]:
    rows = db.all(
        "SELECT slot, state, sum(runs) FROM flarestep_endings"
        " WHERE namespace = ? AND slot >= ? AND workflow = coalesce(?, workflow) GROUP BY 1, 2 ORDER BY 1, 2",
        (db.namespace, first_slot(db.now), workflow),
    )
    return [EndingRow(slot, State(state), runs) for slot, state, runs in rows]
