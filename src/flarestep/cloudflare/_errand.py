"""The Worker's side of an errand. It takes no step, and may safely be executed again."""

from http import HTTPStatus

from flarestep.client.cloudflare._errands import Errand, Report, overtaken
from flarestep.client.cloudflare._look import Instance, check_restartable, check_retryable
from flarestep.cloudflare._binding import BindingAdapter
from flarestep.cloudflare.generations._mail import key_of
from flarestep.cloudflare.generations._requests import Look, Reopen
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import State
from flarestep.core.values._errors import SendError


async def run_errand(adapter: BindingAdapter, errand: Errand) -> Report:
    seen = await adapter.look_at(errand.instance, every_step=True)
    try:
        await (_retry if errand.task == "retry" else _restart)(adapter, errand, seen)
    except SendError as refusal:
        if refusal.status_code != HTTPStatus.CONFLICT:
            raise
        return Report(errand.task, errand.nonce, str(refusal))
    return Report(errand.task, errand.nonce, None)


async def _retry(adapter: BindingAdapter, errand: Errand, seen: Instance) -> None:
    """The coordinator sends the events that it has kept once it has seen the run failed, and then live."""
    assert errand.retry_point is not None
    run = _run_of(errand, seen)
    if seen.status.state is State.FAILED and seen.retry_point in (errand.retry_point, None):
        check_retryable(run, seen)
        if not seen.is_certain:
            raise SendError(f"Cloudflare has not shown the end of the history of {run}.", retryable=True)
        await _tell_coordinator(adapter, Look(run))
        await adapter.restart_from(errand.instance, errand.retry_point)
    await _tell_coordinator(adapter, Look(run))


async def _restart(adapter: BindingAdapter, errand: Errand, seen: Instance) -> None:
    run = _run_of(errand, seen)
    if not seen.is_still or seen.retry_point != errand.retry_point:
        raise overtaken(run, "restart")
    check_restartable(run, seen)
    await adapter.restart_instance(errand.instance)
    await _tell_coordinator(adapter, Reopen(run, errand.instance))


def _run_of(errand: Errand, seen: Instance) -> RunAddress:
    """A later generation goes by the id of the first."""
    origin = seen.history.envelope and seen.history.envelope.origin
    return RunAddress(errand.workflow, origin or errand.instance_id)


async def _tell_coordinator(adapter: BindingAdapter, request: Look | Reopen) -> None:
    if adapter.coordinator is not None:
        await adapter.coordinator.ask(key_of(request.run), request)
