"""How long a published item takes to reach a reader in another process: `python -m scripts.benchmarks.streams`."""

import asyncio
import statistics
import sys
import time

from flarestep import AsyncClient, Context, Registry, current_step, workflow
from scripts.benchmarks.harness._measure import check
from scripts.benchmarks.harness._processes import COMMAND, background, scratch_folder
from scripts.benchmarks.harness._stores import fresh_store
from scripts.environment import ROOT

_ITEMS = 200
_GAP_SECONDS = 0.02
_TARGET_MILLIS = 50


async def _tokens() -> None:
    for _ in range(_ITEMS):
        await asyncio.sleep(_GAP_SECONDS)
        await current_step().publish(time.time())


@workflow("publisher")
async def publisher(ctx: Context) -> None:
    await ctx.step("tokens", _tokens)
    for _ in range(_ITEMS):
        await asyncio.sleep(_GAP_SECONDS)
        await ctx.publish(time.time())


registry = Registry([publisher])


async def _delays(url: str) -> dict[str, list[float]]:
    delays: dict[str, list[float]] = {"current_step().publish": [], "ctx.publish": []}
    async with AsyncClient(url) as client, asyncio.timeout(120):
        async for item in (await client.dispatch(publisher)).stream():
            delays["current_step().publish" if item.step else "ctx.publish"].append(1000 * (time.time() - item.value))
    check([len(each) for each in delays.values()], [_ITEMS, _ITEMS], "Counting the items")
    return delays


def main() -> int:
    worst = 0.0
    for kind in ("sqlite", "redis"):
        with fresh_store(kind) as url, scratch_folder() as folder:
            worker = ("worker", "--app", "scripts.benchmarks.streams:registry", "--url", url)
            with background(COMMAND, *worker, log=folder / "worker.log", is_ready=lambda: True, cwd=ROOT):
                delays = asyncio.run(_delays(url))
        for way, millis in delays.items():
            worst = max(worst, p99 := statistics.quantiles(millis, n=100)[-1])
            print(f"{kind}, {way}: median {statistics.median(millis):.1f} ms, 99th percentile {p99:.1f} ms")
    return int(worst >= _TARGET_MILLIS)


if __name__ == "__main__":
    sys.exit(main())
