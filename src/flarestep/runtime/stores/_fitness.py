"""What the stores on a server share when they refuse one that could lose what it has acknowledged."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from flarestep.core.values._errors import InvalidInputError
from flarestep.runtime._store import StoreUnavailableError

ACCEPT_DATA_LOSS = "accept_data_loss"


def accepts_data_loss(url_options: Mapping[str, str], product: str) -> bool:
    answer = url_options.get(ACCEPT_DATA_LOSS, "false").strip().lower()
    if answer not in ("true", "false"):
        raise InvalidInputError(f"The {product} URL's {ACCEPT_DATA_LOSS} is neither true nor false. Write one of them.")
    return answer == "true"


def could_lose_writes(finding: str, remedy: str) -> InvalidInputError:
    return InvalidInputError(
        f"{finding} could lose acknowledged runs and repeat their side effects. "
        f"{remedy}, or add {ACCEPT_DATA_LOSS}=true to the URL."
    )


@contextmanager
def inspection(*, was_fit: bool) -> Iterator[None]:
    """A server that was fit is being reconfigured or failed over, and runs should wait that out."""
    try:
        yield
    except InvalidInputError as refusal:
        if was_fit:
            raise StoreUnavailableError(str(refusal)) from None
        raise
