"""Inputs, and the right results, in plain NumPy. This uses nothing of the package."""

import contextlib
import functools
import itertools
import math

import numpy as np

FLOATS = ("float32", "float16", "bfloat16", "float64")
DTYPES = (*FLOATS, "int32", "int64", "uint8")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
COMPLEX = ("complex64", "complex128")
RARER_DTYPES = ("bool", "int8", "int16", "uint16", "uint32", "uint64", *COMPLEX, *FLOAT8)
_STOCK = 1 << 16
_groups = []


def ops_for(dtype):
    return ("sum", "avg", "min", "max") if dtype in FLOATS else ("sum", "min", "max")


def all_ops_for(dtype):
    if dtype in COMPLEX:
        return ("sum", "avg", "prod")
    if dtype in FLOATS + FLOAT8:
        return ("sum", "avg", "min", "max", "prod")
    return ("sum", "min", "max", "prod", "and", "or", "xor", "land", "lor", "lxor")


def numpy_dtype(name):
    if name in ("bfloat16", *FLOAT8):
        import ml_dtypes  # Only now, since it would add over a second to every job's start.

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def random_inputs(seed, ranks, shape, dtype):
    """One array for each rank. Floats span magnitudes, so that the order of a sum shows."""
    generator = np.random.default_rng(seed)
    full = (ranks, *np.atleast_1d(shape).astype(int))
    if dtype == "bool":
        values = _random_bits(generator, full, "u1") < 128
    elif dtype in COMPLEX:
        stock = _stock_of_floats(dtype).real
        values = stock.take(_random_bits(generator, (*full, 2), "u2")).view(dtype)[..., 0]
    elif dtype in FLOATS + FLOAT8:
        values = _stock_of_floats(dtype).take(_random_bits(generator, full, "u2"), mode="wrap")
    else:
        values = _random_bits(generator, full, dtype)
    return [values[rank, ...] for rank in range(ranks)]


def _random_bits(generator, shape, dtype):
    """Integers from the dtype's whole range. `integers` would draw them one at a time."""
    count = math.prod(shape)
    words = generator.bit_generator.random_raw(count * np.dtype(dtype).itemsize // 8 + 1)
    return words.view(dtype)[:count].reshape(shape)


@functools.cache
def _stock_of_floats(dtype):
    """Return floats to pick from, which is ten times as fast as making each afresh."""
    generator = np.random.default_rng(0)
    values = generator.standard_normal(_STOCK) * 2.0 ** generator.integers(-6, 6, _STOCK)
    return values.astype(numpy_dtype(dtype))


@contextlib.contextmanager
def in_groups(names):
    """Inside, `assert_reduced` expects the order of two levels. `names` gives each rank's group."""
    _groups[:] = [
        [r for r, own in enumerate(names) if own == name] for name in dict.fromkeys(names)
    ]
    try:
        yield
    finally:
        _groups.clear()


def reduce_in_order(inputs, op, groups=()):
    """With `groups`, each adds up its own ranks first, and rounds nothing."""
    dtype = inputs[0].dtype
    is_narrow = dtype.name in ("float16", "bfloat16", *FLOAT8)
    wide = [each.astype(np.float32) if is_narrow else each for each in inputs]
    combine = {
        "sum": np.add,
        "avg": np.add,
        "min": _minimum,
        "max": _maximum,
        "prod": _complex_product if dtype.kind == "c" else np.multiply,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "land": np.logical_and,
        "lor": np.logical_or,
        "lxor": np.logical_xor,
    }[op]
    with np.errstate(all="ignore"):
        sums = [functools.reduce(combine, [wide[rank] for rank in group]) for group in groups]
        total = functools.reduce(combine, sums or wide)
        if op == "avg" and dtype.kind == "c":
            total = _complex(total.real / len(inputs), total.imag / len(inputs))
        elif op == "avg":
            total = total / total.dtype.type(len(inputs))
        return np.asarray(total).astype(dtype)


def same_bits(left, right):
    """Compare elementwise. Any NaN stands for any other."""
    if left.dtype.kind == "c":
        return same_bits(left.real, right.real) & same_bits(left.imag, right.imag)
    unsigned = f"u{left.dtype.itemsize}"
    same = left.view(unsigned) == right.view(unsigned)
    if same.all():
        return same
    with np.errstate(invalid="ignore"):
        return same | ((left != left) & (right != right))


def assert_reduced(result, inputs, op="sum", path="auto"):
    """Check the promise of a path: rank order, some ring order, or NCCL's own rounding."""
    # Groups too small to gain by a partial sum in F32 send their ranks' own values.
    is_unsummed = result.dtype.name in FLOAT8 and max(map(len, _groups), default=0) < 4
    has_levels = path in ("auto", "hierarchical") and not is_unsummed
    expected = reduce_in_order(inputs, op, _groups if has_levels else ())
    assert result.shape == expected.shape
    right = same_bits(result, expected)
    if path == "ring":
        for first in range(1, len(inputs)):
            if right.all():
                break
            right |= same_bits(result, reduce_in_order(inputs[first:] + inputs[:first], op))
    elif path == "nccl" and op in ("sum", "avg") and result.dtype.name in FLOATS:
        with np.errstate(invalid="ignore"):
            magnitude = sum(np.abs(each.astype(np.float64)) for each in inputs)
            error = np.abs(result.astype(np.float64) - expected.astype(np.float64))
        import ml_dtypes

        limits = ml_dtypes.finfo(result.dtype)
        bound = len(inputs) * float(limits.eps) * magnitude + float(limits.smallest_subnormal)
        right |= np.isfinite(magnitude) & (error <= bound)
    elif path == "nccl" and op == "prod" and result.dtype.name in FLOATS:
        for order in itertools.permutations(inputs):
            right |= same_bits(result, reduce_in_order(order, op))
    wrong = np.flatnonzero(~right)
    assert wrong.size == 0, (
        f"{op} of {result.dtype}{list(result.shape)} by {path}: {wrong.size} wrong, first at "
        f"{wrong[0]}: {result.flat[wrong[0]]} for {expected.flat[wrong[0]]}"
    )


def _complex(real, imaginary):
    return np.stack([real, imaginary], -1).view(f"c{2 * real.itemsize}")[..., 0]


def _complex_product(left, right):
    """NumPy's own may fuse a product into a sum."""
    real = left.real * right.real - left.imag * right.imag
    return _complex(real, left.real * right.imag + left.imag * right.real)


def _minimum(left, right):
    return np.where((left == right) & np.signbit(right), right, _of_equals(np.minimum, left, right))


def _maximum(left, right):
    return np.where((left == right) & np.signbit(left), right, _of_equals(np.maximum, left, right))


def _of_equals(function, left, right):
    """NumPy leaves open which of 0.0 and -0.0 it returns."""
    return np.where(left == right, left, function(left, right))
