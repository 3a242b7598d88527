"""The process group, which maps each of PyTorch's collectives to a pipeline or to the fallback."""

import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from allreduce._native import make_warm_allreduce
from allreduce.bootstrap.waiting import DaemonTask
from allreduce.errors import AllreduceError
from allreduce.torch import operators
from allreduce.torch.buffers import BufferPool, has_heap
from allreduce.torch.compat import groups
from allreduce.torch.compat.dispatcher import untraced
from allreduce.torch.compat.shrinking import ShrinkRequest
from allreduce.torch.fallback import FallbackBackend
from allreduce.torch.gloo_work import WorkChannel
from allreduce.torch.operators import MakeCall, Operator
from allreduce.torch.runner import SHRANK, Runner
from allreduce.torch.tensors import Tensors
from allreduce.torch.translation import ALLGATHER, ALLTOALL, PIPELINE_OPS, TensorLists, Translation
from allreduce.torch.work import Callback

NAME = "allreduce"

# One of PyTorch's records of options, such as `AllreduceOptions`. They have no common type.
Opts: TypeAlias = Any

_OPTION_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


class GroupSettings(NamedTuple):
    """What a group is made with, beyond its ranks. Those made from it start from these."""

    options: Mapping[str, Any]  # Arguments of `Pipeline`.
    nccl_options: "dist.ProcessGroupNCCL.Options | None"
    other_device: str | None  # The kind of device whose calls a mixed group leaves to PyTorch.


