import asyncio
from contextlib import suppress
from functools import partial

import uvicorn

from flarestep.web import _headers
from scripts.servers.ports import LOOPBACK


async def test_a_connection_that_stalls_or_dawdles_in_its_headers_is_closed_and_a_slow_answer_is_not(monkeypatch):
    async def slow(_scope, _receive, send):
        await asyncio.sleep(3 * _headers.DEADLINE_SECONDS)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def is_closed_while_sending(reader, writer, drop):
        ending = asyncio.ensure_future(reader.read())
        with suppress(ConnectionError):
            while not (await asyncio.wait([ending], timeout=0.02))[0]:
                writer.write(drop)
            return await ending == b""
        return True

    monkeypatch.setattr(_headers, "DEADLINE_SECONDS", 0.3)
    config = uvicorn.Config(slow, http=_headers.ImpatientProtocol, lifespan="off", log_config=None)
    config.load()
    protocol = partial(config.http_protocol_class, config, uvicorn.server.ServerState(), {})
    async with await asyncio.get_running_loop().create_server(protocol, LOOPBACK) as server, asyncio.timeout(60):
        for answered, start, drop in [
            (False, b"", b""),
            (False, b"GET /", b"a"),
            (True, b"GET / HTTP/1.1\r\nA: ", b"a"),
        ]:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            if answered:
                writer.write(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
                assert b" 204 " in await reader.readuntil(b"\r\n\r\n")
            writer.write(start)
            assert await is_closed_while_sending(reader, writer, drop)
            writer.close()
