"""Actions on many runs, which outlast the request that starts them. They are kept in this process's memory."""

import asyncio
from collections.abc import Awaitable, Callable

from flarestep.client.bulk._action import BulkAction, advance
from flarestep.core.ports import Adapter
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._errors import WorkflowError

_MOST_ENDED = 20


class Job:
    def __init__(self, adapter: Adapter, plan: Callable[[], Awaitable[BulkAction]], counted: int, back: str) -> None:
        self.counted, self.back = counted, back
        """How many runs were confirmed, and the address of the list that they came from."""
        self.action: BulkAction | None = None
        self.problem: str | None = None
        self.is_stopped = False
        self.work = asyncio.create_task(self._work(adapter, plan))

    async def _work(self, adapter: Adapter, plan: Callable[[], Awaitable[BulkAction]]) -> None:
        try:
            if (action := await plan()).total > self.counted:
                self.problem = f"{action.total:,} runs match by now, and not {self.counted:,}, so nothing was changed."
                return
            self.action = action
            while not self.is_stopped and await advance(action, adapter):
                pass
            if action.has_given_up:
                self.problem = "The backend is out of reach, so the other runs were left as they are."
        except WorkflowError as error:
            self.problem = str(error)
        except Exception:
            LOGGER.exception("An action on many runs was cut short.")
            self.problem = "It was cut short by an error, which is in the server's log."


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}

    def get(self, job_id: str) -> Job | None:
        return self._jobs.get(job_id)

    def add(self, job_id: str, job: Job) -> None:
        for ended in [each for each, other in self._jobs.items() if other.work.done()][:-_MOST_ENDED]:
            del self._jobs[ended]
        self._jobs[job_id] = job
