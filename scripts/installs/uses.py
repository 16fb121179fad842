"""Uses the extra that is named on the command line. It runs in an environment with only flarestep and that extra."""

import asyncio
import base64
import os
import sys
from pathlib import Path
from typing import Any

import httpx

from flarestep import Context, Registry, Runtime, workflow

TOKEN = "a-token-for-this-check"


@workflow("repeat")
async def repeat(ctx: Context, times: int) -> int:
    await ctx.sleep("pause", 0.01)
    return len(await ctx.step("repeat", lambda: "secret" * times))


async def complete_a_run(store: str = "sqlite:///runs.db", times: int = 1, **options: Any) -> None:
    assert await repeat.run(times, store=store, **options) == len("secret") * times


async def redis() -> None:
    await complete_a_run(os.environ["REDIS_URL"])


async def postgres() -> None:
    await complete_a_run(os.environ["POSTGRES_URL"])


async def s3() -> None:
    await complete_a_run(times=300_000, blobs="s3://blobs")


async def encryption() -> None:
    os.environ["FLARESTEP_ENCRYPTION_KEYS"] = base64.b64encode(os.urandom(32)).decode()
    await complete_a_run(times=3)
    assert not any(b"secretsecret" in file.read_bytes() for file in Path().glob("runs.db*") if file.is_file())


async def server() -> None:
    port = os.environ["FREE_PORT"]
    command = ["-I", "-m", "flarestep", "serve", "--url", "sqlite:///runs.db", "--port", port]
    await complete_a_run()
    process = await asyncio.create_subprocess_exec(sys.executable, *command, env={"FLARESTEP_TOKEN": TOKEN})
    try:
        while process.returncode is None and not (page := await fetch(f"http://127.0.0.1:{port}/ui/")):
            await asyncio.sleep(0.1)
        assert process.returncode is None, "The server has exited"
        assert "<form" in page
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


async def metrics() -> None:
    port = os.environ["FREE_PORT"]
    async with Runtime(Registry([repeat]), "sqlite:///runs.db", metrics=port) as runtime:
        serving = asyncio.create_task(runtime.serve())
        await (await runtime.client.dispatch(repeat, 1)).result(timeout=60)
        assert 'workflow="repeat"' in await fetch(f"http://127.0.0.1:{port}/metrics")
        runtime.stop()
        await serving


async def otel() -> None:
    from opentelemetry import trace

    asked: list[object] = []

    class Provider(trace.TracerProvider):
        def get_tracer(self, *arguments: Any, **options: Any) -> trace.Tracer:
            asked.append(arguments)
            return trace.NoOpTracer()

    trace.set_tracer_provider(Provider())
    await complete_a_run()
    assert asked


async def fetch(url: str) -> str:
    try:
        async with httpx.AsyncClient(trust_env=False, follow_redirects=True, timeout=60) as http:
            return (await http.get(url)).text
    except httpx.ConnectError:
        return ""


USES = {use.__name__: use for use in (redis, postgres, s3, encryption, server, metrics, otel)}

if __name__ == "__main__":
    asyncio.run(USES[sys.argv[1]]())
