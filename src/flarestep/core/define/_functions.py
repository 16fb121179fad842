"""The functions that a workflow's code leads to. On Cloudflare, some of its calls have to be known in advance."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from flarestep.core.define._workflow import Workflow
from flarestep.core.values._signatures import describe_body

_DEEPEST = 6
_METHODS = (FunctionType, staticmethod, classmethod)


def functions_using(name: str, workflow: Workflow[Any, Any]) -> Iterator[FunctionType]:
    """Among its function, and the functions and classes that this one leads to by name."""
    level: list[tuple[Any, frozenset[str]]] = [(workflow.fn, frozenset())]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        following: list[tuple[Any, frozenset[str]]] = []
        for value, names in level:
            if type(value) is FunctionType:
                if id(value) in seen:
                    continue
                seen.add(id(value))
                names = frozenset(each for code in code_in(value.__code__) for each in code.co_names)
                if name in names:
                    yield value
            following += [(each, names) for each in _reached_from(value, names)]
        level = following


def prepare_steps(workflow: Workflow[Any, Any]) -> None:
    """Build the validators of its steps' results now. A Worker's snapshot then holds them, and no run pays for that."""
    for function in functions_using("step", workflow):
        names = frozenset(each for code in code_in(function.__code__) for each in code.co_names)
        for named in _reached_from(function, names):
            for body in _reached_from(named, names) if type(named) is ModuleType else (named,):
                if type(body) is FunctionType and _may_be_users(body.__module__):
                    with suppress(Exception):  # it may be no step, and if it is one its call will say what is wrong
                        describe_body(body)


def code_in(code: CodeType) -> Iterator[CodeType]:
    """A function's own code, and that of the functions defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_in(constant)


def _reached_from(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """`names` are those that the nearest function uses. Only types are asked, since a proxy would answer anything."""
    kind = type(value)
    if kind is FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        if _may_be_users(value.__globals__.get("__name__")):
            yield from (value.__globals__[name] for name in names if name in value.__globals__)
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif kind is partial:
        yield value.func
    elif issubclass(kind, Workflow):
        return  # naming a child is not calling its function
    elif kind is ModuleType:
        if _may_be_users(value.__name__):
            yield from (vars(value)[name] for name in names if name in vars(value))
    else:
        for cls in (value if issubclass(kind, type) else kind).__mro__:
            if _may_be_users(cls.__module__):
                yield from (member for member in vars(cls).values() if type(member) in _METHODS)


def _may_be_users(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package == "__main__" or not (package in sys.stdlib_module_names or package in ("flarestep", "pydantic"))
