import inspect
import pickle
import sys

import pydantic
import pytest

import flarestep
from flarestep import (
    Context,
    Cron,
    Failure,
    InvalidInputError,
    NonRetryableError,
    NotFoundError,
    Registry,
    SendError,
    WorkflowError,
    workflow,
)


async def takes_a_number(ctx: Context, number: int):
    return number


def test_the_exports():
    assert flarestep.__all__ == [
        "AlreadyClaimedError", "AsyncClient", "AsyncRun", "BulkAction", "Client", "Context", "Cron", "Debounce", "Done",
        "Envelope", "EventTimeoutError", "Failure", "InvalidInputError", "Keep", "Limit", "NonRetryableError",
        "NotDone",
        "NotFoundError", "Pipeline", "Ref", "Registry", "Retry", "RetryAfter", "RetryExhaustedError", "Run",
        "RunFailedError", "RunStatus", "Runtime", "SendError", "State", "StepBlockedError", "StepFailedError",
        "StreamItem", "Workflow", "WorkflowError", "current_step", "pipeline", "step", "workflow",
    ]  # fmt: skip
    errors = [getattr(flarestep, name) for name in flarestep.__all__ if name.endswith("Error")]
    assert all(issubclass(error, WorkflowError) for error in errors)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: workflow(takes_a_number), "needs a name"),
        (lambda: workflow("has space")(takes_a_number), "not legal"),
        (lambda: workflow("x" * 65)(takes_a_number), "limit is 64"),
        (lambda: workflow("w")(lambda ctx: None), "must be `async def"),
        (lambda: workflow("w", step_retry=3)(takes_a_number), r"Retry\(attempts=1\)"),
        (lambda: workflow("w", step_timeout=0)(takes_a_number), "no time to run"),
        (lambda: Registry([takes_a_number]), "Decorate it"),
        (lambda: Registry([workflow("w")(takes_a_number), workflow("w")(takes_a_number)]), "Two workflows"),
        (lambda: Registry([workflow("w", cron="0 0 * * *")(takes_a_number)]), r"Use Cron\("),
        (lambda: Registry([workflow("w", cron=Cron("@daily", name="a"))(takes_a_number)]), "payload validation failed"),
        (
            lambda: Registry([workflow("w", cron=[Cron("@daily", name="a", payload=1)] * 2)(takes_a_number)]),
            "share a name",
        ),
    ],
)
def test_a_bad_definition_is_refused(define, message):
    with pytest.raises(InvalidInputError, match=message):
        define()


def test_an_unknown_workflow_gets_a_suggestion():
    with pytest.raises(NotFoundError, match='Did you mean "orders/checkout"'):
        Registry([workflow("orders/checkout")(takes_a_number)])["Orders/Chekout"]


async def test_a_payload_may_be_left_out_where_the_workflow_allows_it():
    @workflow("default")
    async def with_default(ctx: Context, number: int = 5):
        return number

    @workflow("optional")
    async def optional(ctx: Context, number: int | None):
        return number

    assert [await with_default.run(store="memory://"), await optional.run(store="memory://")] == [5, None]
    with pytest.raises(InvalidInputError, match="valid integer"):
        await workflow("w")(takes_a_number).run(store="memory://")


class Overdrawn(NonRetryableError):
    def __init__(self, *, balance):
        super().__init__(f"balance {balance}")
        self.balance, self.handle = balance, object()


def test_an_error_is_rebuilt_with_its_json_attributes_and_without_its_constructor():
    failure = Failure.from_message("Error", Failure.capture(Overdrawn(balance=-5), "charge").to_message())
    error = failure.to_error("the run")
    assert (type(error), str(error), error.balance, hasattr(error, "handle")) == (Overdrawn, "balance -5", -5, False)


def test_an_error_whose_class_has_moved_or_gone_is_still_usable():
    moved = Failure("Overdrawn", "m", kind="non-retryable", module="old.module")
    gone = Failure("Gone", "m", kind="non-retryable", module="os", attributes={"code": 1})
    assert type(moved.to_error("")) is Overdrawn
    assert (type(gone.to_error("")), gone.to_error("").code) == (NonRetryableError, 1)


def test_errors_survive_pickling():
    copy = pickle.loads(pickle.dumps(SendError("down", retryable=True, status_code=503)))
    assert (type(copy), str(copy), copy.retryable, copy.status_code) == (SendError, "down", True, 503)


class Options(pydantic.BaseModel):
    verbose: bool = False


@pytest.mark.parametrize(
    ("annotation", "default", "from_none", "from_empty"),
    [
        (dict, inspect.Parameter.empty, {}, {}),
        (int | None, inspect.Parameter.empty, None, None),
        (Options, inspect.Parameter.empty, Options(), Options()),
        (int, 5, 5, 5),
        (dict, {"a": 1}, {"a": 1}, {}),
    ],
)
def test_none_and_the_empty_object_stand_in_for_each_other_only_where_they_must(
    annotation, default, from_none, from_empty
):
    async def body(ctx, payload: annotation):
        pass

    body.__defaults__ = () if default is inspect.Parameter.empty else (default,)
    declared = workflow("optional")(body)
    assert declared.read_payload(declared.write_payload(None)) == from_none
    assert declared.read_payload("{}") == from_empty


def test_the_context_may_be_imported_for_the_type_checker_alone():
    annotation = "Unimported" if sys.version_info >= (3, 14) else "'Unimported'"
    exec(f"async def flow(ctx: {annotation}, number: int): ...", names := {})
    assert workflow("w")(names["flow"]).read_payload('"1"') == 1
