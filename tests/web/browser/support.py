import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.routing import Mount

from scripts.servers.ports import LOOPBACK
from tests.web.support import TOKEN, listening


@asynccontextmanager
async def signed_in(browser, site):
    """A page of the inspector at `site`, which must never offend its content security policy."""
    # The only certificate that these tests meet is the one that they have just made.
    async with await browser.new_context(base_url=f"{site}/ui/", ignore_https_errors=True) as context:
        context.set_default_timeout(60_000)
        page, violations = await context.new_page(), []
        page.on("console", lambda line: "Content Security Policy" in line.text and violations.append(line.text))
        await context.request.post("sign-in", form={"token": TOKEN}, max_redirects=0)
        yield page
        assert violations == []


@asynccontextmanager
async def mounted(app):
    """Serves the app under a prefix of another."""
    async with listening(Starlette(routes=[Mount("/flows", app)])) as url:
        yield f"{url}/flows"


async def sign_in(page, token=TOKEN):
    await page.get_by_label("Token").fill(token)
    await press(page, "Sign in")


async def press(page, label):
    await page.get_by_role("button", name=label, exact=True).click()


async def follow(page, label):
    await page.get_by_role("link", name=label, exact=True).click()


def address_of(run, **more):
    return f"run?{urlencode({'workflow': run.workflow, 'id': run.id, **more})}"


async def open_run(page, run):
    """It holds still, so that no refresh comes between a look and a click."""
    await page.goto(address_of(run, still=1))


def call(page, name):
    return page.locator(".step", has=page.get_by_role("link", name=name, exact=True))


@asynccontextmanager
async def tls_proxy(upstream_port, folder):
    """Ends TLS on a loopback port and passes the bytes on, so the server sees plain HTTP and no forwarding header."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=proxy"]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def relay(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(LOOPBACK, upstream_port)
        await asyncio.gather(pump(reader, upstream_writer), pump(upstream_reader, writer))

    server = await asyncio.start_server(relay, LOOPBACK, 0, ssl=context)
    try:
        yield f"https://{LOOPBACK}:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
