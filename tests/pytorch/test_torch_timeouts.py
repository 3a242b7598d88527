"""A timeout that is changed for a group, or given to one call, holds in place of the group's."""

import contextlib
import time
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.faults import NOTICE_SECONDS, SHORT_TIMEOUT, on_nodes
from support.ranks import catch, sleeping_barrier, world
from support.torch_groups import default_group, in_group

from allreduce import PeerTimeoutError
from allreduce.bootstrap.exit_policy import exit_policy

pytestmark = pytest.mark.usefixtures("with_torch")

SHORT, LONG = timedelta(seconds=SHORT_TIMEOUT), timedelta(seconds=60)
LATE_SECONDS = 2 * SHORT_TIMEOUT


def by_method(timeout):
    dist.group.WORLD.set_timeout(timeout)


def by_function(timeout):
    c10d = dist.distributed_c10d
    getattr(dist, "set_timeout", c10d._set_pg_timeout)(timeout)


def summed(tensor, timeout=None, async_op=False):
    opts = dist.AllreduceOptions()
    opts.asyncOp = async_op
    if timeout:
        opts.timeout = timeout
    dist.group.WORLD.allreduce([tensor], opts).wait()
    if tensor.is_cuda:
        torch.cuda.synchronize()
        dist.group.WORLD.runner.pipe.synchronize()  # It raises what the kernel has found.


@contextlib.contextmanager
def warm_group(device, nodes="aa"):
    """Yield a tensor on which a call is warm, in a group that may time out."""
    status = exit_policy.abort_status
    with on_nodes(nodes), default_group(device) as torch_device:
        summed(tensor := torch.ones(4, device=torch_device))
        dist.barrier()
        world().Barrier()
        yield tensor
    exit_policy.abort_status = status  # The timeout would abort MPI at exit.


def be_late(seconds=LATE_SECONDS):
    world().Barrier()
    time.sleep(seconds * world().rank)


def time_out(call, *arguments, **keywords):
    """Rank 0 makes a call to which rank 1 never comes."""
    if world().rank == 0:
        error, seconds = catch(PeerTimeoutError, call, *arguments, **keywords)
        assert SHORT_TIMEOUT * 0.9 < seconds < SHORT_TIMEOUT + NOTICE_SECONDS
        assert f"within {SHORT_TIMEOUT} s" in str(error)
        assert error.ranks == [1]
    sleeping_barrier()
    catch(PeerTimeoutError, dist.barrier)


def change_the_groups(device, change):
    with warm_group(device) as tensor:
        change(SHORT)
        change(LONG)
        be_late()
        summed(tensor)
        assert tensor.tolist() == [4] * 4
        change(SHORT)
        assert dist.group.WORLD._get_backend(tensor.device).options._timeout == SHORT
        time_out(summed, tensor)


@pytest.mark.smoke
@pytest.mark.parametrize("change", [by_method, by_function])
def test_a_groups_timeout_can_be_changed(job, device, change):
    job(2).run(change_the_groups, device, change)


def give_to_a_call(device, async_op):
    with warm_group(device) as tensor:
        by_method(SHORT)
        be_late()
        summed(tensor, LONG, async_op)
        assert tensor.tolist() == [4] * 4
        be_late()
        dist.group.WORLD.barrier(timeout=LONG).wait()
        time_out(summed, tensor)
    with warm_group(device) as tensor:
        opts = dist.AllreduceOptions()
        opts.timeout, opts.asyncOp = SHORT, async_op
        work = dist.group.WORLD.allreduce([tensor], opts)
        time.sleep(LATE_SECONDS * world().rank)
        summed(tensor)  # It has the group's timeout, although it may be made before that has ended.
        work.wait()
        assert tensor.tolist() == [8] * 4
        time_out(summed, tensor, SHORT, async_op)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_calls_own_timeout_holds_for_it_alone(job, device, async_op):
    job(2).run(give_to_a_call, device, async_op)


def beside_gloos_calls(device):
    rank, tensor = dist.get_rank(), torch.ones(4)
    opts = dist.AllreduceOptions()
    opts.timeout = SHORT
    dist.group.WORLD.allreduce([tensor], opts).wait()
    time.sleep(LATE_SECONDS * rank)
    (dist.send if rank else dist.recv)(tensor, 1 - rank)  # It has the group's timeout.

    by_method(SHORT)
    be_late()
    opts.timeout = LONG
    dist.group.WORLD.allreduce([sparse := tensor.to_sparse()], opts).wait()
    assert sparse.to_dense().tolist() == [4] * 4
    by_method(LONG)
    opts.timeout = SHORT
    if rank == 0:
        error, seconds = catch(RuntimeError, dist.group.WORLD.allreduce([sparse], opts).wait)
        assert "Timed out" in str(error)
        assert seconds < SHORT_TIMEOUT + NOTICE_SECONDS
    sleeping_barrier()


def test_a_sparse_sum_has_its_own_timeout_and_a_receive_the_groups(job):
    job(2).run(in_group, beside_gloos_calls, "cpu")


def lengthen_for_gloo():
    """Gloo has deadlines of its own, which must not come first."""
    status = exit_policy.abort_status
    with on_nodes("ab"), default_group("cpu", timeout=timedelta(seconds=3)):
        summed(tensor := torch.ones(4))
        by_method(LONG)
        be_late(6)
        sparse = dist.all_reduce(tensor.to_sparse(), async_op=True)
        summed(tensor)
        sparse.wait()
        assert tensor.tolist() == [4] * 4
    exit_policy.abort_status = status


@pytest.mark.slow
def test_a_longer_timeout_holds_between_nodes(job):
    job(2).run(lengthen_for_gloo)


def change_for_a_graph():
    with warm_group("gpu") as tensor:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            opts = dist.AllreduceOptions()
            opts.timeout, opts.asyncOp = LONG, False
            dist.group.WORLD.allreduce([tensor], opts)
        by_method(SHORT)

        def replay():
            graph.replay()
            dist.group.WORLD.runner.pipe.synchronize()

        time_out(replay)


@pytest.mark.gpu
def test_a_captured_call_has_the_groups_current_timeout(job):
    job(2).run(change_for_a_graph)


def bad_timeouts(device):
    with pytest.raises(TypeError, match="must be a timedelta, not 3"):
        by_method(3)
    with pytest.raises(ValueError, match="must be positive"):
        by_method(timedelta(0))
    summed(torch.ones(1))


def test_a_bad_timeout_is_refused(job):
    job(2).run(in_group, bad_timeouts, "cpu")
