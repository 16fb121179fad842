"""A replay must catch up with the journal before it acts.

A recorded call passes at once. A new one is held until every recorded call has been made again, which is all that
unchanged code ever meets. If instead every task has parked, the code has changed, and the held calls are judged: one
whose task is behind blocks the run, unless it is a plain step.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

from flarestep.core.model._answers import Done
from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import AnswerKind, Explanation, HoldState
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._records import has_result
from flarestep.core.replay.journal._arguments import Arguments, Mismatch
from flarestep.core.replay.journal._blocking import Blocker, Ruling
from flarestep.core.replay.journal._call import Call, Mark, Weight, marks_in
from flarestep.core.replay.journal._journal import Journal, RetryNote
from flarestep.core.replay.journal._pacing import Pacing
from flarestep.core.replay.journal._patching import Patches
from flarestep.core.replay.journal._places import Family, Places, family_of
from flarestep.core.replay.journal._unreached import Unreached
from flarestep.core.replay.tasks._tasks import Strand, Tasks

IF_UNCHANGED = (
    "If the code has not changed, it is not deterministic: look for a decision that rests on the clock, on chance, on "
    "which task ends first, or on a value that a step's body changes in place."
)
_HANDED_OVER: tuple[AnswerKind, ...] = ("done", "not-done")  # what is refused once the code has had a call's result


class _Request(NamedTuple):
    call: Call | None
    """None for a later stage of a recorded call, which has only to wait its turn."""
    strand: Strand
    verdict: asyncio.Future[Mark | None]
    """The recorded call that should have come first, if there is one."""


class Frontier:
    def __init__(self, journal: Journal, tasks: Tasks, blocker: Blocker, retries: list[RetryNote]) -> None:
        self._journal, self._tasks, self._blocker = journal, tasks, blocker
        self._stops = self._unchecked = 0
        self._held: list[_Request] = []
        self._judging: asyncio.Task[None] | None = None
        self._retries = retries
        self._marks = marks_in(journal) if journal.entries else {}
        self._early: set[Family] = set()
        self._one_block_at_a_time: asyncio.Lock | None = None
        self.has_caught_up = not journal.entries
        self.branch_bug: Failure | None = None
        """A bug in a branch, which may be why its recorded calls are not being made."""
        self.fingerprints: dict[str, str] | None = None
        """Set only in a rehearsal, where it collects those of the calls that reach their records."""
        self.is_clear = self.has_caught_up
        """If so, a call needs no admission."""
        if journal.entries:
            self._review()

    # Made on first use, which in most first executions never comes.

    @cached_property
    def _places(self) -> Places:
        return Places(self._journal, self._blocker, self._marks, self._retries)

    @cached_property
    def _arguments(self) -> Arguments:
        return Arguments(self._journal, self._blocker, self._marks)

    @cached_property
    def _unreached(self) -> Unreached:
        in_force = (mark for call_id, mark in self._marks.items() if call_id not in self._places.set_aside)
        return Unreached(self._journal, in_force, self.patches)

    @cached_property
    def patches(self) -> Patches:
        return Patches(self._journal, self._marks.values())

    @cached_property
    def _pacing(self) -> Pacing:
        return Pacing(self._journal, self._tasks)

    def _review(self) -> None:
        if not (self._unreached.marks or self._unchecked):
            self.has_caught_up = True
        doubts = self._arguments.overlooked or self._arguments.lent or self.patches.unused
        is_plain = not (self._places.set_aside or self._blocker.rulings or doubts)
        self.is_clear = is_plain and self.has_caught_up and not (self._unreached.marks or self._stops)
        if self._stops:
            return
        if self._held and self.has_caught_up and not self._unreached.marks:
            self._release(self._held)
        if self._judging is None and not self._has_nothing_to_judge():
            self._judging = self._tasks.spawn(self._judge())

    @property
    def is_level(self) -> bool:
        """Whether the run is free to go on, and no recorded call is known to lie ahead."""
        return not self._stops and (self.has_caught_up or not self._unreached.marks)

    @property
    def progress(self) -> int:
        """The position of the last recorded call."""
        return next((mark.position for mark in reversed(self._marks.values())), -1)

    @property
    def set_aside(self) -> dict[str, Mark]:
        return self._places.set_aside

    def enter(self, scope: str) -> None:
        if not self.is_clear:
            self._unreached.entered.add(scope)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Meanwhile nothing new starts, in any task."""
        self._stops += 1
        self.is_clear = False
        try:
            yield
        finally:
            self._stops -= 1
            self._review()

    # Admission.

    async def admit(self, call: Call, on_hold: Callable[[], None]) -> Done[Any] | None:
        """Return once the call may go to the engine, or with the result that an operator has given for it."""
        strand, asked = self._tasks.strand(), call.key
        while True:
            await self._has_shown_up_another(call)
            call.key = asked
            self._places.move(call)
            if (ruling := self._ruling_for(asked, call.key)) is not None:
                return self._follow(ruling, call, strand)
            if (mark := self._marks.get(call.key.id)) is not None:
                self._reach(call, mark, strand)
                return None
            if (expected := await self._wait_for_verdict(call, strand, on_hold)) is None:
                if await self._has_shown_up_another(call):  # which was compared while this one was held
                    continue
                if call.weight is not Weight.PLAIN and self.patches.unused_near(asked.scope):
                    await self._go_past_patch(asked.scope)
                    continue
                strand.last_reached = strand.last_guarded = math.inf
                return None
            if self._may_go_early(call):
                self._early.add(family_of(call.key))
                call.identity, call.key = call.identity or call.key.text, call.key.placed(Role.EARLY)
                return None
            await self._block_on_new(call, expected)

    async def wait_for_turn(self) -> None:
        """Hold a new stage of a recorded call, such as a side effect's next firing, as long as new calls are held."""
        if self._stops or not self.has_caught_up:
            await self._wait_for_verdict(None, self._tasks.strand(), lambda: None)

    async def before_resuming(self, call: Call, mark: Mark) -> None:
        """A step that was cut short has no record to compare. If its items have shifted, other records may show it."""
        entry = self._journal.entries[mark.entry_id]
        if call.weight is Weight.EFFECT and not (entry.done or (entry.claimed and call.is_side_effect)):
            await self.let_others_replay(math.inf)
            if self._stops:
                await self.wait_for_turn()

    def _ruling_for(self, asked: StepKey, moved: StepKey) -> Ruling | None:
        rulings = self._blocker.rulings
        found = (
            rulings.get((moved.id, "arguments")),
            rulings.get((moved.id, "diverged")),
            rulings.get((asked.id, "arguments")),
        )
        return next((ruling for ruling in found if ruling is not None and ruling.kind != "keep"), None)

    def _follow(self, ruling: Ruling, call: Call, strand: Strand) -> Done[Any] | None:
        # The call counts as made where the block stood. Its own, later place would put the task past its frontier.
        call.mark = self._marks.get(call.key.id) if ruling.kind == "not-done" else None
        self._unreached.marks.pop(call.key.id, None)
        if (replaced := self._marks.get(ruling.instead_of or "")) is not None:
            self._unreached.reach(replaced, strand, is_guarded=True)
        self._unchecked += call.mark is not None and call.key.kind == "step"
        self._review()
        return Done(call.codec.decode(ruling.json)) if ruling.kind == "done" else None

    def _reach(self, call: Call, mark: Mark, strand: Strand) -> None:
        call.mark = mark
        if self.fingerprints is not None:
            self.fingerprints[mark.key.id] = call.fingerprint
        if call.weight is Weight.PLAIN:  # if it is unfinished, other code may have gone on without it
            self.may_hide_undos(call.key, mark.position)
        if mark.key.id not in self._places.set_aside:
            call.is_positional = call.is_positional or mark.position < strand.last_reached
            self._unreached.reach(mark, strand, is_guarded=call.weight is not Weight.PLAIN)
        self._unchecked += mark.has_fingerprint(self._journal)
        self._review()

    async def _wait_for_verdict(self, call: Call | None, strand: Strand, on_hold: Callable[[], None]) -> Mark | None:
        request = _Request(call, strand, asyncio.get_running_loop().create_future())
        if self.has_caught_up and not self._stops and self._expected(request) is None:
            return None
        self._held.append(request)
        on_hold()
        self._review()
        return await request.verdict

    def _expected(self, request: _Request) -> Mark | None:
        call, strand, _ = request
        if call is None or not self._unreached.marks:
            return None
        expected = self._unreached.expected(call.key, strand)
        if expected is None and call.failure is not None:  # to undo a run on a guess would be the worse mistake
            return self._unreached.beyond("", strand)
        if expected is None and call.weight is Weight.EFFECT:
            return next((mark for mark in self._unreached.marks.values() if self._arguments.repeats(call, mark)), None)
        return expected

    def _may_go_early(self, call: Call) -> bool:
        """Not in a loop, whose later rounds it could shift, and not where it would take another use's place."""
        if call.weight is not Weight.PLAIN:
            return False
        return call.key.count == 1 or not (family_of(call.key) in self._early or self._arguments.is_a_namesakes(call))

    async def _judge(self) -> None:
        try:
            while True:
                await self._pacing.all_parked(self._has_nothing_to_judge)
                if self._has_nothing_to_judge():
                    return
                await self._journal.load_records()
                self._judge_held()
        finally:
            self._judging = None

    def _has_nothing_to_judge(self) -> bool:
        self._held = [request for request in self._held if not request.verdict.done()]
        return bool(self._stops) or not (self._held or self._pacing.has_last_resorts())

    def _judge_held(self) -> None:
        behind = [
            (request, mark)
            for request in self._held
            if not request.verdict.done() and (mark := self._expected(request))
        ]
        if self._stops:
            return None
        if not behind:
            self.has_caught_up = True
            self._release(self._held)
            return self._review()
        # Plain steps go first, since the recorded calls that others seem to miss may lie beyond them. Of several in
        # one scope, that is likeliest for the task which has come the least far.
        early = {
            request.call.key.scope: (request, mark)
            for request, mark in sorted(behind, key=lambda each: -each[0].strand.last_reached)
            if request.call and self._may_go_early(request.call)
        }
        nearest = min(behind, key=lambda each: (each[1].key.name != _name(each[0]), each[1].position))
        for request, mark in early.values() or [nearest]:
            request.verdict.set_result(mark)
        return None

    def _release(self, requests: list[_Request]) -> None:
        self._held = []
        for request in requests:
            if not request.verdict.done():
                request.verdict.set_result(None)

    # Waiting for other tasks.

    async def all_parked(self) -> None:
        await self._pacing.all_parked(lambda: False)

    async def let_others_replay(self, depth: float) -> None:
        if not self.has_caught_up:
            await self._pacing.let_others_replay(depth, lambda: self.has_caught_up)

    def last_resort(self, *, after_the_others: bool = False) -> asyncio.Future[None]:
        """Done once every task has parked, and before any held call is judged. Cancel it if it is no longer needed."""
        resorts, resort = self._pacing.last_resorts, asyncio.get_running_loop().create_future()
        resorts.insert(0 if after_the_others else len(resorts), resort)
        self._review()
        return resort

    # Reaching the undos of a cancelled run.

    def dead_end(self, position: int = -1) -> asyncio.Future[None] | None:
        """`UndoSearch.dead_end`, or None if no undo is still to come after this position in the journal."""
        is_rehearsal = self.fingerprints is not None  # which stops short on purpose
        if is_rehearsal or not (self._marks and self._unreached.has_undo_from(position)):
            return None
        return self._journal.undo_search().dead_end(partial(self.last_resort, after_the_others=True))

    def may_hide_undos(self, step: StepKey, position: int = -1) -> None:
        """Call it before handing over a step that may be made with no record."""
        if not self._journal.is_done(step) and (dead_end := self.dead_end(position)) is not None:
            self._journal.dead_ends[self._journal.stored(step).id] = dead_end

    # Questions about the past.

    def may_have_passed(self, scope: str) -> bool:
        """`has_passed` for a caller that cannot wait, to whom another task's calls may look like its own."""
        return not self.is_clear and self._unreached.beyond(scope, self._tasks.strand()) is not None

    async def has_passed(self, scope: str) -> bool:
        """Whether an earlier execution went on from where the current task stands."""
        strand = self._tasks.strand()
        if self._unreached.beyond(scope, strand) is None:
            return False
        if not self._tasks.is_alone:
            await self.let_others_replay(strand.depth)
        return self._unreached.beyond(scope, strand) is not None

    def patched_from(self, use: StepKey) -> float | None:
        first = self.patches.taken_from(use)
        self._review()
        return first

    async def _go_past_patch(self, scope: str) -> None:
        # Another task may be on its way to ask about it.
        await self._pacing.let_others_replay(-1, lambda: not self.patches.unused)
        if (note := self.patches.unused_near(scope)) is not None:
            await self.patches.declare_void(note)
            self._review()

    # Blocks.

    async def stands(self, call: Call, record: str) -> bool:
        """Whether a recorded call may have this record. If not, it has to be admitted again."""
        assert call.mark is not None
        try:
            is_in_doubt = self._places.is_in_doubt(call)
            mismatch = Mismatch(call, "") if is_in_doubt else self._arguments.compare(call, record)
            if self._arguments.is_overlooked(call) and call.key.role != Role.CALL:  # a cancel cannot block and ask
                self._journal.disown_undo(call.key, not self._arguments.is_kept(call))
            return mismatch is None or await self._rule_on(mismatch)
        finally:
            self._unchecked -= self._unchecked > 0 and call.mark.has_fingerprint(self._journal)
            self._review()

    async def _has_shown_up_another(self, call: Call) -> bool:
        if (earlier := self._arguments.shown_up_by(call)) is not None:
            await self._rule_on(earlier, _HANDED_OVER)
        return earlier is not None

    async def confirm(self, call: Call) -> bool:
        """`stands`, for a call that is about to act on its arguments. Being alone of its name no longer excuses it."""
        return (mismatch := self._arguments.overlooked_in(call)) is None or await self._rule_on(mismatch)

    async def confirm_undos(self) -> None:
        """An undo gets today's arguments, so with others than its step had it could reverse the wrong thing."""
        for mismatch in list(self._arguments.overlooked.values()):
            mark = mismatch.call.mark
            if (
                mark
                and mark.key.role != Role.CALL
                and mark.fingerprint(self._journal).undoable
                and has_result(mark.record(self._journal))
            ):
                await self._rule_on(mismatch, _HANDED_OVER)

    async def _rule_on(self, mismatch: Mismatch, refuses: tuple[AnswerKind, ...] = ()) -> bool:
        call = mismatch.call
        if self._arguments.is_kept(call):
            self._journal.disown_undo(call.key, False)
            return True
        with self.stopped():
            if not await self._arguments.matters(call):
                return True
            self._journal.disown_undo(call.key)
            reason = (
                f"The run recorded {call} for other arguments: {mismatch.argument} differs. So its items may have "
                f"shifted, and the stored result may be another's. {IF_UNCHANGED}"
                if mismatch.argument
                else f"The run recorded {call} between its failure and its retry, and this may be another call."
            )
            self._one_block_at_a_time = self._one_block_at_a_time or asyncio.Lock()
            async with self._one_block_at_a_time:  # one answer may do for all the items of a map
                if not self._arguments.is_kept(call):
                    await self._block(call, "arguments", Explanation(reason, refuses), call.key.id)
            is_kept = self._arguments.is_kept(call)
            self._journal.disown_undo(call.key, not is_kept)
            return is_kept

    async def _block_on_new(self, call: Call, expected: Mark) -> None:
        key, recorded = call.key, expected.key
        passed = f"the run had passed this place and gone on to {expected.describe(self._journal)}"
        with self.stopped():
            if (bug := call.failure if call.failure and call.failure.is_bug else self.branch_bug) is not None:
                await self._block(call, "bug", Explanation.of_bug(bug, f"Before, {passed}."))  # it takes no answer
            is_renaming = key.renamed(recorded.name).id == recorded.id and key.name != recorded.name
            has_result = key.role not in (Role.WORKFLOW, Role.TURN, Role.PASS)
            refuses: tuple[AnswerKind, ...] = () if is_renaming else ("keep",) if has_result else ("keep", "done")
            again = " once more" if call.weight is Weight.PLAIN else ""
            reason = f"The code now asks for {call}{again}, but {passed}. {IF_UNCHANGED}"
            await self._block(call, "diverged", Explanation(reason, refuses), recorded.id)

    async def _block(self, call: Call, state: HoldState, why: Explanation, instead_of: str | None = None) -> None:
        await self._blocker.ruling(call.key, state, self.progress, why, call.codec, instead_of)


def _name(request: _Request) -> str | None:
    return None if request.call is None else request.call.key.name
