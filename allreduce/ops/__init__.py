"""Ops on NumPy, CuPy and PyTorch arrays: in NumPy on the CPU, and our own kernels on a GPU.

Each takes arrays of one library and device, and returns a new one, or fills `out`. Only the names
exported here are public.
"""

from typing import TYPE_CHECKING, Any

from allreduce.ops.collectives import allgather, allreduce, reduce_scatter
from allreduce.ops.copies import cast, concat, copy, repeat
from allreduce.ops.elementwise import (
    add,
    clamp,
    div,
    exp,
    geglu,
    gelu,
    mul,
    reglu,
    relu,
    scale,
    sigmoid,
    silu,
    sqrt,
    sub,
    swiglu,
    tanh,
)
from allreduce.ops.indexing import get_rows, set_rows, take_along
from allreduce.ops.matmul import linear, linear_indexed
from allreduce.ops.norms import layer_norm, rms_norm, softmax
from allreduce.ops.quantization import dequantize, quantize
from allreduce.ops.quantized import Quantized
from allreduce.ops.reductions import argmax, mean, repeat_back, sum  # noqa: A004
from allreduce.ops.rotary import rope
from allreduce.ops.sdpa import attention
from allreduce.ops.sorting import argsort, top_k
from allreduce.ops.transforms import conv_transpose_1d, fwht

if TYPE_CHECKING:
    from allreduce.compiler.compiled import compile  # noqa: A004

__all__ = [
    "Quantized",
    "add",
    "allgather",
    "allreduce",
    "argmax",
    "argsort",
    "attention",
    "cast",
    "clamp",
    "compile",
    "concat",
    "conv_transpose_1d",
    "copy",
    "dequantize",
    "div",
    "exp",
    "fwht",
    "geglu",
    "gelu",
    "get_rows",
    "layer_norm",
    "linear",
    "linear_indexed",
    "mean",
    "mul",
    "quantize",
    "reduce_scatter",
    "reglu",
    "relu",
    "repeat",
    "repeat_back",
    "rms_norm",
    "rope",
    "scale",
    "set_rows",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "sub",
    "sum",
    "swiglu",
    "take_along",
    "tanh",
    "top_k",
]


def __getattr__(name: str) -> Any:
    """`compile` is built on the ops, so it is imported at its first use."""
    if name != "compile":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    from allreduce.compiler import compiled

    return compiled.compile
