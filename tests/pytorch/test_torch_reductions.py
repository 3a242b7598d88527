"""Every `ReduceOp` on every dtype, in every call that reduces."""

import functools
import operator
import runpy
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.torch_groups import assert_same, calls_so_far, finish, in_group, of_all, premul

from allreduce.dtypes import DTYPES, DType
from allreduce.torch import tensors
from allreduce.torch.translation import Translation

Op = dist.ReduceOp
INTEGERS = [
    getattr(torch, name) for name, row in DTYPES.items() if row.kind in ("signed", "unsigned")
]
SCALABLE = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]

pytestmark = pytest.mark.usefixtures("with_torch")


def in_every_call(device, own, op, expected, async_op):
    """Reduce six elements among three ranks. Complex ones would not pass `dist`'s functions."""
    rank, group = dist.get_rank(), dist.group.WORLD

    def call(method, options, *arguments):
        opts = options()
        opts.reduceOp, opts.asyncOp = op, async_op
        finish(method(*arguments, opts))

    total, first, second, reduced, whole = (own.to(device, copy=True) for _ in range(5))
    part, unequal = whole[:2].clone(), whole.split([1, 0, 5])[rank].clone()
    call(group.allreduce, dist.AllreduceOptions, [total])
    call(group.allreduce_coalesced, dist.AllreduceCoalescedOptions, [first, second])
    call(group.reduce, dist.ReduceOptions, [reduced])
    call(group._reduce_scatter_base, dist.ReduceScatterOptions, part, whole)
    call(group.reduce_scatter, dist.ReduceScatterOptions, [unequal], [list(whole.split([1, 0, 5]))])
    actual = [total, first, second, reduced, whole, part, unequal]
    wanted = [expected, expected, expected, own if rank else expected, own]
    wanted += [expected.chunk(3)[rank], expected.split([1, 0, 5])[rank]]
    assert [each.tolist() for each in actual] == [each.tolist() for each in wanted], (own.dtype, op)


def every_op(device, names):
    ways = {
        "sum": (Op.SUM, operator.add),
        "prod": (Op.PRODUCT, operator.mul),
        "min": (Op.MIN, torch.minimum),
        "max": (Op.MAX, torch.maximum),
        "and": (Op.BAND, operator.and_),
        "or": (Op.BOR, operator.or_),
        "xor": (Op.BXOR, operator.xor),
    }
    cases = [(DTYPES[name], op) for name in names for op in DTYPES[name].ops if op in ways]
    for number, (row, op) in enumerate(cases):
        dtype, (reduce_op, combine) = getattr(torch, row.name), ways[op]
        values = of_all(dtype=torch.int64)
        if row.kind == "bool":
            values = [each > 2 for each in values]
        elif row.kind == "complex":
            values = [each + 1j * each.flip(0) for each in values]
        elif row.kind != "unsigned":
            values = [each - 3 for each in values]
        own, expected = values[dist.get_rank()], functools.reduce(combine, values)
        in_every_call(device, own.to(dtype), reduce_op, expected.to(dtype), number % 2 == 1)
    assert calls_so_far() == 5 * len(cases)

    mask = torch.ones(2, dtype=torch.bool, device=device)
    dist.all_reduce(mask)
    assert mask.view(torch.uint8).tolist() == [1, 1]


def test_every_op_of_every_dtype(job, device):
    # On a GPU each pair has kernels to compile.
    few = ["bool", "int16", "complex64", "float8_e4m3fn"]
    job(3).run(in_group, every_op, device, list(DTYPES) if device == "cpu" else few)


