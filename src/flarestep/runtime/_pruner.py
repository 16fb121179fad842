import asyncio
from collections.abc import Sequence

from flarestep.core.replay._logging import LOGGER
from flarestep.runtime._blob_stores import PrunableBlobs
from flarestep.runtime._rows import Retention
from flarestep.runtime._store import Store

_BATCH = 200


class Pruner:
    """Deletes finished runs, and their blobs, once their retention has passed.

    The store keeps a pruned run's id until its blobs are gone, so any worker with the blobs can finish the job.
    """

    def __init__(self, store: Store, blobs: PrunableBlobs | None, retention: Retention) -> None:
        self._store, self._blobs, self._retention = store, blobs, retention

    async def prune(self) -> None:
        is_sweeping = await self._sweep()  # first, since it is also what makes the store keep the ids
        more = True
        while more:
            pruned, more = await self._store.prune(_BATCH, self._retention)
            if pruned and is_sweeping:
                is_sweeping = await self._sweep()

    async def _sweep(self) -> bool:
        """Delete the blobs of pruned runs. False if there is no blob store, or it cannot be used now."""
        if (blobs := self._blobs) is None:
            return False
        swept: Sequence[str] = ()
        while ids := await self._store.sweep(swept, _BATCH):
            errors = await asyncio.gather(*(self._delete(blobs, run_id) for run_id in ids), return_exceptions=True)
            swept = [run_id for run_id, error in zip(ids, errors, strict=True) if error is None]
            if not swept:
                LOGGER.warning("The blobs of some pruned runs, such as %s, are not deleted yet: %s", ids[0], errors[0])
                return False
        return True

    async def _delete(self, blobs: PrunableBlobs, run_id: str) -> None:
        if await self._store.read(run_id) is None:  # if the id is in use again, the blobs go when that run does
            await blobs.delete_run(run_id)
