from typing import Any

from flarestep.core.cron._cron import Cron
from flarestep.core.define._workflow import Workflow
from flarestep.core.model._envelope import Envelope, make_envelope
from flarestep.core.values._durations import from_epoch_millis
from flarestep.core.values._tags import SCHEDULE_TAG


def cron_envelope(workflow: Workflow[Any, Any], cron: Cron, occurrence: int, now: int) -> Envelope:
    """The run for one occurrence. Its id follows from the run key, so every scheduler asks for the same run."""
    key = cron.run_key(workflow.name, occurrence)
    metadata = {**(cron.metadata or {}), "cronName": cron.name, "cronSchedule": cron.schedule, "cronRunKey": key}
    payload = workflow.write_payload(cron.payload)
    at = from_epoch_millis(occurrence)
    tags = {**(cron.tags or {}), SCHEDULE_TAG: cron.name.strip() or "-"}
    return make_envelope(workflow.name, payload, now, idempotency_key=key, at=at, metadata=metadata, tags=tags)
