"""Values read back by a later deploy or another process, and text that came from outside."""

import copy
import enum
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime, time, timedelta
from typing import Annotated, Any, Generic, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    RootModel,
    SecretStr,
    create_model,
    model_serializer,
    model_validator,
)

from flarestep import InvalidInputError, workflow
from flarestep.core.model._envelope import Envelope, make_envelope
from flarestep.core.values._codec import PLAIN, UnfitValueError, codec_for, encode_input, plain_value
from flarestep.core.values._json import loads

PARIS = ZoneInfo("Europe/Paris")
EVE = datetime(2027, 3, 27, 9, tzinfo=PARIS)  # of a clock change
T = TypeVar("T")


def through(annotation, value):
    codec = codec_for(annotation)
    return codec.decode_stored(codec.encode(value)[0])


class Patch(BaseModel, frozen=True, extra="forbid"):
    name: str | None = None
    limit: int = 5


class Box(BaseModel, Generic[T]):
    item: T
    label: str = ""


class Pair(NamedTuple):
    left: Any
    at: datetime


def test_an_unset_field_stays_unset_and_keeps_its_value_when_its_default_changes():
    text = codec_for(Patch).encode(Patch(name="new"))[0]
    later = codec_for(create_model("Patch", name=(str, ""), limit=(int, 9), added=(int, 1))).decode_stored(text)
    assert (later.model_dump(exclude_unset=True), later.limit) == ({"name": "new"}, 5)


@pytest.mark.parametrize(
    ("annotation", "wrap", "find"),
    [(list[Patch], lambda p: [p], lambda v: v[0]), (dict[int, Patch], lambda p: {1: p}, lambda v: v[1]),
     (set[Patch], lambda p: {p}, lambda v: v.pop()), (Box[Patch], lambda p: Box(item=p), lambda v: v.item),
     (RootModel[Patch], RootModel[Patch], lambda v: v.root)],
    ids=["list", "dict", "set", "generic", "root"],
)  # fmt: skip
def test_it_stays_unset_at_any_depth(annotation, wrap, find):
    assert find(through(annotation, wrap(Patch(limit=5)))).model_fields_set == {"limit"}


def test_models_and_zones_within_a_payload_sent_by_name_are_kept_too():
    text = encode_input({"item": [Patch(limit=1), EVE]}, "payload")
    patch, at = codec_for(Box[tuple[Patch, datetime]]).decode(text).item
    assert (patch.model_fields_set, at.tzinfo) == ({"limit"}, PARIS)
    assert PLAIN.decode(text) == {"item": [{"name": None, "limit": 1}, EVE.isoformat()]}


def test_other_senders_and_receivers_see_a_plain_payload():
    envelope = make_envelope("w", encode_input(Patch(limit=1), "payload"), 0)
    wire = loads(envelope.to_json())
    assert wire["payload"] == envelope.payload == {"name": None, "limit": 1}
    assert Envelope.from_wire(wire, now=0).payload_json == envelope.payload_json


def test_text_that_looks_like_a_note_stays_text_and_such_a_key_is_refused():
    tricky = ',"$py.unset":"name"} {"$py.bytes":"AA=="}'
    assert through(Patch, Patch(name=tricky)).name == through(Any, [tricky])[0] == tricky
    with pytest.raises(UnfitValueError, match=r"\$py.unset"):
        PLAIN.encode({"$py.unset": "x"})
    for payload in ({"$py.unset": "x"}, {"$py.unset": "x", "at": EVE}):
        with pytest.raises(InvalidInputError, match="reserves"):
            encode_input(payload, "payload")


def test_a_model_that_would_reject_its_own_default_is_stored():
    class Either(BaseModel):
        card: int = None
        iban: str | None = None

        @model_validator(mode="after")
        def only_one(self):
            assert len(self.model_fields_set) == 1
            return self

    assert through(Either, Either(iban="x")).model_fields_set == {"iban"}


@pytest.mark.parametrize(
    ("annotation", "value", "find"),
    [(datetime, EVE, lambda v: v), (list[Pair], [Pair(1, EVE)], lambda v: v[0].at),
     (dict[datetime, int], {EVE: 1}, min), (frozenset[datetime], frozenset([EVE]), min),
     (Box[datetime], Box(item=EVE.replace(tzinfo=tz.gettz("Europe/Paris"))), lambda v: v.item)],
    ids=["bare", "tuple", "key", "set", "dateutil"],
)  # fmt: skip
def test_a_time_keeps_its_zone(annotation, value, find):
    assert (find(through(annotation, value)) + timedelta(days=1)).isoformat() == "2027-03-28T09:00:00+02:00"


