"""Scaled dot-product attention against a cache of keys and values.

A *row* is one query head of one token. The rows that share a KV head are taken together, so that
they read it once. Where they are too few to fill the GPU, the keys are cut into *parts*.
"""

import math
from typing import NamedTuple

import numpy as np

from allreduce.arrays import Array, HostArray, ceil_div
from allreduce.devices import layout
from allreduce.ops.dispatch import apply
from allreduce.ops.norms import softmax_in_numpy
from allreduce.ops.op import (
    INDICES,
    OP_FLOATS,
    LocalOp,
    ResultSpec,
    require,
    require_axes,
    require_fit,
)
from allreduce.ops.plan import THREADS, WARP, OpPlan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import finite, flag, integer, is_number, or_none
from allreduce.ops.view import TensorView, ceil_power_of_two, counter, pack_width

_MAX_DIM = 512
_MAX_KEYS = (1 << 30) - 1  # Kernels count keys and rows in 32 bits.
_CPU_SCORES = 1 << 22  # How many the CPU holds at once.

_TENSOR_CORE_DIMS = (64, 128)
_TENSOR_CORE_ROWS = 16  # Of a warp.
_SCALAR_QUERY_VALUES = 32  # That a thread holds.
_BLOCKS_A_MULTIPROCESSOR = 4
_MIN_KEYS_A_PART = 64
_JOINING_THREADS = 256


class _AttentionKernel(NamedTuple):
    """The method of `ops/attention.h` that was chosen for a call, and the size of its blocks."""

    header: str
    name: str
    threads: int
    rows: int  # Of a block.


def _min_length(tokens: int, causal: bool) -> int:
    return max(1, tokens if causal else 1)


def _rule(
    q: TensorView,
    k: TensorView,
    v: TensorView,
    lengths: TensorView | None,
    length: int | None,
    causal: bool,
    scale: float | None,
) -> ResultSpec:
    require_axes(q, "q", "tokens", "heads", "dim")
    require_axes(k, "k", "context", "kv_heads", "dim")
    if k.dtype != v.dtype:
        raise TypeError("k and v must have one dtype")
    (tokens, heads, dim), (context, kv_heads, _) = q.shape[-3:], k.shape[-3:]
    require(k.shape == v.shape, "k and v must have one shape")
    require(k.shape[:-3] == q.shape[:-3], "q and k must have the same leading axes")
    require(k.shape[-1] == dim, "q and k must have the same dim")
    require(1 <= dim <= _MAX_DIM, f"dim must be from 1 to {_MAX_DIM}")
    require(kv_heads and heads % kv_heads == 0, "the heads of q must be a multiple of those of k")
    require(max(context, tokens * heads) <= _MAX_KEYS, "there must be under 2^30 keys and queries")
    require_fit(lengths, "length", q.shape[:-3])
    keys, min_length = context if length is None else length, _min_length(tokens, causal)
    require(
        min_length <= keys <= context or not q.count,
        f"the length is {keys}, but must be at least {min_length}, and at most the context",
    )
    return ResultSpec(q.dtype, q.shape)


