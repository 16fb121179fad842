import uuid
from contextlib import closing

import pytest

from flarestep import InvalidInputError, State
from flarestep.runtime import PostgresStore
from flarestep.runtime._rows import Signal
from tests.stores.support import labels, new, prune, start


async def test_a_role_that_may_not_create_tables_works_once_the_owner_has_migrated(cli, shared_postgres):
    role = f"n{uuid.uuid4().hex}"
    shared_postgres.sql(f"CREATE ROLE {role} LOGIN")
    migrate = ("migrate", "--url", f"{shared_postgres.url}?schema={role}")
    with closing(PostgresStore(f"{shared_postgres.url_of('postgres', user=role)}?schema={role}")) as store:
        for words, line in [((), "Created"), ((), "up to date"), (("--grant", f" {role.upper()}"), "may use them")]:
            with pytest.raises(InvalidInputError, match="flarestep migrate --grant"):
                await store.create([new()])
            assert line in cli(*migrate, *words).out
        lease = await start(store, group="acme", labels=labels({"a": "b"}))
        assert await store.post_event("run", "approval", "1", "") == "ok"
        assert await store.finish(lease, State.COMPLETE, "1", None) is Signal.GO
        assert await prune(store) == ([], False)
    assert "There is no role" in cli(*migrate, "--grant", 'no"body; --', code=2).err


def test_no_other_backend_needs_it(cli):
    assert "needs a postgresql: URL" in cli("migrate", "--url", "sqlite:///runs.db", code=4).err
