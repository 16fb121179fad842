"""The example's own project on workerd, with the probe's routes added and a step limit that a few turns fill."""

import asyncio
import shutil
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from conversations import Approval, conversation, refund
from main import Default, Workflows

from flarestep import AsyncClient
from flarestep.testing import FakeD1Database, FakeKVNamespace, FakeWorkflowBinding
from scripts.workerd import LocalWorker
from tests.examples.agent import probe
from tests.examples.agent.support import (
    CHAT_HEADERS,
    ORDERS,
    PROJECT,
    SCHEMA,
    STAFF_TOKEN,
    Model,
    progress,
    say,
    stages,
)
from tests.support import PATIENCE, wait_for

ADDED_TO_MAIN = """
import conversations

conversations.model = conversations.Limit("model", rate="{rate}/s")
Workflows.max_steps = 48  # A quarter has to hold a turn, and the events that the local engine repeats after a kill.


class Default(Default):
    async def fetch(self, request):
        if "/probe/" not in request.url:
            return await super().fetch(request)
        import probe
        from workers import asgi

        return await asgi.fetch(probe.app, request, self.env)
"""


@contextmanager
def serving(folder, *, rate, allowed):
    shutil.copytree(PROJECT / "src", folder / "src")
    shutil.copy(PROJECT / "wrangler.toml", folder)
    shutil.copy(Path(probe.__file__), folder / "src")
    with (folder / "src/main.py").open("a") as main:
        main.write(ADDED_TO_MAIN.format(rate=rate))
    with (
        Model(rate=allowed) as model,
        LocalWorker(folder / "wrangler.toml", variables=model.env(), requirements=["fastapi"]) as worker,
    ):
        sql = [statement for statement in (SCHEMA + ORDERS).split(";\n") if statement.strip()]
        httpx.post(f"{worker.url}/probe/sql", json=sql, timeout=PATIENCE).raise_for_status()
        yield worker, model
        model.released.set()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    # The model allows more than the limit, since a busy machine can hold a request up for over a second.
    with serving(tmp_path_factory.mktemp("agent"), rate=3, allowed=6) as served:
        yield served


def http_to(worker):
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=worker.url, headers=CHAT_HEADERS, timeout=PATIENCE, limits=limits)


async def test_the_stand_ins_answer_as_d1_kv_and_the_asgi_adapter_do(served):
    class Probed(Default):
        async def fetch(self, request):
            return await probe.asgi.fetch(probe.app, request, self.env)

    async with FakeWorkflowBinding(Workflows, env={"DB": FakeD1Database(), "SETTINGS": FakeKVNamespace()}) as fake:
        faked = await probe.ask_all(httpx.AsyncClient(transport=fake.transport(Probed), base_url="http://localhost"))
    async with http_to(served[0]) as http:
        assert faked == await probe.ask_all(http)
    assert [status for status, _ in faked] == [200, 200, 200, 422, 200, 500, 404]


async def converse(worker, model, customers, turns_each):
    """Every customer sends all their messages at once. The Worker is killed during everyone's second turn."""
    said = {customer: [f"{customer} says {turn}" for turn in range(turns_each)] for customer in customers}
    second_turns = {texts[1] for texts in said.values()}
    model.holds = lambda kind, fields: fields.get("messages", [{}])[-1].get("text") in second_turns

    async def send(http, customer, turns):
        for turn in turns:
            await say(http, customer, f"m-{turn}", said[customer][turn])

    async with http_to(worker) as http, AsyncClient(worker.url, token=STAFF_TOKEN) as staff:
        await asyncio.gather(*(send(http, customer, range(turns_each - 1)) for customer in customers))
        await asyncio.to_thread(wait_for, lambda: len(model.held) >= len(customers), "the model to be asked")
        worker.kill()
        model.released.set()
        worker.start()
        # The local engine needs an event to wake an instance.
        await asyncio.gather(*(staff.get(conversation, customer).send_event("wake") for customer in customers))
        # The webhook repeats its last delivery, and makes one more.
        await asyncio.gather(*(send(http, customer, [turns_each - 2, turns_each - 1]) for customer in customers))
        streams = await asyncio.gather(*(progress(http, customer, 2 * turns_each) for customer in customers))
        sql = "SELECT customer, text FROM messages ORDER BY position"
        [rows] = (await http.post("/probe/sql", json=[sql])).json()

        for customer, stream in zip(customers, streams, strict=True):
            turns = [(f"m-{turn}", text, f"You said: {text}") for turn, text in enumerate(said[customer])]
            assert [value for _, value in stream] == [each for id, _, answer in turns for each in stages(id, answer)]
            saved = [row["text"] for row in rows if row["customer"] == customer]
            assert saved == [line for _, *lines in turns for line in lines]
            run = staff.get(conversation, customer)
            assert not (await run.status()).settled
            asked = [step for step in (await run.history()).steps if step.name.startswith("ask model")]
            assert len(asked) < turns_each, "it has not continued as new"
    assert not model.records["refusals"]


async def test_conversations_lose_nothing_across_a_continuation_and_a_kill(served):
    await converse(*served, ["cy", "di"], 15)


async def test_a_refund_waits_for_approval(served):
    worker, model = served
    async with http_to(worker) as http, AsyncClient(worker.url, token=STAFF_TOKEN) as staff:
        await say(http, "ada", "m-1", "Please refund o-1")
        assert "colleague" in (await progress(http, "ada", 2))[-1][1]["text"]
        assert not model.records["refunds"]
        await staff.get(refund, "o-1").send_event("approval", Approval(approved=True))
        assert await staff.get(refund, "o-1").result(timeout=PATIENCE) is True
    assert [(each["order"], each["cents"]) for each in model.records["refunds"]] == [("o-1", 1200)]
