"""The ways in to flarestep, behind the verbs that the suite times."""

import json
import subprocess
from functools import partial
from inspect import isawaitable
from typing import Any

from flarestep import AsyncClient, Client, RunFailedError
from scripts.benchmarks.features import TICK, Job, exercise
from scripts.benchmarks.harness._processes import COMMAND
from scripts.environment import ROOT

PATIENCE = "5m"
_PAGE = 50


async def _answer(given: Any) -> Any:
    return await given if isawaitable(given) else given


async def outcome_of(run: Any) -> Any:
    """Its result, or the type of its error."""
    try:
        return await _answer(run.result(PATIENCE))
    except RunFailedError as error:
        return error.status.error and error.status.error.type


def _events(job: Job) -> range:
    return range(job.count if job.feature == "event" else 0)


class Interface:
    """Acts through `actor`, and keeps `client` for what is not timed. The runs of a job have its id as their tag.

    A blocking actor holds up this event loop, on which nothing else runs.
    """

    def __init__(self, client: AsyncClient, actor: Client | None = None) -> None:
        self.client = client
        self._actor: Any = actor or client

    async def run(self, job: Job) -> Any:
        """Take a run of `exercise` to its end, and give its outcome."""
        run = await _answer(self._actor.dispatch(exercise, job, id=job.id))
        for _ in _events(job):
            await _answer(run.send_event(TICK, job.value))
        return await outcome_of(run)

    async def send_or_start(self, job: Job) -> None:
        for _ in _events(job):
            await _answer(self._actor.send_or_start(exercise, job, TICK, job.value, id=job.id))

    async def dispatch(self, workflow: str, value: Any, **options: Any) -> str:
        return str((await _answer(self._actor.dispatch(workflow, value, **options))).id)

    async def dispatch_many(self, workflow: str, job: Job) -> list[str]:
        runs = await _answer(self._actor.dispatch_many(workflow, [job.value] * job.count, tags={"job": job.id}))
        return [run.id for run in runs]

    async def listed(self, limit: int, job: Job | None = None) -> int:
        return len((await _answer(self._actor.page(limit=limit, **{"tags": {"job": job.id}} if job else {}))).runs)

    async def counted(self, job: Job) -> int:
        return int((await _answer(self._actor.counts(tags={"job": job.id}))).total)

    async def waiting_in_overview(self, workflow: str) -> int:
        return int((await _answer(self._actor.overview(workflow))).counts.of("waiting"))

    async def control_all(self, action: str, job: Job) -> int:
        return int((await _answer(getattr(self._actor, action)(tags={"job": job.id}))).count("done"))

    async def step_outputs(self, job: Job, *, in_pages: bool = False) -> list[Any]:
        run, steps, cursor = self._actor.get(exercise, job.id), [], None
        while True:
            page = await _answer(run.history(limit=_PAGE if in_pages else None, cursor=cursor))
            steps += page.steps
            if (cursor := page.cursor) is None:
                return [json.loads(step.output_json or "null") for step in steps]

    async def streamed(self, job: Job) -> list[Any]:
        items = self._actor.get(exercise, job.id).stream()
        return [item.value async for item in items] if self._actor is self.client else [item.value for item in items]

    async def replayed(self, workflow: str) -> int:
        raise NotImplementedError("Only the command replays live runs.")


class Command(Interface):
    def __init__(self, client: AsyncClient, url: str) -> None:
        super().__init__(client)
        self._url = url

    def _call(self, *words: str, payloads: list[Any] | None = None) -> list[dict[str, Any]]:
        command = [str(COMMAND), *words, "--url", self._url, "--json"]
        lines = "\n".join(map(json.dumps, payloads or []))
        done = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", cwd=ROOT)
        if done.returncode not in (0, 1):  # 1 is for a run that failed
            raise RuntimeError(f"flarestep {words[0]} exited with {done.returncode}: {done.stdout}{done.stderr}")
        return [json.loads(line) for line in done.stdout.splitlines()]

    async def run(self, job: Job) -> Any:
        start = partial(self._call, "dispatch", exercise.name, "-", "--id", job.id, payloads=[vars(job)])
        if _events(job):
            start()
        for _ in _events(job):
            self._call("send", exercise.name, job.id, TICK, "-", payloads=[job.value])
        (status,) = start("--timeout", PATIENCE)
        return status["error"]["type"] if status["error"] else status["output"]

    async def send_or_start(self, job: Job) -> None:
        for _ in _events(job):
            self._call(
                "send", exercise.name, job.id, TICK, "-", "--or-start", json.dumps(vars(job)), payloads=[job.value]
            )

    async def dispatch(self, workflow: str, value: Any, **options: Any) -> str:
        flags = [f"--{name}={given}" for name, given in options.items()]
        return str(self._call("dispatch", workflow, "-", *flags, payloads=[value])[0]["id"])

    async def dispatch_many(self, workflow: str, job: Job) -> list[str]:
        options = ["--lines", "-", "--batch", job.id, "--tag", f"job={job.id}"]
        records = self._call("dispatch", workflow, *options, payloads=[job.value] * job.count)
        return [record["id"] for record in records if record.get("created")]

    async def listed(self, limit: int, job: Job | None = None) -> int:
        return len(self._call("list", "--limit", str(limit), *(["--tag", f"job={job.id}"] if job else [])))

    async def counted(self, job: Job) -> int:
        return int(self._call("counts", "--tag", f"job={job.id}")[-1]["total"])

    async def waiting_in_overview(self, workflow: str) -> int:
        return int(self._call("overview", "--workflow", workflow)[0]["workflows"][0]["counts"]["waiting"])

    async def control_all(self, action: str, job: Job) -> int:
        return int(self._call(action, "--tag", f"job={job.id}", "--yes")[-1]["done"])

    async def step_outputs(self, job: Job, *, in_pages: bool = False) -> list[Any]:
        return [step["output"] for step in self._call("show", exercise.name, job.id)[0]["steps"]]

    async def streamed(self, job: Job) -> list[Any]:
        return [item["value"] for item in self._call("watch", exercise.name, job.id)]

    async def replayed(self, workflow: str) -> int:
        return int(self._call("replay", "--app", "scripts.benchmarks.features", "--workflow", workflow)[-1]["runs"])
