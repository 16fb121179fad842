"""One search box for all that a run can be found by. A search that finds nothing says what it has looked at."""

from contextlib import suppress

from starlette.responses import Response

from flarestep.core.model._status import RunStatus
from flarestep.core.model.finding._labels import ids_named_by
from flarestep.core.model.finding._overview import Overview
from flarestep.core.values._errors import InvalidInputError, NotFoundError
from flarestep.core.values._names import MAX_ID_LENGTH, check_text
from flarestep.core.values._tags import read_tags
from flarestep.web._filters import Filter
from flarestep.web._visit import Visit, if_supported

_LONGEST_KEY = 512


async def find(visit: Visit) -> Response:
    text, where = visit.param("q") or visit.param("id"), Filter.read(visit.request.query_params)
    values = {"text": text, "where": where, "runs": [], "workflows": [], "causes": [], "has_index": True}
    if not text:
        return visit.render("find.html", **values)
    check_text(text, "search", _LONGEST_KEY)
    # In any state: that a run is no longer among the dead letters is no reason not to show it.
    found = await if_supported(visit.client.page(key=text))
    runs = await _without_index(visit, text, where.workflow) if found is None else found.runs
    if len(runs := [run for run in runs if run.workflow == where.workflow] or runs) == 1:
        return visit.redirect("run", workflow=runs[0].workflow, id=runs[0].id)
    values |= {"runs": runs, "has_index": found is not None}
    if runs or found is None:
        return visit.render("find.html", 200 if runs else 404, **values)
    if await _is_a_tag_in_use(visit, text):
        return visit.redirect(where.page, **where.query(tag=text))
    overview = await visit.client.overview()
    workflows = _workflows_like(text, overview, visit)
    causes = [group for group in overview.causes if text.casefold() in group.cause.casefold()]
    if len(workflows) == 1 and not causes:
        return visit.redirect(where.page, **where.query(workflow=workflows[0]))
    values |= {"workflows": workflows, "causes": causes}
    return visit.render("find.html", 200 if workflows or causes else 404, **values)


async def _is_a_tag_in_use(visit: Visit, text: str) -> bool:
    with suppress(InvalidInputError):
        return bool((await visit.client.page(tags=read_tags([text]), limit=1)).runs)
    return False


def _workflows_like(text: str, overview: Overview, visit: Visit) -> list[str]:
    names = {each.name for each in overview.workflows}.union(visit.registry.names if visit.registry else ())
    return [text] if text in names else sorted(name for name in names if text.casefold() in name.casefold())


async def _without_index(visit: Visit, text: str, workflow: str) -> list[RunStatus]:
    """An id or a key names a run only together with its workflow, so this tries those that are known."""
    found: dict[str, RunStatus] = {}
    for name in [workflow] if workflow else visit.registry.names if visit.registry else ():
        for run_id in ids_named_by(name, text):
            with suppress(NotFoundError):
                if len(run_id) <= MAX_ID_LENGTH:
                    status = await visit.client.get(name, run_id).status()
                    found[status.instance_id] = status
    return list(found.values())
