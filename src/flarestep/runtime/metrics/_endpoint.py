"""The port on which Prometheus reads the metrics."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from flarestep.client._async_client import AsyncClient
from flarestep.core.replay._interceptor import Interceptor
from flarestep.core.values._errors import InvalidInputError, show

_ADDRESS = re.compile(r"(?:(?:\[([^\[\]\s]+)\]|([^:/\s]*)):)?(\d{1,5})", re.ASCII)
_STALL_SECONDS = 10


def read_address(address: int | str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(str(address).strip())
    if found is None or not 1 <= int(found[3]) <= 65535:
        raise InvalidInputError(
            f"The metrics address is {show(address)}. Give a port such as 9464, or 0.0.0.0:9464 to be reached from "
            "other machines."
        )
    return found[1] or found[2] or "127.0.0.1", int(found[3])


class MetricsEndpoint:
    def __init__(self, address: int | str, workflows: Sequence[str]) -> None:
        self._host, self._port = read_address(address)
        if find_spec("prometheus_client") is None:
            raise InvalidInputError("Metrics need prometheus-client. Install flarestep with its `metrics` extra.")
        from prometheus_client import CollectorRegistry, ProcessCollector

        self._workflows = workflows
        self._registry = CollectorRegistry()  # of its own, since a process may have several runtimes
        ProcessCollector(registry=self._registry)

    def watch_work(self) -> Interceptor:
        from flarestep.runtime.metrics._work import WorkMetrics

        return WorkMetrics(self._registry, self._workflows)

    @contextmanager
    def listening(self, client: AsyncClient) -> Iterator[None]:
        """It answers from threads, so it also does while a step blocks the event loop."""
        from prometheus_client import start_http_server

        from flarestep.runtime.metrics._standing import Standing

        standing = Standing(client, self._workflows)
        try:
            server, _ = start_http_server(self._port, self._host, self._registry)
        except OSError as error:
            raise InvalidInputError(
                f"The metrics cannot be served on {self._host} port {self._port}: {error.strerror}. "
                "Give each process a port of its own."
            ) from None
        handler: Any = server.RequestHandlerClass
        server.RequestHandlerClass = type(handler.__name__, (handler,), {"timeout": _STALL_SECONDS})
        server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a stalled reader is no news
        self._registry.register(standing)
        try:
            yield
        finally:
            self._registry.unregister(standing)
            server.shutdown()
            server.server_close()
