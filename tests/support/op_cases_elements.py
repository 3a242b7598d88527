"""The cases of the ops that compute, move or convert one element at a time."""

from allreduce.quant import FORMATS
from support.op_arrays import (
    BF16,
    BLOCK_VIEWS,
    ENCODED,
    F16,
    F32,
    FLOATS,
    I32,
    I64,
    INDICES,
    VIEWS,
    WRITABLE_VIEWS,
    Array,
    Case,
    between,
    bits,
    drawn_from,
    magnitudes,
    positive,
    rotate,
    rounding_edges,
    special,
    tiny,
    wide,
)
from support.reference import DTYPES

BINARY = ("add", "sub", "mul", "div")
UNARY = (
    *((op, {}) for op in ("exp", "sqrt", "relu", "silu", "sigmoid", "tanh", "gelu")),
    ("gelu", {"approximate": True}),
    ("scale", {"factor": -0.3}),
    ("clamp", {"low": -0.7, "high": 2.1}),
)
GATES = (("swiglu", {}), ("reglu", {}), ("geglu", {}), ("geglu", {"approximate": True}))

_BROADCASTS = (
    ((), ()),
    ((1,), (1,)),
    ((0, 5), (5,)),
    ((3, 0), (3, 1)),
    ((4097,), ()),
    ((33, 1024), (1024,)),
    ((33, 129), (129,)),
    ((37, 1), (1, 31)),
    ((65, 128), (65, 1)),
    ((1,), (3, 8193)),
    ((3001, 3), (3,)),
    ((2, 1, 5, 1, 7), (3, 1, 4, 1)),
    ((2, 3, 5, 4, 16), (2, 1, 5, 1, 16)),
    ((300_007,), (300_007,)),
)


def binary():
    for op in BINARY:
        for dtype in FLOATS:
            yield Case(op, Array((5, 1031), dtype), Array((5, 1031), dtype))
            yield Case(op, *[Array((2051,), dtype, fill=special)] * 2)
    for (left, right), op, dtype in rotate(_BROADCASTS, BINARY, FLOATS):
        yield Case(op, Array(left, dtype), Array(right, dtype))
    for view, op, dtype in rotate(VIEWS, BINARY, FLOATS):
        yield Case(op, Array((3, 7, 40), dtype, view), Array((3, 7, 40), dtype))
        yield Case(op, Array((9, 33), dtype, "padded"), Array((9, 33), dtype, view))
    for op, dtype, other in rotate(BINARY, FLOATS, (F16, BF16, F16, BF16)):
        yield Case(op, Array((1027,), dtype), 0.1)
        yield Case(op, 3, Array((7, 9), dtype, "transposed"))
        yield Case(op, Array((5, 264), dtype), Array((264,), other))


def unary():
    for turn, (op, options) in enumerate(UNARY):
        fill = positive if op == "sqrt" else wide
        for dtype in FLOATS:
            yield Case(op, Array((3, 1367), dtype, fill=fill), **options)
            yield Case(op, Array((515,), dtype, fill=special), **options)
        for shape, view, dtype in rotate([(5, 3, 33), (2, 0)], VIEWS, FLOATS, start=turn):
            yield Case(op, Array(shape, dtype, view, fill), **options)
    for limits, dtype in rotate([{"low": 0}, {"high": 0.5}, {"low": 1, "high": 1}], FLOATS):
        yield Case("clamp", Array((515,), dtype, fill=special), **limits)


def gates():
    for turn, (op, options) in enumerate(GATES):
        for dtype in FLOATS:
            yield Case(op, Array((3, 1376), dtype, fill=wide), Array((3, 1376), dtype), **options)
        for view, dtype in rotate(VIEWS[turn::4], FLOATS, start=turn):
            yield Case(
                op, Array((5, 72), dtype, view, wide), Array((5, 72), dtype, view), **options
            )
        yield Case(op, Array((4, 1, 33), F16, fill=wide), Array((5, 1), BF16), **options)
        yield Case(op, Array((515,), fill=special), Array((515,)), **options)


_TILINGS = (
    ((3, 5), (6, 15)),
    ((), (7,)),
    ((1,), (4099,)),
    ((128,), (33, 128)),
    ((33, 1), (33, 257)),
    ((5, 7), (5, 7)),
    ((2, 1, 3, 1, 2), (4, 3, 3, 2, 6)),
    ((3, 16), (2, 6, 32)),
    ((3,), (9001, 3)),
    ((2, 3), (0, 3)),
    ((0, 3), (0, 6)),
)


def repeats():
    for (small, large), dtype in rotate(_TILINGS, DTYPES):
        yield Case("repeat", Array(small, dtype, fill=bits), large)
    for (small, large), dtype in rotate(_TILINGS, FLOATS):
        yield Case("repeat_back", Array(large, dtype), small)
    for view, dtype, float_type in rotate(VIEWS, DTYPES, FLOATS):
        yield Case("repeat", Array((3, 8), dtype, view, bits), (2, 6, 24))
        yield Case("repeat_back", Array((70, 6, 24), float_type, view), (3, 8))


def copies():
    shapes = [(), (1,), (0, 3), (4099,), (33, 128), (2, 3, 2, 5, 3), (131_075,)]
    for shape, dtype in rotate(shapes, DTYPES):
        yield Case("copy", Array(shape, dtype, fill=bits))
    for view, dtype in rotate(VIEWS, DTYPES):
        yield Case("copy", Array((67, 130), dtype, view, bits))
    yield Case("copy", Array((2, 3, 4, 5, 6), F16, "transposed", bits))
    for name, view in rotate(FORMATS, ("plain", *BLOCK_VIEWS)):
        yield Case("copy", Array((2, 3, 512), name, view, bits))
    for source in FLOATS:
        for target in FLOATS:
            yield Case("cast", Array((20_011,), source, fill=bits), target)
        yield Case("cast", Array((515,), source, fill=special), BF16 if source == F16 else F16)
    for view, source, target in rotate(VIEWS, FLOATS, (BF16, F32, F16)):
        yield Case("cast", Array((35, 72), source, view), target)
    yield Case("cast", Array((0, 4)), F16)


