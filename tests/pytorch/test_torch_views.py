"""Views in the calls of a pipeline, Gloo and NCCL: their elements pair by logical index."""

import itertools
import json

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.job import DEADLINE
from support.ranks import catch, world
from support.torch_groups import assert_same, finish, in_group, of_all, of_rank, premul

from allreduce import MismatchError
from allreduce.bootstrap.waiting import becomes_true

SHAPE = (4, 2, 3, 2)
GUARD = 77
PRODUCT = dist.ReduceOp.PRODUCT
MIXED = "cuda:allreduce,cpu:gloo"

# Each picks a tensor of a shape from a flat one of more than twice the count.
LAYOUTS = {
    "strided": lambda flat, shape: flat[: 2 * shape.numel()].view(*shape, 2)[..., 1],
    "transposed": lambda flat, shape: flat[: shape.numel()].view(shape[::-1]).permute(3, 2, 1, 0),
    "offset": lambda flat, shape: flat[3 : 3 + shape.numel()].view(shape),
    "channels_last": lambda flat, shape: (
        flat[: shape.numel()].view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
    ),
    "negated": lambda flat, shape: torch._neg_view(flat[: shape.numel()].view(shape)),
}

pytestmark = pytest.mark.usefixtures("with_torch")


class Views:
    """Makes tensors of one layout, and checks that the memory around them stays as it was."""

    def __init__(self, layout, device):
        self._pick, self._place, self._made = LAYOUTS[layout], device, []

    def of(self, values):
        flat = torch.full([2 * values.numel() + 3], GUARD, dtype=values.dtype, device=self._place)
        view = self._pick(flat, values.shape)
        self._made.append((flat, view))
        return view.copy_(values)

    def own(self, dtype=torch.float32):
        return self.of(of_rank(dist.get_rank(), SHAPE, dtype))

    def zeros(self, rows=SHAPE[0], dtype=torch.float32):
        return self.of(torch.zeros(rows, *SHAPE[1:], dtype=dtype))

    def assert_guards_are_whole(self):
        for flat, view in self._made:
            view.fill_(-GUARD if view.is_neg() else GUARD)
            assert flat.eq(GUARD).all()


def product():
    return torch.stack(of_all(SHAPE)).prod(0)


def half(tensor, rank):
    return tensor.chunk(2)[rank]


# Each makes a call on two ranks, and returns its work, its outputs and what they must then hold.


def all_reduce(views, rank, **how):
    tensor = views.own()
    return dist.all_reduce(tensor, PRODUCT, **how), tensor, product()


def int8_sum(views, rank, **how):
    tensor = views.own(torch.int8)
    return dist.all_reduce(tensor, **how), tensor, sum(of_all(SHAPE, torch.int8))


def integer_average(views, rank, **how):
    tensor = views.own(torch.int32)
    work = dist.all_reduce(tensor, dist.ReduceOp.AVG, **how)
    return work, tensor, sum(of_all(SHAPE, torch.int32)) // 2


def scaled_sum(views, rank, **how):
    tensor = views.own()
    return dist.all_reduce(tensor, premul(0.5), **how), tensor, sum(of_all(SHAPE)) / 2


def all_reduce_coalesced(views, rank, **how):
    tensors = [views.own(), views.own()]
    return dist.all_reduce_coalesced(tensors, PRODUCT, **how), tensors, [product()] * 2


def reduce(views, rank, **how):
    tensor = views.own()
    work = dist.reduce(tensor, 1, PRODUCT, **how)
    return (work, tensor, product()) if rank == 1 else (work, [], [])


def reduce_scatter_tensor(views, rank, **how):
    output = views.zeros(2)
    work = dist.reduce_scatter_tensor(output, views.own(), PRODUCT, **how)
    return work, output, half(product(), rank)


def unequal_reduce_scatter(views, rank, **how):
    output = views.zeros([1, 3][rank])
    parts = list(map(views.of, of_rank(rank, SHAPE).split([1, 3])))
    work = dist.reduce_scatter(output, parts, **how)
    return work, output, sum(of_all(SHAPE)).split([1, 3])[rank]


def gather(views, rank, **how):
    outputs = [views.zeros(), views.zeros()] if rank == 0 else []
    work = dist.gather(views.own(), outputs or None, 0, **how)
    return work, outputs, of_all(SHAPE)[: len(outputs)]


def scatter(views, rank, **how):
    output, inputs = views.zeros(), list(map(views.of, of_all(SHAPE))) if rank == 1 else None
    return dist.scatter(output, inputs, 1, **how), output, of_rank(rank, SHAPE)


def all_to_all_single(views, rank, **how):
    output = views.zeros()
    work = dist.all_to_all_single(output, views.own(), **how)
    return work, output, torch.cat([half(each, rank) for each in of_all(SHAPE)])


def all_to_all(views, rank, **how):
    outputs = [views.zeros(2), views.zeros(2)]
    work = dist.all_to_all(outputs, list(map(views.of, of_rank(rank, SHAPE).chunk(2))), **how)
    return work, outputs, [half(each, rank) for each in of_all(SHAPE)]


