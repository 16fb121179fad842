from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeAlias

from flarestep.core.model._envelope import Envelope
from flarestep.core.values._errors import WorkflowError
from flarestep.core.values._json import byte_size, dumps

Results: TypeAlias = dict[int, bool | WorkflowError]
"""What `Adapter.create` has to say about each envelope, by position."""

MAX_BATCH_ITEMS = 100
_MAX_BATCH_BYTES = 900_000
_RETENTION_NAMES = {
    "id": ("retention", "successRetention", "errorRetention"),
    "instance_id": ("instance_retention", "success_retention", "error_retention"),
}


def split_batches(items: Iterable[tuple[int, str]]) -> Iterator[dict[int, str]]:
    """Group JSON texts, by position, into requests that Cloudflare takes. One that is larger goes alone."""
    batch: dict[int, str] = {}
    total = 0
    for position, text in items:
        size = byte_size(text) + 1
        if batch and (len(batch) == MAX_BATCH_ITEMS or total + size > _MAX_BATCH_BYTES):
            yield batch
            batch, total = {}, 0
        batch[position] = text
        total += size
    if batch:
        yield batch


async def send_batches(
    items: Iterable[tuple[int, str]], send: Callable[[dict[int, str], Results], Awaitable[None]]
) -> Results:
    """`send` fills in its batch's results. Once it raises, that error stands for every item that has none yet."""
    results: Results = {}
    batches = list(split_batches(items))
    try:
        for batch in batches:
            await send(batch, results)
    except WorkflowError as error:
        return {position: results.get(position, error) for batch in batches for position in batch}
    return results


def creation_json(id_key: str, envelope: Envelope) -> str:
    """One instance to create. A binding and the REST API differ only in their names for things."""
    kept = "" if envelope.retention is None else _retention_json(id_key, envelope)
    return f'{{"{id_key}":"{envelope.id}","params":{envelope.to_json()}{kept}}}'


def _retention_json(id_key: str, envelope: Envelope) -> str:
    from flarestep.client._retention import spans_for

    member, *names = _RETENTION_NAMES[id_key]
    spans = {name: span for name, span in zip(names, spans_for(envelope), strict=True) if span is not None}
    return f',"{member}":{dumps(spans)}' if spans else ""
