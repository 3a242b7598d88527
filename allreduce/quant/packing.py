"""Blocks as records, and codes of a few bits packed into bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from allreduce.quant.base import Bytes, Floats


def read_blocks(data: Bytes, layout: np.dtype[np.void]) -> NDArray[np.void]:
    """View each row of bytes as one record."""
    return data.reshape(-1).view(layout)


def write_blocks(layout: np.dtype[np.void], **fields: NDArray[Any]) -> Bytes:
    """Return a row of bytes for each record, with every field converted to its type."""
    blocks = np.empty(len(fields["codes"]), layout)
    for name, field in fields.items():
        blocks[name] = field
    return blocks.view(np.uint8).reshape(-1, layout.itemsize)


def unpack(packed: Bytes, bits: int) -> Bytes:
    """Widen the last axis to a code a byte: the lowest bits of all its bytes, then the next."""
    mask = np.uint8((1 << bits) - 1)
    return np.concatenate([(packed >> np.uint8(shift)) & mask for shift in range(0, 8, bits)], -1)


def pack_nibbles(codes: Bytes) -> Bytes:
    """Undo `unpack` for codes of four bits."""
    half = codes.shape[-1] // 2
    return codes[..., :half] | (codes[..., half:] << np.uint8(4))


def widen(field: NDArray[Any]) -> Floats:
    """Return a field as F32, with a new last axis along which it spreads over its codes."""
    return field.astype(np.float32)[..., None]


def reciprocal(scales: Floats) -> Floats:
    """Return what `widen` does for 1 / scale, or for 0 where the scale is 0.

    ggml multiplies by this, and dividing by the scale would round some codes the other way. Where
    it overflows, NaN gives every value the code 0, as ggml does on x86.
    """
    inverses = np.where(scales == 0, np.float32(0), np.float32(1) / scales)
    return widen(np.where(np.isinf(inverses), np.float32("nan"), inverses))
