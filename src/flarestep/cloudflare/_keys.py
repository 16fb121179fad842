from functools import lru_cache
from typing import TYPE_CHECKING, Any

from flarestep.cloudflare._platform import platform
from flarestep.core.values._sealed import KEYS_VARIABLE

if TYPE_CHECKING:
    from flarestep.core.sealing._keyring import Keyring

NO_SECRETS = object()
"""The `env` of an adapter that passes on what others have sealed."""


def worker_keys(env: Any) -> "Keyring | None":
    text = getattr(env, KEYS_VARIABLE, None)
    return None if text is None else _read(text)


@lru_cache(maxsize=2)
def _read(text: str) -> "Keyring":
    from flarestep.core.sealing._keyring import Keyring

    return Keyring(text, platform.cipher)
