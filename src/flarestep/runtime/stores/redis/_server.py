"""How to reach a Redis server, and what its errors mean."""

import logging
import re
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from flarestep.core.values._errors import InvalidInputError, WorkflowError
from flarestep.runtime._store import StoreUnavailableError
from flarestep.runtime.stores._fitness import ACCEPT_DATA_LOSS, accepts_data_loss, inspection
from flarestep.runtime.stores.redis._fitness import SETTINGS, inspect, read_info
from flarestep.runtime.stores.redis._scripts import REDIS_FORMAT, scripts

_MOST_REDIRECTS = 5
_TIMEOUT_SECONDS = 10.0
_logger = logging.getLogger("flarestep.store")


class Server:
    """The one place that imports redis-py.

    Connections are made with a client's settings but outside its pool, so that an application that has used up its pool
    cannot keep a lease from being renewed.
    """

    def __init__(self, url_or_client: object, key: str, *, accept_data_loss: bool) -> None:
        """In a cluster, the server is the node that has `key`."""
        try:
            import hiredis
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise InvalidInputError(
                "A Redis store needs the redis and hiredis packages. Install flarestep with its `redis` extra."
            ) from None
        # redis-py's packer wraps this one, and takes eight times as long over a call that records a step.
        self.pack: Callable[..., bytes] = hiredis.pack_command
        self._key, self.accepts_data_loss = key, accept_data_loss
        self._errors = redis.exceptions
        self.failures = (redis.RedisError, OSError)
        self.refusal = redis.ResponseError
        self.no_script = redis.exceptions.NoScriptError
        if isinstance(url_or_client, redis.Redis):
            self._pool = url_or_client.connection_pool
        elif isinstance(url_or_client, str):
            self._pool = _pool_for(url_or_client, redis.ConnectionPool)
            self.accepts_data_loss |= accepts_data_loss(dict(parse_qsl(urlsplit(url_or_client).query)), "Redis")
        else:
            kind = type(url_or_client)
            raise InvalidInputError(
                f"A Redis store cannot use a {kind.__module__}.{kind.__qualname__}. Pass a URL or a synchronous "
                "redis.Redis; the store keeps its waiting off the event loop by itself."
            )
        given = self._pool.connection_kwargs
        # Maintenance notifications need RESP3, and act on the pool that they came from.
        kept = {name: value for name, value in given.items() if not name.startswith(("maint", "orig_"))}
        self._settings: dict[str, Any] = kept | {
            "protocol": 2,
            "decode_responses": True,
            "encoding": "utf-8",
            "encoding_errors": "strict",
            "health_check_interval": 0,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": given.get("socket_timeout") or _TIMEOUT_SECONDS,
            "socket_connect_timeout": given.get("socket_connect_timeout") or _TIMEOUT_SECONDS,
        }
        place = given.get("path") or getattr(self._pool, "service_name", None)
        self.address = f"{place or given.get('host', 'localhost') + ':' + str(given.get('port', 6379))}"
        self.address += f"/{given.get('db', 0)}"
        self._has_answered = False

    def new_connection(self, **node: Any) -> Any:
        """A redis-py connection that is not yet connected."""
        return self._pool.connection_class(**self._settings | node)

    def connect(self) -> Any:
        """A connection to a server that has just been inspected, and has the scripts."""
        connection = self.new_connection()
        try:
            for _ in range(_MOST_REDIRECTS):
                connection.connect()  # not left to the first command, which would bypass Sentinel
                info = read_info(self.ask(connection, "INFO"))
                if info.get("cluster_enabled") == "0" or not (node := self._find_owner(connection)):
                    break
                connection.disconnect()
                connection = self.new_connection(**node)
            _discard_unsent_on_close(connection)
            words = self.ask(connection, "CONFIG", "GET", *SETTINGS) or ()
            config = dict(zip(words[::2], words[1::2], strict=True))
            with inspection(was_fit=self._has_answered):
                unseen = inspect(self.address, info, config, accept_data_loss=self.accepts_data_loss)
            self.load_scripts(connection)
        except BaseException:
            connection.disconnect()
            raise
        if unseen and not self._has_answered:
            _logger.warning(
                "Redis at %s does not show whether it has %s. Check that it keeps every acknowledged write.",
                self.address,
                ", ".join(unseen),
            )
        self._has_answered = True
        return connection

    def ask(self, connection: Any, *words: str) -> Any:
        """None if the server will not say, as a managed one may not."""
        connection.send_command(*words)
        return self.read_unless_refused(connection)

    def read_unless_refused(self, connection: Any) -> Any:
        with suppress(self.refusal):
            return connection.read_response()
        return None

    def _find_owner(self, connection: Any) -> dict[str, Any] | None:
        """The node that a cluster redirects to, if it does."""
        connection.send_command("EXISTS", self._key)
        try:
            connection.read_response()
        except self.refusal as error:
            if not self._is_redirect(error):
                raise
            host, _, port = str(error).split()[-1].rpartition(":")
            return {"host": host or connection.host, "port": int(port)}
        return None

    def _is_redirect(self, error: Exception) -> bool:
        # ASK is not followed: while a slot moves its keys are on two nodes, and a script needs them all.
        return isinstance(error, self._errors.MovedError) or str(error).startswith("MOVED ")  # the latter in redis-py 5

    def is_wrong_node(self, error: Exception) -> bool:
        """Whether a new connection may lead to the right one, as after a failover."""
        return isinstance(error, self._errors.ReadOnlyError) or self._is_redirect(error)

    def load_scripts(self, connection: Any) -> None:
        connection.send_packed_command([self.pack(("SCRIPT", "LOAD", script.source)) for script in scripts().values()])
        for _ in scripts():
            connection.read_response()

    def translate(self, error: Exception) -> WorkflowError:
        """Our error for one of redis-py's. It is not chained, since a server may quote a password back."""
        text = str(error).rstrip(".")
        if password := self._settings.get("password"):
            text = text.replace(password if isinstance(password, str) else password.decode(errors="replace"), "***")
        if found := re.match(r"FORMAT (\S+)", text):
            return InvalidInputError(
                f"The store in Redis at {self.address} is in format {found[1]}, and this flarestep reads format "
                f"{REDIS_FORMAT}. Upgrade flarestep."
            )
        if isinstance(error, self._errors.AuthenticationError | self._errors.NoPermissionError):
            message = f"Redis at {self.address} refused access: {text}. Check the user, its password and its ACL."
            # Credentials that have worked are being rotated, and runs should wait that out.
            return StoreUnavailableError(message) if self._has_answered else InvalidInputError(message)
        remedy = "Check that it is running, reachable and writable."
        if isinstance(error, self._errors.AskError) or text.startswith(("ASK ", "MOVED ")):
            text = f"its cluster is moving the namespace to another node ({text})"
            remedy = "Try again when the slot has moved."
        if text.startswith("NOREPLICAS"):
            remedy = "Bring back a replica, since a failover could lose what is written without one."
        if isinstance(error, self._errors.OutOfMemoryError):
            remedy = "Raise maxmemory, or keep finished runs for less time."
        return StoreUnavailableError(f"Redis at {self.address} is unavailable: {text}. {remedy}")


def _discard_unsent_on_close(connection: Any) -> None:
    """Otherwise the kernel goes on sending a call that timed out, and it could land on top of a later one."""
    with suppress(AttributeError, OSError):  # redis-py has no public way to its socket
        connection._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _pool_for(url: str, pool_class: Any) -> Any:
    try:
        parts = urlsplit(url)
        # An '@' after the host means that a password was cut short, and its start would be taken for an address.
        if "@" not in parts.path + parts.query + parts.fragment:
            pool = pool_class.from_url(url)
            pool.connection_kwargs.pop(ACCEPT_DATA_LOSS, None)
            pool.connection_class(**pool.connection_kwargs)  # refuses options that it does not know
            return pool
    except (ValueError, TypeError):
        pass
    raise InvalidInputError(
        "The Redis URL, which is not shown as it may hold a password, cannot be read. Write redis://USER:PASSWORD@HOST:"
        "PORT/DB or rediss://... with redis-py's options, and percent-encode the password."
    )
