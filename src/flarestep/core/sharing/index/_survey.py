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
from flarestep.core.sharing.index._search import count_of, workflows
from flarestep.core.sharing.index._tables import Query, Tables, first_slot

_RANGE = "FROM flarestep_runs WHERE namespace = ? AND workflow = ? AND state = ?"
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
    names = workflows(db) if workflow is None else [workflow]
    places = [(db.namespace, name, state.value) for name in names for state in State]
    oldest = zip(places, db.all_of([(f"SELECT min(created_at) {_RANGE}", place) for place in places]), strict=True)
    since = {(name, State(state)): time for (_, name, state), ((time,),) in oldest if time is not None}
    troubled = [pair for pair in since if pair[1] in TROUBLED]
    queries: list[Query] = [(_COMMONEST[state], (db.namespace, name, state.value)) for name, state in troubled]
    groups = {pair: rows for pair, rows in zip(troubled, db.all_of(queries), strict=True) if rows}
    causes = [CauseRow(*pair, *row[:-1]) for pair, rows in groups.items() for row in rows]
    with_cause = {pair: rows[0][-1] for pair, rows in groups.items()}
    retrying = [CountRow(*pair, runs) for pair, runs in with_cause.items() if pair[1] is State.WAITING]

    # Every failed or blocked run has a cause, so those are counted already, and only their time is still wanted.
    stuck = {pair for pair in with_cause if pair[1] is not State.WAITING}
    queries = [_first_trouble(db, *pair) if pair in stuck else count_of(db, *pair) for pair in since]
    states = [
        StateRow(*pair, with_cause[pair], answer) if pair in stuck else StateRow(*pair, answer, since[pair])
        for pair, ((answer,),) in zip(since, db.all_of(queries), strict=True)
    ]
    return Survey(states, commonest(causes), retrying, [], _endings(db, workflow))


def _first_trouble(db: Tables, workflow: str, state: State) -> Query:
    return f"SELECT min(troubled_at) {_RANGE} AND cause IS NOT NULL", (db.namespace, workflow, state.value)


def _endings(db: Tables, workflow: str | None) -> list[EndingRow]:
    rows = db.all(
        "SELECT slot, state, sum(runs) FROM flarestep_endings"
        " WHERE namespace = ? AND slot >= ? AND workflow = coalesce(?, workflow) GROUP BY 1, 2 ORDER BY 1, 2",
        (db.namespace, first_slot(db.now), workflow),
    )
    return [EndingRow(slot, State(state), runs) for slot, state, runs in rows]
