"""Blocks a leased run whose data is still sealed. None of its code runs, so nothing fails and nothing is undone."""

from collections.abc import Sequence

from flarestep.core.model._holds import hold_at, unreadable_key
from flarestep.core.model._keys import Role, StepKey
from flarestep.core.model._status import State
from flarestep.core.model.finding._causes import cause_of_holds
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._durations import HOUR, MINUTE
from flarestep.core.values._sealed import SEALED, is_sealed, key_id_of
from flarestep.runtime._formats import read_envelope
from flarestep.runtime._key_use import KeyUse
from flarestep.runtime._rows import LeasedRun, StepRow
from flarestep.runtime._store import Store
from flarestep.runtime.execution._deployment import Deployment
from flarestep.runtime.execution._leases import persist

# A worker with other keys tries the run at once. Nothing tells a worker that data has been restored.
_LOOK_AGAIN = {"key": HOUR, "altered": 10 * MINUTE}
_WORKFLOW = StepKey.of_run(Role.WORKFLOW).text
_SEALED_PAYLOAD = f"\n{SEALED}"


def obstacle_in_run(leased: LeasedRun, key_use: KeyUse | None) -> StepKey | None:
    """The key of the hold that the run needs, if it does."""
    if _SEALED_PAYLOAD in leased.envelope:
        return unreadable_key("", key_id_of(leased.envelope.partition("\n")[2]))
    if leased.ending is not None and is_sealed(leased.ending):
        return unreadable_key(_WORKFLOW, key_id_of(leased.ending))
    return unreadable_key(_WORKFLOW, "") if key_use is not None and key_use.is_locked_out else None


def obstacle_in_steps(steps: Sequence[StepRow]) -> StepKey | None:
    for row in steps:
        if row.data is not None and row.data.startswith(SEALED):
            return unreadable_key(row.key.partition(":")[2], key_id_of(row.data))
    return None


async def block(store: Store, deployment: Deployment, leased: LeasedRun, key: StepKey) -> None:
    hold = hold_at(key.text)
    assert hold is not None
    wake_at, cause = store.now() + _LOOK_AGAIN[hold.state], cause_of_holds([hold])
    envelope, alerts = read_envelope(leased.lease.id, leased.envelope), deployment.registry.alerts
    if alerts is not None and alerts.covers_block_of(envelope):  # if that fails, the next look tries again
        await deployment.services.adapter.create([alerts.of_block(envelope, hold, key.text, store.now())])
    await persist(store.park, leased.lease, State.BLOCKED, wake_at, (), [key.text], deployment.build, cause)
    LOGGER.warning("The %s is blocked. %s", envelope.address, hold)
