"""Checks for settings, which are the arguments that are not arrays.

A check returns the value in one hashable spelling, or raises. Its message has no subject, as in
"must be finite": `read_each` puts the argument's name before it.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from allreduce.dtypes import dtype_name
from allreduce.ops.op import OP_FLOATS, SettingCheck
from allreduce.ops.view import Shape


def read_each(checks: Mapping[str, SettingCheck], given: Iterable[Any]) -> tuple[Any, ...]:
    """Return what each check makes of its value. An error names the argument."""
    settings = []
    for (name, read), value in zip(checks.items(), given, strict=True):
        try:
            settings.append(read(value))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} {error}") from None
    return tuple(settings)


def is_number(value: object) -> bool:
    if type(value) in (float, int):
        return True
    # NumPy does not count the scalars of ml_dtypes as real.
    return isinstance(value, numbers.Real) or type(value).__name__ == "bfloat16"


def finite(value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"must be a number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"must be finite, not {value}")
    return float(value)


def not_negative(value: Any) -> float:
    if finite(value) < 0:
        raise ValueError(f"must not be negative, as {value} is")
    return float(value)


def integer(value: Any) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"must be an integer, not {value!r}")
    return operator.index(value)


def at_least(lowest: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if integer(value) < lowest:
            raise ValueError(f"must be at least {lowest}, not {value}")
        return operator.index(value)

    return check


def integers(value: Any) -> Shape:
    is_several = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return tuple(map(integer, value if is_several and not isinstance(value, str) else (value,)))


def extents(value: Any) -> Shape:
    return tuple(map(at_least(0), integers(value)))


def flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"must be True or False, not {value!r}")
    return bool(value)


def one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {value!r}")
        return value

    return check


def float_dtype(value: Any) -> str:
    try:
        name = dtype_name(value)
    except TypeError:
        name = repr(value)
    if name not in OP_FLOATS:
        raise TypeError(f"must be one of {', '.join(OP_FLOATS)}, not {name}")
    return name


def or_none(check: SettingCheck) -> SettingCheck:
    return lambda value: None if value is None else check(value)
