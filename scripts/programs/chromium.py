"""Gets a browser for the inspector's tests."""

import os
import shutil
import sys

from scripts.programs.debian import can_use_apt, install_from_debian

__all__ = ["ensure_chromium", "find_chromium"]

_HEADLESS = "chromium-headless-shell"  # the same engine, with no browser around it to start for each test
_USUAL_NAMES = [_HEADLESS, "chromium", "chromium-browser", "google-chrome"]


def find_chromium() -> str | None:
    """The program that the CHROMIUM variable names, or else one of the usual names on PATH."""
    names = [chosen] if (chosen := os.environ.get("CHROMIUM")) else _USUAL_NAMES
    return next(filter(None, map(shutil.which, names)), None)


def ensure_chromium() -> None:
    if not find_chromium() and can_use_apt():
        install_from_debian(_HEADLESS, "fonts-dejavu-core")
    if not find_chromium():
        sys.exit(
            "The tests need Chromium. Install it, for example with `sudo apt-get install chromium`, "
            "or set CHROMIUM to the path of a Chrome that you have, and run this again."
        )
