"""Q6_K: 16 groups of 16 values, each (a code of six bits - 32) times its group's scale.

A group's scale is a signed byte, which counts in an F16 unit of the block.
"""

import numpy as np

from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, unpack, widen

_CODES = [("low_bits", "u1", (2, 64)), ("high_bits", "u1", (2, 32))]
_BLOCK = np.dtype([*_CODES, ("scales", "i1", 16), ("scale_unit", "<f2")])


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    codes = unpack(blocks["low_bits"], 4) | (unpack(blocks["high_bits"], 2) << np.uint8(4))
    scales = widen(blocks["scale_unit"]) * blocks["scales"].astype(np.float32)
    groups = codes.reshape(-1, 16, 16).astype(np.float32) - np.float32(32)
    return (widen(scales) * groups).reshape(-1, 256)


FORMAT = Format("q6_k", 256, _BLOCK.itemsize, _decode)
