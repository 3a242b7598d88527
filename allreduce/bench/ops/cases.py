"""The table of what `allreduce bench ops` times."""

from collections.abc import Iterator
from dataclasses import dataclass

from allreduce.dtypes import ITEMSIZES
from allreduce.quant import FORMATS

DTYPES = ("float32", "float16", "bfloat16")
FULL_SIZE = 256 << 20

_ROW = 4096
_LONG_ROW = 131_072  # A large vocabulary.
_FEED_FORWARD = (22016, 4096)  # The gate and up matrices of a 7B Llama, together.
_MIN_TOKENS = 16  # However small the size: more than a mat-vec takes.


@dataclass(frozen=True)
class OpCase:
    """One op on arrays of one dtype and shape.

    `shape` is that of the first input. For linear it is (rows, outputs, inputs), and for
    attention (tokens, context, heads, KV heads, dim).
    """

    op: str  # A key of `workloads.WORKLOADS`.
    dtype: str
    shape: tuple[int, ...]
    format: str | None = None  # Of the operand that is in blocks, if one is.


def list_cases(family: str, size: int = FULL_SIZE) -> list[OpCase]:
    """Return a family's cases for arrays of `size` bytes. Models' shapes shrink with the size."""
    return list(dict.fromkeys(FAMILIES[family](size)))


def _elementwise(size: int) -> Iterator[OpCase]:
    for op in ("add", "add_row", "mul", "scale", "exp", "gelu", "silu", "tanh", "swiglu", "cast"):
        yield from _in_each_type(op, size, _ROW)


def _rows(size: int) -> Iterator[OpCase]:
    for op in ("rms_norm", "softmax"):
        for length in (128, _ROW, 32_768, _LONG_ROW):
            yield from _in_each_type(op, size, length)
    for op in ("layer_norm", "sum"):
        yield from _in_each_type(op, size, _ROW)
    for dtype in DTYPES:
        tokens = max(1, size // ITEMSIZES[dtype] // (32 * 128))
        yield OpCase("rope", dtype, (tokens, 32, 128))


def _fwht(size: int) -> Iterator[OpCase]:
    for length in (128, _ROW, 16_384, 32_768):
        yield from _in_each_type("fwht", size, length)


def _matvec(size: int) -> Iterator[OpCase]:
    outputs, inputs = _FEED_FORWARD
    usual = (1, shrunk(outputs, size), inputs)
    yield from (OpCase("linear", dtype, usual) for dtype in DTYPES)
    for dtype in ("float32", "float16"):  # They take different kernels.
        yield from (OpCase("linear", dtype, usual, name) for name in FORMATS)
    for rows, outputs, inputs in ((8, *_FEED_FORWARD), (1, 4096, 4096), (1, 4096, 11008)):
        shape = (rows, shrunk(outputs, size), inputs)
        yield OpCase("linear", "float16", shape)
        yield OpCase("linear", "float32", shape, "q4_0")


def _linear(size: int) -> Iterator[OpCase]:
    outputs, inputs = _FEED_FORWARD
    shape = (shrunk(512, size, _MIN_TOKENS), shrunk(outputs, size), inputs)
    yield OpCase("linear", "float16", shape)
    yield OpCase("linear", "float16", shape, "q4_0")


def _sort(size: int) -> Iterator[OpCase]:
    for length in (128, _ROW, _LONG_ROW):
        shape = _in_rows(shrunk(1 << 24, size), length)
        yield OpCase("argsort", "float32", shape)
        yield OpCase("argsort", "float16", shape)
        yield OpCase("argsort", "float32", (1, shape[1]))
    yield OpCase("top_k", "float32", (1, shape[1]))


def _attention(size: int) -> Iterator[OpCase]:
    context = shrunk(4096, size, _MIN_TOKENS)
    for kv_heads in (32, 8):
        for dtype in ("float16", "bfloat16"):
            yield OpCase("attention", dtype, (1, context, 32, kv_heads, 128))
    for tokens in (shrunk(512, size, _MIN_TOKENS), context):
        yield OpCase("attention", "float16", (tokens, tokens, 32, 32, 128))


def _quant(size: int) -> Iterator[OpCase]:
    for op in ("quantize", "dequantize"):
        for name in ("q8_0", "q4_0"):
            yield OpCase(op, "float32", _in_rows(size // ITEMSIZES["float32"], _ROW), name)


FAMILIES = {
    "elementwise": _elementwise,
    "rows": _rows,
    "fwht": _fwht,
    "matvec": _matvec,
    "linear": _linear,
    "sort": _sort,
    "attention": _attention,
    "quant": _quant,
}
# The families that time two ways to make one call, and the type of each.
COMPARISONS = {"compile": "float32", "allreduce_rmsnorm": "bfloat16"}


def _in_each_type(op: str, size: int, length: int) -> Iterator[OpCase]:
    return (OpCase(op, dtype, _in_rows(size // ITEMSIZES[dtype], length)) for dtype in DTYPES)


def _in_rows(count: int, length: int) -> tuple[int, int]:
    """Return a shape of about `count` elements. A row that is too long halves, in whole blocks."""
    while length > max(count, 256):
        length //= 2
    return max(1, count // length), length


def shrunk(extent: int, size: int, least: int = 1) -> int:
    """Return an extent of the full size, in proportion to a smaller one."""
    return max(least, extent * min(size, FULL_SIZE) // FULL_SIZE)
