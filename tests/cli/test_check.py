import json
import tomllib
from pathlib import Path

import pytest

from scripts.environment import ROOT

CONFIG, ENTRY, APP = "wrangler.toml", "src/entry.py", "src/app.py"
WORKFLOW_TABLE = '[[workflows]]\nname = "shop"\nbinding = "WORKFLOWS"\nclass_name = "Workflows"\n'
CLASS_NAME, RUNNER, DEFAULT = 'class_name = "Workflows"', 'names this class."""', 'fires schedules."""'
SCHEDULED = [
    (APP, "import Context,", "import Context, Cron,"),
    (APP, '"hello")', '"hello", cron=Cron("0 9 * * 1-5", name="mornings", payload={"name": "Ada"}))'),
]
ROUTED = "\n    def binding_for(self, workflow):\n        return "


@pytest.fixture(autouse=True)
def project(cli, folder, monkeypatch):
    cli("init", "shop")
    monkeypatch.chdir(folder / "shop")


def edit(*changes):
    for name, old, new in changes:
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new, 1))


def after(name, anchor, addition):
    return name, anchor, f"{anchor}\n{addition}"


def triggers(*crons):
    return CONFIG, "[secrets]", f"[triggers]\ncrons = {json.dumps(crons)}\n[secrets]"


def findings(cli, *options, code):
    return [
        each for each in cli("check", "--json", *options, code=code).records[0]["findings"] if each["level"] != "note"
    ]


@pytest.mark.parametrize(
    ("changes", "level", "words"),
    [
        ([(CONFIG, '"python_workers"', '"other"')], "error", 'compatibility_flags = ["other", "python_workers"]'),
        ([(CONFIG, "2026-12-01", "2025-09-01")], "error", "python_workflows, enable_python_external_sdk off"),
        ([(CONFIG, "2026-12-01", "2026-06-01")], "warning", "Python 3.14"),
        ([(CONFIG, "2026-12-01", "2999-01-01")], "error", "in the future"),
        ([(CONFIG, "2026-12-01", "1 Dec 2026")], "error", "YYYY-MM-DD"),
        ([(CONFIG, '"Workflows"', '"Flows"')], "error", 'class_name "Flows", which the main module lacks'),
        ([(CONFIG, '"WORKFLOWS"', '"FLOWS"')], "error", "uses the binding WORKFLOWS"),
        ([(CONFIG, WORKFLOW_TABLE, WORKFLOW_TABLE * 2)], "error", "2 Workflows have the binding"),
        ([(ENTRY, "registry = registry", "pass")], "error", "The class Workflows has no workflows"),
        ([(ENTRY, "registry = registry", "registry = type(registry)([])")], "error", "class Workflows lacks it"),
        ([(ENTRY, "class Default", "class Other")], "warning", "no class Default"),
        ([after(ENTRY, DEFAULT, f"{ROUTED}'SLOW'")], "error", 'binding = "SLOW"'),
        ([after(ENTRY, DEFAULT, f"{ROUTED}self.env.SLOW")], "error", "raises AttributeError"),
        ([after(ENTRY, DEFAULT, f"{ROUTED}None")], "warning", "gives no binding"),
        ([after(CONFIG, CLASS_NAME, "limits.steps = 100")], "error", "allows 100 steps"),
        ([after(CONFIG, CLASS_NAME, "limits.steps = 20000")], "warning", "max_steps = 20000"),
        ([after(ENTRY, RUNNER, "    max_steps = 25_000")], "error", "limits.steps = 25000"),
        ([after(ENTRY, RUNNER, "    blobs_binding = 'LARGE'")], "warning", 'binding = "LARGE"'),
        ([(CONFIG, '["FLARESTEP_TOKEN"]', '["KEY"]')], "warning", 'required = ["KEY", "FLARESTEP_TOKEN"]'),
        ([(CONFIG, "[secrets]", '[vars]\nFLARESTEP_TOKEN = "x"\n[secrets]')], "error", "secret put FLARESTEP_TOKEN"),
        ([after(CONFIG, CLASS_NAME, 'schedules = "0 9 * * *"')], "warning", "Use cron=Cron"),
        ([*SCHEDULED, triggers("0 9 * * 1-5")], "error", 'crons = ["0 9 * * MON-FRI"]'),
        ([*SCHEDULED, triggers("0 9 * * 0")], "error", "not in Cloudflare's cron dialect"),
        ([*SCHEDULED, (ENTRY, "class Default", "class Other")], "error", "fires only if"),
        (
            [
                *SCHEDULED,
                triggers("* * * * *"),
                after(CONFIG, CLASS_NAME, 'default_retention.error_retention = "1 day"'),
            ],
            "error",
            "retention = '1 day'",
        ),
    ],
)
def test_a_mismatch_is_found(cli, changes, level, words):
    edit(*changes)
    found = findings(cli, code=int(level == "error"))
    assert any(each["level"] == level and words in f"{each['message']} {each['fix']}" for each in found), found


