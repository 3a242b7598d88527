"""Programs that lose ranks and carry on: `shrinking.py DEVICE SCENARIO...`.

Under a launcher this is one rank. Else it forks each scenario's ranks, which meet through `env://`,
and prints their exit codes.
"""

import gc
import os
import signal
import socket
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT

from allreduce import PeerLostError, SetupError
from allreduce.bootstrap.processes import birth_of
from allreduce.bootstrap.waiting import becomes_true

SECONDS = 60
FIRST_RANK = None  # This process's rank before any shrink.


def total(device, group=None):
    """Return the sum of the members' first ranks, each plus one."""
    tensor = torch.full([3], FIRST_RANK + 1.0, device=device)
    dist.all_reduce(tensor, group=group)
    dist.barrier(group)
    return tensor[0].item()


def signal_rank(rank, number):
    """Have a rank signal itself once all have left their last call, and return its process."""
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    store = dist.group.WORLD.get_group_store()
    store.set(f"idle {dist.get_rank()}", "yes")
    if dist.get_rank() == rank:
        store.wait([f"idle {each}" for each in range(len(pids))])
        os.kill(os.getpid(), number)
    elif number == signal.SIGKILL:
        assert becomes_true(lambda: not birth_of(pids[rank]), SECONDS)
    else:
        assert becomes_true(dist.group.WORLD.runner.processes[rank].is_stopped, SECONDS)
    return pids[rank]


def killed(device):
    """The survivors see the first death, and not the second. They never destroy their group."""
    signal_rank(1, signal.SIGKILL)
    try:
        total(device)
    except PeerLostError as error:
        dist.shrink_group(error.ranks, shrink_flags=SHRINK_ABORT)
    assert total(device) == 1 + 3 + 4
    signal_rank(2, signal.SIGKILL)
    dist.shrink_group([2])
    assert total(device) == 1 + 3


def killed_in_a_subgroup(device):
    """The default group loses the rank too, which must not fail its end."""
    group = dist.new_group([0, 2, 3])
    signal_rank(2, signal.SIGKILL)
    if FIRST_RANK == 1:  # It is no member, and so does not deal with the loss.
        with pytest.raises(PeerLostError):
            dist.barrier()
        return
    if FIRST_RANK == 0:
        with pytest.raises(SetupError, match="rank 1 died or exited") as caught:
            dist.shrink_group([2], group)
        assert caught.value.ranks == [1]
    group = dist.shrink_group([1], group)
    assert total(device, group) == 1 + 4
    dist.destroy_process_group()


def stopped(device):
    """The rank wakes while the survivors work, and makes the call that they have broken off."""
    total(device)
    tensor = torch.ones(3, device=device)
    pid = signal_rank(1, signal.SIGSTOP)
    if FIRST_RANK == 1:
        with pytest.raises(PeerLostError, match="shrank its process group"):
            total(device)
        return
    works = [dist.all_reduce(tensor, async_op=True), dist.irecv(torch.ones(1), 1)]
    dist.shrink_group([1], shrink_flags=SHRINK_ABORT)
    for work in works:
        with pytest.raises(PeerLostError, match="broke off the calls that were pending"):
            work.wait()
    if FIRST_RANK == 0:
        os.kill(pid, signal.SIGCONT)
    is_awake = torch.ones(1)
    while is_awake:
        assert total(device) == 1 + 3
        is_awake[0] = birth_of(pid) is not None
        dist.broadcast(is_awake, 0)
    dist.destroy_process_group()


def store_killed(device):
    signal_rank(0, signal.SIGKILL)
    with pytest.raises(SetupError, match=r"(?s)its store is gone.*must outlive"):
        dist.shrink_group([0])
    dist.destroy_process_group()


def store_stopped(device):
    signal_rank(0, signal.SIGSTOP)
    with pytest.raises(SetupError, match=r"(?s)its store did not answer.*must outlive"):
        dist.shrink_group([0], pg_options={"timeout": 0.1})
    dist.destroy_process_group()


def launched(device):
    """Rank 0 is idle while the survivors break their calls off, and then just ends."""
    store, backend = dist.group.WORLD.get_group_store(), dist.get_backend()
    total(device)
    if FIRST_RANK == 0:
        store.wait(["shrunk"])
        return
    dist.all_reduce(torch.ones(3, device=device), async_op=True)
    group = dist.shrink_group([0], shrink_flags=SHRINK_ABORT)
    store.set("shrunk", "yes")
    assert (dist.get_backend(), group.name()) == (backend, backend)
    assert total(device) == total(device, dist.new_group()) == 2 + 3
    dist.destroy_process_group()
    print("carried on", flush=True)


RANKS = {killed: 4, killed_in_a_subgroup: 4, stopped: 3, store_killed: 2, store_stopped: 2}


def run_rank(scenario, kind):
    global FIRST_RANK
    import allreduce.torch  # After the fork, before which nothing may touch CUDA.

    backend = "gloo" if os.getenv("ALLREDUCE_TORCH") else "allreduce"
    dist.init_process_group(backend, timeout=timedelta(seconds=SECONDS))
    FIRST_RANK, gpu = dist.get_rank(), allreduce.torch.pipeline().device
    assert (gpu == "cpu") == (kind == "cpu")
    if kind == "gpu":
        torch.cuda.set_device(gpu)
    scenario(torch.device("cpu") if kind == "cpu" else torch.device("cuda", gpu))


def fork_ranks(scenario, kind):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    size, pids = RANKS[scenario], []
    for rank in range(size):
        pids.append(os.fork())
        if not pids[-1]:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            run_rank(scenario, kind)
            sys.exit()  # Unlike a child of multiprocessing, it ends as a program does.
    if scenario is store_stopped:
        os.waitid(os.P_PID, pids[1], os.WEXITED | os.WNOWAIT)
        os.kill(pids[0], signal.SIGKILL)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    print(scenario.__name__, *codes, flush=True)


if __name__ == "__main__":
    gc.freeze()  # Or each rank would search all of PyTorch for cycles as it ends.
    device_kind, *names = sys.argv[1:]
    for each in map(globals().get, names):
        (fork_ranks if each in RANKS else run_rank)(each, device_kind)
