"""The lossy wire formats in plain NumPy, from their description in the docs."""

import functools
import math

import ml_dtypes
import numpy as np

from support import reference

HADAMARD_SIGNS = np.float32([(-1) ** (i & i >> 1).bit_count() for i in range(32)])
# What docs/numerics.md gives for normal values, plus 7 or more standard deviations of 1,000 values.
_RELATIVE_ERRORS = {"bf16": 0.003, "q8_0": 0.01, "q4": 0.17}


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


def _encoded_sum(encode, inputs, op, rounds_every_hop):
    sent = [encode(each) for each in inputs]
    while rounds_every_hop and len(sent) > 2:
        sent[:2] = [encode(sent[0] + sent[1])]
    total = reference.reduce_in_order(sent, "sum")
    return encode(total / np.float32(len(inputs)) if op == "avg" else total)


def reduce(wire, inputs, op="sum", rounds_every_hop=False):
    first, values = inputs[0], [each.astype(np.float32) for each in inputs]
    with np.errstate(all="ignore"):
        if wire == "q4":
            blocks = [rotated(blocks_of(each)) for each in values]
            total = rotated_back(_encoded_sum(in_four_bits, blocks, op, rounds_every_hop))
        else:
            total = _encoded_sum(functools.partial(through, wire), values, op, rounds_every_hop)
        return total.reshape(-1)[: first.size].reshape(first.shape).astype(first.dtype)


def assert_reduced(result, wire, inputs, op, path):
    """Check the bits of rank order. In a ring, each slice's sum starts at some rank."""
    is_ring, right = path == "ring", np.zeros(result.shape, bool)
    for first in range(len(inputs) if is_ring else 1):
        expected = reduce(wire, inputs[first:] + inputs[:first], op, rounds_every_hop=is_ring)
        right |= reference.same_bits(result, expected)
    assert right.all(), f"{np.count_nonzero(~right)} of {right.size} are wrong, as {wire} by {path}"


def error_bound(wire, ranks, path):
    """The relative error that the sum of a thousand or more normal values stays below.

    A rounding's variance grows with the number of inputs in what it rounds. All paths round the
    inputs and the result, and a ring also its partial sums of 2 to R - 1 inputs.
    """
    partial_sums = sum(range(2, ranks)) if path == "ring" else 0
    return _RELATIVE_ERRORS[wire] * math.sqrt(1 + partial_sums / (2 * ranks))


def relative_error(result, inputs, op="sum"):
    exact = reference.reduce_in_order([each.astype(np.float64) for each in inputs], op)
    return np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)
