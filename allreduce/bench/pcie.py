"""The PCIe floor: the time that an allreduce's bytes need on the link between GPU and host."""

import functools
import time
from typing import TYPE_CHECKING

from allreduce.bench.context import BenchContext
from allreduce.bootstrap.topology import Topology
from allreduce.comm.communicator import Communicator
from allreduce.devices import links

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

_COPY_BYTES = 128 << 20
_COPIES = 4
_TRIES = 6


def floor_seconds(nbytes: int, topology: Topology, rate: float) -> float:
    """Each of R ranks sends, and receives, 2(R-1)/R of its bytes; those on one GPU share a link."""
    ranks = topology.size
    return topology.ranks_per_gpu * 2 * (ranks - 1) / ranks * nbytes / rate


def measure_rate(context: BenchContext) -> float:
    """Collective. Return the slowest link's bytes a second, each way at once."""
    gpus = [member.gpu for member in context.topology.members]

    def measure(rank: Communicator) -> float:
        rates: list[float] = []
        # One rank at a time while the others idle, so that each link shows its best.
        for turn in sorted(map(gpus.index, set(gpus))):
            gpu = rank.gpu if rank.bootstrap.rank == turn else None
            rate = rank.bootstrap.all_or_none(
                functools.partial(_rate_of, gpu) if gpu else lambda: 0.0
            )
            rates.append(rank.bootstrap.gather(rate)[turn])
        return min(rates)

    return context.on_each(measure)[0]


def _rate_of(gpu: "Gpu") -> float:
    from cupy import cuda

    with cuda.Device(gpu.index):
        with links.running_on(links.node_of(gpu.bus_id)):
            hosts = [cuda.PinnedMemory(_COPY_BYTES) for _ in range(2)]
        devices = [gpu.allocate(_COPY_BYTES) for _ in range(2)]
        inward, outward = (cuda.Stream(non_blocking=True) for _ in range(2))
        runtime = cuda.runtime
        copies = (
            (devices[0].address, hosts[0].ptr, _COPY_BYTES, runtime.memcpyHostToDevice, inward.ptr),
            (
                hosts[1].ptr,
                devices[1].address,
                _COPY_BYTES,
                runtime.memcpyDeviceToHost,
                outward.ptr,
            ),
        )
        times = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            for arguments in copies * _COPIES:
                runtime.memcpyAsync(*arguments)
            inward.synchronize()
            outward.synchronize()
            times.append(time.perf_counter() - start)
    return _COPIES * _COPY_BYTES / min(times)
