"""Parses the header of one GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` takes seconds over a large vocabulary, and believes every count that it reads.
"""

import dataclasses
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from allreduce.errors import ModelError
from allreduce.models.extras import require
from allreduce.models.files.settings import Settings, quoted
from allreduce.models.files.stored import DTYPES, StoredTensor, bytes_of, dtype_named
from allreduce.models.regular_file import check_downloaded, open_regular

# The types of a value, by their numbers in the file. Numbers have their codes in `struct`.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9

# A large file has room for a damaged count that memory has not. Real headers are 10 times smaller.
_MAX_BYTES, _MAX_ITEMS = 128 << 20, 1 << 22
_MAX_AXES = 4


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    with open_regular(path) as file:
        check_downloaded(path, file)
        return _Parser(path, file).header()


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size
        self._position = 0

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._count(), self._count()
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name("key", metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, StoredTensor] = {}
        types = {each.value: each.name for each in require("gguf").GGMLQuantizationType}
        for _ in range(tensor_count):
            name = self._new_name("tensor", tensors)
            tensors[name] = self._tensor(name, types)
        alignment = Settings(self._path, metadata).size("general.alignment", 32)
        return Header(metadata, self._place(tensors, alignment))

    def _check_version(self) -> None:
        if self._size < 4 or self._bytes(4) != b"GGUF":
            raise self._error("not a GGUF file; a model is one, or a folder with safetensors")
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise self._error("a big-endian GGUF file, which is not supported")
        if version not in (2, 3):
            raise self._error(f"GGUF version {version} is not supported (only 2, 3)")

    def _new_name(self, kind: str, known: dict[str, Any]) -> str:
        name = self._string()
        if name in known:
            raise self._error(f"{kind} {quoted(name)} appears twice")
        return name

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        if kind != _ARRAY:
            return self._items(key, kind, 1)[0]
        kind = self._number("I")
        return self._items(key, kind, self._count())

    def _items(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:  # llama.cpp refuses arrays of arrays too.
            raise self._error(f"key {quoted(key)} has values of the unsupported type {kind}")
        return list(self._numbers(_NUMBERS[kind], count))

    def _tensor(self, name: str, types: dict[int, str]) -> StoredTensor:
        axis_count = self._number("I")
        if axis_count > _MAX_AXES:
            raise self._error(f"tensor {quoted(name)} claims {axis_count} axes")
        axes = self._numbers("Q", axis_count)[::-1]
        kind, offset = self._number("I"), self._number("Q")
        return StoredTensor(self._path, offset, dtype_named(types.get(kind, str(kind))), axes)

    def _place(self, tensors: dict[str, StoredTensor], alignment: int) -> dict[str, StoredTensor]:
        """Count the offsets from the file's start, and check that each tensor has its own bytes."""
        start = self._position + -self._position % alignment
        end = 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset < end or tensor.offset % alignment:
                raise self._error(f"tensor {quoted(name)} overlaps another, or is misaligned")
            end = tensor.offset + self._nbytes(name, tensor)
            if start + end > self._size:
                raise self._error(
                    f"the file is cut short: it has {self._size} bytes, "
                    f"but tensor {quoted(name)} ends at {start + end}"
                )
        return {
            name: dataclasses.replace(tensor, offset=start + tensor.offset)
            for name, tensor in tensors.items()
        }

    def _nbytes(self, name: str, tensor: StoredTensor) -> int:
        if tensor.dtype not in DTYPES:
            return 0  # Refused later, since an unsupported architecture is the more useful news.
        rows, columns = tensor.shape
        try:
            return rows * bytes_of(tensor.dtype, columns)
        except ValueError as error:
            raise self._error(f"in a row of tensor {quoted(name)}, {error}") from error

    def _count(self) -> int:
        count = self._number("Q")
        if count > min(self._size - self._position, _MAX_ITEMS):
            raise self._error(f"the file is cut short or damaged: its header claims {count} items")
        return count

    def _string(self) -> str:
        try:
            return self._bytes(int.from_bytes(self._bytes(8), "little")).decode()
        except UnicodeDecodeError as error:
            raise self._error(f"the string before byte {self._position} is not UTF-8") from error

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > _MAX_BYTES:
            raise self._error(f"the file is damaged: its header claims {self._position} bytes")
        data = self._file.read(count) if self._position <= self._size else b""
        if len(data) < count:
            raise self._error("the file is cut short or damaged: it ends within its header")
        return data

    def _error(self, cause: str) -> ModelError:
        return ModelError(f"{self._path}: {cause}")
