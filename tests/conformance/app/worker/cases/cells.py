"""Requests that put every part of a cell to use, and a run that listens for what a cell sends."""

from typing import Any

from cases.journal import note
from flarestep import Context, InvalidInputError, workflow
from flarestep.core.model._envelope import RunAddress, make_envelope
from flarestep.core.model._keys import StepKey
from flarestep.core.ports import Event
from flarestep.core.sharing._cell import Cell, Request, sortable


class Do(Request[list[Any]], kind="test.do"):
    """Each call is the name of a method of the cell, its arguments, and its options."""

    calls: list[tuple[str, list[Any], dict[str, Any]]]

    def decide(self, cell: Cell) -> list[Any]:
        results = [getattr(_Actions(cell), name)(*args, **options) for name, args, options in self.calls]
        return [[list(item) for item in result] if isinstance(result, list) else result for result in results]


class _Actions:
    def __init__(self, cell):
        self.cell = cell

    def __getattr__(self, name):
        return getattr(self.cell, name)

    def state(self, **changes):
        self.cell.state.update(changes)
        return dict(self.cell.state)

    def refuse(self):
        raise InvalidInputError("The test refuses this.")

    def alarm_in(self, millis, label, name=""):
        self.cell.set_alarm(self.cell.now + millis, Append(label), name)

    def expire_in(self, millis):
        self.cell.expire_at(None if millis is None else self.cell.now + millis)

    def fate_of(self, run):
        return str(self.cell.fate_of(RunAddress(*run)))

    def watch(self, run, every=100):
        self.cell.watch(RunAddress(*run), NoteFate(RunAddress(*run)), every=every)

    def unwatch(self, run):
        self.cell.unwatch(RunAddress(*run))

    def belong_to(self, run):
        self.cell.belong_to(RunAddress(*run))

    def send(self, run, json, id):
        self.cell.send(RunAddress(*run), "letter", Event(id, json))

    def start(self, id, json, workflow="cells/listener"):
        self.cell.start(envelope := make_envelope(workflow, json, self.cell.now, id=id))
        return envelope.id


class Append(Request[int], kind="test.append"):
    label: str

    def decide(self, cell: Cell) -> int:
        cell.state["count"] = count = cell.state.get("count", 0) + 1
        cell.put(f"log/{sortable(count)}", self.label)
        return count


class NoteFate(Request[None], kind="test.note-fate"):
    run: RunAddress

    def decide(self, cell: Cell) -> None:
        Append(cell.fate_of(self.run)).decide(cell)


class ReadLog(Request[list[str] | None], kind="test.read-log", writes=False):
    at_least: int = 0

    def decide(self, cell: Cell) -> list[str] | None:
        labels = [item.value for item in cell.first(1000, "log/")]
        return labels if len(labels) >= self.at_least else None


@workflow("cells/listener")
async def listener(ctx: Context, count: int) -> list[Any]:
    letters = [await ctx.wait_for_event("letter", timeout="1h") for _ in range(count)]
    if "fail" in letters:
        raise ValueError("It was told to.")
    return letters


@workflow("second/cells-listener")
async def second_listener(ctx: Context) -> Any:
    return await ctx.wait_for_event("letter", timeout="1h")


async def release(*_) -> None:
    await note("undo")


@workflow("cells/asker")
async def asker(ctx: Context, key: str) -> int:
    replay = ctx._scope.replay

    await ctx.step("reserve", note, "reserve", undo=release)
    coordinator = await replay.coordinator_for(StepKey("step", "", "append"), "This test")

    async def append() -> int:
        return await coordinator.ask(key, Append("from a run"), by=replay.journal.engine)

    return await ctx.step("append", append)
