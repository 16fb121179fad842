"""The app on a port of its own, with a worker beside it if that is wanted."""

import asyncio
import gc
import signal
import socket
from contextlib import ExitStack
from types import FrameType
from typing import Any

import uvicorn

from flarestep.core.define._registry import Registry
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.runtime._runtime import Runtime
from flarestep.runtime.metrics._endpoint import MetricsEndpoint
from flarestep.runtime.process._threads import run_process
from flarestep.web._app import check_token, client_for, create_app
from flarestep.web._headers import ImpatientProtocol

_GRACE_SECONDS = 25  # a little more than the longest that a status request is held


def serve(
    url: str,
    *,
    token: str,
    registry: Registry | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    work: bool = False,
    metrics: int | str | None = None,
    **runtime_options: Any,
) -> None:
    """Serve the dispatch routes and the inspector until SIGTERM or Ctrl-C.

    With `work`, it also executes the registry's runs, and lets the steps under way end before it returns.
    `runtime_options` go to `Runtime`; without `work`, only `namespace` applies. `metrics` is a port, or
    `host:port`, on which it answers Prometheus.
    """
    check_token(token)
    if type(port) is not int or not 0 <= port <= 65535:
        raise InvalidInputError(f"The port is {show(port)}. Use 1 to 65535, or 0 for any free one.")
    if not host.strip():
        raise InvalidInputError("The host is empty. Use 127.0.0.1, or 0.0.0.0 to be reached from other machines.")
    if work and registry is None:
        raise InvalidInputError("work=True needs the workflows to execute. Pass registry=.")
    if not work and (unused := sorted(runtime_options.keys() - {"namespace"})):
        raise InvalidInputError(f"The option {unused[0]} is a worker's. Leave it out, or pass work=True.")

    async def main() -> None:
        runtime = None
        if work and registry is not None:
            runtime = Runtime(registry, url, metrics=metrics, **runtime_options)
        client = runtime.client if runtime else client_for(url, token, **runtime_options)
        async with runtime or client:
            app = create_app(client, token=token, registry=registry)
            settings: dict[str, Any] = {"lifespan": "off", "access_log": False, "http": ImpatientProtocol}
            config = uvicorn.Config(app, host.strip(), port, timeout_graceful_shutdown=_GRACE_SECONDS, **settings)
            with ExitStack() as beside:
                if metrics is not None and runtime is None:
                    beside.enter_context(MetricsEndpoint(metrics, registry.names if registry else []).listening(client))
                gc.freeze()  # or the page of a long run would spend a third of its time walking what was imported
                await _Server(config, runtime).serve()

    run_process(main())


class _Server(uvicorn.Server):
    """Leases no run until the port is bound, and none after the signal to stop."""

    def __init__(self, config: uvicorn.Config, runtime: Runtime | None) -> None:
        super().__init__(config)
        self._runtime = runtime

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        except SystemExit:  # uvicorn has logged the system's reason
            address = f"{self.config.host} port {self.config.port}"
            raise InvalidInputError(f"The server cannot listen on {address}. Choose another port or host.") from None

    async def main_loop(self) -> None:
        if self._runtime is None:
            return await super().main_loop()
        working = asyncio.create_task(self._runtime.serve())
        working.add_done_callback(lambda _: setattr(self, "should_exit", True))
        await super().main_loop()
        self._runtime.stop()
        # Requests are still answered meanwhile, since a step under way may itself be making one.
        await working

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler would raise the signal again at the end, and a clean drain would look like a kill.
        if self.should_exit and sig == signal.SIGINT:
            raise KeyboardInterrupt
        self.should_exit = True
