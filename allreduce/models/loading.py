"""From a checkpoint to a rank's decoder."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

from allreduce.comm.communicator import Communicator
from allreduce.dtypes import ITEMSIZES
from allreduce.errors import ModelError, name_ranks
from allreduce.models.all_or_none import all_or_none, require_same
from allreduce.models.checkpoint import Checkpoint, Progress
from allreduce.models.decoder import Decoder, cache_shape
from allreduce.models.llama import Cache, Llama
from allreduce.models.places import place_for
from allreduce.models.weights import Loader
from allreduce.ops.settings import at_least, float_dtype, one_of, or_none, read_each
from allreduce.pipeline import Pipeline
from allreduce.quant import FORMATS, QUANTIZABLE

USUAL_CONTEXT = 4096
_SAMPLED_VALUES = 16


def _writable_format(name: Any) -> str:
    return one_of(*QUANTIZABLE)(name.lower() if isinstance(name, str) else name)


_CHECKS = {
    "quant": or_none(_writable_format),
    "dtype": or_none(float_dtype),
    "context": or_none(at_least(1)),
}


@dataclass(frozen=True)
class Loading:
    """How a model is to be loaded."""

    quant: str | None
    dtype: str
    context: int

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, on_gpu: bool, quant: Any, dtype: Any, context: Any
    ) -> "Loading":
        """Check what the caller has asked for, and choose the rest."""
        quant, dtype, context = read_each(_CHECKS, (quant, dtype, context))
        stored = checkpoint.tensors["blk.0.attn_q.weight"].dtype
        if not on_gpu:
            usual = "float32"  # NumPy would widen any other for each product.
        elif stored in ("float16", "bfloat16") or (stored == "float32" and not quant):
            usual = stored
        else:
            usual = "float16"
        return cls(quant, dtype or usual, context or usual_context(checkpoint))


def usual_context(checkpoint: Checkpoint) -> int:
    return min(checkpoint.config.context, USUAL_CONTEXT)


def load_decoder(
    checkpoint: Checkpoint, pipe: Pipeline, loading: Loading, progress: Progress | None = None
) -> Decoder:
    """Collective."""
    fingerprint = all_or_none(pipe, lambda: _fingerprint(checkpoint))
    require_same(pipe, (fingerprint, loading), "load different models, or differently")
    return all_or_none(
        pipe, lambda: _load(checkpoint, pipe, loading, progress or (lambda *_: None))
    )


def _fingerprint(checkpoint: Checkpoint) -> object:
    """Each tensor's first values tell a model from a fine-tuned one, wherever the files lie."""
    tensors = {}
    for name, tensor in sorted(checkpoint.tensors.items()):
        count = FORMATS[tensor.dtype].values if tensor.dtype in FORMATS else _SAMPLED_VALUES
        first = tensor.read(range(1), range(min(count, tensor.shape[1])))
        tensors[name] = tensor.dtype, zlib.crc32(first.tobytes())
    return checkpoint.config, tensors


def _ranks_on_own_device(pipe: Pipeline) -> list[int]:
    comm = Communicator.of(pipe)
    comm.require_open()
    topology = comm.topology
    own = topology.members[pipe.rank].gpu
    return [rank for rank in topology.neighbours_of(pipe.rank) if topology.members[rank].gpu == own]


def _load(checkpoint: Checkpoint, pipe: Pipeline, loading: Loading, progress: Progress) -> Decoder:
    if not callable(progress):
        raise TypeError(f"progress must be a function, not {type(progress).__name__}")
    config, place = checkpoint.config, place_for(pipe.device)
    loaders = {
        rank: Loader(checkpoint, loading.dtype, loading.quant, rank, pipe.size)
        for rank in _ranks_on_own_device(pipe)
    }
    shapes = {rank: cache_shape(config, loaders[rank].share, loading.context) for rank in loaders}
    weight_bytes = sum(each.nbytes for each in loaders.values())
    cache_bytes = 2 * sum(map(math.prod, shapes.values())) * ITEMSIZES[loading.dtype]
    shortage = ModelError(
        f"{checkpoint.name} does not fit in memory: the device of {name_ranks(loaders)} needs "
        f"{weight_bytes >> 20:,} MiB for weights and {cache_bytes >> 20:,} MiB for the cache; "
        "use more devices, a smaller context, or quantised weights"
    )
    loader, shape = loaders[pipe.rank], shapes[pipe.rank]
    with place.current():
        if weight_bytes + cache_bytes > place.total_bytes():
            raise shortage
        try:
            cache = Cache(*(place.zeros(shape, loading.dtype) for _ in Cache._fields))
            weights = loader.load(place, progress)
        except MemoryError as error:
            raise shortage from error
        llama = Llama(config, weights, place.upload(config.rope_frequencies()), pipe)
        place.finish()
    return Decoder(llama, config, loader.share, cache, pipe, place)
