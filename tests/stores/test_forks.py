"""Stores and clients that were in use when their process forked."""

import subprocess
import sys

import pytest

from flarestep import Client

PRELUDE = """
import asyncio, multiprocessing, os, sys, threading
from flarestep import AsyncClient, Client, Context, InvalidInputError, Runtime, workflow

url, fork = sys.argv[1], multiprocessing.get_context("fork")
client = Client(url)
client.dispatch("job", id="first")

def join(*children):
    for child in children:
        child.join()
        assert child.exitcode == 0

def start(target, *args):
    child = fork.Process(target=target, args=args)
    child.start()
    return child
"""

# The parent is the file's last user as far as locks can tell, so closing it deletes the log.
PARENT_CLOSES = """
has_begun, has_closed = fork.Event(), fork.Event()

def child():
    own = {client}
    own.dispatch("job")
    has_begun.set()
    has_closed.wait()
    for _ in range(20):
        own.dispatch("job")

process = start(child)
has_begun.wait()
client.close()
has_closed.set()
join(process)
print(22)
"""

BUSY_PARENT = """
done, sent = threading.Event(), []

def keep_dispatching():
    while not done.is_set():
        sent.append(client.dispatch("job"))

def child(depth):
    client.dispatch_many("job", range(5))
    if depth:
        join(start(child, depth - 1))
    client.close()

threads = [threading.Thread(target=keep_dispatching) for _ in range(2)]
for thread in threads:
    thread.start()
try:
    join(*[start(child, 1) for _ in range(5)])
finally:
    done.set()
for thread in threads:
    thread.join()
print(1 + len(sent) + 50)
"""

# As a server that loads its application and then forks its workers does it.
PRELOADED = """
@workflow("double")
async def double(ctx: Context, number: int) -> int:
    return await ctx.step("double", lambda: number * 2)

shared, runtime = AsyncClient(url), Runtime([double], url)
asyncio.run(shared.dispatch("job"))
asyncio.run(runtime.process_ready())

async def serve_one(number):
    async with runtime, shared:
        serving = asyncio.create_task(runtime.serve())
        assert await (await shared.dispatch(double, number)).result(timeout=60) == number * 2
    await serving

join(*[start(lambda number: asyncio.run(serve_one(number)), number) for number in range(3)])
client.dispatch("job")
print(6)
"""

IN_MEMORY = """
def child():
    try:
        client.dispatch("job")
    except InvalidInputError as error:
        print(error, flush=True)

join(start(child))
assert len(list(client.runs())) == 1
"""


def execute(program, url):
    done = subprocess.run([sys.executable, "-c", PRELUDE + program, url], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
@pytest.mark.parametrize(
    "program",
    [PARENT_CLOSES.format(client="client"), PARENT_CLOSES.format(client="Client(url)"), BUSY_PARENT, PRELOADED],
    ids=["inherited client", "new client", "busy parent", "preloaded"],
)
def test_every_run_that_either_side_acknowledged_is_stored(store_url, kind, program):
    url = store_url(kind)
    acknowledged = int(execute(program, url))
    with Client(url) as client:
        assert len(list(client.runs())) == acknowledged


def test_a_child_is_refused_its_copy_of_a_store_in_memory():
    assert "cannot be shared with the child of a fork" in execute(IN_MEMORY, "memory://")
