"""The lossy wire formats in plain NumPy, from their description in the docs."""

import ml_dtypes
import numpy as np

from support import reference


def through(wire, values):
    """What float32 values become on the wire."""
    if wire == "bf16":
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)
    blocks = np.append(values, np.zeros(-values.size % 32, np.float32)).reshape(-1, 32)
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
        sent = [through(wire, each.astype(np.float32)) for each in inputs]
        return through(wire, reference.reduce_in_order(sent, op)).astype(inputs[0].dtype)


def relative_error(result, inputs, op="sum"):
    exact = reference.reduce_in_order([each.astype(np.float64) for each in inputs], op)
    return np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)
