"""Values to JSON text and back, by annotation. A value that would come back different is refused."""

from __future__ import annotations

import copy
import dataclasses
import re
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import pydantic
import pydantic_core

from flarestep.core.values._errors import InvalidInputError, show
from flarestep.core.values._json import MAX_DEPTH, check_limits, dumps, loads
from flarestep.core.values._misfit import describe_misfit
from flarestep.core.values._nesting import is_deeper_than
from flarestep.core.values._shapes import shape_of
from flarestep.core.values.exact._difference import everything_in, first_difference, first_obstacle
from flarestep.core.values.exact._gaps import Gaps
from flarestep.core.values.exact._layout import SCALARS, Layout
from flarestep.core.values.exact._notes import (
    BYTES_MARK,
    MARK,
    apply_notes,
    may_have_a_zone,
    note_flat_model,
    parse,
    parse_with_bytes,
    without_notes,
    wrap_bytes,
    write_notes,
)
from flarestep.core.values.exact._sets import StableFrozenSet, StableSet

_PYDANTICS_DEPTH_LIMIT = re.compile("depth exceeded|recursion limit exceeded")  # as it writes, and as it reads
_NO_LAYOUT = Layout()


class UnfitValueError(Exception):
    """A value does not match its annotation or cannot cross as JSON. Callers add the run, the step and the remedy."""


