"""Follows the tutorial, and each guide that shows a terminal, from top to bottom, in an empty folder.

A Python block names its file in its first line, and replaces that file. In a `console` block, a line that starts with
`$` is run. It has to print the lines below it, in which `…` stands for any text, and to exit with 0 unless a comment
says `# exits with N`. `pywrangler dev` needs the internet, so the project is served by the tests' own workerd instead.
"""

import subprocess
import sys

import pytest

from scripts.environment import ROOT
from tests.docs.pages import PAGES, environment, is_walkthrough, name_of
from tests.docs.terminal import check


@pytest.mark.parametrize("page", list(filter(is_walkthrough, PAGES)), ids=name_of)
def test_the_commands_print_what_the_page_shows(page, tmp_path):
    # A page rewrites a file within one second, which bytecode would not notice.
    command = [sys.executable, "-u", "-B", "-P", "-m", "tests.docs.terminal", page]
    variables = environment() | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("code", "output"), [(1, "one 2 three"), (0, "one 2"), (0, "three one")])
def test_another_outcome_is_noticed(code, output):
    check("count", "one …\nthree\n", 0, "one 2\n  three")
    with pytest.raises(AssertionError, match="The page shows"):
        check("count", "one …\nthree\n", code, output)
