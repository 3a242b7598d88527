"""Loads a rank's shard of a checkpoint onto its device, and returns a `Decoder` for it.

A rank reads only its own shard, a chunk at a time, and converts or quantises it on the device.
"""

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from allreduce import ops
from allreduce.arrays import Array, round_up
from allreduce.comm.communicator import Communicator
from allreduce.dtypes import ITEMSIZES, DTypeLike, numpy_dtype
from allreduce.errors import ModelError, name_ranks
from allreduce.models.all_or_none import all_or_none, require_same
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, Checkpoint, ModelConfig, Progress, Tensor
from allreduce.models.decoder import Decoder
from allreduce.models.device import ModelDevice, open_device
from allreduce.models.files.reading import bytes_of
from allreduce.models.llama import KVCache, Llama, Weights
from allreduce.models.sharding import ModelShard, TensorShard, shard_model, shard_tensor
from allreduce.ops.settings import at_least, float_dtype, one_of, or_none, read_each
from allreduce.ops.view import Shape
from allreduce.pipeline import Pipeline
from allreduce.quant import FORMATS, QUANTIZABLE

MAX_DEFAULT_CONTEXT = 4096  # The most tokens that the cache holds by default.
_FINGERPRINT_VALUES = 16  # Of each tensor.
_CHUNK_VALUES = 4 << 20  # That are read and converted at once.
_ALIGNMENT = 256  # Of each weight, in bytes.


def _writable_format(name: object) -> str:
    return one_of(*QUANTIZABLE)(name.lower() if isinstance(name, str) else name)


