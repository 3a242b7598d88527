"""ggml's K-quants, which are only read: Q2_K, Q4_K, Q5_K and Q6_K.

A block has 256 values in groups. A group's scale is a small whole number, which counts in an F16
unit of the block. In all but Q6_K a group has a minimum too, which is stored likewise: a value is
the scale times its code, less that minimum.
"""

import numpy as np
from numpy.typing import NDArray

from allreduce.quant.base import BlockFormat, Bytes, Floats, read_blocks, unpack, widen

_VALUES = 256
_UNITS = [("scale_unit", "<f2"), ("minimum_unit", "<f2")]
_SIX_BIT_GROUPS = ("groups", "u1", (3, 4))


def _decode_groups(
    blocks: NDArray[np.void], scales: Bytes, minimums: Bytes, codes: Bytes
) -> Floats:
    groups = codes.reshape(*scales.shape, _VALUES // scales.shape[1])
    values = widen(widen(blocks["scale_unit"]) * scales) * groups
    values -= widen(widen(blocks["minimum_unit"]) * minimums)
    return values.reshape(-1, _VALUES)


def _unpack_six_bit_groups(packed: Bytes) -> tuple[Bytes, Bytes]:
    """Return the scales and the minimums of eight groups, from three rows of four bytes.

    The low six bits of rows 0 and 1 are the scales and minimums of groups 0 to 3. Groups 4 to 7
    have their top two bits above those, and their low four in row 2, the scale's first.
    """
    first = packed[:, :2] & np.uint8(63)
    low = np.stack([packed[:, 2] & np.uint8(15), packed[:, 2] >> np.uint8(4)], axis=1)
    last = low | (packed[:, :2] >> np.uint8(6) << np.uint8(4))
    both: Bytes = np.concatenate([first, last], axis=2)
    return both[:, 0], both[:, 1]


# Q2_K: 16 groups of 16 two-bit codes, each group with a scale and a minimum of four bits.

_Q2_K_BLOCK = np.dtype([("groups", "u1", 16), ("codes", "u1", (2, 32)), *_UNITS])


def _decode_q2_k(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q2_K_BLOCK)
    groups = unpack(blocks["groups"], 4)
    codes = unpack(blocks["codes"], 2)
    return _decode_groups(blocks, groups[:, :16], groups[:, 16:], codes)


Q2_K = BlockFormat("q2_k", _VALUES, _Q2_K_BLOCK.itemsize, _decode_q2_k)


# Q4_K: 8 groups of 32 four-bit codes, each group with a scale and a minimum of six bits.

_Q4_K_BLOCK = np.dtype([*_UNITS, _SIX_BIT_GROUPS, ("codes", "u1", (4, 32))])


def _decode_q4_k(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q4_K_BLOCK)
    groups = _unpack_six_bit_groups(blocks["groups"])
    return _decode_groups(blocks, *groups, unpack(blocks["codes"], 4))


Q4_K = BlockFormat("q4_k", _VALUES, _Q4_K_BLOCK.itemsize, _decode_q4_k)


# Q5_K: as Q4_K, with a fifth bit for each code.

_Q5_K_CODES = [("high_bits", "u1", 32), ("low_bits", "u1", (4, 32))]
_Q5_K_BLOCK = np.dtype([*_UNITS, _SIX_BIT_GROUPS, *_Q5_K_CODES])


def _decode_q5_k(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q5_K_BLOCK)
    groups = _unpack_six_bit_groups(blocks["groups"])
    low = unpack(blocks["low_bits"], 4)
    high = unpack(blocks["high_bits"], 1).reshape(low.shape)
    return _decode_groups(blocks, *groups, low | (high << np.uint8(4)))


Q5_K = BlockFormat("q5_k", _VALUES, _Q5_K_BLOCK.itemsize, _decode_q5_k)


# Q6_K: 16 groups of 16 values, each (a code of six bits - 32) times its group's scale.
# A group's scale is a signed byte.

_Q6_K_CODES = [("low_bits", "u1", (2, 64)), ("high_bits", "u1", (2, 32))]
_Q6_K_BLOCK = np.dtype([*_Q6_K_CODES, ("scales", "i1", 16), ("scale_unit", "<f2")])


def _decode_q6_k(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q6_K_BLOCK)
    codes = unpack(blocks["low_bits"], 4) | (unpack(blocks["high_bits"], 2) << np.uint8(4))
    scales = widen(blocks["scale_unit"]) * blocks["scales"].astype(np.float32)
    groups = codes.reshape(-1, 16, 16).astype(np.float32) - np.float32(32)
    return (widen(scales) * groups).reshape(-1, _VALUES)


Q6_K = BlockFormat("q6_k", _VALUES, _Q6_K_BLOCK.itemsize, _decode_q6_k)
