"""What the cell of a run's stream decides: numbering, repeats and trimming."""

from __future__ import annotations

from flarestep.core.model._envelope import RunAddress
from flarestep.core.sharing._cell import Cell, Request, sortable
from flarestep.core.sharing._draft import Fate
from flarestep.core.values._durations import DAY
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._json import byte_size
from flarestep.core.values._names import digest

MAX_ITEM_BYTES = 64 * 1024
MAX_ITEMS = 10_000
MAX_BYTES = 4 * 1024 * 1024
_BLOCK_ITEMS, _BLOCK_BYTES = 250, 128 * 1024  # items are trimmed a block at a time, so that none has to be read
_PAGE_ITEMS = 500
_RECENT_BATCHES = 8


def stream_key(run: RunAddress) -> str:
    return f"stream/{digest(*run)}"


def _rank(number: int) -> str:
    return f"item/{sortable(number)}"


class Append(Request[None], kind="stream.append"):
    run: RunAddress
    salt: str
    batch_id: str
    items: list[tuple[str | None, str]]
    """Each one's mark and JSON. Of those that share a mark, only the first is kept."""
    expires: bool = False
    """For a backend that does not say when a run is deleted."""
    look_millis: int = DAY

    def decide(self, cell: Cell) -> None:
        state = cell.state
        if not state:
            state.update(last=0, blocks=[], batches=[], lives=[], restarts=0)
            if self.expires:
                Expire(self.run, self.look_millis).put_off(cell)
            else:
                cell.belong_to(self.run)
        elif "has_ended" in state:
            Expire(self.run, self.look_millis).put_off(cell)
        if self.batch_id in state["batches"]:
            return
        state["batches"] = [*state["batches"], self.batch_id][-_RECENT_BATCHES:]
        marks = self._place_of_marks(cell)
        for mark, text in self.items:
            if mark is not None:
                if cell.get(marks + mark) is not None:
                    continue
                cell.put(marks + mark, "")
            _add(cell, text)

    def _place_of_marks(self, cell: Cell) -> str:
        """Each generation and restart has its own. The one before keeps its marks, since it may still be heard."""
        lives, life = cell.state["lives"], f"mark/{self.salt}.{cell.state['restarts']}/"
        if life not in lives:
            lives.append(life)
            if len(lives) > 2:
                cell.trim(lives.pop(0))
        return life


def _add(cell: Cell, text: str) -> None:
    blocks: list[list[int]] = cell.state["blocks"]  # the first number and the size of each
    cell.state["last"] = number = cell.state["last"] + 1
    if not blocks or number - blocks[-1][0] >= _BLOCK_ITEMS or blocks[-1][1] >= _BLOCK_BYTES:
        blocks.append([number, 0])
    blocks[-1][1] += byte_size(text)
    cell.put(_rank(number), text)
    while number - blocks[0][0] >= MAX_ITEMS or sum(size for _, size in blocks) > MAX_BYTES:
        del blocks[0]
        cell.trim("item/", before=_rank(blocks[0][0]))


class Expire(Request[None], kind="stream.expire"):
    """Clears the stream one to two looks after its run has ended, before Cloudflare frees the id at the third."""

    run: RunAddress
    look_millis: int = DAY

    def decide(self, cell: Cell) -> None:
        if cell.fate_of(self.run) is Fate.LIVE:
            self.put_off(cell)
        elif "has_ended" in cell.state:
            cell.clear()
        else:
            cell.state["has_ended"] = True
            cell.set_alarm(cell.now + self.look_millis, self)

    def put_off(self, cell: Cell) -> None:
        cell.state.pop("has_ended", None)
        cell.cancel_alarm()
        cell.watch(self.run, self, every=self.look_millis)


class CountRestart(Request[None], kind="stream.restart"):
    """A restart keeps the run's salt, so this is what tells its items from a replay's. -1 takes one back."""

    change: int

    def decide(self, cell: Cell) -> None:
        if cell.state:
            cell.state["restarts"] += self.change


class Read(Request[list[tuple[int, str]] | None], kind="stream.read", writes=False):
    after: int

    def decide(self, cell: Cell) -> list[tuple[int, str]] | None:
        if self.after > cell.state.get("last", 0) > 0:
            raise InvalidInputError(
                f'The cursor "{self.after}" is not from this run\'s stream. Read it from the start.'
            )
        if self.after >= cell.state.get("last", 0):
            return None
        items = cell.first(_PAGE_ITEMS, "item/", after=_rank(self.after))
        return [(int(rank.removeprefix("item/")), text) for rank, text in items]
