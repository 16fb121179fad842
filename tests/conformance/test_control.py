import asyncio
import time
import uuid

import pytest

from flarestep import NotFoundError, RunFailedError, SendError, State


async def test_one_key_makes_one_run_and_the_first_payload_wins(backend):
    key = f"order:{uuid.uuid4()}/é"
    first = await backend.start("steps/echo", {"n": 0}, idempotency_key=key)
    again = await asyncio.gather(*(backend.start("steps/echo", {"n": n}, idempotency_key=key) for n in range(1, 4)))
    assert [(run.id, run.created) for run in [first, *again]] == [(first.id, True)] + [(first.id, False)] * 3
    assert await again[0].result(timeout=30) == {"n": 0}
    assert await backend.journal(first) == ["ran"]


async def test_one_id_at_once_and_within_a_batch_makes_one_run(backend):
    run_id = uuid.uuid4().hex

    def send():
        return backend.client.dispatch_many("steps/echo", [{}, {}], id=lambda _: run_id)

    runs = [run for batch in await asyncio.gather(send(), send(), send()) for run in batch]
    assert [run.id for run in runs] == [run_id] * 6
    await runs[-1].result(timeout=30)
    assert await backend.journal(runs[0]) == ["ran"]


async def test_two_workflows_can_each_have_a_run_of_the_same_id(backend):
    run_id = f"order-{uuid.uuid4().hex}"
    await backend.start("steps/echo", "checkout", id=run_id)
    await backend.start("steps/many", 3, id=run_id)
    assert await backend.client.get("steps/echo", run_id).result(timeout=30) == "checkout"
    assert await backend.client.get("steps/many", run_id).result(timeout=30) == 3


async def test_the_longest_id_works(backend):
    run_id = uuid.uuid4().hex.ljust(100, "x")
    run = await backend.start("second/echo", 1, id=run_id)
    assert run.id == run_id
    assert await backend.client.get("second/echo", run_id).result(timeout=30) == 1


async def test_a_batch_larger_than_one_request(backend):
    runs = await backend.client.dispatch_many("second/echo", [{"n": n} for n in range(105)])
    assert [await run.result(timeout=90) for run in runs] == [{"n": n} for n in range(105)]


async def test_a_delayed_run_is_scheduled_and_starts_on_time(backend):
    later = await backend.start("steps/echo", delay="1h")
    began = time.time()
    await (await backend.start("steps/echo", delay="1500ms")).result(timeout=30)
    assert time.time() - began >= 1.49
    await backend.until(later, State.SCHEDULED)
    assert await backend.journal(later) == []
    await later.cancel()


async def test_a_parked_run_is_waiting_and_a_result_can_time_out(backend):
    run = await backend.start("steps/loop")
    await backend.until(run, State.WAITING)
    with pytest.raises(TimeoutError, match=rf'"{run.id}".* is waiting after 0.2 s'):
        await run.result(timeout=0.2)


async def test_an_unknown_run_is_not_found(backend):
    run = backend.client.get("steps/echo", "no-such-run")
    for request in (
        run.status,
        run.history,
        run.cancel,
        run.pause,
        run.resume,
        run.restart,
        lambda: run.send_event("x"),
    ):
        with pytest.raises(NotFoundError, match="no-such-run"):
            await request()


async def test_cancel_stops_a_running_step_and_can_be_repeated(backend):
    run = await backend.start("steps/held")
    await backend.until_noted(run, "began")
    await run.cancel()
    with pytest.raises(RunFailedError, match="was cancelled"):
        await run.result(timeout=30)
    await run.cancel()
    await backend.write(run, "open")
    await backend.let_a_control_finish()
    assert await backend.journal(run) == ["before", "began", "open"]


async def test_a_finished_run_cannot_be_cancelled_or_paused(backend):
    run = await backend.start("steps/echo")
    await run.result(timeout=30)
    for request in (run.cancel, run.pause, run.resume):
        with pytest.raises(SendError, match="has ended"):
            await request()
    assert (await run.status()).state is State.COMPLETE


async def test_restart_runs_every_step_again(backend):
    run = await backend.start("steps/loop")
    await backend.until_at(run)
    await run.restart()
    await backend.until_noted(run, "nothing", times=2)
    assert await backend.finish(run) == [[4, 5, 6], 42, None]
    await run.restart()
    assert await backend.finish(run) == [[7, 8, 9], 42, None]


async def test_restart_refuses_to_repeat_an_effect_unless_told_to(backend):
    run = await backend.start("effects/charge", {"firings": ["ok", "ok"]})
    await backend.until_at(run)
    with pytest.raises(SendError, match="repeat_effects=True"):
        await run.restart()
    await run.send_event("go")
    assert await run.result(timeout=30) == "receipt"
    with pytest.raises(SendError, match="has begun a side effect"):
        await run.restart()
    assert (await backend.journal(run)).count("fire") == 1
    await run.restart(repeat_effects=True)
    await backend.until_noted(run, "fire", times=2)


async def test_a_resume_that_lets_a_blocked_run_end_at_once_is_not_refused(self_hosted, monkeypatch):
    backend, adapter = self_hosted, self_hosted.client.adapter
    run = await backend.start("second/alerts/order", "bug")
    await backend.until(run, State.BLOCKED)
    await backend.write(run, "mended")
    send_event = adapter.send_event

    async def send_and_let_it_end(*arguments):
        await send_event(*arguments)
        await backend.until(run, State.COMPLETE)

    monkeypatch.setattr(adapter, "send_event", send_and_let_it_end)
    await run.resume()
    assert (await run.status()).state is State.COMPLETE