def concats():
    for dtype, axis in rotate(DTYPES, (0, 1, -1)):
        shapes = [[3, 5, 16] for _ in range(3)]
        shapes[1][axis], shapes[2][axis] = 1, 7
        yield Case("concat", [Array(tuple(each), dtype, fill=bits) for each in shapes], axis=axis)
    yield Case("concat", [Array((5, 24), F16, view) for view in VIEWS], axis=1)
    yield Case("concat", [Array((1 + turn % 3, 9)) for turn in range(40)])
    yield Case("concat", [Array((4099,), BF16)])
    yield Case("concat", [Array((2, 0)), Array((2, 1025)), Array((2, 0))], axis=1)
    yield Case("concat", [Array((0, 3)), Array((0, 4))], axis=1)
    yield Case("concat", [Array((2, 3, 2, 3, 2), F32, "transposed")] * 2, axis=-2)


def gathers():
    def rows(shape, dtype=I64, view="plain"):
        return Array(shape, dtype, view, between(0, 11))

    widths = (1, 7, 128, 33, 1024, 4099, 130)
    for dtype, width, index_type in rotate(DTYPES, widths, INDICES):
        yield Case("get_rows", Array((11, width), dtype, fill=bits), rows((13,), index_type))
        picks = Array((3, 50), index_type, fill=between(0, width))
        yield Case("take_along", Array((3, width), dtype, fill=bits), picks)
    for view, dtype, target in rotate(VIEWS, FLOATS, (F16, F32, BF16, BF16)):
        yield Case("get_rows", Array((11, 3, 24), dtype, view), rows((2, 5), I32, view), target)
        picks = Array((2, 3, 5), I64, view, between(0, 24))
        yield Case("take_along", Array((2, 3, 24), dtype, view), picks)
    for name, view, target in rotate(FORMATS, BLOCK_VIEWS, FLOATS):
        yield Case("get_rows", Array((11, 768), name), rows((5,)))
        yield Case("get_rows", Array((11, 2, 256), name, view), rows((2, 3), I32), dtype=target)
    for shape in ((), (0,), (5000,)):
        yield Case("get_rows", Array((11, 5)), rows(shape))
    yield Case("get_rows", Array((11,), I64, fill=bits), rows((4, 3)))
    yield Case("get_rows", Array((11, 0)), rows((3,)))
    yield Case("take_along", Array((3, 5)), rows((3, 0)))
    yield Case(
        "take_along", Array((131_075,), F16), Array((40,), fill=between(0, 131_075), dtype=I32)
    )


def scatters():
    def rows(shape, dtype=I64, view="plain"):
        return Array(shape, dtype, view, drawn_from(11))

    for dtype, width, index_type in rotate(DTYPES, (128, 7, 1024, 33, 1, 4099, 130), INDICES):
        table, new = (Array((count, width), dtype, fill=bits) for count in (11, 4))
        yield Case("set_rows", table, rows((4,), index_type), new)
    for view, dtype, source in rotate(WRITABLE_VIEWS, FLOATS, (F16, F32, F32, BF16)):
        new = Array((2, 3, 3, 24), source, view)
        yield Case("set_rows", Array((11, 3, 24), dtype, view), rows((2, 3), I32, view), new)
    for name, view, source in rotate(ENCODED, BLOCK_VIEWS, FLOATS):
        yield Case("set_rows", Array((11, 384), name), rows((5,)), Array((5, 384)))
        new = Array((2, 3, 2, 128), source, "stepped")
        yield Case("set_rows", Array((11, 2, 128), name, view), rows((2, 3), I32), new)
    yield Case("set_rows", Array((11, 5)), rows(()), Array((5,)))
    yield Case("set_rows", Array((11, 5)), rows((0,)), Array((0, 5)))
    yield Case("set_rows", Array((11,)), rows((11,)), Array((11,)))
    yield Case("set_rows", Array((11, 64), F16), rows((3,)), Array((3, 64), F16, "broadcast"))


def blocks():
    for turn, name in enumerate(ENCODED):
        block = FORMATS[name].values
        for dtype in FLOATS:
            yield Case("quantize", Array((33, 9 * block), dtype, fill=magnitudes), name)
        yield Case("quantize", Array((20, 256), fill=rounding_edges), name)
        for shape, view, dtype in rotate([(block,), (2, 3, 256)], VIEWS[:-1], FLOATS, start=turn):
            yield Case("quantize", Array(shape, dtype, view), name.upper())
    for name in ("q8_0", "q4_0"):
        yield Case("quantize", Array((3, 64), fill=tiny), name)
    for name, view, dtype in rotate(FORMATS, BLOCK_VIEWS, (F16, BF16)):
        block = FORMATS[name].values
        yield Case("dequantize", Array((67, 9 * block), name, fill=bits))
        yield Case("dequantize", Array((2, 3, 3 * block), name, view), dtype)
        yield Case("dequantize", Array((block,), name), dtype=BF16 if dtype == F16 else F16)
    for shape in ((0, 32), (3, 0)):
        yield Case("quantize", Array(shape), "q8_0")
        yield Case("dequantize", Array(shape, "q4_0"))


FAMILIES = (binary, unary, gates, repeats, copies, concats, gathers, scatters, blocks)
