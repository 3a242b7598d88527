"""What an op may write: in place, next to its inputs, and when an index is out of range."""

import numpy as np
import pytest
from support.op_arrays import F16, F32, I32, I64, INDICES, Array, Case, blank, place
from support.op_bounds import assert_same
from support.op_cases import OP_NAMES, cases_of
from support.op_harness import (
    IN_PLACE,
    Call,
    CuPy,
    Expectation,
    NumPy,
    arrays_in,
    data_of,
    expect_of_gpu,
    library_on,
    map_arrays,
    noting,
    out_for,
    run,
)
from support.ranks import download

from allreduce import ops
from allreduce.ops.dispatch import bind
from allreduce.ops.matmul import LINEAR


def can_take(array, result):
    if not isinstance(array, type(result)) or not data_of(array).flags.writeable:
        return False
    return (array.shape, data_of(array).dtype) == (result.shape, data_of(result).dtype)


@pytest.mark.parametrize("op", IN_PLACE)
def test_in_place(device, op):
    library, checked = library_on(device), 0
    for case in cases_of(op)[:: 3 if device == "cpu" else 1]:
        args, kwargs = case.arguments()
        if device == "cpu":
            expectation = Expectation(Call(library, op, args, kwargs).launch().result())
        else:
            expectation = expect_of_gpu(op, args, kwargs)
        for number, out in enumerate(args[: 1 if op.endswith(("norm", "softmax")) else 2]):
            if can_take(out, expectation.result):
                with noting(f"{case.id} into argument {number}"):
                    expectation.check(Call(library, op, args, kwargs, out).launch().result())
                checked += 1
    assert checked


def over(array, shape, dtype, shift):
    """Another array in the memory of a contiguous one, `shift` elements on."""
    start = array.ctypes.data - array.base.ctypes.data + shift * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, array.base, start)


@pytest.mark.parametrize("op", [op for op in OP_NAMES if op != "set_rows"])
def test_an_out_that_overlaps_an_input_is_refused(op):
    def suits(args, result):
        source = arrays_in(args)[0]
        return source.flags.c_contiguous and min(source.size, data_of(result).size) > 8

    calls = (case.arguments() for case in cases_of(op))
    calls = ((args, kwargs, getattr(ops, op)(*args, **kwargs)) for args, kwargs in calls)
    args, kwargs, result = next(call for call in calls if suits(call[0], call[2]))
    source, data = arrays_in(args)[0], data_of(result)
    room = blank((source.nbytes + data.nbytes,), np.uint8, byte=0)
    moved = over(room, source.shape, source.dtype, 0)
    args = map_arrays(lambda array: moved if array is source else array, args)
    for shift in (1,) if op in IN_PLACE else (0, 1):
        out = map_arrays(lambda _, shift=shift: over(room, data.shape, data.dtype, shift), result)
        with pytest.raises(ValueError, match=rf"^{op}\(.*shares memory"):
            getattr(ops, op)(*args, **kwargs, out=out)
    assert not room.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.exp(x, out=x.T),
        lambda x: ops.copy(x, out=x[::-1]),
        lambda x: ops.add(x, x[0], out=x),
        lambda x: ops.rms_norm(x, x[0], out=x),
        lambda x: ops.softmax(x[:2], x[2:], out=x[2:]),
        lambda x: ops.linear(x[:2], x[2:], out=x[2:, :2]),
        lambda x: ops.cast(x.view("f2")[:, :4], F32, out=x),
    ],
    ids=["transposed", "flipped", "broadcast", "weight", "mask", "matrix", "wider"],
)
def test_other_overlaps(device, call):
    holder = Call(library_on(device), "exp", (place(np.arange(16, dtype="f4").reshape(4, 4)),))
    with pytest.raises(ValueError, match="shares memory"):
        call(*holder.args)
    holder.assert_untouched()


def test_an_out_that_overlaps_itself():
    out = np.lib.stride_tricks.as_strided(np.zeros(8, np.float32), (4, 4), (4, 4))
    with pytest.raises(ValueError, match=r"^exp\(.*overlap"):
        ops.exp(np.ones((4, 4), np.float32), out=out)
    assert not out.any()


def test_views_that_touch_or_interleave_do_not_overlap(device):
    values = np.arange(64, dtype=np.float32).reshape(4, 16)
    (x,) = Call(library_on(device), "exp", (place(values),)).args
    ops.add(x[:2], 1, out=x[2:])
    ops.mul(x[:, :8], 2, out=x[:, 8:])
    values[2:] = values[:2] + 1
    values[:, 8:] = values[:, :8] * 2
    assert_same(download(x), values)


