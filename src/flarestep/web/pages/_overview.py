"""The first page: what is wrong, since when and why."""

from datetime import datetime, timedelta
from typing import NamedTuple

from starlette.responses import Response

from flarestep.core.model._status import State
from flarestep.core.model.finding._overview import Endings, Overview
from flarestep.web._filters import RETRYING, Filter
from flarestep.web._visit import Visit, if_supported
from flarestep.web.pages import _lists

_REFRESH_SECONDS = 10
_SPANS = {"1h": 12, "6h": 36, "24h": 48}
_ENDINGS = (State.FAILED, State.CANCELLED, State.COMPLETE)  # failures lie on the axis, where they can be compared
_LOWEST = 2.0


class Tile(NamedTuple):
    state: str
    runs: int
    since: datetime | None


class Block(NamedTuple):
    state: State
    top: float
    height: float
    """Both in percent of the chart."""


class Column(NamedTuple):
    endings: Endings
    blocks: list[Block]


async def overview(visit: Visit) -> Response:
    if Filter.read(visit.request.query_params).query() or visit.param("cursor"):
        return await _lists.runs(visit)
    if (found := await if_supported(visit.client.overview())) is None:
        return visit.render("find.html", text="", where=Filter(), runs=[], workflows=[], causes=[], has_index=False)
    span = visit.param("span") if visit.param("span") in _SPANS else "24h"
    visit.keep_current(_REFRESH_SECONDS, span=visit.param("span") and span)
    bars = found.chart(span, _SPANS[span])
    highest = max(bar.complete + bar.failed + bar.cancelled for bar in bars)
    return visit.render(
        "overview.html",
        overview=found,
        tiles=_tiles(found),
        span=span,
        spans=_SPANS,
        columns=[Column(bar, _stack(bar, highest)) for bar in bars],
        column_length=bars[1].at - bars[0].at if len(bars) > 1 else timedelta(0),
        highest=highest,
    )


def _tiles(found: Overview) -> list[Tile]:
    def tile(state: State) -> Tile:
        times = (each.due_since if state is State.QUEUED else each.since.get(state) for each in found.workflows)
        return Tile(state.value, found.counts.of(state), min(filter(None, times), default=None))

    retried_since = min((group.first_at for group in found.causes if group.state is State.WAITING), default=None)
    waiting = tile(State.WAITING)
    return [
        tile(State.FAILED),
        tile(State.BLOCKED),
        Tile(RETRYING, found.retrying, retried_since),
        tile(State.QUEUED),
        tile(State.RUNNING)._replace(since=None),
        waiting._replace(since=None),
    ]


def _stack(bar: Endings, highest: int) -> list[Block]:
    blocks, top = [], 100.0
    for state in _ENDINGS:
        if runs := getattr(bar, state.value):
            height = max(runs / highest * (100 - 2 * _LOWEST), _LOWEST)  # one failure in a million still shows
            top -= height
            blocks.append(Block(state, round(top, 2), round(height, 2)))
    return blocks
