"""The routes that find runs."""

from urllib.parse import parse_qs

from flarestep.client._finding import check_page_size, finder_of, lister_of, make_filter
from flarestep.core.model._wire import write_status
from flarestep.core.ports import Adapter
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._json import dumps
from flarestep.core.values._tags import read_tags

ROUTES = ("runs", "counts", "overview")


async def find(adapter: Adapter, route: str, query_text: str) -> str:
    # Not above, since only an operator comes here, and every Worker's start would pay.
    from flarestep.core.model.finding._wire import FILTER_KEYS, write_counts, write_overview

    values, filters = parse_qs(query_text), set(FILTER_KEYS.values())
    keys = {"runs": filters | {"limit", "cursor"}, "counts": filters, "overview": {"name"}}[route]
    if unknown := values.keys() - keys:  # to pass over one would pick more runs than were asked for
        known = ", ".join(sorted(keys))
        raise InvalidInputError(f"The query's key {show(min(unknown))} is unknown. Use one of {known}.")
    query = {key: texts[-1] for key, texts in values.items()}
    options = {option: query.get(key) for option, key in FILTER_KEYS.items()}
    where = make_filter(options | {"tags": read_tags(values.get("tag", [])), "retrying": flag(query, "retrying")})
    if route == "overview":
        return write_overview(await finder_of(adapter, "An overview").overview(where.workflow))
    if route == "counts":
        return write_counts(await finder_of(adapter, "Counting runs").count_runs(where))
    limit = check_page_size(int(number(query, "limit", 50)))
    page = await lister_of(adapter, where).list_runs(where, limit, query.get("cursor"))
    runs = ",".join(write_status(status, status.id) for status in page.runs)
    return f'{{"runs":[{runs}],"cursor":{dumps(page.cursor)},"filters":{dumps(list(FILTER_KEYS.values()))}}}'


def number(query: dict[str, str], key: str, default: float) -> float:
    text = query.get(key, str(default))
    if not (text.isascii() and text.replace(".", "", 1).isdigit() and len(text) < 16):
        raise InvalidInputError(f"The query's {key} is {show(text)}. Send a number from 0 up.")
    return float(text)


def flag(query: dict[str, str], key: str) -> bool:
    if (text := query.get(key, "false").strip().lower()) not in ("true", "false"):
        raise InvalidInputError(f"The query's {key} is {show(text)}. Send true or false.")
    return text == "true"
