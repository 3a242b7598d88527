"""Pipelines whose ranks are several groups: simulated nodes, or islands on one node.

A *layout* has a letter for each rank's group. Small letters are nodes, and capitals islands.
"""

import contextlib
import functools
from unittest import mock

import pytest

from allreduce.bootstrap.groups import Groups
from allreduce.bootstrap.topology import Topology
from allreduce.comm import resources
from allreduce.transport import geometry
from support.faults import on_nodes
from support.paths import skip_without_nccl
from support.ranks import open_pipe

PATH = "hierarchical"


def layouts(*names):
    """Parametrise a test over `device` and `layout`, from names such as "gpu-push aabb"."""
    cases = [
        pytest.param(*name.split(), marks=[pytest.mark.gpu] if name.startswith("gpu") else [])
        for name in names
    ]
    return pytest.mark.parametrize(("device", "layout"), cases)


def job_for(job, device, layout):
    """NCCL learns of nodes only once, so a job with GPUs is started on them."""
    if device.startswith("cpu"):
        return job(len(layout))
    running = job(len(layout), nodes=list(layout) if layout.islower() else 1)
    skip_without_nccl(running, "nccl")
    return running


def members_of(layout):
    return [[r for r, own in enumerate(layout) if own == name] for name in dict.fromkeys(layout)]


def on_islands(layout):
    """Have the next pipeline take the ranks of its one node for these groups."""
    assign_devices = resources.assign_devices

    class Islands(Topology):
        def groups(self, on_gpu):
            return Groups(members_of(layout))

    def describe(*arguments):
        gpu, topology = assign_devices(*arguments)
        return gpu, Islands(topology.members)

    return mock.patch.object(resources, "assign_devices", describe)


def open_grouped(device, layout, **options):
    if device == "gpu-pinned":
        options["transport"] = "pinned"
    on_cpu = device.startswith("cpu")
    nodes = on_nodes(layout) if on_cpu else contextlib.nullcontext()
    with on_islands(layout) if layout.isupper() else nodes:
        return open_pipe(device, **options)


def small_chunks():
    """Give the next pipeline small messages, so that its calls have many chunks."""
    return mock.patch.multiple(geometry, _CPU_TRADE_BYTES=128 << 10, _GPU_TRADE_BYTES=512 << 10)


@functools.cache
def grouped_pipe(device, layout, reproducible=False):
    """A pipeline that serves many tests."""
    with small_chunks():
        return open_grouped(device, layout, reproducible=reproducible)
