"""Where the ranks run, as plain data, so that machines we lack can be described."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from allreduce.bootstrap.groups import Groups
from allreduce.devices.layout import MAX_RANKS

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

    @functools.cached_property
    def nodes(self) -> list[list[int]]:
        """The ranks of each node."""
        return self._parts(lambda rank: self.members[rank].node)

    @property
    def node_count(self) -> int:
        return len(self.nodes)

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

    def groups(self, on_gpu: bool) -> Groups:
        """Return the groups of the hierarchical path, for arrays on the GPU or on the CPU."""
        return self._gpu_groups if on_gpu else self._cpu_groups

    def among(self, ranks: Sequence[int]) -> "Topology":
        return replace(self, members=tuple(self.members[rank] for rank in ranks))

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

    @functools.cached_property
    def _cpu_groups(self) -> Groups:
        return self._in_groups(self.nodes)

    @functools.cached_property
    def _gpu_groups(self) -> Groups:
        """The nodes, or else the one node's islands: each would send between nodes for itself."""
        if self.node_count > 1 or self.ranks_without_gpu:
            return self._cpu_groups
        ranks = range(self.size)

        def island(*links: Link) -> Callable[[int], int]:
            return lambda rank: next(each for each in ranks if self.link(rank, each) in links)

        def processor(rank: int) -> int | None:
            return self.members[rank].socket if crosses_sockets else None

        crosses_sockets = self.crosses_sockets
        for name_of in (island("same", "nvlink"), processor, island("same", "nvlink", "pcie")):
            if len(parts := self._parts(name_of)) > 1 and min(map(len, parts)) > 1:
                return self._in_groups(parts)
        return self._cpu_groups

    def _parts(self, name_of: Callable[[int], object]) -> list[list[int]]:
        parts: dict[object, list[int]] = {}
        for rank in range(self.size):
            parts.setdefault(name_of(rank), []).append(rank)
        return list(parts.values())

    def _in_groups(self, parts: Sequence[Sequence[int]]) -> Groups:
        """Cut those that are too large for our kernels evenly. A process has nothing to send by."""
        if self.in_one_process:
            return Groups([range(self.size)])
        counts = ((part, math.ceil(len(part) / MAX_RANKS)) for part in parts)
        return Groups(
            [
                part[nth * len(part) // count : (nth + 1) * len(part) // count]
                for part, count in counts
                for nth in range(count)
            ]
        )

    def _closeness(self, first: int, second: int) -> float:
        if self.link(first, second) in ("same", "nvlink"):
            return math.inf
        one, other = self.members[first], self.members[second]
        hops = zip((one.socket, *one.pci_path), (other.socket, *other.pci_path), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], hops)))
