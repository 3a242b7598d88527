"""The stand-in for a rank that has no array: its op's identity, at every index."""

from typing import Any

import numpy as np

from allreduce.arrays import ArrayInfo
from allreduce.devices.base import Device
from allreduce.dtypes import FLOATS, ITEMSIZES, OPS

_CELL_BYTES = 8
_CELLS = [(dtype, op) for dtype in ITEMSIZES for op in OPS]


class Identities:
    def __init__(self, device: Device) -> None:
        self._gpu = device.gpu
        table = b"".join(_identity(*cell).tobytes().ljust(_CELL_BYTES, b"\0") for cell in _CELLS)
        self._memory = device.allocate(len(table))
        self._memory.stop_exporting()
        device.write(self._memory.address, table)

    def stand_in(self, model: ArrayInfo, op: str) -> tuple[int, ArrayInfo]:
        """Return an address, and an array like `model` there. Kernels never write at stride 0."""
        address = self._memory.address + _CELLS.index((model.dtype, op)) * _CELL_BYTES
        return address, ArrayInfo(self._gpu, model.dtype, model.count, ((model.count, 0),), 0)


def _identity(dtype: str, op: str) -> Any:
    if dtype in FLOATS:
        # Not 0.0, which would turn a sum of -0.0 into 0.0.
        value = {"min": np.inf, "max": -np.inf}.get(op, -0.0)
    else:
        value = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min}.get(op, 0)
    if dtype == "bfloat16":  # The upper half of a float32.
        return np.array(np.float32(value).view(np.uint32) >> 16, np.uint16)
    return np.array(value, dtype)
