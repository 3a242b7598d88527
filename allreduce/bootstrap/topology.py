"""Where the ranks run, as plain data, so that machines we lack can be described."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

# "same" is one GPU; "pcie" has peer access, and "host" only the node's memory.
Link = Literal["same", "nvlink", "pcie", "host", "network"]


@dataclass(frozen=True)
class Member:
    """Where one rank runs."""

    node: str  # "boot id/first rank"
    gpu: str | None = None  # A UUID: an index means different GPUs in different processes.
    nvlinked: tuple[str, ...] = ()  # The GPUs that it reaches over NVLink.
    unreachable: tuple[str, ...] = ()  # The GPUs of its node to which it has no peer access.
    socket: int | None = None  # The processor that its GPU hangs on, where Linux tells.
    pci_path: tuple[str, ...] = ()  # The bridges down to its GPU, from the host bridge on.

    @property
    def machine(self) -> str:
        """Containers and simulated nodes of one machine have the same, and share its cores."""
        return self.node.partition("/")[0]


@dataclass(frozen=True)
class Topology:
    """Where all the ranks run, and what is known not to work there. Every rank has the same."""

    members: tuple[Member, ...]
    # Why a transport is not used, whatever the links: it failed its proof, or was not wanted.
    transport_problems: Mapping[str, str] = field(default_factory=dict)
    nccl_problem: str | None = None  # Why NCCL cannot be used.
    in_one_process: bool = False

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def node_count(self) -> int:
        return len({member.node for member in self.members})

    @property
    def ranks_without_gpu(self) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if member.gpu is None]

    @property
    def ranks_per_gpu(self) -> int:
        """The most ranks that share one GPU."""
        return max(Counter(member.gpu for member in self.members if member.gpu).values(), default=0)

    @property
    def is_one_gpu(self) -> bool:
        """Whether all ranks share one GPU, so that no link lies between them."""
        return self.ranks_per_gpu == self.size

    @property
    def neighbours_per_gpu(self) -> int:
        """The same, counting only ranks of one node."""
        places = Counter((member.node, member.gpu) for member in self.members if member.gpu)
        return max(places.values(), default=0)

    @property
    def is_pcie_mesh(self) -> bool:
        """Whether more than two GPUs would write to each other over PCIe, all at once."""
        gpus = {member.gpu for member in self.members}
        return len(gpus) > 2 and bool(self.pairs_joined_by("pcie"))

    @property
    def crosses_sockets(self) -> bool:
        """Whether GPUs on different processors are joined by nothing but PCIe."""
        pairs = self.pairs_joined_by("pcie")
        sockets = ({self.members[rank].socket for rank in pair} for pair in pairs)
        return any(len(both - {None}) == 2 for both in sockets)

    @property
    def ring_order(self) -> list[int]:
        """The ranks in an order that leaves each NVLink island, switch and socket only once."""
        order, rest = [0], list(range(1, self.size))
        while rest:
            order.append(max(rest, key=lambda rank: self._closeness(order[-1], rank)))
            rest.remove(order[-1])
        return order

    @property
    def can_choose_nccl(self) -> bool:
        """Whether `auto` may prefer NCCL to our kernels."""
        # NCCL warns that capturing several of its ranks in one process may deadlock.
        return self.nccl_problem is None and self.size > 1 and not self.in_one_process

    def without_transport(self, transport: str, problem: str) -> "Topology":
        return replace(self, transport_problems={**self.transport_problems, transport: problem})

    def neighbours_of(self, rank: int) -> list[int]:
        """Return the ranks of a rank's node, itself included."""
        node = self.members[rank].node
        return [other for other, member in enumerate(self.members) if member.node == node]

    def link(self, first: int, second: int) -> Link:
        """Say what joins two ranks."""
        one, other = self.members[first], self.members[second]
        if one.node != other.node:
            return "network"
        if one.gpu is None or other.gpu is None:
            return "host"
        if one.gpu == other.gpu:
            return "same"
        if other.gpu in one.unreachable or one.gpu in other.unreachable:
            return "host"
        return "nvlink" if other.gpu in one.nvlinked else "pcie"

    def pairs_joined_by(self, link: Link) -> list[tuple[int, int]]:
        pairs = itertools.combinations(range(self.size), 2)
        return [pair for pair in pairs if self.link(*pair) == link]

    def _closeness(self, first: int, second: int) -> float:
        if self.link(first, second) in ("same", "nvlink"):
            return math.inf
        one, other = self.members[first], self.members[second]
        hops = zip((one.socket, *one.pci_path), (other.socket, *other.pci_path), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], hops)))
