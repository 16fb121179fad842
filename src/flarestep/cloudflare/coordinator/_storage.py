"""One object's SQLite database and its one alarm."""

from collections.abc import Callable, Sequence
from typing import Any

from flarestep.cloudflare._platform import platform
from flarestep.core.sharing._tables import SQLITE_CELL_TABLES

COORDINATOR_FORMAT = 1
_FORMAT_TABLE = f"""
CREATE TABLE flarestep_format (version INTEGER NOT NULL);
INSERT INTO flarestep_format VALUES ({COORDINATOR_FORMAT})"""
_CELL_TABLES = f"""{SQLITE_CELL_TABLES}
-- What the cell has sent or started, until Cloudflare has taken it. Only a run's oldest row has a `due` time.
CREATE TABLE flarestep_outbox (
    seq INTEGER PRIMARY KEY,
    workflow TEXT NOT NULL,
    run_id TEXT NOT NULL,
    event_type TEXT,  -- none if the body is an envelope
    event_id TEXT,
    failures INTEGER NOT NULL,
    due INTEGER,
    body TEXT NOT NULL
);
CREATE INDEX flarestep_outbox_by_run ON flarestep_outbox (run_id, seq);
CREATE INDEX flarestep_outbox_by_due ON flarestep_outbox (due) WHERE due IS NOT NULL;
"""


class Storage:
    """It has no tables until something is written, since an object that has any is stored, and billed, for ever."""

    def __init__(self, storage: Any, tables: str = _CELL_TABLES) -> None:
        self._storage, self._tables = platform.raw(storage), tables
        self._execute = platform.sql_of(self._storage)
        self.now = platform.clock_of(self._storage)
        self._wakes_at: int | None = None
        self.has_tables = self.has_table("flarestep_format")
        if (version := self.value("SELECT version FROM flarestep_format")) not in (None, COORDINATOR_FORMAT):
            raise RuntimeError(f"The coordinator's data is in format {version}, which is newer. Upgrade flarestep.")

    def has_table(self, name: str) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)))

    def query(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        return self._execute(sql, values) if self.has_tables else ()

    def value(self, sql: str, values: Sequence[Any] = ()) -> Any:
        rows = self.query(sql, values)
        return rows[0][0] if rows else None

    def transact(self, write: Callable[[], None]) -> None:
        if not self.has_tables:
            self._storage.transactionSync(self._create_tables)
            self.has_tables = True
        self._storage.transactionSync(write)

    def _create_tables(self) -> None:
        for statement in (self._tables + _FORMAT_TABLE).split(";\n"):
            self._execute(statement, ())

    async def wake_by(self, moment: int) -> None:
        """Writes with no `await` between them are committed as one, so call this straight after what needs it.

        The alarm is never put off. Waking for nothing now and then is cheaper than a write for each change of plan.
        """
        if self._wakes_at is None or moment < self._wakes_at:
            setting = self._storage.setAlarm(max(moment, self.now()))
            self._wakes_at = moment
            await setting

    def note_waking(self) -> None:
        self._wakes_at = None

    async def erase(self) -> None:
        self.has_tables, self._wakes_at = False, None
        await self._storage.deleteAll()
