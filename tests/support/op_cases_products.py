"""The cases of the ops that sum products: linear, attention and convolution."""

from allreduce.quant import FORMATS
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
    drawn_from,
    rotate,
    wide,
)

_WEIGHTS = (*FLOATS, *FORMATS)


def _whole_blocks(weights, depth):
    block = FORMATS[weights].values if weights in FORMATS else 1
    return -(-depth // block) * block


def linears():
    # Rows of x, rows of w, their length before it is rounded up to whole blocks, the view of w.
    products = (
        ((), 1, 1, "plain"),
        ((1,), 100, 576, "plain"),
        ((1,), 9, 11_008, "plain"),
        ((2,), 33, 1025, "plain"),
        ((3,), 33, 576, "padded"),
        ((1,), 33, 1025, "unaligned"),
        ((5,), 7, 4096, "pitched"),
        ((2, 4), 100, 1025, "plain"),
        ((9,), 33, 576, "plain"),
        ((2, 35), 100, 256, "padded"),
    )
    for turn, weights in enumerate(_WEIGHTS):
        for (rows, count, depth, view), dtype in rotate(products, FLOATS, start=turn):
            depth = _whole_blocks(weights, depth)
            yield Case("linear", Array((*rows, depth), dtype), Array((count, depth), weights, view))
    for dtype in FLOATS:
        for rows in (1, 4, 7, 33):
            yield Case("linear", Array((rows, 1032), dtype), Array((35, 1032), dtype))
    for view, dtype, weights in rotate(VIEWS, FLOATS, ("q4_0", "q6_k", "q8_0", "mxfp4")):
        yield Case("linear", Array((2, 3, 256), dtype, view), Array((33, 256), weights, "flipped"))
        for rows in (2, 12):
            yield Case("linear", Array((rows, 72), dtype, view), Array((33, 72), dtype, view))
    for rows, count, depth in (
        (0, 5, 32),
        (2, 0, 32),
        (2, 5, 0),
        (9, 5, 0),
        (9, 1, 1),
        (1, 4099, 32),
    ):
        yield Case("linear", Array((rows, depth)), Array((count, depth)))
    yield Case("linear", Array((2, 0)), Array((5, 0), "q8_0"))
    yield Case("linear", Array((1, 64), F16), Array((4099, 64), "q4_0"))
    for view in ("padded", "unaligned"):
        yield Case("linear", Array((32,)), Array((1, 32), "q8_0", view))
    # A warp takes several slabs of a row; it takes many rows; blocks outnumber multiprocessors.
    for rows, count, depth, weights in (
        (1, 5, 17_408 + 32, "q8_0"),
        (3, 7, 9216 + 256, "q6_k"),
        (1, 9001, 128, "q1_0"),
        (1, 2100, 2048, "q4_0"),
        (7, 70_001, 32, "mxfp4"),
    ):
        yield Case("linear", Array((rows, depth)), Array((count, depth), weights))


def tiles():
    """One row of 16 bits, and aligned blocks: from Hopper on, that is for tensor cores."""
    for weights in FORMATS:
        for dtype, count, depth in ((F16, 33, 4096), (BF16, 17, 2048)):
            yield Case("linear", Array((1, depth), dtype), Array((count, depth), weights))
    # A last tile that is short; more tiles than stages; many lines a block; many blocks.
    shapes = ((1, 2304), (35, 11_008), (2200, 4096), (34_001, 256))
    for (count, depth), dtype, weights in rotate(shapes, (F16, BF16), ("q4_0", "q4_k")):
        yield Case("linear", Array((depth,), dtype), Array((count, depth), weights))
    for view, dtype in rotate(("pitched", "flipped"), (BF16, F16)):
        yield Case("linear", Array((1, 512), dtype, "stepped"), Array((300, 512), "q5_0", view))


def mixtures():
    def experts(shape, dtype=I32, view="plain"):
        return Array(shape, dtype, view, between(0, 4))

    for weights, dtype, index_type in rotate(_WEIGHTS, FLOATS, INDICES):
        depth = _whole_blocks(weights, 1025)
        w = Array((4, 9, depth), weights)
        yield Case("linear_indexed", Array((3, 1, depth), dtype), w, experts((3, 2), index_type))
    for weights, dtype, view in rotate(
        _WEIGHTS, (BF16, F32, F16), ("padded", "flipped", "unaligned")
    ):
        w = Array((4, 33, 256), weights, view)
        yield Case("linear_indexed", Array((11, 256), dtype), w, experts((11,), I64, "stepped"))
    w = Array((4, 5, 40), F16, "transposed")
    yield Case("linear_indexed", Array((2, 3, 40), F16, "transposed"), w, experts((3,)))
    for rows, picks in (((), ()), ((), (3,)), ((70,), ()), ((0,), (0,))):
        yield Case("linear_indexed", Array((*rows, 33)), Array((4, 5, 33)), experts(picks))


def _attention(
    tokens, context, heads, dim, dtype, *, batch=(), cache=None, view="plain", **options
):
    """`heads` is the number of KV heads, and the number of query heads that share each."""
    query_view = "plain" if view == "broadcast" else view
    q = Array((*batch, tokens, heads[0] * heads[1], dim), dtype, query_view, wide)
    kv = Array((*batch, context, heads[0], dim), cache or dtype, view)
    return Case("attention", q, kv, kv, **options)


def _lengths(shape, choices, dtype=I32):
    return Array(shape, dtype, fill=drawn_from(choices))


def decoding():
    for group, dtype, dim in rotate((1, 3, 4, 8, 16), (F16, BF16, F32), (64, 128)):
        yield _attention(1, 4096, (1, group), dim, dtype)
        lengths = _lengths((4,), (1, 33, 256, 300))
        yield _attention(1, 300, (2, group), 192 - dim, dtype, batch=(4,), length=lengths)
    for dtype, group, index_type in rotate(FLOATS, (2, 16, 4), INDICES):
        lengths = _lengths((2,), (1, 130, 2049, 4095), index_type)
        yield _attention(1, 4096, (1, group), 64, dtype, batch=(2,), length=lengths)
    for dim, dtype in rotate((1, 7, 32, 80, 96, 256, 512), FLOATS):
        yield _attention(1, 131, (2, 3), dim, dtype, length=_lengths((), range(1, 132), I64))
    for dtype, cache in ((F32, F16), (F32, BF16), (F16, F32), (BF16, F16)):
        yield _attention(2, 200, (2, 8), 64, dtype, cache=cache, length=150)
    yield _attention(1, 1, (1, 1), 64, F16)
    yield _attention(1, 9000, (1, 2), 64, F16, length=_lengths((), (70, 8999)))  # Over 64 parts.
    yield _attention(3, 300, (2, 8), 128, BF16, length=_lengths((), (3, 65, 300)))
    yield _attention(1, 40, (2, 2), 16, F32, batch=(2, 3), length=_lengths((3,), range(1, 41)))
    yield _attention(1, 40, (2, 2), 64, F16, batch=(0,))
    yield _attention(0, 40, (2, 2), 64, F16)


def prefills():
    for dtype in FLOATS:
        for dim in (64, 128):
            yield _attention(70, 70, (2, 3), dim, dtype)
    for dtype, dim in ((F16, 128), (BF16, 64)):
        yield _attention(200, 333, (1, 2), dim, dtype, length=301)
        yield _attention(200, 200, (1, 1), 192 - dim, dtype)
        lengths = _lengths((3,), (17, 64, 65, 150), I64)
        yield _attention(17, 150, (2, 1), dim, dtype, batch=(3,), length=lengths)
        yield _attention(70, 50, (1, 4), dim, dtype, causal=False, length=45, scale=0.05)
        yield _attention(4, 2100, (1, 4), dim, dtype, length=_lengths((), (4, 1025, 2100)))
        yield _attention(5, 100, (2, 3), dim, dtype)
    for dim, dtype in rotate((80, 256, 7), (F16, BF16, F32)):
        yield _attention(33, 70, (2, 2), dim, dtype, length=60)
    yield _attention(5, 3, (1, 2), 32, F32, causal=False, scale=-0.1)
    for view, dtype in rotate(("heads first", *VIEWS), (F16, BF16)):
        yield _attention(20, 70, (2, 2), 64, dtype, batch=(2,), view=view)
    for view, dtype in rotate(("heads first", "unaligned", "transposed", "reversed"), FLOATS):
        yield _attention(1, 300, (2, 4), 128, dtype, view=view, length=290)


def convolutions():
    # The shapes of x and w, and the options.
    layers = (
        ((1, 1), (1, 1, 1), {}),
        ((3, 17), (3, 5, 4), {}),
        ((2, 33, 129), (33, 7, 16), {"stride": 8, "padding": 4}),
        ((2, 3, 4, 9), (4, 2, 3), {"stride": 3, "padding": 2, "output_padding": 2, "dilation": 2}),
        ((5, 40), (5, 3, 2), {"stride": 5}),
        ((2, 11), (2, 3, 5), {"stride": 2, "dilation": 4, "output_padding": 1}),
        ((300, 6), (300, 2, 3), {"padding": 3}),
        ((1, 4099), (1, 1, 7), {"stride": 2}),
        ((0, 3, 5), (3, 2, 2), {}),
    )
    for (x, w, options), dtype in rotate(layers, FLOATS):
        yield Case("conv_transpose_1d", Array(x, dtype), Array(w, dtype), **options)
    for view, dtype, other in rotate(VIEWS, FLOATS, (F16, F32, BF16, BF16)):
        x, w = Array((2, 6, 19), dtype, view), Array((6, 5, 3), other, view)
        yield Case("conv_transpose_1d", x, w, stride=2)


FAMILIES = (linears, tiles, mixtures, decoding, prefills, convolutions)
