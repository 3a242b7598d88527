"""The process group, which maps each of PyTorch's collectives to a pipeline or to the fallback."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist

from allreduce.errors import AllreduceError
from allreduce.torch import compat
from allreduce.torch.compat import untraced, unwrap_async
from allreduce.torch.fallback import FallbackBackend
from allreduce.torch.runner import BoundCall, Runner, Unpack
from allreduce.torch.tensors import (
    PIPELINE_OPS,
    Tensors,
    as_bits,
    flatten,
    has_op,
    pipeline_op,
    tensors_in,
    unflatten_into,
)
from allreduce.torch.work import COMPLETED

NAME = "allreduce"

# One of PyTorch's records of options, such as `AllreduceOptions`. They have no common type.
Opts: TypeAlias = Any
# A tensor for each rank. PyTorch wraps that list in another, and a program may not.
TensorLists = Sequence[Tensors] | Tensors

_OPTION_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}
_ALLGATHER = ("allgather",)


@untraced
class PipelineGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The `ProcessGroup` of the "allreduce" backend.

    Calls that a pipeline has go to `runner`, and the others to the fallback backend. PyTorch itself
    dispatches to that backend's Gloo and NCCL whatever this class does not override.
    """

    # It is its own backend, and PyTorch asks these of one.
    supports_splitting = supports_shrinking = supports_time_estimate = False
    supports_coalescing = True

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
        self._check = ArgumentChecker(self.rank(), self.size(), runner.reject)
        fallback.register_with(self)

    def allreduce(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        if type(opts) is not dist.AllreduceOptions:
            opts = full_options(dist.AllreduceOptions, opts, "op", short)
        # The commonest call needs none of the checks below, once one like it has passed them.
        call = "allreduce", PIPELINE_OPS.get(hash(opts.reduceOp))
        is_async = opts.asyncOp and not self._fallback.is_batching  # As in `_run`.
        if (work := self.runner.run_if_warm(call, tensors, is_async)) is COMPLETED:
            return work
        tensor = self._check.only(tensors)
        if work is None:
            if not has_op(tensor, call[1]):
                return self._fallback.collective("allreduce", "allreduce", tensor, [tensor], opts)
            work = self.runner.run([(call, (tensor,))], [tensor], is_async)
        if work is not COMPLETED and tensor.numel() == 1 and compat.is_counting_joiners():
            # DDP keeps only the C++ half of this work, whose `wait` alone would never return.
            self._joiners_count = work
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Opts = None) -> dist.Work:
        opts = opts or dist.AllreduceCoalescedOptions()
        tensors = self._check.some(tensors)
        op = [pipeline_op(opts.reduceOp, tensor) for tensor in tensors]
        if op[0] and all(op):
            return self._run([(("allreduce_many", op[0]), tensors)], tensors, opts)
        method = "allreduce_coalesced"
        return self._fallback.collective("allreduce", method, tensors[0], tensors, opts)

    def reduce(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.ReduceOptions, opts, "root", short)
        tensor = self._check.only(tensors)
        if not (op := pipeline_op(opts.reduceOp, tensor)):
            return self._fallback.collective("reduce", "reduce", tensor, [tensor], opts)
        if not 0 <= opts.rootRank < self.size():
            self.runner.reject(f"dst must be from 0 to {self.size() - 1}, not {opts.rootRank}")
        total = tensor if opts.rootRank == self.rank() else tensor.detach().clone()
        return self._run([(("allreduce", op), (total,))], [tensor], opts)

    def broadcast(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.BroadcastOptions, opts, "root", short)
        tensor = self._check.only(tensors)
        call = "broadcast", "sum", None, None, opts.rootRank
        return self._run([(call, (as_bits(tensor),))], [tensor], opts)

    def allgather(
        self, output_lists: TensorLists, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        opts = opts or compat.AllgatherOptions()
        tensor = self._check.only(tensors)
        outputs = self._check.one_for_each_rank(output_lists, tensor, "output")
        if any(output.numel() != tensor.numel() for output in outputs):
            return self._fallback.collective(
                "allgather", "allgather", tensor, [outputs], [tensor], opts
            )
        whole = tensor.new_empty(self.size() * tensor.numel())
        calls = [(_ALLGATHER, (as_bits(tensor), as_bits(whole)))]
        return self._run(calls, outputs, opts, lambda: unflatten_into(outputs, whole))

    def allgather_coalesced(
        self, output_lists: TensorLists, tensors: Tensors, *opts: Opts
    ) -> dist.Work:
        first, method = self._check.some(tensors)[0], "allgather_coalesced"
        return self._fallback.collective("allgather", method, first, output_lists, tensors, *opts)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        pairs = self._check.pairs(outputs, tensors)
        calls = [(_ALLGATHER, (as_bits(tensor), as_bits(output))) for output, tensor in pairs]
        return self._run(calls, list(outputs), opts or compat.AllgatherOptions())

    def reduce_scatter(
        self, outputs: Tensors, input_lists: TensorLists, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(dist.ReduceScatterOptions, opts, "op", short)
        output = self._check.only(outputs)
        tensors = self._check.one_for_each_rank(input_lists, output, "input")
        if any(tensor.numel() != output.numel() for tensor in tensors):
            name = "reduce_scatter"
            return self._fallback.collective(name, name, output, [output], [tensors], opts)
        return self.reduce_scatter_single(output, flatten(tensors), opts)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()
        calls: list[BoundCall] = []
        work = None
        for output, tensor in self._check.pairs(outputs, tensors):
            if op := pipeline_op(opts.reduceOp, tensor):
                calls.append((("reduce_scatter", op), (output, tensor)))
                continue
            method = compat.REDUCE_SCATTER_BASE
            work = self._fallback.collective("reduce_scatter", method, tensor, output, tensor, opts)
            if len(tensors) > 1:  # One work must stand for all.
                work.wait()
        return self._run(calls, list(outputs), opts) if calls else work

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.BarrierOptions, opts, "timeout", short)
        self._fallback.finish_collectives()
        return self.runner.barrier(opts.asyncOp, max(opts.timeout, timedelta(0)))

    def gather(self, output_lists: TensorLists, tensors: Tensors, *opts: Opts) -> dist.Work:
        tensor = self._check.only(tensors)
        return self._fallback.collective("gather", "gather", tensor, output_lists, tensors, *opts)

    def scatter(self, outputs: Tensors, input_lists: TensorLists, *opts: Opts) -> dist.Work:
        output = self._check.only(outputs)
        return self._fallback.collective("scatter", "scatter", output, outputs, input_lists, *opts)

    def alltoall(self, outputs: Tensors, tensors: Tensors, *opts: Opts) -> dist.Work:
        if not len(outputs) == len(tensors) == self.size():
            self.runner.reject(
                f"both lists must have a tensor for each of {self.size()} ranks, "
                f"but there are {len(tensors)} inputs and {len(outputs)} outputs"
            )
        return self._fallback.alltoall_lists(outputs, tensors, *opts)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, *splits_and_opts: Any
    ) -> dist.Work:
        arguments = (output, tensor, *splits_and_opts)
        return self._fallback.collective("alltoall", "alltoall_base", tensor, *arguments)

    alltoall_base = all_to_all_single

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
        return NAME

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

    def _run(
        self, calls: Sequence[BoundCall], outputs: Tensors, opts: Opts, unpack: Unpack = None
    ) -> dist.Work:
        # The work that ends a batch knows only of NCCL's calls, so ours must not be left to it.
        is_async = opts.asyncOp and not self._fallback.is_batching
        return self.runner.run(calls, outputs, is_async, unpack)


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


