"""Tells when a stored result would be handed to a call that it was not made for."""

from __future__ import annotations

from typing import NamedTuple

from flarestep.core.model._keys import StepKey
from flarestep.core.model._records import Fingerprint, fingerprint_of
from flarestep.core.replay.journal._blocking import Blocker
from flarestep.core.replay.journal._call import Call, Mark, Weight
from flarestep.core.replay.journal._journal import Journal
from flarestep.core.replay.journal._places import Family, family_of, is_same_call
from flarestep.core.values._fingerprint import changed_argument


class Mismatch(NamedTuple):
    call: Call
    argument: str


class Arguments:
    def __init__(self, journal: Journal, blocker: Blocker, marks: dict[str, Mark]) -> None:
        self._journal, self._blocker, self._marks = journal, blocker, marks
        self.overlooked: dict[Family, Mismatch] = {}
        """Calls that kept their result only because they were alone of their name."""
        self.lent: dict[Fingerprint, Mismatch] = {}
        """Calls that took the record of another function, which may only have been renamed, by its fingerprint."""
        self._by_name: dict[str, set[str]] | None = None

    def compare(self, call: Call, record: str) -> Mismatch | None:
        stored = fingerprint_of(record)
        if stored == call.fingerprint:
            return None
        recorded, asked = Fingerprint.parse(stored), Fingerprint.parse(call.fingerprint)
        if (argument := changed_argument(recorded.arguments, asked.arguments)) is None:
            if call.weight is Weight.EFFECT and recorded.function not in ("", asked.function):
                self.lent[_work_of(stored)] = Mismatch(call, "the function")
            return None
        if call.is_positional or call.key.count > 1 or call.key.renamed(count=2).id in self._marks:
            return Mismatch(call, argument)
        self.overlooked[family_of(call.key)] = Mismatch(call, argument)
        return None

    def shown_up_by(self, call: Call) -> Mismatch | None:
        """An earlier call that kept its result, which this one shows may not be its own."""
        is_repeated = bool(self.overlooked) and (call.key.count > 1 or call.key.first_use().scope != call.key.scope)
        first = self.overlooked.pop(family_of(call.key.first_use()), None) if is_repeated else None
        may_be_owed = bool(self.lent) and call.key.id not in self._marks
        return first or (self.lent.pop(_work_of(call.fingerprint), None) if may_be_owed else None)

    def is_overlooked(self, call: Call) -> bool:
        mismatch = self.overlooked.get(family_of(call.key)) if self.overlooked else None
        return mismatch is not None and mismatch.call is call

    def overlooked_in(self, call: Call) -> Mismatch | None:
        if self.is_overlooked(call):
            return self.overlooked.pop(family_of(call.key))
        stored = next((stored for stored, mismatch in self.lent.items() if mismatch.call is call), None)
        return None if stored is None else self.lent.pop(stored)

    def is_kept(self, call: Call) -> bool:
        """Whether an operator has since said to keep the stored results under its name."""
        assert call.mark is not None
        return any(
            state == "arguments"
            and ruling.kind == "keep"
            and ruling.position > call.mark.position
            and StepKey.from_id(call_id).name == call.key.name
            for (call_id, state), ruling in self._blocker.rulings.items()
        )

    async def matters(self, call: Call) -> bool:
        """A plain step may be edited freely. Only the arguments of a namesake show that the items have shifted."""
        if call.weight is Weight.EFFECT:
            return True
        await self._journal.load_records()
        return bool(Fingerprint.parse(call.fingerprint).arguments) and self.is_a_namesakes(call)

    def is_a_namesakes(self, call: Call) -> bool:
        if self._by_name is None:
            self._by_name = {}
            for mark in self._marks.values():
                self._by_name.setdefault(mark.key.name, set()).add(mark.fingerprint(self._journal).arguments)
        return Fingerprint.parse(call.fingerprint).arguments in self._by_name.get(call.key.name, ())

    def repeats(self, call: Call, mark: Mark) -> bool:
        """Whether a new side effect is a recorded one under another name."""
        recorded = mark.fingerprint(self._journal)
        return bool(recorded.function) and is_same_call(recorded, call)


def _work_of(fingerprint: str) -> Fingerprint:
    """What a call does, wherever it is made."""
    return Fingerprint.parse(fingerprint)._replace(in_handler=False)
