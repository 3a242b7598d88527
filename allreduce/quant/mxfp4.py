"""MXFP4: 32 four-bit floats, times a power of two that is stored as its biased exponent."""

import numpy as np

from allreduce.quant import fp4
from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, write_blocks

_BLOCK = np.dtype([("exponent", "u1"), ("codes", "u1", 16)])
_BIAS = 127
_TOP_EXPONENT = 2  # Of a four-bit float, whose greatest value is 1.5 * 2**2.
_UNITS = np.ldexp(0.5, np.arange(256) - _BIAS).astype(np.float32)


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    return fp4.decode_groups(blocks["codes"], _UNITS.take(blocks["exponent"]))


def _encode(values: Floats) -> Bytes:
    peaks = np.abs(values).max(axis=1)
    # As in ggml, the logarithm of a peak just below a power of two rounds up to a whole number.
    # Taking it in F64 first gives the same answer with every maths library.
    logarithms = np.log2(peaks.astype(np.float64)).astype(np.float32)
    exponents = np.clip(np.floor(logarithms) - _TOP_EXPONENT + _BIAS, 0, 254).astype(np.uint8)
    codes = fp4.encode_groups(values, _UNITS.take(exponents))
    return write_blocks(_BLOCK, exponent=exponents, codes=codes)


FORMAT = Format("mxfp4", 32, _BLOCK.itemsize, _decode, _encode)
