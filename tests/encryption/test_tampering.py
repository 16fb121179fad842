"""Stored data that has been altered or moved blocks its run, undoes nothing, and heals when it is restored."""

import pytest

from flarestep import SendError, State
from tests.encryption.app.worker.cards import card
from tests.encryption.test_keys import NUMBER, begin, finish

OF_RUN = "run = (SELECT seq FROM flarestep_runs WHERE id = ?)"
FORGED = '{"v":2,"at":1,"value":"forged"}'


def flipped(text):
    at = len(text) - 20
    return text[:at] + ("B" if text[at] == "A" else "A") + text[at + 1 :]


class Rows:
    """A run's stored texts on SQLite, by the key of their step."""

    def __init__(self, deployment, instance_id):
        self.sql, self.id = deployment.sql, instance_id

    def __getitem__(self, key):
        if key == "envelope":
            return self.sql(f"SELECT envelope FROM flarestep_envelopes WHERE {OF_RUN}", self.id)[0][0]
        return self.sql(f"SELECT data FROM flarestep_steps WHERE key = ? AND {OF_RUN}", key, self.id)[0][0]

    def __setitem__(self, key, text):
        if key == "envelope":
            self.sql(f"UPDATE flarestep_envelopes SET envelope = ? WHERE {OF_RUN}", text, self.id)
        else:
            self.sql(f"UPDATE flarestep_steps SET data = ? WHERE key = ? AND {OF_RUN}", text, key, self.id)


class Slots:
    """The same on the fake."""

    def __init__(self, instance):
        self.instance = instance

    def _place(self, key):
        if key == "envelope":
            return self.instance._event["payload"]["metadata"]["flarestep"], "payload"
        name = f"{key.partition(':')[2]}-1"
        return vars(next(slot for slot in self.instance.slots.values() if slot.name == name)), "value"

    def __getitem__(self, key):
        holder, name = self._place(key)
        return holder[name]

    def __setitem__(self, key, text):
        holder, name = self._place(key)
        for event in self.instance.history:
            if "output" in event and event.get("stepName") == holder.get("name"):
                event["output"] = text
        holder[name] = text


async def texts_of(deployment, run):
    if deployment.is_cloudflare:
        return Slots(await deployment.instance(run))
    return Rows(deployment, (await run.status()).instance_id)


async def look_again(deployment, run):
    await (deployment.binding.crash() if deployment.is_cloudflare else deployment.wake(run))


@pytest.mark.parametrize(
    ("key", "step", "replacement"),
    [
        pytest.param("step:second", "second", lambda own, other: flipped(own["step:second"]), id="a flipped letter"),
        pytest.param("step:second", "second", lambda own, other: own["step:first"], id="another step's"),
        pytest.param("step:charge", "charge", lambda own, other: other["step:charge"], id="another run's"),
        pytest.param("step:first", "first", lambda own, other: FORGED, id="a clear record"),
        pytest.param("envelope", "@payload", lambda own, other: flipped(own["envelope"]), id="a flipped payload"),
        pytest.param("envelope", "@payload", lambda own, other: other["envelope"], id="another run's payload"),
    ],
)
@pytest.mark.parametrize("kind", ["sqlite", "fake"])
async def test_it_blocks_the_run_until_it_is_restored(kind, key, step, replacement, deployed):
    async with deployed(kind) as deployment:
        run, other = await begin(deployment), await begin(deployment)
        own = await texts_of(deployment, run)
        sound, own[key] = own[key], replacement(own, await texts_of(deployment, other))
        await look_again(deployment, run)
        (hold,) = (await deployment.until(run, State.BLOCKED)).holds
        assert (hold.state, hold.step, "altered or moved" in hold.reason) == ("altered", step, True)
        assert not (await run.history()).complete

        own[key] = sound
        await look_again(deployment, run)
        await finish(deployment, run)


async def test_an_event_is_bound_to_the_wait_that_took_it(deployed):
    async with deployed("sqlite") as deployment:
        run = await begin(deployment)
        await run.send_event("go", "a")
        await deployment.until_at(run, "go#2")
        await deployment.until(run, State.WAITING)
        own = await texts_of(deployment, run)
        own["wait:go#2"] = own["wait:go"]
        await look_again(deployment, run)
        assert (await deployment.until(run, State.BLOCKED)).blocked_step == "go#2"


async def test_an_event_cannot_be_given_another_type(deployed):
    async with deployed("sqlite") as deployment:
        run = await begin(deployment)
        await run.send_event("stop", "a")
        deployment.sql("UPDATE flarestep_events SET type = 'go'")
        await look_again(deployment, run)
        assert (await deployment.until(run, State.BLOCKED)).blocked_step == "go"


async def test_cloudflare_blocks_on_an_event_that_was_sent_to_another_run(deployed):
    async with deployed("fake") as deployment:
        run, other = await begin(deployment), await begin(deployment)
        await other.send_event("stop", "a")
        (event,) = (await deployment.instance(other)).events["stop"]
        await (await deployment.instance(run)).sendEvent({"type": "go", "payload": event["payload"]})
        assert (await deployment.until(run, State.BLOCKED)).blocked_step == "go"
        assert await deployment.calls(run) == ["charge"]


async def test_a_parent_blocks_on_its_childs_altered_result(deployed):
    async with deployed("sqlite") as deployment:
        parent = await deployment.start("parent", NUMBER)
        await deployment.until(parent, State.WAITING)
        await parent.pause()
        (status,) = [each async for each in deployment.client.runs(workflow="patient")]
        await (child := deployment.handle(status)).send_event("go")
        await child.result()
        ((sound,),) = deployment.sql("SELECT output FROM flarestep_runs WHERE workflow = 'patient'")
        deployment.sql("UPDATE flarestep_runs SET output = ? WHERE workflow = 'patient'", flipped(sound))
        with pytest.raises(SendError, match=r"The result of .* does not pass authentication"):
            await child.result()

        await parent.resume()
        assert (await deployment.until(parent, State.BLOCKED)).holds[0].state == "altered"
        deployment.sql("UPDATE flarestep_runs SET output = ? WHERE workflow = 'patient'", sound)
        await parent.resume()
        await deployment.until(parent, State.COMPLETE)
        assert (await parent.result(), await deployment.calls(parent)) == (NUMBER, ["charge"])


async def test_a_blob_that_has_been_replaced_blocks_its_run(deployed):
    async with deployed("sqlite") as deployment:
        run = await deployment.start("everything", {"seed": "", "card": NUMBER}, metadata={"card": NUMBER})
        await deployment.until_at(run, "card")
        await deployment.until(run, State.WAITING)
        blob = max((deployment.folder / "blobs").glob("*/*/*"), key=lambda path: path.stat().st_size)
        sound = blob.read_text()
        blob.write_text('"forged"')
        await run.send_event("card", "")
        assert "does not pass authentication" in (await deployment.until(run, State.BLOCKED)).holds[0].reason
        blob.write_text(sound)
        await run.resume()
        await deployment.until(run, State.COMPLETE)
        assert (await run.result())[4] == card("", "blob")
