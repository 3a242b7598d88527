"""Opens a GGUF model, in one file or split into several, and reads its config as llama.cpp does.

The header is parsed here because `gguf.GGUFReader` takes seconds over a large vocabulary, and
believes every count that it reads.
"""

import dataclasses
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from allreduce.errors import ModelError
from allreduce.models.checkpoint import EMBEDDING, Checkpoint, ModelConfig
from allreduce.models.extras import require
from allreduce.models.files.reading import (
    MAX_NUMBER,
    MIN_NUMBER,
    READABLE_DTYPES,
    FileSettings,
    StoredTensor,
    bytes_of,
    check_config,
    check_downloaded,
    check_layers,
    check_tensors,
    dtype_of_tag,
    merge_tensors,
    open_regular,
    quoted,
)

ROPE_DIVISORS = "rope_freqs.weight"  # The tensor that holds `Config.rope_divisors`.

_SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})\.gguf")

# The converter reorders the rows of a Llama's Q and K, so that neighbours rotate together.
ROPE_PAIRINGS = {"llama": "adjacent", "qwen2": "halves", "qwen3": "halves"}

# The types of metadata values, by their numbers in the file.
_STRUCT_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9

# A damaged count may fit in a large file, but not in memory. Real headers are 10 times smaller.
_MAX_HEADER_BYTES, _MAX_ITEMS = 128 << 20, 1 << 22
_MAX_AXES = 4


