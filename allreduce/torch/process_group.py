"""The process group: each of PyTorch's collectives as calls of a pipeline, or handed over."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce.comm.operands import CollectiveCall
from allreduce.dtypes import OPS
from allreduce.errors import AllreduceError
from allreduce.torch import callers
from allreduce.torch.arguments import Arguments, Tensors, in_full
from allreduce.torch.fallback import FallbackBackend
from allreduce.torch.runner import Call, Runner, Unpack
from allreduce.torch.tensors import as_bits, fill, joined, our_op
from allreduce.torch.untraced import untraced
from allreduce.torch.work import ENDED

NAME = "allreduce"

_c10d = torch._C._distributed_c10d
_ALLREDUCES = {op: CollectiveCall("allreduce", op) for op in OPS}
_ALLGATHER = CollectiveCall("allgather")


@untraced
class PipelineGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What it does not override, PyTorch dispatches to the handover's backends by itself."""

    # It is its own backend, and PyTorch asks these of one.
    supports_splitting = supports_shrinking = supports_time_estimate = False
    supports_coalescing = True

    def __init__(self, runner: Runner, fallback: FallbackBackend, store: Any, options: Any) -> None:
        super().__init__(runner.pipe.rank, runner.pipe.size)
        self.runner = runner
        self.pipeline_options = options
        self._fallback = fallback
        self._store = store
        self._checked = Arguments(self.rank(), self.size(), runner.refuse)
        fallback.register_with(self)

    def allreduce(self, tensors: Tensors, opts: Any = None, **short: Any) -> Any:
        opts = in_full(_c10d.AllreduceOptions, opts, "op", short)
        tensor = self._checked.only(tensors)
        if not (ours := our_op(opts.reduceOp, tensor)):
            return self._fallback.collective("allreduce", "allreduce", tensor, [tensor], opts)
        if not opts.asyncOp:
            self.runner.allreduce(tensor, _ALLREDUCES[ours])
            return ENDED
        work = self._run([(_ALLREDUCES[ours], (tensor,))], [tensor], opts)
        if tensor.numel() == 1 and callers.is_counting_joiners():
            # DDP keeps only the C++ half of this work, whose `wait` alone would never return.
            self._joiners_count = work
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        opts = opts or _c10d.AllreduceCoalescedOptions()
        tensors = self._checked.some(tensors)
        ours = [our_op(opts.reduceOp, tensor) for tensor in tensors]
        if ours[0] and all(ours):
            return self._run([(CollectiveCall("allreduce_many", ours[0]), tensors)], tensors, opts)
        method = "allreduce_coalesced"
        return self._fallback.collective("allreduce", method, tensors[0], tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any = None, **short: Any) -> Any:
        opts = in_full(_c10d.ReduceOptions, opts, "root", short)
        tensor = self._checked.only(tensors)
        if not (ours := our_op(opts.reduceOp, tensor)):
            return self._fallback.collective("reduce", "reduce", tensor, [tensor], opts)
        if not 0 <= opts.rootRank < self.size():
            self.runner.refuse(f"dst must be from 0 to {self.size() - 1}, not {opts.rootRank}")
        total = tensor if opts.rootRank == self.rank() else tensor.detach().clone()
        return self._run([(_ALLREDUCES[ours], (total,))], [tensor], opts)

    def broadcast(self, tensors: Tensors, opts: Any = None, **short: Any) -> Any:
        opts = in_full(_c10d.BroadcastOptions, opts, "root", short)
        tensor = self._checked.only(tensors)
        order = CollectiveCall("broadcast", root=opts.rootRank)
        return self._run([(order, (as_bits(tensor),))], [tensor], opts)

    def allgather(self, output_lists: Any, tensors: Tensors, opts: Any = None) -> Any:
        opts = opts or _c10d.AllgatherOptions()
        tensor = self._checked.only(tensors)
        outputs = self._checked.one_for_each_rank(output_lists, tensor, "output")
        if any(output.numel() != tensor.numel() for output in outputs):
            return self._fallback.collective(
                "allgather", "allgather", tensor, [outputs], [tensor], opts
            )
        whole = tensor.new_empty(self.size() * tensor.numel())
        calls = [(_ALLGATHER, (as_bits(tensor), as_bits(whole)))]
        return self._run(calls, outputs, opts, lambda: fill(outputs, whole))

    def allgather_coalesced(self, output_lists: Any, tensors: Tensors, *opts: Any) -> Any:
        first, method = self._checked.some(tensors)[0], "allgather_coalesced"
        return self._fallback.collective("allgather", method, first, output_lists, tensors, *opts)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Any:
        pairs = self._checked.pairs(outputs, tensors)
        calls = [(_ALLGATHER, (as_bits(tensor), as_bits(output))) for output, tensor in pairs]
        return self._run(calls, list(outputs), opts or _c10d.AllgatherOptions())

    def reduce_scatter(
        self, outputs: Tensors, input_lists: Any, opts: Any = None, **short: Any
    ) -> Any:
        opts = in_full(_c10d.ReduceScatterOptions, opts, "op", short)
        output = self._checked.only(outputs)
        tensors = self._checked.one_for_each_rank(input_lists, output, "input")
        if any(tensor.numel() != output.numel() for tensor in tensors):
            name = "reduce_scatter"
            return self._fallback.collective(name, name, output, [output], [tensors], opts)
        return self.reduce_scatter_single(output, joined(tensors), opts)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Any:
        opts = opts or _c10d.ReduceScatterOptions()
        calls: list[Call] = []
        work = None
        for output, tensor in self._checked.pairs(outputs, tensors):
            if ours := our_op(opts.reduceOp, tensor):
                calls.append((CollectiveCall("reduce_scatter", ours), (output, tensor)))
                continue
            method = "_reduce_scatter_base"
            work = self._fallback.collective("reduce_scatter", method, tensor, output, tensor, opts)
            if len(tensors) > 1:  # One work must stand for all.
                work.wait()
        return self._run(calls, list(outputs), opts) if calls else work

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None, **short: Any) -> Any:
        opts = in_full(_c10d.BarrierOptions, opts, "timeout", short)
        self._fallback.finish_collectives()
        return self.runner.barrier(opts.asyncOp, max(opts.timeout, timedelta(0)))

    def gather(self, output_lists: Any, tensors: Tensors, *opts: Any) -> Any:
        tensor = self._checked.only(tensors)
        return self._fallback.collective("gather", "gather", tensor, output_lists, tensors, *opts)

    def scatter(self, outputs: Tensors, input_lists: Any, *opts: Any) -> Any:
        output = self._checked.only(outputs)
        return self._fallback.collective("scatter", "scatter", output, outputs, input_lists, *opts)

    def alltoall(self, outputs: Tensors, tensors: Tensors, *opts: Any) -> Any:
        if not len(outputs) == len(tensors) == self.size():
            self.runner.refuse(
                f"both lists must have a tensor for each of {self.size()} ranks, "
                f"but there are {len(tensors)} inputs and {len(outputs)} outputs"
            )
        return self._fallback.exchange_lists(outputs, tensors, *opts)

    def all_to_all_single(self, output: Any, tensor: Any, *splits_and_opts: Any) -> Any:
        arguments = (output, tensor, *splits_and_opts)
        return self._fallback.collective("alltoall", "alltoall_base", tensor, *arguments)

    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._fallback.point_to_point("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._fallback.point_to_point("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._fallback.point_to_point("recv", tensors, None, tag)

    def shutdown(self) -> None:
        try:
            self.runner.close()
        except AllreduceError:
            callers.finish_destroying()
            raise
        finally:
            self._fallback.close()

    def abort(self) -> None:
        self.runner.abort()
        self._fallback.abort()
        self._fallback.leave("aborted its process group", True)

    def getBackendName(self) -> str:  # noqa: N802  # C++ looks it up by this name.
        return NAME

    def get_group_store(self) -> Any:
        return self._store

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def _get_backend(self, device: Any) -> "PipelineGroup":
        return self

    def _start_coalescing(self, device: Any) -> None:
        self._fallback.begin_batch()

    def _end_coalescing(self, device: Any) -> Any:
        return self._fallback.end_batch()

    def _run(
        self, calls: Sequence[Call], outputs: Tensors, opts: Any, unpack: Unpack = None
    ) -> Any:
        # The work that ends a batch knows only of NCCL's calls, so ours must not be left to it.
        is_async = opts.asyncOp and not self._fallback.is_batching
        return self.runner.run(calls, outputs, is_async, unpack)
