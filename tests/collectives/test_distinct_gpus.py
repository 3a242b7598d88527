"""The branches that only distinct GPUs take, run on any by describing the machine."""

import contextlib
import dataclasses
import os
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.exercises import Exercise, comes_out_right
from support.faults import logged_warnings
from support.job import Job
from support.paths import skip_without_nccl
from support.ranks import (
    Case,
    capture,
    catch,
    download,
    new_stream,
    open_pipe,
    reduce_now,
    upload,
    workspace_of,
    world,
)

from allreduce import LocalPipeline, Pipeline, SetupError, ops, testing
from allreduce.backends.nccl_link import NcclLink
from allreduce.bootstrap.topology import Member
from allreduce.comm import planner, resources

pytestmark = pytest.mark.gpu

RANKS = 4
LARGE = 1_500_001  # Above 4 MiB in F32.
# What the pipelines would set, if they knew that their ranks may share a GPU.
SHARING = {
    "ALLREDUCE_MAX_BLOCKS": "16",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_MAX_CTAS": "8",
    "NCCL_NVLS_ENABLE": "0",
}
BROKEN_NCCL = SHARING | {"NCCL_NET": "no such network"}

# Neighbours on a switch or a socket are not neighbours by rank.
MACHINES = {
    "nvlink": lambda rank: Member("a", str(rank), nvlinked=tuple("0123")),
    "pcie": lambda rank: Member("a", str(rank), socket=0, pci_path=(str(rank % 2),)),
    "sockets": lambda rank: Member("a", str(rank), socket=rank % 2),
    "nodes": lambda rank: Member("ab"[rank % 2], str(rank)),
}


@contextlib.contextmanager
def on_machine(name):
    """New pipelines take themselves to be on it. Yields the list of the paths that are chosen."""
    assign_devices, choose_path, paths = resources.assign_devices, planner.choose_path, []

    def describe(bootstrap, *arguments):
        gpu, topology = assign_devices(bootstrap, *arguments)
        members = tuple(map(MACHINES[name], range(bootstrap.size)))
        return gpu, dataclasses.replace(topology, members=members)

    def note(*arguments):
        choice = choose_path(*arguments)
        paths.append(choice.path)
        return choice

    described = mock.patch.object(resources, "assign_devices", describe)
    with described, mock.patch.object(planner, "choose_path", note):
        yield paths


@pytest.fixture
def with_nccl(job):
    skip_without_nccl(job(RANKS, environment=SHARING), "nccl")
    return job(RANKS, environment=SHARING)


@pytest.fixture
def with_broken_nccl(job):
    skip_without_nccl(job(RANKS, environment=BROKEN_NCCL), "nccl")
    return job(RANKS, environment=BROKEN_NCCL)


CALLS = [
    Exercise("allreduce", "auto", LARGE),
    Exercise("allreduce", "auto", LARGE, "bfloat16"),
    Exercise("allreduce", "auto", LARGE, wire="bf16"),
    Exercise("allgather", "auto", 300_001),
    Exercise("reduce_scatter", "auto", 300_001, "bfloat16"),
    Exercise("broadcast", "auto", 300_001),
]


def make_large_calls(machine):
    """Return the path of each."""
    taken = []
    with on_machine(machine) as paths, open_pipe("gpu") as pipe:
        for exercise in CALLS:
            assert comes_out_right(pipe, exercise), exercise
            taken.append(paths[-1])
        # Rounding at each hop would lose the ones.
        values = np.full(LARGE, [256, 1, 1, 0][pipe.rank], reference.numpy_dtype("bfloat16"))
        reduce_now(pipe, array := upload(pipe, values))
        assert (download(array) == 258).all()
        is_in_rank_order = workspace_of(pipe).new_call().ring_order == 0
        assert is_in_rank_order == (machine == "nvlink")
    return " ".join(taken)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("machine", "paths"),
    [
        ("nvlink", "nccl twoshot twoshot oneshot oneshot ring"),
        ("pcie", "nccl ring nccl ring ring ring"),
        ("sockets", "nccl nccl nccl nccl nccl nccl"),
    ],
)
def test_large_calls_take_the_machines_paths(with_nccl, machine, paths):
    assert with_nccl.run(make_large_calls, machine) == [paths] * RANKS


def test_one_process_takes_pinned_memory_across_sockets(monkeypatch):
    monkeypatch.setenv("ALLREDUCE_MAX_BLOCKS", "16")
    with on_machine("sockets"), LocalPipeline(testing.devices(RANKS), timeout=60) as pipe:
        choice = pipe.explain(pipe.empty(8, "float32"))
        assert (choice.transport, "between sockets" in choice.reason) == ("pinned", True)
        assert comes_out_right(pipe, CALLS[1])


def plainly(pipe):
    assert comes_out_right(pipe, CALLS[0])


def in_a_list(pipe):
    """Its small arrays come first, and must not be summed twice."""
    arrays = [upload(pipe, np.ones(8, np.int32)), upload(pipe, np.ones(LARGE, np.float32))]
    pipe.allreduce_many(arrays)
    pipe.synchronize()
    assert all((download(array) == RANKS).all() for array in arrays)


def in_the_background(pipe):
    case = Case.random(pipe, LARGE)
    pipe.allreduce_async(case.array).wait()
    case.check()


def in_a_graph(pipe):
    case, stream = Case.random(pipe, LARGE), new_stream()
    capture(stream, lambda: pipe.allreduce(case.array)).launch(stream)
    pipe.synchronize()
    case.check()


