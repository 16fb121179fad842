"""A user's name for a step or a workflow may hold an id. Each series costs memory for good, so they are capped."""

from collections.abc import Iterable

OTHER = "(other)"
MAX_UNKNOWN_WORKFLOWS = 100
MAX_STEPS = 50
"""Of one workflow."""
MAX_LIMITS = 100


class Labels:
    """The first names to be seen keep their own label, and all later ones share one."""

    def __init__(self, room: int, known: Iterable[str] = ()) -> None:
        self._seen = set(known)
        self._most = len(self._seen) + room

    def of(self, name: str) -> str:
        if name not in self._seen:
            if len(self._seen) >= self._most:
                return OTHER
            self._seen.add(name)
        return name
