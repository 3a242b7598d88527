"""What the readers of both formats share: opening a file, its settings, its tensors, and checks.

A model's files are not trusted. Whatever is wrong with one is a `ModelError` of one line that
names it.
"""

import contextlib
import json
import math
import os
import reprlib
import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from allreduce.arrays import HostArray
from allreduce.dtypes import ITEMSIZES, numpy_dtype
from allreduce.errors import ModelError
from allreduce.models.checkpoint import ModelConfig, TensorShapes
from allreduce.quant import FORMATS

_LFS_POINTER = b"version https://git-lfs"

_MAX_JSON_BYTES = 64 << 20  # The largest tokenizer.json in use has half of that.

MIN_NUMBER, MAX_NUMBER = 1e-30, 1e30  # Such a number and its inverse fit a float32.

_short = reprlib.Repr()
_short.maxstring, _short.maxlevel = 80, 1
quoted = _short.repr  # Keeps what a file says to one short line.

# A tag is a file's name for a type. GGUF and safetensors agree on these.
FLOAT_DTYPES_BY_TAG = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
READABLE_DTYPES = (*FLOAT_DTYPES_BY_TAG.values(), *FORMATS)

_MAX_HEAD_DIM = 512  # That `ops.attention` takes.


@contextlib.contextmanager
def open_regular(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file for reading. An `OSError`, also in the body, becomes a `ModelError`."""
    try:
        # Before it is opened, since opening a FIFO would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path}: not a regular file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ModelError(f"{path}: {(error.strerror or str(error)).lower()}") from error


def check_downloaded(path: Path, file: BinaryIO) -> None:
    """Raise if the file is a stub that an unfinished download has left."""
    start = os.pread(file.fileno(), len(_LFS_POINTER), 0)
    if not start:
        raise ModelError(f"{path}: the file is empty")
    if start == _LFS_POINTER:
        raise ModelError(f"{path}: a Git LFS pointer, not the file itself; run 'git lfs pull'")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file."""
    with open_regular(path) as file:
        check_downloaded(path, file)
        if os.fstat(file.fileno()).st_size > _MAX_JSON_BYTES:
            raise ModelError(
                f"{path}: over {_MAX_JSON_BYTES >> 20} MiB, too large for a model's JSON"
            )
        text = file.read()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path}: not a JSON object")
    return content


@dataclass(frozen=True)
class FileSettings:
    """The keys of a config.json or of GGUF metadata, each checked as it is read.

    A key that is absent or null has its default, and without a default it is an error.
    """

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # Goes before a key in messages.

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        value: int = self._get(key, default, "a positive integer", int)
        if not 0 < value < 1 << 31:
            raise self.error(key, "not a positive integer of 31 bits", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, "a number", int, float)
        if not MIN_NUMBER <= value <= MAX_NUMBER:
            raise self.error(key, f"not a number from {MIN_NUMBER} to {MAX_NUMBER}", value)
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self._get(key, False, "true or false", bool))

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value: str = self._get(key, default, "a string", str)
        if value not in supported:
            raise self.error(key, f"which is not supported (only {', '.join(supported)})", value)
        return value

    def section(self, key: str) -> "FileSettings":
        return FileSettings(
            self.path, self._get(key, {}, "an object", dict), f"{self.prefix}{key}."
        )

    def reject(self, key: str, feature: str, *, unless: object = None) -> None:
        """Raise if the key asks for a feature that we lack, and so would give wrong results."""
        if key in self and self.values[key] != unless:
            raise self.error(key, f"but there is no support for {feature}", self.values[key])

    def error(self, key: str, problem: str, value: object) -> ModelError:
        return ModelError(f"{self.path}: {self.prefix}{key} is {quoted(value)}, {problem}")

    def _get(self, key: str, default: object, description: str, *types: type) -> Any:
        value = self.values[key] if key in self else default
        if value is None:
            raise ModelError(f"{self.path}: {self.prefix}{key} is missing")
        if type(value) not in types:  # Not `isinstance`, for which True is an integer.
            raise self.error(key, f"not {description}", value)
        return value


