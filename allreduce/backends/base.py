"""The interface of a backend, and what a backend may use of its rank."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Protocol

from allreduce.arrays import Stream
from allreduce.backends.call import CollectiveCall
from allreduce.backends.nccl_link import NcclLink
from allreduce.backends.plan import Plan
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.topology import Topology
from allreduce.devices.base import Device
from allreduce.devices.cpu import Cpu
from allreduce.fault.monitor import Monitor
from allreduce.transport.table import OpenTransports

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu


class Resources(Protocol):
    """The part of a communicator that backends see."""

    bootstrap: Bootstrap
    monitor: Monitor
    topology: Topology
    cpu: Cpu
    gpu: "Gpu | None"
    transports: OpenTransports
    has_entry_barriers: bool
    notices_stalls: bool  # As in `FlightRecorder`.

    @property
    def nccl_link(self) -> NcclLink: ...

    def device_for(self, on_gpu: bool) -> Device: ...

    def finish_stream(self, stream: Stream) -> None: ...


class Backend(ABC):
    """A way to carry out calls. Each rank has one of each kind in `select.BACKENDS`."""

    def __init__(self, resources: Resources) -> None:
        """Allocate nothing yet: most jobs never use most backends."""
        self._resources = resources

    @staticmethod
    @abstractmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        """Whether it can make the call in the way that `call.choice` names. A pure function."""

    @abstractmethod
    def plan(self, call: CollectiveCall) -> Plan:
        """Load the kernels for a call that it supports, and return the plan. Not collective."""
