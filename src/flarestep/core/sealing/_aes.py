"""The cipher of a host. A Worker has WebCrypto instead."""

from flarestep.core.values._errors import InvalidInputError

try:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
except ImportError:
    raise InvalidInputError(
        "Encryption keys are set, and they need cryptography. Install flarestep with its `encryption` extra."
    ) from None


class HostCipher:
    def __init__(self, key: bytes) -> None:
        self._aes = AESGCM(key)

    def encrypt(self, nonce: bytes, data: bytes, bound_to: bytes, /) -> bytes:
        return self._aes.encrypt(nonce, data, bound_to)

    def decrypt(self, nonce: bytes, data: bytes, bound_to: bytes, /) -> bytes | None:
        try:
            return self._aes.decrypt(nonce, data, bound_to)
        except InvalidTag:
            return None
