"""Cloudflare takes an instance's retention when the instance is created, and at no later time."""

from flarestep.core.model._envelope import Envelope
from flarestep.core.replay._current import CURRENT, CurrentStep
from flarestep.core.values._durations import DAY
from flarestep.core.values._retention import SHORTEST_ON_CLOUDFLARE, OwnRetention

LONGEST = 30 * DAY
_PAID_DEFAULT = 7 * DAY


def spans_of(own: OwnRetention, *, may_shorten: bool = True) -> OwnRetention:
    """What Cloudflare is asked for. Its own default is not known here, so only what is surely longer counts as such."""
    failed = own.of_failed(_PAID_DEFAULT)
    asked = (own.usual, None if own.failed is None and failed == _PAID_DEFAULT else failed)
    least = 0 if may_shorten else _PAID_DEFAULT
    return OwnRetention(
        *[None if span is None or span < least else max(span, SHORTEST_ON_CLOUDFLARE) for span in asked]
    )


def spans_for(envelope: Envelope) -> OwnRetention:
    """A run that another has started is that one's only proof of having done so, after a crash or a restart."""
    is_started_by_a_run = envelope.parent is not None or isinstance(CURRENT.get(), CurrentStep)
    return spans_of(envelope.retention or OwnRetention(), may_shorten=not is_started_by_a_run)
