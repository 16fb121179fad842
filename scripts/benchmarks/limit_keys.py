"""What a permit costs this process while 10 keys of its limit are in use, and while 10,000 are."""

import asyncio
import time

from flarestep import AsyncClient, Limit
from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._permits import Acquire, Release
from flarestep.core.sharing._port import coordinator_of
from scripts.benchmarks.harness._processes import scratch_folder
from scripts.servers.redis import RedisServer

_LIMIT = Limit("accounts", rate="1000/s")
_RUN = RunAddress("pay", "run")
_SAMPLES = 500


async def measure(name: str, url: str) -> None:
    async with AsyncClient(url) as client:
        coordinator = coordinator_of(client.adapter)
        assert coordinator is not None

        async def use(key: int) -> None:
            cell, nonce = _LIMIT.per(key).cell, str(time.time_ns())
            assert await coordinator.ask(cell, Acquire(_RUN, "charge", nonce, 1000, 1, 0, 60_000)) == 0
            await coordinator.ask(cell, Release(_RUN, "charge", nonce, 1))

        for keys in (10, 10_000):
            for first in range(0, keys, 100):
                await asyncio.gather(*map(use, range(first, min(first + 100, keys))))
            began = time.process_time()
            for sample in range(_SAMPLES):
                await use(sample * 19 % keys)
            print(f"{name}, {keys:,} keys: {(time.process_time() - began) / _SAMPLES * 1000:.2f} ms of CPU a permit")


if __name__ == "__main__":
    with scratch_folder() as folder, RedisServer(folder / "redis") as redis:
        asyncio.run(measure("SQLite", f"sqlite:///{folder}/runs.db"))
        asyncio.run(measure("Redis", redis.url))
