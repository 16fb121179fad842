"""Filters, counts and overviews as the dispatch endpoint takes and sends them."""

from functools import cache
from typing import Any

from pydantic import TypeAdapter

from flarestep.core.model._status import RunFilter, State
from flarestep.core.model.finding._overview import Counts, Overview
from flarestep.core.values._durations import to_iso
from flarestep.core.values._json import dumps
from flarestep.core.values._tags import write_tags

FILTER_KEYS = {
    "workflow": "name",
    "state": "state",
    "created_after": "after",
    "created_before": "before",
    "tags": "tag",
    "key": "key",
    "cause": "cause",
    "retrying": "retrying",
    "troubled_after": "troubled_after",
    "troubled_before": "troubled_before",
}
"""The key in a query for each field of a filter."""


def write_filter(where: RunFilter) -> dict[str, Any]:
    query: dict[str, Any] = {}
    for field, key in FILTER_KEYS.items():
        match getattr(where, field):
            case True:
                query[key] = "true"
            case str(text):
                query[key] = str(text)
            case int(millis) if millis is not False:
                query[key] = to_iso(millis)
    return query | ({"tag": write_tags(where.tags)} if where.tags else {})


def write_counts(counts: Counts) -> str:
    return dumps({"workflows": counts.by_workflow, "total": counts.total})


def read_counts(data: dict[str, Any]) -> Counts:
    found = data["workflows"].items()
    return Counts({name: {State.read(state): int(runs) for state, runs in own.items()} for name, own in found})


def write_overview(overview: Overview) -> str:
    return dumps(overview)


def read_overview(data: dict[str, Any]) -> Overview:
    return _overviews().validate_python(data)


@cache
def _overviews() -> TypeAdapter[Overview]:
    return TypeAdapter(Overview)
