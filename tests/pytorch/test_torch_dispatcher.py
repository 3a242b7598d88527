"""PyTorch's profiler, dispatch modes, tracing and autograd see our calls as they see Gloo's."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support.torch_groups import assert_same, calls_so_far, finish, in_group, of_all, premul
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401  # Needed before PyTorch 2.13.
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.usefixtures("with_torch")

Op = dist.ReduceOp
# What `every_call` leaves in a profile: the title and the sizes of the inputs, on rank 0.
EVENTS = [
    ("all_reduce", [[2, 3]]),
    ("all_reduce", [[2], [5]]),
    ("reduce", [[4]]),
    ("broadcast", [[4]]),
    ("all_gather", [[3]]),
    ("all_gather", [[4]]),
    ("reduce_scatter", [[6]]),
    ("gather", [[3]]),
    ("scatter", [[3], [3]]),
    ("all_to_all", [[4]]),
    ("barrier", []),
]


def every_call(device, group=None, async_op=False):
    """Make one of each kind on 2 ranks, and return the results."""
    rank, results = dist.get_rank(), []

    def new(*shape):
        return torch.full(shape, rank + 1.0, device=device)

    def call(collective, output, *arguments):
        if work := collective(output, *arguments, group=group, async_op=async_op):
            work.wait()
        results.append(output)

    call(dist.all_reduce, new(2, 3), Op.MAX)
    call(dist.all_reduce_coalesced, [new(2), new(5)])
    call(dist.reduce, new(4), 0)
    results[-1] = results[-1] * (rank == 0)  # Gloo leaves partial sums on the others.
    call(dist.broadcast, new(4), 1)
    call(dist.all_gather, [new(3), new(3)], new(3))
    call(dist.all_gather_into_tensor, new(8), new(4))
    call(dist.reduce_scatter_tensor, new(3), new(6))
    results.append(parts := None if rank else [new(3), new(3)])
    finish(dist.gather(new(3), parts, 0, group, async_op))
    call(dist.scatter, new(3), parts, 0)
    call(dist.all_to_all_single, new(4), new(4), [2, 2], [2, 2])
    finish(dist.barrier(group, async_op))
    return results


def exchange(device, group=None):
    rank, received = dist.get_rank(), torch.zeros(7, device=device)
    sent = torch.full([7], rank + 1.0, device=device)
    batch = [
        dist.P2POp(op, x, 1 - rank, group) for op, x in [(dist.isend, sent), (dist.irecv, received)]
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received


def events_of(profiler, prefix):
    events = [each for each in profiler.events() if each.name.startswith(prefix)]
    return [each for each in events if each.device_type == torch.autograd.DeviceType.CPU]


def profiled(device, async_op):
    expected = every_call(device)
    before = calls_so_far()
    every_call(device)
    calls = calls_so_far() - before
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        assert_same(every_call(device, async_op=async_op), expected)
    assert calls_so_far() == before + 2 * calls, "the pipeline made them"
    assert len(events_of(profiler, "c10d::")) == len(EVENTS)
    return [(each.name, each.input_shapes) for each in events_of(profiler, "allreduce:")]


@pytest.mark.smoke
@pytest.mark.parametrize("async_op", [False, True])
def test_a_profile_has_each_call_with_its_sizes(job, device, async_op):
    events = job(2).run(in_group, profiled, device, async_op)[0]
    assert events == [(f"allreduce:{title}", shapes) for title, shapes in EVENTS]


def profiled_sends(device):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        assert exchange(device).tolist() == [2 - dist.get_rank()] * 7
    assert not events_of(profiler, "gloo:")
    return [(each.name, each.input_shapes) for each in events_of(profiler, "allreduce:")]


def test_a_profile_has_each_send_and_receive_once(job, device):
    expected = [("allreduce:send", [[7]]), ("allreduce:recv", [[7]])]
    assert job(2).run(in_group, profiled_sends, device) == [expected] * 2


def profiled_kernels(device):
    model = DistributedDataParallel(torch.nn.Linear(512, 512, device=device))
    tensor = torch.ones(512, device=device)
    for _ in range(2):
        model(tensor).sum().backward()
    with profile(record_shapes=True) as profiler:
        model(tensor).sum().backward()
        dist.barrier()
    (event,) = events_of(profiler, "allreduce:all_reduce")
    assert event.input_shapes == [[512 * 513]]
    (operator,) = events_of(profiler, "c10d::allreduce_")
    assert (operator.device_time_total > 0) == tensor.is_cuda


def test_ddps_buckets_are_in_a_profile_with_their_kernels(job, device):
    job(2).run(in_group, profiled_kernels, device)


class Recorder(TorchDispatchMode):
    """Notes each collective's operator and group."""

    def __init__(self):
        super().__init__()
        self.operators, self.groups = [], set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.operators.append(str(operator))
        for described, given in zip(operator._schema.arguments, arguments, strict=False):
            if described.name == "process_group":
                self.groups.add(dist.ProcessGroup.unbox(given))
        return operator(*arguments, **keywords or {})