def _on_cpu(
    out: HostArray,
    q: HostArray,
    k: HostArray,
    v: HostArray,
    lengths: HostArray | None,
    length: int | None,
    causal: bool,
    scale: float | None,
) -> None:
    (tokens, heads, dim), (context, kv_heads, _) = q.shape[-3:], k.shape[-3:]
    lengths = np.broadcast_to((length or context) if lengths is None else lengths, q.shape[:-3])
    min_length = _min_length(tokens, causal)
    for keys in lengths[(lengths < min_length) | (lengths > context)]:
        raise IndexError(f"the length {keys} is outside {min_length} to {context}")
    for sequence, keys in np.ndenumerate(lengths):
        cached = (values_of(each[sequence][:keys]).swapaxes(0, 1)[:, None] for each in (k, v))
        keys_by_head, values_by_head = cached
        step = max(1, _CPU_SCORES // (heads * int(keys)))
        for start in range(0, tokens, step):
            part = (*sequence, slice(start, start + step))
            queries = (
                values_of(q, part).swapaxes(0, 1).reshape(kv_heads, heads // kv_heads, -1, dim)
            )
            scores = queries @ keys_by_head.mT * (dim**-0.5 if scale is None else scale)
            if causal:
                own_keys = np.arange(keys - tokens, keys)[part[-1], None]
                scores[..., np.arange(keys) > own_keys] = -np.inf
            mixed = softmax_in_numpy(scores) @ values_by_head
            out[part] = mixed.reshape(heads, -1, dim).swapaxes(0, 1)


def _choose_kernel(
    plan: OpPlan, out: TensorView, q: TensorView, k: TensorView, v: TensorView, rows: int
) -> _AttentionKernel:
    dim, width = q.shape[-1], pack_width(k, v)
    suits_tensor_cores = (
        plan.architecture >= 80
        and q.dtype == k.dtype != "float32"
        and dim in _TENSOR_CORE_DIMS
        and pack_width(out, q, k, v) > 1
        and rows > 1
    )
    if suits_tensor_cores:
        warps = min(ceil_power_of_two(ceil_div(rows, _TENSOR_CORE_ROWS)), THREADS // WARP)
        name = template("TensorCoreAttention", k.dtype, dim)
        return _AttentionKernel("attention_tiles", name, warps * WARP, warps * _TENSOR_CORE_ROWS)
    group_size = min(ceil_power_of_two(dim // width), WARP)
    packs = ceil_power_of_two(ceil_div(dim // width, group_size))
    max_rows = min(4, _SCALAR_QUERY_VALUES // (packs * width))
    block_rows = ceil_div(rows, ceil_div(rows, max_rows))
    name = template("ScalarAttention", k.dtype, group_size, width, packs, block_rows)
    return _AttentionKernel("attention_rows", name, THREADS, block_rows)


def _head_steps(view: TensorView) -> layout.Struct:
    token, head, element = view.strides[-3:]
    return layout.ops.HeadSteps(token=token, head=head, element=element)


def _on_gpu(
    plan: OpPlan,
    out: TensorView,
    q: TensorView,
    k: TensorView,
    v: TensorView,
    lengths: TensorView | None,
    length: int | None,
    causal: bool,
    scale: float | None,
) -> None:
    (tokens, heads, dim), (context, kv_heads, _) = q.shape[-3:], k.shape[-3:]
    context, group = length or context, heads // kv_heads
    rows = tokens * group
    header, method, threads, block_rows = _choose_kernel(plan, out, q, k, v, rows)
    blocks = math.prod(q.shape[:-3]) * kv_heads * ceil_div(rows, block_rows)
    wanted = plan.multiprocessors * _BLOCKS_A_MULTIPROCESSOR // blocks
    parts = max(1, min(wanted, context // max(_MIN_KEYS_A_PART, 8 * min(rows, block_rows))))

    # A part's result ends with the logarithm of its weight, and a gap that keeps pairs aligned.
    partials = plan.scratch("float32", (*out.shape[:-1], parts, dim + 2)) if parts > 1 else None
    target = partials or out.select([*range(out.ndim - 1), None, -1])
    leading = range(q.ndim - 3)
    fields = {
        "result": _head_steps(target.select([-4, -3, -1])),
        "queries": _head_steps(q),
        "keys": _head_steps(k),
        "values": _head_steps(v),
        "group": group,
        "parts": parts,
        "part_step": target.strides[-2],
        "tokens": tokens,
        "context": context,
        "dim": dim,
        "causal": causal,
        "log2_scale": (dim**-0.5 if scale is None else scale) * math.log2(math.e),
    }
    length_type = lengths.dtype if lengths else "WholeContext"
    plan.launch(
        header,
        template("Attention", method, target.dtype, q.dtype, length_type),
        [  # The axes are the sequences', then rows, parts and KV heads.
            target.every(group, -3).select([*leading, None, -2, -3]),
            *(view.select([*leading, None, None, -2]) for view in (q.every(group, -2), k, v)),
            lengths and lengths.without_last(0, then=3),
            counter(range(0, rows, block_rows)[::-1], then=2),  # The rows with most keys first.
            counter(range(parts), then=1),
        ],
        ("AttentionSettings", fields),
        threads=threads,
    )
    if partials:
        in_flight = min(ceil_power_of_two(ceil_div(parts * WARP, _JOINING_THREADS)), 8)
        plan.launch(
            "attention",
            template("JoinParts", out.dtype, in_flight),
            [
                out.without_last(then=1),
                partials.without_last(2, then=1),
                counter(range(0, dim, WARP)),
            ],
            ("AttentionSettings", {**fields, "result": _head_steps(out)}),
            threads=_JOINING_THREADS,
        )


ATTENTION = LocalOp(
    "attention",
    {"q": OP_FLOATS, "k": OP_FLOATS, "v": OP_FLOATS, "length": INDICES},
    _rule,
    _on_cpu,
    _on_gpu,
    settings={"length": or_none(integer), "causal": flag, "scale": or_none(finite)},
    optional=("length",),
)


def attention(
    q: Array,
    k: Array,
    v: Array,
    length: Array | int | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """Return `softmax(q @ k.T * scale) @ v` for each head, in the shape and dtype of `q`.

    Args:
        q: [..., tokens, heads, dim].
        k, v: [..., context, kv_heads, dim]. Consecutive heads of `q` share one of theirs.
        length: How many keys are in use, with those of the queries; by default all. An array
            gives it for each sequence, and is read on the device.
        causal: The queries are the last tokens, and see no later ones.
        scale: By default `dim ** -0.5`.
    """
    lengths, length = (None, length) if is_number(length) else (length, None)
    return apply(ATTENTION, (q, k, v, lengths), out, length, causal, scale)
