"""`flarestep migrate`."""

from typing import Annotated

from typer import Option

from flarestep.cli._backend import Backend
from flarestep.cli._options import AsJson, Url
from flarestep.cli._terminal import Terminal
from flarestep.core.values._errors import unsupported
from flarestep.runtime._open import postgres_store

_Roles = Annotated[
    list[str] | None,
    Option("--grant", metavar="ROLE", help="Let this role use the store, though not change its tables. Repeatable."),
]


def migrate(url: Url = None, roles: _Roles = None, as_json: AsJson = False) -> None:
    """Run it as the database's owner if your programs' role may not create tables. Running it again does no harm."""
    backend, terminal = Backend(url), Terminal(as_json)
    if not backend.is_postgres:
        raise unsupported(
            f"`flarestep migrate` needs a postgresql: URL. The backend behind this {backend.scheme}: URL needs no such "
            "step, so just use it."
        )
    granted = [role.strip() for role in roles or ()]
    migration = postgres_store()(backend.url).migrate(grant=granted)
    terminal.record({**migration._asdict(), "granted": granted})
    done = "Created the store's tables in" if migration.created else "The store's tables are up to date in"
    terminal.line(f"{done} the schema {migration.schema}, in format {migration.format}.")
    for role in granted:
        terminal.line(f"The role {role} may use them.")
