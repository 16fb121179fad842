"""Cloudflare's REST API, served by translating each request for workerd's local explorer API.

Every result is checked against the official client's model of it. Where the real service's behaviour is not documented,
an attribute picks among the plausible ones.
"""

import json
import re
from collections import Counter
from datetime import UTC, datetime, timedelta

import httpx
from cloudflare.types.workflows import (
    InstanceBulkResponse,
    InstanceCreateResponse,
    InstanceGetResponse,
    InstanceListResponse,
    InstanceStepResponse,
)
from cloudflare.types.workflows.instances import EventCreateResponse, StatusEditResponse

from tests.client.loopback import TOKEN, Answer

ACCOUNT = "0123456789abcdef0123456789abcdef"
DUPLICATE_BEHAVIOURS = ("omit", "refuse the batch", "stop at the first", "list as created")
LONGEST_OUTPUT = 1024
_ROUTE = re.compile(
    rf"/accounts/{ACCOUNT}/workflows/([\w-]+)/instances(?:/([^/]+))?(?:/(status|step|events/[\w-]{{1,100}}))?"
)
_VERSIONS = {"version_id": "version", "workflow_id": "workflow"}
_RETRIES = {"retries": {"limit": 1, "delay": "[dynamic]"}, "timeout": 1}


def success(result, **more):
    return Answer(200, {"success": True, "errors": [], "messages": [], "result": result, **more})


def failure(status, code, token):
    errors = [{"code": code, "message": f"workflows.api.error.{token}"}]
    return Answer(status, {"success": False, "errors": errors, "messages": [], "result": None})


def checked(model, result):
    model.model_validate(result)
    return result


def details(facts, query):
    """An instance as the API gives it: with long outputs cut, or with no steps at all."""

    def cut(step):
        is_long = len(step.get("output") or "") > LONGEST_OUTPUT
        return step | {"output": step["output"][:LONGEST_OUTPUT] + "[truncated output]"} if is_long else step

    return success(facts | {"steps": [] if query.get("simple") == "true" else list(map(cut, facts["steps"]))})


def whole_output(output):
    return success(checked(InstanceStepResponse, {"status": "complete", "error": None, "output": output}))


class _Refused(Exception):
    pass