@dataclass(frozen=True)
class GgufHeader:
    """A GGUF file's metadata, and where its tensors lie."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def open_gguf(path: Path) -> Checkpoint:
    """Read and check a GGUF model's headers. If it is split, `path` may be any of its files."""
    header = _read_all_headers(path.absolute())
    tensors = header.tensors
    embedding_rows = tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else None
    config = _config_from(path, header.metadata, embedding_rows)
    check_layers(path, config, tensors)
    optional = config.optional_tensors() | {ROPE_DIVISORS: (1, config.head_dim // 2)}
    check_tensors(path, tensors, config.required_tensors(), optional)
    if ROPE_DIVISORS in tensors:
        config = _with_rope_divisors(config, tensors.pop(ROPE_DIVISORS))
    return Checkpoint(str(path), config, tensors, header.metadata)


def split_paths(path: Path) -> list[Path]:
    """Return all the files of a model, going by the name of one of them."""
    if not (match := _SPLIT_NAME.fullmatch(path.name)):
        return [path]
    stem, count = match["stem"], int(match["count"])
    return [path.with_name(f"{stem}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]


def _read_all_headers(path: Path) -> GgufHeader:
    """Return the first file's metadata, with the tensors of all files."""
    given = _read_header(path)
    if given.metadata.get("split.count", 0) in (0, 1):  # A merged file says 0.
        return given
    count, paths = FileSettings(path, given.metadata).size("split.count"), split_paths(path)
    if len(paths) != count or path not in paths:
        raise ModelError(f"{path}: one of {count} shards, but not named *-NNNNN-of-{count:05}.gguf")
    headers = [given if each == path else _read_header(each) for each in paths]
    tensors: dict[str, StoredTensor] = {}
    for index, header in enumerate(headers):
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (index, count):
            raise ModelError(f"{paths[index]}: its header is not that of the shard that it names")
        merge_tensors(tensors, header.tensors)
    metadata = headers[0].metadata
    promised = FileSettings(paths[0], metadata).size("split.tensors.count")
    if len(tensors) != promised:
        raise ModelError(f"{path}: the shards hold {len(tensors)} tensors, not {promised}")
    return GgufHeader(metadata, tensors)


def _config_from(
    path: Path, metadata: Mapping[str, Any], embedding_rows: int | None
) -> ModelConfig:
    architecture = FileSettings(path, metadata).choice("general.architecture", ROPE_PAIRINGS)
    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    settings = FileSettings(path, values, prefix)
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    config = ModelConfig(
        architecture=architecture,
        layers=settings.size("block_count"),
        hidden=hidden,
        feed_forward=settings.size("feed_forward_length"),
        heads=heads,
        kv_heads=settings.size("attention.head_count_kv", heads),
        head_dim=settings.size("attention.key_length", hidden // heads),
        vocabulary=settings.size("vocab_size", embedding_rows),
        context=settings.size("context_length"),
        eps=settings.number("attention.layer_norm_rms_epsilon"),
        rope_base=settings.number("rope.freq_base", 10000.0),
        rope_pairing=ROPE_PAIRINGS[architecture],
    )
    check_config(path, config)
    _reject_unsupported(settings, config)
    if (factor := _linear_rope_factor(settings)) == 1:
        return config
    return dataclasses.replace(config, rope_divisors=(factor,) * (config.head_dim // 2))


def _reject_unsupported(settings: FileSettings, config: ModelConfig) -> None:
    settings.reject("expert_count", "experts", unless=0)
    settings.reject("attention.causal", "attention to later tokens", unless=True)
    settings.reject("attention.sliding_window", "a sliding window", unless=0)
    settings.reject("attention.value_length", "values unlike keys in size", unless=config.head_dim)
    settings.reject("rope.dimension_count", "rotating part of a head", unless=config.head_dim)
    settings.reject("rope.scaling.attn_factor", "scaling what RoPE returns", unless=1)


def _linear_rope_factor(settings: FileSettings) -> float:
    kind = settings.choice("rope.scaling.type", ("none", "linear"), "linear")
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    if kind == "none" or settings.values.get(key) == 0:
        return 1.0
    return settings.number(key, 1.0)


def _with_rope_divisors(config: ModelConfig, tensor: StoredTensor) -> ModelConfig:
    """Return the config with the RoPE scaling that a tensor holds, as for Llama 3."""
    with np.errstate(invalid="ignore"):  # A NaN is reported below.
        stored = tensor.read(range(1), range(tensor.shape[1]))[0].astype(np.float64)
        divisors = stored * (config.rope_divisors or 1)
    if not all(MIN_NUMBER <= divisor <= MAX_NUMBER for divisor in divisors):
        raise ModelError(f"{tensor.path}: tensor '{ROPE_DIVISORS}' is not all positive and finite")
    return dataclasses.replace(config, rope_divisors=tuple(divisors.tolist()))


def _read_header(path: Path) -> GgufHeader:
    with open_regular(path) as file:
        check_downloaded(path, file)
        return _HeaderParser(path, file).header()


class _HeaderParser:
    """Parses the header of one GGUF file, and checks every count and offset against its size."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size
        self._position = 0

    def header(self) -> GgufHeader:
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
        alignment = FileSettings(self._path, metadata).size("general.alignment", 32)
        return GgufHeader(metadata, self._locate(tensors, alignment))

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
        if kind not in _STRUCT_CODES:  # llama.cpp refuses arrays of arrays too.
            raise self._error(f"key {quoted(key)} has values of the unsupported type {kind}")
        return list(self._numbers(_STRUCT_CODES[kind], count))

    def _tensor(self, name: str, types: dict[int, str]) -> StoredTensor:
        axis_count = self._number("I")
        if axis_count > _MAX_AXES:
            raise self._error(f"tensor {quoted(name)} claims {axis_count} axes")
        axes = self._numbers("Q", axis_count)[::-1]
        kind, offset = self._number("I"), self._number("Q")
        return StoredTensor(self._path, offset, dtype_of_tag(types.get(kind, str(kind))), axes)

    def _locate(self, tensors: dict[str, StoredTensor], alignment: int) -> dict[str, StoredTensor]:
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
        if tensor.dtype not in READABLE_DTYPES:
            return 0  # Rejected later, so that an unsupported architecture is reported first.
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
        if self._position > _MAX_HEADER_BYTES:
            raise self._error(f"the file is damaged: its header claims {self._position} bytes")
        data = self._file.read(count) if self._position <= self._size else b""
        if len(data) < count:
            raise self._error("the file is cut short or damaged: it ends within its header")
        return data

    def _error(self, cause: str) -> ModelError:
        return ModelError(f"{self._path}: {cause}")
