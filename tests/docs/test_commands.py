"""Shell examples that need an account or a server cannot be run, but the command has to accept their options."""

import re
import shlex

import pytest
import typer

from flarestep.cli._main import _application
from tests.docs.pages import PAGES, blocks_of, name_of

CALL = re.compile(r"""(?:^|[|&(] ?|uv run )flarestep ((?:'[^']*'|"[^"]*"|[^'"|&#>)\n])+)""", re.MULTILINE)


def calls_of(page):
    return [call for block in blocks_of(page, "sh") for call in CALL.findall(block.replace("\\\n", " "))]


def parse(call):
    words = shlex.split(call)
    command = typer.main.get_command(_application(words[0]))
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    if words and hasattr(command, "commands"):
        raise LookupError(f"No such command: {words[0]}")
    command.make_context("flarestep", words)


@pytest.mark.parametrize("page", [page for page in PAGES if calls_of(page)], ids=name_of)
def test_the_commands_and_their_options_exist(page):
    for call in calls_of(page):
        parse(call)


@pytest.mark.parametrize("call", ["lsit", "list --stat failed", "cron instal"])
def test_a_mistake_is_noticed(call):
    with pytest.raises(Exception, match="No such"):
        parse(call)
