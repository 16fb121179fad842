"""What is particular to Cloudflare: its size limits, its bill, REST, and senders that have no key."""

from types import SimpleNamespace

import pytest

from flarestep import AsyncClient, InvalidInputError, SendError, State
from flarestep.client._key_survey import key_facts, keys_of
from flarestep.cloudflare import BindingAdapter
from flarestep.core.model._envelope import RunAddress
from flarestep.core.values._sealed import MAX_SEALED_BYTES
from tests.client.loopback import QUICK, TOKEN, Loopback
from tests.client.rest_translator import ACCOUNT, RestTranslator
from tests.conformance.backends import PATIENCE
from tests.encryption.app.worker.cards import card
from tests.encryption.deployments import NEW, OLD, VARIABLE, Fake, id_of
from tests.encryption.searching import found_in
from tests.encryption.test_keys import NUMBER, begin, finish

REFUSAL = "with encryption, the limit on Cloudflare is 780,000"
LARGEST = "x" * (MAX_SEALED_BYTES - len('{}""'))


async def test_values_up_to_the_limit_get_through_and_larger_ones_are_refused():
    """The fake holds Cloudflare's limits, which the local engine does not."""
    async with Fake.open(OLD) as deployment:
        client = deployment.binding.client
        assert await (await client.dispatch("echo", LARGEST)).result() == LARGEST
        with pytest.raises(SendError, match=REFUSAL) as raised:
            await client.dispatch_many("echo", [LARGEST + "x", "small"])
        assert (list(raised.value.failed), len(raised.value.started)) == ([0], 1)

        run = await client.send_or_start("chat", [], "say", "", id="chat")
        with pytest.raises(InvalidInputError, match=REFUSAL):
            await run.send_event("say", LARGEST + "xxx")
        await run.send_event("say", LARGEST)
        assert "cannot continue as new" in (await deployment.until(run, State.BLOCKED)).holds[0].reason

        run = await client.dispatch("sized", -MAX_SEALED_BYTES)
        assert REFUSAL in (await deployment.until(run, State.FAILED)).error.message


@pytest.mark.parametrize(("size", "blobs"), [(MAX_SEALED_BYTES - 2, 0), (MAX_SEALED_BYTES, 1)])
async def test_a_step_result_over_the_limit_goes_to_the_blob_store(size, blobs):
    async with Fake.open(OLD) as deployment:
        await (await deployment.start("sized", size)).result()
        assert len(deployment.env.BLOBS.objects) == blobs


async def test_without_a_blob_store_it_blocks_the_run():
    async with Fake.open(OLD, BLOBS=None) as deployment:
        run = await deployment.start("sized", MAX_SEALED_BYTES)
        assert "the limit is 780,000" in (await deployment.until(run, State.BLOCKED)).holds[0].reason


async def test_a_block_in_mid_execution_costs_a_sibling_no_attempt_however_long_it_lasts():
    async with Fake.open(OLD) as deployment:
        fake, run = deployment.binding, await deployment.start("busy", NUMBER)
        await deployment.until_at(run, "both/1/go")
        early = AsyncClient(BindingAdapter(fake, env=SimpleNamespace(**{VARIABLE: f"{NEW},{OLD}"})))
        await early.get("busy", run.id).send_event("go", "now")
        await fake.advance("3 days")
        assert [(hold.state, hold.step) for hold in (await run.status()).holds] == [("key", "both/1/go")]

        await deployment.deploy(f"{OLD},{NEW}")
        await fake.advance("2h")
        assert (await run.result(), await deployment.calls(run)) == (["up", "now"], ["charge"])


async def test_an_endpoint_says_which_keys_a_run_needs():
    async with Fake.open(OLD) as deployment:
        run = await begin(deployment)
        await deployment.deploy(f"{NEW},{OLD}")
        await finish(deployment, run)
        adapter, ids = deployment.client.adapter, [id_of(NEW), id_of(OLD)]
        assert await key_facts(adapter) == (ids, ids[0], {})
        assert await keys_of(adapter, RunAddress("order", (await run.status()).instance_id)) == sorted(ids)


async def test_it_bills_no_step():
    bills = []
    for keys in (OLD, None):
        async with Fake.open(keys) as deployment:
            await finish(deployment, run := await begin(deployment))
            bills.append(deployment.binding.billed_steps(run))
    assert bills == [8, 8]


@pytest.mark.parametrize("kind", ["workerd"])
async def test_a_host_and_a_worker_open_what_the_other_has_sealed(kind, deployed):
    async with deployed(kind) as deployment:
        translator = RestTranslator(deployment.server.url)
        with translator.explorer, Loopback(translator) as api:
            options = {"token": TOKEN, "base_url": api.url, "retry": QUICK}
            async with (
                AsyncClient(f"cloudflare://{ACCOUNT}/cards", encryption_keys=OLD, **options) as keyed,
                AsyncClient(f"cloudflare://{ACCOUNT}/cards", **options) as keyless,
            ):
                numbers = {place: card(api.url, place) for place in ("payload", "event")}
                run = await keyed.dispatch("order", numbers["payload"])
                for answer in (numbers["event"], "é😀"):
                    await run.send_event("go", answer)
                await deployment.until(deployment.handle(run), State.COMPLETE)
                assert (await run.result())[2:] == [numbers["event"], "é😀"]
                outputs = {step.name: step.output_json for step in (await run.history()).steps}
                assert (outputs["charge"], outputs["go"]) == ('"charged"', f'"{numbers["event"]}"')
                assert not found_in([seen.body for seen in api.seen], numbers)

                careless = await keyless.dispatch("patient", NUMBER)
                await careless.send_event("go", "in clear")
                assert await deployment.handle(careless).result(timeout=PATIENCE) == NUMBER

                with pytest.raises(SendError, match=f"the key {id_of(OLD)}"):
                    await keyless.get("order", run.id).result()
                with pytest.raises(SendError, match="this client has no key, so it has sent nothing"):
                    await keyless.dispatch("patient", NUMBER)

                victim = await begin(deployment)
                stolen = next(seen for seen in api.seen if seen.path.endswith("/events/go"))
                address = RunAddress("order", (await victim.status()).instance_id)
                await keyed.adapter._post_event(address, "go", stolen.body.decode())
                assert (await deployment.until(victim, State.BLOCKED)).holds[0].state == "altered"
        log = deployment.server.log.read_text()
        for what in ("payload", 'event "go"'):
            assert f"The {what} of instance {careless.id} was stored in clear" in log


@pytest.mark.parametrize("kind", ["workerd"])
async def test_a_bare_binding_adapter_has_the_workers_keys(kind, deployed):
    async with deployed(kind) as deployment:
        number = card(deployment.server.url, "bare")
        run = deployment.client.get("echo", (await deployment.http.post("/by-binding", content=number)).text)
        assert await run.result(timeout=PATIENCE) == number
        assert not found_in(deployment.stored(), {"number": number})
