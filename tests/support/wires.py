"""The lossy wire formats in plain NumPy, from their description in the docs."""

import ml_dtypes
import numpy as np

from support import reference

HADAMARD_SIGNS = np.float32([(-1) ** (i & i >> 1).bit_count() for i in range(32)])


def blocks_of(values):
    return np.append(values, np.zeros(-values.size % 32, np.float32)).reshape(-1, 32)


def hadamard(blocks):
    for distance in (1, 2, 4, 8, 16):
        low, high = blocks.reshape(-1, 2, distance).swapaxes(0, 1)
        blocks = np.stack([low + high, low - high], axis=1).reshape(-1, 32)
    return blocks


def are_finite(blocks):
    return np.isfinite(blocks).all(axis=1, keepdims=True)


def rotated(blocks):
    return np.where(are_finite(blocks), hadamard(blocks * (HADAMARD_SIGNS / 32)), blocks)


def rotated_back(blocks):
    specials = np.where(np.isfinite(blocks), np.float32("nan"), blocks)
    return np.where(are_finite(blocks), hadamard(blocks) * HADAMARD_SIGNS + np.float32(0), specials)


def in_four_bits(blocks):
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    bound = (largest.view(np.uint32) + 0x7FFF >> 15 << 15).view(np.float32)
    boost = np.where(bound < 2.0**-64, np.float32(2.0**64), np.float32(1))
    codes = np.rint(blocks * boost * (7 / np.where(bound, bound * boost, np.float32(1))))
    specials = np.where(np.isfinite(blocks), np.float32(0), blocks)
    return np.where(are_finite(blocks), codes * (bound * np.float32(1 / 7)), specials)


def reduce_as_q4(inputs, op):
    sent = [in_four_bits(rotated(blocks_of(each.astype(np.float32)))) for each in inputs]
    result = rotated_back(in_four_bits(reference.reduce_in_order(sent, op)))
    return result.reshape(-1)[: inputs[0].size].reshape(inputs[0].shape)


def through(wire, values):
    """What float32 values become on a wire that does not rotate them."""
    if wire == "bf16":
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)
    blocks = blocks_of(values)
    is_finite = np.isfinite(blocks)
    finite = np.where(is_finite, blocks, np.float32(0))
    largest = np.abs(finite).max(axis=1, keepdims=True, initial=0)
    above = (largest.view(np.uint32) + 0xFFFF) >> 16
    bound = (above.clip(0x0400, 0x7F7F) << 16).view(np.float32)
    is_plain = is_finite.all(axis=1, keepdims=True) & (above <= 0x7F7F)
    levels = np.where(is_plain, np.float32(127), np.float32(126))
    codes = np.rint(finite * (levels / bound)) + np.float32(0)
    decoded = np.where(is_finite, codes * (bound / levels), blocks)
    return decoded.reshape(-1)[: values.size].reshape(values.shape)


def reduce(wire, inputs, op="sum"):
    with np.errstate(all="ignore"):
        if wire == "q4":
            return reduce_as_q4(inputs, op).astype(inputs[0].dtype)
        sent = [through(wire, each.astype(np.float32)) for each in inputs]
        return through(wire, reference.reduce_in_order(sent, op)).astype(inputs[0].dtype)


def relative_error(result, inputs, op="sum"):
    exact = reference.reduce_in_order([each.astype(np.float64) for each in inputs], op)
    return np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)
