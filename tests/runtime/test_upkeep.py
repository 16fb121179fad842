"""Schedules, retention and blobs, on a clock that the tests move."""

import asyncio
import uuid
from contextlib import closing
from datetime import datetime

import boto3
import pytest
from moto.server import ThreadedMotoServer

from flarestep import Context, Cron, NotFoundError, Runtime, State, StepBlockedError, workflow
from flarestep.runtime import S3Blobs, SQLiteStore
from flarestep.runtime._rows import Retention


def scheduled(schedule="0 * * * *", **options):
    @workflow("report", cron=Cron(schedule, name="hourly", payload={"kind": "full"}, **options))
    async def report(ctx: Context, payload: dict[str, str]):
        return [ctx.envelope.scheduled_at.isoformat(), ctx.envelope.idempotency_key, payload]

    return report


async def tick(store, report):
    """As an external scheduler would do it: in a new process each time."""
    async with Runtime([report], store) as runtime:
        runs = await runtime.tick()
        await runtime.process_ready()
        return [await run.result() for run in runs]


async def hours(store, report):
    return [datetime.fromisoformat(time).hour for time, _, _ in await tick(store, report)]


async def test_a_run_sees_its_scheduled_time_and_a_second_tick_adds_none(store, clock):
    assert await tick(store, scheduled()) == []
    clock.set("2027-03-01T01:00:20Z")
    key = "report:hourly:2027-03-01T01:00:00.000Z"
    assert await tick(store, scheduled()) == [["2027-03-01T01:00:00+00:00", key, {"kind": "full"}]]
    assert await tick(store, scheduled()) == []


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, [5]),
        ({"max_delay": "10m"}, []),
        ({"missed": "catch-up-latest"}, [5]),
        ({"missed": "catch-up-all", "max_runs": 3}, [3, 4, 5]),
        ({"missed": "catch-up-all", "max_runs": 100}, [1, 2, 3, 4, 5]),
    ],
)
async def test_missed_runs_follow_the_policy_and_none_predates_the_schedule(store, clock, policy, expected):
    assert await hours(store, scheduled(**policy)) == []
    clock.set("2027-03-01T05:30Z")
    assert await hours(store, scheduled(**policy)) == expected


async def test_since_lets_a_new_schedule_catch_up(store):
    assert await hours(store, scheduled(missed="catch-up-all", max_runs=9, since="2027-02-28T22:00Z")) == [22, 23, 0]


async def test_an_occurrence_is_not_fired_again_after_its_run_was_pruned(store, clock):
    report = scheduled("0 1 1 * *", missed="catch-up-latest")
    await tick(store, report)
    clock.advance("1h")
    assert await hours(store, report) == [1]
    clock.advance("20 days")
    assert await hours(store, report) == await hours(store, report) == []


async def test_schedulers_that_tick_at_once_make_one_run(store, clock):
    await tick(store, scheduled())
    clock.advance("1h")
    async with Runtime([scheduled()], store) as one, Runtime([scheduled()], store) as two:
        await asyncio.gather(one.tick(), two.tick(), one.tick())
        assert len((await one.client.page()).runs) == 1


async def test_the_repeated_hour_gives_one_nightly_run(store, clock):
    report = scheduled("30 1 * * *", timezone="America/New_York")
    clock.set("2027-11-07T04:00Z")
    fired = []
    for _ in range(16):
        fired += await hours(store, report)
        clock.advance("15m")
    assert fired == [5]


def nightly(schedule):
    return scheduled(schedule, missed="catch-up-all", max_runs=7, since="2027-02-01T00:00Z")


async def test_an_edit_and_its_rollback_catch_up_nothing_from_before_them(store, clock):
    old, new = nightly("30 3 * * *"), nightly("0 2 * * *")
    clock.set("2027-03-01T10:00Z")
    assert await hours(store, old) == [3] * 7
    assert await hours(store, new) == []
    clock.set("2027-03-03T02:00Z")
    assert await hours(store, new) == [2, 2]
    clock.set("2027-03-03T10:00Z")
    assert await hours(store, old) == []
    clock.set("2027-03-05T10:00Z")
    assert await hours(store, old) == [3, 3]


async def test_a_rollback_within_a_day_does_not_repeat_the_night(store, clock):
    old, new = nightly("30 3 * * *"), nightly("0 2 * * *")
    clock.set("2027-03-01T10:00Z")
    await hours(store, old)
    await hours(store, new)
    for time, expected in [("02:00", [2]), ("09:59", [])]:
        clock.set(f"2027-03-02T{time}Z")
        assert await hours(store, new) == expected
    assert await hours(store, old) == []


