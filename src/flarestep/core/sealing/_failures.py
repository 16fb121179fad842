"""A sealed failure shows its type and its step, which are names, and nothing else."""

import dataclasses

from flarestep.core.model._failure import Failure
from flarestep.core.values._json import loads
from flarestep.core.values._sealed import is_sealed


def place_of(failure: Failure) -> str:
    return f"error {failure.type} {failure.step or ''}"


def with_text(failure: Failure, text: str) -> Failure:
    """`text` is the failure's JSON as it came from sealing it, or from opening it."""
    if is_sealed(text):
        return dataclasses.replace(failure.outline(), sealed=text)
    return Failure.from_dict(loads(text))
