"""Q5_0: 32 values, each (a code of five bits - 16) times the block's scale."""

import numpy as np

from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, unpack, widen

_BLOCK = np.dtype([("scale", "<f2"), ("high_bits", "u1", 4), ("low_bits", "u1", 16)])


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    high = np.unpackbits(blocks["high_bits"], axis=1, bitorder="little")
    codes = unpack(blocks["low_bits"], 4) | (high << np.uint8(4))
    return widen(blocks["scale"]) * (codes.astype(np.float32) - np.float32(16))


FORMAT = Format("q5_0", 32, _BLOCK.itemsize, _decode)
