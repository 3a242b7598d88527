"""What cannot be traced raises an error that names the line and says what to do."""

import collections
import contextlib
import copy
import inspect
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.graphs import Copies, build
from support.op_arrays import Array
from support.op_harness import library_on
from support.ranks import download

from allreduce import ops

DECIDE, USE_OPS = "Decide outside", "Use the functions of allreduce.ops"


def ones(*shape):
    return np.ones(shape or (2, 3), np.float32)


def assert_names_line(error, function, lines_down=0):
    number = function.__code__.co_firstlineno + lines_down
    text = inspect.findsource(function)[0][number - 1].strip()
    assert f"{__file__}:{number}: {text}" in str(error)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if ops.sum(x, None) else None, DECIDE),
        (lambda x: x if ops.sum(x, None) > 0 else None, DECIDE),
        (lambda x: x == 1, DECIDE),
        (lambda x: float(x[0, 0, ...]), DECIDE),
        (lambda x: range(ops.argmax(x[0])), DECIDE),
        (lambda x: max(x), DECIDE),
        (lambda x: x.item(), USE_OPS),
        (lambda x: x.astype(np.float16), "Use ops.cast"),
        (lambda x: x.reshape(6, order="F"), "Pass only the shape"),
        (lambda x: ops.add(x, x[0, 0]), "x[i, ...]"),
        (lambda x: x.strides, USE_OPS),
        (lambda x: hasattr(x, "__array_interface__"), USE_OPS),
        (lambda x: ops.exp(x, out=ones()), "Pass the array as an argument"),
        (lambda x: ops.set_rows(ones(), np.arange(2), x), "Pass the array as an argument"),
        (lambda x: collections.OrderedDict(y=ops.exp(x)), "Use a tuple"),
        (lambda x: [types.SimpleNamespace(ys=[ops.exp(x)])], "Use a tuple"),
        (lambda x: np.exp(x), USE_OPS),
        (lambda x: np.asarray(x), USE_OPS),
        (lambda x: np.concatenate([x, x]), USE_OPS),
        (lambda x: ones() * x, USE_OPS),
        (lambda x: copy.deepcopy(x), USE_OPS),
        (lambda x: -x, USE_OPS),
        (lambda x: x + 1, "Use ops.add"),
        (lambda x: 2 * x, "Use ops.mul"),
        (lambda x: x @ x.T, "Use ops.linear"),
        (lambda x: x[[0, 1]], "ops.get_rows"),
        (lambda x: x[ops.argmax(x)], "ops.get_rows"),
        (lambda x: x.__setitem__(0, 1), "ops.copy(value, out=x[index])"),
        (lambda x: ops.rms_norm(x, eps=x[0, 0, ...]), "pass a Python value"),
    ],
)
def test_what_cannot_be_traced(function, advice):
    with pytest.raises(TypeError) as caught:
        ops.compile(function)(ones())
    assert_names_line(caught.value, function)
    assert advice in str(caught.value)


def test_pytorchs_own_functions(with_torch):
    import torch

    for function in (
        lambda x: torch.exp(x),
        lambda x: torch.nn.functional.silu(x),
        lambda x: torch.ones(3).add(x),
        lambda x: x.softmax(0),
        lambda x: x.is_cuda,
        # These reach C++ unasked, and would crash on an object that only claimed to be a tensor.
        lambda x: torch.as_tensor(x, dtype=torch.float64),
        lambda x: torch.Tensor(x),
        lambda x: torch.asarray(x, dtype=torch.float64),
        lambda x: torch.utils.dlpack.to_dlpack(x),
    ):
        with pytest.raises(TypeError, match=USE_OPS) as caught:
            ops.compile(function)(torch.ones(3))
        assert_names_line(caught.value, function)


@pytest.mark.gpu
def test_cupys_own_functions():
    import cupy

    for function in (
        lambda x: cupy.exp(x),
        lambda x: cupy.asarray(x),
        lambda x: cupy.ones(3) + x,
        lambda x: x.get(),
    ):
        with pytest.raises(TypeError, match=r"ops") as caught:
            ops.compile(function)(cupy.ones(3, np.float32))
        assert_names_line(caught.value, function)


def test_a_conversion_that_cython_refuses():
    def convert(x):
        raise TypeError(f"Cannot convert {type(x).__name__} to cupy._core.core._ndarray_base")

    with pytest.raises(TypeError, match=USE_OPS) as caught:
        ops.compile(convert)(ones())
    assert_names_line(caught.value, convert, 1)


