"""Calls an op on copies of NumPy arguments in another library, and checks what it wrote where.

A copy has the bytes of the whole base, guards included, and the same strides and misalignment.
Only bytes move, so none of CuPy's own kernels has to compile.
"""

import contextlib

import numpy as np
import pytest

from allreduce import ops
from support import op_bounds
from support.op_arrays import (
    BLOCK_VIEWS,
    FLOATS,
    POISON,
    WRITABLE_VIEWS,
    aligned_bytes,
    blank,
    offset_of,
    place,
    view_like,
)
from support.ranks import download

# The ops whose `out` may be their first argument.
IN_PLACE = (
    *("add", "sub", "mul", "div", "scale", "clamp", "exp", "sqrt", "relu", "silu", "sigmoid"),
    *("tanh", "gelu", "swiglu", "reglu", "geglu", "rms_norm", "layer_norm", "softmax", "rope"),
    *("cast", "copy"),
)


class NumPy:
    def upload(self, base):
        memory = aligned_bytes(base.size)
        memory[...] = base
        return memory

    def view(self, memory, array):
        return view_like(array, memory)

    def owns(self, array):
        return type(array) is np.ndarray


class CuPy:
    def __init__(self):
        import cupy

        self._cupy = cupy

    def upload(self, base):
        memory = self._cupy.empty(base.size, np.uint8)
        memory.set(base)
        return memory

    def overwrite(self, memory, base):
        memory.set(base)

    def view(self, memory, array):
        start = memory.data + offset_of(array)
        return self._cupy.ndarray(array.shape, array.dtype, start, array.strides)

    def owns(self, array):
        return isinstance(array, self._cupy.ndarray)


