"""What a store's URL says. No error shows the URL, which may hold a password."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from flarestep.core.values._errors import InvalidInputError, show
from flarestep.runtime.stores._fitness import ACCEPT_DATA_LOSS, accepts_data_loss

DEFAULT_SCHEMA = "flarestep"

_DEFAULT_CONNECTIONS, _FEWEST_CONNECTIONS = 10, 3
_OWN_OPTIONS = ("namespace", "schema", "max_connections", "listen_host", "listen_port", ACCEPT_DATA_LOSS)
# SQLAlchemy's URLs name a driver after a plus.
_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://([^?]*)(?:\?(.*))?", re.IGNORECASE | re.DOTALL)


class Address(NamedTuple):
    parameters: dict[str, Any]
    """Those of libpq."""
    namespace: str | None
    schema: str
    max_connections: int
    listening: dict[str, Any]
    """The parameters that differ for the connection that listens."""
    accepts_data_loss: bool

    def __str__(self) -> str:
        host, port, database = (self.parameters.get(name) for name in ("host", "port", "dbname"))
        return f"{host or 'the default host'}{f':{port}' if port else ''}{f'/{database}' if database else ''}"

    def __repr__(self) -> str:
        return f"<{self}>"

    def mask(self, text: str) -> str:
        for secret in filter(None, map(self.parameters.get, ("password", "sslpassword"))):
            text = text.replace(secret, "***")
        return text


def read_address(url: object) -> Address:
    if not isinstance(url, str) or (found := _URL.fullmatch(url.strip())) is None or "\0" in url:
        raise _unreadable()
    options = [option.partition("=") for option in (found[2] or "").split("&") if option]
    own = {name: unquote(value) for name, _, value in options if name in _OWN_OPTIONS}
    query = "&".join("".join(option) for option in options if option[0] not in own)
    # An '@' after the host means that a password was cut short, and its start would be taken for an address.
    authority, _, path = found[1].partition("/")
    if authority.count("@") > 1 or "@" in path or any("@" in name for name, _, _ in options):
        raise _unreadable()
    try:
        parameters = conninfo_to_dict(f"postgresql://{found[1]}?{query}")
    except (ProgrammingError, UnicodeError):
        parameters = None
    listening = {name: own[f"listen_{name}"] for name in ("host", "port") if f"listen_{name}" in own}
    if parameters is None or not all(_is_port(each.get("port", "")) for each in (parameters, listening)):
        raise _unreadable()
    accepts_loss = accepts_data_loss(own, "Postgres")
    return Address(parameters, own.get("namespace"), _schema(own), _max_connections(own), listening, accepts_loss)


def _is_port(ports: object) -> bool:
    return re.fullmatch(r"[0-9,]*", str(ports)) is not None


def _schema(own: dict[str, str]) -> str:
    schema = own.get("schema", DEFAULT_SCHEMA).strip().lower()  # as Postgres reads a name without quotes
    if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", schema):
        raise InvalidInputError(
            f"The Postgres URL's schema {show(schema)} is not legal. Use up to 63 letters, digits and '_', "
            "starting with neither a digit nor 'pg_'."
        )
    return schema


def _max_connections(own: dict[str, str]) -> int:
    given = own.get("max_connections", str(_DEFAULT_CONNECTIONS)).strip()
    if not re.fullmatch(r"[0-9]{1,3}", given) or int(given) < _FEWEST_CONNECTIONS:
        raise InvalidInputError(
            f"The Postgres URL's max_connections is {show(given)}. Write a number from {_FEWEST_CONNECTIONS} to 999."
        )
    return int(given)


def _unreadable() -> InvalidInputError:
    return InvalidInputError(
        "The Postgres URL, which is not shown as it may hold a password, cannot be read. Write "
        "postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode the password. Its options are libpq's, "
        f"and {', '.join(_OWN_OPTIONS)}."
    )
