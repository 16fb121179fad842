import httpx
import pytest

from flarestep import InvalidInputError
from flarestep.core.values._durations import wall_clock
from flarestep.web import _sessions, create_app
from tests.web import shop
from tests.web.support import TOKEN, http_to, link, sign_in, state_of, submit, words

RUN = "/ui/run?workflow=listen&id=secret-run"
NAMES = ["", "runs", "blocked", "dead-letters", "schedules", "find?q=x", "value", "many", "progress", "nowhere"]
PAGES = [RUN, *(f"/ui/{name}" for name in NAMES)]


@pytest.mark.parametrize("token", ["", " \n", None, "admin", "x" * 15 + "\n"])
def test_there_is_no_server_without_a_long_token(token):
    with pytest.raises(InvalidInputError, match="needs a token of 16 characters"):
        create_app("memory://", token=token)


async def test_every_page_asks_a_stranger_to_sign_in(backend, http):
    run = await backend.start(shop.listen, id="secret-run")
    for address in PAGES:
        page = await http.get(address)
        assert (page.status_code, 'type="password"' in page.text) == (401, True), address
        assert page.headers["content-security-policy"].startswith("default-src 'none'")
        assert page.headers["cache-control"] == "no-store"
    for address in (RUN, "/ui/many", "/ui/progress", "/ui/stop"):
        assert (await http.post(address, data={"action": "pause"})).status_code == 401
    assert await state_of(run) == "waiting"


async def test_the_cookie_does_not_open_the_dispatch_routes(http):
    await sign_in(http)
    ((name, session),) = http.cookies.items()
    for headers in [{"Cookie": f"{name}={session}"}, {"Authorization": f"Bearer {session}"}]:
        assert (await http.get("/runs", headers=headers)).status_code == 401
    assert (await http.get("/runs", headers={"Authorization": f"Bearer {TOKEN}"})).status_code == 200


async def test_a_session_holds_for_its_token_and_its_twelve_hours_alone(backend, http, monkeypatch):
    async def status_with(cookie, token=TOKEN):
        async with http_to(create_app(backend.client, token=token)) as other:
            return (await other.get("/ui/", headers={"Cookie": f"{name}={cookie}".encode()})).status_code

    await sign_in(http)
    ((name, session),) = http.cookies.items()
    assert await status_with(session) == 200
    assert await status_with(session, token="sixteen-and-more") == 401
    assert [await status_with(cookie) for cookie in (f"9{session}", TOKEN, ".", "é.é")] == [401] * 4
    monkeypatch.setattr(_sessions, "wall_clock", lambda: wall_clock() + _sessions.SESSION_MILLIS)
    assert await status_with(session) == 401


@pytest.mark.parametrize(
    ("headers", "has_key", "state"),
    [
        ({"Sec-Fetch-Site": "same-site"}, True, "waiting"),
        ({"Sec-Fetch-Site": "cross-site"}, True, "waiting"),
        ({"Origin": "http://localhost:8001"}, True, "waiting"),
        ({"Origin": "null"}, True, "waiting"),
        ({}, False, "waiting"),
        ({"Origin": "http://localhost:8000"}, True, "paused"),
        ({"Origin": "https://behind-a-proxy.example", "Sec-Fetch-Site": "same-origin"}, True, "paused"),
    ],
)
async def test_a_form_counts_only_from_the_inspectors_own_page(backend, http, headers, has_key, state):
    run = await backend.start(shop.listen, id="secret-run")
    earlier_key = await sign_in(http)
    http.cookies.clear()
    key = await sign_in(http)
    reply = await http.post(RUN, data={"action": "pause", "form_key": key if has_key else earlier_key}, headers=headers)
    assert (reply.status_code, await state_of(run)) == (303 if state == "paused" else 403, state)


async def test_a_form_from_an_earlier_sign_in_leads_back_to_its_page(backend, http):
    await backend.start(shop.listen, id="secret-run")
    await sign_in(http)
    refusal = await http.post(RUN, data={"action": "event", "payload": '"typed"', "form_key": "earlier"})
    assert (refusal.status_code, link(refusal, "Open the page again")) == (403, RUN)
    assert '"typed"' in words(refusal)


async def test_the_address_of_the_sign_in_form_is_a_page(http):
    page = await submit(http, await http.get("/ui/sign-in"), "Sign in", token=TOKEN)
    assert words(page).startswith("Overview")
    for address in ("/ui/sign-in", "/ui/sign-out"):
        assert (await http.get(address)).headers["location"] == "/ui/"


async def test_the_policy_allows_no_script_and_nothing_from_elsewhere(get):
    assert (await get("/ui/")).headers["content-security-policy"] == (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    )


@pytest.mark.parametrize("then", ["//elsewhere.example", "https://elsewhere.example", "\\x", "a\r\nSet-Cookie: b=c"])
async def test_signing_in_never_leads_off_the_site(http, then):
    location = (await http.post("/ui/sign-in", data={"token": TOKEN, "then": then})).headers["location"]
    assert location.startswith("/ui/")
    assert httpx.URL(location).is_relative_url


async def test_the_cookie_is_secure_over_https(backend):
    async with http_to(backend.app, "https://localhost") as http:
        assert "; Secure" in (await http.post("/ui/sign-in", data={"token": TOKEN})).headers["set-cookie"]
