"""A plan is data: the launches, copies, NCCL calls and host steps that make one call on one rank.

Backends build plans, and `comm/executor.py` runs them. A plan holds no address of a caller's array
and no stream of a caller's. Those come with each run, in a `Frame`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, Self

from allreduce.arrays import Stream
from allreduce.devices.base import Launch
from allreduce.devices.parameter import Parameter


@dataclass(slots=True)
class Frame:
    """The arguments of one run of a plan."""

    addresses: Sequence[int]
    streams: list[Stream]  # The call's own, and then any that the plan has forked.
    context: AbstractContextManager[None]  # What must be current for the rank's device.
    sequence: int = 0  # The call's number in the flight recorder, or 0 in a capture.
    offset: int = 0  # The units of the arrays that earlier turns of a `Repeat` have dealt with.


class Step(ABC):
    """One action of a plan."""

    # Whether it waits for the same step of the other ranks. One thread that drives several ranks
    # must then issue theirs back to back: streams share hardware queues, where anything that waits
    # for one rank's step could hold up the next rank's.
    is_collective: bool = False

    @abstractmethod
    def run(self, frame: Frame) -> None:
        """Issue the step for one rank, whose context is current."""

    @classmethod
    def run_together(cls, steps: Sequence[Self], frames: Sequence[Frame]) -> None:
        """Issue a collective step for all the ranks of one process."""
        for step, frame in zip(steps, frames, strict=True):
            with frame.context:
                step.run(frame)


@dataclass(frozen=True)
class LaunchKernel(Step):
    """Launches one of our kernels, with some fields of its `Call` set to these values."""

    launch: Launch
    parameter: Parameter
    fields: Mapping[str, int] = field(default_factory=dict)
    offset: int = 0  # The first unit that a staging kernel takes, counted from the frame's.
    stream: int = 0  # An index into the frame's streams.
    is_collective: bool = False

    def run(self, frame: Frame) -> None:
        call = self.parameter.call
        call.number, call.offset = frame.sequence, frame.offset + self.offset
        for name, value in self.fields.items():
            setattr(call, name, value)
        self.launch(frame.streams[self.stream])


@dataclass(frozen=True)
class HostStep(Step):
    """Calls a function on the host, such as an exchange through MPI. It may block."""

    function: Callable[[Frame], None]

    def run(self, frame: Frame) -> None:
        self.function(frame)


@dataclass(frozen=True)
class Repeat:
    """Repeats steps for one chunk of the arrays after another, which keeps a plan's size fixed."""

    steps: Sequence[Step]
    times: int
    stride: int  # In units.


Steps = Sequence[Step | Repeat]


class Connection(Protocol):
    """What a plan needs set up, collectively, before its first run."""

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
    header: bytes | None = None  # What peers must agree with. None if they take no part.
    # Whether its kernels compare the ranks' headers. If not, the hosts must do so first.
    compares_headers: bool = False
    # A shortcut to take in place of `steps`, if all ranks are known to have this very header.
    steps_if_alike: Steps | None = None
    connection: Connection | None = None
    blocks_host: bool = False  # Whether the host waits for peers, so that it cannot be captured.
    host_counted_bytes: int | None = None  # Its size for `stats`, if no kernel counts it.
    has_epilogue: bool = False  # Whether the call's epilogue is fused into it.
    # Its one step, if that is a kernel that needs nothing but addresses.
    only_kernel: LaunchKernel | None = field(init=False)

    def __post_init__(self) -> None:
        only = self.steps[0] if len(self.steps) == 1 else None
        is_plain = isinstance(only, LaunchKernel) and not only.fields
        object.__setattr__(self, "only_kernel", only if is_plain else None)

    def select(self, addresses: Sequence[int]) -> Sequence[int]:
        """Return the addresses of its own arrays, given those of the call's."""
        return addresses if self.operands is None else [addresses[i] for i in self.operands]


def unroll(steps: Steps, frame: Frame) -> Iterator[Step]:
    """Yield the steps in their order, and keep the frame's offset up to date."""
    for step in steps:
        if isinstance(step, Repeat):
            for turn in range(step.times):
                frame.offset = turn * step.stride
                yield from step.steps
            frame.offset = 0
        else:
            yield step
