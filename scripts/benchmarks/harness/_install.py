"""Gets the peers and their servers, none of which the project's own environment holds."""

import sys
from pathlib import Path

from scripts.benchmarks.harness._processes import output_of
from scripts.environment import cached_folder, run_uv

PEER_PACKAGES = ["dbos==3.9.0", "restate-sdk[serve]==1.5.5", "absurd-sdk==0.5.1", "absurdctl==0.5.1"]
RESTATE_SERVER = "@restatedev/restate-server@1.8.1"


def peers_python() -> Path:
    """The running interpreter, in an environment that has the peers."""
    packages = [*PEER_PACKAGES, "psycopg[binary]", "pydantic"]

    def install(folder: Path) -> None:
        run_uv("venv", "--relocatable", "--python", sys.executable, folder)
        run_uv("pip", "install", "--compile-bytecode", "--python", folder, *packages)

    return cached_folder("peers", [*packages, sys.version], install) / "bin/python"


def restate_server() -> Path:
    def install(folder: Path) -> None:
        # The only script among these packages reports the install to its makers.
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
        output_of("npm", "install", "--prefix", folder, *options, RESTATE_SERVER)

    folder = cached_folder("restate", [RESTATE_SERVER], install)
    (server,) = folder.glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    server.chmod(0o755)
    return server
