"""Whether a Worker that is meant to encrypt will have its keys."""

import os
import re
import shlex
from collections.abc import Iterator

from flarestep.cli.project._finding import Finding
from flarestep.cli.project._wrangler import Config
from flarestep.cloudflare._platform import platform
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._sealed import KEYS_VARIABLE

_LINE = re.compile(rf"^[ \t]*(?:export[ \t]+)?{KEYS_VARIABLE}[ \t]*=([^#\r\n]*)", re.MULTILINE)


def check_keys(config: Config) -> Iterator[Finding]:
    required, local = config.settings.secrets.required, _local_keys(config)
    environment = ["--env", config.environment] if config.environment else []
    put = shlex.join(["wrangler", "secret", "put", KEYS_VARIABLE, *environment])
    if KEYS_VARIABLE in config.settings.vars:
        message = f"{KEYS_VARIABLE} is under vars, where anyone who reads the file has the keys. Remove it, and run:"
        yield Finding("error", message, put)
    elif KEYS_VARIABLE not in required and (local is not None or KEYS_VARIABLE in os.environ):
        message = f"{KEYS_VARIABLE} is set here, but a Worker that is deployed without it would store data in clear."
        yield Finding("warning", f"{message} Set:", config.write({"secrets": {"required": [*required, KEYS_VARIABLE]}}))
    elif KEYS_VARIABLE in required and local is None and KEYS_VARIABLE not in os.environ:
        message = f"{KEYS_VARIABLE} is missing from .dev.vars, so `wrangler dev` stores data in clear. Run:"
        yield Finding("note", message, f'echo "{KEYS_VARIABLE}=$(flarestep keys new)" >> .dev.vars')
    if local is not None:
        try:
            Keyring(local, platform.cipher)
        except InvalidInputError as error:
            yield Finding("error", f"The keys in .dev.vars cannot be used. {error}")


def _local_keys(config: Config) -> str | None:
    names = [f".dev.vars.{config.environment}"] * bool(config.environment) + [".dev.vars"]
    file = next((path for name in names if (path := config.path.with_name(name)).is_file()), None)
    found = _LINE.findall(file.read_text(encoding="utf-8-sig", errors="replace")) if file else []
    return found[-1] if found else None
