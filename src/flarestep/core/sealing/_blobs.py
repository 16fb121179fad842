import hmac
import re

from flarestep.core.ports import BlobStore
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import Seal

# The name of a sealed blob begins with its key's id twice over, as no plain hash does.
_SEALED_NAME = re.compile(r"/([0-9a-f]{8})\1[0-9a-f]{48}\b")


def keys_of_refs(*texts: str | None) -> set[str]:
    """The ids of the keys that the blobs need which are named in these texts."""
    return {key_id for text in texts for key_id in _SEALED_NAME.findall(text or "")}


class SealedBlobs:
    """A blob store that holds only ciphertext."""

    def __init__(self, blobs: BlobStore, keys: Keyring) -> None:
        self._blobs, self._keys = blobs, keys

    def hash_of(self, instance_id: str, text: str) -> str | None:
        """A plain hash would confirm a guess at the text."""
        if (key_id := self._keys.writing) is None:
            return None
        return 2 * key_id + hmac.digest(self._keys.digest_key(key_id, instance_id), text.encode(), "sha256").hex()[:48]

    async def put(self, key: str, text: str) -> None:
        await self._blobs.put(key, await self._seal_of(key).seal_async(text, f"blob {key}"))

    async def get(self, key: str) -> str:
        return await self._seal_of(key).open_async(await self._blobs.get(key), f"blob {key}", is_record=True)

    def _seal_of(self, key: str) -> Seal:
        seal = Seal(self._keys, key.partition("/")[0])
        seal.is_strict = bool(_SEALED_NAME.search(key))
        return seal
