"""The backend that `--url` names."""

import os
import shlex
from pathlib import Path

from flarestep.cli._inputs import read_file
from flarestep.cli._secrets import mask_url
from flarestep.client._sync import Client
from flarestep.client._urls import POSTGRES_SCHEME
from flarestep.core.values._errors import InvalidInputError, NotFoundError, unsupported
from flarestep.runtime._open import sqlite_path


class Backend:
    def __init__(self, given: str | None) -> None:
        self.given = (given or "").strip()
        self.url = read_file(self.given[1:]).strip() if self.given.startswith("@") else self.given
        if not self.url:
            raise InvalidInputError(
                "No backend is named. Pass --url or set FLARESTEP_URL: sqlite:///runs.db for a local file, "
                "or your Worker's https:// address."
            )
        self.scheme = self.url.partition(":")[0].lower()
        self.is_postgres = POSTGRES_SCHEME.fullmatch(self.scheme) is not None
        self.needs_a_worker = self.scheme in ("sqlite", "redis", "rediss") or self.is_postgres

    def __str__(self) -> str:
        return mask_url(self.url)

    def self_hosted(self, command: str) -> str:
        """The URL, for a command that executes runs."""
        if self.scheme in ("http", "https", "cloudflare"):
            raise unsupported(
                f"`flarestep {command}` executes runs here, so it needs a sqlite:, postgresql: or redis: URL. The "
                f"backend behind this {self.scheme}: URL executes its own: use `flarestep dispatch --wait`."
            )
        return self.url

    def lasting(self) -> str:
        """The URL, for a command that shares runs with other processes."""
        if self.scheme == "memory":
            raise unsupported("A memory:// store ends with this command, and its runs too. Use sqlite:///runs.db.")
        return self.url

    def existing(self) -> str:
        """The URL, for runs that exist. A mistyped path must not leave an empty database that looks like no runs."""
        if self.scheme == "sqlite":
            path = Path(sqlite_path(self.url)).expanduser().absolute()
            if not path.exists():
                raise NotFoundError(f"There is no database at {path}. Check the URL, or dispatch a first run.")
        return self.lasting()

    def connect(self) -> Client:
        return Client(self.existing())

    def command(self, *words: str) -> str:
        """A command line to copy, for this backend."""
        is_implied = self.given == os.environ.get("FLARESTEP_URL", "").strip()
        url, end = [] if is_implied else ["--url", mask_url(self.given)], (*words, "--").index("--")
        return shlex.join(["flarestep", *words[:end], *url, *words[end:]])
