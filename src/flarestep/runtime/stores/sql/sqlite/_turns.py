"""Leases the due runs of several workflows by priority and in turns, as `stores/_lanes.py` describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flarestep.core.values._json import dumps
from flarestep.runtime._rows import LeasedRun, LeasedRuns
from flarestep.runtime.stores._lanes import MAX_WOKEN_LANES, PLAIN_LANE, PLAIN_RANK, TURN_STEP
from flarestep.runtime.stores.sql._leases import mark_leased, read_leased
from flarestep.runtime.stores.sql._rows import FIRST_TURN, RUN_COLUMNS, Run, Transaction, list_lane

_OF_NAME = "namespace = ?1 AND workflow = name.value"
_RUNS = "flarestep_runs INDEXED BY flarestep_runs_by_due"
# A negative `due` marks a row that a migration leaves for the workers of the old format.
_SURVEY = (
    f"SELECT name.value, (SELECT min(due) FROM {_RUNS} WHERE {_OF_NAME} AND lane = '' AND due >= 0),"
    f" (SELECT min(due) FROM flarestep_lanes WHERE {_OF_NAME}), coalesce(turn, 0), coalesce(plain_turn, 0)"
    f" FROM json_each(?2) AS name LEFT JOIN flarestep_turns ON {_OF_NAME} AND rank = '{PLAIN_RANK}'"
)
_PLAIN_DUE = f"SELECT min(due) FROM {_RUNS} WHERE namespace = ? AND workflow = ? AND lane = '' AND due >= 0"
_DUE_RUNS = (
    f"SELECT due, {RUN_COLUMNS} FROM {_RUNS} WHERE namespace = ? AND workflow = ? AND lane = ?"
    " AND due BETWEEN 0 AND ? AND (due <= ? OR state != 'running') ORDER BY due, seq LIMIT ?"
)
_READY_LANE = (
    "SELECT rank, turn, due, seq, lane FROM flarestep_lanes WHERE namespace = ? AND workflow = ? AND turn IS NOT NULL"
    " ORDER BY rank, turn, due, seq LIMIT 1 OFFSET ?"
)
_TURNS = f"SELECT workflow, turn FROM json_each(?2) AS name CROSS JOIN flarestep_turns WHERE {_OF_NAME} AND rank = ?3"
_WAKE = (
    f"UPDATE flarestep_lanes SET turn = {FIRST_TURN.format(rank='flarestep_lanes.rank')}"
    " WHERE namespace = ?1 AND workflow = ?2 AND lane IN (SELECT lane FROM flarestep_lanes"
    " INDEXED BY flarestep_lanes_dormant"
    f" WHERE namespace = ?1 AND workflow = ?2 AND turn IS NULL AND due <= ?3 ORDER BY due LIMIT {MAX_WOKEN_LANES})"
)
_SET_TURN = "INSERT OR REPLACE INTO flarestep_turns VALUES (?, ?, ?, ?, ?)"


class _Offer(NamedTuple):
    """The next run of a lane. Of a workflow's offers, the lowest goes first."""

    rank: str
    turn: int
    due: int
    seq: int
    lane: str


class _Workflow:
    """One that has due runs."""

    def __init__(self, db: Transaction, surveyed: Any, limit: int, asked_at: int) -> None:
        name, plain_due, listed_due, _, plain_turn = surveyed
        self._db, self.name, self.plain_turn, self._asked_at = db, name, plain_turn, asked_at
        self._plain: list[tuple[int, Run]] = []  # the next one last
        self._listed: tuple[_Offer, Run] | None = None
        self._passed_lanes = 0
        if plain_due is not None and plain_due <= db.now:
            self._plain = self._due_runs(PLAIN_LANE, limit)
        if listed_due is not None and listed_due <= db.now:
            db.execute(_WAKE, (db.namespace, name, db.now))
            self.read_listed_lane()

    def _due_runs(self, lane: str, limit: int) -> list[tuple[int, Run]]:
        db = self._db
        rows = db.all(_DUE_RUNS, (db.namespace, self.name, lane, db.now, self._asked_at, limit))
        return [(row[0], Run._make(row[1:])) for row in reversed(rows)]

    def read_listed_lane(self) -> None:
        self._listed = None
        while row := self._db.one(_READY_LANE, (self._db.namespace, self.name, self._passed_lanes)):
            offer = _Offer._make(row)
            if runs := self._due_runs(offer.lane, 1):
                self._listed = offer, runs[0][1]
                return
            self._passed_lanes += 1  # all that is due in it are leases to be left alone

    def offer(self) -> _Offer | None:
        listed = self._listed and self._listed[0]
        if not self._plain:
            return listed
        due, run = self._plain[-1]
        plain = _Offer(PLAIN_RANK, self.plain_turn, due, run.seq, PLAIN_LANE)
        return listed if listed and listed < plain else plain

    def take(self, offer: _Offer) -> Run:
        return self._listed[1] if offer.lane and self._listed else self._plain.pop()[1]