def test_the_stride_of_a_lone_row_never_reaches_a_kernel():
    """The mat-vec decodes rows past the last, which an odd stride would misalign."""
    weights = ops.Quantized(np.zeros((3, 35), np.uint8)[:1, :34], "q8_0")
    checked = bind(LINEAR, (np.ones(32, np.float32), weights), None, ()).checked
    assert checked.views[-1].strides == (0, 34)


def test_a_read_only_table():
    table = place(np.zeros((3, 4), np.float32))
    table.flags.writeable = False
    with pytest.raises(ValueError, match=r"^set_rows\(.*read-only"):
        ops.set_rows(table, np.array([1]), np.ones((1, 4), np.float32))


def strays(dtype, extent):
    """Some are in range once they, or their offsets, are cut to 32 bits."""
    limits = np.iinfo(dtype)
    wrapping = [(1 << 32) + 1, 1 - (1 << 32), 1 << 62] if dtype == I64 else [1 << 30]
    return [-1, extent, extent + 1, limits.max, limits.min, *wrapping]


def lookups(count):
    """Calls that lack their last argument: `count` indices below 5, one for each row."""
    for table in (Array((5, 256), F16), Array((5, 3), I32), Array((5, 256), "q4_k")):
        yield Case("get_rows", table)
    for dtype in (F32, I64):
        yield Case("take_along", Array((5,), dtype))
    for weights in (F16, "q4_0"):
        yield Case("linear_indexed", Array((count, 64)), Array((5, 33, 64), weights))


def stores(count):
    for dtype in (F32, F16, "q8_0"):
        yield Case("set_rows", Array((5, 64), dtype), Array((count, 64)))


def with_indices(case, indices):
    args, _ = case.arguments()
    return (args[0], place(indices), args[1]) if case.op == "set_rows" else (*args, place(indices))


@pytest.mark.parametrize("dtype", INDICES)
def test_on_the_cpu_an_index_out_of_range_raises(dtype):
    for case in (*lookups(2), *stores(2)):
        result = run(NumPy(), case.op, *with_indices(case, np.array([0, 4], dtype)))
        for stray in strays(dtype, 5):
            out = None if case.op == "set_rows" else out_for(result)
            call = Call(NumPy(), case.op, with_indices(case, np.array([0, stray], dtype)), out=out)
            with pytest.raises(IndexError, match=rf"^{case.op}\("):
                call.launch()
            call.assert_untouched()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", INDICES)
def test_on_a_gpu_an_index_out_of_range_reads_nan_and_writes_nothing(dtype):
    indices = np.array([4, *strays(dtype, 5), 0], dtype)
    for case in lookups(len(indices)):
        with noting(case.id):
            args = with_indices(case, indices.clip(0, 4))
            expected = run(CuPy(), case.op, *args)
            expected[1:-1] = -1 if expected.dtype.kind == "i" else np.nan
            # Among zeros, since a stray read of the usual NaN would pass for the right answer.
            args = map_arrays(among_zeros, with_indices(case, indices))
            assert_same(run(CuPy(), case.op, *args, out=out_for(expected)), expected, bitwise=False)
    for case in stores(len(indices)):
        with noting(case.id):
            table, _, rows = args = with_indices(case, indices)
            expected = run(NumPy(), "set_rows", table, indices[[0, -1]], rows[[0, -1]])
            Expectation(expected).check(run(CuPy(), "set_rows", *args))


def among_zeros(values):
    array = blank(values.shape, values.dtype, byte=0)
    array[...] = values
    return array


def test_of_two_rows_for_one_index_each_element_comes_from_either(device):
    rows = np.repeat(np.float32([[1], [2]]), 300, axis=1)
    table = run(library_on(device), "set_rows", np.zeros((3, 300), "f4"), np.array([1, 1]), rows)
    assert np.isin(table[1], (1, 2)).all()
    assert not table[::2].any()


@pytest.mark.parametrize(("tokens", "context"), [(1, 40), (1, 2100), (20, 70)])
def test_a_length_out_of_range(device, tokens, context):
    lengths = np.array([context, *strays(I64, context + 1), 0, tokens - 1, tokens])
    cache = Array((len(lengths), context, 1, 64), F16)
    args, _ = Case("attention", Array((len(lengths), tokens, 2, 64), F16), cache, cache).arguments()
    library = library_on(device)
    if device == "cpu":
        for stray in lengths[1:-1]:
            with pytest.raises(IndexError, match=r"^attention\("):
                ops.attention(*args, np.where(lengths == stray, stray, context))
        return
    expected = run(library, "attention", *args, lengths.clip(tokens, context))
    assert np.isfinite(expected).all()
    expected[1:-1] = np.nan
    result = run(library, "attention", *args, lengths, out=out_for(expected))
    assert_same(result, expected, bitwise=False)
