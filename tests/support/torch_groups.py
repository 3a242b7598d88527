"""What the tests of `allreduce.torch` use on a rank: process groups, made over MPI or a store."""

import contextlib
import functools
import itertools
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

import allreduce.torch
from support.ranks import world

_numbers = itertools.count()
premul = dist._make_nccl_premul_sum  # It takes a factor, and returns the `ReduceOp`.


@functools.cache
def _store():
    """One for all groups, so that each finds the keys of those before it, as after a restart."""
    folder = tempfile.TemporaryDirectory()
    return dist.FileStore(world().bcast(f"{folder.name}/store")), folder


@contextlib.contextmanager
def default_group(device, bootstrap="store", backend="allreduce", options=None, **keywords):
    """Yield this rank's torch device. `bootstrap` is "mpi", or "store" as under torchrun."""
    if device == "gpu":
        torch_device = torch.device("cuda", world().rank % torch.cuda.device_count())
        torch.cuda.set_device(torch_device)
    else:
        torch_device = torch.device("cpu")
    if "allreduce" in backend:
        keywords["pg_options"] = ({"device": "cpu"} if device == "cpu" else {}) | (options or {})
    if bootstrap == "store":
        store = _store()[0]
        if backend != "allreduce":  # PyTorch's own would trip over old keys.
            store = dist.PrefixStore(str(next(_numbers)), store)
        keywords |= {"store": store, "rank": world().rank, "world_size": world().size}
    keywords.setdefault("timeout", timedelta(seconds=60))
    dist.init_process_group(backend, **keywords)
    try:
        yield torch_device
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def in_group(function, device, *arguments, **keywords):
    with default_group(device, **keywords) as torch_device:
        return function(torch_device, *arguments)


def of_rank(rank, shape=(6,), dtype=torch.float32):
    """Small integers, whose sums are exact in every dtype."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 5, shape, generator=generator).to(dtype)


def of_all(shape=(6,), dtype=torch.float32):
    return [of_rank(rank, shape, dtype) for rank in range(dist.get_world_size())]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def finish(work):
    assert work is None or work.wait() is True


def calls_so_far():
    pipe = allreduce.torch.pipeline()
    pipe.synchronize()
    return pipe.stats().calls
