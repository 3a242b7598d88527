"""The pinned transport keeps the promises, by a kernel on mapped memory and by the copy engines."""

import os
import random

import numpy as np
import pytest
from support import reference
from support.collective_checks import (
    reduce_constants,
    reduce_special_values,
    reduce_views,
    wrap_counters,
)
from support.marks import slow_except
from support.mismatches import check_disagreement
from support.paths import OURS, on_pinned, run_on_path
from support.ranks import Case, catch, download, kept_pipe, open_pipe, upload, workspace_of, world

from allreduce import AllreduceError, SetupError
from allreduce.backends.call import CollectiveCall
from allreduce.comm.communicator import Communicator
from allreduce.devices import links


def reduce_sizes(pipe, path, dtype, op):
    many_chunks = 300_001 if pipe.device == "cpu" else 6_000_001
    counts = (0, 1, 129, 4096, 70_001, many_chunks, 8)
    return [Case.random(pipe, count, dtype).reduce(op, path) for count in counts]


@on_pinned(*OURS)
@pytest.mark.parametrize(
    ("ranks", "dtype", "op"),
    slow_except(
        [(2, "float32", "sum"), (3, "bfloat16", "avg"), (4, "float16", "max"), (8, "uint8", "sum")],
        2,
        3,
    ),
)
def test_sizes(job, device, path, ranks, dtype, op):
    run_on_path(job(ranks), reduce_sizes, device, path, dtype, op)


@on_pinned(*OURS)
def test_values_and_strides(job, device, path):
    constants = ("bfloat16", (256, 1, 1))
    assert run_on_path(job(3), reduce_constants, device, path, *constants) == {258}
    run_on_path(job(3), reduce_special_values, device, path, "float32")
    orders = [(1, [1, 1], [0, 1]), (0, [2, -1], [1, 0]), (3, [-3, 1], [0, 1])]
    run_on_path(job(3), reduce_views, device, path, (70, 31), "int64", "sum", orders, 1)


@on_pinned(*OURS)
def test_counters_wrap(job, device, path):
    job(3).run(wrap_counters, device, path)


def make_calls_without_pause(device):
    pipe, shared, private = kept_pipe(device), random.Random(3), random.Random(world().rank)
    counts = [shared.choice([1, 500, 20_000, 300_000]) for _ in range(60)]
    arrays = [
        upload(pipe, np.arange(count) * (pipe.rank + 1) + i) for i, count in enumerate(counts)
    ]
    for array in arrays:
        if private.random() < 0.1:
            os.sched_yield()
        pipe.allreduce(array, path=shared.choice(OURS))
    pipe.synchronize()
    for i, array in enumerate(arrays):
        assert np.array_equal(download(array), np.arange(array.size) * 6 + 3 * i)


@on_pinned("auto")
def test_calls_without_pause(job, device, path):
    job(3).run(make_calls_without_pause, device)


@on_pinned("twoshot")
@pytest.mark.parametrize("counts", [(409600, 409598), (8, 1 << 22)], ids=str)
def test_a_mismatch_leaves_the_arrays_untouched(job, device, path, counts):
    usual, odd = ([{"count": count}] for count in counts)
    words = [f"[{count}]" for count in counts]
    check_disagreement(job, device, path, usual, odd, words)


def call_amid_the_copies(device):
    with open_pipe(device) as pipe:
        case = Case.random(pipe, 1000)
        prepared, addresses, *_ = Communicator.of(pipe).planner.bind(
            CollectiveCall("allreduce"), [case.array]
        )
        (plan,), context = prepared.plans, workspace_of(pipe).device.context
        with context:
            plan.steps[0].run(addresses, 0)  # As a replay that has only begun.
        error, _ = catch(AllreduceError, case.reduce)
    case.assert_untouched()
    return str(error)


@pytest.mark.parametrize(
    "device", ["cpu-engines", pytest.param("gpu-engines", marks=pytest.mark.gpu)]
)
def test_a_call_between_anothers_barriers_is_an_error(job, device):
    for message in job(2).run(call_amid_the_copies, device):
        assert "two calls ran at once" in message


def name_the_transport_on_one_rank():
    with open_pipe("gpu", transport="auto" if world().rank else "pinned") as pipe:
        inputs = reference.random_inputs(0, pipe.size, 9_000_000, "float32")
        small, large = Case.random(pipe, 100), Case(pipe, inputs)
        symmetric = pipe.empty(100, "float32")
        choices = [pipe.explain(array) for array in (small.array, large.array, symmetric)]
        small.reduce()
        large.reduce()
    error, _ = catch(SetupError, open_pipe, "gpu", transport="peer" if world().rank else "pinned")
    assert "a rank asked for 'pinned'" in str(error)
    return [choice.transport for choice in choices]


@pytest.mark.gpu
def test_all_ranks_take_the_transport_that_one_names(job):
    assert job(2).run(name_the_transport_on_one_rank) == [["pinned"] * 3] * 2


def test_memory_is_allocated_on_the_gpus_numa_node(tmp_path, monkeypatch):
    before = os.sched_getaffinity(0)
    files = {
        "bus/pci/devices/0000:4b:00.0/numa_node": "1",
        "bus/pci/devices/0000:4c:00.0/numa_node": "-1",
        "devices/system/node/node1/cpulist": f"{max(before)},1000-1003",
        "devices/system/node/node2/cpulist": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(links, "SYSFS", tmp_path)
    assert [links.numa_node_of(f"0000:4{bus}:00.0") for bus in "BCD"] == [1, None, None]
    for node, processors in [(1, {max(before)}), (2, before), (None, before)]:
        with links.running_on_numa_node(node):
            assert os.sched_getaffinity(0) == processors
        assert os.sched_getaffinity(0) == before


def test_a_gpus_socket_and_bridges_are_read_from_sysfs(tmp_path, monkeypatch):
    bridges = ("pci0000:4a", "0000:4a:02.0")
    gpu = tmp_path.joinpath("devices", *bridges, "0000:4b:00.0")
    files = {
        gpu / "numa_node": "3",
        tmp_path / "devices/system/node/node3/cpulist": "24-31",
        tmp_path / "devices/system/cpu/cpu24/topology/physical_package_id": "1",
    }
    for file, text in files.items():
        file.parent.mkdir(parents=True)
        file.write_text(f"{text}\n")
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    (tmp_path / "bus/pci/devices" / gpu.name).symlink_to(gpu)
    monkeypatch.setattr(links, "SYSFS", tmp_path)
    assert (links.socket_of("0000:4B:00.0"), links.bridges_above("0000:4B:00.0")) == (1, bridges)
    assert (links.socket_of("0000:4C:00.0"), links.bridges_above("0000:4C:00.0")) == (None, ())
