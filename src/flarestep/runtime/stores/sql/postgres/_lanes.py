"""Keeps the list of lanes, which `stores/_lanes.py` describes.

A transition only notes that it has stirred a lane, and whether it left it with no due run, which costs the lane its
turn. The rows are brought up to date by the next request for leases, under the lock `LANES`.
"""

from flarestep.runtime.stores._lanes import MAX_WOKEN_LANES, RANK_DIGITS
from flarestep.runtime.stores.sql.postgres._sets import NOW

LANES = "lanes"
NAMES = "(SELECT value ->> 0 AS name FROM jsonb_array_elements(?3::jsonb)) AS asked"
"""The workflows that a statement is about, from its third parameter."""


def runs_of(workflow: str, lane: str) -> str:
    return f"flarestep_runs WHERE namespace = ?1 AND workflow = {workflow} AND lane = {lane} AND due >= 0"


def _first_turn(row: str) -> str:
    served = f"served.namespace = ?1 AND served.workflow = {row}.workflow AND served.rank = {row}.rank"
    return f"coalesce((SELECT served.turn - 1 FROM flarestep_turns AS served WHERE {served}), 0)"


STIR = (
    "INSERT INTO flarestep_stirs VALUES (?1, ?3, ?4,"
    f" coalesce((SELECT due FROM {runs_of('?3', '?4')} ORDER BY due LIMIT 1) > ?2, true))"
)
SETTLE = f"""
WITH taken AS (
    DELETE FROM flarestep_stirs WHERE ctid = ANY (ARRAY(
        SELECT place FROM {NAMES}, LATERAL (
            SELECT ctid AS place FROM flarestep_stirs WHERE namespace = ?1 AND workflow = name LIMIT {MAX_WOKEN_LANES}
        ) AS some_stirs
    )) RETURNING workflow, lane, is_drained
), heads AS MATERIALIZED (
    SELECT stirred.*, left(lane, {RANK_DIGITS}) AS rank, due, seq, listed.ctid AS place, listed.turn
    FROM (SELECT workflow, lane, bool_or(is_drained) AS is_drained FROM taken GROUP BY 1, 2) AS stirred
    LEFT JOIN LATERAL (
        SELECT due, seq FROM {runs_of("stirred.workflow", "stirred.lane")} ORDER BY due, seq LIMIT 1
    ) AS head ON true
    LEFT JOIN LATERAL (
        SELECT ctid, turn FROM flarestep_lanes
        WHERE namespace = ?1 AND workflow = stirred.workflow AND lane = stirred.lane LIMIT 1
    ) AS listed ON true
), emptied AS (
    DELETE FROM flarestep_lanes WHERE ctid = ANY (ARRAY(SELECT place FROM heads WHERE due IS NULL))
)
INSERT INTO flarestep_lanes
SELECT ?1, workflow, lane, rank, due, seq,
    CASE WHEN due <= {NOW} THEN coalesce(CASE WHEN NOT is_drained THEN turn END, {_first_turn("heads")}) END
FROM heads WHERE due IS NOT NULL
ON CONFLICT (namespace, workflow, lane) DO UPDATE SET due = excluded.due, seq = excluded.seq, turn = excluded.turn
"""
WAKE = f"""
UPDATE flarestep_lanes AS woken SET turn = {_first_turn("woken")} WHERE ctid = ANY (ARRAY(
    SELECT place FROM {NAMES}, LATERAL (
        SELECT ctid AS place FROM flarestep_lanes
        WHERE namespace = ?1 AND workflow = name AND turn IS NULL AND due <= {NOW} ORDER BY due LIMIT {MAX_WOKEN_LANES}
    ) AS dormant
))
"""
