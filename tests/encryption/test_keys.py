"""Missing keys, rotation, and turning encryption on and off."""

import pytest

from flarestep import AsyncClient, InvalidInputError, SendError, State, StepBlockedError
from tests.conformance.backends import PATIENCE
from tests.encryption.app.worker.cards import card
from tests.encryption.deployments import NEW, OLD, id_of
from tests.encryption.searching import found_in

STORES = ["sqlite", "redis", "postgres"]
EVERYWHERE = [*STORES, "fake", "workerd"]
NUMBER = "4111111111111111"


async def begin(deployment):
    run = await deployment.start("order", NUMBER)
    await deployment.until_at(run, "go")
    return run


async def finish(deployment, run):
    """It ends as if nothing had happened."""
    run = deployment.handle(run)
    for answer in "ab":
        await run.send_event("go", answer)
    await deployment.until(run, State.COMPLETE)
    assert await run.result() == [card(NUMBER, "first"), card(NUMBER, "second"), "a", "b"]
    assert await deployment.calls(run) == ["charge", "charge"]


@pytest.mark.parametrize("others", [NEW, None], ids=["another key", "no key"])
@pytest.mark.parametrize("kind", EVERYWHERE)
async def test_a_missing_key_blocks_a_run_until_it_is_back(kind, others, deployed):
    async with deployed(kind) as deployment:
        run = await begin(deployment)
        await deployment.deploy(others)
        await deployment.wake(run := deployment.handle(run))
        (hold,) = (await deployment.until(run, State.BLOCKED)).holds
        assert (hold.state, hold.step, hold.answers) == ("key", "@payload", {})
        with pytest.raises(StepBlockedError, match=f"the key {id_of(OLD)}, which is missing from FLARESTEP_ENC"):
            await run.result()
        with pytest.raises(SendError, match=f"the key {id_of(OLD)}, which is missing") as raised:
            await run.history()
        assert not raised.value.retryable
        if others is not None:
            await deployment.until_alerted(id_of(OLD))

        await deployment.deploy(f"{NEW},{OLD}")
        if kind == "workerd":  # where nothing was really deployed
            await deployment.wake(run)
        await deployment.until(deployment.handle(run), State.WAITING)
        await finish(deployment, run)


@pytest.mark.parametrize("kind", ["sqlite", "fake", "workerd"])
async def test_a_run_begun_in_clear_blocks_where_its_data_is_first_sealed(kind, deployed):
    async with deployed(kind, None) as deployment:
        run = await begin(deployment)
        await deployment.deploy(OLD)
        await deployment.wake(run := deployment.handle(run))
        await run.send_event("go", "a")
        await deployment.until_at(run, "go#2")
        await deployment.until(run, State.WAITING)

        await deployment.deploy("clear")
        await deployment.wake(run := deployment.handle(run))
        (hold,) = (await deployment.until(run, State.BLOCKED)).holds
        assert (hold.state, hold.step) == ("key", "go")
        await deployment.deploy(OLD)
        await deployment.wake(run := deployment.handle(run))
        await run.send_event("go", "b")
        await deployment.until(run, State.COMPLETE)
        assert ((await run.result())[2:], await deployment.calls(run)) == (["a", "b"], ["charge", "charge"])


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_run_whose_key_is_lost_for_good_can_be_given_up(kind, deployed):
    async with deployed(kind) as deployment:
        run = await begin(deployment)
        await deployment.deploy(NEW)
        await (run := deployment.handle(run)).restart(repeat_effects=True)
        await deployment.until(run, State.BLOCKED)
        await run.cancel()
        await deployment.until(run, State.CANCELLED)
        assert await deployment.calls(run) == ["charge"]


@pytest.mark.parametrize("kind", STORES)
async def test_a_cancel_waits_for_the_key_that_its_undos_need(kind, deployed):
    async with deployed(kind) as deployment:
        run = await begin(deployment)
        await deployment.deploy(NEW)
        await deployment.handle(run).cancel()
        await deployment.until(deployment.handle(run), State.BLOCKED)
        assert await deployment.calls(run) == ["charge"]
        await deployment.deploy(f"{NEW},{OLD}")
        assert (await deployment.until(deployment.handle(run), State.CANCELLED)).error is None
        assert await deployment.calls(run) == ["charge", "refund"]


