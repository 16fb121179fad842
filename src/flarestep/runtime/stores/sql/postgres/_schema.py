"""The tables of a Postgres store, and how a database gets them. SQLite's schema says what the columns hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from flarestep.core.model.finding._overview import SLOT_MILLIS
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.runtime.stores.sql._rows import FINISHED
from flarestep.runtime.stores.sql.postgres.link._dialect import Dialect
from flarestep.runtime.stores.sql.postgres.link._server import Server

POSTGRES_FORMAT = 2
IS_CURRENT = f"EXISTS (SELECT FROM flarestep_format WHERE version = {POSTGRES_FORMAT})"
"""Reading the table also makes a migration, which locks it, wait for the transaction."""

# Vacuum by the number of dead rows, not by their share: a million finished runs must not put it off.
_BUSY = (
    "WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,"
    " autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = false)"
)


def _count(row: str, slot: str, runs: int) -> str:
    return (
        f"INSERT INTO flarestep_endings AS counted VALUES ({row}.namespace, {row}.workflow, {row}.state,"
        f" coalesce({row}.cause, ''), {slot}, pg_backend_pid(), {runs})"
        f" ON CONFLICT ON CONSTRAINT endings_pkey DO UPDATE SET runs = counted.runs + {runs}"
    )


# An index's WHERE often excludes no row. It keeps the planner from using the index for queries that are meant for
# another, as it otherwise may while the table is empty.
_TABLES = f"""
CREATE TABLE format (version integer PRIMARY KEY);
INSERT INTO format VALUES ({POSTGRES_FORMAT});

CREATE TABLE epochs (highest bigint PRIMARY KEY);
INSERT INTO epochs VALUES (0);

CREATE TABLE runs (
    seq bigserial PRIMARY KEY,
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    start_at bigint,
    due bigint,
    kept_from bigint,
    expires_at bigint,
    began_at bigint,
    troubled_at bigint,
    epoch bigint NOT NULL DEFAULT 0,
    recoveries integer NOT NULL DEFAULT 0,
    flags integer NOT NULL DEFAULT 0,
    is_watched boolean NOT NULL DEFAULT false,  -- an alarm has waited for its end
    namespace TEXT NOT NULL,
    id TEXT NOT NULL,
    workflow TEXT NOT NULL,
    state TEXT NOT NULL,
    lane TEXT NOT NULL,
    parent_id TEXT,
    starter_id TEXT,
    restart_token TEXT,
    awaited TEXT,
    hold_names TEXT,
    builds TEXT,
    skipped TEXT,
    labels TEXT,
    cause TEXT,
    ending TEXT,
    error TEXT,
    output TEXT,
    UNIQUE (id, namespace)
) {_BUSY};
CREATE INDEX runs_by_state ON runs (namespace, workflow, state, created_at, seq) WHERE workflow IS NOT NULL;
CREATE INDEX runs_by_due ON runs (namespace, workflow, lane, due, seq) WHERE due IS NOT NULL AND lane IS NOT NULL;
CREATE INDEX runs_by_expiry ON runs (namespace, expires_at, seq) WHERE expires_at IS NOT NULL;
CREATE INDEX runs_by_age ON runs (namespace, state, kept_from, seq) WHERE kept_from IS NOT NULL;
CREATE INDEX runs_by_builds ON runs (namespace, workflow, builds, seq) WHERE builds IS NOT NULL AND state = 'blocked';
CREATE INDEX runs_by_trouble ON runs (namespace, workflow, state, troubled_at, seq) WHERE cause IS NOT NULL;
CREATE INDEX runs_by_cause ON runs (namespace, workflow, state, cause, troubled_at, seq) WHERE cause IS NOT NULL;

CREATE TABLE tags (
    namespace TEXT, tag TEXT, created_at bigint, run bigint, PRIMARY KEY (namespace, tag, created_at, run)
);

