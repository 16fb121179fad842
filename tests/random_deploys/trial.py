"""One trial: a program, its edit, and what befalls its run. All of it follows from a seed."""

import asyncio
import difflib
import logging
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

from flarestep import SendError, State
from tests.random_deploys.edits import edited
from tests.random_deploys.programs import Author, Node, pick, walk
from tests.random_deploys.provider import Provider
from tests.random_deploys.source import source_of
from tests.virtual_time import virtual_time

SORTS = {"none": 3, "change": 6, "two changes": 1, "bug": 2, "patch": 2}
START = 1_800_000_000
_LOOK_SECONDS = 3
_MOST_LOOKS = 100
_MOST_SWITCHES = 6


class Mishap(NamedTuple):
    what: str
    """One of crash, deploy, deploy by crash and event. Each deploy swaps the old code and the new."""
    awaits_probe: bool
    requests: int
    seconds: float
    turns: int
    """It may wait for the run to reach the edit. Then for so many stirs of the provider or seconds, then for turns."""


@dataclass
class Case:
    seed: int
    sort: str
    old: Node
    new: Node
    moods: dict
    edits: list
    is_in_child: bool
    mishaps: list
    retries: int
    """How often an operator retries the run if it fails."""

    @property
    def deploys(self):
        return sum(mishap.what.startswith("deploy") for mishap in self.mishaps)

    def sources(self):
        """Children that only one version starts stay deployed in both."""
        versions = {"old": self.old, "new": self.new}
        children = {
            version: {node.site: node for node in walk([program]) if node.kind == "child"}
            for version, program in versions.items()
        }
        dropped = [node for site, node in children["old"].items() if site not in children["new"]]
        return {"old": source_of(self.old), "new": source_of(self.new, *dropped)}

    def __str__(self):
        old, new = (
            [line for line in text.splitlines() if "note_probe" not in line] for text in self.sources().values()
        )
        lines = [line for line in difflib.ndiff(old, new) if not line.startswith("?")]
        moods = {site: mood for site, mood in self.moods.items() if mood != "willing"}
        return "\n".join([f"seed {self.seed}: {self.edits}", *lines, f"{moods}", *map(str, self.mishaps)])


def make_case(seed, sort=None):
    chance = random.Random(seed)
    author, usual_sort = Author(chance), pick(chance, SORTS)
    sort, edits, is_in_child = sort or usual_sort, [], False
    old = new = author.program()
    for each in {"none": [], "two changes": ["change"] * 2}.get(sort, [sort]):
        new, edit, is_in_child = edited(author, new, each)
        edits.append(edit)
    whats = ["crash"] * chance.choice([0, 1, 2, 4] if sort == "none" else [0, 0, 1, 2])
    whats += ["event"] * chance.randint(0, 2) * any(node.kind == "wait" for node in walk([old]))
    whats += chance.choices(["deploy", "deploy by crash"], k=chance.choice([1, 1, 1, 2, 3, 5]))
    chance.shuffle(whats)
    most = 1 + 2 * sum(node.site in author.moods for node in walk([old])) // len(whats)
    mishaps = []
    for what in whats:
        awaits_probe = bool(edits) and what.startswith("deploy") and chance.random() < 0.6
        requests = chance.randint(0, min(most, 5) if awaits_probe else most)
        mishaps.append(Mishap(what, awaits_probe, requests, chance.choice([0.5, 1.5, 2.5, 4]), chance.randrange(25)))
    return Case(seed, sort, old, new, author.moods, edits, is_in_child, mishaps, chance.choice([0, 1, 2]))


class Block(NamedTuple):
    version: str
    state: str
    reason: str
    is_lasting: bool
    """Whether it was still there after the run was resumed under this version."""


@dataclass
class Story:
    """What happened."""

    requests: list
    statuses: dict = field(default_factory=dict)
    blocks: list = field(default_factory=list)
    switches: int = 0
    """The deploys that were made to free a blocked run."""
    was_ahead: bool | None = None
    """Whether the run had yet to come to the edited place at the first deploy. None if it had ended by then."""
    caught_undoing: set = field(default_factory=set)
    """The runs that had failed, and may have been half undone, when they met a deploy."""
    retries: int = 0
    inherited: int = 0
    """How many of the requests the first release made."""
    ended_before: set = field(default_factory=set)
    """The runs that the first release had ended."""
    has_ended: bool = False
    was_a_start_cut_short: bool = False
    has_new_code_acted: bool = False
    has_masked_a_bug: bool = False
    ended_at: float = 0
    crashes: list = field(default_factory=list)

    def __str__(self):
        ends = [f"{run}: {status.state} {status.error or ''} {status.holds}" for run, status in self.statuses.items()]
        requests = [f"{each.outcome} {each.receipt} as {each.step} of {each.run[:8]}" for each in self.requests]
        requests[self.inherited : self.inherited] = ["(upgrade)"] * bool(self.inherited)
        return "\n".join([*requests, *map(str, self.blocks), f"{self.switches=} {self.retries=}", *ends])


