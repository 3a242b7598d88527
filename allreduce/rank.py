"""All that one rank of a pipeline owns: how it is set up with its peers, and taken down."""

import dataclasses
import functools
import logging
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from allreduce.arrays import Buffer
from allreduce.devices import discovery
from allreduce.devices.base import Device
from allreduce.devices.cpu import Cpu, require_memory
from allreduce.errors import AllreduceError, PeerLostError, SetupError
from allreduce.group import exiting
from allreduce.group.control import ControlBlock
from allreduce.group.ledger import Ledger, MpiLedger, SharedLedger
from allreduce.group.monitor import Monitor
from allreduce.group.mpi import Group
from allreduce.group.topology import Member, Topology, node_name
from allreduce.group.waiting import Errand, becomes_true
from allreduce.group.watchdog import Watchdog
from allreduce.group.world import launcher_local_rank
from allreduce.options import Options
from allreduce.paths.mpi import MpiBuffers
from allreduce.paths.nccl_link import NcclLink, nccl_problem
from allreduce.paths.select import Request, choose_path, kernel_obstacle
from allreduce.transport.geometry import cpu_geometry, gpu_geometry, resident_blocks
from allreduce.transport.heap import SymmetricHeap
from allreduce.transport.workspace import PROBE, Workspace

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu
    from allreduce.devices.streams import StreamOrder

logger = logging.getLogger("allreduce")

# How long a rank that is failing or leaving waits for anything.
HURRY_SECONDS = 1.0