def send_and_recv(views, rank, async_op):
    tensor = views.own()
    work = dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)
    return work if async_op else finish(work), tensor, of_rank(1, SHAPE)


def batch_isend_irecv(views, rank, async_op):
    output = views.zeros()
    calls = [(dist.isend, views.own()), (dist.irecv, output)]
    works = dist.batch_isend_irecv([dist.P2POp(*call, 1 - rank) for call in calls])
    for work in works[: -1 if async_op else None]:
        work.wait()
    return works[-1] if async_op else None, output, of_rank(1 - rank, SHAPE)


def coalescing(views, rank, async_op):
    tensors = [views.own(), views.own()]
    with dist._coalescing_manager(None, tensors[0].device, async_ops=async_op) as batch:
        for tensor in tensors:
            dist.all_reduce(tensor, PRODUCT)
    batch.wait()
    return None, tensors, [product()] * 2


def functional_in_place(views, rank, async_op):
    tensor, ops = views.own(), torch.ops._c10d_functional
    ops.wait_tensor(ops.all_reduce_(tensor, "product", dist.group.WORLD.group_name))
    return None, tensor, product()


def functional_all_gather_out(views, rank, async_op):
    """PyTorch's own kernel of this one would bypass a process group in Python."""
    output, ops = views.zeros(8), torch.ops._c10d_functional
    name = dist.group.WORLD.group_name
    ops.wait_tensor(ops.all_gather_into_tensor_out(views.own(), 2, name, out=output))
    return None, output, torch.cat(of_all(SHAPE))


def all_gather_coalesced(views, rank, **how):
    outputs = [[views.zeros()], [views.zeros()]]
    work = dist.all_gather_coalesced(outputs, [views.own()], **how)
    return work, outputs, [[each] for each in of_all(SHAPE)]


def recv_from_any_rank(views, rank, async_op):
    tensor = views.own()
    work = dist.isend(tensor, 0) if rank else dist.irecv(tensor)
    return work if async_op else finish(work), tensor, of_rank(1, SHAPE)


def unequal_all_gather(views, rank, **how):
    outputs, parts = [views.zeros(1), views.zeros(3)], list(of_rank(0, SHAPE).split([1, 3]))
    return dist.all_gather(outputs, views.of(parts[rank]), **how), outputs, parts


def broadcast(views, rank, **how):
    tensor = views.own()
    return dist.broadcast(tensor, 1, **how), tensor, of_rank(1, SHAPE)


def all_gather(views, rank, **how):
    outputs = [views.zeros(), views.zeros()]
    return dist.all_gather(outputs, views.own(), **how), outputs, of_all(SHAPE)


def all_gather_into_tensor(views, rank, **how):
    output = views.zeros(8)
    return dist.all_gather_into_tensor(output, views.own(), **how), output, torch.cat(of_all(SHAPE))


CALLS = [
    all_reduce,
    int8_sum,
    all_reduce_coalesced,
    reduce,
    reduce_scatter_tensor,
    unequal_reduce_scatter,
    gather,
    scatter,
    all_to_all_single,
    send_and_recv,
    batch_isend_irecv,
    coalescing,
    functional_in_place,
    functional_all_gather_out,
    broadcast,
    all_gather,
    all_gather_into_tensor,
]
# Each of PyTorch's backends lacks some calls.
GLOO_CALLS = [*CALLS, all_gather_coalesced, recv_from_any_rank]
NCCL_CALLS = [*CALLS, unequal_all_gather, all_to_all]
OUR_CALLS = [*NCCL_CALLS, all_gather_coalesced, integer_average, scaled_sum]
CALLS_ON = {"cpu": [*OUR_CALLS, recv_from_any_rank], "gpu": OUR_CALLS}


def in_every_layout(device, calls):
    """The two ranks never have the same one."""
    rank, layouts = dist.get_rank(), list(LAYOUTS)
    for call, index, async_op in itertools.product(calls, range(len(layouts)), (False, True)):
        if "functional" in call.__name__ and "negated" in (layouts[index], layouts[index - 1]):
            continue  # PyTorch gives these a copy, and copies it back before any backend has ended.
        views = Views(layout := layouts[index - rank], device)
        work, outputs, expected = call(views, rank, async_op=async_op)
        if isinstance(work, torch._C.Future):
            work.wait()
        else:
            finish(work)
        try:
            assert_same(outputs, expected)
            views.assert_guards_are_whole()
        except AssertionError as error:
            error.add_note(f"in {call.__name__}, {layout}, {async_op=}")
            raise


@pytest.mark.smoke
def test_views_in_every_call(job, device):
    job(2).run(in_group, in_every_layout, device, CALLS_ON[device])


def test_views_on_the_other_device_of_a_mixed_group(job):
    job(2).run(in_group, in_every_layout, "cpu", GLOO_CALLS, backend=MIXED)


@pytest.mark.gpu
def test_views_on_a_gpu_that_is_left_to_nccl(job):
    job(2).run(in_group, in_every_layout, "gpu", NCCL_CALLS, backend="cpu:allreduce,cuda:nccl")


