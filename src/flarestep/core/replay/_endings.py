"""What becomes of a run once its code has returned or raised: it ends, it is retried, or it blocks."""

from __future__ import annotations

import asyncio
import dataclasses
from contextlib import ExitStack
from typing import Any, NoReturn

from flarestep.core.model._failure import Failure
from flarestep.core.model._holds import Explanation, block_key
from flarestep.core.model._keys import Kind, Role, StepKey
from flarestep.core.model._records import has_result
from flarestep.core.replay._gate import Gate
from flarestep.core.replay._replay import Replay
from flarestep.core.replay.journal._blocking import OpenHold
from flarestep.core.replay.journal._call import Call, Weight
from flarestep.core.replay.journal._journal import RetryNote

_ENDING = StepKey.of_run(Role.WORKFLOW)


class Endings:
    def __init__(self, replay: Replay) -> None:
        self._replay, self._journal = replay, replay.journal

    @property
    def _next_rerun(self) -> int:
        return 1 + sum(bool(note.rerun) for note in self._replay.retries)

    def _has_begun_rerun(self, kind: Kind) -> bool:
        """Version 1 stored a rerun as a sleep, with no note."""
        return self._journal.has(StepKey.of_run(Role.RERUN, self._next_rerun, kind))

    def pause_after_retry(self) -> asyncio.Task[None] | None:
        """Until the retry after a bug is due, the run replays, so that its undos are known, but starts nothing."""
        replay, journal = self._replay, self._journal
        for stored in filter(journal.is_superseded, journal.unknown_undos()):
            if journal.entries[stored.id].done:
                journal.waive_undo(stored)
        if (due := self._retry_due(replay.retries[-1])) is None:
            return None
        stop = ExitStack()
        stop.enter_context(replay.frontier.stopped())

        async def go_on() -> None:
            await due.look()
            stop.close()

        return replay.tasks.spawn(go_on())

    def _retry_due(self, note: RetryNote) -> OpenHold | None:
        replay, build = self._replay, self._replay.services.build
        if note.bug is None:
            return None
        later = (key for key in map(StepKey.from_id, list(self._journal.entries)[note.position + 1 :]))
        has_gone_on = any(key.role not in (Role.BLOCK, Role.WHY, Role.ALERT) for key in later)
        tried_by = {each.bug["build"] for each in replay.retries if each.bug and each.bug["step"] == note.bug["step"]}
        return (
            None if has_gone_on or (build and build not in tried_by) else self._bug_hold(note.bug, len(replay.retries))
        )

    def _bug_hold(self, bug: dict[str, Any], number: int) -> OpenHold:
        """Each look at a bug is a retry, with a hold of its own. While they meet the same bug, it is one block."""
        first, step, retries = number, StepKey.parse(bug["step"]), self._replay.retries
        while first > 1 and (earlier := retries[first - 2].bug) is not None and _gist(earlier) == _gist(bug):
            first -= 1
        key, block = block_key(step, "bug", f"retry{number}"), block_key(step, "bug", f"retry{first}")
        return self._replay.blocker.open(key, Explanation.from_dict(bug["why"]), block=block)

    async def admit(self, gate: Gate, failure: Failure | None) -> None:
        """An ending is a call like any other, unless it is known not to be the end."""
        if failure is None or not (
            self._has_begun_rerun("step") or self._has_begun_rerun("sleep") or _is_of_an_early_step(failure)
        ):
            await gate.catch_up(Call(_ENDING, Weight.PROGRESS, failure=failure))

    async def after_failure(self, failure: Failure) -> Failure | None:
        """The failure that the run ends with, or None if it is to be replayed again."""
        replay, journal = self._replay, self._journal
        policy, number = replay.workflow.run_retry, self._next_rerun
        may_rerun = policy is not None and number < policy.attempts and failure.kind != "non-retryable"
        if _is_of_an_early_step(failure):  # a step that new code has added must not fail a run that had passed it
            reason = f"New code added a step where the run had passed. {str(failure)[:300]}. Nothing is undone."
            await self._block_on_bug(failure, Explanation(reason))
        elif self._has_begun_rerun("sleep"):
            pause = StepKey.of_run(Role.RERUN, number, "sleep")
            await asyncio.shield(journal.sleep(pause, 0))  # its first length holds
            again = [each for each in self._stored(failure) if StepKey.from_id(each).role != Role.TURN]
            journal.add_past_retry(RetryNote(again, [], number))  # version 1 reopened no race, and set nothing aside
        elif may_rerun or self._has_begun_rerun("step"):
            delay = policy.delay_after(number, replay.envelope.id) if policy else 0
            await journal.add_retry(RetryNote(self._stored(failure), list(failure.set_aside), number), delay, failure)
        elif failure.is_bug and (journal.has_calls or replay.envelope.parent):
            await self._block_on_bug(failure, Explanation.of_bug(failure))
        else:
            await self._account_for_undos(failure)
            return dataclasses.replace(failure, records=tuple(self._stored(failure)))
        return None

    def _stored(self, failure: Failure) -> list[str]:
        return [self._journal.stored(StepKey.from_id(record)).id for record in failure.records]

    async def _block_on_bug(self, failure: Failure, why: Explanation) -> None:
        replay, journal = self._replay, self._journal
        bug = {
            "step": failure.step or _ENDING.text,
            "why": why._asdict(),
            "build": replay.services.build,
        }
        if not (failure.records or set(failure.set_aside).difference(replay.frontier.set_aside)):
            key = replay.blocker.key_of_block(_ENDING, "bug", replay.frontier.progress)
            await _wait_for_ever(replay.blocker.open(key, why))
        # Noted now, since code without the bug could not find out what it had led to.
        await journal.add_retry(RetryNote(self._stored(failure), list(failure.set_aside), bug=bug))
        if not journal.can_replay_again:
            await _wait_for_ever(self._bug_hold(bug, len(replay.retries) + 1))

    async def _account_for_undos(self, failure: Failure) -> None:
        """To undo only some steps would leave the run in a state that nobody chose."""
        replay, journal = self._replay, self._journal
        await journal.load_records()
        await replay.frontier.confirm_undos()
        for stored in reversed(journal.unknown_undos()):
            entry = journal.entries[stored.id]
            may_hold = has_result(entry.record) if entry.done else entry.claimed
            if may_hold and stored.role != Role.CALL and not journal.is_superseded(stored):
                reason = (
                    f'The run has failed ({str(failure)[:300]}). It had finished "{stored.path}", which had an undo, '
                    "but the code no longer has that undo. Nothing has been undone yet."
                )
                await replay.blocker.ruling(stored, "undo", replay.frontier.progress, Explanation(reason))
            await asyncio.shield(journal.waive_undo(stored))


def _gist(bug: dict[str, Any]) -> tuple[str, str]:
    """Its step, and the class of its error. The rest of a reason may change with any edit."""
    return bug["step"], bug["why"]["reason"].partition(":")[0]


def _is_of_an_early_step(failure: Failure) -> bool:
    return any(StepKey.from_id(record).has(Role.EARLY) for record in failure.records)


async def _wait_for_ever(hold: OpenHold) -> NoReturn:
    """Each look may wake the run in another process, where it is replayed from the top."""
    while True:
        await hold.look()
