import httpx
import pytest

from tests.conformance.backends import TOKEN, Default, Fake


@pytest.fixture(params=["fake", "workerd"])
def worker(request):
    return request.getfixturevalue("conformance_worker") if request.param == "workerd" else None


@pytest.fixture
async def http(worker):
    """Plain HTTP to the conformance app's dispatch routes, with its token."""
    headers = {"authorization": f"Bearer {TOKEN}"}
    if worker is not None:
        # After refusing a body unread, the local server drops the connection without saying so.
        limits = httpx.Limits(max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=f"{worker.url}/flows", headers=headers, timeout=60, limits=limits, verify=False
        ) as http:
            yield http
        return
    async with Fake.open() as fake:
        transport = fake.binding.transport(Default)
        async with httpx.AsyncClient(base_url="http://localhost/flows", headers=headers, transport=transport) as http:
            yield http
