"""How encrypted text is recognised: `sealed:1:<key id>:<base64>;`. No JSON begins or ends like it.

Whatever reads stored data opens what it can, and leaves the rest sealed. So a process with the wrong keys and one with
none meet the same thing, and one rule serves both: text that is still sealed must not be acted on.
"""

import re

from flarestep.core.values._errors import InvalidInputError, SendError
from flarestep.core.values._formats import SEALED_FORMAT
from flarestep.core.values._json import byte_size

KEYS_VARIABLE = "FLARESTEP_ENCRYPTION_KEYS"
SEALED = "sealed:"
ALTERED = f"{SEALED}altered"
"""Takes the place of text that its key does not open."""
LOCKED = 423

MAX_SEALED_BYTES = 780_000
"""Of a value that Cloudflare has to hold in 1 MiB, since base64 makes it a third longer."""

_HEAD = re.compile(rf"{SEALED}{SEALED_FORMAT}:([0-9a-f]{{8}}):")


class SealedError(SendError):
    """A key is missing, or stored data is not as it was written. Nothing has been changed."""

    def __init__(self, message: str, key_id: str | None = None) -> None:
        super().__init__(message, retryable=False, status_code=LOCKED)
        self.key_id = key_id
        """That of the key which is missing."""


def is_sealed(text: str | None) -> bool:
    return text is not None and text.startswith(SEALED)


def key_id_of(sealed: str) -> str | None:
    """None if it has been altered."""
    return head[1] if (head := _HEAD.match(sealed)) else None


def check_sealed_size(text: str, what: str) -> str:
    if len(text) * 4 > MAX_SEALED_BYTES and (size := byte_size(text)) > MAX_SEALED_BYTES:
        raise InvalidInputError(
            f"The {what} is {size:,} bytes as JSON; with encryption, the limit on Cloudflare is {MAX_SEALED_BYTES:,}. "
            "Store the data elsewhere and pass a reference."
        )
    return text


def why_unreadable(key_id: str | None) -> str:
    """Completes a sentence about some stored data."""
    if key_id is None:
        return "does not pass authentication: it has been altered or moved, or a newer flarestep wrote it"
    return f"is encrypted with the key {key_id}, which is missing from {KEYS_VARIABLE}"


def unreadable(what: str, sealed: str) -> SealedError:
    remedy = "Restore it from a backup" if (key_id := key_id_of(sealed)) is None else "Add that key for this process"
    return SealedError(f"{what} {why_unreadable(key_id)}. {remedy}.", key_id)
