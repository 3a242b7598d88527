"""The four-bit floats (E2M1) of MXFP4 and NVFP4: a sign bit above one of eight magnitudes.

The magnitudes are doubled here, which makes them whole, so a *unit* is half a group's scale.
"""

import numpy as np

from allreduce.quant.base import Bytes, Floats
from allreduce.quant.packing import pack_nibbles, unpack, widen

_MAGNITUDES = (0, 1, 2, 3, 4, 6, 8, 12)
_SIGN = np.uint8(8)
_LEVELS = np.array([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], np.float32)  # No -0.0.


def decode_groups(packed: Bytes, units: Floats) -> Floats:
    return widen(units) * _LEVELS.take(unpack(packed, 4))


def encode_groups(values: Floats, units: Floats) -> Bytes:
    """Pack for each value the first code whose distance from it, in F32, is least."""
    targets = np.abs(values)
    codes = np.zeros(values.shape, np.uint8)
    least = targets
    for code, magnitude in enumerate(_MAGNITUDES[1:], start=1):
        distances = np.abs(widen(units) * np.float32(magnitude) - targets)
        codes = np.maximum(codes, (distances < least) * np.uint8(code))
        least = np.minimum(least, distances)
    return pack_nibbles(codes | ((values < 0) & (codes != 0)) * _SIGN)