def compiled(pipe):
    @ops.compile
    def block(x):
        return ops.rms_norm(ops.add(x, ops.allreduce(ops.add(x, x), pipe))), ops.allreduce(x, pipe)

    for step in (1, 2, 3):
        norm, total = map(download, block(upload(pipe, np.full((1100, 1024), step, np.float32))))
        np.testing.assert_allclose(norm, 1, 1e-5)
        assert (total == step * RANKS).all()


def fall_back(machine, call):
    with on_machine(machine) as paths, logged_warnings() as warnings, open_pipe("gpu") as pipe:
        call(pipe)
        assert "nccl" in paths or pipe.explain(upload(pipe, np.ones(8))).uses_host
        plainly(pipe)
        error, _ = catch(SetupError, pipe.allreduce, upload(pipe, np.ones(8)), path="nccl")
        assert "NCCL's set-up failed" in str(error)
    return paths[-1], sum("falling back" in each.args[0] for each in warnings)


def assert_all_fall_back(job, machine, call, path):
    assert job.run(fall_back, machine, call) == [(path, 1), *[(path, 0)] * (RANKS - 1)]


@pytest.mark.smoke
@pytest.mark.parametrize("call", [plainly, in_a_list, in_the_background, in_a_graph, compiled])
def test_all_ranks_fall_back_together_if_nccl_cannot_connect(with_broken_nccl, call):
    assert_all_fall_back(with_broken_nccl, "nvlink", call, "twoshot")


def test_between_nodes_ranks_fall_back_to_mpi(with_broken_nccl):
    assert_all_fall_back(with_broken_nccl, "nodes", plainly, "hierarchical")


def name_nccl():
    with open_pipe("gpu") as pipe:
        case = Case.random(pipe, 8)
        error, _ = catch(SetupError, case.reduce, path="nccl")
        case.assert_untouched()
    return "NCCL's set-up failed" in str(error)


def test_ranks_do_not_fall_back_if_nccl_was_asked_for(with_broken_nccl):
    assert with_broken_nccl.run(name_nccl) == [True] * RANKS


def fall_back_in_one_process():
    with on_machine("nodes") as paths, LocalPipeline(testing.devices(2), timeout=60) as pipe:
        assert comes_out_right(pipe, CALLS[0])
    return paths[0], paths[-1]


def test_the_ranks_of_one_process_fall_back_too(job):
    assert job(1, environment=BROKEN_NCCL).run(fall_back_in_one_process) == [("nccl", "mpi")]


def break_nccl_on_one_rank(step):
    if world().rank == 1:
        kind = SetupError if step == "_allocate" else RuntimeError
        mock.patch.object(NcclLink, step, side_effect=kind("no NCCL today")).start()


@pytest.mark.parametrize("step", ["_allocate", "_open", "_warm_up"])
def test_ranks_that_are_stuck_in_nccls_set_up_fall_back_with_the_one_that_failed(step):
    with Job(RANKS, SHARING, mps=True) as job:
        skip_without_nccl(job, "nccl")
        job.run(break_nccl_on_one_rank, step)
        assert_all_fall_back(job, "pcie", plainly, "ring")
        job.is_healthy = False


def compile_with_nccl():
    with on_machine("nvlink") as paths, open_pipe("gpu") as pipe:
        compiled(pipe)
    return set(paths)


def test_a_compiled_function_may_be_the_first_to_need_nccl(with_nccl):
    assert with_nccl.run(compile_with_nccl) == [{"nccl"}] * RANKS


def train(machine, kind):
    """Return the paths of some steps, whose gradients must be those of one process."""
    import torch
    from support.torch_groups import default_group
    from support.torch_models import gradients_of
    from torch.distributed.fsdp import fully_shard

    def gradients(model, ranks):
        for _ in range(2):
            model.zero_grad()
            seeds = (torch.Generator().manual_seed(rank) for rank in ranks)
            inputs = torch.cat([torch.randn(8, width, generator=seed) for seed in seeds])
            model(inputs.to(device)).square().mean().backward()
        return gradients_of(model)

    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh()).to(device)

    width = 2304  # A quarter of the layer is above 4 MiB.
    wrap = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": fully_shard}[kind]
    with on_machine(machine) as paths, default_group("gpu") as device:
        actual = gradients(wrap(network()), [world().rank])
    torch.testing.assert_close(actual, gradients(network(), range(RANKS)), rtol=1e-3, atol=1e-9)
    return set(paths)


@pytest.mark.smoke
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_training_through_nccl(with_nccl, with_torch, kind):
    assert all("nccl" in paths for paths in with_nccl.run(train, "nvlink", kind))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_training_falls_back_to_a_ring_on_pcie(with_broken_nccl, with_torch, kind):
    assert all({"nccl", "ring"} <= paths for paths in with_broken_nccl.run(train, "pcie", kind))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_training_across_sockets(with_nccl, with_torch, kind):
    assert all("nccl" in paths for paths in with_nccl.run(train, "sockets", kind))


def share_one_gpu():
    with Pipeline(device=0):
        return [os.getenv(f"NCCL_{name}") for name in ("MAX_CTAS", "NVLS_ENABLE")]


def test_nccls_limits_for_a_shared_gpu_are_fixed_at_set_up():
    from allreduce.devices.cuda import Gpu

    with Job(2) as job:
        ((blocks, multicast),) = set(map(tuple, job.run(share_one_gpu)))
    assert 2 * int(blocks) <= Gpu(0).multiprocessors // 2
    assert multicast == "0"
