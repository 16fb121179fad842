"""The recorded calls that a replay has not made yet, and which of them a task should have made by now."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

from flarestep.core.model._keys import StepKey, are_side_by_side, fork_of
from flarestep.core.model._status import DELAYED_START
from flarestep.core.replay.journal._call import Mark
from flarestep.core.replay.journal._journal import Journal
from flarestep.core.replay.journal._patching import Patches
from flarestep.core.replay.tasks._tasks import Strand


class Unreached:
    """A task's frontier is not stored, since Cloudflare has nowhere to keep it for a sleep or a wait.

    It follows from order: a task is behind while a call that began after its own last one is unreached. Asked once
    every task has parked, that cannot be another task's, and a call that new code has dropped is soon left behind.
    """

    def __init__(self, journal: Journal, marks: Iterable[Mark], patches: Patches) -> None:
        self._journal, self._patches = journal, patches
        self.marks = {mark.key.id: mark for mark in marks if mark.key.text != DELAYED_START}
        self.entered: set[str] = set()
        """The scopes that this replay has begun."""

    @cached_property
    def _undoable(self) -> list[tuple[int, str]]:
        return [(at, entry_id) for at, (entry_id, entry) in enumerate(self._journal.entries.items()) if entry.undoable]

    def has_undo_from(self, position: int) -> bool:
        """Whether the engine has yet to be given the undo of a step at this position or later."""
        left = self._undoable
        while left and self._journal.has_given_undo(left[-1][1]):
            left.pop()
        return bool(left) and left[-1][0] >= position

    def reach(self, mark: Mark, strand: Strand, *, is_guarded: bool) -> None:
        self.marks.pop(mark.key.id, None)
        position = max(mark.position, mark.last_firing)
        strand.last_reached = max(strand.last_reached, position)
        if is_guarded or mark.is_guarded:
            # Nothing can have followed a wait that is still open.
            is_open = (
                mark.key.kind == "wait"
                and mark.entry_id == mark.key.id
                and not self._journal.entries[mark.entry_id].done
            )
            strand.last_guarded = max(strand.last_guarded, math.inf if is_open else position)

    def expected(self, key: StepKey, strand: Strand) -> Mark | None:
        """The first guarded call that the task should have made before it asks for a new one."""
        # What a patch added is never left behind, or old and new workers side by side would lose count of it.
        after = min(strand.last_guarded, self._patches.first_unasked(key.scope))
        for mark in self.marks.values():
            is_guarded = mark.is_guarded or self._journal.entries[mark.entry_id].undoable  # its record may say so
            if mark.position > after and is_guarded and self._concerns(mark, key):
                return mark
        return None

    def _concerns(self, mark: Mark, asked: StepKey) -> bool:
        recorded = mark.key
        if asked.scope.startswith(recorded.scope) or recorded.is_shortened:
            return True
        branch = recorded.scope.split("/")[: fork_of(recorded.scope, asked.scope) // 2 * 2 + 2]
        if "/".join([*branch, ""]) in self.entered:  # it is up to that branch
            is_below = recorded.scope.startswith(asked.scope) and recorded.scope not in self.entered
            return is_below or recorded.name == asked.name  # the latter has moved to another branch
        if not are_side_by_side(recorded.scope, asked.scope):
            return True  # the code has left out or put off the whole of a `parallel`, a `map` or a `race`
        # A map whose concurrency was lowered has yet to start that item. If it moved here, its arguments will tell.
        is_told_apart = recorded.kind != "step" or all(mark.fingerprint(self._journal)[:2])
        return recorded.name == asked.name and not is_told_apart

    def beyond(self, scope: str, strand: Strand) -> Mark | None:
        """A call of any kind which shows that the task had gone on from here."""
        for mark in reversed(self.marks.values()):
            if mark.position <= strand.last_reached:
                break
            if not are_side_by_side(mark.key.scope, scope):
                return mark
        return None
