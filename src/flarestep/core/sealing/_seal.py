"""Seals and opens the texts of one run.

The base64 of a sealed text holds a random nonce, the ciphertext and its tag. What is encrypted is one byte, which says
whether the rest is deflated, and the text in UTF-8. The run decides the key and the place is authenticated, so a text
opens nowhere but where it was written.
"""

import binascii
import os
import zlib
from collections.abc import Awaitable
from contextvars import ContextVar
from inspect import isawaitable
from typing import NamedTuple, TypeVar, cast

from flarestep.core.sealing._keyring import Cipher, Keyring
from flarestep.core.values._formats import SEALED_FORMAT
from flarestep.core.values._sealed import ALTERED, SEALED, key_id_of

T = TypeVar("T")

KEYS_MET: ContextVar[set[str] | None] = ContextVar("keys_met", default=None)
"""While it is set, it gathers the id of each key that stored text turns out to need."""

_NONCE_BYTES, _TAG_BYTES = 12, 16
_AS_IT_IS, _DEFLATED = b"t", b"z"
_END = ";"  # so that damage to the beginning does not make a sealed text pass for clear


class _Work(NamedTuple):
    cipher: Cipher
    nonce: bytes
    data: bytes
    bound_to: bytes


class Seal:
    """The methods that do not have to be awaited are for hosts only."""

    __slots__ = ("_ciphers", "_keys", "_owner", "is_strict")

    def __init__(self, keys: Keyring, owner: str) -> None:
        """`owner` is a run's instance id, or the key of a cell."""
        self._keys, self._owner = keys, owner
        self._ciphers: dict[str, Cipher] = {}
        self.is_strict = False
        """For a run that was sealed from its start. It stays sealed, and so a clear record in it is a forgery."""

    @property
    def writes_clear(self) -> bool:
        return self._keys.writes_clear and not self.is_strict

    def digest_key(self, sealed: str) -> str:
        """That of the key which opened this text, so it stays the same when keys are rotated."""
        return self._keys.digest_key(key_id_of(sealed) or "", self._owner).hex()

    def seal(self, text: str, place: str) -> str:
        if self.writes_clear:
            return text
        cipher, nonce, data, bound_to = self._to_seal(text, place, False)
        return self._write(nonce, cast(bytes, cipher.encrypt(nonce, data, bound_to)))

    async def seal_async(self, text: str, place: str, *, deflate: bool = False) -> str:
        if self.writes_clear:
            return text
        cipher, nonce, data, bound_to = self._to_seal(text, place, deflate)
        return self._write(nonce, await _settled(cipher.encrypt(nonce, data, bound_to)))

    def open(self, text: str, place: str, *, is_record: bool = False) -> str:
        """Clear text comes back as it is, and so does text whose key is missing. Any other may come back `ALTERED`."""
        if isinstance(work := self._to_open(text, place, is_record), str):
            return work
        return _read(cast(bytes | None, work.cipher.decrypt(*work[1:])))

    async def open_async(self, text: str, place: str, *, is_record: bool = False) -> str:
        if isinstance(work := self._to_open(text, place, is_record), str):
            return work
        return _read(await _settled(work.cipher.decrypt(*work[1:])))

    def _cipher(self, key_id: str) -> Cipher:
        if (cipher := self._ciphers.get(key_id)) is None:
            cipher = self._ciphers[key_id] = self._keys.cipher(key_id, self._owner)
        return cipher

    def _to_seal(self, text: str, place: str, deflate: bool) -> _Work:
        data = _DEFLATED + zlib.compress(text.encode(), 1) if deflate else _AS_IT_IS + text.encode()
        return _Work(self._cipher(self._keys.ids[0]), os.urandom(_NONCE_BYTES), data, place.encode())

    def _write(self, nonce: bytes, data: bytes) -> str:
        body = binascii.b2a_base64(nonce + data, newline=False).decode()
        return f"{SEALED}{SEALED_FORMAT}:{self._keys.ids[0]}:{body}{_END}"

    def _to_open(self, text: str, place: str, is_record: bool) -> _Work | str:
        if not text.startswith(SEALED):
            return ALTERED if text.endswith(_END) or (is_record and self.is_strict) else text
        if (key_id := key_id_of(text)) is None or not text.endswith(_END):
            return ALTERED
        if (met := KEYS_MET.get()) is not None:
            met.add(key_id)
        if key_id not in self._keys.ids:
            return text
        try:
            body = binascii.a2b_base64(text[:-1].split(":", 3)[3], strict_mode=True)
        except ValueError:
            return ALTERED
        if len(body) <= _NONCE_BYTES + _TAG_BYTES:
            return ALTERED
        return _Work(self._cipher(key_id), body[:_NONCE_BYTES], body[_NONCE_BYTES:], place.encode())


def _read(data: bytes | None) -> str:
    if data is None:
        return ALTERED
    return (zlib.decompress(data[1:]) if data[:1] == _DEFLATED else data[1:]).decode()


async def _settled(result: T | Awaitable[T]) -> T:
    return cast(T, await result if isawaitable(result) else result)
