import asyncio
import html
import re
import socket
from contextlib import asynccontextmanager

import httpx
import uvicorn

from flarestep import Runtime
from flarestep.core.values._durations import to_epoch_millis, to_millis, wall_clock
from flarestep.runtime import SQLiteStore
from flarestep.web import create_app
from scripts.servers.ports import LOOPBACK
from tests.web import shop

TOKEN = "correct-horse-battery"


class Backend:
    """A store whose clock starts on 1 March 2027 and can be moved on, with a worker that runs only when asked."""

    def __init__(self):
        shop.calls.clear()
        shop.broken.clear()
        self._offset = to_epoch_millis("2027-03-01T12:00:00Z") - wall_clock()
        self.store = SQLiteStore(clock=lambda: wall_clock() + self._offset)
        self.runtime = Runtime(shop.registry, self.store)
        self.client = self.runtime.client
        self.app = create_app(self.client, token=TOKEN, registry=shop.registry)

    async def aclose(self):
        await self.runtime.aclose()
        self.store.close()

    def pass_time(self, millis: int) -> None:
        self._offset += millis

    async def work(self, *, after=0):
        self.pass_time(to_millis(after))
        await self.runtime.process_ready()

    @asynccontextmanager
    async def deployed(self, *workflows):
        """A worker with other code, on the same store."""
        async with Runtime(workflows, self.store) as runtime:
            yield runtime

    async def start(self, workflow, payload=None, **options):
        run = await self.client.dispatch(workflow, payload, **options)
        await self.work()
        return run

    async def block(self, id="order-1"):
        shop.broken.add("charge")
        run = await self.start(shop.checkout, shop.Order(), id=id)
        await self.work(after="2m")
        assert await state_of(run) == "blocked"
        return run


async def state_of(run):
    return (await run.status()).state


def http_to(app, base="http://localhost:8000"):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base)


async def sign_in(http):
    """Returns the key that the session's forms carry."""
    page = await http.post("/ui/sign-in", data={"token": TOKEN}, follow_redirects=True)
    return field(page, "form_key")


def words(page, pattern=r"<main>.*</main>"):
    """The text of a page, or of the first part of it that matches, as a reader sees it."""
    found = re.search(pattern, page.text, re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", found[0])).split()) if found else ""


def link(page, label):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>{re.escape(label)}</a>', page.text)[1])


def rows(page):
    """What each row of a run's steps says."""
    found = re.findall(r'<p class="what">.*?</p>', page.text, re.S)
    return [" ".join(html.unescape(re.sub(r"<[^>]*>", "", each)).split()) for each in found]


async def submit(http, page, label, **typed):
    """Press a button, with its form's hidden fields, and give the page that follows."""
    forms = re.findall(r"<form.*?</form>", page.text, re.S)
    form = next(each for each in forms if re.search(rf"<button[^>]*>{re.escape(label)}</button>", each))
    own = re.findall(rf'<button name="(\w+)" value="([^"]*)">{re.escape(label)}<', form)
    fields = [*re.findall(r'type="hidden" name="([^"]*)" value="([^"]*)"', form), *own]
    data = {name: html.unescape(value) for name, value in fields} | typed
    return await http.post(html.unescape(re.search(r'action="([^"]*)"', form)[1]), data=data, follow_redirects=True)


def field(page, name):
    return re.search(rf'name="{name}" value="([^"]*)"', page.text)[1]


@asynccontextmanager
async def listening(app):
    """Serve an app on a loopback port, with no lifespan, and give its URL."""
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server((LOOPBACK, 0)) as listener:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started and not serving.done():
            await asyncio.sleep(0.01)
        try:
            yield url
        finally:
            server.should_exit = True
            await serving
