"""URLs, roles, the schema, and what a database's own settings must not change."""

import asyncio
import itertools
import random
import sys
import traceback
import uuid
from contextlib import closing

import pytest

from flarestep import AsyncClient, Client, InvalidInputError, SendError
from flarestep.core.model._status import RunFilter, State
from flarestep.runtime import PostgresStore
from flarestep.runtime._rows import Signal
from flarestep.runtime.stores.sql.postgres.link._dialect import escape, unescape
from scripts.servers.ports import LOOPBACK, free_port
from tests.stores.support import LEASE, labels, lease_one, new, prune, snapshot, start, step, steps_of

PASSWORD = "s3cret-0123"


def fresh_name():
    return f"n{uuid.uuid4().hex}"


@pytest.mark.parametrize("scheme", ["postgres", "PostgreSQL", "postgresql+psycopg", "postgresql+asyncpg"])
async def test_each_spelling_of_the_url_names_the_same_store(backend, store, scheme):
    url = f" {backend.place.replace('postgresql', scheme)}?namespace={backend.namespace}&application_name=a%20b\n"
    async with AsyncClient(url) as client, AsyncClient(url, namespace=fresh_name()) as elsewhere:
        await client.dispatch("orders")
        await elsewhere.dispatch("refunds")
    assert await store.workflows() == ["orders"]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("{password}@{host}:{port}/shop?colour=red", "cannot be read"),
        ("{password}@{host}:x{port}/shop", "cannot be read"),
        ("{password}%zz@{host}:{port}/shop", "cannot be read"),
        ("{password}/x@{host}:{port}/shop", "percent-encode"),
        ("x@{password}@{host}:{port}/shop", "percent-encode"),
        ("{password}?x@{host}:{port}/shop", "percent-encode"),
        ("{password}@{host}:{port}/shop?schema=a%22b", "schema .* is not legal"),
        ("{password}@{host}:{port}/shop?max_connections=2", "from 3 to 999"),
        ("{password}@{host}:{port}/shop?listen_port=x", "cannot be read"),
        ("{password}@{host}:{port}/shop?namespace=a:b", "namespace"),
    ],
)
def test_a_bad_url_is_refused_before_any_connection_and_its_password_is_not_shown(rest, message):
    url = "postgresql://me:" + rest.format(password=PASSWORD, host=LOOPBACK, port=free_port())
    with pytest.raises(InvalidInputError, match=message) as raised:
        PostgresStore(url)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


async def test_no_failure_to_connect_shows_the_password(backend_on, shared_postgres):
    down = f"postgresql://me:{PASSWORD}@{LOOPBACK}:{free_port()}/shop"
    stranger = shared_postgres.url_of("postgres", user=f"{PASSWORD}:{PASSWORD}")
    for url, kind, message in [(down, SendError, "is unavailable"), (stranger, InvalidInputError, "refused access")]:
        store = backend_on(url).open()
        for request in (store.create([new()]), store.cancel("run"), asyncio.to_thread(store.migrate)):
            with pytest.raises(kind, match=message) as raised:
                await request
            assert PASSWORD not in "".join(traceback.format_exception(raised.value)) + repr(store)


def test_without_psycopg_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InvalidInputError, match="`postgres` extra"):
        Client(f"postgresql://me@{LOOPBACK}:{free_port()}/shop")


async def test_stores_that_start_together_make_the_tables_once_and_touch_no_others(backend_on, shared_postgres):
    backend = backend_on(f"{shared_postgres.url}?schema={(schema := fresh_name())}")
    created = await asyncio.gather(*[backend.open().create([new()]) for _ in range(6)])
    assert sorted(created) == [[False]] * 5 + [[True]]
    assert shared_postgres.sql(f"SELECT count(*) FROM {schema}.runs") == "1"
    shared_postgres.sql(f"CREATE SCHEMA {(taken := fresh_name())}", f"CREATE TABLE {taken}.runs (mile integer)")
    with pytest.raises(InvalidInputError, match="tables that are not flarestep's"):
        await backend_on(f"{shared_postgres.url}?schema={taken}").open().read("run")


