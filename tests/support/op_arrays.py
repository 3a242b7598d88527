"""Recipes for calls of ops and their arrays: what each holds, and how it lies in memory.

Every array is a view of its `base`, aligned bytes of which it leaves a guard unused at each end.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from allreduce import ops
from allreduce.quant import FORMATS
from support.reference import numpy_dtype

F32, F16, BF16 = FLOATS = ("float32", "float16", "bfloat16")
I32, I64 = INDICES = ("int32", "int64")
ENCODED = tuple(name for name, each in FORMATS.items() if each.encode)

GUARD = 256  # Bytes, and the alignment of a base.
NAN = 0xFF  # Bytes of it are NaN in every float type, so that a stray read shows in the result.
POISON = 0x7B  # Bytes of it are huge in every type, so that an element left unwritten shows.

VIEWS = (
    "unaligned",  # Contiguous, but one element past an aligned address.
    "padded",  # Rows an odd number of elements apart.
    "pitched",  # Rows aligned, with gaps.
    "transposed",
    "stepped",
    "reversed",  # Every stride is negative.
    "flipped",  # Only the first is.
    "broadcast",  # The first stride is 0, and the array is read-only.
)
WRITABLE_VIEWS = VIEWS[:-1]
BLOCK_VIEWS = ("unaligned", "padded", "pitched", "flipped")  # The bytes of a row are contiguous.


def aligned_bytes(count):
    raw = np.empty(count + GUARD, np.uint8)
    start = -raw.ctypes.data % GUARD
    return np.frombuffer(raw.data[start : start + count], np.uint8)  # Its views take it as base.


def offset_of(array):
    return array.ctypes.data - array.base.ctypes.data


def view_like(array, base):
    """The same view of another base."""
    view = np.ndarray(array.shape, array.dtype, base, offset_of(array), array.strides)
    view.flags.writeable = array.flags.writeable
    return view


def _strides(shape, view):
    """In elements."""
    order = list(range(len(shape)))  # The slowest axis first.
    if view == "transposed":
        order.reverse()
    elif view == "heads first":
        order[-3], order[-2] = order[-2], order[-3]
    strides = [0] * len(shape)
    stride = 2 if view == "stepped" else 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
        if axis == order[-1] and view == "padded":
            stride = (stride + 2) | 1
        elif axis == order[-1] and view == "pitched":
            stride = (stride // 16 + 2) * 16
    if view == "reversed":
        return [-each for each in strides]
    if shape and view in ("flipped", "broadcast"):
        strides[0] *= -1 if view == "flipped" else 0
    return strides


def blank(shape, dtype, view="plain", byte=POISON):
    """An array in which, and around which, every byte is `byte`."""
    assert view in ("plain", "heads first", *VIEWS)
    dtype = np.dtype(dtype)
    strides = [each * dtype.itemsize for each in _strides(shape, view)]
    reaches = [max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True)]
    offset = GUARD - sum(min(each, 0) for each in reaches)
    offset += dtype.itemsize if view == "unaligned" else 0
    end = offset + sum(max(each, 0) for each in reaches) + dtype.itemsize
    base = aligned_bytes((end // GUARD + 2) * GUARD)
    base.fill(byte)
    return np.ndarray(shape, dtype, base, offset, strides)


def place(values, view="plain"):
    """A copy of `values` among NaN."""
    array = blank(values.shape, values.dtype, view, NAN)
    array[...] = values
    array.flags.writeable = view != "broadcast"
    return array


def normal(generator, shape, dtype):
    return generator.standard_normal(shape, np.float32)


def wide(generator, shape, dtype):
    return 4 * normal(generator, shape, dtype)


def positive(generator, shape, dtype):
    return np.exp(normal(generator, shape, dtype))


def negative(generator, shape, dtype):
    """So low that a maximum which starts from 0 leaves every exponential at 0."""
    return normal(generator, shape, dtype) - 200


def off_centre(generator, shape, dtype):
    """A variance taken as E[x^2] - E[x]^2 loses all its digits on these."""
    return normal(generator, shape, dtype) + 3000


def bits(generator, shape, dtype):
    """Any pattern, so NaN with payloads too."""
    count = math.prod(shape) * dtype.itemsize
    return generator.integers(256, size=count, dtype=np.uint8).view(dtype).reshape(shape)


def special(generator, shape, dtype):
    sizes = np.array([0, 1e-40, 1e-7, 1e-3, 1, 11.5, 20, 87, 100, 65504, 7e4, 3e38, np.inf, np.nan])
    return generator.choice(np.concatenate([sizes, -sizes]), shape)


def ties(generator, shape, dtype):
    return generator.integers(-20, 20, shape) / 4


def spoiled(generator, shape, dtype):
    """A row with a NaN, one with inf, one of zeros and one of -inf. The others are ordinary."""
    values = normal(generator, shape, dtype)
    values[0, generator.integers(shape[1])] = np.nan
    values[1, generator.integers(shape[1])] = np.inf
    values[2], values[3] = 0, -np.inf
    return values


def masking(generator, shape, dtype):
    """The first half of each row is -inf, which a running maximum has to get past."""
    values = normal(generator, shape, dtype)
    values[..., : shape[-1] // 2] = -np.inf
    return values


def magnitudes(generator, shape, dtype):
    """Each 16 values have a size of their own, from below NVFP4's least scale to above its top."""
    groups = normal(generator, (math.prod(shape) // 16, 16), dtype)
    return (groups * 2.0 ** generator.integers(-13, 12, (len(groups), 1))).reshape(shape)


def tiny(generator, shape, dtype):
    """So small that the inverse of a block's scale overflows."""
    return generator.uniform(-1e-38, 1e-38, shape)


def rounding_edges(generator, shape, dtype):
    """Rows whose peaks give round scales, and whose other values lie on and between the codes."""
    below = [np.nextafter(np.float32(power), np.float32(0)) for power in (1, 256)]
    peaks = np.resize([127, 8, 6, 12, 6 * 1.0625, 6 * 248, 6 * 7.5 / 512, 0, *below], shape[0])
    steps = np.resize([254, 16, 24, 24, 24, 24, 24, 1, 32, 32], shape[0])[:, None]
    values = generator.integers(-steps, steps + 1, shape) * (peaks[:, None] / steps)
    values[:, 3::16] = peaks[:, None] * generator.choice([-1, 1], values[:, 3::16].shape)
    values[:, 9::16] = -values[:, 3::16]  # Which of two equal peaks counts decides Q4_0's sign.
    return values


def between(low, high):
    """Whole numbers from `low` up to but without `high`."""
    return lambda generator, shape, dtype: generator.integers(low, high, shape)


def drawn_from(choices):
    """No choice twice."""
    return lambda generator, shape, dtype: generator.choice(choices, shape, replace=False)


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: str = F32
    view: str = "plain"
    fill: Callable = normal

    def __str__(self):
        notes = [self.view, self.fill.__name__]
        shown = [note.replace(" ", "_") for note in notes if note not in _GO_WITHOUT_SAYING]
        return ":".join([f"{self.dtype}[{','.join(map(str, self.shape))}]", *shown])

    def build(self, generator):
        """An array, or a Quantized if `dtype` names a format."""
        if self.dtype in FORMATS:
            return ops.Quantized(place(self._blocks(generator), self.view), self.dtype)
        dtype = numpy_dtype(self.dtype)
        with np.errstate(over="ignore"):
            values = np.asarray(self.fill(generator, self.shape, dtype)).astype(dtype)
        return place(values, self.view)

    def _blocks(self, generator):
        block = FORMATS[self.dtype]
        count = math.prod(self.shape) // block.values
        data = bits(generator, (count, block.nbytes), np.dtype(np.uint8))
        if self.fill is not bits:
            _tame_scales(generator, data, self.dtype)
        return data.reshape(*self.shape[:-1], self.shape[-1] // block.values * block.nbytes)


_GO_WITHOUT_SAYING = ("plain", "normal", "<lambda>")
# Where a block's F16 scales lie, and about the greatest number that each multiplies.
_F16_SCALES = {
    "q8_0": {0: 128},
    "q4_0": {0: 8},
    "q1_0": {0: 1},
    "q5_0": {0: 16},
    "q2_k": {80: 45, 82: 30},
    "q4_k": {0: 945, 2: 126},
    "q5_k": {0: 1953, 2: 126},
    "q6_k": {208: 4096},
}


def _tame_scales(generator, data, name):
    """Make blocks of random bytes stand for values of about 1."""
    uniform = functools.partial(generator.uniform, size=(len(data), 1))
    if name == "mxfp4":
        data[:, :1] = uniform(122, 127)
    elif name == "nvfp4":
        data[:, :4] %= 0x38
    else:
        for offset, reach in _F16_SCALES[name].items():
            data[:, offset : offset + 2] = (uniform(-2, 2) / reach).astype("<f2").view(np.uint8)


class Case:
    """A call of an op, with a recipe in the place of each array."""

    def __init__(self, op, *args, **kwargs):
        self.op, self.args, self.kwargs = op, args, kwargs
        named = (f"{name}={_label(value)}" for name, value in kwargs.items())
        self.id = "-".join([op, *map(_label, args), *named])
        self.seed = zlib.crc32(self.id.encode())

    def arguments(self, turn=0):
        """Return `args` and `kwargs`. Each turn has other values, laid out alike."""
        generator = np.random.default_rng([self.seed, turn])
        args = tuple(_build(each, generator) for each in self.args)
        kwargs = {name: _build(each, generator) for name, each in self.kwargs.items()}
        if self.op == "attention" and "length" in kwargs:
            _spoil_unused_rows(args[1:], kwargs["length"])
        return args, kwargs


def _label(value):
    if isinstance(value, list):
        return "+".join(map(str, value)) if len(value) < 5 else f"{len(value)}_arrays"
    return str(value).replace(" ", "")


def _build(value, generator):
    if isinstance(value, list):
        return [_build(each, generator) for each in value]
    return value.build(generator) if isinstance(value, Array) else value


def _spoil_unused_rows(caches, length):
    for cache in caches:
        unused = np.arange(cache.shape[-3]) >= np.asarray(length)[..., None]
        cache[np.broadcast_to(unused, cache.shape[:-2])] = np.nan


def rotate(items, *wheels, start=0):
    """Give each item the next of every wheel's values, where all combinations would be too many."""
    turning = (itertools.islice(itertools.cycle(wheel), start, None) for wheel in wheels)
    return zip(items, *turning, strict=False)
