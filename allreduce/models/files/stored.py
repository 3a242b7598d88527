"""A tensor that lies in a file."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allreduce.dtypes import ITEMSIZES, numpy_dtype
from allreduce.errors import ModelError
from allreduce.models.regular_file import open_regular
from allreduce.quant import FORMATS

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # As both kinds of file say.
DTYPES = (*FLOATS.values(), *FORMATS)


def dtype_named(name_in_file: str) -> str:
    return FLOATS.get(name_in_file, name_in_file.lower())


def bytes_of(dtype: str, values: int) -> int:
    if dtype not in FORMATS:
        return values * ITEMSIZES[dtype]
    block = FORMATS[dtype]
    if values % block.values:
        raise ValueError(f"{values} values are not whole {dtype} blocks of {block.values}")
    return values // block.values * block.nbytes


@dataclass(frozen=True)
class StoredTensor:
    """As its file describes it: nothing says yet that the dtype is one of `DTYPES`."""

    path: Path
    offset: int
    dtype: str
    axes: tuple[int, ...]  # The slowest first.

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.axes[:-1]), math.prod(self.axes[-1:])

    def read(self, rows: range, columns: range) -> Any:
        for part, extent in zip((rows, columns), self.shape, strict=True):
            if part.step != 1 or not 0 <= part.start <= part.stop <= extent:
                raise ValueError(f"{rows} by {columns} is no part of a tensor of {self.shape}")
        stride = bytes_of(self.dtype, self.shape[1])
        start = self.offset + rows.start * stride + bytes_of(self.dtype, columns.start)
        data = np.empty((len(rows), bytes_of(self.dtype, len(columns))), np.uint8)
        runs = data.reshape(1, -1) if len(columns) == self.shape[1] else data
        # Not mapped: the pages would count as this rank's, and a shortened file would be SIGBUS.
        with open_regular(self.path) as file:
            for index, run in enumerate(runs):
                self._fill(run.data, file.fileno(), start + index * stride)
        return data if self.dtype in FORMATS else data.view(numpy_dtype(self.dtype))

    def _fill(self, buffer: memoryview, descriptor: int, offset: int) -> None:
        while buffer.nbytes:  # Linux reads at most 2 GiB a call.
            count = os.preadv(descriptor, [buffer], offset)
            if not count:
                raise ModelError(f"{self.path}: the file was cut short after it was opened")
            buffer, offset = buffer[count:], offset + count
