"""The formats whose block has one F16 scale: Q8_0, Q4_0, Q5_0 and Q1_0."""

import numpy as np

from allreduce.quant.base import (
    BlockFormat,
    Bytes,
    Floats,
    pack_nibbles,
    read_blocks,
    reciprocal,
    unpack,
    widen,
    write_blocks,
)

# Q8_0: 32 values, each a signed byte times the block's scale.

_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])
# Adding a whole half would carry the float just below 0.5 up to 1.
_NEARLY_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def _decode_q8_0(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q8_0_BLOCK)
    return widen(blocks["scale"]) * blocks["codes"].astype(np.float32)


def _encode_q8_0(values: Floats) -> Bytes:
    scales = np.abs(values).max(axis=1) / np.float32(127)
    steps = values * reciprocal(scales)
    codes = (steps + np.copysign(_NEARLY_HALF, steps)).astype(np.int8)  # Ties go away from zero.
    return write_blocks(_Q8_0_BLOCK, scale=scales, codes=codes)


Q8_0 = BlockFormat("q8_0", 32, _Q8_0_BLOCK.itemsize, _decode_q8_0, _encode_q8_0)


# Q4_0: 32 values, each (a code of four bits - 8) times the block's scale.

_Q4_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])


def _decode_q4_0(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q4_0_BLOCK)
    return widen(blocks["scale"]) * (unpack(blocks["codes"], 4) - np.float32(8))


def _encode_q4_0(values: Floats) -> Bytes:
    # The first value of the greatest magnitude gets code 0, since -8 has no positive twin.
    peaks = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
    scales = (peaks + np.float32(0)) / np.float32(-8)  # In ggml the peak of zeros is never -0.0.
    codes = (values * reciprocal(scales) + np.float32(8.5)).astype(np.uint8)
    return write_blocks(_Q4_0_BLOCK, scale=scales, codes=pack_nibbles(np.minimum(codes, 15)))


Q4_0 = BlockFormat("q4_0", 32, _Q4_0_BLOCK.itemsize, _decode_q4_0, _encode_q4_0)


# Q5_0: 32 values, each (a code of five bits - 16) times the block's scale.

_Q5_0_BLOCK = np.dtype([("scale", "<f2"), ("high_bits", "u1", 4), ("low_bits", "u1", 16)])


def _decode_q5_0(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q5_0_BLOCK)
    high = np.unpackbits(blocks["high_bits"], axis=1, bitorder="little")
    codes = unpack(blocks["low_bits"], 4) | (high << np.uint8(4))
    return widen(blocks["scale"]) * (codes.astype(np.float32) - np.float32(16))


Q5_0 = BlockFormat("q5_0", 32, _Q5_0_BLOCK.itemsize, _decode_q5_0)


# Q1_0: 128 values, each the block's scale if its bit is set, and minus the scale if not.

_Q1_0_VALUES = 128
_Q1_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", _Q1_0_VALUES // 8)])


def _decode_q1_0(data: Bytes) -> Floats:
    blocks = read_blocks(data, _Q1_0_BLOCK)
    bits = np.unpackbits(blocks["codes"], axis=1, bitorder="little")
    return widen(blocks["scale"]) * (bits * np.float32(2) - np.float32(1))


def _encode_q1_0(values: Floats) -> Bytes:
    # One after another, as ggml adds them; `sum` adds in pairs, and rounds otherwise.
    totals = np.cumsum(np.abs(values), axis=1)[:, -1]
    codes = np.packbits(values >= 0, axis=1, bitorder="little")
    return write_blocks(_Q1_0_BLOCK, scale=totals / np.float32(_Q1_0_VALUES), codes=codes)


Q1_0 = BlockFormat("q1_0", _Q1_0_VALUES, _Q1_0_BLOCK.itemsize, _decode_q1_0, _encode_q1_0)