def test_a_refusal_that_the_function_catches_still_fails_the_call():
    def guess(x):
        with contextlib.suppress(Exception):
            return x if ops.sum(x, None) else None
        return ops.exp(x)

    with pytest.raises(TypeError, match=DECIDE) as caught:
        ops.compile(guess)(ones())
    assert_names_line(caught.value, guess, 2)


def test_an_ops_own_error_names_the_line_and_nothing_has_run():
    def mismatched(x):
        ops.add(x, 1, out=x)
        return ops.add(x, x.T)

    x, compiled = ones(), ops.compile(mismatched)
    with pytest.raises(ValueError, match=r"add\(float32\[2, 3\], float32\[3, 2\]\)") as caught:
        compiled(x)
    assert_names_line(caught.value, mismatched, 2)
    assert (x == 1).all()
    assert (compiled(ones(2, 2)) == 4).all()


def test_an_index_out_of_range_names_the_line():
    def look_up(table, indices):
        return ops.get_rows(table, indices)

    with pytest.raises(IndexError) as caught:
        ops.compile(look_up)(ones(), np.array([2]))
    assert_names_line(caught.value, look_up, 1)


@pytest.mark.parametrize("retrace", [True, False])
def test_arguments_that_an_op_refuses_only_on_a_later_call(retrace):
    compiled = ops.compile(lambda x, out: ops.exp(x, out=out), retrace=retrace)
    x, locked = ones(80), ones(64)
    locked.flags.writeable = False
    compiled(x[:64], ones(64))
    with pytest.raises(ValueError, match="shares memory"):
        compiled(x[:64], x[16:])
    with pytest.raises(ValueError, match="read-only"):
        compiled(x[:64], locked)


def test_a_traced_array_that_outlives_its_call():
    leaked = []
    ops.compile(lambda x: leaked.append(ops.exp(x)))(ones())
    (stale,) = leaked
    uses = (ops.exp, np.asarray, ops.compile(ops.exp), ops.compile(lambda _: ops.exp(stale)))
    for use in (*uses, ops.compile(lambda _: stale)):
        with pytest.raises(TypeError, match="outside the call"):
            use(stale if use in uses[:3] else ones())


def test_a_traced_array_in_another_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(TypeError, match="or the thread"):
        ops.compile(lambda x: pool.submit(ops.exp, x).result())(ones())


def test_a_list_of_arrays_that_the_function_changes():
    with pytest.raises(TypeError, match="Return the new arrays"):
        ops.compile(lambda cache: cache.append(ops.exp(cache[0])))([ones()])


@pytest.mark.parametrize("recipe", [Array((3,)), Array((700, 900), view="transposed")], ids=str)
def test_an_array_that_is_changed_behind_an_op(device, recipe):
    x, bias = Copies(library_on(device), build([recipe] * 2)).arrays

    def add_and_clear(x):
        total = ops.add(x, bias)
        bias.fill(0)
        return total

    with pytest.raises(TypeError, match="write it with ops") as caught:
        ops.compile(add_and_clear)(x)
    assert_names_line(caught.value, add_and_clear, 1)
    assert not download(bias).any()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_same_on_a_later_call(library):
    module = pytest.importorskip(library)
    x, bias = (module.ones(3, dtype=module.float32) for _ in range(2))

    @ops.compile
    def add(x, clears):
        total = ops.add(x, bias)
        if clears:
            bias[1] = 0
        return total

    assert add(x, False).tolist() == [2] * 3
    with pytest.raises(TypeError, match="changed an array"):
        add(x, True)


def test_a_tensors_shape(with_torch):
    import torch

    assert ops.compile(lambda x: x[1:].shape.numel())(torch.ones(3, 2)) == 4


def test_a_traced_tensor_that_outlives_its_call(with_torch):
    import torch

    leaked = []
    ops.compile(leaked.append)(torch.ones(3))
    for use in (ops.exp, torch.exp, ops.compile(ops.exp)):
        with pytest.raises(TypeError, match="outside the call"):
            use(*leaked)


def test_arrays_of_two_libraries(with_torch):
    import torch

    with pytest.raises(ValueError, match="Compile a function for each"):
        ops.compile(lambda x, y: (ops.exp(x), ops.exp(y)))(ones(), torch.ones(3))


def generator(x):
    yield ops.exp(x)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.compile(3), "takes a function, not int"),
        (lambda: ops.compile(generator), "generator"),
        (lambda: ops.compile(fuse="no"), "fuse"),
        (lambda: ops.compile(lambda x, _: x, retrace=False)(ones(), set()), "hashable"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(TypeError, match=cause):
        call()
