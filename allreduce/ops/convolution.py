"""The transposed convolution along one axis."""

import math
from typing import Any

import numpy as np

from allreduce.arrays import ceil_div
from allreduce.ops.dispatch import apply
from allreduce.ops.op import FLOATS, LocalOp, Result, require, require_axes
from allreduce.ops.plan import THREADS, Plan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import at_least
from allreduce.ops.view import View, counter

_CHANNELS, _POSITIONS = 8, 4  # That a thread computes.


def _rule(
    x: View, w: View, stride: int, padding: int, output_padding: int, dilation: int
) -> Result:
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
    return Result(x.dtype, (*x.shape[:-2], outputs, length))


def _on_cpu(
    out: Any, x: Any, w: Any, stride: int, padding: int, output_padding: int, dilation: int
) -> None:
    values, length = values_of(x), out.shape[-1]
    padded = np.zeros((*out.shape[:-1], length + 2 * padding), np.float32)
    for tap in range(w.shape[-1]):
        reached = padded[..., tap * dilation :: stride][..., : x.shape[-1]]
        reached += values_of(w, (..., tap)).T @ values
    out[...] = padded[..., padding : padding + length]


def _on_gpu(
    plan: Plan,
    out: View,
    x: View,
    w: View,
    stride: int,
    padding: int,
    output_padding: int,
    dilation: int,
) -> None:
    outputs, length = out.shape[-2:]
    # A thread's positions lie whole strides apart, so that the same taps reach them.
    spacing = ceil_div(length, _POSITIONS * stride)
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
        template("ConvTranspose", _CHANNELS, _POSITIONS, x.dtype, w.dtype),
        [
            out.without_last(2, then=2),
            x.without_last(2, then=2),
            w.without_last(3),
            counter(range(0, outputs, _CHANNELS), then=1),
            counter(range(min(length, spacing * stride))),
        ],
        ("ConvolutionSettings", fields),
        items_per_block=THREADS,
    )


CONV_TRANSPOSE_1D = LocalOp(
    "conv_transpose_1d",
    {"x": FLOATS, "w": FLOATS},
    _rule,
    _on_cpu,
    _on_gpu,
    settings={
        "stride": at_least(1),
        "padding": at_least(0),
        "output_padding": at_least(0),
        "dilation": at_least(1),
    },
)


def conv_transpose_1d(
    x: Any,
    w: Any,
    *,
    stride: int = 1,
    padding: int = 0,
    output_padding: int = 0,
    dilation: int = 1,
    out: Any = None,
) -> Any:
    """Return the transposed convolution of `x`, of [..., channels, positions], as in PyTorch.

    `w` is [channels in, channels out, taps].
    """
    return apply(CONV_TRANSPOSE_1D, (x, w), out, stride, padding, output_padding, dilation)
