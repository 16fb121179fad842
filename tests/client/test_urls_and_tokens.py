import logging
import traceback

import httpx
import pytest
from pydantic import SecretStr

from flarestep import AsyncClient, Client, InvalidInputError, SendError
from tests.client.loopback import LOSE_REPLY, QUICK, TOKEN, Answer, Loopback


async def first_request(url, **options):
    """Nothing leaves the process."""
    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or httpx.Response(418))
    async with AsyncClient(url, transport=transport, **options) as client:
        with pytest.raises(SendError, match="418"):
            await client.dispatch("email")
    return requests[0]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("https://shop.example", "https://shop.example/dispatch"),
        (" HTTPS://Shop.Example/ \r\n", "https://shop.example/dispatch"),
        ("https://shop.example:8443/Flows//", "https://shop.example:8443/Flows/dispatch"),
        ("http://LOCALHOST:8787", "http://localhost:8787/dispatch"),
        ("http://[::1]:8787/", "http://[::1]:8787/dispatch"),
        ("cloudflare://abc/shop", "http://127.0.0.1/never-called/accounts/abc/workflows/shop/instances"),
        (" Cloudflare://abc/Shop/\n", "http://127.0.0.1/never-called/accounts/abc/workflows/Shop/instances"),
        ("cloudflare://abc", "http://127.0.0.1/never-called/accounts/abc/workflows/email/instances"),
    ],
)
async def test_a_url_as_people_type_it(typed, meant):
    request = await first_request(typed, token=f"{TOKEN}\n")
    assert (str(request.url), request.headers["authorization"]) == (meant, f"Bearer {TOKEN}")


async def test_settings_come_from_the_environment(monkeypatch):
    with pytest.raises(InvalidInputError, match="needs CLOUDFLARE_ACCOUNT_ID"):
        AsyncClient("cloudflare://")
    with pytest.raises(InvalidInputError, match="needs CLOUDFLARE_API_TOKEN"):
        AsyncClient("cloudflare://abc")
    for name, value in {"FLARESTEP_TOKEN": "a", "CLOUDFLARE_API_TOKEN": "b", "CLOUDFLARE_ACCOUNT_ID": "c "}.items():
        monkeypatch.setenv(name, value)
    assert (await first_request("https://shop.example")).headers["authorization"] == "Bearer a"
    request = await first_request("cloudflare:///shop")
    assert request.headers["authorization"] == "Bearer b"
    assert "/accounts/c/workflows/shop/" in request.url.path


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("shop.example", {}, "no scheme"),
        ("localhost:8787", {}, "no scheme"),
        ("", {}, "no scheme"),
        (None, {}, "takes a URL"),
        (f"mysql://me:{TOKEN}@shop.example", {}, "'mysql' is unknown"),
        ("https:/shop.example", {}, "malformed"),
        ("https://shop.example:port", {}, "malformed"),
        ("https://shop .example", {}, "malformed"),
        (f"https://me:{TOKEN}@shop.example", {}, "pass token="),
        (f"https://shop.example?token={TOKEN}", {}, "pass token="),
        (f"cloudflare://{TOKEN}@abc/shop", {}, "token="),
        ("cloudflare://abc/orders/checkout", {}, r"`name` under \[\[workflows\]\]"),
        ("http://shop.example", {"token": TOKEN}, "plain HTTP"),
        ("http://localhost.shop.example", {"token": TOKEN}, "plain HTTP"),
        ("http://127.0.0.1.shop.example", {"token": TOKEN}, "plain HTTP"),
        ("cloudflare://abc/shop", {"token": TOKEN, "base_url": "http://api.example"}, "plain HTTP"),
        ("https://shop.example", {"token": f"{TOKEN}\nX-Admin: 1"}, "line break"),
        ("https://shop.example", {"token": SecretStr(TOKEN)}, "as a string"),
        ("https://shop.example", {"timeout": 0}, "no time"),
        ("https://shop.example", {"retry": 3}, "Pass a Retry"),
        ("https://shop.example", {"auth_token": TOKEN}, "auth_token"),
    ],
)
def test_a_mistake_is_named_at_once_and_no_secret_is_repeated(url, options, message):
    with pytest.raises(InvalidInputError, match=message) as raised:
        Client(url, **options)
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


def test_the_token_is_in_no_error_log_or_repr(client, server, caplog):
    caplog.set_level(logging.DEBUG)
    run = client.get("email/send", "wf_1")
    shown = [repr(client), repr(run)]
    echoes = [
        [Answer(401, f"Bad token {TOKEN}")],
        [Answer(403, "x" * 985 + TOKEN)],
        [Answer(400, {"error": TOKEN})],
        [Answer(200, {"ids": [], "errors": [{"index": 0, "error": TOKEN, "retryable": False}]})],
        [LOSE_REPLY] * 3,
    ]
    for faults in echoes:
        server.faults.extend(faults)
        with pytest.raises((SendError, InvalidInputError)) as raised:
            client.dispatch("email/send")
        shown += [*traceback.format_exception(raised.value), repr(vars(raised.value))]
    assert "Check the token" in str(shown)
    assert TOKEN[:10] not in str(shown) + caplog.text


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_reported_and_not_followed(client, server, status):
    with Loopback(server.app) as elsewhere:
        server.faults.append(Answer(status, headers=(("location", f"{elsewhere.url}/login?state=private"),)))
        with pytest.raises(SendError, match=rf"a redirect to {elsewhere.url}/login\. The token is not sent") as raised:
            client.dispatch("email/send")
    assert (raised.value.retryable, elsewhere.seen) == (False, [])


def test_a_token_for_loopback_does_not_go_through_a_proxy(server, monkeypatch):
    with Loopback(server.app) as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with Client(server.url, token=TOKEN, retry=QUICK) as client:
            client.dispatch("email/send")
    assert (len(server.seen), proxy.seen) == (1, [])
