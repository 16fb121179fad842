"""What this process's worker does, as the interceptor shows it. Summed over the workers, it is what they all do."""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric

from flarestep.core.model._envelope import Envelope
from flarestep.core.model._keys import StepKey, unescape
from flarestep.core.model._status import State
from flarestep.core.replay._current import CurrentStep
from flarestep.core.replay._interceptor import Interceptor, Invocation
from flarestep.core.values._retry_after import RetryAfter
from flarestep.runtime.metrics._labels import MAX_LIMITS, MAX_STEPS, MAX_UNKNOWN_WORKFLOWS, Labels

_ATTEMPT_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_RUN_BUCKETS = (0.01, 0.1, 1, 5, 30, 120, 600, 3_600, 21_600, 86_400, 604_800, 2_592_000)
_ENDINGS = (State.COMPLETE, State.FAILED, State.CANCELLED)
_FEW_WAITERS = 1024
_SLACK_SECONDS = 0.05  # a waiter takes a moment to wake and ask


class WorkMetrics(Interceptor):
    def __init__(self, registry: prometheus.CollectorRegistry, workflows: Sequence[str]) -> None:
        self._workflows = Labels(MAX_UNKNOWN_WORKFLOWS, workflows)
        self._steps: defaultdict[str, Labels] = defaultdict(lambda: Labels(MAX_STEPS))
        of_step = ("workflow", "step", "phase")
        self._attempts = prometheus.Counter(
            "flarestep_attempts", "Attempts that have ended.", (*of_step, "outcome"), registry=registry
        )
        self._under_way = prometheus.Gauge(
            "flarestep_attempts_under_way", "Attempts that have begun and not ended.", ("workflow",), registry=registry
        )
        self._attempt_seconds = prometheus.Histogram(
            "flarestep_attempt_duration_seconds",
            "How long attempts took.",
            of_step,
            registry=registry,
            buckets=_ATTEMPT_BUCKETS,
        )
        self._run_seconds = prometheus.Histogram(
            "flarestep_run_duration_seconds",
            "How long runs took, from when they were due until they ended.",
            ("workflow", "state"),
            registry=registry,
            buckets=_RUN_BUCKETS,
        )
        self._waiters = _Waiters()
        registry.register(self._waiters)
        for workflow in workflows:  # a series that begins at 1 shows no increase, and a first failure would be missed
            for state in _ENDINGS:
                self._run_seconds.labels(workflow, state.value)

    async def around_attempt(
        self, step: CurrentStep, invocation: Invocation, proceed: Callable[[Invocation], Awaitable[Any]]
    ) -> Any:
        workflow = self._workflows.of(step.envelope.name)
        # Without the scope and the count, so that a map over a thousand items makes one series.
        labels = (workflow, self._steps[workflow].of(unescape(StepKey.parse(step.name).name)), step.phase)
        under_way, began, outcome = self._under_way.labels(workflow), time.monotonic(), "failed"
        under_way.inc()
        try:
            result = await proceed(invocation)
            outcome = "complete"
            return result
        except RetryAfter:
            outcome = "postponed"
            raise
        except asyncio.CancelledError:
            outcome = "interrupted"
            raise
        finally:
            under_way.dec()
            self._attempts.labels(*labels, outcome).inc()
            self._attempt_seconds.labels(*labels).observe(time.monotonic() - began)

    def on_limit(self, limit: str, waiter: str, pause_millis: int) -> None:
        self._waiters.note(limit, waiter, pause_millis)

    def on_end(self, envelope: Envelope, state: State, now: int) -> None:
        millis = now - max(envelope.created_millis, envelope.scheduled_millis or 0)
        self._run_seconds.labels(self._workflows.of(envelope.name), state.value).observe(max(millis, 0) / 1000)


class _Waiters:
    """A waiter is told when to ask again, and may then ask any worker. So it counts here until that time."""

    def __init__(self) -> None:
        self._limits = Labels(MAX_LIMITS)
        self._seen: set[str] = set()
        self._until: dict[tuple[str, str], float] = {}
        self._tidy_at = _FEW_WAITERS
        self._lock = threading.Lock()

    def note(self, limit: str, waiter: str, pause_millis: int) -> None:
        with self._lock:
            self._seen.add(label := self._limits.of(limit))
            if pause_millis <= 0:
                self._until.pop((label, waiter), None)
                return
            self._until[label, waiter] = time.monotonic() + pause_millis / 1000 + _SLACK_SECONDS
            if len(self._until) >= self._tidy_at:
                self._tidy()

    def _tidy(self) -> None:
        now = time.monotonic()
        self._until = {key: until for key, until in self._until.items() if until > now}
        self._tidy_at = max(2 * len(self._until), _FEW_WAITERS)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            self._tidy()
            waiting, limits = Counter(limit for limit, _ in self._until), sorted(self._seen)
        family = GaugeMetricFamily("flarestep_limit_waiters", "Steps and runs that wait at a limit.", labels=["limit"])
        for limit in limits:
            family.add_metric([limit], waiting[limit])
        yield family
