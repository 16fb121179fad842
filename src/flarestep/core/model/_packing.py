"""Large step records go to Cloudflare compressed: `{"v":1,"deflate":"<base64>"}`.

The engine copies and logs a record several times, which costs more than compressing it, and storage is billed.
"""

import binascii
import zlib

from flarestep.core.values._formats import PACKING_FORMAT

_HEAD = f'{{"v":{PACKING_FORMAT},"deflate":"'
_SEALED_HEAD = '{"sealed":"'  # as JSON, since that is how a client tells a whole output from one that is cut short
SHORTEST_PACKED = 16_384  # smaller records stay readable in Cloudflare's dashboard
_SAMPLE = 4096


def pack(record: str) -> str:
    if len(record) < SHORTEST_PACKED:
        return record
    raw = record.encode()
    middle = len(raw) // 2
    if len(zlib.compress(raw[middle : middle + _SAMPLE], 1)) > _SAMPLE // 2:  # not worth the time
        return record
    packed = binascii.b2a_base64(zlib.compress(raw, 1), newline=False)
    return f'{_HEAD}{packed.decode()}"}}' if len(packed) + 64 < len(raw) else record


def pack_sealed(sealed: str) -> str:
    return f'{_SEALED_HEAD}{sealed}"}}'


def unpack(text: str) -> str:
    """Text that is not a whole packed record is returned as it is, for `read_record` to refuse."""
    if not text.startswith(_HEAD):
        return text[len(_SEALED_HEAD) : -2] if text.startswith(_SEALED_HEAD) else text
    try:
        return zlib.decompress(binascii.a2b_base64(text[len(_HEAD) : -2])).decode()
    except (ValueError, zlib.error):
        return text
