import dataclasses
from typing import Any, TypeVar, cast

from flarestep.core.ports import Engine
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import Seal
from flarestep.core.sharing._cell import Request
from flarestep.core.sharing._port import Coordinator
from flarestep.core.sharing._stream import Append, Read

Reply = TypeVar("Reply")

_PLACE = "item"  # its number is given by the cell, which has no key


class SealedStreams:
    """A coordinator whose streams hold only ciphertext."""

    def __init__(self, coordinator: Coordinator, keys: Keyring) -> None:
        self._coordinator, self._keys = coordinator, keys

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coordinator, name)

    async def ask(
        self, key: str, request: Request[Reply], *, wait_seconds: float = 0, by: Engine | None = None
    ) -> Reply:
        seal = Seal(self._keys, key)
        asked: Request[Any] = request
        if isinstance(asked, Append):
            items = [(mark, await seal.seal_async(text, _PLACE)) for mark, text in asked.items]
            asked = dataclasses.replace(asked, items=items)
        reply = await self._coordinator.ask(key, asked, wait_seconds=wait_seconds, by=by)
        if isinstance(asked, Read) and reply is not None:
            reply = [(number, await seal.open_async(text, _PLACE)) for number, text in reply]
        return cast(Reply, reply)
