"""Bad input raises before anything is written, and the message names the op and its operands."""

import re

import numpy as np
import pytest
from support.op_arrays import BF16, F16, I32, I64, Array, Case, between, blank, place
from support.op_cases import OP_NAMES, cases_of
from support.op_harness import (
    Call,
    CuPy,
    NumPy,
    PyTorch,
    arrays_in,
    data_of,
    library_on,
    map_arrays,
    noting,
    out_for,
)

from allreduce import ops


def floats(*shape):
    return Array(shape)


def indices(*shape, dtype=I32):
    return Array(shape, dtype, fill=between(1, 2))


X, TABLE, BLOCKS = floats(2, 4), floats(5, 32), Array((5, 32), "q8_0")
Q, KV = floats(2, 4, 8), floats(6, 2, 8)
SIGNAL, TAPS = floats(3, 5), floats(3, 2, 4)

BAD_VALUES = [
    *(Case(op, X, floats(3)) for op in ("add", "sub", "mul", "div", "swiglu", "reglu", "geglu")),
    *(Case("repeat", X, shape) for shape in ((2, 6), (8,), (-2, 4))),
    Case("repeat", floats(0), (3,)),
    *(Case("repeat_back", X, shape) for shape in ((2, 3), (1, 2, 4), (0, 4), (-1, 4))),
    Case("clamp", X, 2.0, 1.0),
    Case("add", X, 10**400),
    Case("softmax", X, scale=10**400),
    *(Case(op, X, floats(3)) for op in ("rms_norm", "layer_norm", "softmax")),
    *(Case(op, X, floats(3, 2, 4)) for op in ("rms_norm", "layer_norm", "softmax")),
    Case("layer_norm", X, None, floats(5)),
    *(
        Case(op, floats())
        for op in ("rms_norm", "layer_norm", "softmax", "argmax", "argsort", "fwht")
    ),
    *(Case(op, X, axis=axis) for op in ("sum", "mean") for axis in (2, -3, (0, 0), (1, -1))),
    Case("argmax", floats(2, 0)),
    Case("get_rows", floats(), indices(2)),
    Case("get_rows", Array((32,), "q8_0"), indices(2)),
    Case("set_rows", TABLE, indices(2), floats(3, 32)),
    Case("set_rows", TABLE, indices(2), floats(2, 31)),
    Case("set_rows", BLOCKS, indices(2), floats(2, 64)),
    Case("take_along", X, indices(3, 1)),
    Case("take_along", X, indices(2)),
    Case("concat", []),
    Case("concat", [X, floats(2, 5)]),
    Case("concat", [X, floats(4)]),
    Case("concat", [X, X], axis=2),
    Case("rope", X, indices(2)),
    Case("rope", Q, indices(3)),
    Case("rope", floats(2, 4, 7), indices(2)),
    *(Case("rope", Q, indices(2), dims=dims) for dims in (3, 10, -2)),
    Case("rope", Q, indices(2), pairing="neox"),
    Case("rope", Q, indices(2), frequencies=floats(8)),
    *(Case("top_k", X, count) for count in (-1, 5)),
    *(Case("fwht", floats(size)) for size in (0, 1, 12, 65_536)),
    Case("linear", X, floats(3, 5)),
    Case("linear", X, floats(4)),
    Case("linear", X, floats(2, 3, 4)),
    Case("linear", floats(), floats(3, 1)),
    Case("linear", floats(2, 34), BLOCKS),
    Case("linear_indexed", X, floats(3, 4), indices(2)),
    Case("linear_indexed", X, floats(2, 3, 5), indices(2)),
    Case("linear_indexed", X, floats(2, 3, 4), indices(3)),
    Case("attention", X, KV, KV),
    Case("attention", floats(2, 3, 8), KV, KV),
    Case("attention", floats(2, 4, 16), KV, KV),
    Case("attention", Q, KV, floats(7, 2, 8)),
    Case("attention", Q, floats(6, 0, 8), floats(6, 0, 8)),
    Case("attention", floats(3, 2, 4, 8), floats(2, 6, 2, 8), floats(2, 6, 2, 8)),
    Case("attention", floats(7, 4, 8), KV, KV),
    *(Case("attention", *[floats(1, 1, dim)] * 3) for dim in (0, 513)),
    *(Case("attention", Q, KV, KV, length) for length in (7, 1, -1, indices(2))),
    Case("attention", Q, KV, KV, 0, causal=False),
    Case("conv_transpose_1d", floats(5), TAPS),
    Case("conv_transpose_1d", floats(2, 5), TAPS),
    Case("conv_transpose_1d", SIGNAL, floats(3, 4)),
    *(Case("conv_transpose_1d", SIGNAL, TAPS, **{name: 0}) for name in ("stride", "dilation")),
    *(Case("conv_transpose_1d", SIGNAL, TAPS, padding=padding) for padding in (-1, 5)),
    Case("conv_transpose_1d", SIGNAL, TAPS, stride=2, output_padding=2),
    Case("quantize", floats(2, 48), "q4_0"),
    Case("quantize", floats(2, 32), "nvfp4"),
    Case("quantize", floats(), "q8_0"),
]
BAD_TYPES = [
    Case("add", X, indices(4)),
    Case("add", X, "1"),
    Case("add", 1.0, 2.0),
    Case("mul", X, 1j),
    Case("add", BLOCKS, TABLE),
    Case("scale", X, "2"),
    Case("repeat", X, (2.0, 4)),
    Case("rms_norm", X, indices(4)),
    Case("softmax", X, Array((4,), "uint8", fill=between(0, 2))),
    Case("sum", X, axis=0.5),
    Case("get_rows", TABLE, floats(2)),
    Case("get_rows", TABLE, indices(2), I32),
    Case("get_rows", indices(5, 3), indices(2), F16),
    Case("set_rows", TABLE, indices(2), indices(2, 32)),
    Case("set_rows", indices(5, 3), indices(2), indices(2, 3, dtype=I64)),
    Case("set_rows", Array((5, 256), "q4_k"), indices(2), floats(2, 256)),
    Case("take_along", X, floats(2, 1)),
    Case("concat", [X, Array((2, 4), F16)]),
    Case("cast", X, I32),
    Case("cast", indices(4), F16),
    Case("rope", Q, floats(2)),
    Case("rope", Q, indices(2), frequencies=Array((4,), F16)),
    Case("top_k", X, 1.5),
    Case("linear", BLOCKS, TABLE),
    Case("linear_indexed", X, floats(2, 3, 4), floats(2)),
    Case("attention", Q, KV, Array((6, 2, 8), BF16)),
    Case("attention", Q, KV, KV, floats()),
    Case("attention", Q, KV, KV, 3.0),
    Case("dequantize", TABLE),
    Case("dequantize", BLOCKS, I32),
]
MOVERS = ("repeat", "copy", "concat", "get_rows", "set_rows", "take_along")  # They take any dtype.


