"""Gets a real redis-server for the tests."""

import shutil
import subprocess
import sys
from pathlib import Path

from scripts.environment import ROOT
from scripts.programs.debian import can_use_apt, install_from_debian

__all__ = ["ensure_redis_server"]


def ensure_redis_server() -> None:
    """Unless redis-server is on PATH, install it and link it beside the running Python. No service is started."""
    if shutil.which("redis-server"):
        return
    if can_use_apt():
        # Debian's redis-server package adds only a system service and a link to this binary from redis-tools, which
        # chooses its role by the name that it is run under.
        install_from_debian("redis-tools")
        server = Path("/usr/bin/redis-check-rdb")
    elif shutil.which("micromamba"):
        server = _install_from_conda_forge()
    else:
        sys.exit(
            "The tests need redis-server on PATH. Install it, for example with `sudo apt-get install redis-server` "
            "or `brew install redis`, and run this again."
        )
    link = Path(sys.executable).with_name("redis-server")
    link.unlink(missing_ok=True)
    link.symlink_to(server)


def _install_from_conda_forge() -> Path:
    prefix = ROOT / ".work/redis"
    options = ["--yes", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", *options, "redis-server"], check=True)
    return prefix / "bin/redis-server"
