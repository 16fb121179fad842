"""The event types that a workflow's code names. Cloudflare gives a buffered event only to a wait for its type."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import singledispatch
from inspect import getattr_static
from itertools import takewhile
from types import FunctionType
from typing import Any

from flarestep.core.define._functions import code_in, functions_using
from flarestep.core.define._workflow import Workflow
from flarestep.core.values._errors import InvalidInputError
from flarestep.core.values._names import check_event_type

_METHOD = "wait_for_event"
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PADDING = ("EXTENDED_ARG", "PUSH_NULL", "NOP")


@singledispatch
def awaited_types(workflow: Workflow[Any, Any]) -> set[str]:
    """Those that are written as a string or a constant's name. A type that the code computes is not among them."""
    types = set()
    for function in functions_using(_METHOD, workflow):
        for value in _first_arguments(function):
            with suppress(InvalidInputError):
                types.add(str.__str__(check_event_type(value)))
    return types


def computes_a_type(workflow: Workflow[Any, Any]) -> bool:
    return any(None in _first_arguments(function) for function in functions_using(_METHOD, workflow))


def _first_arguments(function: FunctionType) -> Iterator[str | None]:
    """None for one that is computed."""
    for code in code_in(function.__code__):
        instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
        for place, instruction in enumerate(instructions):
            if instruction.opname in _ATTRIBUTE_LOADS and instruction.argval == _METHOD:
                first, *rest = instructions[place + 1 :]
                value = _loaded_by(first, function)
                attributes = list(takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, rest))
                for attribute in attributes:
                    # An enum's member is a string already, and its `value` is a property.
                    value = value if issubclass(type(value), str) else getattr_static(value, attribute.argval, None)
                yield value if issubclass(type(value), str) and not _is_extended(rest[len(attributes) :]) else None


def _is_extended(following: list[dis.Instruction]) -> bool:
    """Whether the string is only the start of the type, as in `f"paid-{order}"` or `"paid-" + order`."""
    _, *rest = following  # the next value's, and then those of its attributes
    after_a_value = next((each for each in rest if each.opname not in _ATTRIBUTE_LOADS), None)
    return after_a_value is not None and after_a_value.opname.startswith(("FORMAT_", "CONVERT_", "BINARY_"))


def _loaded_by(instruction: dis.Instruction, function: FunctionType) -> Any:
    if instruction.opname == "LOAD_CONST":
        return instruction.argval
    if instruction.opname == "LOAD_GLOBAL":
        return function.__globals__.get(instruction.argval)
    if instruction.opname == "LOAD_DEREF":
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        with suppress(KeyError, ValueError):  # a variable of its own, or one that is not assigned yet
            return cells[instruction.argval].cell_contents
    return None
