"""Runs a function on traced arrays, and records the ops that it calls.

By default that happens on every call, so this code is written for speed.
"""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from allreduce._native import fill_result
from allreduce.arrays import NUMPY, PYTORCH, Array, ArrayInfo, Library, describe
from allreduce.comm.overlap import overlaps
from allreduce.compiler.pytree import PyTree, are_same, holds, is_array, items_of, map_leaves
from allreduce.compiler.traced import USE_OPS, BufferRef, Traced, cached, footprint, traced
from allreduce.ops.dispatch import (
    CheckedCall,
    Operand,
    OperandMeta,
    SlotMeta,
    check,
    inspect,
    inspect_array,
    named,
)
from allreduce.ops.op import Op
from allreduce.ops.quantized import Quantized
from allreduce.ops.settings import read_each
from allreduce.pipeline import Pipeline
from allreduce.tracing_state import OUTLIVED, Line, Symbol, TraceError, thread

_SAMPLE_BYTES = 64 << 10  # That `_MutationGuard` compares at each end of an array.
# Results have no memory yet, so for the check of overlaps they lie far apart, above all real ones.
_MADE_UP_START, _MADE_UP_BYTES = 1 << 60, 1 << 42
_PASS_ON = "Then pass it to the next call."
_NO_BYTES = ArrayInfo(None, "uint8", 0, ((0, 1),), 0)

# The pairs of the caller's arrays that share memory, and of which an op writes one.
Sharing = frozenset[tuple[int, int]]


# An op's call, where its result and then its operands lie, and its pipeline. It is a plain tuple
# since every call makes one for each op.
TracedCall = tuple[CheckedCall, tuple[BufferRef | None, ...], Pipeline | None]


class SymbolicTrace:
    """What a function did, without addresses and numbers. Equal ones make equal programs."""

    def __init__(self, calls: Sequence[TracedCall], given: int, returned: Sequence[int]) -> None:
        self.calls = calls
        self.given = given  # How many arrays and numbers are the caller's.
        self.returned = returned  # The results that the caller gets, whole or as views.
        self.first: CheckedCall | None = None  # It has the library and the device.
        if calls:
            self.first, _, _ = calls[0]
        self._key = (*calls, given, *returned)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicTrace) and self._key == other._key


