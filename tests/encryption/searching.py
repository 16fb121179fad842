"""Looks for text in stored bytes as a thief would: as it is, in UTF-16, in base64, and deflated."""

import binascii
import re
import zlib
from contextlib import suppress

_BASE64 = re.compile(rb"[A-Za-z0-9+/]{20,}")
_DEFLATED = re.compile(rb"\x78[\x01\x5e\x9c\xda]")


def readings_of(data, depth=2):
    yield data
    if not depth:
        return
    for text in set(_BASE64.findall(data)):
        for start in range(4):
            whole = text[start : start + (len(text) - start) // 4 * 4]
            yield from readings_of(binascii.a2b_base64(whole), depth - 1)
    for found in _DEFLATED.finditer(data):
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(memoryview(data)[found.start() : found.start() + 8192])


def found_in(pieces, secrets):
    """The names of the secrets that can be read in some piece."""
    haystack = b"\n".join(reading for piece in pieces for reading in readings_of(piece))
    return {name for name, text in secrets.items() if text.encode() in haystack or text.encode("utf-16-le") in haystack}


def files_in(*places):
    """Each one's name and contents."""
    for place in places:
        for path in [place] if place.is_file() else place.rglob("*"):
            yield path.name.encode()
            with suppress(FileNotFoundError):
                yield path.read_bytes() if path.is_file() else b""
