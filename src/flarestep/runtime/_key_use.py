"""A store's note of the keys that have written to it, by which a process without any knows to keep out."""

import copy
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from flarestep.core.sharing._cell import Cell, Request
from flarestep.core.values._durations import MINUTE, SECOND
from flarestep.core.values._sealed import KEYS_VARIABLE, SealedError
from flarestep.runtime._store import Store

if TYPE_CHECKING:
    from flarestep.core.sealing._keyring import Keyring

_CELL = "encryption/keys"
_NOTED_EVERY = MINUTE
_ASKED_EVERY = 10 * SECOND


class _NoteUse(Request[None], kind="encryption.use"):
    key_id: str

    def decide(self, cell: Cell) -> None:
        cell.state[self.key_id] = cell.now


class _LastUses(Request[dict[str, int]], kind="encryption.uses", writes=False):
    def decide(self, cell: Cell) -> dict[str, int]:
        return dict(cell.state)


@runtime_checkable
class _Cells(Protocol):
    def ask(self, key: str, request: Request[Any], /) -> Awaitable[Any]: ...


class KeyUse:
    """A process that is about to write asks it first. It goes to the store only now and then."""

    def __init__(self, store: Store, keys: "Keyring | None") -> None:
        self._store, self._has_keys, self._writing_key = store, keys is not None, keys.writing if keys else None
        self._known_until = 0
        self.is_locked_out = False
        """The store is encrypted, and this process has no keys."""

    def within_transaction(self) -> "KeyUse":
        """One that writes no note, which on SQLite would wait for the application's own lock."""
        if self._writing_key is None:
            return self
        silent = copy.copy(self)
        silent._writing_key = None
        return silent

    @property
    def is_stale(self) -> bool:
        return self._store.now() >= self._known_until

    async def renew(self, writer: object = None) -> None:
        """The `writer` reads the note if it can, since it may hold a lock that the store would wait for."""
        now = self._store.now()
        if self._writing_key is not None:
            await self._store.ask(_CELL, _NoteUse(self._writing_key))
        elif not self._has_keys:
            cells: _Cells = writer if isinstance(writer, _Cells) else self._store
            self.is_locked_out = bool(await cells.ask(_CELL, _LastUses()))
        self._known_until = now + (_NOTED_EVERY if self._has_keys else _ASKED_EVERY)

    async def check(self, writer: object = None) -> None:
        if self.is_stale:
            await self.renew(writer)
        if self.is_locked_out:
            raise SealedError(
                f"The store is encrypted, and this process has no key, so it has written nothing. Set {KEYS_VARIABLE}.",
                "",
            )

    async def in_use_until(self) -> dict[str, int]:
        """By key id. A process goes on writing until its next note, and that may be late."""
        return {key: at + 2 * _NOTED_EVERY for key, at in (await self._store.ask(_CELL, _LastUses())).items()}

    async def keys_of_unread_events(self, run_id: str) -> list[str]:
        """A store does not show those events, so any key counts that has been in use since the run was created."""
        has_unread = any(not each.startswith("@") for each in await self._store.buffered_types(run_id))
        if not has_unread or (run := await self._store.read(run_id)) is None:
            return []
        return [key for key, until in (await self.in_use_until()).items() if until > run.created_at]
