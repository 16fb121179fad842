"""An instance that runs no workflow: it retries another. It takes no step, and may safely be executed again."""

from typing import Any

from flarestep.client.cloudflare._instances import retry_point_of
from flarestep.cloudflare._binding import BindingAdapter
from flarestep.cloudflare.generations._mail import key_of
from flarestep.cloudflare.generations._requests import Look
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import State
from flarestep.core.values._errors import SendError
from flarestep.core.values._json import loads


async def run_errand(adapter: BindingAdapter, params: Any) -> str | None:
    """Why the run cannot be retried, or None once it has been."""
    workflow, instance_id, point = (loads(params) if isinstance(params, str) else params)["payload"]
    seen = await adapter.look_at(instance := RunAddress(workflow, instance_id), every_step=True)
    origin = seen.history.envelope and seen.history.envelope.origin

    async def tell_coordinator() -> None:
        """It sends the events that it has kept once it has seen the run failed, and then live."""
        if adapter.coordinator is not None:
            run = RunAddress(workflow, origin or instance_id)
            await adapter.coordinator.ask(key_of(run), Look(run))

    if seen.status.state is State.FAILED and seen.retry_point in (point, None):
        try:
            retry_point_of(instance, seen)
        except SendError as refusal:
            if refusal.retryable:
                raise
            return str(refusal)
        if not seen.is_certain:
            raise SendError(f"Cloudflare has not shown the end of the history of {instance}.", retryable=True)
        await tell_coordinator()
        await adapter.restart_from(instance, point)
    await tell_coordinator()
    return None