def assert_refused(kind, library, op, args, kwargs=None, out=None):
    call = Call(library, op, args, kwargs, out)
    with pytest.raises(kind) as caught:
        call.launch()
    call.assert_untouched()
    assert re.match(rf"{op}(_tanh)?\(", str(caught.value)), caught.value
    return str(caught.value)


def small_arguments(op):
    """Those of a good call."""
    return min(
        (case.arguments() for case in cases_of(op)[:3]),
        key=lambda arguments: sum(each.size or np.inf for each in arrays_in(arguments)),
    )


@pytest.mark.parametrize("op", dict.fromkeys(case.op for case in BAD_VALUES + BAD_TYPES))
def test_bad_arguments(device, op):
    for kind, cases in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES)):
        for case in (each for each in cases if each.op == op):
            with noting(case.id):
                message = assert_refused(kind, library_on(device), op, *case.arguments())
                for each in (*case.args, *case.kwargs.values()):
                    if isinstance(each, Array):
                        assert f"{each.dtype}{list(each.shape)}" in message


def test_the_whole_of_a_message():
    args, _ = Case("add", floats(2, 3), floats(4)).arguments()
    message = assert_refused(ValueError, NumPy(), "add", args)
    assert message == "add(float32[2, 3], float32[4]): the shapes do not broadcast"


def test_a_message_shows_a_bad_out():
    with pytest.raises(TypeError, match=r"^exp\(float32\[4\], out=list\): expected"):
        ops.exp(np.ones(4, np.float32), out=[0.0] * 4)


def test_a_message_advises_only_dtypes_that_the_op_takes():
    x = np.ones(4, np.float32)
    with pytest.raises(TypeError, match="mask must be one of float32, float16, bfloat16, not bool"):
        ops.softmax(x, x > 0)
    with pytest.raises(TypeError, match="byte order"):
        ops.softmax(x, x.astype(x.dtype.newbyteorder()))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor(with_torch):
    import torch

    with pytest.raises(TypeError, match=r"^exp\(Tensor\): .*nested"):
        ops.exp(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))


