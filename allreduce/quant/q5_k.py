"""Q5_K: as Q4_K, with a fifth bit for each code."""

import numpy as np

from allreduce.quant import minimums
from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, unpack

_CODES = [("high_bits", "u1", 32), ("low_bits", "u1", (4, 32))]
_BLOCK = np.dtype([*minimums.UNITS, minimums.SIX_BIT_GROUPS, *_CODES])


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    groups = minimums.unpack_six_bit_groups(blocks["groups"])
    low = unpack(blocks["low_bits"], 4)
    high = unpack(blocks["high_bits"], 1).reshape(low.shape)
    return minimums.decode_groups(blocks, *groups, low | (high << np.uint8(4)))


FORMAT = Format("q5_k", minimums.VALUES, _BLOCK.itemsize, _decode)