async def test_a_databases_collation_and_settings_change_nothing(backend_on, shared_postgres):
    url = shared_postgres.new_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'")
    settings = ["synchronous_commit = off", "default_transaction_isolation = serializable", "search_path = ''"]
    shared_postgres.sql(*(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}" for setting in settings))
    store = (backend := backend_on(url)).open()
    store.migrate()
    backend.sql(WITNESS)
    names = ["B", "_", "a", "a-c", "ab", "é"]
    await store.create([new(str(number), name) for number, name in enumerate(reversed(names))])
    lease = await lease_one(store, "0")
    for name in reversed(names):
        await store.post_event("0", name, "1", "")
        await store.record(lease.lease, step(name))
    assert await store.workflows() == await store.buffered_types("0") == names
    assert [row.key for row in await steps_of(store, "0")] == names
    assert backend.sql("SELECT DISTINCT * FROM public.seen") == [("on", "read committed")]


WITNESS = """
CREATE TABLE public.seen (synchronous_commit text, isolation text);
CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.seen VALUES (current_setting('synchronous_commit'), current_setting('transaction_isolation'));
    RETURN NULL;
END $$;
CREATE TRIGGER note AFTER INSERT OR UPDATE ON flarestep.runs EXECUTE FUNCTION public.note();
CREATE TRIGGER note AFTER INSERT ON flarestep.steps EXECUTE FUNCTION public.note();
CREATE TRIGGER note AFTER INSERT ON flarestep.events EXECUTE FUNCTION public.note();
"""


async def test_a_database_that_cannot_hold_all_text_is_refused(backend_on, shared_postgres):
    store = backend_on(shared_postgres.new_database("TEMPLATE template0 ENCODING 'LATIN1'")).open()
    with pytest.raises(InvalidInputError, match="encoding LATIN1"):
        await store.create([new()])


def test_escaping_keeps_every_text_its_order_and_its_prefixes():
    chance = random.Random(0)
    texts = sorted({"".join(chance.choices("\0\1\2\3a", k=chance.randint(0, 4))) for _ in range(400)})
    escaped = [escape(text) for text in texts]
    assert (escaped, [unescape(text) for text in escaped]) == (sorted(set(escaped)), texts)
    assert "\0" not in "".join(escaped)
    for text, other in itertools.product(texts[::5], repeat=2):
        assert text.startswith(other) == escape(text).startswith(escape(other))


@pytest.mark.parametrize("together", [1, 3])
@pytest.mark.parametrize("text", ["a\0b\1\1\1\2", "\\u0000 ?1 $1 %s ' \" \\ flarestep_runs GIVEN \U0010ffff"])
async def test_any_text_comes_back_as_from_sqlite(backend, backend_of, text, together):
    async def play(store):
        ids = [f"{text}{number}" for number in range(together)]
        await store.create([new(each, group=text)._replace(envelope=text) for each in ids])
        leased = (await store.lease_due(["orders"], 9, LEASE)).runs
        await asyncio.gather(*[store.record(run.lease, step(text, data=text)) for run in leased])
        await asyncio.gather(*[store.post_event(each, text, text, text) for each in ids])
        await asyncio.gather(*[store.finish(run.lease, State.FAILED, text, text, cause=text) for run in leased])
        listed = await store.list_runs(RunFilter(cause=text), 9, None)
        without_epochs = [run._replace(lease=run.lease.id) for run in leased]  # which other tests have raised
        return without_epochs, listed[0], await asyncio.gather(*[snapshot(store, each) for each in ids])

    with closing(backend_of("memory")) as sqlite:
        assert await play(backend.open()) == await play(sqlite.open())


async def test_the_longest_names_fit_the_indexes(store):
    def noise(length):  # of three bytes a character, which does not compress
        return "".join(chr(chance.randrange(0x4E00, 0x9FFF)) for _ in range(length))

    chance = random.Random(0)
    run = new(noise(271), noise(256), group=noise(256), labels=labels({"n" * 64: noise(256)}))
    await store.create([run])
    ((lease, *_),) = (await store.lease_due([run.workflow], 1, LEASE)).runs
    assert await store.record(lease, step(f"step:{noise(256)}")) is Signal.GO
    assert await store.post_event(run.id, noise(300), noise(256), "") == "ok"
    assert await store.finish(lease, State.FAILED, None, "{}", cause=noise(200)) is Signal.GO


async def test_a_value_that_cannot_be_stored_fails_only_its_own_call(store):
    lease, too_long = await start(store), "".join(uuid.uuid4().hex for _ in range(200))
    steps = [step("good"), step(too_long), step("half", data="\ud800"), step("good too")]
    for calls, error in ((steps[:2], InvalidInputError), (steps[2:], UnicodeEncodeError)):
        answers = await asyncio.gather(*[store.record(lease, each) for each in calls], return_exceptions=True)
        assert {type(answer) for answer in answers} == {Signal, error}
    assert [row.key for row in await steps_of(store)] == ["good", "good too"]


async def test_a_large_batch_is_sent_without_blocking_on_the_socket(store):
    leases = [await start(store, str(number)) for number in range(8)]
    data = "x" * 1_000_000
    assert await asyncio.gather(*[store.record(lease, step(data=data)) for lease in leases]) == [Signal.GO] * 8
    assert await steps_of(store, "7") == [step(data=data)]


async def test_no_query_reads_more_for_tables_that_were_empty_when_it_was_planned(backend_on, shared_postgres):
    """A vacuum of empty tables is the planner's worst advice, and plans last as long as their connection."""
    schema = fresh_name()
    store = (backend := backend_on(f"{shared_postgres.url}?schema={schema}&max_connections=3")).open()
    store.migrate()
    backend.place = shared_postgres.url
    for (table,) in backend.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", schema):
        backend.sql(f"ALTER TABLE {schema}.{table} SET (autovacuum_enabled = false)")
        backend.sql(f"VACUUM ANALYZE {schema}.{table}")

    async def blocks_read(name):
        def so_far(db):
            db.execute("SELECT pg_stat_force_next_flush()", ())

        async def count():
            await store._read(so_far)
            counts = "sum(heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read)"
            return backend.sql(f"SELECT {counts} FROM pg_statio_user_tables WHERE schemaname = %s", schema)[0][0]

        before = await count()
        await store.create([new(f"{name}{n}", "live", group=[None, "a"][n % 2]) for n in range(4)])
        leases = [run.lease for run in (await store.lease_due(["live", "crowd"], 9, LEASE)).runs]
        await asyncio.gather(*[store.record(lease, step(claimed=True)) for lease in leases])
        await store.park(leases[0], State.WAITING, None, ["go"], [])
        await store.post_event(leases[0].id, "go", "1", "")
        leases[0] = (await store.lease_due(["live"], 9, LEASE)).runs[0].lease
        await asyncio.gather(*[store.finish(lease, State.COMPLETE, "1", None) for lease in leases])
        await snapshot(store, leases[0].id)
        await store.list_runs(RunFilter("live"), 2, None)
        await store.lease_blocked(["live", "crowd"], "build", 9, LEASE)
        await prune(store)
        return await count() - before

    few = await blocks_read("first")
    later = backend.clock.now + LEASE
    await store.create([new(f"crowd{n}", "crowd", start_at=later, group=[None, str(n)][n % 2]) for n in range(10_000)])
    await store.lease_due(["crowd"], 1, LEASE)
    await blocks_read("second")  # which marks the crowd's stirs as dead
    assert await blocks_read("third") < 3 * few