-- Each server process counts in rows of its own, so that no two transactions ever wait for one counter.
CREATE TABLE endings (
    namespace TEXT, workflow TEXT, state TEXT, cause TEXT, slot bigint, process integer, runs bigint NOT NULL,
    PRIMARY KEY (namespace, workflow, state, cause, slot, process)
);
CREATE FUNCTION count_ending() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF NEW.state = OLD.state THEN RETURN NULL; END IF;
    IF OLD.state IN {FINISHED} THEN {_count("OLD", "0", -1)}; END IF;
    IF NEW.state IN {FINISHED} THEN {_count("NEW", f"NEW.updated_at - NEW.updated_at % {SLOT_MILLIS}", 1)}; END IF;
    RETURN NULL;
END $$;
-- Whatever ends or reopens a run sets its expiry, and a lease does not.
CREATE TRIGGER count_ending AFTER UPDATE OF expires_at OR DELETE ON runs FOR EACH ROW EXECUTE FUNCTION count_ending();

CREATE TABLE envelopes (run bigint PRIMARY KEY, envelope TEXT NOT NULL);

CREATE TABLE steps (
    run bigint NOT NULL,
    position bigint NOT NULL,
    attempts bigint NOT NULL,
    started_at bigint NOT NULL,
    ended_at bigint,
    wake_at bigint,
    progress smallint NOT NULL,
    claimed smallint NOT NULL,
    undoable smallint NOT NULL,
    key TEXT NOT NULL,
    data TEXT,
    PRIMARY KEY (run, key)
);

CREATE TABLE events (
    seq bigserial PRIMARY KEY,
    run bigint NOT NULL,
    arrived_at bigint NOT NULL,
    type TEXT NOT NULL,
    id TEXT,
    data TEXT,
    UNIQUE (run, type, id)
);
CREATE INDEX events_buffered ON events (run, type, seq) WHERE data IS NOT NULL;

CREATE TABLE starts (
    run bigint, type TEXT, id TEXT, envelope TEXT NOT NULL, lane TEXT NOT NULL, PRIMARY KEY (run, type, id)
);

CREATE TABLE lanes (
    namespace TEXT,
    workflow TEXT,
    lane TEXT,
    rank TEXT NOT NULL,
    due bigint NOT NULL,
    seq bigint NOT NULL,
    turn bigint,
    PRIMARY KEY (namespace, workflow, lane)
) {_BUSY};
CREATE INDEX lanes_by_due ON lanes (namespace, workflow, due) WHERE due IS NOT NULL;
CREATE INDEX lanes_dormant ON lanes (namespace, workflow, due) WHERE turn IS NULL;
CREATE INDEX lanes_ready ON lanes (namespace, workflow, rank, turn, due, seq) WHERE turn IS NOT NULL;

-- The lanes whose row is out of date. Adding to this waits for nobody, as changing the lane's row would.
CREATE TABLE stirs (namespace TEXT NOT NULL, workflow TEXT NOT NULL, lane TEXT NOT NULL, is_drained boolean NOT NULL)
    {_BUSY};
CREATE INDEX stirs_by_workflow ON stirs (namespace, workflow);

CREATE TABLE turns (
    namespace TEXT, workflow TEXT, rank TEXT, turn bigint NOT NULL, plain_turn bigint NOT NULL,
    PRIMARY KEY (namespace, workflow, rank)
);

CREATE TABLE items (namespace TEXT, key TEXT, rank TEXT, value TEXT NOT NULL, PRIMARY KEY (namespace, key, rank))
    {_BUSY};

CREATE TABLE alarms (
    namespace TEXT,
    key TEXT,
    name TEXT,
    due bigint,
    workflow TEXT,
    run_id TEXT,
    every bigint NOT NULL,
    request TEXT NOT NULL,
    PRIMARY KEY (namespace, key, name)
) {_BUSY};
CREATE INDEX alarms_by_due ON alarms (namespace, due) WHERE due IS NOT NULL;
CREATE INDEX alarms_by_run ON alarms (namespace, run_id) WHERE run_id IS NOT NULL;

-- A statement that ends runs sees the latest of the rows that it locks, but no alarm that is newer than its own start.
CREATE FUNCTION mark_watched() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE flarestep_runs SET is_watched = true WHERE id = NEW.run_id AND namespace = NEW.namespace AND NOT is_watched;
    RETURN NULL;
