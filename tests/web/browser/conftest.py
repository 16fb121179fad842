"""One headless Chromium for all the tests in this folder."""

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from scripts.programs.chromium import find_chromium

expect.set_options(timeout=60_000)


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    chromium = find_chromium()
    assert chromium, "These tests need Chromium. `python scripts/test` installs it."
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
