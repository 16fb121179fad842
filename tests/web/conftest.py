from contextlib import aclosing

import pytest

from flarestep.web.pages import _actions
from tests.web.support import Backend, http_to, sign_in


@pytest.fixture
async def backend(monkeypatch):
    monkeypatch.setattr(_actions, "WATCHING_SECONDS", ())  # its worker runs only when it is asked to
    async with aclosing(Backend()) as backend:
        yield backend


@pytest.fixture
async def http(backend):
    async with http_to(backend.app) as http:
        yield http


@pytest.fixture
async def post(http):
    key = await sign_in(http)
    return lambda address, **form: http.post(address, data={"form_key": key, **form})


@pytest.fixture
def get(http, post):
    """Gives a page to someone who has signed in. It takes an address, or a run and more of a query."""

    def get(target, **query):
        if isinstance(target, str):
            return http.get(target, params=query or None, follow_redirects=True)
        return http.get("/ui/run", params={"workflow": target.workflow, "id": target.id, **query})

    return get
