"""Lets a pipeline's public method make a warm call with no Python frame.

`csrc/host/warm_method.cpp` reads the arguments. This file tells it which is which.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from allreduce._native import make_warm_method
from allreduce.backends.call import CollectiveCall

Method = TypeVar("Method", bound=Callable[..., Any])


class MethodLayout(NamedTuple):
    """Where a method has the parts of a call, as indices of its parameters and its constants."""

    names: tuple[str, ...]  # Of the parameters, from `self` on.
    positional: int  # How many of them can be given by position.
    required: int  # How many have no default. They come first.
    defaults: tuple[object, ...]  # Of the others, and then the constants.
    call: list[int]  # The `CallKey`.
    operands: list[int]
    counts: list[int]
    stream: int
    results: list[int]  # It returns the first that is not None.
    is_async: bool  # Whether it returns a handle for the result.


def warm_method(*operands: str, returns: str | None = None) -> Callable[[Method], Method]:
    """Have a method's body run only for the calls that its object's `_warm_calls` declines.

    The method is named after its collective, with "_async" if it returns a handle. Its body must
    make the call whose key has the `CollectiveCall`'s fields up to the last that is a setting.
    Its result is the first of its `operands` that is not None, unless `returns` names another.
    An operand that is no parameter of the method is None.
    """

    def decorate(function: Method) -> Method:
        layout = _layout_of(function, operands, (returns,) if returns else operands)
        return cast(Method, make_warm_method(function, layout))

    return decorate


def _layout_of(
    function: Callable[..., Any], operands: tuple[str, ...], results: tuple[str, ...]
) -> MethodLayout:
    parameters = inspect.signature(function).parameters
    defaults = [each.default for each in parameters.values() if each.default is not each.empty]
    plain_call = CollectiveCall(sys.intern(function.__name__.removesuffix("_async")))
    settings = parameters.keys() - operands
    last = max(index for index, field in enumerate(plain_call._fields) if field in settings)
    fields = plain_call._fields[: last + 1]
    constants = {field: getattr(plain_call, field) for field in fields} | dict.fromkeys(operands)
    constants = {name: value for name, value in constants.items() if name not in parameters}
    index_of = [*parameters, *constants].index
    return MethodLayout(
        names=tuple(parameters),
        positional=function.__code__.co_argcount,
        required=len(parameters) - len(defaults),
        defaults=(*defaults, *constants.values()),
        call=list(map(index_of, fields)),
        operands=list(map(index_of, operands)),
        counts=[index_of(name) for name in parameters if name.endswith("counts")],
        stream=index_of("stream"),
        results=list(map(index_of, results)),
        is_async=function.__name__ != plain_call.collective,
    )
