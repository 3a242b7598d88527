"""A team whose pipeline is that of PyTorch's default process group, and is called through it."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from allreduce.arrays import PYTORCH, Buffer, library_of
from allreduce.bench.context import BenchContext
from allreduce.bench.timers import Call, Clock, GpuClock
from allreduce.pipeline import Pipeline
from allreduce.torch import pipeline
from allreduce.torch.process_group import NAME


class TorchContext(BenchContext):
    def __init__(self, pipe: Pipeline) -> None:
        super().__init__(pipe)
        self.rank = pipe.rank
        self.device = torch.device("cuda", pipe.device) if self.on_gpu else torch.device("cpu")

    def bind(self, method: str, arguments: Sequence[Any], op: str, **keywords: Any) -> Call:
        assert method == "allreduce"
        assert not any(keywords.values()), "PyTorch's call has no wire or path"
        return self.bind_group(dist.group.WORLD, arguments[0], op)

    def bind_group(self, group: Any, array: Any, op: str) -> Call:
        """Return the plain, blocking `all_reduce` of a tensor that has the array's memory."""
        reduce_op = getattr(dist.ReduceOp, op.upper())
        return functools.partial(dist.all_reduce, self._tensor_over(array), reduce_op, group)

    @contextlib.contextmanager
    def clock(self) -> Iterator[Clock]:
        """Every backend orders a blocking call on PyTorch's current stream, so that is timed."""
        with super().clock() as clock, contextlib.ExitStack() as stack:
            if isinstance(clock, GpuClock):
                stream = torch.cuda.ExternalStream(clock.rank_streams[0].ptr, self.device)
                stack.enter_context(torch.cuda.stream(stream))
            yield clock

    def synchronize(self) -> None:
        """Wait for every stream of the device."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def _tensor_over(self, array: Any) -> Any:
        if not array.size:  # It may have no address.
            return torch.empty(0, dtype=getattr(torch, array.dtype.name), device=self.device)
        address, _ = library_of(array).inspect(array)
        buffer = Buffer(address, array.nbytes, self.device.index, array)
        return PYTORCH.wrap(buffer, array.shape, array.dtype.name)


@contextlib.contextmanager
def open_context(options: Mapping[str, Any]) -> Iterator[TorchContext]:
    """Collective. `options` are arguments of `Pipeline`."""
    dist.init_process_group(NAME, pg_options=options)
    with pipeline() as pipe:
        context = TorchContext(pipe)
        if context.on_gpu:
            torch.cuda.set_device(context.device)
        _share_cores(len(context.topology.neighbours_of(context.rank)))
        yield context
        # Not after an error: PyTorch's own backends could then wait for a rank that has gone.
        pipe.barrier()
        dist.destroy_process_group()


def _share_cores(ranks: int) -> None:
    """By default each of a node's ranks would start a thread for every core."""
    share = max(1, len(os.sched_getaffinity(0)) // ranks)
    torch.set_num_threads(min(share, torch.get_num_threads()))