class ArgumentChecker:
    """Checks the lists of tensors that PyTorch passes. Each method returns them, unwrapped."""

    def __init__(self, rank: int, size: int, reject: Callable[[str], NoReturn]) -> None:
        self._rank = rank
        self._size = size
        self._reject = reject

    def only(self, tensors: Tensors | torch.Tensor) -> torch.Tensor:
        if not isinstance(tensors, (list, tuple)):
            return unwrap_async(tensors)
        if len(tensors) != 1:
            self._reject(f"a rank passes one tensor to this call, not {len(tensors)}")
        return unwrap_async(tensors[0])

    def some(self, tensors: Tensors) -> list[torch.Tensor]:
        if not tensors:
            self._reject("the list of tensors is empty")
        return list(map(unwrap_async, tensors))

    def pairs(self, outputs: Tensors, inputs: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if len(outputs) != len(inputs):
            self._reject(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
        pairs = list(zip(self.some(outputs), self.some(inputs), strict=True))
        for output, tensor in pairs:
            self._require_alike(output, tensor, "output")
        if len({tensor.device for tensor in inputs}) > 1:
            self._reject("the tensors of one call must be on one device")
        return pairs

    def one_for_each_rank(
        self, lists: TensorLists, model: torch.Tensor, role: str
    ) -> list[torch.Tensor]:
        """Check for a tensor a rank, all of the kind of `model`, and this rank's of its size."""
        is_nested = len(lists) == 1 and not isinstance(lists[0], torch.Tensor)
        tensors = list(map(unwrap_async, lists[0] if is_nested else lists))
        if len(tensors) != self._size:
            self._reject(
                f"the {role} list must have a tensor for each of {self._size} ranks, "
                f"but has {len(tensors)}"
            )
        for tensor in tensors:
            self._require_alike(tensor, model, role)
        if (count := tensors[self._rank].numel()) != model.numel():
            self._reject(
                f"{role} {self._rank} of the list has {count} elements, "
                f"but this rank's own tensor has {model.numel()}"
            )
        return tensors

    def _require_alike(self, tensor: torch.Tensor, model: torch.Tensor, role: str) -> None:
        if tensor.layout is not torch.strided or model.layout is not torch.strided:
            self._reject("sparse tensors are not supported; pass dense ones")
        if tensor.device != model.device or tensor.dtype != model.dtype:
            self._reject(
                f"an {role} is {tensor.dtype} on {tensor.device}, "
                f"but another tensor of the call is {model.dtype} on {model.device}"
            )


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