async def test_versions_of_a_schedule_side_by_side_each_fire_once_and_on_time(store, clock):
    versions, fired = [nightly("30 3 * * *"), nightly("0 2 * * *")], []
    clock.set("2027-03-01T10:00Z")
    await hours(store, versions[0])
    for _ in range(96):
        versions.reverse()
        for report in versions:
            fired += await hours(store, report)
        clock.advance("30m")
    assert fired == [2, 3, 2, 3]


async def test_versions_that_take_turns_do_not_starve_each_other(store, clock):
    versions, fired = [scheduled("20 * * * *"), scheduled("50 * * * *")], []
    for turn in range(12):
        fired += await hours(store, versions[turn % 2])
        clock.advance("30m")
    assert set(fired) >= {1, 2, 3, 4}


@workflow("job")
async def job(ctx: Context, ending: str):
    text = await ctx.step("large", lambda: "é" * 600_000)
    await ctx.sleep("nap", "100 days" if ending == "sleep" else "1s")
    if ending == "fail":
        raise ValueError("refused")
    return len(text)


class Folder:
    def __init__(self, path):
        self.setting = path

    def count(self):
        return sum(path.is_file() for path in self.setting.rglob("*"))


class Bucket:
    def __init__(self, port):
        credentials = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
        self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **credentials)
        self.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
        self.name, self.setting = name, S3Blobs(name, "blobs", client=self.client)

    def count(self):
        return self.client.list_objects_v2(Bucket=self.name)["KeyCount"]


@pytest.fixture(params=["folder", "s3"])
def blobs(request, tmp_path):
    if request.param == "folder":
        yield Folder(tmp_path / "blobs")
        return
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield Bucket(server.get_host_and_port()[1])
    server.stop()


async def test_runs_and_their_blobs_go_after_their_retention_and_live_ones_never(store, clock, blobs):
    async with Runtime([job], store, blobs=blobs.setting) as runtime:
        done, failed, asleep = await runtime.client.dispatch_many(job, ["done", "fail", "sleep"])

        async def after(duration):
            clock.advance(duration)
            await runtime.tick()
            await runtime.process_ready()
            return blobs.count()

        assert [await after(0), await after("1s"), await after("6 days")] == [3, 3, 3]
        assert await done.result() == 600_000
        assert await after("2 days") == 2
        with pytest.raises(NotFoundError):
            await done.status()
        assert (await failed.status()).state is State.FAILED
        assert await after("30 days") == 1
        await after("70 days")
        assert await asleep.result() == 600_000


async def test_blobs_are_deleted_though_the_worker_that_pruned_their_run_could_not(store, clock, tmp_path):
    blobs = Folder(tmp_path / "blobs")
    async with Runtime([job], store, blobs=blobs.setting) as runtime:
        await runtime.tick()
        run = await runtime.client.dispatch(job, "sleep")
        await runtime.process_ready()
        await run.cancel()
    clock.advance("8 days")
    assert len((await store.prune(9, Retention()))[0]) == 1  # and there its worker died
    assert blobs.count() == 1
    async with Runtime([], store, blobs=blobs.setting) as runtime:
        await runtime.tick()
    assert (blobs.count(), await store.sweep([], 9)) == (0, [])


async def test_a_store_object_and_its_url_keep_blobs_in_one_place_and_find_older_ones(tmp_path, clock):
    folder, url = tmp_path / "blobs", f"sqlite:///{tmp_path}/runs.db?namespace=a"
    clock.set("2020-01-01T00:00Z")
    with closing(SQLiteStore(tmp_path / "runs.db", namespace="a", clock=clock)) as store:
        await job.advance("done", id="earlier", store=store, blobs=folder)
        (folder / "ns-a").rename(folder / "ns-default")  # where the first release put them
        await job.advance("done", id="later", store=store, blobs=folder)
    assert (folder / "ns-a").stat().st_mode & 0o777 == 0o700
    for run_id in ("earlier", "later"):
        assert await job.run("done", id=run_id, store=url, blobs=folder) == 600_000


async def test_a_missing_blob_blocks_the_run_until_it_is_back(store, clock, tmp_path):
    await job.advance("done", id="j", store=store, blobs=tmp_path / "blobs")
    clock.advance("1s")
    with pytest.raises(StepBlockedError, match='At step "large"'):
        await job.run("done", id="j", store=store, blobs=tmp_path / "elsewhere")
    assert await job.run("done", id="j", store=store, blobs=tmp_path / "blobs") == 600_000
