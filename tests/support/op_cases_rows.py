"""The cases of the ops that work on whole rows."""

from support.op_arrays import (
    BF16,
    F16,
    F32,
    FLOATS,
    I32,
    I64,
    INDICES,
    VIEWS,
    Array,
    Case,
    between,
    masking,
    negative,
    normal,
    off_centre,
    positive,
    rotate,
    special,
    spoiled,
    ties,
    wide,
)

# Either side of a warp, a block, and what a block holds in registers; many short rows, few long.
_ROWS = (
    (1,),
    (5, 1),
    (3001, 7),
    (9, 31),
    (130, 32),
    (2, 3, 33),
    (67, 128),
    (5, 129),
    (3, 1023),
    (9, 1024),
    (3, 1032),
    (3, 4096),
    (2, 4097),
    (2, 8192),
    (2, 8200),
    (2, 32_768),
    (2, 50_257),
    (131_080,),
    (0, 8),
)


def _rows(turn, fill=normal):
    """Every shape and view, in types that differ from turn to turn."""
    for shape, dtype in rotate(_ROWS, FLOATS, start=turn):
        yield Array(shape, dtype, fill=fill)
    for view, dtype, width in rotate(VIEWS, FLOATS, (264, 40, 2056), start=turn):
        yield Array((2, 3, width), dtype, view, fill)
    for width, dtype in rotate((40, 1000, 20_000), FLOATS, start=turn):
        yield Array((5, width), dtype, fill=spoiled)


def _long_rows(fill=normal):
    """Where there are clusters: one of two blocks, one that is full, and rows that none holds."""
    for width, dtype in ((20_000, F32), (65_536, F16), (151_936, F32), (270_000, BF16)):
        yield Array((2, width), dtype, fill=fill)
    yield Array((140_001,), fill=fill)


def norms():
    for x, has_weight in rotate(_rows(0), (True, True, True, False)):
        yield Case("rms_norm", x, Array(x.shape[-1:], x.dtype) if has_weight else None)
    for x, count in rotate(_rows(1), (2, 2, 0, 2, 1)):
        yield Case("layer_norm", x, *[Array(x.shape[-1:], x.dtype)] * count)
    for dtype, other, view in rotate(FLOATS, (BF16, F32, F32), ("stepped", "plain", "unaligned")):
        x, vector = Array((3, 576), dtype), Array((576,), other, view)
        yield Case("rms_norm", x, vector, eps=0.25)
        yield Case("layer_norm", x, vector, Array((576,), dtype), eps=0.25)
        yield Case("layer_norm", x, bias=vector)
    for op in ("rms_norm", "layer_norm"):
        yield Case(op, Array((2, 5, 64), F16), Array((5, 64), F16))
        yield Case(op, Array((2, 5, 64)), Array((2, 1, 1)))
        yield Case(op, Array((3, 0)))
        yield Case(op, Array((3, 1024), F16, fill=off_centre))
    for width in (100, 50_257):
        yield Case("layer_norm", Array((2, width), fill=off_centre))
    for x, op in rotate(_long_rows(), ("rms_norm", "layer_norm")):
        yield Case(op, x, Array(x.shape[-1:], x.dtype))


def softmaxes():
    for x in (*_rows(2, wide), *_long_rows(wide)):
        yield Case("softmax", x)
    for width, dtype in rotate((2, 33, 128, 1024, 4099, 8192, 50_257), FLOATS):
        mask = Array((width,), dtype, fill=masking)
        yield Case("softmax", Array((3, width), dtype, fill=wide), mask, scale=0.125)
    for view, dtype, other in rotate(VIEWS[::2], FLOATS, (F16, F32, F32, BF16)):
        yield Case(
            "softmax", Array((2, 3, 5, 72), dtype), Array((2, 1, 5, 72), other, view, masking)
        )
    for width in (40, 20_000):
        yield Case("softmax", Array((2, width), fill=negative))
    yield Case("softmax", Array((5, 33)), Array((5, 1)), scale=-2.0)
    yield Case("softmax", Array((3, 0)))


_AXES = (
    ((300, 33), 0, False),
    ((9001, 3), 0, True),
    ((5, 70, 128), 1, True),
    ((3, 5, 7), (0, 2), False),
    ((2, 3, 4, 5, 6), (-1, 1, 3), True),
    ((37, 1031), None, False),
    ((3, 4), None, True),
)