@pytest.mark.parametrize("changes", [SCHEDULED, [(CONFIG, WORKFLOW_TABLE, "")]])
def test_what_it_prints_mends_the_file(cli, changes):
    edit(*changes)
    (finding,) = findings(cli, code=1)
    assert all(line in cli("check", code=1).out for line in finding["fix"].splitlines())
    Path(CONFIG).write_text(Path(CONFIG).read_text() + finding["fix"])
    assert findings(cli, code=0) == []


def test_an_environment_does_not_inherit_bindings(cli):
    Path(CONFIG).write_text(Path(CONFIG).read_text() + '[env.staging]\nname = "staging"\n')
    fixes = [finding["fix"] for finding in findings(cli, "--env", "staging", code=1)]
    Path(CONFIG).write_text(Path(CONFIG).read_text() + "\n".join(fixes))
    assert findings(cli, "--env", "staging", code=0) == []
    assert "It has ['staging']" in cli("check", "--env", "live", code=2).err


def test_jsonc_as_an_editor_saves_it(cli):
    edit(*SCHEDULED)
    settings = json.dumps(tomllib.loads(Path(CONFIG).read_text()), indent=2)[:-2]
    text = f'// The shop\n{settings}, /* "a": 1 */\n"$schema": "https://example.com//schema",\n'.replace("\n", "\r\n")
    Path("wrangler.jsonc").write_text(text + "}", encoding="utf-8-sig")
    assert "Keep one" in cli("check", code=1).out
    Path(CONFIG).unlink()
    (finding,) = findings(cli, code=1)
    Path("wrangler.jsonc").write_text(text + finding["fix"] + "}")
    assert findings(cli, code=0) == []


def test_a_main_module_may_use_what_only_a_worker_has(cli):
    imports = "import js\nfrom pyodide.ffi import to_js\nfrom workers import Response, WorkerEntrypoint\nfrom app"
    edit((ENTRY, "from app", imports), (ENTRY, "cloudflare.DispatchEntrypoint", "WorkerEntrypoint"))
    assert findings(cli, code=0) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((CONFIG, '"src/entry.py"', "src/entry.py"), "line 2,"),
        ((CONFIG, CLASS_NAME, ""), "workflows.0.class_name: Field required"),
        ((CONFIG, '"2026-12-01"', "2026-12-01"), "compatibility_date: Input should be a valid string"),
        ((CONFIG, "entry.py", "index.js"), "no Python file"),
        ((APP, "import BaseModel", "import Absent"), "app.py, line 2: ImportError"),
    ],
)
def test_an_unreadable_project_is_explained(cli, change, words):
    edit(change)
    assert words in cli("check", code=2).err


def test_a_folder_without_a_project(cli, folder):
    assert "flarestep init" in cli("check", "--config", folder, code=2).err


def test_workflows_routed_to_two_bindings(cli):
    second = '[[workflows]]\nname = "slow"\nbinding = "SLOW"\nclass_name = "Slow"\n'
    edit(
        (CONFIG, "[secrets]", f"{second}[secrets]"),
        (ENTRY, "class Default", "class Slow(Workflows):\n    pass\n\nclass Default"),
        after(ENTRY, DEFAULT, f"{ROUTED}self.env.SLOW if workflow == 'hello' else 'WORKFLOWS'"),
    )
    assert findings(cli, code=0) == []


def test_this_repositorys_worker_passes(spawn):
    output, errors = spawn("check", "--config", ROOT).communicate()
    assert ": 0 errors" in output, output + errors


def test_a_slow_import_is_a_warning_that_names_what_it_loads(cli):
    Path("src/heavy").mkdir()
    for name in ("__init__", *"abcde"):
        Path(f"src/heavy/{name}.py").touch()
    work = "import time\nuntil = time.thread_time() + 0.4\nwhile time.thread_time() < until:\n    pass\n"
    edit((ENTRY, "from app", f"from heavy import a, b, c, d, e\n{work}from app"))
    [finding] = findings(cli, code=0)
    assert (finding["level"], "heavy (6 modules)" in finding["message"]) == ("warning", True)