_CHECKS = {
    "quant": or_none(_writable_format),
    "dtype": or_none(float_dtype),
    "context": or_none(at_least(1)),
}


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load`, checked, and with their defaults filled in."""

    quant: str | None
    dtype: str
    context: int

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        on_gpu: bool,
        quant: str | None,
        dtype: DTypeLike,
        context: int | None,
    ) -> "LoadOptions":
        """Check what the caller has asked for, and choose the rest."""
        quant, dtype, context = read_each(_CHECKS, (quant, dtype, context))
        stored = checkpoint.tensors["blk.0.attn_q.weight"].dtype
        if not on_gpu:
            default = "float32"  # NumPy would widen any other for each product.
        elif stored in ("float16", "bfloat16") or (stored == "float32" and not quant):
            default = stored
        else:
            default = "float16"
        return cls(quant, dtype or default, context or default_context(checkpoint))


def default_context(checkpoint: Checkpoint) -> int:
    """Return how many tokens the cache holds by default."""
    return min(checkpoint.config.context, MAX_DEFAULT_CONTEXT)


def load_decoder(
    checkpoint: Checkpoint, pipe: Pipeline, loading: LoadOptions, progress: Progress | None = None
) -> Decoder:
    """Collective. Check that all ranks load the same model alike, then load this rank's shard."""
    fingerprint = all_or_none(pipe, lambda: _fingerprint(checkpoint))
    require_same(pipe, (fingerprint, loading), "load different models, or differently")
    return all_or_none(
        pipe, lambda: _load(checkpoint, pipe, loading, progress or (lambda *_: None))
    )


def _load(
    checkpoint: Checkpoint, pipe: Pipeline, loading: LoadOptions, progress: Progress
) -> Decoder:
    if not callable(progress):
        raise TypeError(f"progress must be a function, not {type(progress).__name__}")
    config, device = checkpoint.config, open_device(pipe.device)
    loaders = {
        rank: WeightLoader(checkpoint, loading.dtype, loading.quant, rank, pipe.size)
        for rank in _ranks_on_own_device(pipe)
    }
    shapes = {rank: _cache_shape(config, loaders[rank].shard, loading.context) for rank in loaders}
    weight_bytes = sum(each.nbytes for each in loaders.values())
    cache_bytes = 2 * sum(map(math.prod, shapes.values())) * ITEMSIZES[loading.dtype]
    out_of_memory = ModelError(
        f"{checkpoint.name} does not fit in memory: the device of {name_ranks(loaders)} needs "
        f"{weight_bytes >> 20:,} MiB for weights and {cache_bytes >> 20:,} MiB for the cache; "
        "use more devices, a smaller context, or quantised weights"
    )
    loader, shape = loaders[pipe.rank], shapes[pipe.rank]
    with device.current():
        if weight_bytes + cache_bytes > device.total_bytes():
            raise out_of_memory
        try:
            cache = KVCache(*(device.zeros(shape, loading.dtype) for _ in KVCache._fields))
            weights = loader.load(device, progress)
        except MemoryError as error:
            raise out_of_memory from error
        llama = Llama(config, weights, device.upload(config.rope_frequencies()), pipe)
        device.synchronize()
    return Decoder(llama, config, loader.shard, cache, pipe, device)


def _fingerprint(checkpoint: Checkpoint) -> object:
    """Return what identifies a model: each tensor's first values tell it from a fine-tuned one."""
    tensors = {}
    for name, tensor in sorted(checkpoint.tensors.items()):
        count = FORMATS[tensor.dtype].values if tensor.dtype in FORMATS else _FINGERPRINT_VALUES
        first = tensor.read(range(1), range(min(count, tensor.shape[1])))
        tensors[name] = tensor.dtype, zlib.crc32(first.tobytes())
    return checkpoint.config, tensors


def _ranks_on_own_device(pipe: Pipeline) -> list[int]:
    """Return the ranks whose shards must fit in this rank's memory, itself among them."""
    comm = Communicator.of(pipe)
    comm.require_open()
    topology = comm.topology
    own = topology.members[pipe.rank].gpu
    return [rank for rank in topology.neighbours_of(pipe.rank) if topology.members[rank].gpu == own]


def _cache_shape(config: ModelConfig, shard: ModelShard, context: int) -> Shape:
    return config.layers, context, len(shard.kv_heads), config.head_dim


@dataclass(frozen=True)
class _Weight:
    """A shard of a tensor, and the dtype or block format that it has on the device."""

    tensor: Tensor
    shard: TensorShard
    dtype: str

    @property
    def padded_rows(self) -> int:
        return len(self.shard.rows) + self.shard.padding

    @property
    def row_bytes(self) -> int:
        return bytes_of(self.dtype, len(self.shard.columns))

    @property
    def nbytes(self) -> int:
        return self.padded_rows * self.row_bytes


class WeightLoader:
    """Lays out one rank's weights in a single allocation, of `nbytes`, and reads them into it."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str, quant: str | None, rank: int, ranks: int
    ) -> None:
        config, tensors = checkpoint.config, checkpoint.tensors
        stored = {name: tensor.dtype for name, tensor in tensors.items()}
        loaded = {name: _loaded_dtype(checkpoint, name, dtype, quant) for name in tensors}
        self.shard = shard_model(config, [*stored.items(), *loaded.items()], rank, ranks)
        self._weights = {
            name: _Weight(tensor, part, loaded[name])
            for name, tensor in tensors.items()
            if (part := shard_tensor(config, self.shard, name, tensor.shape))
        }
        sizes = (round_up(weight.nbytes, _ALIGNMENT) for weight in self._weights.values())
        *self._offsets, self.nbytes = itertools.accumulate(sizes, initial=0)

    def load(self, device: ModelDevice, progress: Progress) -> Weights:
        # One allocation, since the driver would round each of many up to 2 MiB.
        memory, arrays = device.zeros((self.nbytes,), "uint8"), {}
        for (name, weight), offset in zip(self._weights.items(), self._offsets, strict=True):
            shape = weight.padded_rows, weight.row_bytes
            data = memory[offset : offset + weight.nbytes].reshape(shape)
            for rows in _read_into(data, weight, device):
                progress(offset + rows * weight.row_bytes, self.nbytes)
            array = _view_as(data, weight.dtype)
            arrays[name] = array if _is_matrix(name) else array[0]
            if name == EMBEDDING and OUTPUT not in self._weights:  # They are tied.
                arrays[OUTPUT] = _view_as(data[:-1], weight.dtype)
        progress(self.nbytes, self.nbytes)
        return arrays


def _loaded_dtype(checkpoint: Checkpoint, name: str, dtype: str, quant: str | None) -> str:
    """Return a tensor's dtype or block format on the device.

    A matrix gets `quant`, or else keeps its own blocks, or else gets `dtype`. Norms are float32.
    """
    tensor = checkpoint.tensors[name]
    if not _is_matrix(name):
        return dtype if name.endswith(".bias") else "float32"
    if quant and tensor.shape[1] % FORMATS[quant].values:
        raise ModelError(
            f"{checkpoint.name} cannot be quantised to {quant}: the rows of {name} have "
            f"{tensor.shape[1]} values, which is no multiple of {FORMATS[quant].values}"
        )
    return quant or (tensor.dtype if tensor.dtype in FORMATS else dtype)


def _is_matrix(name: str) -> bool:
    return not name.endswith(("norm.weight", ".bias"))


def _view_as(data: Array, dtype: str) -> Array:
    """Return rows of bytes as an array of a dtype, or as `Quantized` blocks."""
    return ops.Quantized(data, dtype) if dtype in FORMATS else data.view(numpy_dtype(dtype))


def _read_into(data: Array, weight: _Weight, device: ModelDevice) -> Iterator[int]:
    """Read a weight into rows of bytes, chunk by chunk. Yield how many rows are done."""
    shard, stored = weight.shard, weight.tensor.dtype
    chunk_rows = max(1, _CHUNK_VALUES // max(1, len(shard.columns)))
    for start in range(0, len(shard.rows) if shard.columns else 0, chunk_rows):
        rows = shard.rows[start : start + chunk_rows]
        chunk = device.upload(weight.tensor.read(rows, shard.columns))
        chunk = ops.Quantized(chunk, stored) if stored in FORMATS else chunk
        target = _view_as(data[start : start + len(rows)], weight.dtype)
        if stored == weight.dtype:
            ops.copy(chunk, out=target)
        else:
            values = ops.dequantize(chunk) if stored in FORMATS else chunk
            convert = ops.quantize if weight.dtype in FORMATS else ops.cast
            convert(values, weight.dtype, out=target)
        yield start + len(rows)
