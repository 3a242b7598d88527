"""The peer transport: GPU memory that the other GPUs of the node write to directly."""

import os

from allreduce.bootstrap.topology import Topology
from allreduce.devices.base import Allocator
from allreduce.errors import name_ranks
from allreduce.transport.base import PCIE_ONESHOT_BYTES, Setting, Transport
from allreduce.transport.geometry import gpu_geometry
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import ProofError, Workspace

NVLINK_ONESHOT_BYTES = 512 << 10


class PeerTransport(Transport):
    """Workspaces and a symmetric heap in GPU memory that every rank maps."""

    name = "peer"
    on_gpu = True

    def drawback(self, topology: Topology) -> str | None:
        if topology.is_pcie_mesh and topology.crosses_sockets and not topology.can_choose_nccl:
            return "peer writes are slow between sockets, and NCCL cannot take the large messages"
        return None

    def oneshot_bytes(self, topology: Topology) -> int:
        return PCIE_ONESHOT_BYTES if topology.pairs_joined_by("pcie") else NVLINK_ONESHOT_BYTES

    def allocator(self, setting: Setting) -> Allocator:
        from allreduce.devices.shareable import ShareableGpu

        assert setting.gpu is not None
        return setting.gpu if setting.bootstrap.in_one_process else ShareableGpu(setting.gpu)

    def open(self, setting: Setting) -> tuple[Workspace, SymmetricHeap]:
        bootstrap, topology, gpu = setting.bootstrap, setting.topology, setting.gpu
        assert gpu is not None
        geometry = gpu_geometry(bootstrap.size, topology.ranks_per_gpu, setting.max_blocks)
        allocator, ring = self.allocator(setting), topology.ring_order
        try:
            workspace = Workspace(bootstrap, gpu, allocator, geometry, setting.control, ring)
        except ProofError:
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")  # It would hang on such links.
            raise
        return workspace, SymmetricHeap(bootstrap, allocator, gpu.index)

    def _missing_link(self, topology: Topology) -> str | None:
        apart = topology.pairs_joined_by("host")
        return f"the GPUs of {name_ranks(apart[0])} have no peer access" if apart else None
