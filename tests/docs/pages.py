"""The manual's pages, and the environment in which their examples run."""

import os
import re
from pathlib import Path

from scripts.environment import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w/]+\.py)\b")


def blocks_of(page: Path, language: str) -> list[str]:
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def is_walkthrough(page: Path) -> bool:
    """A reference page may show a terminal too, but is not meant to be followed from top to bottom."""
    return (page.stem == "tutorial" or page.parent.name == "how-to") and bool(blocks_of(page, "console"))


def name_of(page: Path) -> str:
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def environment() -> dict[str, str]:
    """It has only the pytest plugins that a new project has, which also halves the time that pytest takes to start."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FLARESTEP_", "PYTEST_"))}
    return inherited | {
        "CLOUDFLARE_ACCOUNT_ID": "example",
        "CLOUDFLARE_API_TOKEN": "example-token",
        "CLOUDFLARE_API_BASE_URL": "http://127.0.0.1/never-called",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "flarestep.testing._plugin,pytest_asyncio.plugin",
    }
