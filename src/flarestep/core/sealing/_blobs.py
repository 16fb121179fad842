import hmac
from typing import Generic, TypeVar

from flarestep.core.ports import BlobStore
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import Seal

Blobs = TypeVar("Blobs", bound=BlobStore)


class SealedBlobs(Generic[Blobs]):
    """A blob store that holds only ciphertext."""

    def __init__(self, blobs: Blobs, keys: Keyring) -> None:
        self._blobs, self._keys = blobs, keys

    def hash_of(self, instance_id: str, text: str) -> str | None:
        """A plain hash would confirm a guess at the text. This one begins with the id of the key that it needs."""
        if self._keys.writes_clear:
            return None
        key_id = self._keys.ids[0]
        return key_id + hmac.digest(self._keys.digest_key(key_id, instance_id), text.encode(), "sha256").hex()[:56]

    async def put(self, key: str, text: str) -> None:
        await self._blobs.put(key, await self._seal_of(key).seal_async(text, f"blob {key}"))

    async def get(self, key: str) -> str:
        return await self._seal_of(key).open_async(await self._blobs.get(key), f"blob {key}", is_record=True)

    def _seal_of(self, key: str) -> Seal:
        instance_id, _, name = key.partition("/")
        seal = Seal(self._keys, instance_id)
        seal.is_strict = name.startswith(self._keys.ids)
        return seal