class Trace:
    """One run of a function on traced arrays: the thread's tracer meanwhile, and then its record.

    The caller's arrays and numbers are *given*, and the arrays among the arguments come first.
    `symbolic` is the part of the record that does not depend on their addresses and values.
    """

    def __init__(self, waits_for_gpu: bool = False) -> None:
        self.given: list[Operand] = []
        self.addresses: list[int] = []  # A number's bits stand in for its address.
        self.lines: list[Line] = []  # Of each call.
        self.pipes: dict[Pipeline, None] = {}
        self.arguments = 0  # How many of `given` are arguments.
        self.written: set[int] = set()  # The buffers that were some op's `out`.
        self.template: PyTree = None  # The function's result, with a `Returned` for each array.
        self.symbolic: SymbolicTrace
        self._calls: list[TracedCall] = []
        self._metas: list[SlotMeta] = []
        self._known: dict[tuple[int, SlotMeta], tuple[BufferRef, SlotMeta]] = {}
        self._made = 0
        self._refusal: TraceError | None = None
        self._guard = _MutationGuard(waits_for_gpu)

    def run(self, function: Callable[..., Any], args: PyTree, kwargs: PyTree) -> None:
        """Call the function with traced arrays in place of those among its arguments."""
        copies: list[Any] = []
        args = map_leaves(self._take_argument, args, copies)
        kwargs = kwargs and {
            name: map_leaves(self._take_argument, each, copies) for name, each in kwargs.items()
        }
        self.arguments = len(self.given)
        before = list(map(items_of, copies))
        thread.tracer = self
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if self._refusal is None:
                _refuse_conversion(error)
                raise
        finally:
            thread.tracer = None
        if self._refusal:  # A library may have caught it, and raised one that explains less.
            raise self._refusal
        if not all(map(are_same, before, map(items_of, copies))):
            problem = "the function changed a list or dict of arrays, of which it has only a copy"
            raise _error_in(function, problem, "Return the new arrays instead.")
        self._guard.check()
        returned: dict[int, int] = {}  # Each buffer's index among the results.
        take = functools.partial(self._take_result, function, returned)
        self.template = map_leaves(take, result)
        self.symbolic = SymbolicTrace(self._calls, len(self.given), tuple(returned))

    def record(
        self,
        op: Op,
        operands: Sequence[Operand],
        out: Operand,
        settings: Sequence[Any],
        pipe: Pipeline | None = None,
    ) -> Operand:
        """Check and note a call of an op, and return what stands for its result."""
        self.lines.append(Line.of_caller(4))
        if pipe:
            self.pipes[pipe] = None
        try:
            ref, meta = (None, None) if out is None else self._find(out, writes=True)
            refs, metas = [ref], [meta]
            for operand in operands:
                if isinstance(operand, Traced) and operand.tracer is self:
                    ref, meta = operand.buffer_ref, operand.meta
                else:
                    ref, meta = self._find(operand)
                refs.append(ref)
                metas.append(meta)
            read = read_each(op.settings, settings) if settings else ()
            checked = check(op, tuple(metas), read)
            if out is not None:
                checked.require_apart(list(map(self._address_of, refs)))
        except TraceError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise self._explain(named(error, op, operands, out), settings) from None
        if (ref := refs[0]) is None:
            self._made += 1
            ref = refs[0] = -self._made, 0
        self._calls.append((checked, tuple(refs), pipe))
        if out is not None:
            buffer, _ = ref
            self.written.add(buffer)
            return out
        result = checked.result_meta
        if result.block_format is None:
            return traced(self, ref, result)
        return Quantized(traced(self, ref, result.with_format(None)), result.block_format)

    def refuse(self, problem: str, advice: str) -> TraceError:
        error = TraceError(f"{Line.of_caller().quoted()}\n{problem}\n{advice}")
        self._refusal = self._refusal or error
        return error

    def sharing(self, addresses: Sequence[int]) -> Sharing:
        """Return which given arrays share written memory, if they lie at these addresses."""
        if not any(buffer >= 0 for buffer in self.written):
            return frozenset()
        return frozenset(overlaps(self._footprints(), addresses, self.written))

    def spans(self) -> list[tuple[int, tuple[int, int]]]:
        """Return the index and the `ArrayInfo.span` of each given array that has elements."""
        return [
            (index, array.span) for index, array in enumerate(self._footprints()) if array.count
        ]

    def result(self, given: Sequence[Array], made: Sequence[Array]) -> PyTree:
        """Return the function's result in real arrays. `made` are those of `symbolic.returned`."""
        return fill_result(self.template, Returned, given[: self.arguments], made)

    def _footprints(self) -> list[ArrayInfo]:
        return [footprint(meta) if type(meta) is OperandMeta else _NO_BYTES for meta in self._metas]

    def _give(self, value: Operand, address: int, meta: SlotMeta) -> BufferRef:
        self.given.append(value)
        self.addresses.append(address)
        self._metas.append(meta)
        return len(self.given) - 1, 0

    def _take_argument(self, leaf: Any) -> Any:
        kind: type = type(leaf)
        if not is_array(kind):
            return leaf
        address, meta = inspect_array(leaf)
        return traced(self, self._give(leaf, address, meta), meta, leaf)

    def _take_result(
        self, function: Callable[..., Any], returned: dict[int, int], leaf: Any
    ) -> Any:
        if not isinstance(leaf, Traced):
            if holds(leaf, Traced):
                problem = f"the function returned arrays inside a {type(leaf).__name__}"
                raise _error_in(function, problem, "Use a tuple, named tuple, list or dict.")
            return leaf
        if leaf.tracer is not self:
            raise _error_in(function, OUTLIVED, _PASS_ON)
        buffer, _ = leaf.buffer_ref
        if buffer >= 0:
            return Returned(leaf, False, buffer)
        return Returned(leaf, True, returned.setdefault(buffer, len(returned)))

    def _find(self, operand: Operand, writes: bool = False) -> tuple[BufferRef | None, SlotMeta]:
        """Return where an operand lies, and its metadata. One that is not traced becomes given."""
        if operand is None:
            return None, None
        array = operand.data if type(operand) is Quantized else operand
        if isinstance(array, Traced):
            if array.tracer is not self:
                raise self.refuse(OUTLIVED, _PASS_ON)
            if writes:
                buffer, _ = array.buffer_ref
                if buffer >= 0:  # This raises if the caller's array is read-only.
                    array.meta.library.inspect(self.given[buffer], writes=True)
            own = array.meta if array is operand else array.meta.with_format(operand.format)
            return array.buffer_ref, own
        key = address, meta = inspect(operand, writes)
        if not isinstance(meta, OperandMeta):  # A number.
            return self._give(operand, address, meta), meta
        if writes:  # Python could read it, unseen, before the op has run.
            raise self.refuse(
                "an op cannot write to an array that is not traced",
                "Pass the array as an argument, or use the op's result in its place.",
            )
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._give(array, address, meta), meta
            self._guard.add(array, address, meta, self.lines[-1])
        return known

    def _address_of(self, ref: BufferRef | None) -> int:
        buffer, offset = ref or (-1, 0)
        return offset + (
            self.addresses[buffer] if buffer >= 0 else _MADE_UP_START - buffer * _MADE_UP_BYTES
        )

    def _explain(self, error: Exception, settings: Sequence[Any]) -> Exception:
        line = self.lines.pop()
        if any(isinstance(each, Traced) for each in settings):
            return self.refuse(
                str(error), "A setting cannot be a traced array; pass a Python value."
            )
        return type(error)(f"{error}\nat {line.quoted()}")


