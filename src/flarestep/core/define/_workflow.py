"""A workflow's definition."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar, cast

from flarestep._seams import ONE_SHOT
from flarestep.core.cron._cron import Cron
from flarestep.core.model._status import RunStatus
from flarestep.core.sharing._debounce import Debounce
from flarestep.core.sharing._limit import Limit, check_limit
from flarestep.core.values._codec import PLAIN, Codec, UnfitValueError, codec_for, encode_input
from flarestep.core.values._durations import HOUR, Duration, to_millis
from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._names import check_text, check_workflow_name
from flarestep.core.values._retention import OwnRetention, read_retention
from flarestep.core.values._retry import Retry, check_retry
from flarestep.core.values._signatures import annotation_codec, workflow_parameters

P = TypeVar("P")
R = TypeVar("R")

DEFAULT_RETRY = Retry()
# Other senders have only the empty object for "no payload", so where one of the two does not fit, the other is tried.
_READINGS = {"null": ("null", "{}"), "{}": ("{}", "null")}


def read_timeout(timeout: Duration) -> int:
    if not (millis := to_millis(timeout, "step timeout")):
        raise InvalidInputError(f"The step timeout {show(timeout)} leaves no time to run. Use a longer one.")
    return millis


class OneShot(Protocol):
    """Executes one run in this process, which takes a runtime."""

    async def run_to_end(
        self, workflow: Workflow[Any, Any], payload: Any, run_id: str | None, store: Any, options: dict[str, Any]
    ) -> Any: ...

    async def advance(
        self, workflow: Workflow[Any, Any], payload: Any, run_id: str, store: Any, options: dict[str, Any]
    ) -> RunStatus: ...


def _one_shot() -> OneShot:
    return cast(OneShot, ONE_SHOT.load())


class Workflow(Generic[P, R]):
    """A named async function whose steps are durable. `P` is its payload and `R` its result."""

    def __init__(
        self,
        name: str,
        fn: Callable[..., Awaitable[R]],
        *,
        step_retry: Retry = DEFAULT_RETRY,
        step_timeout: Duration = "10m",
        run_retry: Retry | None = None,
        cron: Cron | Sequence[Cron] = (),
        limit: Limit | Callable[[Any], Limit] | None = None,
        debounce: Debounce | None = None,
        retention: Duration | None = None,
        dead_letter_retention: Duration | None = None,
    ) -> None:
        self.name = check_workflow_name(name)
        self.fn = fn
        self.step_retry = check_retry(step_retry, "step_retry")
        self.step_timeout_millis = read_timeout(step_timeout)
        self.run_retry = None if run_retry is None else check_retry(run_retry, "run_retry")
        self.crons = (cron,) if isinstance(cron, Cron | str) else tuple(cron)
        self.limit = limit if limit is None or callable(limit) else check_limit(limit)
        if not isinstance(debounce, Debounce | None):
            raise InvalidInputError(f'The debounce of "{name}" is {show(debounce)}. Pass one such as Debounce("10s").')
        self.debounce = debounce
        self.retention = read_retention(retention, dead_letter_retention)
        if debounce is not None and self.retention is not None and self.retention.shortest < HOUR:
            raise InvalidInputError(
                f'The runs of "{name}" take their result from the last of a burst, which has to be there when they '
                "look. Give it a retention of 1 hour or more."
            )
        self.__doc__ = fn.__doc__
        parameters = workflow_parameters(fn)
        if parameters and any(one.kind is one.VAR_POSITIONAL for one in parameters[:2]):
            raise InvalidInputError(
                f'The workflow "{name}" takes *args, which hides its payload and its types. '
                "If a decorator wraps it, put @functools.wraps on the wrapper."
            )
        if not parameters or any(extra.default is extra.empty for extra in parameters[2:]):
            raise InvalidInputError(f'The workflow "{name}" must be `async def f(ctx)` or `async def f(ctx, payload)`.')
        self._payload_parameter = parameters[1] if len(parameters) > 1 else None

    def __repr__(self) -> str:
        return f"<Workflow {self.name}>"

    @cached_property
    def payload_codec(self) -> Codec:
        # Resolved on first use, since an annotation may name a class that is defined further down.
        return PLAIN if self._payload_parameter is None else annotation_codec(self.fn, self._payload_parameter.name)

    @cached_property
    def result_codec(self) -> Codec:
        return annotation_codec(self.fn, "return")

    def write_payload(self, payload: Any) -> str:
        """The payload's text, already pinned, so that the run needs no step to keep its defaults."""
        if payload is not None:
            return encode_input(payload, f'payload of "{self.name}"', self.payload_codec)
        return self.receive_payload("null")[1] or "null"

    def read_payload(self, text: str) -> Any:
        """Read a payload as a sender may have typed it. Raises `InvalidInputError`."""
        return self._read_payload(text, self.payload_codec.decode)[1]

    def read_stored_payload(self, text: str) -> Any:
        """`read_payload` for a replay, of a text that `receive_payload` gave or passed. It refuses a renamed field."""
        return self._read_payload(text, self.payload_codec.decode_stored)[1]

    def receive_payload(self, text: str) -> tuple[Any, str | None]:
        """The payload, and the text that a run must record in its place, or None if it will do as it is.

        That is None for whatever `write_payload` wrote. Trust it only before the run has records: later, a text may
        mean that a deploy has renamed a field, which `read_stored_payload` is there to refuse.
        """
        reading, payload = self._read_payload(text, self.payload_codec.decode)
        return payload, None if reading is None else self.payload_codec.pin_decoded(payload, reading)

    def _read_payload(self, text: str, decode: Callable[[str], Any]) -> tuple[str | None, Any]:
        """The reading that fits, which is None for the parameter's default, and its value."""
        parameter, problems = self._payload_parameter, {}
        for reading in _READINGS.get(text) or (text,):
            if reading == "null" and parameter is not None and parameter.default is not parameter.empty:
                return None, parameter.default
            try:
                return reading, decode(reading)
            except UnfitValueError as error:
                problems[reading] = error
        problem = problems.get("{}") or problems[text]  # the empty object's names the fields that are missing
        raise InvalidInputError(f'Workflow payload validation failed for "{self.name}": {problem}.')

    def enter(self, ctx: object, payload: Any) -> Awaitable[R]:
        return self.fn(ctx) if self._payload_parameter is None else self.fn(ctx, payload)

    def check(self) -> None:
        """Build the codecs and try the schedules now, so that a mistake shows at start-up and not in a run."""
        _ = self.payload_codec, self.result_codec
        for cron in self.crons:
            if not isinstance(cron, Cron):
                raise InvalidInputError(f'The cron of "{self.name}" is {show(cron)}. Use Cron(schedule, name=...).')
            self.write_payload(cron.payload)
        if len({cron.name for cron in self.crons}) < len(self.crons):
            raise InvalidInputError(f'Two schedules of "{self.name}" share a name. Give each its own.')

    async def run(self, payload: P | None = None, *, id: str | None = None, store: Any, **options: Any) -> R:
        """Run to the end in this process. The same `id` again resumes the run, or returns its result.

        `store` is a URL or a store, and `options` go to `Runtime`.
        """
        result: R = await _one_shot().run_to_end(self, payload, id, store, options)
        return result

    async def advance(self, payload: P | None = None, *, id: str, store: Any, **options: Any) -> RunStatus:
        """Like `run`, but returns the status as soon as the run has to sleep or wait."""
        return await _one_shot().advance(self, payload, id, store, options)


def name_of(target: Workflow[Any, Any] | str) -> str:
    return target.name if isinstance(target, Workflow) else check_text(target, "workflow name", 256)


def write_payload(target: Workflow[Any, Any] | str, payload: Any) -> str:
    if isinstance(target, Workflow):
        return target.write_payload(payload)
    return encode_input(payload, f'payload of "{target}"')


def retention_of(target: Workflow[Any, Any] | str) -> OwnRetention | None:
    return target.retention if isinstance(target, Workflow) else None


def result_codec_of(target: Workflow[Any, Any] | str, returns: Any = None) -> Codec:
    if returns is not None:
        return codec_for(returns)
    return target.result_codec if isinstance(target, Workflow) else PLAIN
