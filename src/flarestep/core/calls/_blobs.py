"""Values too large for a step record."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, get_args

from pydantic_core import core_schema

from flarestep.core.ports import BlobStore
from flarestep.core.replay._current import current_step
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._codec import PLAIN, Codec, UnfitValueError, codec_for
from flarestep.core.values._errors import InvalidInputError, NotFoundError
from flarestep.core.values._json import byte_size
from flarestep.core.values._sealed import is_sealed, key_id_of, why_unreadable

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 10
NO_BLOB_STORE = "Configure a blob store (blobs= on Runtime, an R2 binding named BLOBS in a Worker)"


async def put_blob(blobs: BlobStore, instance_id: str, text: str) -> str:
    # Keyed by content, so a slow attempt that has lost its lease cannot overwrite the value that was recorded.
    own_hash = blobs.hash_of(instance_id, text) if hasattr(blobs, "hash_of") else None  # as an encrypted store has
    key = f"{instance_id}/{own_hash or hashlib.sha256(text.encode()).hexdigest()}"
    await _persist(lambda: blobs.put(key, text))
    return key


async def get_blob(blobs: BlobStore | None, key: str) -> str:
    if blobs is None:
        raise UnfitValueError(f"it is in the blob {key}. {NO_BLOB_STORE}")
    if is_sealed(text := await _persist(lambda: blobs.get(key))):
        raise UnfitValueError(f"the blob {key} {why_unreadable(key_id_of(text))}")
    return text


async def _persist(request: Callable[[], Awaitable[T]]) -> T:
    """Wait out an outage here. It is no failure of the step, and a retry would repeat the call that made the value."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await request()
        except NotFoundError as error:
            raise UnfitValueError(f"the blob store answered {type(error).__name__}: {error}") from error
        except Exception as error:
            if pause in (_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS):
                LOGGER.warning("Waiting for the blob store: %s: %s", type(error).__name__, error)
        await asyncio.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)


class Ref(Generic[T]):
    """A value in the blob store. Steps pass it around, and a replay does not load it.

    Make one with `await Ref.store(value)` in a step annotated `-> Ref[T]`; read it with `await ref.load()` in another.
    """

    __slots__ = ("_codec", "key", "size")

    def __init__(self, key: str, size: int, codec: Codec = PLAIN) -> None:
        self.key, self.size, self._codec = key, size, codec

    @classmethod
    async def store(cls, value: T, annotation: Any = None) -> Ref[T]:
        """Put a value away. A container of models needs its `annotation`, such as `list[Row]`."""
        step = current_step()
        plain = annotation is None and type(value) in (dict, list)
        codec = PLAIN if plain else codec_for(annotation or type(value))
        try:
            if (blobs := step._blobs) is None:
                raise UnfitValueError(NO_BLOB_STORE)
            text = codec.encode_result(value)[0]
            return cls(await put_blob(blobs, step.envelope.id, text), byte_size(text), codec)
        except UnfitValueError as error:
            raise InvalidInputError(f"Ref.store cannot keep this {type(value).__name__}: {error}.") from None

    async def load(self) -> T:
        try:
            value: T = self._codec.decode_stored(await get_blob(current_step()._blobs, self.key))
        except UnfitValueError as error:
            raise LookupError(f"{self!r} cannot be loaded: {error}.") from None
        return value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"Ref({self.key!r}, size={self.size})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, _handler: Any) -> core_schema.CoreSchema:
        codec = codec_for(get_args(source)[0]) if get_args(source) else PLAIN
        fields = {
            "blob": core_schema.typed_dict_field(core_schema.str_schema(pattern=r"^[\w-]+/[0-9a-f]{64}$")),
            "size": core_schema.typed_dict_field(core_schema.int_schema()),
        }
        from_json = core_schema.no_info_after_validator_function(
            lambda data: cls(data["blob"], data["size"], codec), core_schema.typed_dict_schema(fields)
        )
        return core_schema.json_or_python_schema(
            from_json,
            core_schema.union_schema([core_schema.is_instance_schema(cls), from_json]),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda ref: {"blob": ref.key, "size": ref.size}
            ),
        )
