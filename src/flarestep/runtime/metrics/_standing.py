"""How the runs of the whole backend stand. Every process gives the same figures, which it reads when it is scraped."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily, Metric

from flarestep.client._async_client import AsyncClient
from flarestep.core.model._status import State
from flarestep.core.model.finding._overview import Overview, WorkflowOverview
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._errors import WorkflowError
from flarestep.runtime.metrics._labels import MAX_UNKNOWN_WORKFLOWS, Labels

_PATIENCE_SECONDS = 5.0  # Prometheus gives a scrape ten
_FRESH_SECONDS = 1.0
_STATES = [state for state in State if state is not State.UNKNOWN]


class Standing:
    def __init__(self, client: AsyncClient, workflows: Sequence[str]) -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        self._labels, self._shown = Labels(MAX_UNKNOWN_WORKFLOWS, workflows), dict.fromkeys(workflows)
        self._lock = threading.Lock()
        self._metrics: list[Metric] = []
        self._stale_at = 0.0

    def collect(self) -> list[Metric]:
        """Runs on a thread of the endpoint. However often that is scraped, the store is asked once a second."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                overview = self._read()
                is_up = GaugeMetricFamily("flarestep_store_up", "Whether the store answered.", overview is not None)
                self._metrics = [is_up, *(self._describe(overview) if overview else ())]
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            return self._metrics

    def _read(self) -> Overview | None:
        asking = asyncio.run_coroutine_threadsafe(self._client.overview(), self._loop)
        try:
            return asking.result(_PATIENCE_SECONDS)
        except (WorkflowError, TimeoutError) as error:
            asking.cancel()
            LOGGER.debug("The metrics lack the store's figures: %r", error)
            return None

    def _describe(self, overview: Overview) -> Iterator[Metric]:
        groups: defaultdict[str, list[WorkflowOverview]] = defaultdict(list)
        for workflow in overview.workflows:
            groups[self._labels.of(workflow.name)].append(workflow)
        self._shown |= dict.fromkeys(groups)  # so that a figure falls to zero, and does not vanish

        def age(moments: list[datetime | None]) -> float:
            return max([0.0, *((overview.at - moment).total_seconds() for moment in moments if moment)])

        def gauge(name: str, text: str, figure: Callable[[list[WorkflowOverview]], float]) -> Metric:
            family = GaugeMetricFamily(f"flarestep_{name}", text, labels=["workflow"])
            for label in self._shown:
                family.add_metric([label], figure(groups[label]))
            return family

        runs = GaugeMetricFamily("flarestep_runs", "The runs that are stored.", labels=["workflow", "state"])
        for label in self._shown:
            for state in _STATES:
                runs.add_metric([label, state.value], sum(each.counts.get(state, 0) for each in groups[label]))
        yield runs
        yield gauge(
            "runs_retrying", "Runs that wait to try something again.", lambda own: sum(each.retrying for each in own)
        )
        yield gauge("queue_runs", "Runs that wait for a worker.", lambda own: sum(each.due for each in own))
        yield gauge(
            "queue_age_seconds", "The longest wait for a worker.", lambda own: age([each.due_since for each in own])
        )
        yield gauge(
            "blocked_age_seconds",
            "How long the oldest block has lasted.",
            lambda own: age([each.since.get(State.BLOCKED) for each in own]),
        )
        yield gauge(
            "unserved",
            "Whether runs are overdue and no worker has them.",
            lambda own: any(each.unserved for each in own),
        )
