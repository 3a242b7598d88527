"""What a format is.

A *block* is a fixed number of values in a fixed number of bytes. It holds a small *code* for each
value, and scales that turn codes into values. A *group* is the part of a block that shares a scale.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Format:
    """Both functions take and return C-contiguous arrays, a row for each block.

    The caller silences NumPy's floating-point warnings. Where the scale is F16, no value of a
    block that held inf or NaN comes back finite; in the FP4 formats its bytes are unspecified.
    """

    name: str
    values: int  # In a block.
    nbytes: int  # Of a block.
    decode: Callable[[Bytes], Floats]
    encode: Callable[[Floats], Bytes] | None = None