def lease_in_turns(
    db: Transaction, workflows: Sequence[str], limit: int, lease_millis: int, asked_at: int
) -> LeasedRuns:
    among = (db.namespace, dumps(list(dict.fromkeys(workflows))))
    survey = db.all(_SURVEY, among)
    later, busy = [], []
    for row in survey:
        _, plain_due, listed_due, _, _ = row
        due = plain_due if listed_due is None else listed_due if plain_due is None else min(plain_due, listed_due)
        if due is not None and due <= db.now and limit > 0:
            busy.append(row)
        elif due is not None:
            later.append(due)
    if not busy:
        return LeasedRuns([], min(later, default=None))
    turns = {row[0]: row[3] for row in survey}
    name, _, listed_due, _, plain_turn = busy[0]
    if len(busy) == 1 and listed_due is None and _is_at_the_back(name, plain_turn, turns):  # there is nothing to choose
        rows = db.all(_DUE_RUNS, (db.namespace, name, PLAIN_LANE, db.now, asked_at, limit))
        mark_leased(db, runs := [Run._make(row[1:]) for row in rows], lease_millis)
        return LeasedRuns(read_leased(db, runs), min([*later, db.value(_PLAIN_DUE, (db.namespace, name))]))
    contenders = [_Workflow(db, row, limit, asked_at) for row in busy]
    leased = _serve(db, among, contenders, turns, limit, lease_millis)
    return LeasedRuns(leased, min(due for row in db.all(_SURVEY, among) for due in row[1:3] if due is not None))


def _is_at_the_back(name: str, plain_turn: int, turns: dict[str, int]) -> bool:
    """A plain lane that was served last keeps its turn, so a workflow that is alone writes none."""
    return plain_turn == turns.get(name, 0) > max([turn for other, turn in turns.items() if other != name], default=0)


def _serve(
    db: Transaction,
    among: tuple[str, str],
    busy: list[_Workflow],
    plain_rank_turns: dict[str, int],
    limit: int,
    lease_millis: int,
) -> list[LeasedRun]:
    turns_by_rank = {PLAIN_RANK: plain_rank_turns}
    offers = {workflow: offer for workflow in busy if (offer := workflow.offer())}

    def place(workflow: _Workflow) -> tuple[str, int, int, int]:
        rank, _, due, seq, _ = offers[workflow]
        if rank not in turns_by_rank:
            turns_by_rank[rank] = dict(db.all(_TURNS, (*among, rank)))
        return rank, turns_by_rank[rank].get(workflow.name, 0), due, seq

    runs: list[Run] = []
    while offers and len(runs) < limit:
        workflow = min(offers, key=place)
        offer = offers.pop(workflow)
        runs.append(run := workflow.take(offer))
        turns = turns_by_rank[offer.rank]
        if offer.lane or not _is_at_the_back(workflow.name, workflow.plain_turn, turns):
            turn = turns[workflow.name] = max(turns.values(), default=0) + TURN_STEP
            workflow.plain_turn = workflow.plain_turn if offer.lane else turn
            db.execute(_SET_TURN, (db.namespace, workflow.name, offer.rank, turn, workflow.plain_turn))
            if offer.lane:
                mark_leased(db, [run], lease_millis)
                list_lane(db, workflow.name, offer.lane, turn)
                workflow.read_listed_lane()
        if following := workflow.offer():
            offers[workflow] = following
    mark_leased(db, [run for run in runs if not run.lane], lease_millis)
    return read_leased(db, runs)
