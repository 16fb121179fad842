import json
import re
import tomllib
from pathlib import Path

import pytest

from tests.cli.test_check import APP, CONFIG, ENTRY, edit, findings, project  # noqa: F401

BINDING = '[[durable_objects.bindings]]\nname = "COORDINATOR"\nclass_name = "Coordinator"\n'
MIGRATION = '[[migrations]]\ntag = "coordinator"\nnew_sqlite_classes = ["Coordinator"]\n'
RENAMED = '[[migrations]]\ntag = "v2"\nrenamed_classes = [{from = "Old", to = "Coordinator"}]\n'
EXPORT = '[exports.{}]\ntype = "durable-object"\nstorage = "sqlite"\n'


def append(name, text):
    Path(name).write_text(f"{Path(name).read_text()}\n{text}\n")


def remove_coordinator():
    edit((CONFIG, BINDING, ""), (CONFIG, MIGRATION, ""))
    Path(ENTRY).write_text(re.sub(r"class Coordinator.*\n.*\n", "", Path(ENTRY).read_text()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((CONFIG, BINDING, ""), "not bound as COORDINATOR"),
        ((CONFIG, MIGRATION, ""), 'new_sqlite_classes = ["Coordinator"]'),
        ((CONFIG, MIGRATION, EXPORT.format("Other")), "[exports.Coordinator]"),
        ((CONFIG, MIGRATION, MIGRATION + '[[migrations]]\ntag = "2"\ndeleted_classes = ["Coordinator"]\n'), "tor-2"),
        ((CONFIG, "new_sqlite_classes", "new_classes"), "needs SQLite"),
        ((ENTRY, "class Coordinator", "class Other"), "not a coordinator in the main module"),
        ((ENTRY, "registry = registry", "registry = registry\n    coordinator_binding = 'C'"), "differ in"),
    ],
)
def test_a_mismatch_is_found(cli, change, words):
    edit(change)
    (finding,) = findings(cli, code=1)
    assert words in f"{finding['message']} {finding['fix']}"


@pytest.mark.parametrize(
    "created", [MIGRATION.replace('"Coordinator"', '"Old"') + RENAMED, EXPORT.format("Coordinator")]
)
def test_the_class_may_be_renamed_or_declared_as_an_export(cli, created):
    edit((CONFIG, MIGRATION, created))
    assert findings(cli, code=0) == []


@pytest.mark.parametrize(
    ("source", "feature"),
    [
        ("from flarestep import Limit as L\nL('a', rate='1/s')", "Limit"),
        ("import flarestep\nflarestep.Debounce('1s')", "Debounce"),
        ("async def f(ctx):\n    await ctx.continue_as_new(1)", "continue_as_new"),
        ("def f(client):\n    client.send_or_start(1)", "send_or_start"),
        ("from flarestep import Context\nasync def f(c: Context): await c.publish(1)", "publish"),
        ("from flarestep import current_step\nasync def f(): await current_step().publish(1)", "publish"),
    ],
)
def test_it_asks_for_a_coordinator_when_a_feature_needs_one(cli, source, feature):
    remove_coordinator()
    Path("src/more.py").write_text(source)
    for_module, *for_config = findings(cli, code=1)
    assert for_module["message"].startswith(f"{feature} (src/more.py, line 2) needs a coordinator")
    append(ENTRY, for_module["fix"])
    append(CONFIG, "\n".join(finding["fix"] for finding in for_config))
    assert findings(cli, code=0) == []


def test_a_worker_that_shares_nothing_needs_none(cli):
    remove_coordinator()
    Path("src/more.py").write_text("from limits import Limit\nLimit(1)\ndef f(queue):\n    queue.publish(1)")
    assert findings(cli, code=0) == []


def test_a_transaction_is_pointed_out_unless_it_is_another_librarys(cli):
    source = "from flarestep import Context\nasync def f(c: Context, db):\n  db.transaction()\n  c.transaction()"
    Path("src/more.py").write_text(source)
    (finding,) = findings(cli, code=0)
    assert finding["message"].startswith("ctx.transaction (src/more.py, line 4) needs Postgres or SQLite")


def test_what_it_prints_mends_jsonc(cli):
    edit((CONFIG, BINDING, ""), (CONFIG, MIGRATION, ""))
    opening = json.dumps(tomllib.loads(Path(CONFIG).read_text()))[:-1]
    Path(CONFIG).unlink()
    Path("wrangler.jsonc").write_text(opening + "}")
    fixes = [finding["fix"] for finding in findings(cli, code=1)]
    Path("wrangler.jsonc").write_text(",".join([opening, *fixes]) + "}")
    assert findings(cli, code=0) == []