@dataclass(frozen=True)
class StoredTensor:
    """A `Tensor` that lies in a file. Its dtype may be any, until `check_tensors` has passed it."""

    path: Path
    offset: int
    dtype: str
    axes: tuple[int, ...]  # Its extents, the slowest first.

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.axes[:-1]), math.prod(self.axes[-1:])

    def read(self, rows: range, columns: range) -> HostArray:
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
                self._read_exactly(run.data, file.fileno(), start + index * stride)
        return data if self.dtype in FORMATS else data.view(numpy_dtype(self.dtype))

    def _read_exactly(self, buffer: memoryview, descriptor: int, offset: int) -> None:
        while buffer.nbytes:  # Linux reads at most 2 GiB a call.
            count = os.preadv(descriptor, [buffer], offset)
            if not count:
                raise ModelError(f"{self.path}: the file was cut short after it was opened")
            buffer, offset = buffer[count:], offset + count


def dtype_of_tag(tag: str) -> str:
    """Return our name for a type in a file: "float16" for "F16", and "q4_0" for "Q4_0"."""
    return FLOAT_DTYPES_BY_TAG.get(tag, tag.lower())


def bytes_of(dtype: str, values: int) -> int:
    """Return the size of so many values of a dtype or a block format."""
    if dtype not in FORMATS:
        return values * ITEMSIZES[dtype]
    block = FORMATS[dtype]
    if values % block.values:
        raise ValueError(f"{values} values are not whole {dtype} blocks of {block.values}")
    return values // block.values * block.nbytes


def merge_tensors(found: dict[str, StoredTensor], more: Mapping[str, StoredTensor]) -> None:
    """Add the tensors of one more file of a model to those found so far."""
    for name, tensor in more.items():
        if name in found:
            other = found[name].path.name
            raise ModelError(f"{tensor.path}: tensor {quoted(name)} is also in {other}")
        found[name] = tensor


def check_config(path: Path, config: ModelConfig) -> None:
    """Raise if the ops cannot run a model of this config."""
    if config.heads % config.kv_heads:
        raise ModelError(
            f"{path}: {config.heads} heads are not a multiple of {config.kv_heads} KV heads"
        )
    if config.head_dim % 2 or config.head_dim > _MAX_HEAD_DIM:
        raise ModelError(
            f"{path}: the size of a head must be even and at most {_MAX_HEAD_DIM}, "
            f"not {config.head_dim}"
        )
    if config.rope_base < 1:
        raise ModelError(f"{path}: the RoPE base must be at least 1, not {config.rope_base}")


def check_layers(path: Path, config: ModelConfig, found: Mapping[str, StoredTensor]) -> None:
    """Raise if there are fewer tensors than layers.

    Call it before the config lists its tensors, which a damaged count would keep busy for hours.
    """
    if config.layers > len(found):
        raise ModelError(f"{path}: {len(found)} tensors are too few for {config.layers} layers")


def check_tensors(
    path: Path, found: Mapping[str, StoredTensor], required: TensorShapes, optional: TensorShapes
) -> None:
    """Raise unless the tensors have the expected names and shapes, and readable types."""
    allowed = {**required, **optional}
    for name, tensor in found.items():
        if name not in allowed:
            raise ModelError(f"{tensor.path}: tensor {quoted(name)} has no place in this model")
        _check_tensor(name, tensor, allowed[name])
    for name in required:
        if name not in found:
            raise ModelError(f"{path}: tensor {quoted(name)} is missing")


def _check_tensor(name: str, tensor: StoredTensor, shape: tuple[int, int]) -> None:
    is_vector = shape[0] == 1
    supported = FLOAT_DTYPES_BY_TAG.values() if is_vector else READABLE_DTYPES
    if tensor.dtype not in supported:
        raise ModelError(
            f"{tensor.path}: tensor {quoted(name)} has the type {tensor.dtype}, "
            f"which is not supported (only {', '.join(supported)})"
        )
    if tensor.shape != shape:
        raise ModelError(
            f"{tensor.path}: tensor {quoted(name)} has the shape {quoted(list(tensor.axes))}, "
            f"but the config implies {list(shape[1:] if is_vector else shape)}"
        )
