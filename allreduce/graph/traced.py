"""`Traced`: what a compiled function sees in place of an array. It has a shape, but no values."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from allreduce import ops
from allreduce.arrays import NUMPY, PYTORCH
from allreduce.graph import forms
from allreduce.ops.settings import integer, integers
from allreduce.recording import OUTLIVED, Recorder, Symbol, TraceError, thread

# A buffer, and a byte in it. The caller's arrays and numbers count up from 0, and results down.
Place = tuple[int, int]

_DECIDE_OUTSIDE = "Decide outside the compiled function, and pass the outcome as an argument."
_USE_OPS = "Use the functions of allreduce.ops, or do this outside the compiled function."
_IN_PLACE_OF = {
    **dict.fromkeys(("view", "ravel", "flatten", "squeeze", "unsqueeze"), "Use .reshape."),
    **dict.fromkeys(("copy", "clone", "contiguous"), "Use ops.copy."),
    **dict.fromkeys(("astype", "to", "float", "half", "bfloat16"), "Use ops.cast."),
}
_OPERATORS = {
    "add": "ops.add",
    "sub": "ops.sub",
    "mul": "ops.mul",
    "truediv": "ops.div",
    "matmul": "ops.linear",
    **dict.fromkeys(("floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")),
}
_READERS = (
    "bool",
    "int",
    "float",
    "complex",
    "index",
    "contains",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
)
_FOREIGN = (
    *("array", "array_ufunc", "array_function", "dlpack", "copy", "deepcopy"),
    *("neg", "pos", "abs", "invert", "round"),
)


class Traced(Symbol):
    __slots__ = ("form", "place", "recorder", "route")

    def __init__(
        self,
        recorder: Recorder,
        place: Place,
        form: Any,
        route: tuple[Callable[[Any], Any], ...] = (),
    ) -> None:
        self.recorder = recorder
        self.place = place
        self.form = form
        self.route = route  # What makes this view of the buffer's real array.

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.form[3]
        return sys.modules["torch"].Size(shape) if self.form[0] is PYTORCH else shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this before it says no, which would take the wrong branch unseen."""
        names = sys._getframe(1).f_code.co_names
        if "isinstance" in names and ("ndarray" in names or "Tensor" in names):
            advice = "Test for None or a number instead, or decide outside the compiled function."
            self.refuse("a traced array is no instance of its library's class", advice)
        return Traced

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.form[2]

    @property
    def device(self) -> Any:
        return self._empty().device

    @property
    def size(self) -> Any:
        if self.form[0] is PYTORCH:
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        return math.prod(self.shape)

    @property
    def T(self) -> "Traced":  # noqa: N802
        return self._permuted(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> "Traced":  # noqa: N802
        return self.swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> "Traced":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self._permuted(tuple(order))

    def transpose(self, *axes: Any) -> "Traced":
        if self.form[0] is PYTORCH:
            return self.swapaxes(*axes)
        return self.T if axes in ((), (None,)) else self.permute(*axes)

    def permute(self, *axes: Any) -> "Traced":
        return self._permuted(integers(axes[0] if len(axes) == 1 else axes))

    def reshape(self, *extents: Any, **keywords: Any) -> "Traced":
        if keywords:
            self.refuse("the keywords of reshape cannot be traced", "Pass only the shape.")
        shape = integers(extents[0] if len(extents) == 1 else extents)
        if derived := forms.reshaped(self.form, shape):
            return self._view(derived, operator.methodcaller("reshape", shape))
        copy: Traced = ops.copy(self)
        return copy.reshape(shape)

    def __getitem__(self, index: Any) -> "Traced":
        index = index if isinstance(index, tuple) else (index,)
        derived = forms.indexed(self.form, tuple(map(self._read_index, index)))
        if self.form[0] is NUMPY and not derived[0][3] and ... not in index:
            advice = "Take it as an array without axes, as by x[i, ...]."
            self.refuse("NumPy reads one element as a number, but it has no value yet", advice)
        return self._view(derived, operator.itemgetter(index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Traced"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Traced {str(self.dtype).removeprefix('torch.')}{list(self.shape)}>"

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        advice = "Use ops.copy(value, out=x[index]), or ops.set_rows."
        self.refuse("a traced array cannot be assigned to", advice)

    def __getattr__(self, name: str) -> NoReturn:
        is_probe = name.startswith("_") and name != "__cuda_array_interface__"
        if is_probe or not hasattr(type(self._empty()), name):
            raise AttributeError(f"a traced array has no attribute '{name}'")
        self.refuse(f"an array's .{name} cannot be traced", _IN_PLACE_OF.get(name, _USE_OPS))

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(thread.recorder, f"PyTorch's {function.__name__} cannot be traced", _USE_OPS)

    def refuse(self, problem: str, advice: str) -> NoReturn:
        _refuse(thread.recorder if thread.recorder is self.recorder else None, problem, advice)

    def _empty(self) -> Any:
        library, device, *_ = self.form
        return library.empty((0,), "uint8", device)

    def _view(self, derived: forms.Derived, step: Callable[[Any], Any]) -> "Traced":
        (form, moved), (buffer, offset) = derived, self.place
        return Traced(self.recorder, (buffer, offset + moved), form, (*self.route, step))

    def _permuted(self, order: tuple[int, ...]) -> "Traced":
        method = "permute" if self.form[0] is PYTORCH else "transpose"
        return self._view(forms.permuted(self.form, order), operator.methodcaller(method, order))

    def _read_index(self, index: Any) -> Any:
        if index is None or index is ...:
            return index
        if isinstance(index, slice):
            parts = index.start, index.stop, index.step
            start, stop, step = (None if each is None else operator.index(each) for each in parts)
            if self.form[0] is PYTORCH and step is not None and step < 0:
                raise ValueError("the step of a PyTorch slice must be positive")
            return start, stop, step
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            advice = "Use integers and slices, or ops.get_rows or ops.take_along."
            self.refuse(f"an index of type {type(index).__name__} cannot be traced", advice)
        return integer(index)


def _refuse(recorder: Recorder | None, problem: str, advice: str) -> NoReturn:
    raise recorder.refuse(problem, advice) if recorder else TraceError(OUTLIVED)


def _forbid(name: str, problem: str, advice: str) -> None:
    setattr(Traced, f"__{name}__", lambda self, *_, **__: self.refuse(problem, advice))


for _name in _READERS:
    _forbid(
        _name,
        "Python cannot read or branch on a traced array, which has no values yet",
        _DECIDE_OUTSIDE,
    )
for _name in _FOREIGN:
    _forbid(_name, "only ops can compute with a traced array", _USE_OPS)
for _name, _op in _OPERATORS.items():
    for _side in ("", "r"):
        _forbid(_side + _name, "operators cannot be traced", f"Use {_op}." if _op else _USE_OPS)
