"""`Traced`: what a compiled function sees in place of an array. It has a shape, but no values."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from allreduce.arrays import NUMPY, PYTORCH, Array, ArrayInfo, DeviceLike, Library
from allreduce.dtypes import DTypeLike
from allreduce.ops.copies import copy
from allreduce.ops.dispatch import OperandMeta
from allreduce.ops.settings import integer, integers
from allreduce.ops.view import PACK_BYTES
from allreduce.tracing_state import OUTLIVED, Symbol, TraceError, Tracer, thread

# A buffer's number, and an offset in it. The caller's arrays and numbers count up from 0, and
# results down from -1. It is a plain tuple since every call makes one for each op.
BufferRef = tuple[int, int]
# The calls that turn a buffer's real array into a view of it.
Route = tuple[Callable[[Array], Array], ...]

_MAX_CACHED_VIEWS = 4096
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

_Function = TypeVar("_Function", bound=Callable[..., Any])


def cached(size: int | None) -> Callable[[_Function], _Function]:
    """Return `functools.lru_cache`, typed so that the function keeps its signature."""
    return cast("Callable[[_Function], _Function]", functools.lru_cache(size))


class _Derived(NamedTuple):
    """A view's metadata, and how many bytes after its base it begins."""

    meta: OperandMeta
    offset: int


class Traced(Symbol):
    """An array without values, which has views and refuses all else but ops.

    `traced` makes one, of a subclass that has the special methods of its library's arrays.
    """

    tracer: Tracer
    buffer_ref: BufferRef
    meta: OperandMeta
    source: Array  # The caller's array that this is, or is a view of. None for an op's result.
    route: Route

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.meta.shape
        return sys.modules["torch"].Size(shape) if self.meta.library is PYTORCH else shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The real array's class, which `isinstance`, `match` and `singledispatch` go by."""
        return type(self._like())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DTypeLike:
        return self.meta.dtype

    @property
    def device(self) -> DeviceLike:
        return self._like().device

    @property
    def size(self) -> Any:
        if self.meta.library is PYTORCH:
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
        if self.meta.library is PYTORCH:
            return self.swapaxes(*axes)
        return self.T if axes in ((), (None,)) else self.permute(*axes)

    def permute(self, *axes: Any) -> "Traced":
        return self._permuted(integers(axes[0] if len(axes) == 1 else axes))

    def reshape(self, *extents: Any, **keywords: Any) -> "Traced":
        if keywords:
            self.refuse("the keywords of reshape cannot be traced", "Pass only the shape.")
        shape = integers(extents[0] if len(extents) == 1 else extents)
        if derived := _reshaped(self.meta, shape):
            return self._view(derived, operator.methodcaller("reshape", shape))
        copied = cast("Traced", copy(self))
        copied.source = self.source  # NumPy's own copy would be of the same class.
        return copied.reshape(shape)

    def __getitem__(self, index: Any) -> "Traced":
        index = index if isinstance(index, tuple) else (index,)
        derived = _indexed(self.meta, tuple(map(self._read_index, index)))
        if self.meta.library is NUMPY and not derived.meta.shape and ... not in index:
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
        """Refuse an attribute, but a method only once it is called, so that `hasattr` works."""
        like = self._like()
        if not hasattr(like, name):
            raise AttributeError(f"a traced array has no attribute '{name}'")
        refusal = f"an array's .{name} cannot be traced", _IN_PLACE_OF.get(name, USE_OPS)
        if not callable(getattr(type(like), name, None)):
            self.refuse(*refusal)
        return lambda *_, **__: self.refuse(*refusal)

    def refuse(self, problem: str, advice: str) -> NoReturn:
        _refuse(thread.tracer if thread.tracer is self.tracer else None, problem, advice)

    def _like(self) -> Array:
        """Return a real array with the class and the attributes that this one would have."""
        if self.source is not None:
            return self.source[...] if self.route else self.source
        return self.meta.library.empty((0,), "uint8", self.meta.device)

    def _view(self, derived: _Derived, step: Callable[[Array], Array]) -> "Traced":
        buffer, offset = self.buffer_ref
        ref = buffer, offset + derived.offset
        return traced(self.tracer, ref, derived.meta, self.source, (*self.route, step))

    def _permuted(self, order: tuple[int, ...]) -> "Traced":
        method = "permute" if self.meta.library is PYTORCH else "transpose"
        return self._view(_permuted(self.meta, order), operator.methodcaller(method, order))

    def _read_index(self, index: Any) -> Any:
        if index is None or index is ...:
            return index
        if isinstance(index, slice):
            parts = index.start, index.stop, index.step
            start, stop, step = (None if each is None else operator.index(each) for each in parts)
            if self.meta.library is PYTORCH and step is not None and step < 0:
                raise ValueError("the step of a PyTorch slice must be positive")
            return start, stop, step
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            advice = "Use integers and slices, or ops.get_rows or ops.take_along."
            self.refuse(f"an index of type {type(index).__name__} cannot be traced", advice)
        return integer(index)


def traced(
    tracer: Tracer,
    ref: BufferRef,
    meta: OperandMeta,
    source: Array = None,
    route: Route = (),
) -> Traced:
    array = _constructor(meta.library, meta.device, meta.dtype)()
    array.tracer, array.buffer_ref, array.meta = tracer, ref, meta
    array.source, array.route = source, route
    return array