class PyTorch:
    def __init__(self, device):
        import torch

        self._torch, self._device = torch, device

    def upload(self, base):
        return self._torch.from_numpy(base).to(self._device, copy=True)

    def overwrite(self, memory, base):
        memory.copy_(self._torch.from_numpy(base))

    def view(self, memory, array):
        elements = memory.view(getattr(self._torch, array.dtype.name))
        strides = [each // array.itemsize for each in array.strides]
        return elements.as_strided(array.shape, strides, offset_of(array) // array.itemsize)

    def owns(self, array):
        return isinstance(array, self._torch.Tensor) and array.device.type == self._device


def library_on(device):
    return NumPy() if device == "cpu" else CuPy()


def suits_pytorch(case):
    """It has no negative strides."""
    return not any(view in case.id for view in ("reversed", "flipped", "_arrays"))


def data_of(value):
    return value.data if isinstance(value, ops.Quantized) else value


def map_arrays(function, value):
    """Apply a function to each NumPy array in arguments, those inside a Quantized too."""
    if isinstance(value, ops.Quantized):
        return ops.Quantized(function(value.data), value.format)
    if isinstance(value, dict):
        return {name: map_arrays(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_arrays(function, each) for each in value)
    return function(value) if isinstance(value, np.ndarray) else value


def arrays_in(value):
    found = []
    map_arrays(lambda array: found.append(array) or array, value)
    return found


def out_for(result, view="plain"):
    """A poisoned array that could take a result."""
    return map_arrays(lambda array: blank(array.shape, array.dtype, view), result)


def awkward_view(case, result):
    """The layout of `out` that falls to a case."""
    views = WRITABLE_VIEWS
    if isinstance(result, ops.Quantized):  # Flipping its only axis would reverse a row's bytes.
        views = [view for view in BLOCK_VIEWS if view != "flipped" or result.data.ndim > 1]
    return views[case.seed % len(views)]


class Call:
    """An op and its arguments in some library. NumPy arrays must come from `op_arrays`."""

    def __init__(self, library, op, args, kwargs=None, out=None):
        """`out` may be one of `args`."""
        self._library, self._function = library, getattr(ops, op)
        self._copies = {}  # From the id of a NumPy array to its copy's memory and view.
        self._originals = arrays_in((args, kwargs, out))
        self._target = args[0] if op == "set_rows" else out
        self.args, self.kwargs = map_arrays(self._copy, (args, kwargs or {}))
        if out is not None:
            self.kwargs["out"] = map_arrays(self._copy, out)
        self._returned = None

    def _copy(self, array):
        if id(array) not in self._copies:
            memory = self._library.upload(array.base)
            self._copies[id(array)] = memory, self._library.view(memory, array)
        return self._copies[id(array)][1]

    def launch(self):
        self._returned = self._function(*self.args, **self.kwargs)
        return self

    def refill(self, args, kwargs):
        """Give the arguments other values, in the memory that they have."""
        for array, fresh in zip(self._originals, arrays_in((args, kwargs)), strict=False):
            array.base[...] = fresh.base
            self._library.overwrite(self._copies[id(array)][0], array.base)

    def result(self):
        """Return it in NumPy. Nothing but the result's own elements may have changed."""
        assert self._library.owns(data_of(self._returned))
        if self._target is None:
            self.assert_untouched()
            return _with_data(self._returned, download(data_of(self._returned)))
        assert self._returned is self.kwargs.get("out", self.args[0])
        target = data_of(self._target)
        self.assert_untouched(but=target)
        after = download(self._copies[id(target)][0])
        written = np.ndarray(target.shape, target.dtype, after, offset_of(target), target.strides)
        result = written.copy()
        written[...] = target
        _assert_unchanged(after, target, "around the result")
        return _with_data(self._target, result)

    def assert_untouched(self, but=None):
        for number, array in enumerate(self._originals):
            if array is not but:
                after = download(self._copies[id(array)][0])
                _assert_unchanged(after, array, f"in or around array {number}")


def _with_data(value, data):
    return ops.Quantized(data, value.format) if isinstance(value, ops.Quantized) else data


def _assert_unchanged(after, array, where):
    changed = np.flatnonzero(after != array.base) - offset_of(array)
    assert changed.size == 0, (
        f"{changed.size} bytes changed {where}, from {changed[0]} to {changed[-1]} counted from "
        f"its start; it is {array.dtype}{list(array.shape)} with strides {array.strides}"
    )


def run(library, op, /, *args, out=None, **kwargs):
    """Call an op on any NumPy arguments, and return its result in NumPy."""
    args, kwargs = map_arrays(_placed, (args, kwargs))
    return Call(library, op, args, kwargs, out).launch().result()


def _placed(array):
    return array if isinstance(getattr(array.base, "base", None), memoryview) else place(array)


class Expectation:
    """What a call must give: `result` itself, or something near `exact` in its type."""

    def __init__(self, result, exact=None, slack=None, *, bitwise=True):
        self.result, self._exact, self._slack, self._bitwise = result, exact, slack, bitwise

    def check(self, result):
        assert getattr(result, "format", None) == getattr(self.result, "format", None)
        result, expected = data_of(result), data_of(self.result)
        if self._exact is None:
            op_bounds.assert_same(result, expected, bitwise=self._bitwise)
        else:
            assert result.dtype == expected.dtype
            op_bounds.assert_within(result, self._exact, self._slack)


def keeps_bits(op, args, result):
    """Whether an exact op moves or makes bytes, as against converting numbers."""
    source = args[2] if op == "set_rows" else args[0]
    if op not in ("cast", "dequantize", "get_rows", "set_rows") or isinstance(
        result, ops.Quantized
    ):
        return True
    return op != "cast" and isinstance(source, np.ndarray) and source.dtype == result.dtype


def expect_of_gpu(op, args, kwargs):
    """What the NumPy side gives, before it rounds. Each side has the op's slack."""
    result = Call(NumPy(), op, args, kwargs).launch().result()
    if op_bounds.is_exact(op):
        return Expectation(result, bitwise=keeps_bits(op, args, result))
    if op == "linear" and np.prod(args[0].shape[:-1]) > 8 and isinstance(args[1], ops.Quantized):
        args = (args[0], ops.dequantize(args[1], args[0].dtype.name))  # As cuBLAS gets them.
    wide_args, wide_kwargs = map_arrays(_widen, (args, kwargs))
    exact = getattr(ops, op)(*wide_args, **wide_kwargs)
    slack = 2 * op_bounds.slack_of(op, exact, args, kwargs)
    if op == "attention" and exact.size and _uses_tensor_cores(*args):
        rounding = {"float16": 2.0**-11, "bfloat16": 2.0**-8}[result.dtype.name]
        slack = slack + rounding * op_bounds.mean_size_of_values(*args, **kwargs)
    return Expectation(result, exact, slack)


def _widen(array):
    return array.astype(np.float32) if array.dtype.name in FLOATS else array


def _uses_tensor_cores(q, k, v):
    *_, tokens, heads, dim = q.shape
    rows = tokens * heads // k.shape[-2]
    return q.dtype == k.dtype and q.itemsize == 2 and dim in (64, 128) and rows >= 2


def check_call(library, op, args, kwargs, expectation, views):
    """Check the result as a new array (the view None), and in a guarded `out` of each view."""
    for view in [None] if op == "set_rows" else views:
        out = None if view is None else out_for(expectation.result, view)
        with noting(f"out is {view}; an element never written has bytes of {POISON:#x}"):
            expectation.check(Call(library, op, args, kwargs, out).launch().result())


@contextlib.contextmanager
def noting(note):
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def each_case(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.id for case in cases])
