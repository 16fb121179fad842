"""`flarestep keys`."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from typer import Exit, Typer

from flarestep.cli._backend import Backend
from flarestep.cli._exits import ExitCode
from flarestep.cli._options import AsJson, Url
from flarestep.cli._terminal import Terminal, count_of
from flarestep.client._async_client import AsyncClient
from flarestep.client._key_survey import KeyFacts, key_facts, keys_of
from flarestep.core.model._envelope import RunAddress
from flarestep.core.model._status import RunStatus
from flarestep.core.sealing._keyring import new_key
from flarestep.core.values._errors import NotFoundError
from flarestep.core.values._sealed import KEYS_VARIABLE
from flarestep.histories._verdicts import for_each

commands = Typer(rich_markup_mode=None)

_PAGE = 1000
_NO_KEY = ""


class _Use(NamedTuple):
    key: str
    is_held: bool
    is_writing: bool
    live_runs: int
    ended_runs: int

    @property
    def can_drop(self) -> bool:
        return not (self.is_writing or self.live_runs or self.ended_runs)

    @property
    def is_missing(self) -> bool:
        return not (self.is_held or self.can_drop)

    @property
    def verdict(self) -> tuple[str, str]:
        if self.is_missing:
            return f"Missing: add it to {KEYS_VARIABLE}.", "red"
        if self.is_writing:
            return "Keep it: new data is written with it.", ""
        return ("It can be dropped.", "green") if self.can_drop else ("Keep it until those runs are pruned.", "")


@commands.command("new")
def make_key(as_json: AsJson = False) -> None:
    """Print a new key."""
    terminal, key = Terminal(as_json), new_key()
    terminal.record({"key": key})
    terminal.line(key)


@commands.command("list")
def list_keys(url: Url = None, as_json: AsJson = False) -> None:
    """Read every run, and count those that need each key. This is the default. Exits with 1 if a key is missing."""
    terminal, backend = Terminal(as_json), Backend(url)
    with terminal.progress() as progress:
        task = progress.add_task("Reading", total=None)
        uses, in_clear = asyncio.run(_survey(backend, lambda: progress.advance(task)))
    for use in uses:
        terminal.record(use._asdict() | {"can_drop": use.can_drop})
    terminal.record({"runs_in_clear": in_clear})
    if uses:
        rows = [[use.key, f"{use.live_runs:,}", f"{use.ended_runs:,}", use.verdict] for use in uses]
        terminal.table(["KEY", "LIVE RUNS", "ENDED RUNS", ""], rows)  # type: ignore[arg-type]
    else:
        terminal.line(f"Nothing is encrypted. To begin, put the output of `flarestep keys new` into {KEYS_VARIABLE}.")
    if uses and in_clear:
        terminal.line(f"{count_of(in_clear, 'run')} stored wholly in clear.")
    raise Exit(ExitCode.FAILED if any(use.is_missing for use in uses) else ExitCode.OK)


async def _survey(backend: Backend, on_run: Callable[[], object]) -> tuple[list[_Use], int]:
    counts: Counter[tuple[str, bool]] = Counter()

    async def count(run: RunStatus) -> None:
        with suppress(NotFoundError):  # it has been pruned since it was listed
            keys = await keys_of(client.adapter, RunAddress(run.workflow, run.instance_id))
            counts.update((key, run.state.finished) for key in keys or [_NO_KEY])
        on_run()

    async with AsyncClient(backend.existing()) as client:
        began_at, cursor = client.adapter.now(), None
        while True:
            page = await client.page(limit=_PAGE, cursor=cursor)
            await for_each(page.runs, count)
            if (cursor := page.cursor) is None:
                break
        facts = await key_facts(client.adapter)  # last, so that it covers what was written during the reading
    return _uses(facts, counts, began_at), counts[_NO_KEY, False] + counts[_NO_KEY, True]


def _uses(facts: KeyFacts, counts: Counter[tuple[str, bool]], since: int) -> list[_Use]:
    writing = {facts.writing, *(key for key, until in facts.in_use_until.items() if until > since)} - {None}
    others = {key for key, _ in counts if key != _NO_KEY} | {str(key) for key in writing}
    return [
        _Use(key, key in facts.held, key in writing, counts[key, False], counts[key, True])
        for key in dict.fromkeys([*facts.held, *sorted(others)])
    ]
