"""`Quantized`, an array in a block format, and how the CPU reads and writes one."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from allreduce._native import register_quantized
from allreduce.arrays import Array, HostArray, library_of
from allreduce.quant import FORMATS
from allreduce.tracing_state import Symbol

# An operand on the CPU: a NumPy array, a `Quantized` that holds one, or a float32 scalar.
HostOperand: TypeAlias = Any


def format_named(name: object) -> str:
    """Check a setting that names a block format."""
    if not isinstance(name, str):
        raise TypeError(f"must be a format's name, such as 'q4_0', not {name!r}")
    if name.lower() not in FORMATS:
        raise ValueError(f"must be one of {', '.join(FORMATS)}, not {name!r}")
    return name.lower()


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Values in a block format of GGUF.

    Args:
        data: A uint8 array of NumPy, CuPy or PyTorch, whose rows hold the blocks. It is not copied.
        format: The format's name, such as "q4_0".
    """

    data: Array
    format: str

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "format", format_named(self.format))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Quantized: format {error}") from None
        if not isinstance(self.data, Symbol):
            library_of(self.data)
        dtype, shape = str(self.data.dtype).removeprefix("torch."), list(self.data.shape)
        if dtype != "uint8":
            raise TypeError(f"Quantized: data must be uint8, not {dtype}{shape}")
        nbytes = FORMATS[self.format].nbytes
        if not shape or shape[-1] % nbytes:
            raise ValueError(
                f"Quantized: the rows of uint8{shape} are no multiple of {self.format}'s block, "
                f"which has {nbytes} bytes"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        block = FORMATS[self.format]
        return (*self.data.shape[:-1], self.data.shape[-1] // block.nbytes * block.values)

    def __repr__(self) -> str:
        return f"<Quantized {self.format}{list(self.shape)}>"


register_quantized(Quantized)


def values_of(array: HostOperand, index: Any = ...) -> HostArray:
    """Return a NumPy array, dense or quantised, as float32; or some of its rows."""
    if not isinstance(array, Quantized):
        return np.asarray(array[index], np.float32)
    block = FORMATS[array.format]
    data = np.ascontiguousarray(array.data[index])
    return block.decode(data.reshape(-1, block.nbytes)).reshape(*data.shape[:-1], array.shape[-1])


def store(array: HostOperand, values: HostArray, index: Any = ...) -> None:
    """Round or quantise values into a NumPy array, or into some of its rows."""
    if not isinstance(array, Quantized):
        array[index] = values
        return
    block = FORMATS[array.format]
    assert block.encode
    data = block.encode(np.ascontiguousarray(values, np.float32).reshape(-1, block.values))
    array.data[index] = data.reshape(*values.shape[:-1], array.data.shape[-1])
