"""Reads what a user's function declares: the codec of its result or parameter, and whether it is async."""

import inspect
import sys
import typing
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from flarestep.core.values._codec import PLAIN, Codec, codec_for
from flarestep.core.values._errors import InvalidInputError, show

if sys.version_info >= (3, 14):
    import annotationlib

    # Other parameters may name types that are imported only for the type checker.
    _annotations_of = partial(annotationlib.get_annotations, format=annotationlib.Format.FORWARDREF)
    signature_of = partial(inspect.signature, annotation_format=annotationlib.Format.FORWARDREF)
else:
    signature_of = inspect.signature
    _annotations_of = inspect.get_annotations


class Body(NamedTuple):
    codec: Codec
    is_async: bool


_bodies: WeakKeyDictionary[Any, Body] = WeakKeyDictionary()


def describe_body(fn: Callable[..., Any], returns: Any = None) -> Body:
    target = fn if type(fn) is FunctionType else _innermost(fn)
    if target is not fn and returns is None:
        if (declaring := _declaring(fn)) is not inspect.unwrap(target):  # a decorator that is a class
            return Body(describe_body(declaring).codec, inspect.iscoroutinefunction(target))
        if type(fn) is MethodType and _returns_self(declaring):
            returns = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
    if returns is not None:
        return Body(codec_for(returns), inspect.iscoroutinefunction(target))
    if type(target) is not FunctionType:
        return Body(_result_codec(target), inspect.iscoroutinefunction(target))
    if (body := _bodies.get(target)) is None:
        body = _bodies[target] = Body(_result_codec(target), inspect.iscoroutinefunction(target))
    return body


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(_innermost(fn))


def can_take(fn: Callable[..., Any], count: int) -> bool:
    """False only if a call with that many positional arguments is sure to fail. Far quicker than `signature_of`."""
    if type(fn) is MethodType:
        fn, count = fn.__func__, count + 1
    if type(fn) is not FunctionType:
        return True
    code = fn.__code__
    if count > code.co_argcount:
        return bool(code.co_flags & inspect.CO_VARARGS)
    return count >= code.co_argcount - len(fn.__defaults__ or ())


def _innermost(fn: Any) -> Any:
    if not callable(fn):
        remedy = "Pass the function and its arguments, without calling it."
        if inspect.iscoroutine(fn):
            fn.close()
        raise InvalidInputError(f"Expected a function but got {show(fn)}. {remedy}")
    while isinstance(fn, partial | MethodType):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    own_call = inspect.getattr_static(type(fn), "__call__", None)
    return own_call if type(own_call) is FunctionType and not isinstance(fn, type) else fn


def _declaring(fn: Any) -> Any:
    """The function whose annotations count: the one inside every partial, method and decorator."""
    while True:
        while isinstance(fn, partial | MethodType):
            fn = fn.func if isinstance(fn, partial) else fn.__func__
        if "__wrapped__" not in getattr(fn, "__dict__", ()) or isinstance(fn, type):
            return inspect.unwrap(_innermost(fn))
        fn = fn.__wrapped__


@lru_cache(maxsize=1024)
def _function_returns_self(fn: FunctionType) -> bool:
    return annotation_of(fn, "return") is typing.Self


def _returns_self(fn: Any) -> bool:
    return type(fn) is FunctionType and _function_returns_self(fn)


def workflow_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """The parameters of an async function as its caller sees them, through any decorators. None if it is not async."""
    if not (is_async(fn) or is_async(_declaring(fn))):
        return None
    declared = list(signature_of(fn).parameters.values())
    outer = list(signature_of(fn, follow_wrapped=False).parameters.values()) if type(fn) is FunctionType else declared
    if len(outer) >= len(declared) or any(one.kind is one.VAR_POSITIONAL for one in outer):
        return declared
    # The decorator supplies the others, such as a connection. Annotations go by the inner function's names.
    names = {one.name for one in declared}
    return [one if one.name in names else one.replace(name=declared[at].name) for at, one in enumerate(outer)]


def _result_codec(target: Any) -> Codec:
    declaring = _declaring(target)
    return codec_for(declaring) if isinstance(declaring, type) else annotation_codec(target, "return")


def annotation_codec(fn: Callable[..., Any], name: str) -> Codec:
    """The codec for one annotation of a function, or plain JSON where it has none."""
    annotation = annotation_of(fn, name)
    return PLAIN if annotation is inspect.Parameter.empty else codec_for(annotation)


def annotation_of(fn: Callable[..., Any], name: str) -> Any:
    """One resolved annotation of a function, or `inspect.Parameter.empty`."""
    target = _declaring(fn)
    annotations = _annotations_of(target) if type(target) is FunctionType else {}
    if name not in annotations:
        return inspect.Parameter.empty
    holder = SimpleNamespace(__annotations__={name: annotations[name]})
    type_parameters = {parameter.__name__: parameter for parameter in getattr(target, "__type_params__", ())}
    try:
        annotation = typing.get_type_hints(holder, target.__globals__, type_parameters, include_extras=True)[name]
    except NameError as error:
        raise InvalidInputError(
            f"The annotation {show(annotations[name])} of {target.__qualname__} cannot be resolved: {error}. "
            "Define or import that type at module level, or pass returns= to the step."
        ) from None
    if typing.get_origin(annotation) in (Awaitable, Coroutine):
        annotation = typing.get_args(annotation)[-1]
    return None if annotation in (typing.NoReturn, typing.Never) else annotation