def _without_frame_if_warm(allreduce: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    calls = {number: ("allreduce", op) for number, op in PIPELINE_OPS.items()}
    return make_warm_allreduce(allreduce, dist.AllreduceOptions, calls)


@untraced
class PipelineGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The `ProcessGroup` of the "allreduce" backend.

    Collectives go to `runner`; sends, receives and sparse sums to the fallback backend. PyTorch
    itself dispatches to that backend's Gloo and NCCL whatever this class does not override.

    The commonest calls first try the warm path, which takes only what has passed the checks before.
    Every other goes through `_dispatch`, where PyTorch's profiler and modes can see it.
    """

    # It is its own backend, and PyTorch asks these of one.
    supports_splitting = supports_time_estimate = False
    supports_coalescing = supports_shrinking = True

    backend_name = NAME  # Or that of the backend for which it stands in.

    def __init__(
        self,
        runner: Runner,
        fallback: FallbackBackend,
        store: dist.Store,
        own_store: dist.Store,
        settings: GroupSettings,
    ) -> None:
        """`store` is PyTorch's for the group. `own_store` holds no key from before a restart."""
        super().__init__(runner.pipe.rank, runner.pipe.size)
        self.runner = runner
        self.own_store = own_store
        self.settings = settings
        self._run_if_warm = runner.run_if_warm
        self._fallback = fallback
        self._store = store
        self._buffers = BufferPool(runner.pipe)
        self._twin = dist.ProcessGroup(self.rank(), self.size())  # PyTorch's own kind of group.
        fallback.register_with(self)
        fallback.register_with(self._twin)

    @_without_frame_if_warm
    def allreduce(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.AllreduceOptions, opts, "op", short)
        call = "allreduce", PIPELINE_OPS.get(hash(opts.reduceOp))
        if work := self._run_if_warm(opts, call, tensors, tensors, ()):
            return work
        tensors = tensors if isinstance(tensors, list | tuple) else [tensors]
        if len(tensors) != 1 or not tensors[0].is_sparse:
            return self._run(
                operators.ALLREDUCE, opts, [tensors], Translation.allreduce, opts.reduceOp
            )

        def make(operands: Sequence[Tensors], then: Callback) -> dist.Work:
            return self._fallback.sum_sparse(operands[0][0], opts, then)

        return self._dispatch(operators.ALLREDUCE, make, [tensors], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Opts = None) -> dist.Work:
        opts = opts or dist.AllreduceCoalescedOptions()
        call = "allreduce_many", PIPELINE_OPS.get(hash(opts.reduceOp))
        return self._run_if_warm(opts, call, tensors, tensors, ()) or self._run(
            operators.ALLREDUCE_MANY, opts, [tensors], Translation.allreduce_many, opts.reduceOp
        )

    def reduce(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.ReduceOptions, opts, "root", short)
        call = "reduce", PIPELINE_OPS.get(hash(opts.reduceOp)), None, None, opts.rootRank
        return self._run_if_warm(opts, call, tensors, tensors, ()) or self._run(
            operators.REDUCE, opts, [tensors], Translation.reduce, opts.reduceOp, opts.rootRank
        )

    def broadcast(self, tensors: Tensors, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.BroadcastOptions, opts, "root", short)
        call = "broadcast", "sum", None, None, opts.rootRank
        return self._run_if_warm(opts, call, tensors, tensors, ()) or self._run(
            operators.BROADCAST, opts, [tensors], Translation.broadcast, opts.rootRank
        )

    def allgather(
        self, output_lists: TensorLists, tensors: Tensors, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(groups.AllgatherOptions, opts, "timeout", short)
        return self._run(
            operators.ALLGATHER_LIST, opts, [output_lists, tensors], Translation.allgather_list
        )

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        opts, operands = opts or groups.AllgatherOptions(), [output_lists, tensors]
        return self._run(operators.ALLGATHER_LISTS, opts, operands, Translation.allgather_lists)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> dist.Work:
        opts = opts or groups.AllgatherOptions()
        work = self._run_if_warm(opts, ALLGATHER, (tensor, output), (output,), ())
        return work or self._run(operators.ALLGATHER, opts, [output, tensor], Translation.allgather)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        opts = opts or groups.AllgatherOptions()
        work = self._run_if_warm(opts, ALLGATHER, _paired(tensors, outputs), outputs, ())
        return work or self._run(
            operators.ALLGATHER_MANY, opts, [outputs, tensors], Translation.allgather_many
        )

    def reduce_scatter(
        self, outputs: Tensors, input_lists: TensorLists, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(dist.ReduceScatterOptions, opts, "op", short)
        operands, translate = [outputs, input_lists], Translation.reduce_scatter_list
        return self._run(operators.REDUCE_SCATTER_LIST, opts, operands, translate, opts.reduceOp)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()
        call = "reduce_scatter", PIPELINE_OPS.get(hash(opts.reduceOp))
        return self._run_if_warm(opts, call, (output, tensor), (output,), ()) or self._run(
            operators.REDUCE_SCATTER,
            opts,
            [output, tensor],
            Translation.reduce_scatter,
            opts.reduceOp,
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Opts = None
    ) -> dist.Work:
        opts = opts or dist.ReduceScatterOptions()
        call = "reduce_scatter", PIPELINE_OPS.get(hash(opts.reduceOp))
        if work := self._run_if_warm(opts, call, _paired(outputs, tensors), outputs, ()):
            return work
        operands, translate = [outputs, tensors], Translation.reduce_scatter_many
        return self._run(operators.REDUCE_SCATTER_MANY, opts, operands, translate, opts.reduceOp)

    def gather(
        self, output_lists: TensorLists, tensors: Tensors, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(dist.GatherOptions, opts, "root", short)
        operands = [output_lists, tensors]
        return self._run(
            operators.GATHER_LIST, opts, operands, Translation.gather_list, opts.rootRank
        )

    def gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Opts = None
    ) -> dist.Work:
        opts = opts or dist.GatherOptions()
        return self._run(
            operators.GATHER, opts, [output, tensor], Translation.gather, opts.rootRank
        )

    def scatter(
        self, outputs: Tensors, input_lists: TensorLists, opts: Opts = None, **short: Any
    ) -> dist.Work:
        opts = full_options(dist.ScatterOptions, opts, "root", short)
        operands = [outputs, input_lists]
        return self._run(
            operators.SCATTER_LIST, opts, operands, Translation.scatter_list, opts.rootRank
        )

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Opts = None) -> dist.Work:
        opts = opts or dist.AllToAllOptions()
        return self._run(
            operators.ALLTOALL_LISTS, opts, [outputs, tensors], Translation.alltoall_lists
        )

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
        if work := self._run_if_warm(opts, ALLTOALL, (tensor, output), (output,), counts):
            return work
        make = self._translated(opts, Translation.alltoall, counts)
        splits = list(output_split_sizes), list(input_split_sizes)
        return self._dispatch(operators.ALLTOALL, make, [output, tensor], *splits, opts)

    # Their older names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def barrier(self, opts: Opts = None, **short: Any) -> dist.Work:
        opts = full_options(dist.BarrierOptions, opts, "timeout", short)
        seconds = opts.timeout.total_seconds()

        def make(operands: Sequence[Any], then: Callback) -> dist.Work:
            self._fallback.finish_collectives()
            if not opts.asyncOp and 0 < seconds < self.runner.timeout:
                return self.runner.barrier(False, opts.timeout, then)  # This fails no group.
            return self._in_time(opts, lambda: self.runner.barrier(opts.asyncOp, None, then))

        return self._dispatch(operators.BARRIER, make, [], opts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work | None:
        return self._point_to_point(
            operators.SEND, WorkChannel("send", peer, tag), tensors, peer, tag
        )

    def recv(self, tensors: Tensors, peer: int, tag: int) -> dist.Work | None:
        return self._point_to_point(
            operators.RECV, WorkChannel("recv", peer, tag), tensors, peer, tag
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work | None:
        return self._point_to_point(
            operators.RECV_FROM_ANY, WorkChannel("recv", None, tag), tensors, tag
        )

    def set_timeout(self, timeout: timedelta) -> None:
        if not isinstance(timeout, timedelta):
            raise TypeError(f"timeout must be a timedelta, not {timeout!r}")
        if timeout <= timedelta(0):
            raise ValueError(f"timeout must be positive, not {timeout!r}")
        self.runner.set_timeout(timeout.total_seconds())
        self._fallback.set_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    @property
    def options(self) -> Any:
        """Programs read the timeout from these."""
        return groups.options_with(timedelta(seconds=self.runner.timeout))

    def shutdown(self) -> None:
        try:
            self.runner.close()
        except AllreduceError:
            groups.finish_destroying()
            raise
        finally:
            self._buffers.close()
            error = sys.exception()
            hurry = error is not None and not isinstance(error, SystemExit)
            self._fallback.close("destroyed its process group", hurry)

    def abort(self) -> None:
        self.runner.abort()
        self._fallback.abort()
        self._fallback.leave("aborted its process group", True)

    def shrink(self, excluded: Sequence[int], flags: int, pg_options: object) -> ShrinkRequest:
        """PyTorch passes the result on to the last step of `shrink_group`, which is ours."""
        return ShrinkRequest(self, [int(rank) for rank in excluded], flags, pg_options)

    def break_off(self) -> None:
        """Begin to end the pending calls, for a shrink that does not wait for them."""
        self.runner.break_off()
        self._fallback.abort()

    def retire(self, hurry: bool) -> None:
        """Close for a shrink. Unlike `shutdown`, it raises no fault, since it is the remedy."""
        self.runner.retire(hurry)
        self._buffers.close()
        self._fallback.close(SHRANK, hurry)

    def getBackendName(self) -> str:  # noqa: N802  # C++ looks it up by this name.
        return self.backend_name

    def get_group_store(self) -> dist.Store:
        return self._store

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return has_heap(self.runner.pipe, device)

    def allocate_tensor(
        self, size: int, *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        self.runner.let_callbacks_end()
        return self._buffers.allocate(size, dtype, device)

    def _get_backend(self, device: torch.device) -> "PipelineGroup | _CpuBackend":
        return _CpuBackend(self) if torch.device(device).type == "cpu" else self

    def _get_sequence_number_for_group(self) -> int:
        return self.runner.sequence_number

    def _start_coalescing(self, device: torch.device) -> None:
        self._fallback.begin_batch()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self._fallback.end_batch()

    def _run(
        self,
        operator: Operator,
        opts: Opts,
        operands: Sequence[Any],
        translate: Callable[..., None],
        *arguments: Any,
    ) -> dist.Work:
        make = self._translated(opts, translate, *arguments)
        return self._dispatch(operator, make, operands, opts)

    def _dispatch(
        self, operator: Operator, make: MakeCall, operands: Sequence[Any], *options: Any
    ) -> dist.Work:
        def count_and_make(operands: Sequence[Any], then: Callback) -> dist.Work | None:
            self.runner.sequence_number += 1
            return make(operands, then)

        return operators.dispatch(self, self._twin, operator, count_and_make, operands, options)

    def _translated(self, opts: Opts, translate: Callable[..., None], *arguments: Any) -> MakeCall:
        """Return what makes a call, as a method of `Translation` translates it."""
        runner = self.runner
        is_async = opts.asyncOp and not runner.is_batching

        def make(operands: Sequence[Any], then: Callback) -> dist.Work:
            made = Translation(runner.pipe.rank, runner.pipe.size)
            try:
                translate(made, *operands, *arguments)
            except (TypeError, ValueError) as error:
                runner.reject(str(error))
            if then and is_async:
                made.end_with(then)
            parts = made.calls, made.outputs, is_async, made.unpack, made.counts
            work = self._in_time(opts, lambda: runner.run(*parts))
            if then and not is_async:
                DaemonTask(then).wait()  # As Gloo's, a profile's event ends on another thread.
            return work

        return make

    def _in_time(self, opts: Opts, make: Callable[[], dist.Work]) -> dist.Work:
        seconds = opts.timeout.total_seconds()
        return self.runner.with_timeout(seconds, make) if seconds > 0 else make()

    def _point_to_point(
        self, operator: Operator, channel: WorkChannel, tensors: Tensors, *options: int
    ) -> dist.Work | None:
        batch = groups.unsent_batch() if tensors[0].is_cuda and self._fallback.nccl else None

        def make(operands: Sequence[Tensors], then: Callback) -> dist.Work | None:
            return self._fallback.point_to_point(channel, operands[0], batch, then)

        return self._dispatch(operator, make, [tensors], *options)


class _CpuBackend:
    """A group as its own backend for the CPU.

    It passes for Gloo's, since PyTorch before 2.14 changes the timeouts of its own backends only.
    """

    __class__ = dist.ProcessGroupGloo
    supports_coalescing = False

    def __init__(self, group: PipelineGroup) -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def _paired(firsts: Tensors, seconds: Tensors) -> Tensors:
    """Return the operands of a coalesced call that is just one, as a functional collective's is."""
    return (*firsts, *seconds) if len(firsts) == len(seconds) == 1 else ()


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
