"""Where the ranks run, as plain data, so that machines we lack can be described."""

import hashlib
import os
import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Member:
    node: str
    gpu: str | None = None  # A UUID: an index means different GPUs in different processes.


@dataclass(frozen=True)
class Topology:
    members: tuple[Member, ...]
    peer_problem: str | None = None  # Why GPUs of one node cannot write each other's memory.
    nccl_problem: str | None = None  # Why NCCL cannot be used.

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


def node_name() -> str:
    """Name this node. Processes share one only if they can see each other's `/proc` entries."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    identity = f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.geteuid()}"
    return f"{socket.gethostname()}/{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