def test_odd_clock_readings_keep_their_zone():
    repeated, skipped = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=PARIS), datetime(2027, 3, 28, 2, 30, tzinfo=PARIS)
    assert repr(through(list[datetime], [repeated, skipped])) == repr([repeated, skipped])
    assert through(time, time(9, tzinfo=PARIS)).tzinfo is PARIS
    assert plain_value(codec_for(datetime).encode(EVE)[0]) == EVE.isoformat()


class Scored(BaseModel):
    score: float
    secret: SecretStr | None = None
    doubled: Annotated[int, AfterValidator(lambda number: 2 * number)] = 0
    hidden: int = Field(0, exclude=True)


class Row(dict):
    __slots__ = ()


@pytest.mark.parametrize(
    ("value", "reason"),
    [(Scored(score=float("inf")), r"\['score'\] is inf"), (Scored(score=1, secret="x"), r"\['secret'\] is a secret"),
     (Scored(score=1, doubled=1), r"\['doubled'\].*a validator"), (Scored(score=1, hidden=1), r"\['hidden'\].*exclud"),
     (Row(score=1), "is a Row and would come back as a Scored"), (Patch(), "is a Patch")],
    ids=["inf", "secret", "validator", "excluded", "row", "other model"],
)  # fmt: skip
def test_a_refusal_gives_the_true_reason(value, reason):
    with pytest.raises(UnfitValueError, match=reason):
        codec_for(Scored).encode(value)


SETS = """
import dataclasses, datetime, enum
from flarestep.core.values._codec import codec_for
Plan = enum.Enum("Plan", "A B C D E")
Item = dataclasses.make_dataclass("Item", [("name", str), ("tags", frozenset[str])], frozen=True)
names = {*"abcdefgh"}
for kind, value in [
    (set[str], names), (dict[str, list[set[str]]], {"k": [names]}), (set[Plan], set(Plan)),
    (set[Item], {Item(name, frozenset(names)) for name in names}), (set[tuple[int, str]], {(1, n) for n in names}),
    (set[datetime.date], {datetime.date(2027, 1, day) for day in range(1, 9)}), (set[int | None], {None, 1, 2, 9}),
]:
    text, first = codec_for(kind).encode(value)
    assert first == value and repr(first) == repr(codec_for(kind).decode(text))
    print(first)
stored = codec_for(set[str]).encode(names)[1]
print(list(stored - {"c"}), list({"z", "y"} | stored), list(stored.copy()), stored.pop())
"""


def test_a_set_iterates_in_one_order_in_every_process():
    seeded = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", SETS], env=env) for env in seeded}) == 1


def test_a_set_that_a_live_run_is_going_through_keeps_its_order():
    assert list(codec_for(set[int]).decode("[1,8,3]")) == list({1, 8, 3}) != [1, 3, 8]
    assert list(codec_for(set[str]).decode('["b","c","a"]')) == ["b", "c", "a"]


def test_a_stored_set_is_a_set_like_any_other():
    stored = through(set[str], {"b", "a"})
    assert repr(stored) == "{'a', 'b'}" and isinstance(stored, set)
    assert list(copy.deepcopy(stored)) == list(pickle.loads(pickle.dumps(stored))) == ["a", "b"]
    assert encode_input(stored, "payload") == '["a","b"]'


def test_a_default_set_is_in_order_too():
    tagged = create_model("Tagged", tags=(set[str], {*"fedcba"}))
    assert list(codec_for(tagged).decode("{}").tags) == [*"abcdef"]


def model(**fields):
    return create_model("Charge", **fields)


def record(**fields):
    return make_dataclass("Charge", [(name, *spec) for name, spec in fields.items()], frozen=True)


