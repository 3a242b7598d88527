"""Opens a GGUF model, in one file or split into shards."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from allreduce.errors import ModelError
from allreduce.models.checkpoint import EMBEDDING, Checkpoint, Config
from allreduce.models.files.checks import add_shard, check_layers, check_tensors
from allreduce.models.files.gguf_config import config_from
from allreduce.models.files.gguf_header import Header, read_header
from allreduce.models.files.settings import LARGEST, SMALLEST, Settings
from allreduce.models.files.stored import StoredTensor

DIVISORS = "rope_freqs.weight"

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})\.gguf")


def open_gguf(path: Path) -> Checkpoint:
    header = _read_all_shards(path.absolute())
    tensors = header.tensors
    embedding_rows = tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else None
    config = config_from(path, header.metadata, embedding_rows)
    check_layers(path, config, tensors)
    optional = config.optional_tensors() | {DIVISORS: (1, config.head_dim // 2)}
    check_tensors(path, tensors, config.required_tensors(), optional)
    if DIVISORS in tensors:
        config = _with_divisors(config, tensors.pop(DIVISORS))
    return Checkpoint(str(path), config, tensors, header.metadata)


def shard_paths(path: Path) -> list[Path]:
    """Return all the files of a model, going by the name of one of them."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    stem, count = match["stem"], int(match["count"])
    return [path.with_name(f"{stem}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]


def _read_all_shards(path: Path) -> Header:
    given = read_header(path)
    if given.metadata.get("split.count", 0) in (0, 1):  # A merged file says 0.
        return given
    count, paths = Settings(path, given.metadata).size("split.count"), shard_paths(path)
    if len(paths) != count or path not in paths:
        raise ModelError(f"{path}: one of {count} shards, but not named *-NNNNN-of-{count:05}.gguf")
    shards = [given if each == path else read_header(each) for each in paths]
    tensors: dict[str, StoredTensor] = {}
    for index, shard in enumerate(shards):
        if (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (index, count):
            raise ModelError(f"{paths[index]}: its header is not that of the shard that it names")
        add_shard(tensors, shard.tensors)
    metadata = shards[0].metadata
    promised = Settings(paths[0], metadata).size("split.tensors.count")
    if len(tensors) != promised:
        raise ModelError(f"{path}: the shards hold {len(tensors)} tensors, not {promised}")
    return Header(metadata, tensors)


def _with_divisors(config: Config, tensor: StoredTensor) -> Config:
    with np.errstate(invalid="ignore"):  # A NaN is reported below.
        stored = tensor.read(range(1), range(tensor.shape[1]))[0].astype(np.float64)
        divisors = stored * (config.rope_divisors or 1)
    if not all(SMALLEST <= divisor <= LARGEST for divisor in divisors):
        raise ModelError(f"{tensor.path}: tensor '{DIVISORS}' is not all positive and finite")
    return dataclasses.replace(config, rope_divisors=tuple(divisors.tolist()))
