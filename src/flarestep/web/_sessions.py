"""Proof of having signed in. It is signed and not stored, so it holds across restarts and processes."""

import hashlib
import hmac
import secrets

from starlette.requests import Request

from flarestep.core.values._durations import HOUR, wall_clock
from flarestep.core.values._names import digest
from flarestep.protocol._endpoint import tokens_match

SESSION_MILLIS = 12 * HOUR


class Sessions:
    def __init__(self, token: str) -> None:
        # Stretched, so that a stolen cookie is a poor means of guessing the token.
        self._key = hashlib.pbkdf2_hmac("sha256", token.encode(errors="replace"), b"flarestep inspector", 100_000)

    def begin(self, earlier: str) -> str:
        """A browser that signs in again keeps its name, so that the forms in its other tabs still count."""
        name = _name_in(earlier) if self.is_live(earlier) else secrets.token_hex(16)
        claim = f"{wall_clock() + SESSION_MILLIS}-{name}"
        return f"{claim}.{self._sign('session', claim)}"

    def is_live(self, session: str) -> bool:
        claim, _, signature = session.partition(".")
        return tokens_match(signature, self._sign("session", claim)) and int(claim.partition("-")[0]) > wall_clock()

    def form_key(self, session: str) -> str:
        """What each form carries, to show that it came from one of this session's pages."""
        return self._sign("form", _name_in(session))

    def _sign(self, purpose: str, text: str) -> str:
        return hmac.digest(self._key, f"{purpose}:{text}".encode(errors="replace"), "sha256").hex()


def _name_in(session: str) -> str:
    return session.partition(".")[0].partition("-")[2]


def cookie_name(request: Request) -> str:
    # Browsers share cookies among a host's ports, so two inspectors would otherwise sign each other out.
    return f"flarestep-{digest(request.headers.get('host', ''))[:8]}"


def is_from_another_origin(request: Request) -> bool:
    """SameSite is not enough: to a browser, every port of localhost is the same site."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
