"""Stores by URL."""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

from flarestep.client._urls import POSTGRES_SCHEME
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.runtime._store import Store
from flarestep.runtime.stores.sql.sqlite._store import SQLiteStore

if TYPE_CHECKING:
    from flarestep.runtime.stores.sql.postgres._store import PostgresStore

# A `memory://` store lasts as long as something in the process has it open, so a client and a runtime can share one.
_in_memory: dict[tuple[str, str], SQLiteStore] = {}
_users: Counter[tuple[str, str]] = Counter()
_lock = threading.Lock()


class OpenStore(NamedTuple):
    store: Store
    release: Callable[[], None]
    """Closes the store, unless it is the caller's own or still shared."""


def open_store(target: Store | str | os.PathLike[str], namespace: str | None = None) -> OpenStore:
    if isinstance(target, os.PathLike):
        return _owned(SQLiteStore(target, namespace=namespace or "default"))
    if not isinstance(target, str):
        if namespace is not None or not isinstance(target, Store):
            raise InvalidInputError("Pass a URL, or a store such as SQLiteStore(path, namespace=...) on its own.")
        return OpenStore(target, lambda: None)
    location, _, query = target.strip().partition("?")
    scheme, _, rest = location.partition(":")
    options = dict(parse_qsl(query))
    namespace = namespace or options.get("namespace") or "default"
    options.pop("namespace", None)
    match scheme.lower():
        case "redis" | "rediss":
            from flarestep.runtime.stores.redis._redis import RedisStore

            url = f"{scheme.lower()}:{rest}" + (f"?{urlencode(options)}" if options else "")
            return _owned(RedisStore(url, namespace=namespace))
        case name if POSTGRES_SCHEME.fullmatch(name):
            return _owned(postgres_store()(re.sub(r"(?<=[?&])namespace=[^&]*", "", target), namespace=namespace))
        case "sqlite" | "memory" if options:
            raise InvalidInputError(f"The URL option {show(next(iter(options)))} is unknown. Only namespace= applies.")
        case "sqlite":
            return _owned(SQLiteStore(sqlite_path(location), namespace=namespace))
        case "memory":
            return _share_memory((rest.strip("/"), namespace))
    raise InvalidInputError(
        "That is not a store's URL. Use sqlite:///file, postgresql://host/database, redis://host:port/db or memory://."
    )


def postgres_store() -> "type[PostgresStore]":
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise InvalidInputError(
            "A Postgres store needs psycopg. Install flarestep with its `postgres` extra."
        ) from None
    from flarestep.runtime.stores.sql.postgres._store import PostgresStore

    return PostgresStore


def _owned(store: Store) -> OpenStore:
    return OpenStore(store, store.close)


def sqlite_path(url: str) -> str:
    rest = url.partition("?")[0].partition(":")[2]
    path = unquote(rest.removeprefix("///"))
    if not path or "\0" in path or (rest.startswith("//") and not rest.startswith("///")):
        raise InvalidInputError(
            f"sqlite:{rest[:80]} names no file. Write sqlite:///runs.db for a relative path, "
            "or sqlite:////var/lib/runs.db for an absolute one."
        )
    return path


def _share_memory(key: tuple[str, str]) -> OpenStore:
    def release() -> None:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _in_memory.pop(key).close()

    with _lock:
        if key not in _in_memory:
            _in_memory[key] = SQLiteStore(namespace=key[1])
        _users[key] += 1
        return OpenStore(_in_memory[key], release)
