"""Whether a server and its database are fit to hold runs."""

from typing import Any

import psycopg

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime.stores._fitness import could_lose_writes
from flarestep.runtime.stores.sql.postgres.link._address import Address

_OLDEST_VERSION = 13
# An ordinary role sees little of a reader of the log. A logical one has a database, and backups go by their names.
_STANDBY = """
SELECT min(application_name) FROM pg_stat_replication
WHERE pid IN (SELECT pid FROM pg_stat_activity WHERE datid IS NULL)
AND application_name !~ '^(pg_basebackup|pg_receivewal|barman)'
"""
_FACTS = f"""
SELECT current_setting('server_encoding'), current_setting('fsync'),
CASE current_setting('synchronous_standby_names') WHEN '' THEN ({_STANDBY}) END
"""


def refuse_if_unfit(connection: psycopg.Connection[Any], address: Address) -> None:
    if (version := connection.info.server_version // 10_000) < _OLDEST_VERSION:
        raise InvalidInputError(f"Postgres at {address} is version {version}. Use {_OLDEST_VERSION} or later.")
    ((encoding, fsync, asynchronous_standby),) = connection.execute(_FACTS)
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise InvalidInputError(
            f"The database at {address} has the encoding {encoding}, which cannot hold all text. "
            "Use one that was created with ENCODING 'UTF8'."
        )
    if address.accepts_data_loss:
        return
    if fsync == "off":
        raise could_lose_writes(f"Postgres at {address} has fsync off, so a power cut", "Turn fsync on")
    if asynchronous_standby is not None:
        raise could_lose_writes(
            f'Postgres at {address} does not wait for its standby "{asynchronous_standby}", so a failover to it',
            "Set synchronous_standby_names",
        )
