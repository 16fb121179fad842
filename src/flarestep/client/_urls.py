import re
from collections.abc import Callable
from typing import Any, cast

from flarestep._seams import STORE_OPENER
from flarestep.core.ports import Adapter
from flarestep.core.values._errors import InvalidInputError, show

POSTGRES_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?")  # SQLAlchemy's URLs name a driver after a plus
_STORE_SCHEMES = ("sqlite", "redis", "rediss", "memory")
_REST_URL = re.compile(r"(?://)?(?P<account_id>[\w-]*)(?:/(?P<workflow>[\w-]*)/?)?", re.ASCII)


def open_adapter(url: str, options: dict[str, Any]) -> Adapter:
    """No error here repeats the URL, which may hold a password."""
    scheme, colon, rest = url.strip().partition(":")
    scheme = scheme.lower()
    try:
        if colon and scheme in ("http", "https"):
            from flarestep.client._http import HttpAdapter  # not at the top: a Worker has a second for its imports

            return HttpAdapter(url, **options)
        if colon and scheme == "cloudflare":
            if not (parts := _REST_URL.fullmatch(rest)):
                raise InvalidInputError(
                    "The URL is malformed. Write cloudflare://ACCOUNT/WORKFLOW, with the `name` under [[workflows]] in "
                    "wrangler.toml, and pass the token as token=."
                )
            from flarestep.client.cloudflare._rest import RestAdapter

            named: dict[str, Any] = {key: value for key, value in parts.groupdict().items() if value}
            return RestAdapter(**named | options)
        if colon and (scheme in _STORE_SCHEMES or POSTGRES_SCHEME.fullmatch(scheme)):
            return cast(Callable[..., Adapter], STORE_OPENER.load())(url, **options)
    except TypeError as error:
        raise InvalidInputError(f"An option does not apply to a {scheme}: URL: {error}. Leave it out.") from None
    found = f"The URL scheme {show(scheme, 20)} is unknown" if rest.startswith("//") else "The URL has no scheme"
    raise InvalidInputError(
        f"{found}. Use https://host, cloudflare://ACCOUNT/WORKFLOW, sqlite:///file, postgresql://host/database, "
        "redis://host or memory://."
    )
