"""The lists of runs: all of them, the dead letters and the blocked."""

from dataclasses import replace

from starlette.responses import Response

from flarestep.core.model._status import State
from flarestep.web._filters import RETRYING, Filter
from flarestep.web._visit import Visit, if_supported
from flarestep.web.pages._bulk import actions_for

_STATES = [state.value for state in State if state is not State.UNKNOWN]
_STATES.insert(_STATES.index(State.WAITING) + 1, RETRYING)


async def runs(visit: Visit) -> Response:
    return await _listing(visit, "runs", Filter.read(visit.request.query_params))


async def dead_letters(visit: Visit) -> Response:
    return await _listing(visit, "dead-letters", Filter.read({**visit.request.query_params, "state": State.FAILED}))


async def blocked(visit: Visit) -> Response:
    return await _listing(visit, "blocked", Filter.read({**visit.request.query_params, "state": State.BLOCKED}))


async def _listing(visit: Visit, section: str, where: Filter) -> Response:
    client, cursor = visit.client, visit.param("cursor")
    page = await client.page(cursor=cursor or None, **where.options)
    if not page.runs and where.workflow and not await _is_known(visit, where.workflow):
        # An empty list would pass for an all-clear, when the name is only misspelt.
        return visit.redirect("find", q=where.workflow, state=where.state)
    actions = actions_for(where.state)
    # Counting costs time for each run, so the longest lists, which offer no action on all their runs, go without.
    counts = await if_supported(client.counts(**where.options)) if actions and where.query() else None
    return visit.render(
        "runs.html",
        section=section,
        where=where,
        runs=page.runs,
        total=counts and counts.total,
        cursor=cursor,
        next_cursor=page.cursor,
        states=_STATES,
        actions=actions,
        is_all_ticked=bool(visit.param("ticked")),
        wider=replace(where, workflow="", cause="", schedule="", tag=""),
    )


async def _is_known(visit: Visit, workflow: str) -> bool:
    if visit.registry is not None and workflow in visit.registry.names:
        return True
    return bool((await visit.client.page(workflow=workflow, limit=1)).runs)
