"""Q8_0: 32 values, each a signed byte times the block's scale."""

import numpy as np

from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, reciprocal, widen, write_blocks

_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])
# Adding a whole half would carry the float just below 0.5 up to 1.
_NEARLY_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    return widen(blocks["scale"]) * blocks["codes"].astype(np.float32)


def _encode(values: Floats) -> Bytes:
    scales = np.abs(values).max(axis=1) / np.float32(127)
    steps = values * reciprocal(scales)
    codes = (steps + np.copysign(_NEARLY_HALF, steps)).astype(np.int8)  # Ties go away from zero.
    return write_blocks(_BLOCK, scale=scales, codes=codes)


FORMAT = Format("q8_0", 32, _BLOCK.itemsize, _decode, _encode)
