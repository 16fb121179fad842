"""Finds and counts the runs that a filter picks.

Each workflow and state is a sorted range of an index, and so is each tag. A search reads whichever is shortest, and
checks the rest of the filter on the runs that it meets there.
"""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

from flarestep.core.model._status import RunFilter, State
from flarestep.core.model.finding._overview import CountRow
from flarestep.core.sharing.index._paging import FEW_RUNS, Window, span_of, window_of
from flarestep.core.sharing.index._tables import Tables
from flarestep.core.values._tags import write_tags

_TAGGED = "flarestep_tags AS tagged CROSS JOIN flarestep_runs AS run"
_ENTRIES = "FROM flarestep_tags WHERE namespace = ? AND tag = ?"
_HAS_TAG = (
    "EXISTS (SELECT 1 FROM flarestep_tags AS other WHERE other.namespace = run.namespace AND other.tag = ?"
    " AND other.created_at = run.created_at AND other.run = run.seq)"
)


class _Range(NamedTuple):
    rows: str
    """SQL from FROM to the end of a WHERE."""
    values: tuple[Any, ...]
    time: str
    seq: str = "run.seq"

    def where(self, condition: str, *values: Any) -> "_Range":
        return self._replace(rows=f"{self.rows} AND {condition}", values=(*self.values, *values))

    def within(self, window: Window, time: str | None = None) -> "_Range":
        column = time or self.time
        return self.where(f"{column} >= ? AND {column} < ?", window.earliest, window.before[0])


def workflows(db: Tables) -> list[str]:
    following = "SELECT min(workflow) FROM flarestep_runs WHERE namespace = ? AND workflow > ?"
    names = [""]
    while (name := db.all(following, (db.namespace, names[-1]))[0][0]) is not None:
        names.append(name)
    return names[1:]


def find_places(db: Tables, where: RunFilter, limit: int, window: Window) -> list[tuple[int, int]]:
    """The time and the sequence number of up to `limit` runs, newest first."""
    places: list[tuple[int, int]] = []
    time, seq = window.before
    for each in _ranges(db, where):
        # Two queries, because SQLite would serve `(time, seq) < (?, ?)` by walking the runs of that millisecond.
        parts = [(each.within(window), f"{each.time} DESC, {each.seq} DESC")]
        if seq and time >= window.earliest:
            parts.append((each.where(f"{each.time} = ? AND {each.seq} < ?", time, seq), f"{each.seq} DESC"))
        for part, order in parts:
            query = f"SELECT {each.time}, {each.seq} {part.rows} ORDER BY {order} LIMIT ?"
            places = heapq.nlargest(limit, [*places, *map(tuple, db.all(query, (*part.values, limit)))])
        if len(places) == limit:  # nothing older can be on the page
            window = window._replace(earliest=places[-1][0])
    return places


def count_runs(db: Tables, where: RunFilter) -> list[CountRow]:
    if where == RunFilter(where.workflow, where.state):
        return sorted(CountRow(*pair, runs) for pair in _pairs(db, where) if (runs := count_in(db, *pair)))
    rows = []
    for each in _ranges(db, where):
        part = each.within(window_of(where))
        if _TAGGED in part.rows:
            rows += db.all(f"SELECT run.workflow, run.state, count(*) {part.rows} GROUP BY 1, 2", part.values)
        else:  # it is of one workflow and state, and grouping would cost a sort
            rows.append((*part.values[1:3], db.all(f"SELECT count(*) {part.rows}", part.values)[0][0]))
    return sorted(CountRow(workflow, State(state), runs) for workflow, state, runs in rows if runs)


def count_in(db: Tables, workflow: str, state: State) -> int:
    source = "sum(runs) FROM flarestep_endings" if state.finished else "count(*) FROM flarestep_runs"
    query = f"SELECT {source} WHERE namespace = ? AND workflow = ? AND state = ?"
    return db.all(query, (db.namespace, workflow, state.value))[0][0] or 0


def _pairs(db: Tables, where: RunFilter) -> list[tuple[str, State]]:
    names = workflows(db) if where.workflow is None else [where.workflow]
    return [(name, state) for name in names for state in where.states]


def _ranges(db: Tables, where: RunFilter) -> Iterator[_Range]:
    tags = write_tags(where.tags)
    ranges = [_of_state(db, where, *pair) for pair in _pairs(db, where)]
    if tags and ranges:
        size, rarest = min((_size(db, _of_tag(db, tag)._replace(rows=_ENTRIES)), tag) for tag in tags)
        # A tag's runs are in order of creation. For another order they all have to be read.
        if size < FEW_RUNS or not (where.is_of_trouble or _are_few(db, ranges)):
            tags.remove(rarest)
            ranges = [_narrow_tagged(_of_tag(db, rarest), where)]
    for each in ranges:
        checked = each
        if where.is_of_trouble and (where.created_after, where.created_before) != (None, None):
            checked = each.within(span_of(where.created_after, where.created_before), "+run.created_at")
        for tag in tags:
            checked = checked.where(_HAS_TAG, tag)
        yield checked


def _of_state(db: Tables, where: RunFilter, workflow: str, state: State) -> _Range:
    rows = "FROM flarestep_runs AS run WHERE run.namespace = ? AND run.workflow = ? AND run.state = ?"
    return _narrow_to_trouble(_Range(rows, (db.namespace, workflow, state.value), "run.created_at"), where)


def _of_tag(db: Tables, tag: str) -> _Range:
    rows = f"FROM {_TAGGED} WHERE run.seq = tagged.run AND tagged.namespace = ? AND tagged.tag = ?"
    return _Range(rows, (db.namespace, tag), "tagged.created_at", "tagged.run")


def _narrow_tagged(tagged: _Range, where: RunFilter) -> _Range:
    states = [state.value for state in where.states]
    tagged = tagged.where(f"run.state IN ({', '.join('?' * len(states))})", *states)
    if where.workflow is not None:
        tagged = tagged.where("run.workflow = ?", where.workflow)
    return _narrow_to_trouble(tagged, where)


def _narrow_to_trouble(runs: _Range, where: RunFilter) -> _Range:
    if not where.is_of_trouble:
        return runs
    runs = runs._replace(time="run.troubled_at")
    return runs.where("run.cause IS NOT NULL") if where.cause is None else runs.where("run.cause = ?", where.cause)


def _size(db: Tables, runs: _Range, most: int = FEW_RUNS) -> int:
    return int(db.all(f"SELECT count(*) FROM (SELECT 1 {runs.rows} LIMIT ?) AS few", (*runs.values, most))[0][0])


def _are_few(db: Tables, ranges: list[_Range]) -> bool:
    room = FEW_RUNS
    return all((room := room - _size(db, each, room)) > 0 for each in ranges)