def handed_to_gloo(device, folder):
    """Gloo's allgather happens to get views right, so only its arguments show the staging."""
    views = Views("channels_last", device)
    with torch.profiler.profile(record_shapes=True) as profile:
        functional_all_gather_out(views, dist.get_rank(), async_op=True)
    profile.export_chrome_trace(str(trace := folder / f"{dist.get_rank()}.json"))
    events = json.loads(trace.read_text())["traceEvents"]
    (call,) = (each for each in events if each["name"] == "c10d::_allgather_base_")
    assert call["args"]["Input Strides"][:2] == [[12, 6, 2, 1]] * 2


def test_no_view_reaches_a_backend_through_a_functional_collective(job, tmp_path):
    job(2).run(in_group, handed_to_gloo, "cpu", tmp_path, backend=MIXED)


def back_to_back(device):
    """Gloo's thread frees a call's tensors, for which it needs the GIL, as the next call begins."""
    ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    for _ in range(2000):
        output = ops.all_gather_into_tensor_out(torch.ones(2), 2, name, out=torch.zeros(4))
        assert ops.wait_tensor(output).sum() == 4
        del output


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["allreduce", MIXED, "gloo"])
def test_the_wrapped_operator_does_not_deadlock_with_gloo(job, backend):
    job(2).run(in_group, back_to_back, "cpu", backend=backend)


def without_a_wait(device):
    rank = dist.get_rank()
    views = Views("strided", device)
    for call in (all_reduce, reduce_scatter_tensor, all_to_all_single):
        work, output, expected = call(views, rank, async_op=True)
        assert_same(work.get_future().wait(), [expected])
        assert_same(output, expected)

        work, output, expected = call(views, rank, async_op=True)
        assert becomes_true(work.is_completed, DEADLINE)
        assert_same(output, expected)

        output, expected = call(views, rank, async_op=True)[1:]
        dist.barrier()
        assert_same(output, expected)

    output, expected = send_and_recv(views, rank, async_op=True)[1:]
    assert becomes_true(lambda: output.cpu().equal(expected), DEADLINE)
    dist.barrier()


def test_futures_polls_and_dropped_works_copy_back_into_the_view(job, device):
    job(2).run(in_group, without_a_wait, device)


def other_tensors(device):
    rank = dist.get_rank()
    matrix = torch.tensor([[1, 2], [3, 4], [5, 6]], device=device) + 10 * rank
    dist.all_reduce(matrix[:, 0], PRODUCT)
    assert matrix.T.tolist() == [[11, 39, 75], [each + 10 * rank for each in (2, 4, 6)]]

    expanded, output = torch.full([1], rank + 1.0, device=device).expand(4), matrix.new_empty(4)
    dist.all_to_all_single(output, expanded.long()[:1].expand(4))
    assert output.tolist() == [1, 1, 2, 2]
    total = expanded if rank else expanded.clone()  # Only the root's is written.
    dist.reduce(total, 0, PRODUCT)
    assert total.tolist() == [2] * 4

    weights = torch.full([2, 2], rank + 2.0, device=device, requires_grad=True)
    dist.all_reduce(weights.T, PRODUCT)
    assert weights.eq(6).all()
    with torch.inference_mode():
        frozen = torch.full([2, 2], rank + 2.0, device=device)
    dist.all_reduce(frozen.T, PRODUCT, async_op=True).wait()
    assert frozen.eq(6).all()

    # Only the group's own methods take conjugates.
    number, group = torch.tensor([1 + 2j], device=device) * rank, dist.group.WORLD
    (group.send([number.conj()], 0, 0) if rank else group.recv([number], 1, 0)).wait()
    assert number.item() == (1 + 2j if rank else 1 - 2j)
    for is_lazy in (False, False, True):  # The warm path must not take it for its like.
        number = torch.tensor([1 + 2j], device=device)
        view = number.conj() if is_lazy and rank else number
        group.allreduce([view]).wait()
        assert view.item() == (2 if is_lazy else 2 + 4j)


def test_expanded_inputs_parameters_and_conjugates(job, device):
    job(2).run(in_group, other_tensors, device)


def overlapping_outputs(device):
    rank, ones = dist.get_rank(), torch.ones(4, device=device)
    for output in (ones[:1].expand(4), ones.unfold(0, 2, 1)):
        with pytest.raises(ValueError, match="overlap in memory"):
            dist.all_reduce(output, PRODUCT)
        with pytest.raises(ValueError, match="overlap in memory"):
            dist.irecv(output, 1 - rank)
        with pytest.raises(ValueError, match="overlap in memory"):
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, output, 1 - rank)])
    dist.all_reduce(ones)
    assert ones.eq(2).all()
    world().Barrier()
    if rank == 1:
        catch(ValueError, dist.all_reduce, torch.ones(1).expand(4), PRODUCT)
        catch(MismatchError, dist.barrier)
    else:
        catch(MismatchError, dist.all_reduce, torch.ones(4), PRODUCT)


def test_an_output_that_overlaps_itself_is_an_argument_error(job, device):
    job(2).run(in_group, overlapping_outputs, device)
