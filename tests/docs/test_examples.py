"""Runs every Python block of the README and the docs, page by page, in an empty folder.

A block that starts with a comment naming a file, such as `# app.py`, is saved under that name and imported, or run by
pytest if the name starts with `test_`. The other blocks run in order as one script that may use `await`. If the page
has an `app.py` with a `registry`, a worker serves it meanwhile on the store in `FLARESTEP_URL`.

The tutorial and some guides are run by `test_walkthroughs.py` instead.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import FILE_NAME, PAGES, blocks_of, environment, is_walkthrough, name_of

WITH_EXAMPLES = [page for page in PAGES if blocks_of(page, "python") and not is_walkthrough(page)]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_the_examples_run(page, tmp_path, request):
    files, script = [], []
    for block in blocks_of(page, "python"):
        if named := FILE_NAME.match(block):
            files.append(path := tmp_path / named[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text((path.read_text() + "\n\n" if path.exists() else "") + block)
        else:
            script.append(block)
    (tmp_path / "script.txt").write_text("\n\n".join(script))
    tests = sorted({str(path) for path in files if path.name.startswith("test_")})
    modules = [str(path) for path in dict.fromkeys(files) if str(path) not in tests]
    variables = environment() | {
        "FLARESTEP_URL": "sqlite:///runs.db",
        "FLARESTEP_TOKEN": "a-token-for-the-examples",
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(tmp_path), *(str(path.parent) for path in files)])),
    }
    if any("DATABASE_URL" in block for block in script):
        variables["DATABASE_URL"] = request.getfixturevalue("shared_postgres").new_database()
    commands = [[str(Path(__file__).with_name("run_page.py")), *modules]] if script or modules else []
    if tests:
        commands.append(["-m", "pytest", "-q", *tests])
    for command in commands:
        done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
