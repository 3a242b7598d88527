"""How a job's ranks form the groups of the hierarchical path. All of it is plain data."""

from collections.abc import Sequence
from typing import NamedTuple


class Place(NamedTuple):
    """Where a rank stands: its group, and its index among that group's members."""

    group: int
    member: int


class Groups:
    """The ranks, cut into groups within which our kernels can run.

    The first members of each group are its *gateways*, which alone send between groups. Like
    gateways of all groups form a *rail*. There are as many rails as the smallest group has members:
    more would not help, since that group must carry as much as any other.
    """

    def __init__(self, members: Sequence[Sequence[int]]) -> None:
        self.members = members  # Of each group, in rank order.
        self.sizes = list(map(len, members))
        self.rails = min(self.sizes)
        by_rank = {
            rank: Place(group, member)
            for group, ranks in enumerate(members)
            for member, rank in enumerate(ranks)
        }
        self.places = [by_rank[rank] for rank in range(len(by_rank))]

    def __len__(self) -> int:
        return len(self.members)

    def peers_on_rail(self, rank: int) -> dict[int, int]:
        """Return a rank's like gateway in each other group, or nobody if it is no gateway."""
        own, member = self.places[rank]
        groups = enumerate(self.members if member < self.rails else ())
        return {group: ranks[member] for group, ranks in groups if group != own}