@cached(None)
def _constructor(library: Library, device: DeviceLike, dtype: DTypeLike) -> Callable[[], Traced]:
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
    """Return a true subclass: PyTorch's C++ assumes the layout of whatever passes `isinstance`."""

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
    """Return a refusal for each special method of the real class. Python looks only on classes."""
    reading = "Python cannot read or branch on a traced array, which has no values yet"
    refusals = dict.fromkeys(_READERS, (reading, _DECIDE_OUTSIDE))
    refusals |= dict.fromkeys(_FOREIGN, ("only ops can compute with a traced array", USE_OPS))
    for name, op in _OPERATORS.items():
        refusal = "operators cannot be traced", f"Use {op}." if op else USE_OPS
        refusals |= dict.fromkeys((name, f"r{name}", f"i{name}"), refusal)
    methods = {f"__{name}__": _refusing(*refusal) for name, refusal in refusals.items()}
    kept = {name: method for name, method in methods.items() if hasattr(real, name)}
    return kept | {"__hash__": real.__hash__}


def _refusing(problem: str, advice: str) -> Callable[..., NoReturn]:
    return lambda self, *_, **__: Traced.refuse(self, problem, advice)


def _refuse(tracer: Tracer | None, problem: str, advice: str) -> NoReturn:
    raise tracer.refuse(problem, advice) if tracer else TraceError(OUTLIVED)


# The rules of NumPy for views, on metadata alone.


def _stride_bytes(meta: OperandMeta) -> int:
    return int(meta.dtype.itemsize) if meta.library.strides_count_elements else 1


def _derive(meta: OperandMeta, axes: Sequence[tuple[int, int]], skipped: int = 0) -> _Derived:
    """Return the view with these extents and strides. They and `skipped` count as `meta` does."""
    shape, strides = tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes)
    offset = skipped * _stride_bytes(meta) if all(shape) else 0
    misalignment = (meta.misalignment + offset) % PACK_BYTES
    return _Derived(meta._replace(shape=shape, strides=strides, misalignment=misalignment), offset)


@cached(_MAX_CACHED_VIEWS)
def footprint(meta: OperandMeta) -> ArrayInfo:
    """Return an array's bytes as an array of their own. Its dtype need not be one that ops take."""
    dtype, shape, strides = meta.dtype, meta.shape, meta.strides
    unit = _stride_bytes(meta)
    axes = [(size, stride * unit) for size, stride in zip(shape, strides, strict=True) if size > 1]
    nbytes = math.prod(shape) * dtype.itemsize
    return ArrayInfo(None, "uint8", nbytes, ((dtype.itemsize, 1), *reversed(axes)), 0)


@cached(_MAX_CACHED_VIEWS)
def _indexed(meta: OperandMeta, index: tuple[Any, ...]) -> _Derived:
    """Return the view at an index of integers, None, Ellipsis, and a tuple for each slice."""
    shape, strides = meta.shape, meta.strides
    spare = len(shape) - sum(each not in (None, ...) for each in index)
    if spare < 0:
        raise IndexError(f"too many indices for an array of {len(shape)} axes")
    if index.count(...) > 1:
        raise IndexError("an index can have only one ellipsis")
    given, axes, skipped = iter(zip(shape, strides, strict=True)), [], 0
    for each in index if ... in index else (*index, ...):
        if each is None:
            axes.append((1, 0))
        elif each is ...:
            axes += [next(given) for _ in range(spare)]
        elif isinstance(each, tuple):
            extent, stride = next(given)
            taken = range(extent)[slice(*each)]
            axes.append((len(taken), stride * taken.step))
            skipped += stride * taken.start
        else:
            extent, stride = next(given)
            if not -extent <= each < extent:
                raise IndexError(f"index {each} is outside an axis of {extent}")
            skipped += stride * (each % extent)
    return _derive(meta, axes, skipped)


@cached(_MAX_CACHED_VIEWS)
def _permuted(meta: OperandMeta, order: tuple[int, ...]) -> _Derived:
    shape, strides = meta.shape, meta.strides
    if sorted(axis + len(shape) * (axis < 0) for axis in order) != list(range(len(shape))):
        raise ValueError(f"{list(order)} is no order of {len(shape)} axes")
    return _derive(meta, [(shape[axis], strides[axis]) for axis in order])


@cached(_MAX_CACHED_VIEWS)
def _reshaped(meta: OperandMeta, wanted: tuple[int, ...]) -> _Derived | None:
    """Return the view of another shape, or None if only a copy can have that."""
    shape, strides = meta.shape, meta.strides
    count, known = math.prod(shape), math.prod(extent for extent in wanted if extent != -1)
    extents = [count // known if extent == -1 and known else extent for extent in wanted]
    if wanted.count(-1) > 1 or min(extents, default=0) < 0 or math.prod(extents) != count:
        raise ValueError(f"cannot reshape {list(shape)} to {list(wanted)}")
    given = [axis for axis in zip(shape, strides, strict=True) if axis[0] > 1 and count]
    # From the fastest axis: `left` elements are still to be dealt out, at `stride` apart.
    axes, left, stride = [], 1, meta.dtype.itemsize // _stride_bytes(meta)
    for extent in reversed(extents):
        while count and left % extent:
            next_extent, next_stride = given.pop()
            if left > 1 and next_stride != left * stride:
                return None
            left, stride = left * next_extent, stride if left > 1 else next_stride
        axes.append((extent, stride))
        left, stride = left // max(extent, 1), stride * extent
    return _derive(meta, axes[::-1])