class RestTranslator:
    duplicates = "omit"
    duplicate_status = 409
    as_text = False
    """Whether params and outputs are given as JSON text, as the schema says, or as values."""

    def __init__(self, worker_url):
        self.explorer = httpx.Client(
            base_url=f"{worker_url}/cdn-cgi/local/explorer/api/workflows", timeout=60, verify=False
        )
        self.terminating = Counter()

    def __call__(self, seen):
        if seen.headers.get("authorization") != f"Bearer {TOKEN}":
            return failure(403, 10000, "authentication")
        if not (route := _ROUTE.fullmatch(seen.path)):
            return failure(404, 7003, "no_route")
        workflow, instance, action = route.groups()
        path = f"/{workflow}/instances"
        try:
            match seen.method, instance, action:
                case "POST", None, None:
                    return success(checked(InstanceCreateResponse, self._create(path, seen.json)))
                case "POST", "batch", None:
                    return success(
                        [checked(InstanceBulkResponse, each) for each in self._create_batch(path, seen.json)]
                    )
                case "GET", None, None:
                    return self._list(path, seen.query)
                case "GET", _, None:
                    return details(self._describe(f"{path}/{instance}"), seen.query)
                case "GET", _, "step":
                    return self._step(f"{path}/{instance}", **seen.query)
                case "PATCH", _, "status":
                    return success(checked(StatusEditResponse, self._change(f"{path}/{instance}", seen.json)))
                case "POST", _, _:
                    self._refuse_if_ended(f"{path}/{instance}", "instance.in_finite_state")
                    self._ask("POST", f"{path}/{instance}/{action}", json=seen.json)
                    sent = {"instanceId": instance, "timestamp": datetime.now(UTC).isoformat()}
                    return success(checked(EventCreateResponse, sent))
        except _Refused as refused:
            return refused.args[0]

    def _ask(self, method, path, **options):
        reply = self.explorer.request(method, path, **options)
        if reply.is_success:
            return reply.json()
        if "already_exists" in reply.text:
            raise _Refused(self._duplicate())
        if reply.status_code == 404:
            unknown = (10400, "instance.not_found") if "instance" in reply.text else (10200, "workflow.not_found")
            raise _Refused(failure(404, *unknown))
        raise _Refused(failure(500, 10001, f"internal_server {reply.text}"))

    def _duplicate(self):
        return failure(self.duplicate_status, 10405, "instance.already_exists")

    def _create(self, path, body):
        self._ask("POST", path, json={"id": body["instance_id"], "params": body["params"]})
        return _queued(body)

    def _create_batch(self, path, bodies):
        assert 1 <= len(bodies) <= 100
        exists = [self.explorer.get(f"{path}/{body['instance_id']}").is_success for body in bodies]
        if any(exists) and self.duplicates == "refuse the batch":
            raise _Refused(self._duplicate())
        for body, is_duplicate in zip(bodies, exists, strict=True):
            if not is_duplicate or self.duplicates == "stop at the first":
                yield self._create(path, body)
            elif self.duplicates == "list as created":
                yield _queued(body)

    def _list(self, path, query):
        assert query.get("direction", "desc") == "desc"
        page = int(query.get("cursor", "page-1").removeprefix("page-"))
        filters = {key: value for key, value in query.items() if key not in ("cursor", "direction")}
        data = self._ask("GET", path, params=filters | {"page": page})
        created = [item for item in data["result"] if "created_on" in item]  # not the ids that were only looked up
        items = [item | _VERSIONS | {"modified_on": item["created_on"]} for item in created]
        more = {"cursor": f"page-{page + 1}"} if page < data["result_info"]["total_pages"] else {}
        return success([checked(InstanceListResponse, item) for item in items], result_info=more)

    def _describe(self, path):
        facts = self._ask("GET", path)["result"]
        facts["steps"] = [_translate_step(step) for step in facts["steps"]]
        facts |= {"trigger": {"source": "api"}, "versionId": "version"}
        if facts["status"] == "running" and self.terminating[path]:
            facts["status"] = "rollingBack"
        # An instance that has not begun to run has no log, from which the explorer takes this time.
        facts["queued"] = facts["queued"] or datetime.now(UTC).isoformat()
        texts = checked(InstanceGetResponse, facts | {key: json.dumps(facts[key]) for key in ("params", "output")})
        return texts if self.as_text else facts

    def _step(self, path, name, type):
        [step] = [step for step in self._describe(path)["steps"] if (step["name"], step["type"]) == (name, type)]
        return whole_output(json.loads(step["output"]))

    def _change(self, path, body):
        if is_terminate := body["status"] == "terminate":
            self._refuse_if_ended(path, "instance.cannot_terminate")
        self.terminating[path] += is_terminate
        try:
            return self._ask("PATCH", f"{path}/status", json=body)["result"]
        finally:
            self.terminating[path] -= is_terminate

    def _refuse_if_ended(self, path, token):
        if self._ask("GET", path)["result"]["status"] in ("complete", "errored", "terminated"):
            raise _Refused(failure(400, 10002, token))


def _queued(body):
    return {"id": body["instance_id"], "status": "queued", **_VERSIONS}


def _translate_step(step):
    if step["type"] == "sleep":  # the explorer does not say when an open sleep ends
        return step | {"end": step["end"] or (datetime.now(UTC) + timedelta(days=1)).isoformat()}
    if step["type"] == "waitForEvent":
        return step | {"output": step["output"] and json.dumps(step["output"]["payload"])}
    config = _RETRIES | {"timeout": (step.get("config") or _RETRIES)["timeout"]}
    return step | {"config": config, "output": json.dumps(step["output"]) if "output" in step else None}
