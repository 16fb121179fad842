"""A runtime at work in the background."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from flarestep import AsyncClient, Runtime


@asynccontextmanager
async def serving(runtime: Runtime) -> AsyncIterator[AsyncClient]:
    async with asyncio.TaskGroup() as tasks, runtime:
        tasks.create_task(runtime.serve())
        yield runtime.client
