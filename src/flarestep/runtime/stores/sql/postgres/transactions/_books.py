"""Writes a step's row in the step's own transaction, under the lease's fence."""

from flarestep.core.values._names import digest
from flarestep.runtime._rows import Progress, StepRow
from flarestep.runtime.stores.sql._rows import STEP_COLUMNS, read_step
from flarestep.runtime.stores.sql.postgres._client import Client, Subject, Transition
from flarestep.runtime.stores.sql.postgres._schema import IS_CURRENT
from flarestep.runtime.stores.sql.postgres._transaction import HOLD, PostgresTransaction
from flarestep.runtime.stores.sql.postgres.link._dialect import escape
from flarestep.runtime.stores.sql.postgres.transactions._lending import FAIL_AS_LOST, Entry
from flarestep.runtime.transactions._database import Terms

_HELD = "flarestep_runs WHERE id = {id} AND namespace = {namespace} AND epoch = {epoch} AND state = 'running'"
# In a serializable transaction, any stronger lock would fail on a run whose lease has been renewed meanwhile. This one
# fails only after a write that locked the run FOR UPDATE, as all do that can end a lease, and as a renewal does not.
_ENTRY = f"""
WITH held AS MATERIALIZED (SELECT seq FROM {_HELD} AND {IS_CURRENT} FOR KEY SHARE), written AS (
    INSERT INTO flarestep_steps AS stored (run, {STEP_COLUMNS}) SELECT seq, {{row}} FROM held
    ON CONFLICT (run, key) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in StepRow._fields[1:])}
    WHERE stored.progress != {Progress.DONE:d} RETURNING 1
) {FAIL_AS_LOST} WHERE NOT EXISTS (SELECT FROM written);"""
# A write, though it changes nothing. A commit can be seen before a standby has it, and this one waits until it has.
_CONFIRM = (
    f"UPDATE flarestep_steps SET attempts = attempts WHERE key = ? AND progress = {Progress.DONE:d}"
    f" AND run = (SELECT seq FROM {_HELD.format(id='?', namespace='?', epoch='?')}) RETURNING {STEP_COLUMNS}"
)
_ID, _KEY, _DATA = (f"flarestep.{name}" for name in ("run", "step", "record"))


class StoreBooks:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self._namespace = client, f"'{namespace}'"  # which has nothing in it to quote
        qualify = client.server.dialect.qualify
        self._hold, self._entry = qualify(HOLD).replace("?", "{}"), qualify(_ENTRY)

    def opening(self, terms: Terms) -> str:
        return self._hold.format(self._namespace, f"'{_name_of(terms)}'") + ";"

    def entry(self, terms: Terms, step: StepRow) -> Entry:
        numbers = ("NULL" if number is None else f"{number:d}" for number in step[1:-1])
        row = ", ".join([f"current_setting('{_KEY}')", *numbers, f"current_setting('{_DATA}')"])
        fence = {"id": f"current_setting('{_ID}')", "namespace": self._namespace, "epoch": f"{terms.lease.epoch:d}"}
        texts = {_ID: terms.lease.id, _KEY: step.key, _DATA: step.data or ""}
        return Entry({name: escape(text) for name, text in texts.items()}, self._entry.format(row=row, **fence))

    async def settle(self, terms: Terms) -> StepRow | None:
        """It takes the lock that the transaction took in opening, and so waits for that to end."""
        step: StepRow | None = await self._client.submit(Transition(_confirm, (terms,), Subject(_name_of(terms))))
        return step


def _name_of(terms: Terms) -> str:
    return f"transaction {digest(terms.lease.id, str(terms.lease.epoch), terms.key)}"


def _confirm(db: PostgresTransaction, terms: Terms) -> StepRow | None:
    rows = db.all(_CONFIRM, (terms.key, terms.lease.id, db.namespace, terms.lease.epoch))
    return read_step(rows[0]) if rows else None
