"""How far each op's result may lie from the exact one.

An op's *slack* is what its F32 arithmetic may lose. Rounding to the result's type may add half a
unit in the last place, and no more, so a sum kept in 16 bits or a truncated result fails.
Ops that have no slack move, pick, convert or quantise, and are exact.
"""

import ml_dtypes
import numpy as np

from allreduce import ops
from allreduce.quant import FORMATS

UNIT = 2.0**-24  # One rounding in F32, relative to the result.
_FLUSHED = 2.0**-118  # What a subnormal that was taken for 0, times up to 256, may have been.
_OFFSET_FORMATS = ("q1_0", "q2_k", "q4_k", "q5_k")  # Their sums cancel within a block.


def _size(value):
    return np.abs(np.asarray(value, np.float32))


def _roundings(count):
    return lambda exact, *args, **kwargs: count * UNIT * np.abs(exact)


def _exponential(exact, x, up=None):
    """The error of exp(x) grows with x, since x * log2(e) is rounded first."""
    return (12 + 3 * np.minimum(_size(x), 128)) * UNIT * np.abs(exact)


def _gelu(exact, x, up=1.0, approximate=False):
    """1 + erf(x) cancels for negative x, so the error goes with x and not with the result."""
    return 8 * UNIT * _size(x).astype(np.float64) * _size(up)


def _sum_of_sizes(op):
    return lambda exact, x, *args, **kwargs: 8 * UNIT * op(_size(x), *args, **kwargs)


def _layer_norm(exact, x, weight=None, bias=None, eps=1e-5):
    """The mean is off by a few roundings of the row's size, however small the spread is."""
    x = x.astype(np.float64)
    deviations = np.abs(x - x.mean(-1, keepdims=True))
    spread = np.sqrt(np.square(deviations).mean(-1, keepdims=True) + eps)
    normed = (32 * deviations + 8 * np.abs(x).mean(-1, keepdims=True)) / spread
    return UNIT * (normed * (1 if weight is None else _size(weight)) + 2 * np.abs(exact))


def _softmax(exact, x, mask=None, scale=1.0):
    sizes = _size(x) * abs(scale) + (0 if mask is None else _size(mask))
    greatest = np.where(np.isfinite(sizes), sizes, 0).max(-1, keepdims=True)
    return (32 + 8 * greatest) * UNIT * exact


def _rope(exact, x, positions, pairing="halves", dims=None, **options):
    dims = dims or x.shape[-1]
    partners = np.arange(x.shape[-1])
    turning = partners[:dims]
    partners[:dims] = turning ^ 1 if pairing == "adjacent" else np.roll(turning, dims // 2)
    return 8 * UNIT * (_size(x) + _size(x)[..., partners])


def _fwht(exact, x):
    typical = np.sqrt(np.square(exact).mean(-1, keepdims=True))
    return 4 * UNIT * (np.log2(x.shape[-1]) * typical + np.abs(exact))


def _weight_sizes(w):
    if not isinstance(w, ops.Quantized):
        return _size(w)
    sizes = _size(ops.dequantize(w))
    if w.format not in _OFFSET_FORMATS:
        return sizes
    block = FORMATS[w.format].values
    return sizes.reshape(-1, block).max(1).repeat(block).reshape(sizes.shape)


def _product(op):
    def slack(exact, x, w, *args, **kwargs):
        return 16 * UNIT * op(_size(x), _weight_sizes(w), *args, **kwargs)

    return slack


def mean_size_of_values(q, k, v, *args, **kwargs):
    """What attention gives if no values cancel."""
    return ops.attention(q.astype(np.float32), k.astype(np.float32), _size(v), *args, **kwargs)


def _attention(exact, q, k, v, length=None, *, causal=True, scale=None):
    """A score is off by a rounding of the most it could be, and a weight by as much of itself."""
    longest = [np.nanmax(np.linalg.norm(_size(each), axis=-1)) for each in (q, k)]
    score = longest[0] * longest[1] * abs(scale or q.shape[-1] ** -0.5)
    return (
        (32 + 2 * score) * UNIT * mean_size_of_values(q, k, v, length, causal=causal, scale=scale)
    )


_SLACKS = {
    **dict.fromkeys(("add", "sub", "mul", "scale", "clamp", "relu", "reglu"), _roundings(1)),
    **dict.fromkeys(("div", "sqrt"), _roundings(4)),
    **dict.fromkeys(("exp", "silu", "sigmoid", "swiglu"), _exponential),
    **dict.fromkeys(("gelu", "geglu"), _gelu),
    **{name: _sum_of_sizes(getattr(ops, name)) for name in ("sum", "mean", "repeat_back")},
    **{
        name: _product(getattr(ops, name))
        for name in ("linear", "linear_indexed", "conv_transpose_1d")
    },
    "tanh": _roundings(8),
    "rms_norm": _roundings(32),
    "layer_norm": _layer_norm,
    "softmax": _softmax,
    "rope": _rope,
    "fwht": _fwht,
    "attention": _attention,
}


def is_exact(op):
    return op not in _SLACKS


def slack_of(op, exact, args, kwargs):
    if exact.size == 0:
        return 0.0
    with np.errstate(all="ignore"):
        slack = _SLACKS[op](exact.astype(np.float64), *args, **kwargs)
    return np.nan_to_num(slack, posinf=0) + _FLUSHED


def assert_within(result, exact, slack):
    """Where `exact` is NaN, or infinite in the result's type, the result must be the same."""
    assert result.shape == exact.shape
    limits = ml_dtypes.finfo(result.dtype)
    with np.errstate(all="ignore"):
        values, exact = result.astype(np.float64), exact.astype(np.float64)
        reach = np.maximum(np.abs(exact) + slack, float(limits.smallest_normal))
        bound = slack + np.ldexp(float(limits.eps) / 4, np.frexp(reach)[1])
        error = np.abs(values - exact)
        wrong = ~(error <= bound)
        if wrong.any():
            wrong &= ~_same_values(values, exact.astype(result.dtype))
        excess = np.where(wrong, np.nan_to_num(error / bound, nan=np.inf), 0) if wrong.any() else 0
    assert not wrong.any(), _report(wrong, np.argmax(excess), values, exact, bound)


def assert_same(result, expected, *, bitwise=True):
    """Unless `bitwise`, any NaN stands for any other, and 0.0 for -0.0."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    unsigned = f"u{result.itemsize}"
    wrong = result.view(unsigned) != expected.view(unsigned)
    if wrong.any() and not bitwise:
        wrong = ~_same_values(result, expected)
    assert not wrong.any(), _report(wrong, np.argmax(wrong), result, expected, 0.0)


def _same_values(left, right):
    with np.errstate(invalid="ignore"):
        left, right = left.astype(np.float64), right.astype(np.float64)
    return (left == right) | (np.isnan(left) & np.isnan(right))


def _report(wrong, worst, result, expected, bound):
    places = np.argwhere(wrong).tolist()
    index = tuple(map(int, np.unravel_index(worst, wrong.shape)))
    return (
        f"{len(places)} of {list(wrong.shape)} wrong, from {places[0]} to {places[-1]}; the worst, "
        f"at {list(index)}, is {result[index]} for {expected[index]}, "
        f"with a bound of {np.broadcast_to(bound, wrong.shape)[index]:.3g}"
    )
