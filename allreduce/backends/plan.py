"""A plan is data: the launches, copies, NCCL calls and host steps that make one call on one rank.

Backends build plans, and `csrc/host/executor.cpp` runs them. A plan holds no address of a caller's
array and no stream of a caller's. Those come with each run. The kinds of `Step` are native, and
`_native.pyi` lists them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from allreduce._native import LaunchKernel, Step
from allreduce.devices.parameter import Parameter


@dataclass(frozen=True)
class Repeat:
    """Repeats steps for one chunk of the arrays after another, which keeps a plan's size fixed."""

    steps: Sequence[Step]
    times: int | None  # None for as often as the longest segment of an exchange needs.
    stride: int  # In units.


Steps = Sequence[Step | Repeat]


class Connection(Protocol):
    """What a plan needs set up, collectively, before its first run. See `_native.Connection`."""

    is_connected: bool

    def connect(self) -> None:
        """Do that unless it is done. If it fails, all ranks raise SetupError."""

    def raise_earlier_failure(self) -> None:
        """Raise that error again, if there was one. Not collective."""


@dataclass(frozen=True)
class Plan:
    """How one rank makes one call, or a part of one. A call may be several plans in a row."""

    steps: Steps
    parameter: Parameter | None = None  # Where the addresses go, before the first step.
    # Which of the call's arrays it takes, by index. None stands for all, in their order.
    operands: Sequence[int] | None = None
    # What is logged, and peers must agree with, if anything. A graph joins those of its calls.
    header: bytes | None = None
    # Whether its kernels compare the ranks' headers. If not, the hosts must do so first.
    compares_headers: bool = False
    # A shortcut to take in place of `steps`, if all ranks are known to have this very header.
    steps_if_alike: Steps | None = None
    connection: Connection | None = None
    blocks_host: bool = False  # Whether the host waits for peers, so that it cannot be captured.
    host_counted_bytes: int | None = None  # Its size for `stats`, if no kernel counts it.
    is_replay: bool = False  # Whether it launches a graph, whose kernels know no sequence number.
    has_epilogue: bool = False  # Whether the call's epilogue is fused into it.

    @property
    def only_kernel(self) -> LaunchKernel | None:
        """Its one step, if that is a kernel."""
        only = self.steps[0] if len(self.steps) == 1 else None
        return only if isinstance(only, LaunchKernel) else None

    def select(self, addresses: Sequence[int]) -> Sequence[int]:
        """Return the addresses of its own arrays, given those of the call's."""
        return addresses if self.operands is None else [addresses[i] for i in self.operands]
