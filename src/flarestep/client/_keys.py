import os
from typing import TYPE_CHECKING

from flarestep.core.ports import BlobStore
from flarestep.core.values._sealed import KEYS_VARIABLE

if TYPE_CHECKING:
    from flarestep.core.sealing._keyring import Keyring


def host_keys(given: str | None = None) -> "Keyring | None":
    """Those that were passed as `encryption_keys=`, or else those of the environment."""
    if (text := os.environ.get(KEYS_VARIABLE) if given is None else given) is None:
        return None
    from flarestep.core.sealing._keyring import Keyring

    return Keyring(text)


def sealed_blobs(blobs: BlobStore | None, keys: "Keyring | None") -> BlobStore | None:
    if blobs is None or keys is None:
        return blobs
    from flarestep.core.sealing._blobs import SealedBlobs

    return SealedBlobs(blobs, keys)
