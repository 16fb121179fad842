"""Finds the record that belongs to a call, where a retry or an operator has parted the two."""

from __future__ import annotations

import sys
from itertools import chain

from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import Fingerprint, handled_step_of, is_version_1, kind_of
from flarestep.core.replay.journal._blocking import Blocker
from flarestep.core.replay.journal._call import Call, Mark, Weight
from flarestep.core.replay.journal._journal import Journal, RetryNote
from flarestep.core.values._fingerprint import same_arguments

Family = tuple[str, str, str, str | None]


def family_of(key: StepKey) -> Family:
    """What the uses of one name in one scope have in common."""
    return key.kind, key.scope, key.name, key.role


def is_same_call(recorded: Fingerprint, call: Call) -> bool:
    asked = Fingerprint.parse(call.fingerprint)
    agree = recorded.arguments == asked.arguments or same_arguments(recorded.arguments, asked.arguments)
    return agree and recorded.function == asked.function


class Places:
    def __init__(self, journal: Journal, blocker: Blocker, marks: dict[str, Mark], retries: list[RetryNote]) -> None:
        self._journal, self._blocker, self._marks = journal, blocker, marks
        self.set_aside: dict[str, Mark] = {}
        """Calls that were made while an error was handled, before a retry did away with that error."""
        for note in retries:
            for call_id in (*note.aside, *journal.handlers.get(note.position, ()), *self._set_aside_by_version_1(note)):
                if (mark := marks.get(call_id)) is not None and mark.position < note.position:
                    self.set_aside[call_id] = mark
        self._spare: dict[Family, list[Mark]] = {}
        for mark in self.set_aside.values():
            self._spare.setdefault(family_of(mark.key), []).append(mark)

    def _set_aside_by_version_1(self, note: RetryNote) -> list[str]:
        """It did not note them. Unless a replay has found them, each guarded call after the failure is in doubt."""
        entries = self._journal.entries
        failed = [each for each in note.again if each in entries and is_version_1(entries[each].record)]
        if note.rerun or note.bug or not failed or note.position in self._journal.handlers:
            return []
        position, scope = list(entries).index(failed[0]), StepKey.from_id(failed[0]).scope
        later = (mark for mark in self._marks.values() if mark.position > position and mark.is_guarded)
        return [mark.key.id for mark in later if scope.startswith(mark.key.scope)]

    def move(self, call: Call) -> None:
        """Give the call the key that has its record, or else one that is free."""
        if self._is_from_a_skipped_handler(call):
            call.identity, call.key = call.key.text, call.key.placed(Role.ANEW)
        while self._is_taken(call):
            if self._reuse(call):
                return
            call.key = call.key.placed(Role.ANEW)
        if call.key.id not in self._marks and not self._reuse(call):
            self._follow_renaming(call)

    def is_in_doubt(self, call: Call) -> bool:
        """Whether it has been given a set-aside record that may be its own, or that of a handler's call."""
        mark = self.set_aside.get(call.key.id)
        if mark is None or call.weight is not Weight.EFFECT or mark.record(self._journal) is None:
            return False
        recorded = mark.fingerprint(self._journal)
        if not (recorded.arguments or recorded.function or recorded.undoable):
            return True
        # The code went on after the error, as to bill for a part. To bill for the whole as well would charge twice.
        # A loop that bills each item is no exception: one that tries substitutes leaves the very same records.
        candidates = chain([mark], self._spare.get(family_of(call.key), ()))
        has_own_record = any(is_same_call(each.fingerprint(self._journal), call) for each in candidates)
        return not (recorded.in_handler or has_own_record)

    def _is_taken(self, call: Call) -> bool:
        ruling = self._blocker.rulings.get((call.key.id, "arguments"))
        if ruling is not None:
            return ruling.kind == "not-done"
        # A wait has taken an event, which must not be lost.
        return call.key.id in self.set_aside and call.key.kind != "wait" and not self.is_in_doubt(call)

    def _reuse(self, call: Call) -> bool:
        spare = self._spare.get(family_of(call.key))
        if not spare or call.key.kind != "step" or call.key.placed(Role.ANEW).id in self._marks:
            return False
        for mark in spare:
            # One that never ended has no record to compare, and has to be seen through by its own call.
            if is_same_call(mark.fingerprint(self._journal), call) or (
                mark.key.id == call.key.id and not mark.record(self._journal)
            ):
                spare.remove(mark)
                call.key = mark.key
                return True
        return False

    def _follow_renaming(self, call: Call) -> None:
        for (call_id, state), ruling in self._blocker.rulings.items():
            if state == "diverged" and ruling.kind == "keep" and ruling.instead_of is not None:
                new, old = StepKey.from_id(call_id), StepKey.from_id(ruling.instead_of)
                earlier = call.key.renamed(old.name)
                if (new.kind, new.name) == (call.key.kind, call.key.name) and earlier.id in self._marks:
                    call.key = earlier

    def _is_from_a_skipped_handler(self, call: Call) -> bool:
        """Version 1 marked the plain steps of an `except` block, and ran one anew if a retry had skipped the block."""
        mark = self._marks.get(call.key.id)
        if mark is None or (failed := handled_step_of(mark.record(self._journal))) is None:
            return False
        if call.key.placed(Role.ANEW).id in self._marks:
            return True
        return sys.exception() is None and kind_of(self._journal.record_of(StepKey.parse(failed))) in ("value", "blob")