def under_modes(device):
    gloo, cpu = dist.new_group(backend="gloo"), torch.device("cpu")
    with CommDebugMode() as their_counts, Recorder() as theirs:
        expected = every_call(cpu, gloo), exchange(cpu, gloo)
    before = calls_so_far()
    with CommDebugMode() as our_counts, Recorder() as ours:
        results = every_call(device), exchange(device)
    assert_same(results, expected)
    assert calls_so_far() - before == len(EVENTS) - 1, "all but the barrier count"
    assert ours.groups == {dist.group.WORLD}
    assert our_counts.get_comm_counts() == their_counts.get_comm_counts() != {}
    collectives = [[name for name in each.operators if "c10d" in name] for each in (ours, theirs)]
    assert collectives[0] == collectives[1]
    assert set(ours.operators) <= set(theirs.operators), "our own copies are hidden"


@pytest.mark.smoke
def test_modes_see_the_operators_that_gloo_shows_them(job, device):
    job(2).run(in_group, under_modes, device)


def watched_on_one_rank(device):
    own, total = of_all()[dist.get_rank()].to(device), sum(of_all())
    for watcher in (Recorder, profile):
        with watcher() if dist.get_rank() else contextlib.nullcontext():
            halved, sparse = own.clone(), own.to_sparse()
            dist.all_reduce(halved, premul(0.5))
            finish(dist.all_reduce(sparse, async_op=True))
            pending = functional.all_reduce(own, "sum", dist.group.WORLD)
            dist.all_reduce(pending)  # A subclass, which unwraps itself.
            dist.group.WORLD.allreduce(bare := own.clone()).wait()
            with pytest.raises(ValueError, match="overlap in memory"):
                dist.all_reduce(own[:1].expand(3))
        assert_same(
            (halved, sparse.to_dense(), pending + 0, bare), (total / 2, total, total * 2, total)
        )


def test_ranks_may_differ_in_what_watches_them(job, device):
    job(2).run(in_group, watched_on_one_rank, device)


