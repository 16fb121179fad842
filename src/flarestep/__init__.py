"""Durable workflows for Python, on Cloudflare Workflows, SQLite, Postgres or Redis."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from flarestep import _seams

if TYPE_CHECKING:
    from flarestep.client._async_client import AsyncClient as AsyncClient
    from flarestep.client._async_run import AsyncRun as AsyncRun
    from flarestep.client._streams import StreamItem as StreamItem
    from flarestep.client._sync import Client as Client
    from flarestep.client._sync import Run as Run
    from flarestep.client.bulk._action import BulkAction as BulkAction
    from flarestep.core._context import Context as Context
    from flarestep.core._declare import workflow as workflow
    from flarestep.core.calls._blobs import Ref as Ref
    from flarestep.core.cron._cron import Cron as Cron
    from flarestep.core.define._registry import Registry as Registry
    from flarestep.core.define._workflow import Workflow as Workflow
    from flarestep.core.model._answers import Done as Done
    from flarestep.core.model._answers import Keep as Keep
    from flarestep.core.model._answers import NotDone as NotDone
    from flarestep.core.model._envelope import Envelope as Envelope
    from flarestep.core.model._failure import Failure as Failure
    from flarestep.core.model._failure import RetryExhaustedError as RetryExhaustedError
    from flarestep.core.model._failure import StepFailedError as StepFailedError
    from flarestep.core.model._status import RunFailedError as RunFailedError
    from flarestep.core.model._status import RunStatus as RunStatus
    from flarestep.core.model._status import State as State
    from flarestep.core.model._status import StepBlockedError as StepBlockedError
    from flarestep.core.replay._current import current_step as current_step
    from flarestep.core.sharing._debounce import Debounce as Debounce
    from flarestep.core.sharing._limit import Limit as Limit
    from flarestep.core.values._errors import AlreadyClaimedError as AlreadyClaimedError
    from flarestep.core.values._errors import EventTimeoutError as EventTimeoutError
    from flarestep.core.values._errors import InvalidInputError as InvalidInputError
    from flarestep.core.values._errors import NonRetryableError as NonRetryableError
    from flarestep.core.values._errors import NotFoundError as NotFoundError
    from flarestep.core.values._errors import SendError as SendError
    from flarestep.core.values._errors import WorkflowError as WorkflowError
    from flarestep.core.values._retry import Retry as Retry
    from flarestep.core.values._retry_after import RetryAfter as RetryAfter
    from flarestep.pipelines._pipeline import Pipeline as Pipeline
    from flarestep.pipelines._pipeline import pipeline as pipeline
    from flarestep.pipelines._stage import step as step
    from flarestep.runtime._runtime import Runtime as Runtime

# Loaded on first use: a Worker has a second to start and no runtime package, and the command should answer at once.
_EXPORTS = {
    "client._async_client": "AsyncClient",
    "client._async_run": "AsyncRun",
    "client._streams": "StreamItem",
    "client._sync": "Client Run",
    "client.bulk._action": "BulkAction",
    "core.calls._blobs": "Ref",
    "core._context": "Context",
    "core.cron._cron": "Cron",
    "core.replay._current": "current_step",
    "core.model._envelope": "Envelope",
    "core.values._errors": "AlreadyClaimedError EventTimeoutError InvalidInputError NonRetryableError NotFoundError "
    "SendError WorkflowError",
    "core.model._failure": "Failure RetryExhaustedError StepFailedError",
    "core.model._answers": "Done Keep NotDone",
    "pipelines._pipeline": "Pipeline pipeline",
    "pipelines._stage": "step",
    "core.values._retry": "Retry",
    "core.values._retry_after": "RetryAfter",
    "core.sharing._debounce": "Debounce",
    "core.sharing._limit": "Limit",
    "core.model._status": "RunFailedError RunStatus State StepBlockedError",
    "core.define._workflow": "Workflow",
    "core.define._registry": "Registry",
    "core._declare": "workflow",
    "runtime._runtime": "Runtime",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

_seams.ONE_SHOT.load = lambda: import_module("flarestep.runtime._oneshot")
_seams.STORE_OPENER.load = lambda: import_module("flarestep.runtime._adapter").StoreAdapter.open

if not TYPE_CHECKING:
    # `import *` loads all that it names, and a Worker has neither the runtime package nor threads.
    _HOST_ONLY = ("client._sync", "runtime.") if sys.platform == "emscripten" else ()
    __all__ = sorted(name for name, module in _MODULES.items() if not module.startswith(_HOST_ONLY))

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'flarestep' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"flarestep.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
