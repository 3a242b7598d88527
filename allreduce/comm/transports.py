"""Sets up the transports under our kernels. All ranks fall back together."""

import dataclasses
import logging
import os
from typing import TYPE_CHECKING

from allreduce.backends.select import GPU_TRANSPORTS, reason_to_avoid_peer, transport_obstacle
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.topology import Topology
from allreduce.devices.cpu import Cpu
from allreduce.errors import SetupError, in_one_line
from allreduce.transport.geometry import cpu_geometry, cpu_threads, gpu_geometry, pinned_geometry
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import PROBE, ProofError, Workspace

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")


class Transports:
    """Its methods are collective. `control` is the control block's address on the device."""

    def __init__(self, bootstrap: Bootstrap, cpu: Cpu) -> None:
        self.workspaces: dict[str, Workspace] = {}
        self.heaps: dict[str, SymmetricHeap] = {}
        self._bootstrap = bootstrap
        self._cpu = cpu

    def open_shared(self, topology: Topology, most_threads: int | None, control: int) -> None:
        bootstrap, cpu = self._bootstrap, self._cpu
        if bootstrap.size > 1 and not transport_obstacle(topology, "shared"):
            threads = cpu_threads(len(os.sched_getaffinity(0)), bootstrap.size, most_threads)
            geometry = cpu_geometry(bootstrap.size, min(bootstrap.gather(threads)))
            self.workspaces["shared"] = Workspace(bootstrap, cpu, cpu, geometry, control)
            self.heaps["shared"] = SymmetricHeap(bootstrap, cpu, None)

    def open_for_gpu(
        self, topology: Topology, gpu: "Gpu", asked: str, blocks: int, control: int
    ) -> Topology:
        """Open the first that works. Return the topology, with why those before it do not."""
        bootstrap = self._bootstrap
        if "pinned" in (asked_by_all := bootstrap.gather(asked)):
            topology = dataclasses.replace(topology, peer_problem="a rank asked for 'pinned'")
        elif "peer" not in asked_by_all and (problem := reason_to_avoid_peer(topology)):
            topology = dataclasses.replace(topology, peer_problem=problem)
        for transport in GPU_TRANSPORTS:
            if bootstrap.size == 1 or transport_obstacle(topology, transport):
                continue
            # A compiler's failure is no reason to fall back.
            bootstrap.all_or_none(lambda: gpu.load(PROBE))
            try:
                self._open(transport, topology, gpu, blocks, control)
                break
            except SetupError as error:
                if transport == "peer" and isinstance(error, ProofError):
                    os.environ.setdefault("NCCL_P2P_DISABLE", "1")  # It would hang on such links.
                problem = f"the {transport} transport failed its proof ({in_one_line(error)})"
            topology = dataclasses.replace(topology, **{f"{transport}_problem": problem})  # type: ignore[arg-type]
            if bootstrap.rank == 0 and asked == "auto":
                logger.warning("%s; falling back", problem)
        return topology

    def detach(self) -> None:
        """Not collective. Unmap the peers' memory."""
        for workspace in self.workspaces.values():
            workspace.region.detach()
        for heap in self.heaps.values():
            heap.detach()

    def _open(
        self, transport: str, topology: Topology, gpu: "Gpu", blocks: int, control: int
    ) -> None:
        from allreduce.transport.peer import ShareableGpu
        from allreduce.transport.pinned import PinnedHost

        bootstrap = self._bootstrap
        if transport == "peer":
            geometry = gpu_geometry(bootstrap.size, topology.ranks_per_gpu, blocks)
            allocator = gpu if bootstrap.in_one_process else ShareableGpu(gpu)
            ring = topology.ring_order
            self.workspaces["peer"] = Workspace(bootstrap, gpu, allocator, geometry, control, ring)
            self.heaps["peer"] = SymmetricHeap(bootstrap, allocator, gpu.index)
        else:
            host, geometry = PinnedHost(self._cpu, gpu), pinned_geometry(bootstrap.size, blocks)
            self.workspaces["pinned"] = Workspace(bootstrap, gpu, host, geometry, control)
