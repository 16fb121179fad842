"""Cloudflare takes an instance's retention when the instance is created, and at no later time."""

from flarestep.core.model._envelope import Envelope
from flarestep.core.replay._current import CURRENT, CurrentStep
from flarestep.core.values._durations import DAY
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._retention import SHORTEST_ON_CLOUDFLARE, OwnRetention

_LONGEST = 30 * DAY
_PAID_DEFAULT = 7 * DAY


def check_for_cloudflare(workflow: str, own: OwnRetention) -> OwnRetention:
    if (longest := max(span or 0 for span in own)) > _LONGEST:
        raise InvalidInputError(
            f'The workflow "{workflow}" has a retention of {longest / DAY:g} days, and Cloudflare keeps a run for at '
            "most 30 days. Shorten it, and have the workflow store elsewhere what must last longer."
        )
    return own


def _spans_of(own: OwnRetention, *, may_shorten: bool) -> OwnRetention:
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
    own = check_for_cloudflare(envelope.name, envelope.retention or OwnRetention())
    return _spans_of(own, may_shorten=not is_started_by_a_run)