@pytest.mark.parametrize("kind", ["fake", "workerd"])
async def test_cloudflare_refuses_a_cancel_whose_undos_could_not_run(kind, deployed):
    async with deployed(kind) as deployment:
        run = await begin(deployment)
        await deployment.deploy(NEW)
        with pytest.raises(SendError, match=f"cannot be cancelled.* the key {id_of(OLD)}"):
            await run.cancel()
        await deployment.deploy(OLD)
        await deployment.wake(run)
        await deployment.until(run, State.WAITING)
        await run.cancel()
        assert (await deployment.until(run, State.CANCELLED)).error is None
        assert await deployment.calls(run) == ["charge", "refund"]


@pytest.mark.parametrize("kind", STORES)
async def test_an_event_under_a_key_that_the_worker_lacks_is_kept(kind, deployed):
    async with deployed(kind) as deployment, AsyncClient(deployment.url, encryption_keys=f"{NEW},{OLD}") as early:
        run = await begin(deployment)
        await early.get("order", run.id).send_event("go", "a")
        (hold,) = (await deployment.until(run, State.BLOCKED)).holds
        assert (hold.state, hold.step, id_of(NEW) in hold.reason) == ("key", "go", True)
        await deployment.deploy(f"{OLD},{NEW}")
        await (run := deployment.handle(run)).send_event("go", "b")
        await deployment.until(run, State.COMPLETE)
        assert (await run.result())[2:] == ["a", "b"]


@pytest.mark.parametrize("kind", EVERYWHERE)
async def test_a_run_begun_in_clear_goes_on_through_a_rotation_and_back_to_clear(kind, deployed):
    async with deployed(kind, None) as deployment:
        in_clear = await begin(deployment)
        await deployment.deploy(OLD)
        sealed = await begin(deployment)
        await deployment.deploy(f"{NEW},{OLD}")
        await deployment.wake(deployment.handle(in_clear))
        await finish(deployment, in_clear)

        await deployment.deploy(f"clear,{OLD}")
        await deployment.wake(deployment.handle(sealed))
        await finish(deployment, sealed)
        number = card(sealed.id, "clear")
        assert await (await deployment.start("echo", number)).result(timeout=PATIENCE) == number
        assert kind not in ("sqlite", "fake") or found_in(deployment.stored(), {"number": number})


@pytest.mark.parametrize("kind", STORES)
async def test_a_process_with_no_key_writes_no_data_to_an_encrypted_store(kind, deployed):
    async with deployed(kind, None) as deployment:
        in_clear = await begin(deployment)
        await deployment.deploy(OLD)
        run = await begin(deployment)
        await deployment.deploy(None)
        client = deployment.client
        for write in (
            lambda: client.dispatch("echo", NUMBER),
            lambda: client.get("order", run.id).send_event("go", NUMBER),
            lambda: client.send_or_start("chat", [], "say", NUMBER, id="chat"),
        ):
            with pytest.raises(SendError, match="The store is encrypted, and this process has no key"):
                await write()
        await deployment.wake(in_clear)
        assert "no usable key" in (await deployment.until(deployment.handle(in_clear), State.BLOCKED)).holds[0].reason
        assert {status.workflow async for status in client.runs()} == {"order"}


@pytest.mark.parametrize("kind", EVERYWHERE)
async def test_an_outcome_is_never_made_up_for_want_of_a_key(kind, deployed):
    async with deployed(kind) as deployment:
        complete = await deployment.start("echo", NUMBER)
        failed = await deployment.start("trouble", {"seed": "", "kind": "failure"})
        await deployment.until(complete, State.COMPLETE)
        await deployment.until(failed, State.FAILED)
        await deployment.deploy(None)
        for run, what in ((complete, "result"), (failed, "error")):
            with pytest.raises(SendError, match=f'The {what} of run "{run.id}" .* the key {id_of(OLD)}'):
                await deployment.handle(run).result()


async def test_a_malformed_secret_blocks_a_workers_runs_and_fails_none(deployed, caplog):
    async with deployed("fake") as deployment:
        run = await begin(deployment)
        instance = await deployment.instance(run)
        await deployment.deploy(OLD[:-9])
        await deployment.binding.advance("1h")
        assert not instance.is_finished
        assert "Key 1 of FLARESTEP_ENCRYPTION_KEYS has 35 characters" in caplog.text
        assert OLD[:20] not in caplog.text
        await deployment.deploy(OLD)
        await finish(deployment, run)


async def test_a_malformed_key_stops_a_host_at_its_start(monkeypatch):
    monkeypatch.setenv("FLARESTEP_ENCRYPTION_KEYS", "hunter2")
    with pytest.raises(InvalidInputError, match="Key 1 of FLARESTEP_ENCRYPTION_KEYS"):
        AsyncClient("memory://")
