"""The process group, which maps each of PyTorch's collectives to a pipeline or to the fallback."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from allreduce.backends.call import CallKey
from allreduce.errors import AllreduceError
from allreduce.torch import compat
from allreduce.torch.compat import untraced
from allreduce.torch.fallback import FallbackBackend
from allreduce.torch.runner import Runner
from allreduce.torch.tensors import Tensors, tensors_in
from allreduce.torch.translation import ALLGATHER, ALLTOALL, PIPELINE_OPS, TensorLists, Translation
from allreduce.torch.work import COMPLETED

NAME = "allreduce"

# One of PyTorch's records of options, such as `AllreduceOptions`. They have no common type.
Opts: TypeAlias = Any

_OPTION_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


@untraced
class PipelineGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The `ProcessGroup` of the "allreduce" backend.

    Collectives go to `runner`; sends, receives and sparse sums to the fallback backend. PyTorch
    itself dispatches to that backend's Gloo and NCCL whatever this class does not override.

    The commonest calls first try the warm path, which takes only what has passed the checks before.
    """

    # It is its own backend, and PyTorch asks these of one.
    supports_splitting = supports_shrinking = supports_time_estimate = False
    supports_coalescing = True

    backend_name = NAME  # Or that of the backend for which it stands in.

    def __init__(
        self,
        runner: Runner,
        fallback: FallbackBackend,
        store: dist.Store,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(runner.pipe.rank, runner.pipe.size)
        self.runner = runner
        self.pipeline_options = options
        self._fallback = fallback
        self._store = store
        fallback.register_with(self)

    def allreduce(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        if type(opts) is not dist.AllreduceOptions:
            opts = full_options(dist.AllreduceOptions, opts, "op", short)
        call = "allreduce", PIPELINE_OPS.get(hash(opts.reduceOp))
        is_async = opts.asyncOp and not self._fallback.is_batching  # As in `_run`.
        if (work := self.runner.run_if_warm(call, tensors, tensors, is_async)) is COMPLETED:
            return work
        given: Tensors = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        if work is None:
            if len(given) == 1 and given[0].is_sparse:
                return self._fallback.sum_sparse(given[0], opts)
            work = self._run(opts, Translation.allreduce, given, opts.reduceOp)
        if work is not COMPLETED and given[0].numel() == 1 and compat.is_counting_joiners():
            # DDP keeps only the C++ half of this work, whose `wait` alone would never return.
            self._joiners_count = work
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Opts = None) -> dist.Work:
        opts = opts or dist.AllreduceCoalescedOptions()
        call = "allreduce_many", PIPELINE_OPS.get(hash(opts.reduceOp))
        return self._run_if_warm(opts, call, tensors, tensors) or self._run(
            opts, Translation.allreduce_many, tensors, opts.reduceOp
        )

    def reduce(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.ReduceOptions, opts, "root", short)
        call = "reduce", PIPELINE_OPS.get(hash(opts.reduceOp)), None, None, opts.rootRank
        return self._run_if_warm(opts, call, tensors, tensors) or self._run(
            opts, Translation.reduce, tensors, opts.reduceOp, opts.rootRank
        )

    def broadcast(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.BroadcastOptions, opts, "root", short)
        call = "broadcast", "sum", None, None, opts.rootRank
        return self._run_if_warm(opts, call, tensors, tensors) or self._run(
            opts, Translation.broadcast, tensors, opts.rootRank
        )

    def allgather(
        self, output_lists: TensorLists, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        opts = opts or compat.AllgatherOptions()
        return self._run(opts, Translation.allgather_list, output_lists, tensors)

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        opts = opts or compat.AllgatherOptions()
        return self._run(opts, Translation.allgather_lists, output_lists, tensors)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> dist.Work:
        opts = opts or compat.AllgatherOptions()
        return self._run_if_warm(opts, ALLGATHER, (tensor, output), [output]) or self._run(
            opts, Translation.allgather, [output], [tensor]
        )

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        if len(outputs) == len(tensors) == 1:  # As functional collectives pass them.
            return PipelineGroup.all_gather_single(self, outputs[0], tensors[0], opts)
        return self._run(opts or compat.AllgatherOptions(), Translation.allgather, outputs, tensors)

    def reduce_scatter(
        self, outputs: Tensors, input_lists: TensorLists, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(dist.ReduceScatterOptions, opts, "op", short)
        return self._run(opts, Translation.reduce_scatter_list, outputs, input_lists, opts.reduceOp)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()
        call = "reduce_scatter", PIPELINE_OPS.get(hash(opts.reduceOp))
        return self._run_if_warm(opts, call, (output, tensor), [output]) or self._run(
            opts, Translation.reduce_scatter, [output], [tensor], opts.reduceOp
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        if len(outputs) == len(tensors) == 1:
            return PipelineGroup.reduce_scatter_single(self, outputs[0], tensors[0], opts)
        opts = opts or dist.ReduceScatterOptions()
        return self._run(opts, Translation.reduce_scatter, outputs, tensors, opts.reduceOp)

    def gather(
        self, output_lists: TensorLists, tensors: Tensors, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(dist.GatherOptions, opts, "root", short)
        return self._run(opts, Translation.gather, output_lists, tensors, opts.rootRank)

    def scatter(
        self, outputs: Tensors, input_lists: TensorLists, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(dist.ScatterOptions, opts, "root", short)
        return self._run(opts, Translation.scatter, outputs, input_lists, opts.rootRank)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Opts = None) -> dist.Work:
        opts = opts or dist.AllToAllOptions()
        return self._run(opts, Translation.alltoall_lists, outputs, tensors)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Opts = None,
        **short: Any,
    ) -> dist.Work:
        if type(opts) is not dist.AllToAllOptions:
            opts = full_options(dist.AllToAllOptions, opts, "timeout", short)
        counts = (
            input_split_sizes if len(input_split_sizes) else None,
            output_split_sizes if len(output_split_sizes) else None,
        )
        is_async = opts.asyncOp and not self._fallback.is_batching  # As in `_run`.
        work = self.runner.run_if_warm(ALLTOALL, (tensor, output), (output,), is_async, counts)
        return work or self._run(opts, Translation.alltoall, output, tensor, counts)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.BarrierOptions, opts, "timeout", short)
        self._fallback.finish_collectives()
        return self.runner.barrier(opts.asyncOp, max(opts.timeout, timedelta(0)))

    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work | None:
        return self._fallback.point_to_point("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> dist.Work | None:
        return self._fallback.point_to_point("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work | None:
        return self._fallback.point_to_point("recv", tensors, None, tag)

    def shutdown(self) -> None:
        try:
            self.runner.close()
        except AllreduceError:
            compat.finish_destroying()
            raise
        finally:
            self._fallback.close()

    def abort(self) -> None:
        self.runner.abort()
        self._fallback.abort()
        self._fallback.leave("aborted its process group", True)

    def getBackendName(self) -> str:  # noqa: N802  # C++ looks it up by this name.
        return self.backend_name

    def get_group_store(self) -> dist.Store:
        return self._store

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _get_backend(self, device: torch.device) -> "PipelineGroup":
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._fallback.begin_batch()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self._fallback.end_batch()

    def _run_if_warm(
        self, opts: Opts, call: CallKey, tensors: Tensors, outputs: Tensors
    ) -> dist.Work | None:
        is_async = opts.asyncOp and not self._fallback.is_batching  # As in `_run`.
        return self.runner.run_if_warm(call, tensors, outputs, is_async)

    def _run(self, opts: Opts, collective: Callable[..., None], *arguments: Any) -> dist.Work:
        """Translate a call by a method of `Translation`, and make it."""
        made = Translation(self.runner.pipe.rank, self.runner.pipe.size)
        try:
            collective(made, *arguments)
        except (TypeError, ValueError) as error:
            self.runner.reject(str(error))
        # The work that ends a batch knows only of NCCL's calls, so ours must not be left to it.
        is_async = opts.asyncOp and not self._fallback.is_batching
        return self.runner.run(made.calls, made.outputs, is_async, made.unpack, made.counts)


def _routed(name: str) -> Callable[..., dist.Work]:
    """Return a method of `MixedGroup` that chooses the backend by its first tensor's device."""

    def call(self: "MixedGroup", *arguments: Any, **keywords: Any) -> dist.Work:
        tensor = next(tensors_in(arguments), None)
        if tensor is not None and tensor.device.type == self.other_device:
            return self._fallback.unlogged(self.other_group, name, *arguments, **keywords)
        return getattr(PipelineGroup, name)(self, *arguments, **keywords)

    return call


@untraced
class MixedGroup(PipelineGroup):
    """The group of a backend string such as "cpu:gloo,cuda:allreduce".

    The other device's calls go to PyTorch's backend in an order of their own, on which a thread may
    count. Sends and receives are PyTorch's on either device, and `barrier` is ours.
    """

    def __init__(self, other_device: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.other_device = other_device
        self.other_group = dist.ProcessGroup(self.rank(), self.size())
        self._fallback.register_with(self.other_group)

    allreduce = _routed("allreduce")
    allreduce_coalesced = _routed("allreduce_coalesced")
    reduce = _routed("reduce")
    broadcast = _routed("broadcast")
    allgather = _routed("allgather")
    allgather_coalesced = _routed("allgather_coalesced")
    all_gather_single = _allgather_base = _routed(compat.ALLGATHER_BASE)
    allgather_into_tensor_coalesced = _routed("allgather_into_tensor_coalesced")
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter = _routed("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _routed(compat.REDUCE_SCATTER_BASE)
    reduce_scatter_tensor_coalesced = _routed("reduce_scatter_tensor_coalesced")
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    gather = _routed("gather")
    scatter = _routed("scatter")
    alltoall = _routed("alltoall")
    all_to_all_single = alltoall_base = _routed("alltoall_base")


def full_options(kind: type, opts: Opts, first: str, short: dict[str, Any]) -> Opts:
    """Return a call's options as a record of type `kind`.

    A program that calls the group itself may give them one by one, the `first` by position.
    """
    if type(opts) is kind:
        return opts
    full = kind()
    for name, value in ({first: opts} | short).items():
        if name not in _OPTION_FIELDS:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None:
            setattr(full, _OPTION_FIELDS[name], value)
    return full
