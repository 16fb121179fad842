"""The keys that a process was given. No error or repr here shows one."""

import base64
import binascii
import hmac
import os
import re
from collections.abc import Awaitable, Callable
from typing import Protocol

from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._sealed import KEYS_VARIABLE

CLEAR = "clear"
"""Stands first in a list of keys to have new data written without encryption."""

_KEY_BYTES = 32
_SEPARATOR = re.compile(r"[\s,]+")
_URL_SAFE = str.maketrans("-_", "+/")


class Cipher(Protocol):
    """AES-256-GCM under one key. That of a host answers at once, and WebCrypto later."""

    def encrypt(self, nonce: bytes, data: bytes, bound_to: bytes, /) -> bytes | Awaitable[bytes]: ...

    def decrypt(self, nonce: bytes, data: bytes, bound_to: bytes, /) -> bytes | Awaitable[bytes | None] | None:
        """None if the data does not pass authentication."""


def new_key() -> str:
    return base64.b64encode(os.urandom(_KEY_BYTES)).decode()


class Keyring:
    def __init__(self, text: str, cipher: Callable[[bytes], Cipher] | None = None) -> None:
        """`text` is as in `FLARESTEP_ENCRYPTION_KEYS`. Without a `cipher`, cryptography has to be installed."""
        if not isinstance(text, str):
            raise InvalidInputError(f"The encryption keys are a {type(text).__name__}. Join them with commas.")
        words = [word for each in _SEPARATOR.split(text) if (word := each.strip("'\""))]
        if not words:
            raise InvalidInputError(
                f"{KEYS_VARIABLE} is set and holds no key. Give it one from `flarestep keys new`, or leave it out."
            )
        self.writes_clear = words[0].lower() == CLEAR
        keys = [_read_key(word, place) for place, word in enumerate(words, 1) if place > self.writes_clear]
        self._keys = {_expand(key, "id").hex()[:8]: key for key in keys}
        if len(self._keys) < len(set(keys)):
            raise InvalidInputError(f"Two keys in {KEYS_VARIABLE} happen to share an id. Replace the newer one.")
        self.ids = tuple(self._keys)
        """Each tells its key from others, and reveals nothing of it. The first is that of the key which seals."""
        self.writing = None if self.writes_clear else self.ids[0]
        if cipher is None and keys:
            from flarestep.core.sealing._aes import HostCipher

            cipher = HostCipher
        self._cipher = cipher

    def __repr__(self) -> str:
        return f"<Keyring {' '.join([CLEAR] * self.writes_clear + [*self.ids])}>"

    def cipher(self, key_id: str, owner: str) -> Cipher:
        """Each run has a key of its own, since one key is safe for only so many random nonces."""
        assert self._cipher is not None
        return self._cipher(_expand(self._keys[key_id], f"cipher {owner}"))

    def digest_key(self, key_id: str, owner: str) -> bytes:
        """For digests that are stored in clear, so that they do not confirm a guess at what was digested."""
        return _expand(self._keys[key_id], f"digest {owner}")


def _expand(key: bytes, purpose: str) -> bytes:
    """The first block of HKDF-Expand with SHA-256 (RFC 5869). The standard library has it in a Worker too."""
    return hmac.digest(key, f"flarestep {purpose}\x01".encode(), "sha256")


def _read_key(word: str, place: int) -> bytes:
    try:
        key = base64.b64decode(f"{word.translate(_URL_SAFE).rstrip('=')}=", validate=True)
    except (binascii.Error, ValueError):
        key = b""
    if len(key) != _KEY_BYTES:
        remedy = f"Only the first can be '{CLEAR}'" if word.lower() == CLEAR else "Make one with `flarestep keys new`"
        raise InvalidInputError(
            f"Key {place} of {KEYS_VARIABLE} has {len(word)} characters, and is not {_KEY_BYTES} bytes in base64. "
            f"{remedy}."
        )
    return key
