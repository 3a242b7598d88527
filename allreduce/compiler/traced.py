"""`Traced`: what a compiled function sees in place of an array. It has a shape, but no values."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from allreduce import ops
from allreduce.arrays import NUMPY, PYTORCH, Library
from allreduce.compiler import views
from allreduce.ops.settings import integer, integers
from allreduce.tracing_state import OUTLIVED, Symbol, TraceError, Tracer, thread

# A buffer, and a byte in it. The caller's arrays and numbers count up from 0, and results down.
Place = tuple[int, int]

_DECIDE_OUTSIDE = "Decide outside the compiled function, and pass the outcome as an argument."
USE_OPS = "Use the functions of allreduce.ops, or do this outside the compiled function."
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
    *("array", "array_ufunc", "array_function", "dlpack", "copy", "deepcopy", "reduce_ex"),
    *("neg", "pos", "abs", "invert", "round"),
)


class Traced(Symbol):
    """Made by `traced`, as a subclass that has the special methods of its library's arrays."""

    tracer: Tracer
    place: Place
    meta: Any
    source: Any  # The caller's array that this is, or is a view of. None for an op's result.
    route: tuple[Callable[[Any], Any], ...]  # What makes this view of the buffer's real array.

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.meta[3]
        return sys.modules["torch"].Size(shape) if self.meta[0] is PYTORCH else shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The real array's, which `isinstance`, `match` and `singledispatch` go by."""
        return type(self._like())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.meta[2]

    @property
    def device(self) -> Any:
        return self._like().device

    @property
    def size(self) -> Any:
        if self.meta[0] is PYTORCH:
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
        if self.meta[0] is PYTORCH:
            return self.swapaxes(*axes)
        return self.T if axes in ((), (None,)) else self.permute(*axes)

    def permute(self, *axes: Any) -> "Traced":
        return self._permuted(integers(axes[0] if len(axes) == 1 else axes))

    def reshape(self, *extents: Any, **keywords: Any) -> "Traced":
        if keywords:
            self.refuse("the keywords of reshape cannot be traced", "Pass only the shape.")
        shape = integers(extents[0] if len(extents) == 1 else extents)
        if derived := views.reshaped(self.meta, shape):
            return self._view(derived, operator.methodcaller("reshape", shape))
        copy: Traced = ops.copy(self)
        copy.source = self.source  # NumPy's own copy would be of the same class.
        return copy.reshape(shape)

    def __getitem__(self, index: Any) -> "Traced":
        index = index if isinstance(index, tuple) else (index,)
        derived = views.indexed(self.meta, tuple(map(self._read_index, index)))
        if self.meta[0] is NUMPY and not derived[0][3] and ... not in index:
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

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec)  # Not a tensor's, which reads its values.

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        """A method is refused only once it is called, so that `hasattr` can ask for it."""
        like = self._like()
        if not hasattr(like, name):
            raise AttributeError(f"a traced array has no attribute '{name}'")
        refusal = f"an array's .{name} cannot be traced", _IN_PLACE_OF.get(name, USE_OPS)
        if not callable(getattr(type(like), name, None)):
            self.refuse(*refusal)
        return lambda *_, **__: self.refuse(*refusal)

    def refuse(self, problem: str, advice: str) -> NoReturn:
        _refuse(thread.tracer if thread.tracer is self.tracer else None, problem, advice)

    def _like(self) -> Any:
        """Return a real array with the class and the attributes that this one would have."""
        if self.source is not None:
            return self.source[...] if self.route else self.source
        library, device, *_ = self.meta
        return library.empty((0,), "uint8", device)

    def _view(self, derived: views.Derived, step: Callable[[Any], Any]) -> "Traced":
        (meta, moved), (buffer, offset) = derived, self.place
        place = buffer, offset + moved
        return traced(self.tracer, place, meta, self.source, (*self.route, step))

    def _permuted(self, order: tuple[int, ...]) -> "Traced":
        method = "permute" if self.meta[0] is PYTORCH else "transpose"
        return self._view(views.permuted(self.meta, order), operator.methodcaller(method, order))

    def _read_index(self, index: Any) -> Any:
        if index is None or index is ...:
            return index
        if isinstance(index, slice):
            parts = index.start, index.stop, index.step
            start, stop, step = (None if each is None else operator.index(each) for each in parts)
            if self.meta[0] is PYTORCH and step is not None and step < 0:
                raise ValueError("the step of a PyTorch slice must be positive")
            return start, stop, step
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            advice = "Use integers and slices, or ops.get_rows or ops.take_along."
            self.refuse(f"an index of type {type(index).__name__} cannot be traced", advice)
        return integer(index)


def traced(
    tracer: Tracer,
    place: Place,
    meta: Any,
    source: Any = None,
    route: tuple[Callable[[Any], Any], ...] = (),
) -> Traced:
    array = _constructor(*meta[:3])()
    array.tracer, array.place, array.meta = tracer, place, meta
    array.source, array.route = source, route
    return array


@functools.cache
def _constructor(library: Library, device: Any, dtype: Any) -> Callable[[], Traced]:
    if library is not PYTORCH:
        return _array_class(np.ndarray if library is NUMPY else sys.modules["cupy"].ndarray)
    torch = sys.modules["torch"]
    return functools.partial(
        torch.Tensor._make_subclass,
        _tensor_class(torch.Tensor),
        torch.empty(0, dtype=dtype, device=device),
        dispatch_sizes_strides_policy="sizes",  # C++ that asks for the shape is refused too.
    )


@functools.cache
def _array_class(real: type) -> type:
    return type("Traced", (Traced,), _special_methods(real))


@functools.cache
def _tensor_class(tensor: type) -> type:
    """A true subclass: PyTorch's C++ takes whatever passes `isinstance` to have its layout."""

    def refuse_function(_: type, function: Any, *__: Any, **___: Any) -> NoReturn:
        _refuse(thread.tracer, f"PyTorch's {function.__name__} cannot be traced", USE_OPS)

    inherited = {name for name in dir(tensor) if not name.startswith("__")} - set(dir(Traced))
    members = _special_methods(tensor)
    for name in (*inherited, "__cuda_array_interface__"):
        members[name] = property(operator.methodcaller("__getattr__", name))
    members["__torch_function__"] = members["__torch_dispatch__"] = classmethod(refuse_function)
    members["__reversed__"] = lambda self: reversed(list(self))
    return type("Traced", (Traced, tensor), members)


def _special_methods(real: type) -> dict[str, Any]:
    """Return a refusal for each that the real class has. Python looks for them on the class."""
    reading = "Python cannot read or branch on a traced array, which has no values yet"
    argument_errors = dict.fromkeys(_READERS, (reading, _DECIDE_OUTSIDE))
    argument_errors |= dict.fromkeys(
        _FOREIGN, ("only ops can compute with a traced array", USE_OPS)
    )
    for name, op in _OPERATORS.items():
        refusal = "operators cannot be traced", f"Use {op}." if op else USE_OPS
        argument_errors |= dict.fromkeys((name, f"r{name}", f"i{name}"), refusal)
    methods = {f"__{name}__": _refusing(*refusal) for name, refusal in argument_errors.items()}
    kept = {name: method for name, method in methods.items() if hasattr(real, name)}
    return kept | {"__hash__": real.__hash__}


def _refusing(problem: str, advice: str) -> Callable[..., NoReturn]:
    return lambda self, *_, **__: Traced.refuse(self, problem, advice)


def _refuse(tracer: Tracer | None, problem: str, advice: str) -> NoReturn:
    raise tracer.refuse(problem, advice) if tracer else TraceError(OUTLIVED)
