"""Whether a workflow continues as new, which Cloudflare has to know before the first event is sent to its run."""

from functools import lru_cache
from typing import Any

from flarestep.core.define._functions import functions_using
from flarestep.core.define._registry import Registry
from flarestep.core.define._workflow import Workflow


@lru_cache(maxsize=1024)
def continues(workflow: Workflow[Any, Any]) -> bool:
    """Whether the call is spelled out in its function, or in a function or a class that this one leads to by name."""
    return any(functions_using("continue_as_new", workflow))


def may_continue(registry: Registry | None, name: str) -> bool:
    """True where the code is not at hand."""
    workflow = None if registry is None else registry.get(name)
    return workflow is None or continues(workflow)