END $$;
CREATE TRIGGER mark_watched AFTER INSERT ON alarms FOR EACH ROW WHEN (NEW.run_id IS NOT NULL)
    EXECUTE FUNCTION mark_watched();

CREATE TABLE cursors (namespace TEXT, key TEXT, position bigint NOT NULL, PRIMARY KEY (namespace, key));
CREATE TABLE workers (
    namespace TEXT, workflow TEXT, worker TEXT, present_until bigint NOT NULL, PRIMARY KEY (namespace, workflow, worker)
);
CREATE TABLE retentions (namespace TEXT, workflow TEXT, retention bigint NOT NULL, PRIMARY KEY (namespace, workflow));
CREATE TABLE pruned (namespace TEXT, id TEXT, PRIMARY KEY (namespace, id));
CREATE TABLE sweeps (namespace TEXT PRIMARY KEY, swept_at bigint NOT NULL);
""".replace(" TEXT", ' text COLLATE "C"')  # ordered by code point, whatever the database's locale

_GRANTS = (
    "GRANT USAGE ON SCHEMA {schema} TO {role}",
    "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}",
    "GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {role}",
)
_FIND_ROLE = "SELECT rolname FROM pg_roles WHERE rolname::text IN (%s, lower(%s)) ORDER BY rolname::text != %s"
_HAS_TABLES = "SELECT FROM pg_catalog.pg_tables WHERE schemaname = %s AND tablename = 'format'"


class Migration(NamedTuple):
    schema: str
    format: int
    created: bool


def prepare(connection: psycopg.Connection[Any], dialect: Dialect) -> bool:
    """Create the tables if there are none, and say whether that was so. Refuses those that a newer release wrote."""
    is_new = not connection.execute(_HAS_TABLES, [dialect.schema]).rowcount and _create(connection, dialect)
    ((version,),) = connection.execute(dialect.qualify("SELECT version FROM flarestep_format"))
    check_format(version)
    return is_new


def check_format(version: int) -> None:
    if version != POSTGRES_FORMAT:
        raise InvalidInputError(
            f"The store in Postgres is in format {version}, and this flarestep reads format {POSTGRES_FORMAT}. "
            "Upgrade flarestep."
        )


def _create(connection: psycopg.Connection[Any], dialect: Dialect) -> bool:
    schema = dialect.schema
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        connection.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"flarestep schema {schema}"])
        if connection.execute(_HAS_TABLES, [schema]).rowcount:
            return False
        # IF NOT EXISTS would need the right to create schemas, even of a role that owns this one.
        if not connection.execute("SELECT FROM pg_catalog.pg_namespace WHERE nspname = %s", [schema]).rowcount:
            connection.execute(f'CREATE SCHEMA "{schema}"')
        elif connection.execute("SELECT FROM pg_catalog.pg_tables WHERE schemaname = %s", [schema]).rowcount:
            raise InvalidInputError(
                f"The schema {schema} has tables that are not flarestep's. Give the URL a schema= that is new or empty."
            )
        connection.execute(f'SET LOCAL search_path = "{schema}"; {dialect.qualify(_TABLES)}')
    return True


def migrate(server: Server, roles: Sequence[str]) -> Migration:
    """Blocks. The roles may then use the store, though not change its tables."""
    try:
        with server.connect() as connection:
            server.inspect(connection)
            is_new = prepare(connection, server.dialect)
            with connection.transaction():
                for role in roles:
                    _grant(connection, server.dialect.schema, role)
            return Migration(server.dialect.schema, POSTGRES_FORMAT, is_new)
    except psycopg.Error as error:
        raise server.translate(error) from None


def _grant(connection: psycopg.Connection[Any], schema: str, role: str) -> None:
    if "\0" in role or (found := connection.execute(_FIND_ROLE, [role] * 3).fetchone()) is None:
        raise InvalidInputError(f"There is no role {show(role)}, so nothing was granted. Create it with CREATE ROLE.")
    for statement in _GRANTS:
        connection.execute(sql.SQL(statement).format(schema=sql.Identifier(schema), role=sql.Identifier(found[0])))
