"""Imports a Worker's main module in a fresh process, and prints what that cost. It is run by its path.

The yardstick is the import of what every Worker needs, so that the result does not depend on the machine's speed.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any
from unittest.mock import MagicMock

_WORKER_ONLY_MODULES = ("workers", "workers.workflows", "asgi", "js", "pyodide", "pyodide.ffi", "pyodide.http")
_LOADED_BY_THE_SDK = ("asyncio", "http.client", "urllib.parse")


@contextmanager
def stand_ins() -> Iterator[None]:
    """A main module may import what exists only inside a Worker."""
    bases = {name: type(name, (), {}) for name in ("WorkerEntrypoint", "WorkflowEntrypoint", "DurableObject")}
    added = {name: MagicMock(**bases) for name in _WORKER_ONLY_MODULES if name not in sys.modules}
    sys.modules.update(added)
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]


def _import_what_every_worker_needs() -> None:
    import pydantic

    import flarestep
    from flarestep import cloudflare

    _ = flarestep.workflow, flarestep.Registry, cloudflare.Coordinator, pydantic.create_model("Model", number=(int, 0))


def _measure(folder: str, main: str) -> dict[str, Any]:
    sys.path[0] = folder
    for name in _LOADED_BY_THE_SDK:
        import_module(name)
    began = time.process_time()
    _import_what_every_worker_needs()
    yardstick = time.process_time() - began
    with stand_ins(), redirect_stdout(sys.stderr):
        known = set(sys.modules)
        began = time.process_time()
        import_module(main)
        own = time.process_time() - began
    packages = (name.partition(".")[0] for name in sys.modules.keys() - known)
    loaded = Counter(name for name in packages if name not in sys.stdlib_module_names and name != main)
    return {"share": own / yardstick, "modules": dict(loaded.most_common())}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
