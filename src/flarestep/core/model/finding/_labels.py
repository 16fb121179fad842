"""What a run is recognised by in a listing: its key and its tags, kept in clear and apart from its envelope."""

from typing import Any

from flarestep.core.model._envelope import MADE_UP_KEY, Envelope
from flarestep.core.values._json import dumps, loads
from flarestep.core.values._names import id_for_key, to_instance_id
from flarestep.core.values._tags import terms_of

KEY_TAG = "@key"
"""Indexes a key from which its run's id does not follow, as when the TypeScript SDK sends both."""


def write_labels(envelope: Envelope) -> str | None:
    if (key := envelope.given_key) is None:
        return dumps((None, envelope.tags, False)) if envelope.tags else None
    return dumps((key, envelope.tags, id_for_key(envelope.name, key) != (envelope.origin or envelope.id)))


def read_labels(labels: str | None) -> dict[str, Any]:
    """As the fields of a `RunStatus`."""
    key, tags, _ = loads(labels) if labels else (None, {}, False)
    return {"key": key, "tags": tags}


def tags_among(labels: str | None) -> list[str]:
    """As an index holds them."""
    if labels is None:
        return []
    key, tags, is_key_indexed = loads(labels)
    return terms_of(tags | {KEY_TAG: key} if is_key_indexed else tags)


def ids_named_by(workflow: str, key: str) -> list[str]:
    """The instance ids that a run would have, had it been dispatched with this idempotency key or this id."""
    made_up = [f"wf_{key.removeprefix(MADE_UP_KEY)}", key.removeprefix(MADE_UP_KEY)] * key.startswith(MADE_UP_KEY)
    return list(dict.fromkeys([id_for_key(workflow, key), to_instance_id(workflow, key), key, *made_up]))