class Keeper(TorchDispatchMode):
    """Keeps what a sum returns, as selective checkpointing does, and makes a call of its own."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace != "c10d":
            return operator(*arguments, **keywords or {})
        dist.group.WORLD.monitored_barrier(timedelta(seconds=60))
        self.kept = operator(*arguments, **keywords or {})
        return self.kept


def keep_a_work(device):
    tensor = torch.ones(3, device=device)
    with Keeper() as keeper:
        dist.all_reduce(tensor, async_op=True)
    dist.Work.unbox(keeper.kept[1]).wait()
    assert tensor.tolist() == [2] * 3


def test_a_mode_may_keep_a_work(job, device):
    job(2).run(in_group, keep_a_work, device)


def subclasses_on_threads(device):
    def sum_often(group):
        for _ in range(300):
            dist.all_reduce(pending := functional.all_reduce(torch.ones(1), "sum", group))
        return pending.item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sum_often, [dist.new_group(), dist.new_group()])) == [4, 4]


def test_threads_may_pass_subclasses_to_their_own_groups(job):
    job(2).run(in_group, subclasses_on_threads, "cpu")


def on_a_mixed_groups_other_device(device):
    with Recorder() as recorder:
        dist.all_reduce(torch.ones(1))
    assert recorder.groups == {dist.group.WORLD}
    with FakeTensorMode():
        dist.all_reduce(torch.ones(1))
    assert not dist.group.WORLD._fallback._is_needed(), "or its end would wait for that call"


def test_modes_see_a_mixed_group_too(job):
    job(2).run(in_group, on_a_mixed_groups_other_device, "cpu", backend="cpu:gloo,cuda:allreduce")


def without_data(device):
    before = calls_so_far()
    if dist.get_rank() == 0:  # No peer is waited for.
        dist.all_reduce(torch.ones(3, device="meta"))
        dist.send(torch.ones(3, device="meta"), 1)
        with FakeTensorMode():
            fake = torch.ones(3, device=device)
            finish(dist.all_gather_into_tensor(fake.new_empty(6), fake, async_op=True))
            backend = dist.group.WORLD._get_backend(device)
            assert len(backend.allocate_tensor(3, dtype=fake.dtype, device=device)) == 3
        dist.broadcast(fake, 1)
    assert calls_so_far() == before
    assert dist.group.WORLD._get_sequence_number_for_group() == 0


def test_meta_and_fake_tensors_are_not_sent(job, device):
    job(2).run(in_group, without_data, device)


def traced(device):
    def step(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled)
        return doubled + 1

    own = of_all()[dist.get_rank()].to(device)
    graph = make_fx(step)(own)
    assert torch.ops.c10d.allreduce_.default in [node.target for node in graph.graph.nodes]
    assert calls_so_far() == 1
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="to trace"):
        torch.jit.trace(step, own)  # It would leave the call out. Gloo's refuses too.


def test_tracing_records_the_operator(job, device):
    job(2).run(in_group, traced, device)


def backward_through_a_sum(device):
    weights = torch.ones(3, device=device, requires_grad=True)
    for _ in range(2):  # The second time, the call is warm.
        dist.all_reduce(total := weights * 2)
        with pytest.warns(UserWarning, match="c10d::allreduce_: an autograd kernel was not"):
            total.sum().backward()
        assert total.tolist() == [4] * 3
    with torch.no_grad():
        dist.all_reduce(weights)
    with warnings.catch_warnings(action="error"):
        weights.sum().backward()
    for watcher in (contextlib.nullcontext, profile, Recorder):
        with watcher():
            dist.all_gather_into_tensor(gathered := weights.new_empty(6), weights)
        assert not gathered.requires_grad


def test_a_backward_pass_through_a_sum_warns(job, device):
    job(2).run(in_group, backward_through_a_sum, device)


def sequence_numbers(device):
    group, tensor = dist.group.WORLD, torch.ones(2, device=device)
    calls = [
        *[lambda: dist.all_reduce(tensor)] * 2,
        *[lambda: dist.all_reduce(tensor, async_op=True).wait()] * 2,
        lambda: dist.all_gather([tensor.clone(), tensor.clone()], tensor),
        dist.barrier,
    ]
    for number, call in enumerate(calls):
        assert group._get_sequence_number_for_group() == number
        call()
    assert dist.new_group()._get_sequence_number_for_group() == 0


def test_the_sequence_number_counts_a_groups_calls(job, device):
    job(2).run(in_group, sequence_numbers, device)


def gather_into_one_tensor(device):
    own = of_all()[dist.get_rank()].to(device)
    for watcher in (contextlib.nullcontext, profile, Recorder):
        whole = own.new_zeros(12) if dist.get_rank() == 1 else None
        with watcher():
            dist.gather_single(own, whole, dst=1)
        assert whole is None or whole.tolist() == torch.cat(of_all()).tolist()
    assert calls_so_far() == 3


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="it is new in PyTorch 2.14")
def test_gather_single(job, device):
    job(2).run(in_group, gather_into_one_tensor, device)
