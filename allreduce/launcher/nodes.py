"""Simulated nodes: groups of ranks on this machine that count as different nodes."""

import numbers
from collections.abc import Sequence

# The ranks of different nodes meet through NCCL's network path, which must not leave the machine.
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def node_names(nodes: int | Sequence[str], ranks: int) -> tuple[str, ...]:
    """Return each rank's node, or nothing if no node is simulated.

    `nodes` is a name for each rank, or a count: the nodes then take runs of ranks, evenly.
    """
    if isinstance(nodes, numbers.Integral) and not isinstance(nodes, bool):
        if not 1 <= (count := int(nodes)) <= ranks:
            raise ValueError(f"nodes must be from 1 to the number of ranks, {ranks}, not {count}")
        return () if count == 1 else tuple(f"node{rank * count // ranks}" for rank in range(ranks))
    if not isinstance(nodes, Sequence) or not all(isinstance(name, str) for name in nodes):
        raise TypeError(f"nodes must be an integer or a name for each rank, not {nodes!r}")
    if len(nodes) != ranks or not all(map(str.strip, nodes)):
        raise ValueError(f"nodes must have a name for each of the {ranks} ranks, not {nodes!r}")
    return tuple(map(str.strip, nodes))


def variables_of_node(name: str) -> dict[str, str]:
    # Set-up tells NCCL too, but a program may connect its own NCCL before that.
    return {"ALLREDUCE_NODE_NAME": name, "NCCL_HOSTID": name}
