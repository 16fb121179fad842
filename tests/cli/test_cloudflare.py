"""The verbs against the conformance Worker on workerd, and against a mock of the REST API."""

import json
import re
import shlex
import uuid

import httpx
import pytest

from scripts.servers.ports import LOOPBACK, free_port, is_listening
from tests.client.loopback import Loopback
from tests.client.rest_translator import failure, success
from tests.conformance.backends import TOKEN
from tests.support import wait_for


@pytest.fixture
def worker(conformance_worker, monkeypatch):
    monkeypatch.setenv("FLARESTEP_URL", f"{conformance_worker.url}/flows")
    monkeypatch.setenv("FLARESTEP_TOKEN", TOKEN)


def test_a_blocked_run_is_resolved_on_workerd(cli, worker):
    run, plan = ("effects/charge", uuid.uuid4().hex), '{"firings": ["lose reply"], "recover": "none"}'
    blocked = cli("dispatch", run[0], plan, "--id", run[1], "--wait", code=6)
    assert re.search(r"^charge +effect +blocked +1 ", cli("show", *run).out, re.M)
    remedy = re.search(r"^  flarestep (.*--done) RESULT_JSON", blocked.err, re.M)[1]
    cli(*shlex.split(remedy), '"by hand"')
    cli("send", *run, "go")
    wait_for(lambda: cli("show", *run, "--json").records[0]["state"] != "blocked", "the answer to be taken")
    assert cli("result", *run).out == '"by hand"\n'
    assert "--repeat-effects" in cli("restart", *run, code=4).err


def test_show_says_what_a_failed_refund_has_left_in_effect(cli, worker):
    run = "inspected/refund", uuid.uuid4().hex
    cli("dispatch", run[0], "--id", run[1], "--wait", code=1)
    shown = cli("show", *run).out
    assert re.search(r"^charge: Its undo failed, .* Provider's key: \w{32}$", shown, re.M)
    assert ("label: It was undone." in shown, 'would repeat "charge", "reserve"' in shown) == (True, True)


def test_show_gives_a_child_one_row_with_its_state(cli, worker):
    run = "inspected/parent", uuid.uuid4().hex
    cli("dispatch", run[0], "--id", run[1])
    wait_for(lambda: "a child that is blocked" in cli("show", *run).out, "the child to block")
    [call] = cli("show", *run, "--json").records[0]["calls"]
    assert (call["name"], call["kind"], call["state"]) == ("inspected/doubt", "child", "blocked")
    assert '{"charge": string}' in cli("show", *call["runs"][0].values()).out


def test_serve_gives_the_inspector_over_a_worker(cli, worker, spawn, monkeypatch):
    run_id, port = uuid.uuid4().hex, free_port()
    cli("dispatch", "inspected/approvals", "--id", run_id)
    spawn("serve", "--port", str(port))
    wait_for(lambda: is_listening(port), "the server")
    with httpx.Client(base_url=f"http://{LOOPBACK}:{port}/ui/", follow_redirects=True, timeout=60) as http:
        assert "Runs that ended" in http.post("sign-in", data={"token": TOKEN}).text
        wait_for(lambda: f"<title>{run_id} " in http.get("find", params={"q": run_id}).text, "the run to be found")
    monkeypatch.delenv("FLARESTEP_TOKEN")
    assert "Set FLARESTEP_TOKEN" in cli("serve", code=2).err


def test_control_on_workerd(cli, worker):
    run = "events/deadline", uuid.uuid4().hex

    def reaches(state):
        wait_for(lambda: cli("show", *run, "--json").records[0]["state"] == state, state)

    cli("dispatch", run[0], "600", "--id", run[1])
    reaches("waiting")
    cli("pause", *run)
    reaches("paused")
    cli("resume", *run)
    reaches("waiting")
    cli("cancel", *run)
    assert "was cancelled" in cli("result", *run, code=1).err


def test_refusals_on_workerd(cli, worker, monkeypatch):
    run = "failures/uncaught", uuid.uuid4().hex
    assert "Insufficient funds" in cli("dispatch", run[0], "--id", run[1], "--wait", code=1).err
    assert "to go on from its failure" in cli("retry", *run).out
    wait_for(lambda: run[1] in cli("list", "--key", run[1], "--state", "failed").out, "the run to be listed")
    assert "Unknown workflow" in cli("dispatch", "absent", code=3).err
    assert "There is no run" in cli("show", run[0], "absent", code=3).err
    for words in (["run", "echo"], ["worker"], ["tick"], ["serve", "--work"], ["cron", "install", "--dry-run"]):
        assert "needs a sqlite:, postgresql: or redis: URL" in cli(*words, code=4).err
    monkeypatch.setenv("FLARESTEP_TOKEN", "mistaken")
    assert "Check FLARESTEP_TOKEN" in cli("show", *run, code=4).err


