"""Q1_0: 128 values, each the block's scale if its bit is set, and minus the scale if not."""

import numpy as np

from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, widen, write_blocks

_VALUES = 128
_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", _VALUES // 8)])


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    bits = np.unpackbits(blocks["codes"], axis=1, bitorder="little")
    return widen(blocks["scale"]) * (bits * np.float32(2) - np.float32(1))


def _encode(values: Floats) -> Bytes:
    # One after another, as ggml adds them; `sum` adds in pairs, and rounds otherwise.
    totals = np.cumsum(np.abs(values), axis=1)[:, -1]
    codes = np.packbits(values >= 0, axis=1, bitorder="little")
    return write_blocks(_BLOCK, scale=totals / np.float32(_VALUES), codes=codes)


FORMAT = Format("q1_0", _VALUES, _BLOCK.itemsize, _decode, _encode)
