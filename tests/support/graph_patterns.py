"""Functions of ops, and the steps that they must be compiled to."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from allreduce import ops
from allreduce.quant import FORMATS
from support.op_arrays import BF16, F16, F32, I32, Array, between, drawn_from


class Pattern(NamedTuple):
    name: str
    function: Callable
    recipes: list[Array]
    steps: list[str]


def _chain(op, count):
    dtype = (F32, F16, BF16)[count % 3]
    return Pattern(
        f"{count} of {op.__name__}",
        lambda *arrays: functools.reduce(op, arrays),
        [Array((3, 1000), dtype)] * (count + 1),
        [" + ".join([op.__name__] * count)],
    )


def _mixed(x, row, column):
    scaled = ops.scale(ops.sub(x, row), 0.3)
    return ops.cast(ops.clamp(ops.div(ops.gelu(scaled), ops.exp(column)), -1, 2.5), "bfloat16")


def _in_place(x, y):
    ops.add(x, y, out=x)
    ops.mul(x, y, out=x)
    ops.tanh(x, out=x)


def _diamond(x):
    shared = ops.exp(x)
    return ops.add(ops.tanh(shared), ops.mul(shared, shared))


_SHAPE = (5, 264)
ELEMENTWISE = [
    *(_chain(op, count) for op in (ops.add, ops.mul) for count in range(2, 9)),
    Pattern(
        "a product and a sum",  # An FMA would round once.
        lambda a, b, c: ops.add(ops.mul(a, b), c),
        [Array(_SHAPE)] * 3,
        ["mul + add"],
    ),
    Pattern(
        "mixed types and views",
        _mixed,
        [Array(_SHAPE, F16, "transposed"), Array((264,), F16, "stepped"), Array((5, 1), BF16)],
        ["exp", "sub + scale + gelu + div + clamp + cast"],
    ),
    Pattern("in place", _in_place, [Array(_SHAPE, F16, "padded")] * 2, ["add + mul + tanh"]),
    Pattern(
        "a value used twice, only inside", _diamond, [Array(_SHAPE)], ["exp + tanh + mul + add"]
    ),
]

NORMS = [
    Pattern(
        f"a norm and its weight, {dtype} {shape} {view}",
        lambda x, weight: ops.mul(ops.rms_norm(x, eps=1e-3), weight),
        [Array(shape, dtype, view), Array(shape[-1:], dtype, view)],
        ["rms_norm + mul"],
    )
    for shape, dtype, view in (
        ((3, 4096), BF16, "plain"),
        ((2, 3, 77), F32, "unaligned"),
        ((2, 70_000), F16, "plain"),
    )
]


def _gated(gate_function, x, gate, up):
    return gate_function(ops.linear(x, gate), ops.linear(x, up))


def _gated_with_bias(x, gate, up, gate_bias, up_bias):
    gated = ops.add(ops.linear(x, gate), gate_bias)
    return ops.geglu(gated, ops.add(ops.linear(x, up), up_bias))


def _gated_experts(x, gate, up, experts):
    return ops.swiglu(ops.linear_indexed(x, gate, experts), ops.linear_indexed(x, up, experts))


def _qkv(x, *weights):
    return [ops.linear(x, each) for each in weights]


def _qkv_with_bias(x, *arrays):
    return [ops.add(ops.linear(x, w), bias) for w, bias in zip(arrays[:3], arrays[3:], strict=True)]


def _products(weights, rows, dtype):
    x, matrix = Array((rows, 512), dtype), Array((131, 512), weights)
    heads = [Array((outputs, 512), weights) for outputs in (203, 33, 64)]
    experts = [Array((4, 67, 512), weights)] * 2 + [Array((rows, 2), I32, fill=between(0, 4))]
    named = f"{weights}, {rows} of {dtype}"
    return [
        Pattern(
            f"a gate, {named}",
            functools.partial(_gated, ops.swiglu),
            [x, matrix, matrix],
            ["linear + linear + swiglu"],
        ),
        Pattern(
            f"a gate with biases, {named}",
            _gated_with_bias,
            [x, matrix, matrix, Array((131,), dtype), Array((131,))],
            ["linear + add + linear + add + geglu"],
        ),
        Pattern(
            f"a gate of experts, {named}",
            _gated_experts,
            [Array((rows, 1, 512), dtype), *experts],
            ["linear_indexed + linear_indexed + swiglu"],
        ),
        Pattern(f"q, k and v, {named}", _qkv, [x, *heads], ["linear + linear + linear"]),
        Pattern(
            f"q, k and v with biases, {named}",
            _qkv_with_bias,
            [x, *heads, *(Array(each.shape[:1], dtype) for each in heads)],
            [" + ".join(["linear + add"] * 3)],
        ),
        Pattern(
            f"a product and a residual, {named}",
            lambda x, w, residual: ops.add(residual, ops.linear(x, w), out=residual),
            [x, matrix, Array((rows, 131), dtype)],
            ["linear + add"],
        ),
    ]


PRODUCTS = [
    pattern
    for turn, weights in enumerate((F32, F16, BF16, *FORMATS))
    for pattern in _products(weights, (1, 3, 8, 1, 2)[turn % 5], (F32, F16, BF16, F32)[turn % 4])
]
PRODUCTS += [*_products("q4_0", 1, F16), *_products("q4_k", 1, BF16)]  # On tensor cores.


def _rope_and_cache(q, k, v, keys, values, positions, rows, frequencies=None, **options):
    q, k = (ops.rope(x, positions, frequencies=frequencies, **options) for x in (q, k))
    ops.set_rows(keys, rows, k)
    ops.set_rows(values, rows, v)
    return q


def _heads_and_cache(tokens, heads, dim, dtype, view="plain", cache=None):
    q, kv = Array((tokens, heads, dim), dtype), Array((tokens, 2, dim), dtype, view)
    table = Array((tokens + 5, 2, dim), cache or dtype, view)
    positions = Array((tokens,), I32, fill=between(0, 5000))
    return [
        q,
        kv,
        kv,
        table,
        table,
        positions,
        Array((tokens,), I32, fill=drawn_from(range(tokens + 5))),
    ]


def _ropes_in_place(q, k, positions):
    for x in (q, k):
        ops.rope(x, positions, out=x)


_CACHED = ["rope + rope + set_rows + set_rows"]
ROPES = [
    Pattern("rope and a cache", _rope_and_cache, _heads_and_cache(1, 6, 64, F16), _CACHED),
    Pattern(
        "rope and a cache, of many tokens",
        functools.partial(_rope_and_cache, pairing="adjacent"),
        [*_heads_and_cache(1700, 5, 128, BF16, "heads first"), Array((64,))],
        _CACHED,
    ),
    Pattern(
        "rope and a cache, unaligned",
        _rope_and_cache,
        _heads_and_cache(700, 1, 24, F32, "padded"),
        _CACHED,
    ),
    Pattern(
        "ropes in place",
        _ropes_in_place,
        [Array((2, 3, 4, 32)), Array((2, 3, 1, 32)), Array((3,), I32, fill=between(0, 99))],
        ["rope + rope"],
    ),
]
FUSED = [*ELEMENTWISE, *NORMS, *PRODUCTS, *ROPES]


def _used_twice(x, y):
    inner = ops.add(x, y)
    return ops.exp(inner), ops.softmax(inner)


def _returned(x, y):
    inner = ops.add(x, y)
    return ops.exp(inner), inner


def _view_escapes(x, y):
    inner = ops.add(x, y)
    return ops.exp(inner), inner[1:, ::2]


def _view_used_elsewhere(x, y):
    inner = ops.add(x, y)
    return ops.exp(inner), ops.sum(inner.T)


def _shifted_output(x, y):
    ops.exp(ops.add(x[:-1], y[:-1]), out=x[1:])


def _output_is_the_transposed_input(x, y):
    ops.exp(ops.add(x.T, y), out=x)


def _written_to_the_caller(x, y):
    return ops.exp(ops.add(x, y, out=y))


def _input_overwritten_between(x, y):
    inner = ops.add(x, y)
    ops.softmax(y, out=x)
    return ops.mul(inner, x)


def _gate_used_twice(x, w):
    gate = ops.linear(x, w[:32])
    return ops.swiglu(gate, ops.linear(x, w[32:])), ops.softmax(gate)


def _product_overwrites_its_rows(x, w):
    ops.add(ops.linear(x[:2], w), 1, out=x[:2])


def _norm_used_twice(x, y):
    normed = ops.rms_norm(x)
    return ops.mul(normed, y), ops.sum(normed)


def _x_changes_between_products(x, w):
    first = ops.linear(x[:2], w)
    ops.softmax(x, out=x)
    return first, ops.linear(x[:2], w)


def _keys_returned(q, k, v, keys, values, positions, rows):
    k = ops.rope(k, positions)
    ops.set_rows(keys, rows, k)
    return k


def _cache_turned_and_reordered(keys, positions, rows):
    ops.set_rows(keys, rows, ops.rope(keys, positions))


def _ropes_of_two_kinds(q, k, v, keys, values, positions, rows):
    twice = ops.rope(ops.rope(q, positions), positions)
    return twice, ops.rope(k, rows), ops.rope(v, rows, base=500)


_SQUARES = [Array((64, 64), F16)] * 2
_ROW_AND_MATRIX = [Array((1, 64)), Array((64, 64))]
UNFUSED = [
    Pattern("an inner value used twice", _used_twice, _SQUARES, ["add", "exp", "softmax"]),
    Pattern("an inner value returned", _returned, _SQUARES, ["add", "exp"]),
    Pattern("a view that escapes", _view_escapes, _SQUARES, ["add", "exp"]),
    Pattern("a view used elsewhere", _view_used_elsewhere, _SQUARES, ["add", "exp", "sum"]),
    Pattern("a view in between", lambda x, y: ops.exp(ops.add(x, y).T), _SQUARES, ["add", "exp"]),
    Pattern("an output that overlaps an input", _shifted_output, _SQUARES, ["add", "exp"]),
    Pattern("the same, transposed", _output_is_the_transposed_input, _SQUARES, ["add", "exp"]),
    Pattern(
        "an inner value in the caller's array", _written_to_the_caller, _SQUARES, ["add", "exp"]
    ),
    Pattern(
        "an input overwritten in between",
        _input_overwritten_between,
        _SQUARES,
        ["add", "softmax", "mul"],
    ),
    Pattern(
        "a gate used twice",
        _gate_used_twice,
        _ROW_AND_MATRIX,
        ["linear", "linear + swiglu", "softmax"],
    ),
    Pattern("a product into its own x", _product_overwrites_its_rows, _SQUARES, ["linear", "add"]),
    Pattern("a norm used twice", _norm_used_twice, _SQUARES, ["rms_norm", "mul", "sum"]),
    Pattern(
        "x changes between products",
        _x_changes_between_products,
        _SQUARES,
        ["linear", "softmax", "linear"],
    ),
    Pattern(
        "products of more rows than a mat-vec has",
        functools.partial(_gated, ops.reglu),
        [*_SQUARES, _SQUARES[0]],
        ["linear", "linear", "reglu"],
    ),
    Pattern(
        "matrices of two formats",
        _qkv,
        [Array((1, 256)), Array((8, 256), "q4_0"), Array((8, 256), "q6_k")],
        ["linear", "linear"],
    ),
    Pattern("keys that are returned", _keys_returned, ROPES[0].recipes, ["rope", "set_rows"]),
    Pattern(
        "a cache that is turned into other rows of itself",
        _cache_turned_and_reordered,
        [Array((700, 2, 64)), *[Array((700,), I32, fill=drawn_from(range(700)))] * 2],
        ["rope", "set_rows"],
    ),
    Pattern("ropes with other angles", _ropes_of_two_kinds, ROPES[0].recipes, ["rope"] * 4),
    Pattern(
        "a rope of half a head",
        functools.partial(_rope_and_cache, dims=32),
        ROPES[0].recipes,
        ["rope", "rope", "set_rows", "set_rows"],
    ),
    Pattern(
        "a cache of another type",
        _rope_and_cache,
        _heads_and_cache(2, 6, 64, F32, cache=F16),
        ["rope + rope", "set_rows", "set_rows"],
    ),
]
