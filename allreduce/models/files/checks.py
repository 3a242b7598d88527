"""What must hold of a config and its tensors, whichever kind of file they come from."""

from collections.abc import Mapping
from pathlib import Path

from allreduce.errors import ModelError
from allreduce.models.checkpoint import Config
from allreduce.models.files.settings import quoted
from allreduce.models.files.stored import DTYPES, FLOATS, StoredTensor

Shapes = Mapping[str, tuple[int, int]]

_LARGEST_HEAD = 512  # That `ops.attention` takes.


def check_config(path: Path, config: Config) -> None:
    if config.heads % config.kv_heads:
        raise ModelError(
            f"{path}: {config.heads} heads are not a multiple of {config.kv_heads} KV heads"
        )
    if config.head_dim % 2 or config.head_dim > _LARGEST_HEAD:
        raise ModelError(
            f"{path}: the size of a head must be even and at most {_LARGEST_HEAD}, "
            f"not {config.head_dim}"
        )
    if config.rope_base < 1:
        raise ModelError(f"{path}: the RoPE base must be at least 1, not {config.rope_base}")


def check_layers(path: Path, config: Config, found: Mapping[str, StoredTensor]) -> None:
    """Call it before the config lists its tensors, which takes time for each layer."""
    if config.layers > len(found):
        raise ModelError(f"{path}: {len(found)} tensors are too few for {config.layers} layers")


def add_shard(found: dict[str, StoredTensor], shard: Mapping[str, StoredTensor]) -> None:
    for name, tensor in shard.items():
        if name in found:
            other = found[name].path.name
            raise ModelError(f"{tensor.path}: tensor {quoted(name)} is also in {other}")
        found[name] = tensor


def check_tensors(
    path: Path, found: Mapping[str, StoredTensor], required: Shapes, optional: Shapes
) -> None:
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
    supported = FLOATS.values() if is_vector else DTYPES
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
