"""What a block format is, and how the formats pack their fields and codes into bytes.

A *block* is a fixed number of values in a fixed number of bytes. It holds a small *code* for each
value, and scales that turn codes into values. A *group* is the part of a block that shares a scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class BlockFormat:
    """A block format: its sizes, and its conversions in NumPy.

    Both functions take and return C-contiguous arrays, a row for each block. The caller silences
    NumPy's floating-point warnings. Where the scale is F16, no value of a block that held inf or
    NaN comes back finite; in the FP4 formats its bytes are unspecified.
    """

    name: str
    values: int  # In a block.
    nbytes: int  # Of a block.
    decode: Callable[[Bytes], Floats]
    encode: Callable[[Floats], Bytes] | None = None  # None if the format is only read.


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
