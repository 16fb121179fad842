"""The least of Cloudflare's API that the REST adapter accepts, so that what is timed is the client."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from typing import Any
from urllib.parse import parse_qs, urlsplit

from flarestep.core.model._params import read_params
from flarestep.core.model._records import write_record
from flarestep.core.values._json import unwrap_exact
from scripts.benchmarks.features import Job
from scripts.servers.ports import LOOPBACK


class _Api:
    """Runs nothing. An instance is complete at once, with the outcome that the real one would have."""

    def __init__(self) -> None:
        self._params: dict[str, Any] = {}
        self._event_bytes: dict[str, int] = {}

    def answer(self, route: list[str], query: str, body: Any) -> Any:
        match route:
            case [] if body is None:
                newest = islice(reversed(self._params), int(parse_qs(query)["per_page"][0]))
                return [{"id": instance, "status": "complete"} for instance in newest]
            case []:
                return self._create(body)
            case ["batch"]:
                return [self._create(item) for item in body]
            case [instance, "events", _]:
                self._event_bytes[instance] = self._event_bytes.get(instance, 0) + len(json.loads(unwrap_exact(body)))
                return {}
        return self._describe(route[0])

    def _create(self, item: dict[str, Any]) -> dict[str, Any]:
        self._params[item["instance_id"]] = item["params"]
        return {"id": item["instance_id"]}

    def _describe(self, instance: str) -> dict[str, Any]:
        output = read_params(self._params[instance], instance, 0).payload
        steps = []
        if isinstance(output, dict):
            job = Job(**output)
            output = self._event_bytes.get(instance, job.total)
            step = {"type": "step", "success": True, "output": write_record("value", json.dumps(job.value), 0)}
            steps = [step | {"name": f"same#{i}-1"} for i in range(job.count if job.feature == "step" else 0)]
        return {"status": "complete", "output": json.dumps(output), "steps": steps}


@contextmanager
def rest_mock() -> Iterator[str]:
    api = _Api()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
            route = url.path.partition("/instances")[2].split("/")[1:]
            reply = json.dumps({"success": True, "result": api.answer(route, url.query, json.loads(sent or "null"))})
            self.send_response_only(200)
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply.encode())

        do_POST = do_GET

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()
