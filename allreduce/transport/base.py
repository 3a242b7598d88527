"""The interface of a transport: memory that all the ranks of a node can address."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.processes import Process
from allreduce.bootstrap.topology import Topology
from allreduce.devices.base import Allocator
from allreduce.devices.cpu import Cpu
from allreduce.devices.layout import MAX_RANKS
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import Workspace

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

PCIE_ONESHOT_BYTES = 128 << 10


class Setting(NamedTuple):
    """What a rank has at hand when it opens a transport."""

    bootstrap: Bootstrap
    topology: Topology
    cpu: Cpu
    gpu: "Gpu | None"
    control: int  # The control block's address, as the transport's device sees it.
    max_blocks: int  # Or on the CPU, threads. It is the same on every rank.
    processes: Sequence[Process]
    pull: bool | None  # As `ALLREDUCE_PULL` has it.


class Transport(ABC):
    """A kind of memory through which our kernels talk. `table.TRANSPORTS` lists them all."""

    name: str
    on_gpu: bool
    is_pinned = False  # Whether it is host memory that a GPU uses.

    def obstacle(self, topology: Topology) -> str | None:
        """Say why our kernels cannot run over it, if they cannot. A pure function."""
        if topology.node_count > 1:
            return f"the job spans {topology.node_count} nodes"
        if topology.size > MAX_RANKS:
            return f"the node has {topology.size} ranks, and our kernels take at most {MAX_RANKS}"
        return self._missing_link(topology) or topology.transport_problems.get(self.name)

    def obstacle_in_groups(self, topology: Topology) -> str | None:
        """The same for the hierarchical path, of which each group has a workspace of its own."""
        groups = topology.groups(self.on_gpu).members
        obstacles = (self.obstacle(topology.among(members)) for members in groups)
        return topology.transport_problems.get(self.name_in_groups) or next(
            filter(None, obstacles), None
        )

    @property
    def name_in_groups(self) -> str:
        return f"groups' {self.name}"

    def drawback(self, topology: Topology) -> str | None:
        """Say why `auto` should open the next transport although this one would work."""
        return None

    @abstractmethod
    def oneshot_bytes(self, topology: Topology) -> int:
        """One-shot wins while a rank sends no more than this to all its peers together."""

    @abstractmethod
    def allocator(self, setting: Setting) -> Allocator:
        """Return what allocates this kind of memory."""

    @abstractmethod
    def open(self, setting: Setting) -> tuple[Workspace, SymmetricHeap | None]:
        """Collective. Return its workspace, and its heap for `Pipeline.empty` if it has one."""

    def _missing_link(self, topology: Topology) -> str | None:
        return None