def test_a_line_that_the_worker_refuses_is_named(cli, worker, folder):
    (folder / "lines").write_text('"one"\n2\n"one"\n')
    words = "dispatch", "failures/caught", "--lines", "lines", "--batch", uuid.uuid4().hex
    first = cli(*words, code=1)
    assert (first.out, first.err[:8]) == ("Started 2 runs; 1 bad and not started.\n", "Line 2: ")
    assert cli(*words, code=1).out == "Started 0 runs; 2 existed already; 1 bad and not started.\n"


class Api:
    """Keeps instances, and runs none."""

    def __init__(self):
        self.instances, self.changes, self.capacity, self.is_readable = {}, [], 1000, True

    def __call__(self, seen):
        body, path = seen.json, seen.path.removeprefix("/accounts/acme/workflows/shop/instances")
        match seen.method, path.split("/")[1:]:
            case "POST", [] | ["batch"] if len(self.instances) >= self.capacity:
                return failure(429, 10429, "refused")._replace(headers=[("retry-after", "300")])
            case "POST", [] if body["instance_id"] in self.instances:
                return failure(409, 10405, "refused")
            case "POST", [] | ["batch"]:
                new = [each for each in (body if path else [body]) if each["instance_id"] not in self.instances]
                for each in new:
                    facts = {"id": each["instance_id"], "status": "running", "steps": [], "params": each["params"]}
                    self.instances[facts["id"]] = facts | {"created_on": "2027-01-01T00:00:00Z"}
                return success([{"id": each["instance_id"]} for each in new])
            case "GET", _ if not self.is_readable:
                return failure(403, 10000, "refused")
            case "GET", []:
                return success(list(self.instances.values()))
            case _, [instance, *_] if instance not in self.instances:
                return failure(404, 10400, "refused")
            case "GET", [instance]:
                return success(self.instances[instance])
            case _, [_, *rest]:
                self.changes.append((rest, body))
                return success({})


@pytest.fixture
def api(monkeypatch):
    with Loopback(Api()) as server:
        monkeypatch.setenv("CLOUDFLARE_API_BASE_URL", server.url)
        monkeypatch.setenv("CLOUDFLARE_API_TOKEN", "api-token")
        monkeypatch.setenv("FLARESTEP_URL", "cloudflare://acme/shop")
        yield server.app


def test_the_verbs_over_rest(cli, api):
    cli("dispatch", "checkout", '{"number": 7}', "--id", "o7")
    _, workflow, run_id, *_ = cli("list").out.splitlines()[1].split()
    shown = cli("show", workflow, run_id, "--json").records[0]
    assert (shown["workflow"], shown["id"], shown["payload"]) == ("checkout", "o7", {"number": 7})
    cli("send", "checkout", "o7", "approve", "true")
    cli("cancel", workflow, run_id)
    assert [route for route, _ in api.changes] == [["events", "approve"], ["status"]]
    assert api.changes[1][1] == {"status": "terminate", "rollback": True}
    api.instances[run_id] |= {"status": "complete", "output": {"total": 3}}
    assert json.loads(cli("result", "checkout", "o7").out) == {"total": 3}


def test_refusals_over_rest(cli, api, monkeypatch):
    assert "Leave --workflow out" in cli("list", "--workflow", "checkout", code=4).err
    assert "cannot list blocked" in cli("list", "--state", "blocked", code=4).err
    api.capacity = 0
    assert re.search(r"pass --id wf_[\w-]+\.", cli("dispatch", "checkout", code=5).err)
    monkeypatch.delenv("CLOUDFLARE_API_TOKEN")
    assert cli("list", code=2).err == "Error: Cloudflare's API needs CLOUDFLARE_API_TOKEN. Set it.\n"


def test_a_file_cut_short_by_an_outage_says_so_and_can_be_rerun(cli, api, folder):
    (folder / "lines").write_text("".join(f'{{"number": {number}}}\n' for number in range(250)))
    api.capacity = 100
    cut_short = cli("dispatch", "checkout", "--lines", "lines", code=5)
    assert cut_short.out == "Started 100 runs; 150 not confirmed.\n"
    assert "Run the same command again" in cut_short.err
    api.capacity = 1000
    assert cli("dispatch", "checkout", "--lines", "lines").out == "Started 150 runs; 100 existed already.\n"
    assert sorted(each["params"]["payload"]["number"] for each in api.instances.values()) == list(range(250))


def test_losing_the_backend_while_waiting_does_not_invite_a_second_run(cli, api):
    api.is_readable = False
    dispatched, error = map(json.loads, cli("dispatch", "checkout", "--wait", "--json", code=4).err.splitlines())
    assert list(api.instances) == [dispatched["id"]]
    assert error["message"].endswith(f"flarestep result checkout {dispatched['id']}")
