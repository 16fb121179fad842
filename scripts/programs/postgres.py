"""Gets a real Postgres and a real PgBouncer for the tests."""

import shutil
import sys
from functools import cache
from pathlib import Path

from scripts.programs.debian import can_use_apt, install_from_debian

__all__ = ["pgbouncer_program", "postgres_programs"]

_NEEDED = (
    "The tests need Postgres and PgBouncer. Install them, for example with "
    "`sudo apt-get install postgresql pgbouncer` or `brew install postgresql pgbouncer`, and run this again."
)


@cache
def postgres_programs() -> Path:
    """The folder that holds `postgres`, `initdb` and `psql`. They are installed if they are missing."""
    if _find_postgres() is None and can_use_apt():
        install_from_debian("postgresql")
    return _find_postgres() or sys.exit(_NEEDED)


@cache
def pgbouncer_program() -> Path:
    if _find_pgbouncer() is None and can_use_apt():
        install_from_debian("pgbouncer")
    return Path(_find_pgbouncer() or sys.exit(_NEEDED))


def _find_postgres() -> Path | None:
    debian = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    found = shutil.which("initdb") or debian
    return None if found is None else Path(found).resolve().parent


def _find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
