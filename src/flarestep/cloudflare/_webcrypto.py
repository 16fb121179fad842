"""The cipher of a Worker, where cryptography would add megabytes to the upload."""

import asyncio
from typing import Any

import js
from pyodide.ffi import JsException, to_js


class WebCipher:
    def __init__(self, key: bytes) -> None:
        self._subtle = js.crypto.subtle
        usages = to_js(["encrypt", "decrypt"])
        self._key = asyncio.ensure_future(self._subtle.importKey("raw", to_js(key), "AES-GCM", False, usages))

    async def encrypt(self, nonce: bytes, data: bytes, bound_to: bytes, /) -> bytes:
        return await self._apply(self._subtle.encrypt, nonce, data, bound_to)

    async def decrypt(self, nonce: bytes, data: bytes, bound_to: bytes, /) -> bytes | None:
        try:
            return await self._apply(self._subtle.decrypt, nonce, data, bound_to)
        except JsException as error:
            if error.name != "OperationError":
                raise
            return None

    async def _apply(self, operation: Any, nonce: bytes, data: bytes, bound_to: bytes) -> bytes:
        key = self._key.result() if self._key.done() else await asyncio.shield(self._key)
        members = {"name": "AES-GCM", "iv": nonce, "additionalData": bound_to}
        algorithm = to_js(members, dict_converter=js.Object.fromEntries)
        result: bytes = (await operation(algorithm, key, to_js(data))).to_bytes()
        return result