@pytest.mark.parametrize("op", OP_NAMES)
def test_every_op_refuses_other_types_and_a_wrong_out(op):
    (first, *others), kwargs = small_arguments(op)
    shape = arrays_in(first)[0].shape
    for dtype in ("int16", "complex64", ">f4", *(() if op in MOVERS else ("float64", "int32"))):
        stranger = [blank(shape, dtype)] if op == "concat" else blank(shape, dtype)
        with noting(dtype):
            assert_refused(TypeError, NumPy(), op, (stranger, *others), kwargs)
    with pytest.raises(TypeError, match=rf"^{op}\("):
        getattr(ops, op)([[1.0, 2.0]], *others, **kwargs)
    if op == "set_rows":
        return
    args = (first, *others)
    result = Call(NumPy(), op, args, kwargs).launch().result()
    shape, dtype = data_of(result).shape, data_of(result).dtype
    for kind, array in (
        (ValueError, blank((2, *shape), dtype)),
        (ValueError, place(np.zeros(shape, dtype), "broadcast")),  # It is read-only.
    ):
        out = map_arrays(lambda _, array=array: array, result)
        assert_refused(kind, NumPy(), op, args, kwargs, out)
    assert_refused(TypeError, NumPy(), op, args, kwargs, blank(result.shape, np.float64))


def test_an_out_in_another_format():
    blocks = Array((2, 256), "q4_0").build(np.random.default_rng(0))
    other = ops.Quantized(out_for(blocks).data, "q4_k")  # Its rows have as many bytes.
    assert_refused(TypeError, NumPy(), "copy", (blocks,), out=other)
    assert_refused(TypeError, NumPy(), "quantize", (blank((2, 256), "f4"), "q4_0"), out=other)


@pytest.mark.parametrize("name", ["q3_k", "q4_k", ""])
def test_a_format_that_cannot_be_written(name):
    message = assert_refused(ValueError, NumPy(), "quantize", (blank((256,), "f4"), name))
    assert "q8_0" in message


@pytest.mark.parametrize(
    ("kind", "data", "name"),
    [
        (ValueError, np.zeros((2, 35), np.uint8), "q8_0"),
        (ValueError, np.zeros((2, 68), np.uint8)[:, ::2], "q8_0"),
        (ValueError, np.zeros((), np.uint8), "q8_0"),
        (ValueError, np.zeros((2, 34), np.uint8), "q9_9"),
        (TypeError, np.zeros((2, 34), np.float32), "q8_0"),
        (TypeError, bytes(34), "q8_0"),
    ],
    ids=["part of a block", "gaps", "no axis", "unknown", "floats", "no array"],
)
def test_bytes_that_are_not_blocks(kind, data, name):
    with pytest.raises(kind):
        ops.dequantize(ops.Quantized(data, name))


def test_signed_bytes_are_told_the_one_dtype_that_would_do():
    with pytest.raises(TypeError, match=r"^Quantized: data must be uint8, not int8\[34\]"):
        ops.Quantized(np.zeros(34, np.int8), "q8_0")


def test_mixed_libraries(with_torch):
    array = place(np.ones(4, np.float32))
    tensor = Call(PyTorch("cpu"), "exp", (array,)).args[0]
    with pytest.raises(TypeError, match=r"^add\(.*float32\[4\]"):
        ops.add(array, tensor)
    with pytest.raises(TypeError, match=r"^exp\(.*float32\[4\]"):
        ops.exp(tensor, out=array)


@pytest.mark.gpu
def test_mixed_devices(with_torch):
    array = place(np.ones(4, np.float32))
    libraries = (PyTorch("cpu"), PyTorch("cuda"), CuPy())
    on_cpu, on_gpu, of_cupy = (Call(each, "exp", (array,)).args[0] for each in libraries)
    with pytest.raises(ValueError, match=r"^add\(.*float32\[4\]"):
        ops.add(on_gpu, on_cpu)
    with pytest.raises(ValueError, match=r"^exp\(.*float32\[4\]"):
        ops.exp(on_gpu, out=on_cpu)
    for kind, other in ((ValueError, array), (TypeError, on_gpu)):
        with pytest.raises(kind, match=r"^add\(.*float32\[4\]"):
            ops.add(of_cupy, other)
