"""Writes a checkpoint as one GGUF file, which llama.cpp can load too."""

import contextlib
import math
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from allreduce.arrays import HostArray
from allreduce.errors import ModelError
from allreduce.models.checkpoint import Checkpoint, ModelConfig, Progress, Tensor
from allreduce.models.extras import require
from allreduce.models.files.gguf_reader import ROPE_DIVISORS, ROPE_PAIRINGS
from allreduce.models.files.reading import FLOAT_DTYPES_BY_TAG, bytes_of

_Writer: TypeAlias = Any  # A `gguf.GGUFWriter`. That package is optional.

_CHUNK_BYTES = 16 << 20  # Of a tensor, in memory at a time.
_TAGS = {dtype: name for name, dtype in FLOAT_DTYPES_BY_TAG.items()}
_FILE_TYPES = {  # Those that are not MOSTLY_ and the name of the tensors' type.
    "F32": "ALL_F32",
    "MXFP4": "MOSTLY_MXFP4_MOE",
    "Q4_K": "MOSTLY_Q4_K_M",
    "Q5_K": "MOSTLY_Q5_K_M",
}


@dataclass(frozen=True)
class _Vector:
    """A `Tensor` of one row, in float32, the only type in which llama.cpp takes a vector."""

    values: HostArray | tuple[float, ...]
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.values)

    def read(self, rows: range, columns: range) -> HostArray:
        return np.array([self.values], np.float32)[np.ix_(rows, columns)]


def write_gguf(
    checkpoint: Checkpoint,
    path: str | os.PathLike[str],
    progress: Progress | None = None,
) -> None:
    """Write a checkpoint a chunk at a time. A failed write leaves an existing file as it was."""
    config = checkpoint.config
    if config.rope_pairing != ROPE_PAIRINGS[config.architecture]:
        raise ValueError(
            f"in GGUF a {config.architecture} model has the rope_pairing "
            f"'{ROPE_PAIRINGS[config.architecture]}', not '{config.rope_pairing}'"
        )
    tensors = {name: _as_written(tensor) for name, tensor in checkpoint.tensors.items()}
    writer = require("gguf").GGUFWriter(None, config.architecture)
    _add_config(writer, config)
    if len(set(config.rope_divisors)) == 1:  # The only scaling that llama.cpp has for a Qwen.
        writer.add_rope_scaling_type(require("gguf").RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_divisors[0])
    elif config.rope_divisors:
        tensors[ROPE_DIVISORS] = _Vector(config.rope_divisors)
    _add_tokenizer(writer, checkpoint.text if isinstance(checkpoint.text, Mapping) else {})
    _add_tensors(writer, tensors)

    done, total = 0, sum(bytes_of(each.dtype, math.prod(each.shape)) for each in tensors.values())
    with _replacing(Path(path)) as temporary, contextlib.closing(writer):
        writer.write_header_to_file(temporary)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        (file,) = writer.fout  # The writer's own method wants a whole tensor at once.
        for tensor in tensors.values():
            writer.write_padding(file, file.tell())
            for chunk in _chunks(tensor):
                file.write(chunk)
                done += chunk.nbytes
                if progress:
                    progress(done, total)
        writer.write_padding(file, file.tell())


def _as_written(tensor: Tensor) -> Tensor:
    rows, columns = tensor.shape
    if rows == 1 and tensor.dtype in ("float16", "bfloat16"):
        return _Vector(tensor.read(range(1), range(columns))[0])
    return tensor


def _add_config(writer: _Writer, config: ModelConfig) -> None:
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.feed_forward)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.context)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(config.rope_base)


def _add_tokenizer(writer: _Writer, metadata: Mapping[str, Any]) -> None:
    types = require("gguf").GGUFValueType
    copied = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    for key, value in ({"tokenizer.ggml.model": "none"} | copied).items():
        if value != []:  # The writer rejects an empty list.
            # llama.cpp insists that a token's id is unsigned.
            kind = types.UINT32 if type(value) is int and value >= 0 else types.get_type(value)
            writer.add_key_value(key, value, kind)


def _add_tensors(writer: _Writer, tensors: Mapping[str, Tensor]) -> None:
    gguf = require("gguf")
    values_by_type: Counter[str] = Counter()
    for name, tensor in tensors.items():
        rows, columns = tensor.shape
        kind = _TAGS.get(tensor.dtype, tensor.dtype.upper())
        axes = (columns,) if rows == 1 else (rows, columns)
        nbytes = rows * bytes_of(tensor.dtype, columns)
        writer.add_tensor_info(name, axes, None, nbytes, gguf.GGMLQuantizationType[kind])
        values_by_type[kind] += rows * columns
    ((commonest, _),) = values_by_type.most_common(1)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _chunks(tensor: Tensor) -> Iterator[HostArray]:
    rows, columns = tensor.shape
    step = math.ceil(_CHUNK_BYTES / bytes_of(tensor.dtype, columns))
    for start in range(0, rows, step):
        chunk = tensor.read(range(start, min(start + step, rows)), range(columns))
        yield np.ascontiguousarray(chunk).view(np.uint8)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the body succeeds."""
    if path.exists() and not path.is_file():
        raise ModelError(f"{path}: cannot be written: not a regular file")
    temporary = path.with_name(f".{uuid.uuid4().hex}.gguf.part")
    try:
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"{path}: cannot be written: {str(error.strerror).lower()}") from error
