"""Runs that live on through generations, and `send_or_start`."""

import uuid

import pytest
from cases import generations as cases
from cases.generations import Chat

from flarestep import SendError, State
from tests.conformance.backends import PATIENCE, eventually


def fresh_id():
    return f"t-{uuid.uuid4().hex[:12]}"


async def say(backend, run_id, *messages, workflow=cases.chat, payload=None):
    for message in messages:
        run = await backend.client.send_or_start(
            workflow, payload or Chat(), "message", message, id=run_id, event_id=message
        )
    backend.runs.append(run)
    return run


def unread(status):
    return [(event.type, event.id) for event in status.unread_events]


async def test_a_conversation_takes_each_message_once_and_in_order(backend):
    run = await backend.start(cases.chat, Chat(turns=7))
    messages = [str(number) for number in range(20)]
    await run.send_event("other", id="never")
    for message in messages:
        await run.send_event("message", message, id=message)
    await backend.until_noted(run, "19")
    assert not (await backend.client.dispatch(cases.chat, Chat(), id=run.id)).created
    for message in ("0", "19", "bye"):
        await run.send_event("message", message, id=message)
    result = await run.result(timeout=PATIENCE)
    assert result.heard == await backend.journal(run) == messages
    assert len(set(result.keys)) == 20
    status, history = await run.status(), await run.history()
    assert (status.id, unread(status)) == (run.id, [("other", "never")])
    assert (history.envelope.run_id, history.envelope.payload["heard"]) == (run.id, messages[:14])
    with pytest.raises(SendError, match="has ended"):
        await run.send_event("message", "late")


@pytest.mark.shares_a_crash
async def test_a_conversation_outlives_a_kill(crashable):
    run = await say(crashable, fresh_id(), *"abc")
    await crashable.until_noted(run, "c")
    await crashable.until_at(run, "message#2")
    await crashable.crash()
    await say(crashable, run.id, *"acde", "bye")
    assert (await run.result(timeout=PATIENCE)).heard == await crashable.journal(run) == list("abcde")


@pytest.mark.shares_a_crash
async def test_a_backlog_keeps_its_order_when_a_message_is_the_first_thing_sent_after_a_kill(crashable):
    run, messages = await crashable.start(cases.gated, []), ["stop", *"abc"]
    crashable.runs.clear()  # so that the crash does not wake it
    for message in messages[:-1]:
        await run.send_event("message", message)
    await crashable.until_at(run, "on")
    await crashable.crash()
    for kind, message in (("message", messages[-1]), ("on", None), ("message", "bye")):
        await run.send_event(kind, message)
    assert await run.result(timeout=PATIENCE) == messages


async def test_a_cancel_undoes_only_the_current_generation_and_an_event_starts_the_next(backend):
    run = await say(backend, fresh_id(), *"abc")
    await backend.until_noted(run, "c")
    await backend.until_at(run, "message#2")
    await backend.replay(run)
    await run.cancel()
    await backend.until(run, State.CANCELLED)
    assert await backend.journal(run) == [*"abc", "undo c"]
    assert not (await say(backend, run.id, "c")).created
    assert (await say(backend, run.id, "d")).created
    await say(backend, run.id, "bye")
    assert (await run.result(timeout=PATIENCE)).heard == ["d"]


async def test_a_failed_run_keeps_its_events(backend):
    run = await say(backend, fresh_id(), "fail")
    await backend.until(run, State.FAILED)
    assert not (await say(backend, run.id, "a", "bye")).created
    assert unread(await run.status()) == [("message", "a"), ("message", "bye")]
    await run.restart()
    assert (await run.result(timeout=PATIENCE)).heard == ["a"]


async def test_a_parent_awaits_the_last_generation_and_each_has_its_own_children(backend):
    assert len(set(await (await backend.start(cases.parent)).result(timeout=PATIENCE))) == 3


async def test_the_event_of_a_races_loser_goes_to_the_next_generation_first(backend):
    run = await backend.start(cases.racing, False)
    await backend.until_at(run, "either/loser/message")
    await run.send_event("go")
    await backend.until_at(run, "on")
    for message in "ab":
        await run.send_event("message", message)

    async def is_held():
        return ("either/loser/message", "complete") in [(step.name, step.state) for step in (await run.history()).steps]

    await eventually(is_held, lambda: "the loser's wait to get its event")
    await backend.replay(run)
    await run.send_event("on")
    assert await run.result(timeout=PATIENCE) == ["a", "b"]


async def test_an_event_that_comes_as_the_run_ends_starts_the_next_generation(backend):
    run = await say(backend, fresh_id(), "slow", workflow=cases.one_message, payload="first")
    await backend.until_noted(run, "at the gate")
    assert not (await say(backend, run.id, "b", workflow=cases.one_message, payload="second")).created
    await backend.write(run, "open")
    assert await run.result(timeout=PATIENCE) == "b"
    assert (await say(backend, run.id, "c", workflow=cases.one_message, payload="third")).created
    assert await run.result(timeout=PATIENCE) == "c"
    got = [line for line in await backend.journal(run) if " got " in line]
    assert got == ["first got slow", "second got b", "third got c"]


async def test_an_event_that_was_skipped_can_be_sent_again(backend):
    run = await backend.start(cases.chat, Chat(turns=1))
    await run.send_event("message", {"not": "text"}, id="m")

    async def has_skipped():
        return (await run.status()).skipped_events

    await eventually(has_skipped, lambda: "the event to be skipped")
    await run.send_event("message", "text", id="m")
    await run.send_event("message", "bye")
    assert (await run.result(timeout=PATIENCE)).heard == ["text"]


async def test_it_is_time_to_continue_before_the_step_limit_on_every_replay(on_cloudflare):
    assert await on_cloudflare.finish(await on_cloudflare.start(cases.counting, [])) == [15, 15]
