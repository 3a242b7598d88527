"""The memory in which batches run: filled with one copy, and verified with one comparison."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from allreduce.arrays import library_of
from allreduce.bench.context import BenchContext
from allreduce.diagnostics.soak.batch import Placed
from allreduce.diagnostics.soak.calls import ALIGNMENT
from allreduce.diagnostics.soak.image import Image, Mistake
from allreduce.diagnostics.soak.tapes import Tapes
from allreduce.dtypes import numpy_dtype


class Arena:
    """It holds the arrays of this process's ranks. It uses no kernel of CuPy's, only copies."""

    def __init__(
        self, context: BenchContext, tapes: Tapes, room: int, symmetric: bool = False
    ) -> None:
        """Collective. `symmetric`: the memory comes from `pipe.empty`."""
        self.symmetric = symmetric
        self._context = context
        self._memory = [
            _aligned(each, room) for each in context.allocate(room + ALIGNMENT, symmetric)
        ]
        self._views: dict[str, list[Any]] = {}
        self._images = [
            Image(tapes, rank.bootstrap.rank, context.size, room) for rank in context.ranks
        ]
        for memory, image in zip(self._memory, self._images, strict=True):
            self._upload(memory, image.bytes)  # Or it would look like a leak as it came into use.

    def fill(self, batch: Sequence[Placed], phases: Sequence[int]) -> None:
        end = batch[-1].end
        for memory, image in zip(self._memory, self._images, strict=True):
            image.write_inputs(batch, phases)
            self._upload(memory[:end], image.bytes[:end])
            image.write_results(batch, phases)

    def bind(self, placed: Placed) -> Callable[..., Any]:
        """Return the pipeline's method, with every argument but `stream` built in."""
        collective, path, dtype, op = placed.call.kind
        if dtype not in self._views:
            self._views[dtype] = [memory.view(numpy_dtype(dtype)) for memory in self._memory]
        by_rank: list[Any] = [
            [view[array] for array in placed.arrays] for view in self._views[dtype]
        ]
        if collective == "allreduce_many":
            by_rank = [[arrays] for arrays in by_rank]
        arguments = [*zip(*by_rank, strict=True)] if self._context.is_local else by_rank[0]
        if collective != "allgather":
            arguments.append(op or placed.call.root)
        return functools.partial(getattr(self._context.pipe, collective), *arguments, path=path)

    def find_mistakes(self, batch: Sequence[Placed]) -> list[Mistake]:
        """Once the pipeline is synchronized. Each rank has at most one for a call."""
        mistakes = []
        for memory, image in zip(self._memory, self._images, strict=True):
            mistakes += image.compare(batch, self._download(memory[: batch[-1].end]))
        return mistakes

    def _upload(self, target: Any, source: Any) -> None:
        if not self._context.on_gpu:
            target[...] = source
            return
        from cupy import cuda

        with target.device:
            stream = cuda.get_current_stream()
            target.set(source, stream)
            stream.synchronize()  # The source is about to change, and calls may take other streams.

    def _download(self, source: Any) -> Any:
        if not self._context.on_gpu:
            return source
        with source.device:
            return source.get()


def _aligned(memory: Any, nbytes: int) -> Any:
    address, _ = library_of(memory).inspect(memory)
    return memory[-address % ALIGNMENT :][:nbytes]