class Trial:
    def __init__(self, case, host, provider=None):
        self._case, self._host, self.provider = case, host, provider or Provider(case.moods)
        self._code = {version: self.provider.load(text) for version, text in case.sources().items()}
        self._version, self._resumed, self._deploys = "old", set(), 0
        self._requests_before = 0
        self.story = Story(self.provider.requests)

    async def serve(self):
        await self._host.serve(self._code["old"], kill=True)

    async def start(self):
        await self.serve()
        self.provider.runs["run"] = "main"
        await self._host.client.dispatch("main", "", id="run")

    async def suffer(self):
        for mishap in self._case.mishaps:
            await self._look()
            with suppress(TimeoutError):
                async with asyncio.timeout(10 * mishap.awaits_probe):
                    await self.provider.probed.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(mishap.seconds):
                    for _ in range(mishap.requests):
                        self.provider.stirred.clear()
                        await self.provider.stirred.wait()
            for _ in range(mishap.turns):
                await asyncio.sleep(0)
            if mishap.what == "event":
                with suppress(SendError):
                    await self._run("run").send_event("go")
            elif mishap.what == "crash":
                await self._host.serve(self._code[self._version], kill=True)
            else:
                await self._deploy(kill=mishap.what != "deploy")

    async def cancel(self):
        with suppress(SendError):  # it has ended
            await self._run("run").cancel()

    async def finish(self):
        """Act as an operator would, who meets a block by deploying the other version."""
        story = self.story
        for _ in range(_MOST_LOOKS):
            await asyncio.sleep(_LOOK_SECONDS)
            is_blocked = await self._look()
            if story.has_ended or story.switches > _MOST_SWITCHES:
                return await self._note_cut_starts()
            if is_blocked:
                story.switches += 1
                await self._deploy(kill=False)

    def _run(self, run_id):
        return self._host.client.get(self.provider.runs[run_id], run_id)

    async def _deploy(self, *, kill):
        self.story.has_new_code_acted |= self._version == "new" and len(self.story.requests) > self._requests_before
        self._version, self._resumed = "new" if self._version == "old" else "old", set()
        await self._host.serve(self._code[self._version], kill=kill)
        statuses, self._requests_before = self.story.statuses, len(self.story.requests)
        self.story.caught_undoing |= {
            run for run in self.provider.failing if not (run in statuses and statuses[run].settled)
        }
        self.story.caught_undoing |= {each.run for each in self.story.requests if each.outcome == "refunded"}
        self._deploys += 1
        is_ahead = not self.provider.probed.is_set()
        if self._deploys == 1 and not (await self._run("run").status()).state.finished:
            self.story.was_ahead = is_ahead

    async def _note_cut_starts(self):
        if self._case.sort != "none" and len(self.provider.runs) > 1:
            steps = (await self._run("run").history()).steps
            starts = (step for step in steps if step.name.endswith(("@call", "@dispatch")))
            self.story.was_a_start_cut_short = any(step.attempts > 1 for step in starts)

    async def _look(self):
        """Whether a run is blocked for good under this version."""
        story, is_blocked = self.story, False
        for run_id in list(self.provider.runs):
            if run_id not in story.statuses or not story.statuses[run_id].state.finished:
                story.statuses[run_id] = await self._run(run_id).status()
                with suppress(SendError):  # it has moved on meanwhile
                    is_blocked |= await self._attend(self._run(run_id), story.statuses[run_id])
        if story.statuses["run"].state is State.FAILED and story.retries < self._case.retries:
            with suppress(SendError):  # it has been undone
                await self._run("run").retry()
                story.retries += 1
                story.statuses.clear()
        ended = {run for run, status in story.statuses.items() if status.state.finished}
        story.has_ended = ended == self.provider.runs.keys()
        return is_blocked

    async def _attend(self, run, status):
        holds = [hold for hold in status.holds if hold.state not in ("in-flight", "unresolved")]
        is_lasting = run.id in self._resumed
        self.story.blocks += [Block(self._version, hold.state, hold.reason, is_lasting) for hold in holds]
        if holds and not is_lasting:
            self._resumed.add(run.id)
            await run.resume()
        doubts = [hold for hold in status.holds if hold.state == "unresolved"]
        if (self._case.sort, self._version) == ("bug", "new") and any(hold.attempt > 3 for hold in doubts):
            return True  # a body with a bug is in doubt however often it is let run
        for hold in doubts:
            await run.resolve(hold.step, self.provider.answer_for(run.id, hold.step), attempt=hold.attempt)
        return bool(holds) and is_lasting


class _Crashes(logging.Handler):
    """A worker that drops a run on an error of its own recovers it later, which would hide the error."""

    def __init__(self, story):
        super().__init__()
        self._story = story

    def emit(self, record):
        if record.exc_info:
            self._story.crashes.append(self.format(record))


def play(case, open_host, acts=(Trial.start, Trial.suffer, Trial.finish), provider=None, start=START):
    """Take a trial through these acts, on a loop of its own and on virtual time."""

    async def on_virtual_time():
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)  # generated code leaves failed tasks behind
        with patch("time.time", lambda: start), patch("time.monotonic", lambda: 1000.0), virtual_time():
            trial = Trial(case, host := open_host(), provider)
            with patch.multiple(logging.getLogger("flarestep"), handlers=[_Crashes(trial.story)], propagate=False):
                try:
                    for act in acts:
                        await act(trial)
                finally:
                    await host.aclose()
            trial.story.ended_at, trial.story.has_masked_a_bug = time.time(), trial.provider.has_masked_a_bug
            return trial.story

    return asyncio.run(on_virtual_time())
