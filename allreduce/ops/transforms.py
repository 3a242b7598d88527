"""Linear transforms along one axis: the fast Walsh-Hadamard one, and the transposed convolution."""

import math

import numpy as np

from allreduce.arrays import Array, HostArray, ceil_div
from allreduce.ops.dispatch import apply
from allreduce.ops.map_kernel import plan_copy
from allreduce.ops.op import OP_FLOATS, LocalOp, ResultSpec, require, require_axes
from allreduce.ops.plan import THREADS, WARP, OpPlan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import at_least
from allreduce.ops.view import TensorView, ceil_power_of_two, counter, merged

_FWHT_WIDTH = 4
_MAX_FWHT_COLUMNS = 32768
# For each size of tile: its warps, and the packs of each thread.
_FWHT_TILES = {2048: (4, 4), 4096: (4, 8), 8192: (8, 8), 16384: (8, 16)}


def _fwht_rule(x: TensorView) -> ResultSpec:
    require_axes(x, "x", "columns")
    columns = x.shape[-1]
    fits = 2 <= columns <= _MAX_FWHT_COLUMNS and columns == ceil_power_of_two(columns)
    require(fits, f"a row's length must be a power of two from 2 to {_MAX_FWHT_COLUMNS}")
    return ResultSpec("float32", x.shape)


def _fwht_on_cpu(out: HostArray, x: HostArray) -> None:
    columns = x.shape[-1]
    values = np.array(x, np.float32, order="C")
    for bit in range(columns.bit_length() - 1):
        low, high = values.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    out[...] = values * columns**-0.5


def _fwht_on_gpu(plan: OpPlan, out: TensorView, x: TensorView) -> None:
    columns = x.shape[-1]
    tile = min(max(columns, min(_FWHT_TILES)), max(_FWHT_TILES))
    warps, packs = _FWHT_TILES[tile]
    views = merged([out, x])
    width = _FWHT_WIDTH if all(view.is_packed(_FWHT_WIDTH) for view in views) else 1
    if width == 1 and tile > min(
        _FWHT_TILES
    ):  # A large tile of single elements is too slow to compile.
        packed = plan.scratch("float32", x.shape)
        transformed = plan.scratch("float32", x.shape)
        plan_copy(plan, packed, x)
        _fwht_on_gpu(plan, transformed, packed)
        plan_copy(plan, out, transformed)
        return
    plan.launch(
        "fwht",
        template("Fwht", columns, packs, width, x.dtype),
        [view.every(width) for view in views],
        ("FwhtSettings", {"scale": columns**-0.5}),
        threads=warps * WARP,
        items_per_block=tile // width,
    )


FWHT = LocalOp("fwht", {"x": OP_FLOATS}, _fwht_rule, _fwht_on_cpu, _fwht_on_gpu)


def fwht(x: Array, *, out: Array | None = None) -> Array:
    """Return the orthonormal Walsh-Hadamard transform of each row, in float32."""
    return apply(FWHT, (x,), out)


_CONV_CHANNELS, _CONV_POSITIONS = 8, 4  # That a thread computes.


def _conv_rule(
    x: TensorView, w: TensorView, stride: int, padding: int, output_padding: int, dilation: int
) -> ResultSpec:
    require_axes(x, "x", "channels", "positions")
    require(w.ndim == 3, "w must have the axes [channels in, channels out, taps]")
    (channels, positions), (_, outputs, taps) = x.shape[-2:], w.shape
    require(channels == w.shape[0], f"w must take the {channels} channels of x")
    require(positions and taps, "there must be at least one position and one tap")
    require(
        output_padding < max(stride, dilation), "output_padding must be below stride or dilation"
    )
    length = (positions - 1) * stride + (taps - 1) * dilation + 1 + output_padding - 2 * padding
    require(length > 0, f"a padding of {padding} leaves no positions")
    return ResultSpec(x.dtype, (*x.shape[:-2], outputs, length))


def _conv_on_cpu(
    out: HostArray,
    x: HostArray,
    w: HostArray,
    stride: int,
    padding: int,
    output_padding: int,
    dilation: int,
) -> None:
    values, length = values_of(x), out.shape[-1]
    padded = np.zeros((*out.shape[:-1], length + 2 * padding), np.float32)
    for tap in range(w.shape[-1]):
        reached = padded[..., tap * dilation :: stride][..., : x.shape[-1]]
        reached += values_of(w, (..., tap)).T @ values
    out[...] = padded[..., padding : padding + length]


def _conv_on_gpu(
    plan: OpPlan,
    out: TensorView,
    x: TensorView,
    w: TensorView,
    stride: int,
    padding: int,
    output_padding: int,
    dilation: int,
) -> None:
    outputs, length = out.shape[-2:]
    # A thread's positions lie whole strides apart, so that the same taps reach them.
    spacing = ceil_div(length, _CONV_POSITIONS * stride)
    fields = {
        "result_steps": out.strides[-2:],
        "input_steps": x.strides[-2:],
        "weight_steps": w.strides,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "tap_period": stride // math.gcd(stride, dilation),
        "spacing": spacing,
        "taps": w.shape[-1],
        "channels_in": x.shape[-2],
        "channels_out": outputs,
        "positions_in": x.shape[-1],
        "positions_out": length,
    }
    plan.launch(
        "convolution",
        template("ConvTranspose", _CONV_CHANNELS, _CONV_POSITIONS, x.dtype, w.dtype),
        [
            out.without_last(2, then=2),
            x.without_last(2, then=2),
            w.without_last(3),
            counter(range(0, outputs, _CONV_CHANNELS), then=1),
            counter(range(min(length, spacing * stride))),
        ],
        ("ConvolutionSettings", fields),
        items_per_block=THREADS,
    )


CONV_TRANSPOSE_1D = LocalOp(
    "conv_transpose_1d",
    {"x": OP_FLOATS, "w": OP_FLOATS},
    _conv_rule,
    _conv_on_cpu,
    _conv_on_gpu,
    settings={
        "stride": at_least(1),
        "padding": at_least(0),
        "output_padding": at_least(0),
        "dilation": at_least(1),
    },
)


def conv_transpose_1d(
    x: Array,
    w: Array,
    *,
    stride: int = 1,
    padding: int = 0,
    output_padding: int = 0,
    dilation: int = 1,
    out: Array | None = None,
) -> Array:
    """Return the transposed convolution of `x`, of [..., channels, positions], as in PyTorch.

    `w` is [channels in, channels out, taps].
    """
    return apply(CONV_TRANSPOSE_1D, (x, w), out, stride, padding, output_padding, dilation)