class Returned(Symbol):
    """A result, without the trace: so no cycle keeps the caller's arrays alive."""

    __slots__ = ("dtype", "index", "is_made", "route", "shape")

    def __init__(self, array: Traced, is_made: bool, index: int) -> None:
        self.dtype, self.shape = array.dtype, array.shape  # A `Quantized` checks them.
        self.route, self.is_made, self.index = array.route, is_made, index


def _refuse_conversion(error: Exception) -> None:
    """Replace the obscure error with which CuPy's Cython fails on a traced array."""
    if isinstance(error, TypeError) and str(error).startswith("Cannot convert Traced to"):
        problem = "only ops can compute with a traced array"
        raise TraceError(f"{Line.of_error(error).quoted()}\n{problem}\n{USE_OPS}") from None


def _error_in(function: Callable[..., Any], problem: str, advice: str) -> TraceError:
    code = getattr(function, "__code__", None)
    line = Line(code.co_filename, code.co_firstlineno) if code else Line.of_caller()
    return TraceError(f"{line.quoted()}\n{problem}\n{advice}")


class _MutationGuard:
    """Notices a function that changes an array by itself, behind an op that has yet to read it.

    Ops run only once the function has returned, so they would silently read the new values. A large
    array is only sampled at its ends, which shows the usual cases: a fill, a copy, or an update in
    place.
    """

    def __init__(self, waits_for_gpu: bool) -> None:
        self._waits_for_gpu = waits_for_gpu
        self._seen: list[tuple[Array, int, OperandMeta, object, Line]] = []

    def add(self, array: Array, address: int, meta: OperandMeta, line: Line) -> None:
        """Note the state of an array that is no argument, which an op on this line takes."""
        if (state := self._state(array, address, meta)) is not None:
            self._seen.append((array, address, meta, state, line))

    def check(self) -> None:
        for array, address, meta, state, line in self._seen:
            if state != self._state(array, address, meta):
                raise TraceError(
                    f"{line.quoted()}\nthe function changed an array after this op had taken it, "
                    "but ops run only once it returns\nPass the array as an argument and write it "
                    "with ops, as by ops.copy(value, out=array), or make a new one each time."
                )

    def _state(self, array: Array, address: int, meta: OperandMeta) -> object:
        """Return what a write would change, or None if that is too slow to read."""
        library = meta.library
        if library is PYTORCH and not array.is_inference():
            return array._version
        if not self._waits_for_gpu and library.gpu_index(meta.device) is not None:
            return None
        if library is NUMPY and array.nbytes <= _SAMPLE_BYTES:
            return array.tobytes()
        return [_contents(info, address + offset, library) for info, offset in _ends(meta)]


@cached(256)
def _ends(meta: OperandMeta) -> set[tuple[ArrayInfo, int]]:
    info = describe(meta.tensor, writes=False)
    return {_end_of(info, is_last) for is_last in (False, True) if info.count}


def _end_of(info: ArrayInfo, is_last: bool) -> tuple[ArrayInfo, int]:
    """Halve an array until it is small, and return that with its offset."""
    offset = 0
    while info.span[1] - info.span[0] > _SAMPLE_BYTES:
        axes = list(info.axes)
        extent, stride = widest = max(axes, key=lambda axis: abs((axis[0] - 1) * axis[1]))
        axes[axes.index(widest)] = extent // 2, stride
        offset += is_last * (extent - extent // 2) * stride
        info = dataclasses.replace(info, axes=tuple(axes))
    return info, offset


def _contents(info: ArrayInfo, address: int, library: Library) -> bytes | None:
    if info.gpu is not None:
        from allreduce.ops.gpu import gpu_at

        gpu, stream = gpu_at(info.gpu), library.current_stream(info.gpu)
        if gpu.is_capturing(stream):
            return None
        low, high = info.span
        copy = ctypes.create_string_buffer(gpu.read(address + low, high - low, stream))
        address = ctypes.addressof(copy) - low
    return bytes(info.in_numpy(address).tobytes())
