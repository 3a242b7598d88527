"""Translates each of PyTorch's collectives into a pipeline's calls, and the copies around them.

A pipeline takes no lists of parts, no lazy views, and neither `PREMUL_SUM` nor an `AVG` of
integers. These go through a buffer, which is unpacked after the call. On a GPU the unpacking is
queued before anyone knows whether the ranks agree, so it must change nothing if they do not.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from allreduce.backends.call import CallKey, CollectiveCall
from allreduce.dtypes import OPS
from allreduce.torch.compat import groups
from allreduce.torch.runner import BoundCall, Counts
from allreduce.torch.tensors import (
    Tensors,
    flatten,
    is_lazy,
    require_writable,
    resolved,
    sharing_memory,
    unflatten_into,
)
from allreduce.torch.work import Callback

# A tensor for each rank. PyTorch wraps that list in another, and a program may not.
TensorLists = Sequence[Tensors] | Tensors

ALLGATHER, ALLTOALL = ("allgather",), ("alltoall",)
# By hash, which is an op's number: comparing two of them takes longer than a small call's launch.
PIPELINE_OPS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, row.torch_name))): op
    for op, row in OPS.items()
    if row.torch_name
}


class Reduction:
    """A `ReduceOp` on some dtype: a pipeline's op, with a product before or a quotient after it."""

    def __init__(self, reduce_op: dist.ReduceOp, dtype: torch.dtype) -> None:
        is_real_or_complex = dtype.is_floating_point or dtype.is_complex
        op = PIPELINE_OPS.get(hash(reduce_op))
        self.factor = None
        if reduce_op == dist.ReduceOp.PREMUL_SUM:
            if not is_real_or_complex or dtype.itemsize == 1:
                raise TypeError(f"PREMUL_SUM needs floats of 16 bits or more, not {dtype}")
            self.factor = groups.premul_factor(reduce_op)
        elif op is None:
            raise ValueError(f"there is no reduction {reduce_op.op}")
        self.divides = op == "avg" and not is_real_or_complex and dtype is not torch.bool
        self.op = "sum" if op is None or self.divides else op

    def key(self, collective: str, root: int = 0) -> CallKey:
        """Return its call. One that is scaled must not pass for a plain sum of another rank's."""
        if self.is_plain:  # As the group's warm path spells it.
            return (collective, self.op) + (None, None, root) * (collective == "reduce")
        variant = "AVG" if self.divides else "PREMUL_SUM"
        return CollectiveCall(collective, self.op, root=root, variant=variant).key

    @property
    def is_plain(self) -> bool:
        return self.factor is None and not self.divides

    def term(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return what this rank contributes, given its tensor."""
        factor = self.factor
        if factor is None:
            return resolved(tensor)
        if isinstance(factor, torch.Tensor):
            if factor.numel() != 1:
                raise ValueError(f"PREMUL_SUM takes one factor, not {factor.numel()}")
            factor = factor.detach().reshape(())
            factor = factor if factor.is_cpu else factor.to(tensor.device)
        return (tensor.detach() * factor).to(tensor.dtype)


class Translation:
    """What one of PyTorch's collectives comes to. One of the public methods fills it in.

    They raise TypeError or ValueError for bad arguments, and write none of the caller's tensors.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.calls: list[BoundCall] = []
        self.counts: Counts = ()
        self.outputs: list[torch.Tensor] = []
        self._copies: list[Callable[[], object]] = []
        self._rank, self._size = rank, size

    @property
    def unpack(self) -> Callback:
        """What must follow the calls, if anything."""
        return self._copy_back if self._copies else None

    def end_with(self, callback: Callable[[], None]) -> None:
        self._copies.append(callback)

    # Reductions.

    def allreduce(self, tensors: Tensors, reduce_op: dist.ReduceOp) -> None:
        tensor = _only(tensors)
        reduction = Reduction(reduce_op, tensor.dtype)
        if reduction.factor is None:
            operands = [self._reduced_in_place(tensor, reduction)]
        else:
            operands = [self._output(tensor), reduction.term(tensor)]
        self.calls = [(reduction.key("allreduce"), operands)]

    def allreduce_many(self, tensors: Tensors, reduce_op: dist.ReduceOp) -> None:
        """As with Gloo, memory that is in the list twice is reduced once."""
        tensors = _on_one_device(tensors)
        repeated = sharing_memory(tensors)
        reduction, *others = (Reduction(reduce_op, tensor.dtype) for tensor in tensors)
        if any(other.op != reduction.op for other in others):
            raise TypeError("one call cannot take the AVG of both integers and other tensors")
        operands = [
            self._reduced_in_place(tensor, reduction, needs_copy=index in repeated)
            for index, tensor in enumerate(tensors)
        ]
        self.calls = [(reduction.key("allreduce_many"), operands)]

    def reduce(self, tensors: Tensors, reduce_op: dist.ReduceOp, root: int) -> None:
        tensor = _only(tensors)
        reduction = Reduction(reduce_op, tensor.dtype)
        if self._rank == root:
            operand = self._reduced_in_place(tensor, reduction)
        else:
            self.outputs, term = [tensor], reduction.term(tensor)
            operand = term if reduction.is_plain else self._with_votes([term])
        self.calls = [(reduction.key("reduce", root), [operand])]

    def reduce_scatter(
        self, output: torch.Tensor, tensor: torch.Tensor, reduce_op: dist.ReduceOp
    ) -> None:
        self.reduce_scatter_many([output], [tensor], reduce_op)

    def reduce_scatter_many(
        self, outputs: Tensors, tensors: Tensors, reduce_op: dist.ReduceOp
    ) -> None:
        for output, tensor in _pairs(outputs, tensors):
            reduction = Reduction(reduce_op, tensor.dtype)
            if not reduction.divides:
                operands = self._output(output), reduction.term(tensor)
                self.calls.append((reduction.key("reduce_scatter"), operands))
                continue
            if tensor.numel() != self._size * output.numel():
                raise ValueError(
                    f"the input must have {self._size} x {output.numel()} elements, as many as the "
                    f"output for each rank, but has {tensor.numel()}"
                )
            self._scatter_average(output, tensor.reshape(self._size, output.numel()), reduction)

    def reduce_scatter_list(
        self, outputs: Tensors, input_lists: TensorLists, reduce_op: dist.ReduceOp
    ) -> None:
        output = _only(outputs)
        parts = self._one_for_each_rank(input_lists, output, "input")
        reduction = Reduction(reduce_op, output.dtype)
        counts = _numels(parts)
        if reduction.divides:
            counts = [count + 1 for count in counts]
            self._scatter_average(output, parts, reduction)
        else:
            operands = self._flat_output([output]), reduction.term(flatten(parts))
            self.calls = [(reduction.key("reduce_scatter"), operands)]
        self._give_if_unequal(counts)

    # Collectives that only move data.

    def broadcast(self, tensors: Tensors, root: int) -> None:
        tensor = _only(tensors)
        operand = resolved(tensor) if self._rank == root else self._output(tensor)
        self.outputs = [tensor]
        self.calls = [(("broadcast", "sum", None, None, root), [operand])]

    def allgather(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        self.allgather_many([output], [tensor])

    def allgather_many(self, outputs: Tensors, tensors: Tensors) -> None:
        for output, tensor in _pairs(outputs, tensors):
            self.calls.append((ALLGATHER, (resolved(tensor), self._output(output))))

    def allgather_list(self, output_lists: TensorLists, tensors: Tensors) -> None:
        tensor = _only(tensors)
        outputs = self._one_for_each_rank(output_lists, tensor, "output")
        self._give_if_unequal(_numels(outputs))
        part = _flat(tensor) if self.counts else resolved(tensor)
        self.calls = [(ALLGATHER, (part, self._flat_output(outputs)))]

    def allgather_lists(self, output_lists: Sequence[Tensors], tensors: Tensors) -> None:
        """Gather several tensors at once. Each rank has a list of outputs."""
        tensors = _alike(tensors, "input")
        if [len(outputs) for outputs in output_lists] != [len(tensors)] * self._size:
            raise ValueError(
                f"there must be a list of {len(tensors)} outputs for each of {self._size} ranks"
            )
        for index, tensor in enumerate(tensors):
            self._one_for_each_rank([each[index] for each in output_lists], tensor, "output")
        outputs = [output for each in output_lists for output in each]
        call = CollectiveCall("allgather", variant=repr(_numels(outputs))).key
        self.calls = [(call, (flatten(tensors), self._flat_output(outputs)))]
        self._give_if_unequal([sum(_numels(each)) for each in output_lists])

    def gather(self, output: torch.Tensor, tensor: torch.Tensor, root: int) -> None:
        ((output, tensor),) = _pairs([output], [tensor])
        whole = self._flat_output([output]) if self._rank == root else None
        self.calls = [(("gather", "sum", None, None, root), (_flat(tensor), whole))]
        self.counts = (None,)

    def gather_list(self, output_lists: TensorLists, tensors: Tensors, root: int) -> None:
        tensor, whole, counts = _only(tensors), None, None
        if self._rank == root:
            outputs = self._one_for_each_rank(output_lists, tensor, "output")
            whole, counts = self._flat_output(outputs), _numels(outputs)
        self.calls = [(("gather", "sum", None, None, root), (_flat(tensor), whole))]
        self.counts = (counts,)

    def scatter_list(self, outputs: Tensors, input_lists: TensorLists, root: int) -> None:
        output, whole, counts = _only(outputs), None, None
        if self._rank == root:
            parts = self._one_for_each_rank(input_lists, output, "input")
            whole, counts = flatten(parts), _numels(parts)
        self.calls = [(("scatter", "sum", None, None, root), (self._flat_output([output]), whole))]
        self.counts = (counts,)

    def alltoall(self, output: torch.Tensor, tensor: torch.Tensor, splits: Counts) -> None:
        ((output, tensor),) = _pairs([output], [tensor])
        sent = tensor.detach().clone() if sharing_memory([output, tensor]) else resolved(tensor)
        self.calls = [(ALLTOALL, (sent, self._output(output)))]
        self.counts = tuple(
            each if each is None else [*map(operator.index, each)] for each in splits
        )

    def alltoall_lists(self, outputs: Tensors, tensors: Tensors) -> None:
        if not len(outputs) == len(tensors) == self._size:
            raise ValueError(
                f"both lists must have a tensor for each of {self._size} ranks, "
                f"but there are {len(tensors)} inputs and {len(outputs)} outputs"
            )
        tensors = _alike(tensors, "input")
        outputs = self._one_for_each_rank(outputs, tensors[self._rank], "output")
        self.calls = [(ALLTOALL, (flatten(tensors), self._flat_output(outputs)))]
        self.counts = _numels(tensors), _numels(outputs)

    # Each of these notes an output, and returns what the call writes in its stead.

    def _output(self, tensor: torch.Tensor, needs_copy: bool = False) -> torch.Tensor:
        if not needs_copy and not is_lazy(tensor):
            self.outputs.append(tensor)
            return tensor
        buffer = tensor.detach().clone()
        self._copies.append(functools.partial(self._written_later(tensor).copy_, buffer))
        return buffer

    def _flat_output(self, outputs: Tensors) -> torch.Tensor:
        if len(outputs) == 1 and outputs[0].is_contiguous() and not is_lazy(outputs[0]):
            return _flat(self._output(outputs[0]))
        targets = list(map(self._written_later, outputs))
        if targets[0].is_cuda:
            buffer = flatten(targets)
        else:  # Here nothing is unpacked after a failed call.
            buffer = targets[0].new_empty(sum(_numels(targets)))
        self._copies.append(functools.partial(unflatten_into, targets, buffer))
        return buffer

    def _reduced_in_place(
        self, tensor: torch.Tensor, reduction: Reduction, needs_copy: bool = False
    ) -> torch.Tensor:
        if reduction.is_plain:
            return self._output(tensor, needs_copy)
        return self._if_summed(tensor, self._with_votes([reduction.term(tensor)]), reduction)

    def _if_summed(
        self, output: torch.Tensor, total: torch.Tensor, reduction: Reduction
    ) -> torch.Tensor:
        """Have the result in `total` unpacked only if its last element holds all the votes."""
        target = self._written_later(output)

        def unpack() -> None:
            wide = total.long() if reduction.divides else total
            result = wide[:-1].view(target.shape)
            if reduction.divides:
                result = _quotient(result, self._size, is_unsigned=not total.dtype.is_signed)
            is_summed = wide[-1] == min(self._size, 2)
            target.copy_(torch.where(is_summed, result, target.to(result.dtype)))

        self._copies.append(unpack)
        return total

    # The rest.

    def _with_votes(self, parts: Tensors) -> torch.Tensor:
        """Return the parts in one buffer, each followed by an element that tells if it was summed.

        Only ranks 0 and 1 vote, so that any dtype holds the sum, which is no rank's own value.
        """
        vote = parts[0].new_full([1], self._rank < 2)
        return flatten([each for part in parts for each in (part, vote)])

    def _scatter_average(self, output: torch.Tensor, parts: Tensors, reduction: Reduction) -> None:
        total = self._if_summed(output, output.new_zeros(output.numel() + 1), reduction)
        self.calls.append((reduction.key("reduce_scatter"), (total, self._with_votes(parts))))

    def _written_later(self, output: torch.Tensor) -> torch.Tensor:
        require_writable(output)
        self.outputs.append(output)
        return output.data  # Autograd sees no write, as for a tensor that the call itself writes.

    def _copy_back(self) -> None:
        with torch.inference_mode():  # It can write any tensor, whichever thread this runs on.
            for copy in self._copies:
                copy()

    def _give_if_unequal(self, counts: list[int]) -> None:
        """Equal parts have the quicker kernels. Ranks with the same list all choose alike."""
        if len(set(counts)) > 1:
            self.counts = (counts,)

    def _one_for_each_rank(
        self, lists: TensorLists, model: torch.Tensor, role: str
    ) -> list[torch.Tensor]:
        """Check for a tensor a rank, all of the kind of `model`, and this rank's of its size."""
        is_nested = len(lists) == 1 and not isinstance(lists[0], torch.Tensor)
        tensors = lists[0] if is_nested else lists
        if len(tensors) != self._size:
            raise ValueError(
                f"the {role} list must have a tensor for each of {self._size} ranks, "
                f"but has {len(tensors)}"
            )
        _, *checked = _alike([model, *tensors], role)
        if (count := checked[self._rank].numel()) != model.numel():
            raise ValueError(
                f"{role} {self._rank} of the list has {count} elements, "
                f"but this rank's own tensor has {model.numel()}"
            )
        return checked


def _quotient(total: torch.Tensor, divisor: int, is_unsigned: bool) -> torch.Tensor:
    """Divide int64 as NCCL does, towards zero. PyTorch itself cannot divide unsigned ones."""
    if not is_unsigned:
        return total.div(divisor, rounding_mode="trunc")
    half = (total >> 1) & torch.iinfo(torch.int64).max
    quotient = half // divisor * 2
    return quotient + (total - quotient * divisor >= divisor)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Return it with one axis, since counts go by the first. A contiguous one is not copied."""
    return resolved(tensor).detach().reshape(-1)


def _numels(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


# These check the lists of tensors that PyTorch passes.


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(
            "sparse and nested tensors are not supported, but for COO tensors in all_reduce; "
            "pass dense ones"
        )
    return tensor


def _only(tensors: Tensors | torch.Tensor) -> torch.Tensor:
    if not isinstance(tensors, (list, tuple)):
        return _dense(tensors)
    if len(tensors) != 1:
        raise ValueError(f"a rank passes one tensor to this call, not {len(tensors)}")
    return _dense(tensors[0])


def _on_one_device(tensors: Tensors) -> list[torch.Tensor]:
    if not tensors:
        raise ValueError("the list of tensors is empty")
    if len({tensor.device for tensor in tensors}) > 1:
        raise ValueError("the tensors of one call must be on one device")
    return list(map(_dense, tensors))


def _alike(tensors: Tensors, role: str) -> list[torch.Tensor]:
    """Check that all have the device and dtype of the first."""
    for tensor in tensors[1:]:
        if tensor.device != tensors[0].device or tensor.dtype != tensors[0].dtype:
            raise ValueError(
                f"an {role} is {tensor.dtype} on {tensor.device}, "
                f"but another tensor of the call is {tensors[0].dtype} on {tensors[0].device}"
            )
    return _on_one_device(tensors)


def _pairs(outputs: Tensors, inputs: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    return [
        (_alike([tensor, output], "output")[1], tensor)
        for output, tensor in zip(outputs, _on_one_device(inputs), strict=True)
    ]
