"""The ways to hand the package to a user, and an environment that has nothing else."""

import subprocess
import sys
from pathlib import Path

from scripts.clone import copy_checkout
from scripts.environment import run_uv

__all__ = ["built_wheel", "git_url", "install"]


def built_wheel(folder: Path) -> str:
    copy_checkout(folder)
    run_uv("build", "--python", sys.executable, folder)  # By way of the sdist, so that is checked too.
    [wheel] = folder.glob("dist/*.whl")
    return wheel.as_uri()


def git_url(folder: Path) -> str:
    copy_checkout(folder)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Snapshot"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


def install(venv: Path, source: str, extra: str = "") -> Path:
    """Return the new environment's Python."""
    run_uv("venv", "--python", sys.executable, venv)
    run_uv("pip", "install", "--python", venv, f"flarestep[{extra}] @ {source}")
    return venv / "bin/python"
