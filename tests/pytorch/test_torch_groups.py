"""How our process groups are made, and what they leave."""

import gc
import os
import socket
import weakref
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.faults import open_files
from support.ranks import world
from support.torch_groups import (
    assert_same,
    calls_so_far,
    default_group,
    in_group,
    of_all,
    of_rank,
)

import allreduce
import allreduce.torch
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator
from allreduce.torch import rendezvous

pytestmark = pytest.mark.usefixtures("with_torch")


def subgroups(device):
    rank = dist.get_rank()
    groups = {ranks: dist.new_group(ranks) for ranks in [(0, 2), (1, 2), (1,)]}
    for ranks, group in groups.items():
        if rank not in ranks:
            with pytest.raises(ValueError, match="no member"):
                allreduce.torch.pipeline(group)
            continue
        pipe = allreduce.torch.pipeline(group)
        assert (pipe.rank, pipe.size) == (ranks.index(rank), len(ranks))
        assert pipe.device == allreduce.torch.pipeline().device
        with pytest.raises(ValueError, match="reproducible"):  # The default group's option.
            pipe.explain(torch.ones(1), path="ring")
        tensor = of_rank(rank).to(device)
        dist.all_reduce(tensor, group=group)
        assert_same(tensor, sum(map(of_rank, ranks)))
        tensor = of_rank(rank).to(device)
        dist.broadcast(tensor, ranks[-1], group)
        assert_same(tensor, of_rank(ranks[-1]))
        dist.destroy_process_group(group)
        assert "closed" in repr(pipe)
    if rank != 1:
        dist.barrier(dist.new_group([0, 2], use_local_synchronization=True))
    dist.barrier()


@pytest.mark.parametrize("bootstrap", ["store", "mpi"])
def test_new_groups(job, device, bootstrap):
    job(3).run(in_group, subgroups, device, bootstrap=bootstrap, options={"reproducible": True})


def mixed_backends(device):
    """The ranks make their CPU calls and the others in opposite orders."""
    rank, tensor = dist.get_rank(), of_rank(dist.get_rank())
    sparse = torch.eye(2).to_sparse()
    if rank == 0:
        work = dist.all_reduce(sparse, async_op=True)
    dist.barrier()
    if rank == 1:
        work = dist.all_reduce(sparse, async_op=True)
    work.wait()
    assert_same(sparse.to_dense(), 2 * torch.eye(2))
    whole = torch.empty(12)
    dist.all_gather_into_tensor(whole, tensor)
    assert_same(whole, torch.cat(of_all()))
    tensor = tensor.to(device)
    dist.all_reduce(tensor)
    assert_same(tensor, sum(of_all()))
    assert calls_so_far() == (device.type == "cuda")


def test_a_device_keeps_the_backend_that_is_named_for_it(job, device):
    job(2).run(in_group, mixed_backends, device, backend="cuda:allreduce,cpu:gloo")


def on_another_device(device):
    with pytest.raises(ValueError, match="is on cuda:0, but the group is on the CPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"))


def bound_to_a_device():
    device = torch.device("cuda", (world().rank + 1) % torch.cuda.device_count())
    with default_group("gpu", device_id=device):
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh("cuda", (1, 2))
        for group in (None, mesh.get_group(1)):
            assert allreduce.torch.pipeline(group).device == device.index
            tensor = torch.ones(1, device=device)
            dist.all_reduce(tensor, group=group)
            assert tensor.item() == 2
        dist.barrier()


@pytest.mark.gpu
def test_the_choice_of_device(job):
    job(2).run(in_group, on_another_device, "cpu")
    job(2).run(bound_to_a_device)


def options_and_timeouts():
    def options(**keywords):
        with default_group("cpu", **keywords):
            return Communicator.of(allreduce.torch.pipeline()).options

    assert options(timeout=None).timeout == dist.default_pg_timeout.total_seconds()
    with mock.patch.dict(os.environ, ALLREDUCE_TIMEOUT="70", ALLREDUCE_PATH="ring"):
        assert (options(timeout=None).timeout, options().path) == (70, "ring")
        assert options(timeout=timedelta(seconds=80)).timeout == 80
        assert options(options={"timeout": 90, "path": "oneshot"}).timeout == 90
    with pytest.raises(TypeError, match="no option 'wire'"):
        options(options={"wire": "bf16"})
    with pytest.raises(ValueError, match="path must be one of"):
        options(options={"path": "tree"})
    with pytest.raises(TypeError, match="pg_options must be a dict"):
        dist.init_process_group("allreduce", pg_options="ring")
    with pytest.raises(ValueError, match="world_size is given as 7, but MPI has 2"):
        dist.init_process_group("allreduce", world_size=7)
    with default_group("cpu", "mpi"):
        assert allreduce.torch.pipeline().allreduce(np.ones(1)) == 2
        told = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        assert told == [str(world().rank)] * 2 + ["2"]


def test_options_come_from_arguments_and_the_environment(job):
    job(2).run(options_and_timeouts)


def listeners():
    """The addresses on which this process listens for TCP."""
    found = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        if not descriptor.is_socket():
            continue
        with socket.fromfd(int(descriptor.name), socket.AF_INET6, socket.SOCK_STREAM) as link:
            is_tcp = link.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
            if is_tcp and link.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(link.getsockname()[:2])
    return found


def open_and_destroy():
    def cycle():
        with default_group("cpu", "mpi"):
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            return weakref.ref(allreduce.torch.pipeline()), listeners() - mpis

    def held():
        """Other pipelines' watchdogs have files of /proc open for a moment."""
        files = [name for name in open_files() if not name.startswith("/proc/")]
        return np.array([len(files), len(list(Path("/proc/self/task").iterdir()))])

    gc.collect()
    mpis = listeners()
    cycle()
    gc.collect()
    before = held()
    with mock.patch.dict(os.environ):
        del os.environ["GLOO_SOCKET_IFNAME"]
        for _ in range(3):
            pipe, ports = cycle()
            assert {address for address, _ in ports} == {"127.0.0.1"}
    gc.collect()
    assert pipe() is None
    assert becomes_true(lambda: all(held() <= before), 2), (held(), before)


def test_a_group_listens_only_on_loopback_and_leaves_nothing(job):
    job(2).run(open_and_destroy)


def store_between_nodes():
    with (
        mock.patch.object(rendezvous, "_mpi_store", None),
        mock.patch("allreduce.bootstrap.descriptors.boot_id", return_value=str(world().rank)),
        mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"),
        default_group("cpu", "mpi") as device,
    ):
        assert isinstance(rendezvous._mpi_store, dist.TCPStore)
        tensor = torch.ones(1, device=device)
        dist.all_reduce(tensor)
        assert tensor == 3


def test_mpirun_on_several_nodes_starts_a_store(job):
    job(3).run(store_between_nodes)