def integer_averages(device):
    """NCCL adds in the dtype, which wraps, and then divides towards zero."""
    for number, dtype in enumerate(INTEGERS):
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        columns = [(1, 1, 0), (7, 8, 2), (high, 0, 0), (high - 9, 3, 2), (high, high, high)]
        columns.append((-7, 1, -2) if low else (0, 0, 0))
        sums = [(sum(column) - low) % (high - low + 1) + low for column in columns]
        means = [abs(total) // 3 * (-1 if total < 0 else 1) for total in sums]
        own = torch.tensor([column[dist.get_rank()] for column in columns], dtype=dtype)
        in_every_call(device, own, Op.AVG, torch.tensor(means, dtype=dtype), number % 2 == 1)

    steps = torch.tensor(dist.get_rank() + 1, device=device)  # As Lightning logs it.
    mixed = [steps.clone(), steps.short() * 2]
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = Op.AVG
    with pytest.raises(TypeError, match="AVG of both integers and other"):
        dist.group.WORLD.allreduce_coalesced([steps, steps.float()], options)
    dist.all_reduce(steps, Op.AVG)
    with dist._coalescing_manager():
        for tensor in mixed:
            dist.all_reduce(tensor, Op.AVG)
    assert [each.item() for each in (steps, *mixed)] == [2, 2, 4]


def test_the_average_of_integers_is_nccls(job, device):
    job(3).run(in_group, integer_averages, device)


def scaled_sums(device):
    """Each rank has a factor of its own."""
    factor = 0.5 ** dist.get_rank()
    factors = [factor, torch.tensor([factor], device=device), torch.tensor([[factor]]).double()]
    expected = sum(each * 0.5**rank for rank, each in enumerate(of_all()))
    for number, dtype in enumerate(SCALABLE):
        own = of_all(dtype=dtype)[dist.get_rank()]
        for given in factors:
            in_every_call(device, own, premul(given), expected.to(dtype), number % 2 == 1)
    lone = torch.ones((), dtype=torch.float16, device=device)
    with torch.autocast("cpu"):
        dist.all_reduce(lone, premul(torch.tensor([2.0], device=device)))
        dist.reduce(lone, 0, premul(0.5))
    assert lone.item() == (6 if dist.get_rank() else 9)


def test_premul_sum_takes_a_float_or_a_tensor(job, device):
    job(3).run(in_group, scaled_sums, device)


def alone(device):
    group, _ = dist.new_subgroups(1)
    for op, expected in [(Op.AVG, [3, -5]), (premul(0.5), [1.5, -2.5])]:
        tensor = torch.tensor([3, -5], device=device).to(torch.tensor(expected).dtype)
        dist.reduce(tensor, dist.get_rank(), op, group)
        assert tensor.tolist() == expected


def test_in_a_group_of_one(job, device):
    job(3).run(in_group, alone, device)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_unpacking_after_a_failed_call_changes_nothing(rank):
    """On a GPU it is queued before the ranks have met. Here the call is simply left out."""
    integers, floats = torch.tensor([7, -9, 2]), torch.tensor([7.0, -9.0, 2.0])
    average = Op(Op.AVG)
    cases = [
        (Translation.allreduce, [integers], average),
        (Translation.allreduce, [torch._neg_view(floats)], premul(0.5)),
        (Translation.allreduce_many, [floats, floats], Op(Op.SUM)),
        (Translation.allreduce_many, [floats], premul(0.5)),
        (Translation.reduce, [floats], premul(0.5), rank),
        (Translation.reduce_scatter, integers, integers.repeat(3), average),
    ]
    for collective, *arguments in cases:
        collective(translation := Translation(rank, 3), *arguments)
        translation.unpack()
        assert_same([integers, floats], [torch.tensor([7, -9, 2]), torch.tensor([7.0, -9.0, 2.0])])


def test_a_dtype_that_pytorch_lacks_needs_no_change_in_the_backend():
    row = DType("unknown_to_pytorch", 2, "float", "NCCL_UNKNOWN")
    with mock.patch.dict(DTYPES, {row.name: row}):
        for_nccl = runpy.run_path(tensors.__file__)["for_nccl"]
    assert for_nccl(tensor := torch.ones(2)) is tensor


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint32, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)], ids=str)
def test_nccl_sends_the_bytes_of_a_dtype_that_it_lacks(dtype, shape):
    tensor = torch.zeros(7, dtype=dtype)[1:][: torch.Size(shape).numel()].view(shape)
    sent = tensors.for_nccl(tensor)
    assert (sent.dtype, len(sent), sent.data_ptr()) == (
        torch.uint8,
        tensor.nbytes,
        tensor.data_ptr(),
    )
