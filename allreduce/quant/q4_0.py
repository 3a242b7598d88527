"""Q4_0: 32 values, each (a code of four bits - 8) times the block's scale."""

import numpy as np

from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import (
    pack_nibbles,
    read_blocks,
    reciprocal,
    unpack,
    widen,
    write_blocks,
)

_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    return widen(blocks["scale"]) * (unpack(blocks["codes"], 4) - np.float32(8))


def _encode(values: Floats) -> Bytes:
    # The first value of the greatest magnitude gets code 0, since -8 has no positive twin.
    peaks = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
    scales = (peaks + np.float32(0)) / np.float32(-8)  # In ggml the peak of zeros is never -0.0.
    codes = (values * reciprocal(scales) + np.float32(8.5)).astype(np.uint8)
    return write_blocks(_BLOCK, scale=scales, codes=pack_nibbles(np.minimum(codes, 15)))


FORMAT = Format("q4_0", 32, _BLOCK.itemsize, _decode, _encode)