def reductions():
    for turn, op in enumerate(("sum", "mean")):
        for x in _rows(turn):
            yield Case(op, x)
        for (shape, axis, keep), dtype in rotate(_AXES, FLOATS, start=turn):
            yield Case(op, Array(shape, dtype), axis=axis, keepdims=keep)
        yield Case(op, Array((6, 5, 40), F32, "transposed"), axis=(0, 1))
        yield Case(op, Array((3, 0)))
    yield Case("mean", Array((2, 1024), F16, fill=off_centre))  # The sum is beyond F16.
    for x, fill in rotate(_rows(2), (ties, negative)):
        yield Case("argmax", Array(x.shape, x.dtype, x.view, x.fill if x.fill is spoiled else fill))
    for width, dtype in rotate((5, 300, 70_001), FLOATS):
        yield Case("argmax", Array((3, width), dtype, fill=special))
    yield Case("argmax", Array((2, 131_075)))


def ropes():
    def positions(shape, dtype=I32, view="plain"):
        return Array(shape, dtype, view, between(0, 131_072))

    pairings = ("halves", "adjacent")
    for pairing in pairings:
        for dtype, index_type in rotate(FLOATS, INDICES):
            x = Array((2, 5, 3, 128), dtype)
            yield Case("rope", x, positions((5,), index_type), pairing=pairing)
        yield Case("rope", Array((3, 2, 81), F16), positions((3,)), pairing=pairing, dims=20)
        yield Case("rope", Array((1, 1, 2)), positions(()), pairing=pairing)
        yield Case("rope", Array((70, 9, 6), BF16), positions((70,)), pairing=pairing, base=5e5)
        table = Array((16,), F32, "stepped" if pairing == "halves" else "plain", positive)
        x = Array((2, 3, 4, 64))
        yield Case("rope", x, positions((2, 1), I64), pairing=pairing, dims=32, frequencies=table)
    for view, dtype, pairing in rotate(VIEWS, FLOATS, pairings):
        x = Array((2, 5, 3, 64), dtype, view)
        yield Case("rope", x, positions((2, 5), I64, view), pairing=pairing)
    yield Case("rope", Array((4, 2, 64)), Array((4,), I32, fill=between(-50, 0)))
    yield Case("rope", Array((0, 2, 64)), positions((0,)))


def sorts():
    widths = (1, 2, 31, 32, 33, 128, 129, 256, 500, 1024, 1025, 2049, 4096, 4097, 8192, 8193)
    fills = (ties, normal, special, normal, ties)
    for width, dtype, fill, descending in rotate(widths, FLOATS, fills, (False, True)):
        yield Case("argsort", Array((5, width), dtype, fill=fill), descending=descending)
    shapes = ((2, 16_384), (2, 24_577), (50_257,), (131_072,), (131_075,))
    for shape, dtype, fill, descending in rotate(shapes, FLOATS, fills, (True, False)):
        yield Case("argsort", Array(shape, dtype, fill=fill), descending=descending)
    for dtype in FLOATS:
        for descending in (False, True):
            yield Case("argsort", Array((2, 3, 100), dtype, fill=special), descending)
    for descending in (False, True):
        yield Case("argsort", Array((2, 20_000), fill=special), descending)
    for view, dtype, width in rotate(VIEWS, FLOATS, (100, 100, 100, 8200)):
        yield Case("argsort", Array((2, 2, width), dtype, view, ties))
    for shape in ((3001, 7), (1100, 100), (0, 5), (3, 0)):
        yield Case("argsort", Array(shape))
    tops = ((1, 1), (8, 2), (100, 0), (100, 100), (1025, 40), (8193, 1), (20_000, 9000))
    for (width, count), dtype, fill in rotate(tops, FLOATS, fills):
        yield Case("top_k", Array((3, width), dtype, fill=fill), count)
    for dtype, fill, count in rotate(FLOATS, (normal, special, ties), (40, 300, 1)):
        yield Case("top_k", Array((2, 50_257), dtype, fill=fill), count)
        yield Case("top_k", Array((2, 3, 100), dtype, "transposed", fill), 7, descending=False)
    yield Case("top_k", Array((131_075,), fill=ties), 50, descending=False)
    yield Case("top_k", Array((0, 5)), 2)


def transforms():
    for power, half in rotate(range(1, 16), (F16, BF16)):
        size = 1 << power
        yield Case("fwht", Array((max(2, 2100 // size) | 1, size)))
        yield Case("fwht", Array((size,) if power % 3 else (2, 1, size), half))
    for view, dtype, size in rotate(VIEWS, FLOATS, (64, 4096, 4, 512)):
        yield Case("fwht", Array((2, 3, size), dtype, view))
    yield Case("fwht", Array((3, 1024), F16, fill=off_centre))  # The first result is beyond F16.
    yield Case("fwht", Array((2, 32_768), BF16, "stepped"))
    yield Case("fwht", Array((0, 8)))


FAMILIES = (norms, softmaxes, reductions, ropes, sorts, transforms)
