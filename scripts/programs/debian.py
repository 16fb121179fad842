"""Installs system packages where that needs no password, as in a container."""

import os
import shutil
import subprocess

__all__ = ["can_use_apt", "install_from_debian"]


def can_use_apt() -> bool:
    return os.geteuid() == 0 and shutil.which("apt-get") is not None


def install_from_debian(*packages: str) -> None:
    unattended = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    subprocess.run(["apt-get", "-qq", "update"], check=True)
    subprocess.run(["apt-get", "-qq", "install", "--no-install-recommends", *packages], env=unattended, check=True)