@pytest.mark.parametrize("make", [model, record])
@pytest.mark.parametrize(
    ("wrap", "text"),
    [(lambda t: t, "%s"), (lambda t: list[t] | None, "[%s]"), (lambda t: dict[int, t], '{"1":%s}'),
     (lambda t: Box[t], '{"item":%s,"label":""}')],
    ids=["bare", "list", "dict", "nested"],
)  # fmt: skip
def test_dropping_data_and_filling_in_a_default_at_once_is_refused(make, wrap, text):
    text %= '{"id":1,"cents":500}'
    with pytest.raises(UnfitValueError, match=r"cents' would be dropped while '.*amount' takes its default"):
        codec_for(wrap(make(id=(int, 0), amount=(int, 0)))).decode_stored(text)
    for harmless in (make(id=(int, 0)), make(id=(int, 0), cents=(int, 0), amount=(int, 0))):
        assert codec_for(wrap(harmless)).decode_stored(text) == codec_for(wrap(harmless)).decode(text)


def test_so_is_a_rename_within_a_set_or_a_move_between_levels():
    with pytest.raises(UnfitValueError, match="dropped"):
        codec_for(set[record(amount=(int, 0))]).decode_stored('[{"cents":1},{"cents":2}]')
    with pytest.raises(UnfitValueError, match=r"'inner\.cents' would be dropped"):
        codec_for(model(inner=model(id=int), cents=(int, 0))).decode_stored('{"inner":{"id":1,"cents":5}}')


def test_a_key_that_a_models_own_serializer_adds_is_not_stored_data():
    class Tagged(BaseModel):
        added: int = 0

        @model_serializer(mode="wrap")
        def tag(self, write):
            return write(self) | {"schema": 1}

    assert codec_for(Tagged).decode_stored('{"schema":1}') == Tagged()


def test_a_rename_that_the_type_provides_for_goes_on():
    migrate = BeforeValidator(lambda data: {"amount": data["cents"]})
    for renamed in (
        model(amount=(int, Field(0, validation_alias=AliasChoices("amount", "cents")))),
        Annotated[model(amount=(int, 0)), migrate],
        Annotated[record(amount=(int, 0)), migrate],
    ):
        assert codec_for(renamed).decode_stored('{"cents":500}').amount == 500


@dataclass
class Stamp:
    id: UUID = field(default_factory=uuid4)


class Kind(enum.Enum):
    A = "a"


class Ordinary(BaseModel):
    id: int
    kind: Kind = Kind.A
    tags: list[str] = Field(default_factory=lambda: ["new"])
    patch: Patch = Field(default_factory=Patch)
    name: Annotated[str, AfterValidator(str.strip)] = ""


@pytest.mark.parametrize(
    ("annotation", "text"),
    [(Ordinary, '{ "id": "1", "name": " a " }'), (model(id=int), '{"id":1,"unknown":2}'), (Any, "{}"), (int, "1"),
     (Stamp, f'{{"id":"{UUID(int=1)}"}}')],
)  # fmt: skip
def test_ordinary_input_needs_no_pin(annotation, text):
    assert codec_for(annotation).pin(text) is None


@pytest.mark.parametrize(
    ("annotation", "text"),
    [(Stamp, "{}"), (list[Box[Stamp]], '[{"item":{}}]'), (model(stamp=(Stamp, Field(default_factory=Stamp))), "{}"),
     (Ordinary, '{"id":1,"unknown":2}'),
     (model(id=Annotated[UUID, BeforeValidator(lambda given: given or uuid4())]), '{"id":null}'),
     (model(key=SecretStr, id=(UUID, Field(default_factory=uuid4)), n=(int, 1)), '{"key":"k","unknown":2}')],
    ids=["factory", "nested", "factory of a factory", "unknown key", "validator", "secret"],
)  # fmt: skip
def test_a_pinned_text_reads_the_same_every_time(annotation, text):
    codec = codec_for(annotation)
    pinned = codec.pin(text)
    assert codec.decode_stored(pinned) == codec.decode_stored(pinned)
    assert codec.pin(pinned) is None
    assert getattr(codec.decode(pinned), "model_fields_set", None) == getattr(
        codec.decode(text), "model_fields_set", None
    )


@pytest.mark.parametrize("payload", [None, {}, {"unknown": 1}])
def test_a_typed_dispatch_is_pinned_by_the_client(payload):
    @workflow("stamped")
    async def stamped(ctx, stamp: Stamp): ...

    text = stamped.write_payload(payload)
    assert stamped.receive_payload(text)[1] is None and stamped.receive_payload("null")[1] is not None
    assert stamped.read_stored_payload(text) == stamped.read_stored_payload(text)
