"""Runs a function on traced arrays, and notes the ops that it calls.

By default that happens on every call, so this code is written for speed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from allreduce.arrays import ArrayInfo
from allreduce.comm.overlap import overlaps
from allreduce.compiler import views
from allreduce.compiler.pytree import are_same, holds, is_array, items_of, map_leaves
from allreduce.compiler.traced import USE_OPS, Place, Traced, traced
from allreduce.compiler.watch import Watch
from allreduce.ops import dispatch
from allreduce.ops.dispatch import Checked
from allreduce.ops.op import Op
from allreduce.ops.quantized import Quantized
from allreduce.ops.settings import read_each
from allreduce.ops.view import NUMBER
from allreduce.pipeline import Pipeline
from allreduce.tracing_state import OUTLIVED, Line, Symbol, TraceError, thread

# Results have no memory yet, so for the check of overlaps they lie far apart, above all real ones.
_MADE_UP_START, _MADE_UP_BYTES = 1 << 60, 1 << 42
_PASS_ON = "Then pass it to the next call."
_NO_BYTES = ArrayInfo(None, "uint8", 0, ((0, 1),), 0)

# The pairs of the caller's arrays that share memory, and of which an op writes one.
Sharing = frozenset[tuple[int, int]]


# An op, the places of its result and then of its operands, and its pipeline.
Call = tuple[Checked, tuple[Place | None, ...], Pipeline | None]


class Script:
    """What a function did, without addresses and numbers. Equal scripts make equal programs."""

    def __init__(self, calls: Sequence[Call], given: int, returned: Sequence[int]) -> None:
        self.calls = calls
        self.given = given  # The caller's arrays and numbers.
        self.returned = returned  # The results that the caller gets, whole or as views.
        self.first = calls[0][0] if calls else None
        self._key = (*calls, given, *returned)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Script) and self._key == other._key


class Trace:
    """The caller's arrays and numbers are *given*. The arrays among the arguments come first."""

    def __init__(self, waits_for_gpu: bool = False) -> None:
        self.given: list[Any] = []
        self.addresses: list[int] = []  # A number's bits stand in for its address.
        self.lines: list[Line] = []  # Of each call.
        self.pipes: dict[Pipeline, None] = {}
        self.arguments = 0
        self.script: Script
        self._calls: list[Call] = []
        self._metas: list[Any] = []
        self._known: dict[tuple[int, Any], tuple[Place, Any]] = {}
        self._written: set[int] = set()
        self._made = 0
        self._refusal: TraceError | None = None
        self._watch = Watch(waits_for_gpu)
        self._result: Any = None

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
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
        self._watch.check()
        returned: dict[int, int] = {}  # Each buffer's place among the results.
        take = functools.partial(self._take_result, function, returned)
        self._result = map_leaves(take, result)
        self.script = Script(self._calls, len(self.given), tuple(returned))

    def record(
        self, op: Op, operands: Sequence[Any], out: Any, settings: Sequence[Any], pipe: Any = None
    ) -> Any:
        self.lines.append(Line.of_caller(4))
        if pipe:
            self.pipes[pipe] = None
        try:
            place, meta = self._find(out, writes=True)
            places, found = [place], [meta]
            for operand in operands:
                if isinstance(operand, Traced) and operand.tracer is self:
                    place, meta = operand.place, operand.meta
                else:
                    place, meta = self._find(operand)
                places.append(place)
                found.append(meta)
            read = read_each(op.settings, settings) if settings else ()
            checked = dispatch.check(op, tuple(found), read)
            if out is not None:
                checked.require_apart(list(map(self._address_of, places)))
        except TraceError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise self._explain(dispatch.named(error, op, operands, out), settings) from None
        if (place := places[0]) is None:
            self._made += 1
            place = places[0] = -self._made, 0
        self._calls.append((checked, tuple(places), pipe))
        if out is not None:
            self._written.add(place[0])
            return out
        if (meta := checked.result_meta)[-1] is None:
            return traced(self, place, meta)
        return Quantized(traced(self, place, (*meta[:-1], None)), meta[-1])

    def refuse(self, problem: str, advice: str) -> TraceError:
        error = TraceError(f"{Line.of_caller().quoted()}\n{problem}\n{advice}")
        self._refusal = self._refusal or error
        return error

    def sharing(self, addresses: Sequence[int]) -> Sharing:
        if not any(buffer >= 0 for buffer in self._written):
            return frozenset()
        arrays = [_NO_BYTES if meta is NUMBER else views.footprint(meta) for meta in self._metas]
        return frozenset(overlaps(arrays, addresses, self._written))

    def result(self, given: Sequence[Any], made: Sequence[Any]) -> Any:
        """Return what the function did, with real arrays. `made` are those of `script.returned`."""

        def real(leaf: Any) -> Any:
            if type(leaf) is not _Returned:
                return leaf
            array = (made if leaf.is_made else given)[leaf.index]
            for step in leaf.route:
                array = step(array)
            return array

        return map_leaves(real, self._result)

    def _give(self, value: Any, address: int, meta: Any) -> Place:
        self.given.append(value)
        self.addresses.append(address)
        self._metas.append(meta)
        return len(self.given) - 1, 0

    def _take_argument(self, leaf: Any) -> Any:
        kind: type = type(leaf)
        if not is_array(kind):
            return leaf
        address, meta = dispatch.inspect(leaf)
        return traced(self, self._give(leaf, address, meta), meta, leaf)

    def _take_result(self, function: Any, returned: dict[int, int], leaf: Any) -> Any:
        if not isinstance(leaf, Traced):
            if holds(leaf, Traced):
                problem = f"the function returned arrays inside a {type(leaf).__name__}"
                raise _error_in(function, problem, "Use a tuple, named tuple, list or dict.")
            return leaf
        if leaf.tracer is not self:
            raise _error_in(function, OUTLIVED, _PASS_ON)
        buffer = leaf.place[0]
        if buffer >= 0:
            return _Returned(leaf, False, buffer)
        return _Returned(leaf, True, returned.setdefault(buffer, len(returned)))

    def _find(self, operand: Any, writes: bool = False) -> tuple[Place | None, Any]:
        """Return an operand's place and form."""
        if operand is None:
            return None, None
        array = operand.data if type(operand) is Quantized else operand
        if isinstance(array, Traced):
            if array.tracer is not self:
                raise self.refuse(OUTLIVED, _PASS_ON)
            if writes and array.place[0] >= 0:
                dispatch.inspect(self.given[array.place[0]], writes=True)
            meta = array.meta if array is operand else (*array.meta[:-1], operand.format)
            return array.place, meta
        key = address, meta = dispatch.inspect(operand, writes)
        if meta is NUMBER:
            return self._give(operand, address, meta), meta
        if writes:  # Python could read it, unseen, before the op has run.
            raise self.refuse(
                "an op cannot write to an array that is not traced",
                "Pass the array as an argument, or use the op's result in its place.",
            )
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._give(array, address, meta), meta
            self._watch.add(array, address, meta, self.lines[-1])
        return known

    def _address_of(self, place: Place | None) -> int:
        buffer, offset = place or (-1, 0)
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


class _Returned(Symbol):
    """A result, without the trace: so no cycle keeps the caller's arrays alive."""

    __slots__ = ("dtype", "index", "is_made", "route", "shape")

    def __init__(self, array: Traced, is_made: bool, index: int) -> None:
        self.dtype, self.shape = array.dtype, array.shape  # A `Quantized` checks them.
        self.route, self.is_made, self.index = array.route, is_made, index


def _refuse_conversion(error: Exception) -> None:
    """CuPy's Cython takes a traced array for its own, and then fails with this, which says less."""
    if isinstance(error, TypeError) and str(error).startswith("Cannot convert Traced to"):
        problem = "only ops can compute with a traced array"
        raise TraceError(f"{Line.of_error(error).quoted()}\n{problem}\n{USE_OPS}") from None


def _error_in(function: Any, problem: str, advice: str) -> TraceError:
    code = getattr(function, "__code__", None)
    line = Line(code.co_filename, code.co_firstlineno) if code else Line.of_caller()
    return TraceError(f"{line.quoted()}\n{problem}\n{advice}")
