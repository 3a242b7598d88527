"""Q4_K: 8 groups of 32 four-bit codes, each group with a scale and a minimum of six bits."""

import numpy as np

from allreduce.quant import minimums
from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, unpack

_BLOCK = np.dtype([*minimums.UNITS, minimums.SIX_BIT_GROUPS, ("codes", "u1", (4, 32))])


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    groups = minimums.unpack_six_bit_groups(blocks["groups"])
    return minimums.decode_groups(blocks, *groups, unpack(blocks["codes"], 4))


FORMAT = Format("q4_k", minimums.VALUES, _BLOCK.itemsize, _decode)
