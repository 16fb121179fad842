"""An *errand* is an instance that runs no workflow, and retries or restarts another instance.

Cloudflare restarts an instance unconditionally. So a request that arrives late would erase what another caller's has
led to, a charge included, and two at once can make the local engine erase every step. An errand looks again just before
it acts. Errands are numbered, and one is created only once the last has ended, so they act one at a time.
"""

import re
from typing import Any, Literal, NamedTuple, TypeAlias

from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._wire import decoded
from flarestep.core.values._errors import SendError, conflict
from flarestep.core.values._json import dumps
from flarestep.core.values._names import digest

Task: TypeAlias = Literal["retry", "restart"]

_ID = re.compile(r"flarestep-errand-[0-9a-f]{32}-\d+")


class Errand(NamedTuple):
    task: Task
    workflow: str
    instance_id: str
    retry_point: str | None
    """The instance's, as the caller saw it. Each has errands of its own, which act only while it is there."""
    nonce: str
    """By it a caller knows its own errand, even if Cloudflare's reply to the creation was lost."""

    @classmethod
    def read(cls, params: Any) -> "Errand":
        return cls(*decoded(params)["payload"])

    @property
    def instance(self) -> RunAddress:
        return RunAddress(self.workflow, self.instance_id)

    @property
    def params_json(self) -> str:
        return dumps({"name": "@errand", "payload": list(self)})  # which no version takes for a workflow's

    def id(self, number: int) -> str:
        return f"flarestep-errand-{digest(self.instance_id, self.retry_point or '')}-{number}"


class Report(NamedTuple):
    """An errand's output."""

    task: Task
    nonce: str
    refusal: str | None


def is_errand_id(instance_id: str) -> bool:
    """No run has such an id, since theirs begin with `wf_`."""
    return _ID.fullmatch(instance_id) is not None


def overtaken(run: RunAddress, task: Task) -> SendError:
    return conflict(
        f"Another caller has retried, restarted or resumed {run} meanwhile, so this {task} was not made. "
        "Check its status."
    )
