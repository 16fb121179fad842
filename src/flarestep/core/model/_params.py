"""Reads the params of a Cloudflare instance, which may have been typed by hand."""

from typing import Any

from flarestep.core.model._envelope import Envelope, write_parsed
from flarestep.core.model._wire import decoded
from flarestep.core.values._errors import InvalidInputError, show

_ENVELOPE_KEYS = {"name", "payload", "createdAt", "idempotencyKey"}
_HAND_TYPED_KEYS = {"name", "workflow", "payload", "id", "metadata", "scheduledAt", "traceId"}
_OPTION_KEYS = {"priority", "group", "tags"}


def is_envelope(params: Any) -> bool:
    """Whether a client wrote them."""
    return isinstance(params := decoded(params), dict) and params.keys() >= _ENVELOPE_KEYS


def read_params(params: Any, instance_id: str, created_at: int, sole_workflow: str | None = None) -> Envelope:
    """Accept an envelope, `{"name": ..., "payload": ...}`, or a bare payload if there is only one workflow to run."""
    if isinstance(params := decoded(params), dict):
        if is_envelope(params):
            return Envelope.from_wire(params, now=created_at, instance_id=instance_id)
        name = params.get("name", params.get("workflow"))
        names_a_workflow = isinstance(name, str) and (sole_workflow in (None, name) or "payload" in params)
        is_no_payload = sole_workflow is None or ("payload" in params and name == sole_workflow)
        # A bare payload may well have a priority, a group or tags of its own.
        if names_a_workflow and params.keys() - (_OPTION_KEYS if is_no_payload else set()) <= _HAND_TYPED_KEYS:
            envelope = Envelope.from_wire(
                params | {"name": name, "payload": {}}, now=created_at, instance_id=instance_id
            )
            envelope.payload_json = write_parsed(params.get("payload"), "payload")
            return envelope
        if is_no_payload:
            sole_workflow = None  # a slip in an envelope, and not a payload that looks like one
    if sole_workflow is not None:
        payload = None if params == {} else params  # as Cloudflare gives the params of an instance that has none
        return read_params({"name": sole_workflow, "payload": payload}, instance_id, created_at)
    found = f"have the keys {show(sorted(params))}" if isinstance(params, dict) else f"are a {type(params).__name__}"
    raise InvalidInputError(
        f'The params of instance "{instance_id}" {found}. '
        'Write them as {"name": "<workflow>", "payload": {...}}, with the input under "payload".'
    )


def refuse_native_schedule(event: dict[str, Any]) -> None:
    """Such an instance names no workflow, and beside a cron trigger it would run each occurrence a second time."""
    if event.get("schedule"):
        raise InvalidInputError(
            f'Instance "{event["instanceId"]}" was started by `schedules` in wrangler.toml, which flarestep does not '
            "use. Remove that key, give the workflow cron=Cron(...), and list its times under [triggers] crons."
        )
