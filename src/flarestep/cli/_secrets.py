"""Keeps passwords, tokens and keys out of what the command writes."""

import os
import re
from typing import Any, TextIO

_PASSWORD = re.compile(r"(://[^\s/:]*:)\S*(?=@)|([?&](?:\w*password|token)=)[^\s&'\"]*", re.IGNORECASE)
_TOKEN_VARIABLES = ("FLARESTEP_TOKEN", "CLOUDFLARE_API_TOKEN")
_KEYS_VARIABLE = "FLARESTEP_ENCRYPTION_KEYS"
_SHORTEST_TOKEN = 6  # a shorter one occurs in ordinary words


def mask_url(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


class MaskedStream:
    """Stands in for standard error, so that usage errors, log lines and tracebacks are all covered."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        tokens = [os.environ.get(variable, "").strip() for variable in _TOKEN_VARIABLES]
        tokens += re.findall(r"[\w+/-]+", os.environ.get(_KEYS_VARIABLE, ""))
        self._tokens = [token for token in tokens if len(token) >= _SHORTEST_TOKEN]

    def write(self, text: str) -> int:
        for token in self._tokens:
            text = text.replace(token, "***")
        return self._stream.write(mask_url(text))

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # which would be a way round the mask
            raise AttributeError(name)
        return getattr(self._stream, name)
