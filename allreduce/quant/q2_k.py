"""Q2_K: 16 groups of 16 two-bit codes, each group with a scale and a minimum of four bits."""

import numpy as np

from allreduce.quant import minimums
from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, unpack

_BLOCK = np.dtype([("groups", "u1", 16), ("codes", "u1", (2, 32)), *minimums.UNITS])


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    groups = unpack(blocks["groups"], 4)
    codes = unpack(blocks["codes"], 2)
    return minimums.decode_groups(blocks, groups[:, :16], groups[:, 16:], codes)


FORMAT = Format("q2_k", minimums.VALUES, _BLOCK.itemsize, _decode)