class TooDeepError(UnfitValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it")


class Codec:
    """Plain JSON: of a value with no annotation, or, if `typed`, of one annotated `Any`."""

    __slots__ = ("typed",)

    def __init__(self, *, typed: bool) -> None:
        self.typed = typed

    @property
    def shape(self) -> str:
        """What its JSON looks like, for a person who has to write it. Empty if anything goes."""
        return ""

    def _write(self, value: Any) -> str:
        return pydantic_core.to_json(value).decode()

    def _read(self, text: str) -> Any:
        return loads(without_notes(text) if MARK in text else text)

    def encode(self, value: Any) -> tuple[str, Any]:
        """The text, and the value that it decodes to."""
        try:
            text = self._write(value)
            decoded = self._read(text)
            return (text, decoded) if decoded == value else self._checked(value, text)
        except Exception as error:  # validators and serializers are user code
            return self._encode_otherwise(value, error)

    def encode_as_it_is(self, value: Any) -> str | None:
        """The text of a value that fits in the ordinary way. It spends nothing on finding why another does not."""
        try:
            text = self._write(value)
            return text if self._read(text) == value else None
        except Exception:
            return None

    def _checked(self, value: Any, text: str) -> tuple[str, Any]:
        decoded = self._read(text)
        if decoded == value or not (difference := first_difference(value, decoded)):
            return text, decoded
        raise UnfitValueError(difference)

    def _encode_otherwise(self, value: Any, error: Exception) -> tuple[str, Any]:
        problem = _explain(error)
        if _PYDANTICS_DEPTH_LIMIT.search(problem):
            raise TooDeepError from None
        raise UnfitValueError(first_obstacle(value) or problem) from None

    def encode_result(self, value: Any) -> tuple[str, Any]:
        """`encode` for what a step keeps. Pydantic's own limit on nesting is lower in a Worker, so ours comes first."""
        encoded = self.encode(value)
        if is_deeper_than(MAX_DEPTH, encoded[0]):
            raise TooDeepError
        return encoded

    def decode(self, text: str) -> Any:
        try:
            return self._read(text)
        except Exception as error:
            raise UnfitValueError(_explain(error)) from None

    def describe_misfit(self, text: str) -> str:
        """Why `pin` refuses a text, for others than its sender to read."""
        return describe_misfit(partial(self._read, text), ())

    def decode_stored(self, text: str) -> Any:
        """`decode` for what flarestep wrote. It refuses to drop stored data and fill in a default at once."""
        return self.decode(text)

    def pin(self, text: str) -> str | None:
        """The text to record in place of one from outside, if that would not read the same again. Otherwise None.

        Raises `UnfitValueError` as `decode` does. What it returns is fit for `decode_stored`, and needs no pin itself.
        """
        return self.pin_decoded(self.decode(text), text)

    def pin_decoded(self, value: Any, text: str) -> str | None:
        """`pin`, given what the text decodes to."""
        return None


PLAIN = Codec(typed=False)


class _TypedCodec(Codec):
    __slots__ = ("_adapter", "_dump", "_layout", "_load")

    def __init__(self, adapter: pydantic.TypeAdapter[Any]) -> None:
        super().__init__(typed=True)
        self._adapter, self._layout = adapter, Layout(adapter.core_schema)
        self._dump = partial(adapter.serializer.to_json, by_alias=True, round_trip=True, warnings=False)
        self._load = adapter.validator.validate_json

    @property
    def shape(self) -> str:
        return shape_of(self._adapter)

    def _write(self, value: Any) -> str:
        encoded, layout = self._dump(value), self._layout
        if layout.always_needs_a_walk or (layout.has_times and may_have_a_zone(layout, value)):
            return write_notes(layout, value, parse(encoded))
        if layout.flat_model and type(value) in layout.records and encoded.startswith(b'{"'):
            return note_flat_model(layout.flat_model, value, encoded.decode())
        if layout.has_defaults and encoded != self._dump(value, exclude_unset=True):
            return write_notes(layout, value, parse(encoded))
        return encoded.decode()

    def _read(self, text: str) -> Any:
        if MARK not in text:
            return apply_notes(self._layout, self._load(text), text) if self._layout.has_sets else self._load(text)
        if BYTES_MARK in text:  # a model reads JSON text as UTF-8, so bytes have to reach it as bytes
            value = self._adapter.validator.validate_python(parse_with_bytes(text), strict=False)
        else:
            value = self._load(without_notes(text))
        return apply_notes(self._layout, value, text)

    def _encode_otherwise(self, value: Any, error: Exception) -> tuple[str, Any]:
        """Try the rarer ways to write a value before refusing it."""
        layout = self._layout
        for has_bytes, omit_unset in ((False, True), (True, False), (True, True)):
            if (has_bytes and not layout.may_hold_bytes) or (omit_unset and not layout.has_defaults):
                continue
            try:
                data = parse(self._dump_with_bytes(value) if has_bytes else self._dump(value))
                return self._checked(value, write_notes(layout, value, data, omit_unset=omit_unset))
            except Exception as other:
                if "invalid utf-8" in str(error):  # the bytes were not the reason
                    error = other
        if isinstance(error, pydantic.ValidationError):
            # Pydantic writes an object of the wrong class as best it can, and then complains of what it wrote.
            if (declared := self._adapter.core_schema.get("cls")) and not isinstance(value, declared):
                error = UnfitValueError(f"value is a {type(value).__name__}, and not a {declared.__name__}")
            with suppress(Exception):
                difference = first_difference(value, self._load(pydantic_core.to_json(value)))
                error = UnfitValueError(difference) if difference else error
        return super()._encode_otherwise(value, error)

    def _dump_with_bytes(self, value: Any) -> bytes:
        dump = partial(self._adapter.serializer.to_python, by_alias=True, round_trip=True, warnings=False)
        try:
            data = dump(value)
        except TypeError:  # a set of models cannot become a set of dicts, so dump a copy that has lists for sets
            sets = (one for _, one in everything_in(value) if isinstance(one, set | frozenset))
            data = dump(copy.deepcopy(value, {id(one): list(one) for one in sets}))
        return pydantic_core.to_json(wrap_bytes(data), inf_nan_mode="null")

    def _gaps(self, value: Any, text: str) -> Gaps | None:
        if not (self._layout.records and self._layout.has_defaults):
            return None
        try:  # writing it again is much quicker than looking, and mostly gives the same text
            rewritten = self._dump(value).decode()
        except ValueError:
            return Gaps.between(self._layout, value, text)
        if rewritten == without_notes(text):
            return None
        gaps = Gaps.between(self._layout, value, text)
        if gaps.dropped:  # a key that the model's own serializer adds is no data
            own = {gap.path for gap in Gaps.between(self._layout, value, rewritten).dropped}
            gaps.dropped[:] = [gap for gap in gaps.dropped if gap.path not in own]
        return gaps

    def decode_stored(self, text: str) -> Any:
        value = self.decode(text)
        if (gaps := self._gaps(value, text)) and gaps.dropped and gaps.filled:
            raise UnfitValueError(
                f"the stored field {show(gaps.dropped[0].path)} would be dropped while {show(gaps.filled[0].path)} "
                "takes its default. If it was renamed, accept its old name with validation_alias=AliasChoices(new, old)"
            )
        return value

    def describe_misfit(self, text: str) -> str:
        return describe_misfit(partial(self._read, text), self._adapter.core_schema)

    def pin_decoded(self, value: Any, text: str) -> str | None:
        gaps = self._gaps(value, text)
        if gaps and not (gaps.varies or (gaps.dropped and gaps.filled)):
            gaps = None
        if not gaps and not (self._layout.runs_user_code and self._reads_differently(value, text)):
            return None
        with suppress(UnfitValueError):
            return self.encode(value)[0]
        try:  # it holds what can be read and not written, such as a secret
            pinned = gaps.close() if gaps else text
            if not self._reads_differently(value, pinned):
                return pinned
        except ValueError:
            pass
        raise UnfitValueError("it would be another value each time that it is read. Give every field its value")

    def _reads_differently(self, value: Any, text: str) -> bool:
        if (again := self.decode(text)) == value:
            return False
        try:
            return self._dump(again) != self._dump(value)  # private state does not count
        except ValueError:
            return self._dump_with_bytes(again) != self._dump_with_bytes(value)


def _explain(error: Exception) -> str:
    if isinstance(error, UnfitValueError):
        return str(error)
    if not isinstance(error, pydantic.ValidationError):
        return f"{type(error).__name__}: {error}"
    # Pydantic's own text quotes the input, which may be a card number.
    problems = [
        f"{'.'.join(map(str, problem['loc'])) or 'value'}: {problem['msg']}"
        + ("" if problem["type"] == "missing" else f" (got {type(problem['input']).__name__})")
        for problem in error.errors(include_url=False)[:5]
    ]
    more = error.error_count() - len(problems)
    return "; ".join(problems) + (f"; and {more} more" if more else "")


def codec_for(annotation: Any) -> Codec:
    try:
        # Unions that differ only in order are equal, yet decode differently, so their spelling is part of the key.
        return _cached_codec(annotation, "" if isinstance(annotation, type) else repr(annotation))
    except TypeError:
        return _build_codec(annotation)


@lru_cache(maxsize=1024)
def _cached_codec(annotation: Any, _spelling: str) -> Codec:
    return _build_codec(annotation)


def _build_codec(annotation: Any) -> Codec:
    if annotation is Any or annotation is object:
        return Codec(typed=True)
    if annotation is StableSet or annotation is StableFrozenSet:
        return codec_for(annotation._plain)
    adapter: pydantic.TypeAdapter[Any]
    try:
        try:
            config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
            adapter = pydantic.TypeAdapter(annotation, config=config)
        except pydantic.PydanticUserError:  # models and dataclasses bring their own configuration
            adapter = pydantic.TypeAdapter(annotation)
        adapter.rebuild()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise InvalidInputError(
            f"The type {show(annotation)} cannot be stored as JSON: {error.message.splitlines()[0]} "
            "Use a pydantic model, a dataclass or built-in types."
        ) from None
    return _TypedCodec(adapter)


def encode_input(value: Any, what: str, codec: Codec | None = None) -> str:
    """Encode a payload or an event. Dicts and lists may stand in for the models that the receiver will build."""
    try:
        return check_limits(_encode_loosely(value) if codec is None else _encode_for(codec, value), what)
    except UnfitValueError as error:
        raise InvalidInputError(f"The {what} is not valid: {error}.") from None


def _encode_for(codec: Codec, value: Any) -> str:
    if not codec.typed or not (type(value) in SCALARS or isinstance(value, dict | list | tuple)):
        return codec.encode(value)[0]
    if (exact := codec.encode_as_it_is(value)) is not None:
        return exact
    try:
        text = _encode_loosely(value)
    except UnfitValueError as error:
        with suppress(UnfitValueError):
            return codec.encode(value)[0]
        raise error from None
    return codec.pin(text) or text


def _encode_loosely(value: Any) -> str:
    if type(value) in SCALARS:
        return PLAIN.encode(value)[0]
    if not isinstance(value, dict | list | tuple):
        return codec_for(type(value)).encode(value)[0]
    try:
        text = dumps(value)
    except ValueError as error:
        problem, text = _explain(error), ""
        if "invalid utf-8" not in problem:  # bytes within a model are written by its own codec, below
            raise UnfitValueError(first_obstacle(value) or problem) from None
    if without_notes(text) != text:
        raise UnfitValueError("it has a key that starts with '$py.', which flarestep reserves")
    if text and _is_plain(value):
        return text
    try:
        return write_notes(_NO_LAYOUT, value, parse(dumps(_with_records_encoded(value))))
    except ValueError as error:
        raise UnfitValueError(_explain(error)) from None


def _is_plain(container: Any) -> bool:
    for member in container.values() if isinstance(container, dict) else container:
        kind = type(member)
        if kind is float:
            if member - member != 0:
                return False
        elif kind not in SCALARS and not (isinstance(member, dict | list | tuple) and _is_plain(member)):
            return False
    return True


def _with_records_encoded(value: Any) -> Any:
    """A copy in which each model and dataclass is its own JSON. Refuses what no receiver could read back."""
    if isinstance(value, dict):
        return {key: _with_records_encoded(member) for key, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_with_records_encoded(member) for member in value]
    if dataclasses.is_dataclass(value) or isinstance(value, pydantic.BaseModel):
        return parse(codec_for(type(value)).encode(value)[0])
    if isinstance(value, float) and value - value != 0:
        raise UnfitValueError(f"JSON has no {value}")
    if isinstance(value, bytes | bytearray):
        raise UnfitValueError("bytes have no one form in JSON, so put them in a model or send text")
    if hasattr(value, "get_secret_value"):
        raise UnfitValueError("it holds a secret, which is written masked")
    return value


def plain_value(text: str) -> Any:
    """A stored value as dicts and lists, for whoever does not know its type."""
    return loads(without_notes(text))


def encode_metadata(metadata: Any) -> dict[str, Any]:
    if not isinstance(metadata, dict):
        raise InvalidInputError(f"The metadata is a {type(metadata).__name__}. Pass a dict.")
    decoded: dict[str, Any] = plain_value(encode_input(metadata, "metadata"))
    return decoded
