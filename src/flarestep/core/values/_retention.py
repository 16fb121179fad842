"""How long a workflow's finished runs are kept."""

from typing import NamedTuple

from flarestep.core.values._durations import CENTURY, HOUR, Duration, to_millis

SHORTEST_ON_CLOUDFLARE = HOUR
"""Alerts and the coordinator learn of a run's end by looking, and need the time for that."""


class OwnRetention(NamedTuple):
    """In milliseconds. What is None is left to the backend."""

    usual: int | None = None
    failed: int | None = None

    def of_failed(self, backends: int) -> int:
        """A short `retention` is meant for runs that went well, and must not take the dead letters with it."""
        return max(backends, self.usual or 0) if self.failed is None else self.failed

    @property
    def shortest(self) -> int:
        return min(span for span in self if span is not None)

    @property
    def shortest_on_cloudflare(self) -> int:
        return max(self.shortest, SHORTEST_ON_CLOUDFLARE)


def read_retention(retention: Duration | None, dead_letter_retention: Duration | None) -> OwnRetention | None:
    spans = {"retention": retention, "dead_letter_retention": dead_letter_retention}
    own = OwnRetention(
        *[None if span is None else to_millis(span, name, longest=CENTURY) for name, span in spans.items()]
    )
    return None if own == OwnRetention() else own