class RefusalError(Exception):
    """Carries an error that left the pipeline usable, past the handler that would fail it."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class Rank:
    def __init__(self, group: Group, options: Options) -> None:
        """Collective. Raises SetupError on every rank, or on none."""
        self.group = group
        self.options = options
        self.cpu = group.together(Cpu)
        nodes = group.gather(node_name())
        neighbours = [rank for rank, node in enumerate(nodes) if node == nodes[group.rank]]
        local_rank = _local_rank(group, neighbours)
        self.gpu = group.together(lambda: _open_gpu(options.device, local_rank))
        uuids = group.gather(self.gpu and discovery.visible_gpus()[self.gpu.index])
        self.topology = Topology(tuple(map(Member, nodes, uuids)))
        # If one rank compares on the host, all must take part.
        self.check = any(group.gather(options.check))

        self.monitor = Monitor(ControlBlock(group, self.cpu, neighbours), options.timeout)
        is_one_node = self.topology.node_count == 1
        self.ledger: Ledger = (
            SharedLedger(self.monitor, self.check)
            if is_one_node
            else MpiLedger(self.monitor, group)
        )
        self.workspaces: dict[str, Workspace] = {}
        self.heaps: dict[str, SymmetricHeap] = {}
        self._streams: StreamOrder | None = None
        self.nccl: NcclLink | None = None
        self._watchdog = Watchdog(self.monitor, self.ledger)
        group.wait = self.monitor.wait
        try:
            self._set_up_cpu()
            self._set_up_gpu()
            group.together(self._require_named_options)
        except BaseException as error:
            self.release("could not set up its pipeline")
            if isinstance(error, AllreduceError) and not isinstance(error, SetupError):
                raise SetupError(f"set-up failed: {error}", error.ranks) from error
            raise

    @property
    def streams(self) -> "StreamOrder":
        assert self._streams is not None, "only a job in which every rank has a GPU has streams"
        return self._streams

    @functools.cached_property
    def mpi_buffers(self) -> MpiBuffers:
        return MpiBuffers(self.cpu, self.gpu)

    def allocate(self, nbytes: int, on_gpu: bool) -> Buffer:
        """Collective. Where our kernels cannot run, peers have no use for the memory."""
        if not on_gpu:
            self.group.together(lambda: require_memory(nbytes, len(self.monitor.control.ranks)))
        if heap := self.heaps.get("peer" if on_gpu else "shared"):
            return heap.allocate(nbytes)
        device: Device = self.gpu if on_gpu and self.gpu else self.cpu
        memory = self.group.together(lambda: device.allocate(nbytes))
        memory.stop_exporting()
        return Buffer(memory.address, nbytes, device.gpu, memory)

    def drain(self, seconds: float = math.inf) -> bool:
        """Wait for queued GPU calls to end, or for a fault. Each of them has its own deadline."""
        is_idle = self._idleness()
        return becomes_true(lambda: self.monitor.fault() or is_idle(), seconds)

    def finish_stream(self, stream: int) -> None:
        streams = self.streams
        becomes_true(lambda: self.monitor.fault() or streams.is_stream_idle(stream), math.inf)
        self.monitor.check()

    def refuse(self, reason: Exception) -> RefusalError:
        """Let peers know that a call had bad arguments, and return what to raise."""
        self.ledger.refuse()
        return RefusalError(reason)

    def fail_because(self, reason: str) -> None:
        """Fail the pipeline for a reason of this rank's own, such as "raised KeyError"."""
        rank = self.group.rank
        self.monitor.declare(PeerLostError(f"rank {rank} {reason} during a call", [rank]))

    def fail_with(self, error: BaseException) -> None:
        """Fail the pipeline because `error` broke off a call. Raises a fault that caused it."""
        if isinstance(error, AllreduceError):
            self.monitor.declare(error)
        elif isinstance(error, Exception):
            # A peer's death may first show as an error of MPI or NCCL, and explains it better.
            self.monitor.look_for_deaths()
            self.monitor.check()
        self.fail_because(exiting.describe_exception(error))
        self.monitor.was_raised = True

    def release(self, reason: str) -> None:
        """Free everything. The calls must have ended, or the pipeline have failed."""
        self._watchdog.stop()
        self.ledger.leave(HURRY_SECONDS)
        if self.nccl and self.monitor.fault():
            self.nccl.abort()
        try:
            is_idle = becomes_true(self._idleness(), HURRY_SECONDS)
        except AllreduceError as error:
            logger.warning("the GPU cannot be used any more: %s", error)
            is_idle = False
        if self.nccl:
            self.nccl.close()
        if is_idle:
            self._detach()
        else:
            # A kernel of ours is still queued behind other work, and will touch this memory.
            self.group.keep_for_ever(self)
        control = self.monitor.control
        control.depart({"text": reason})
        if "peer" in self.workspaces:
            places = range(len(control.ranks))
            becomes_true(
                lambda: all(control.has_departed(i) or control.has_died(i) for i in places),
                HURRY_SECONDS,
            )
        if self.monitor.ends_job():
            exiting.abort_job_at_exit()
        self.group.close()

    def _detach(self) -> None:
        for workspace in self.workspaces.values():
            workspace.region.detach()
        for heap in self.heaps.values():
            heap.detach()
        if self._streams:
            self._streams.close()

    def _idleness(self) -> Callable[[], bool]:
        """Return a test of whether the calls queued so far have ended."""
        streams = self._streams
        if streams is None:
            return lambda: True
        if not streams.has_captured:
            return streams.is_idle
        try:
            errand = Errand(streams.finish_replays)
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
            streams.finish_replays()
            return streams.is_idle
        return lambda: errand.is_done() and errand.result() is None and streams.is_idle()

    def _set_up_cpu(self) -> None:
        if self.group.size > 1 and not kernel_obstacle(self.topology, on_gpu=False):
            geometry, control = cpu_geometry(self.group.size), self.monitor.control.address
            self.workspaces["shared"] = Workspace(self.group, self.cpu, geometry, control)
            self.heaps["shared"] = SymmetricHeap(self.group, self.cpu)

    def _set_up_gpu(self) -> None:
        group, gpu, control = self.group, self.gpu, self.monitor.control
        if gpu is None or self.topology.ranks_without_gpu:
            return
        from allreduce.devices.streams import StreamOrder

        self._streams = StreamOrder(gpu.context, control.own_log)
        self._pinned_control = group.together(
            lambda: gpu.pin(control.memory, control.address, control.gpu_visible_bytes)
        )
        address, sharers = self._pinned_control.address, self.topology.ranks_per_gpu
        problems = group.gather(group.together(lambda: nccl_problem(sharers)))
        self._note(nccl_problem=next(filter(None, problems), None))
        own_blocks = resident_blocks(gpu.multiprocessors, sharers, self.options.max_blocks)
        blocks = min(group.gather(own_blocks))
        self.nccl = NcclLink(group, self.monitor, gpu, address, blocks if sharers > 1 else None)
        self._watchdog.wards.append(self.nccl)
        if group.size == 1 or kernel_obstacle(self.topology, on_gpu=True):
            return
        group.together(lambda: gpu.load(PROBE))  # A compiler's failure is no reason to fall back.
        try:
            geometry = gpu_geometry(group.size, sharers, blocks)
            self.workspaces["peer"] = Workspace(group, gpu, geometry, address)
            self.heaps["peer"] = SymmetricHeap(group, gpu)
        except SetupError as error:
            self._note(peer_problem=f"the peer transport failed its proof ({_one_line(error)})")
            if group.rank == 0 and self.options.transport == "auto":
                logger.warning("%s; falling back", self.topology.peer_problem)

    def _note(self, **problems: str | None) -> None:
        self.topology = dataclasses.replace(self.topology, **problems)  # type: ignore[arg-type]

    def _require_named_options(self) -> None:
        """A default path or transport that cannot run is an error now, not at the first call."""
        path, transport = self.options.path, self.options.transport
        needs_gpu = path == "nccl" or transport == "peer"
        if needs_gpu and self.gpu is None:
            named = "path 'nccl'" if path == "nccl" else "transport 'peer'"
            raise SetupError(f"{named} needs a GPU, and this pipeline is on the CPU")
        on_gpu = needs_gpu or (transport == "auto" and not self.topology.ranks_without_gpu)
        choose_path(Request(0, "float32", on_gpu, "sum", path, transport), self.topology)


def _local_rank(group: Group, neighbours: list[int]) -> int:
    """The launcher's count keeps pipelines on parts of a job from all starting at GPU 0."""
    told: list[int] = group.gather(launcher_local_rank())
    is_credible = len({told[rank] for rank in neighbours} - {None}) == len(neighbours)
    return told[group.rank] if is_credible else neighbours.index(group.rank)


def _open_gpu(device: int | str | None, local_rank: int) -> "Gpu | None":
    if device == "cpu":
        return None
    count = len(discovery.visible_gpus())
    if device is None and count == 0:
        return None
    if missing := discovery.missing_gpu_package():
        if device is not None:
            raise SetupError(f"device {device} cannot be used: {missing}")
        warnings.warn(f"using the CPU although there is a GPU: {missing}", RuntimeWarning, 2)
        return None
    index = local_rank % count if device is None else int(device)
    if index >= count:
        raise SetupError(f"there is no GPU {index}: this process sees {count}")
    from allreduce.devices.cuda import Gpu

    return Gpu(index)


def _one_line(error: Exception) -> str:
    return "; ".join(" ".join(line.split()) for line in str(error).splitlines())
