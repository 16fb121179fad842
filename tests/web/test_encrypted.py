"""The pages of a server that has the key to what is stored, and of one that lacks it."""

import pytest

from flarestep import AsyncClient, Runtime
from flarestep.core.sealing._keyring import Keyring, new_key
from flarestep.core.values._sealed import KEYS_VARIABLE
from flarestep.web import create_app
from tests.web import shop
from tests.web.support import TOKEN, http_to, rows, sign_in, words

KEY, CARD = new_key(), "4242-4242-4242-4242"


@pytest.mark.parametrize("keys", [KEY, new_key(), ""], ids=["the key", "another key", "no key"])
async def test_values_are_shown_with_the_key_and_said_to_be_encrypted_without(store_url, monkeypatch, keys):
    monkeypatch.setenv(KEYS_VARIABLE, KEY)
    monkeypatch.setattr(shop, "broken", {"ship"})
    async with Runtime([shop.checkout, shop.echo], url := store_url("sqlite")) as runtime:
        await runtime.client.dispatch(shop.checkout, shop.Order(customer=CARD), id="failed")
        await runtime.client.dispatch(shop.checkout, shop.Order(customer=CARD, total=5000), id="waiting")
        await runtime.client.dispatch(shop.echo, CARD, id="complete")
        await runtime.process_ready()
    monkeypatch.setenv(KEYS_VARIABLE, keys) if keys else monkeypatch.delenv(KEYS_VARIABLE)
    async with AsyncClient(url) as client, http_to(create_app(client, token=TOKEN)) as http:
        await sign_in(http)
        assert "OutOfStock in ship" in words(await http.get("/ui/"))
        letters = words(await http.get("/ui/dead-letters"))
        assert (CARD in letters, "(encrypted)" in letters) == (keys == KEY, keys != KEY)
        for state in ("failed", "waiting", "complete"):
            page = await http.get("/ui/find", params={"q": state}, follow_redirects=True)
            heading = f"{state} {state}" if keys == KEY or state == "waiting" else "That is encrypted"
            assert words(page, "<h1>.*</h1>").startswith(heading)
            is_missing = f"encrypted with the key {Keyring(KEY).ids[0]}, which is missing" in words(page)
            assert (CARD in page.text, is_missing, "sealed:" in page.text) == (keys == KEY, keys != KEY, False)
            assert (bool(rows(page)), "undone" in words(page)) == (keys == KEY, False)
