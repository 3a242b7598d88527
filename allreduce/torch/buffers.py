"""Gives FSDP2 and DDP buffers from the symmetric heap, on which collectives need no staging."""

import collections
from dataclasses import dataclass, field

import torch
from torch.nn.parallel import DistributedDataParallel

from allreduce.arrays import PYTORCH, Buffer
from allreduce.comm.communicator import Communicator
from allreduce.pipeline import Pipeline
from allreduce.torch.compat import runtime

# FSDP2 has two buffers of a size in use at once, and more if it is told to prefetch.
COLLECTIVE_REQUESTS = 4
_BUCKET_ALIGNMENT = 512  # That of PyTorch's allocator.


def has_heap(pipe: Pipeline, device: torch.device) -> bool:
    """Whether the ranks can address each other's memory on this device."""
    on_gpu = device.type == "cuda"
    is_own = device.index in (None, pipe.device) if on_gpu else device.type == "cpu"
    return is_own and Communicator.of(pipe).transports.heap_for(on_gpu) is not None


@dataclass
class _SizeClass:
    """The buffers of one size on one stream."""

    requests: int = 0
    storages: list[torch.UntypedStorage] = field(default_factory=list)


class BufferPool:
    """Lends buffers, and takes one back when its last tensor is gone.

    As with PyTorch's allocator, a buffer stays with one stream, which orders its uses. Ranks may
    differ in when they drop a tensor, but must agree on when the heap grows. So only the first few
    requests of a size are collective, and a later one that finds no buffer gets ordinary memory.
    """

    def __init__(self, pipe: Pipeline) -> None:
        self._pipe = pipe
        self._classes = collections.defaultdict[tuple[int, int | None], _SizeClass](_SizeClass)

    def allocate(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        tensor = torch.empty(0, dtype=dtype, device=device)
        is_fake = type(tensor) is not torch.Tensor
        # A graph would go on using what we lend to others.
        if is_fake or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return tensor.new_empty(count)
        nbytes = count * dtype.itemsize
        stream = PYTORCH.current_stream(tensor.get_device()) if tensor.is_cuda else None
        size_class = self._classes[nbytes, stream]
        size_class.requests += 1
        storage = next(filter(runtime.has_no_tensor, size_class.storages), None)
        if size_class.requests <= COLLECTIVE_REQUESTS and self._pipe.allreduce(
            storage is None, "or"
        ):
            storage = self._pipe.empty(nbytes, "uint8", like=tensor).untyped_storage()
            size_class.storages.append(storage)
        return tensor.new_empty(count) if storage is None else tensor.set_(storage, 0, [count])

    def close(self) -> None:
        self._classes.clear()


class BucketArena:
    """One allocation for all the buckets of a DDP model, made when the first is asked for."""

    def __init__(self, pipe: Pipeline, model: DistributedDataParallel) -> None:
        parameters = _bucketed_parameters(model)
        self._pipe = pipe
        self._kinds = {(each.dtype, each.device) for each in parameters}
        self._nbytes = sum(_aligned(each.nbytes) for each in parameters)
        self._whole: torch.Tensor | None = None
        self._used = 0

    def allocate(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
        """Return a bucket, or None if this is some other tensor. The first call is collective."""
        if (dtype, device) not in self._kinds:
            return None
        if not 0 < (nbytes := count * dtype.itemsize) <= self._nbytes - self._used:
            return None
        if self._whole is None:
            torch.cuda.empty_cache()  # The old buckets are there.
            like = torch.empty(0, device=device)
            self._whole = self._pipe.empty(self._nbytes, "uint8", like=like)
        address, gpu = self._whole.data_ptr() + self._used, device.index
        self._used += _aligned(nbytes)
        # It needs a storage of its own, since DDP counts offsets from that one's start.
        bucket = PYTORCH.wrap(Buffer(address, nbytes, gpu, self._whole), (nbytes,), "uint8")
        return bucket.view(dtype)


def _bucketed_parameters(model: DistributedDataParallel) -> list[torch.Tensor]:
    tables = torch.nn.Embedding, torch.nn.EmbeddingBag
    sparse = {each.weight for each in model.modules() if isinstance(each, tables) and each.sparse}
    return [
        parameter
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad
        and parameter not in sparse
        and name not in model.parameters_to_ignore
    ]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _BUCKET_ALIGNMENT) * _BUCKET_ALIGNMENT
