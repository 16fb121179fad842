"""One Worker that runs the same loop of steps through flarestep and through the bare SDK."""

import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import workers

from flarestep import Context, Registry, cloudflare, workflow
from flarestep.client.cloudflare._wording import abort_in
from flarestep.cloudflare._platform import platform
from flarestep.cloudflare.engine._journal import Journal
from flarestep.core.model._envelope import RunAddress
from scripts.benchmarks import features

_ROWS = [
    {"id": i, "name": f"user-{i}", "tags": ["a", "b", "c"], "meta": {"score": i + 0.5, "ok": True, "note": "x" * 8}}
    for i in range(1000)
]
_SMALL = {"id": "ch_0123456789", "cents": 1999, "paid": True}
_VALUES = {"empty": None, "small": _SMALL, "small text": json.dumps(_SMALL)}


async def _time_steps(job: dict[str, Any], take_step: Callable[[str, Any], Awaitable[Any]]) -> dict[str, Any]:
    """A replay times the loop afresh, and then has called no body."""
    value, calls = _VALUES.get(job["result"], _ROWS), 0

    async def body() -> Any:
        nonlocal calls
        calls += 1
        return value

    began = time.time()
    results = [await take_step(f"step-{index}", body) for index in range(job["steps"])]
    millis = 1000 * (time.time() - began) / job["steps"]
    # The harness waits for this line, since asking for the status would slow the steps.
    print(f"{'timed' if calls else 'replayed'} {job['id']}", flush=True)
    return {"millis": millis, "calls": calls, "right": sum(result == value for result in results)}


@workflow("flarestep")
async def timed_steps(ctx: Context, job: dict[str, Any]) -> dict[str, Any]:
    returns = list[dict[str, Any]] if job["result"] == "annotated" else None
    report = await _time_steps(job, lambda name, body: ctx.step(name, body, returns=returns))
    if job["waits"]:
        await ctx.wait_for_event("go", timeout="10m")
    return report


class Bare(workers.WorkflowEntrypoint):  # type: ignore[misc]
    async def run(self, event: Any, step: Any) -> Any:
        # `step.do(name)` is the decorator of the SDK's docs.
        job = event["payload"]["payload"]
        take_steps = partial(_time_steps, job, lambda name, body: step.do(name)(body)())
        if only_reads := job["only_reads"] and await self._has_past(event["instanceId"], step):
            print(f"replayed {job['id']}", flush=True)
        report = None if only_reads else await take_steps()
        try:
            if job["waits"]:
                await step.wait_for_event("go", "go", timeout="10 minutes")
        except Exception as error:  # raised through Python, the engine's pause would fail the instance
            return platform.fail_run("Error", abort_in(platform.describe_error(error)[1]) or str(error))
        return report or await take_steps()

    async def _has_past(self, instance_id: str, step: Any) -> bool:
        """Read the log as flarestep does before a replay, which is the least that a replay can cost it."""
        binding = platform.raw(self.env.BARE)
        journal = Journal(RunAddress("bare", instance_id), partial(binding.get, instance_id), step, 0)
        await journal.load()
        return bool(journal.begun)


class _Routed:
    # "bare" is registered only so that the handler will dispatch it, to the other binding.
    registry = Registry([*features.registry, timed_steps, workflow("bare")(timed_steps.fn)], on_failure=features.alert)

    def binding_for(self, workflow: str) -> str:
        return "BARE" if workflow == "bare" else "WORKFLOWS"


class Workflows(_Routed, cloudflare.WorkflowEntrypoint):
    pass


class Coordinator(cloudflare.Coordinator):
    pass


class Default(_Routed, cloudflare.DispatchEntrypoint):
    pass
