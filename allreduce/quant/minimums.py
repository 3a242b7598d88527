"""What Q2_K, Q4_K and Q5_K share: a value is its group's scale times its code, less a minimum.

A group's scale and minimum are small whole numbers, which count in two F16 units of the block.
"""

import numpy as np
from numpy.typing import NDArray

from allreduce.quant.base import Bytes, Floats
from allreduce.quant.packing import widen

VALUES = 256
UNITS = [("scale_unit", "<f2"), ("minimum_unit", "<f2")]
SIX_BIT_GROUPS = ("groups", "u1", (3, 4))


def decode_groups(blocks: NDArray[np.void], scales: Bytes, minimums: Bytes, codes: Bytes) -> Floats:
    groups = codes.reshape(*scales.shape, VALUES // scales.shape[1])
    values = widen(widen(blocks["scale_unit"]) * scales) * groups
    values -= widen(widen(blocks["minimum_unit"]) * minimums)
    return values.reshape(-1, VALUES)


def unpack_six_bit_groups(packed: Bytes) -> tuple[Bytes, Bytes]:
    """Return the scales and the minimums of eight groups, from three rows of four bytes.

    The low six bits of rows 0 and 1 are the scales and minimums of groups 0 to 3. Groups 4 to 7
    have their top two bits above those, and their low four in row 2, the scale's first.
    """
    first = packed[:, :2] & np.uint8(63)
    low = np.stack([packed[:, 2] & np.uint8(15), packed[:, 2] >> np.uint8(4)], axis=1)
    last = low | (packed[:, :2] >> np.uint8(6) << np.uint8(4))
    both: Bytes = np.concatenate([first, last], axis=2)
    return both[:, 0], both[:, 1]
