"""An NCCL communicator that cannot hang the process.

Its init, first call, abort and destroy can each block for ever, so they run as daemon tasks.
"""

import ctypes
import functools
import logging
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from allreduce import _native
from allreduce._native import Address, LaunchKernel, NcclCall, NcclCalls, NcclMethod
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.groups import Groups
from allreduce.bootstrap.placement import fewest_cores
from allreduce.bootstrap.waiting import AwakeClock, DaemonTask, Stopwatch, becomes_true
from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, KernelSpec
from allreduce.devices.discovery import advise_install
from allreduce.devices.layout import MAX_RANKS
from allreduce.devices.parameter import Parameter
from allreduce.dtypes import DTYPES
from allreduce.errors import PeerLostError, SetupError, in_one_line
from allreduce.fault.control_block import STATUSES_OFFSET
from allreduce.fault.disputes import name_call
from allreduce.fault.monitor import BrokenLinkError, Monitor
from allreduce.interrupts import deliver_interrupt, made_once
from allreduce.transport.geometry import resident_blocks

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")

NCCL_OPS = ("sum", "avg", "min", "max", "prod")
SCRATCH_BYTES = 16 << 20
_FIRST_VERSION_TO_SHARE_A_GPU = 23_000
_REMOTE_ERROR = 6  # An ncclResult_t.
_CALL_SECONDS = 0.3
_TEARDOWN_SECONDS = 2.0
_ASKING_SECONDS = 0.05
_USER_LIMITS_BLOCKS = "NCCL_MAX_CTAS" in os.environ
_STATE_BYTES: int = layout.ChannelState.SIZE
_BALLOT_BYTES = 8
# The program's thread and two proxy threads all spin. With fewer cores the second proxy gains
# nothing, and a call can take many times as long.
_MIN_CORES_FOR_A_PAIR = 3

NcclCommunicator: TypeAlias = Any  # CuPy's.

_variables_set: dict[str, str] = {}  # Those of NCCL's that this module has set, and not the user.
_failed_generations: set[int] = set()  # Those of an elastic job in which a set-up has failed.


@functools.cache
def nccl_module() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy's advice on a missing NCCL; we give our own.
        from cupy.cuda import nccl
    return nccl


def nccl_problem(ranks_per_gpu: int) -> str | None:
    """Say why this process cannot use NCCL, if it cannot."""
    nccl = nccl_module()
    if not nccl.available:
        return advise_install("NCCL")
    if ranks_per_gpu > 1 and nccl.get_version() < _FIRST_VERSION_TO_SHARE_A_GPU:
        return f"ranks share a GPU, which needs NCCL 2.30 or later, and this is {nccl_version()}"
    return None


def nccl_version() -> str:
    version = nccl_module().get_version()
    return f"{version // 10_000}.{version // 100 % 100}.{version % 100}"


def nccl_dtype(dtype: str) -> int:
    return int(getattr(nccl_module(), str(DTYPES[dtype].nccl_name)))


def nccl_op(op: str) -> int:
    return int(getattr(nccl_module(), f"NCCL_{op.upper()}"))


def gains_by_a_second_proxy(bootstrap: Bootstrap) -> bool:
    """Whether NCCL moves a rank's bytes on one thread, with cores to spare. Collective."""
    has_socket_threads = any(bootstrap.gather("NCCL_SOCKET_NTHREADS" in os.environ))
    return not has_socket_threads and fewest_cores(bootstrap) >= _MIN_CORES_FOR_A_PAIR


def raise_nccl_error(status: int) -> NoReturn:
    """Raise the error of a call that the native executor made."""
    error = nccl_module().NcclError(status)
    raise _broken_link(error) if status == _REMOTE_ERROR else error


def _broken_link(error: Exception) -> BrokenLinkError:
    advice = "See the other ranks' errors, and NCCL_DEBUG=WARN; then restart the job."
    return BrokenLinkError(f"NCCL lost a peer: {error}\n{advice}")


def _set_variables(bootstrap: Bootstrap, wanted: dict[str, str]) -> None:
    """Collective. Set NCCL's environment variables alike on all ranks, unless the user has.

    NCCL reads them once, when any library of the process first connects, and fails if the ranks
    differ. So what an older rank has set for an earlier group goes before what is wanted now.
    """
    for variables in [*bootstrap.gather(dict(_variables_set)), wanted]:
        for name in variables.keys() - os.environ.keys():
            os.environ[name] = _variables_set[name] = variables[name]


class NcclSetupError(SetupError):
    """NCCL could not connect. Every rank raises it in the same call, with no array touched."""


class Marks:
    """The kernels of `mark.h`, by which NCCL's calls are timed and counted, in replays too."""

    def __init__(self, device: Device, control: int, local_rank: int, ranks: int) -> None:
        """`control` is the control block's address on the device."""
        self._device = device
        self._memory = device.allocate(_STATE_BYTES + _BALLOT_BYTES)
        self.state = self._memory.address
        self.ballot = self.state + _STATE_BYTES
        device.clear(self.state, _STATE_BYTES)
        self._template = layout.Call(
            rank=local_rank,
            ranks=ranks,
            states=self.state,
            abort=control,
            statuses=control + STATUSES_OFFSET,
        )

    def steps(self, header: bytes, nbytes: int) -> dict[str, LaunchKernel]:
        """Return the step for each `Mark` of one call."""
        parameter = Parameter(self._template)
        parameter.call.header, parameter.call.bytes = layout.Header.from_bytes(header), nbytes
        launch = self._device.prepare(KernelSpec("mark"), Grid(1, 1), parameter.call)
        return {
            mark.name: LaunchKernel(launch, buffer=self.ballot, mark=mark) for mark in layout.Mark
        }


class NcclLink(_native.NcclLink):
    """One rank's connection to NCCL: made at its first use, watched, and aborted on a fault."""

    def __init__(
        self,
        monitor: Monitor,
        gpu: "Gpu",
        control: int,
        sharers: int,
        blocks: int,
        groups: Groups,
        generation: int | None,
    ) -> None:
        """Collective. `control` is the control block's address on the GPU.

        `sharers` is the most ranks that share a GPU, and `blocks` how many each may then use.
        `groups` are those of the hierarchical path, and `generation` is an elastic pipeline's.
        """
        super().__init__(monitor)
        bootstrap = monitor.bootstrap
        self.gpu = gpu
        self.rank = bootstrap.rank
        self.ranks = bootstrap.size
        self.spans_nodes = monitor.spans_nodes
        # Whether the two gateways of each rail also get a communicator of their own.
        self.has_pairs = (
            self.spans_nodes and len(groups) == 2 and gains_by_a_second_proxy(bootstrap)
        )
        self._comms: list[NcclCommunicator] = []  # Of all ranks, and then perhaps of a pair.
        self._bootstrap = bootstrap
        self._monitor = monitor
        self._control = control
        self._sharers = sharers
        self._blocks = blocks
        self._groups = groups
        self._generation = generation
        self._rail = list(groups.peers_on_rail(self.rank).values())
        self._failure: tuple[str, list[int]] | None = None  # Of set-up, with the ranks at fault.
        self._host_time, self._gpu_time = Stopwatch(), Stopwatch()
        self._opening: DaemonTask | None = None
        self._teardowns: list[DaemonTask] = []  # For each of them, once that has begun.
        self._teardown_lock = threading.Lock()
        _set_variables(bootstrap, self._variables_for_sharing() if sharers > 1 else {})

    @property
    def comm(self) -> NcclCommunicator:
        """NCCL's communicator of all ranks, or None until that is open."""
        return self._comms[0] if self._comms else None

    @property
    def may_hold_gpu(self) -> bool:
        """Whether its first call, which is on no stream that we watch, may still be running."""
        return self.comm is not None and self._opening is not None and not self._opening.is_done()

    def fill_shared_gpus(self) -> None:
        """Let NCCL fill a shared GPU, for a benchmark. Call it before any rank connects."""
        if self._sharers > 1 and not _USER_LIMITS_BLOCKS:
            os.environ["NCCL_MAX_CTAS"] = self._max_ctas_on(self.gpu.multiprocessors)

    def allocate(self) -> None:
        """Get `scratch` and `marks`, unless that is done. If it fails, so will `connect`."""
        if shortage := self._outcome_of_allocating:
            raise SetupError(shortage)

    def connect(self) -> None:
        """Collective. Set NCCL up. That takes seconds, so it waits for the first call by NCCL."""
        if not self.is_connected and not self._failure:
            self._bootstrap.uninterrupted(self._connect)
        self.raise_earlier_failure()

    def raise_earlier_failure(self) -> None:
        if self._failure:
            raise NcclSetupError(*self._failure)

    def inspect(self) -> None:
        if not self.is_connected:
            return
        monitor, control = self._monitor, self._monitor.control
        try:
            for comm in self._comms:
                comm.check_async_error()
        except nccl_module().NcclError as error:
            monitor.lose_link(_broken_link(error))
        running = control.status(control.local_rank).running[layout.Target.gpu]
        on_gpu = self._gpu_time.seconds_at(entered := running.since_ns)
        on_host = self._host_time.seconds_at(loan := self._loan)
        if max(on_gpu, on_host) > self._bootstrap.timeout:
            inside = (
                "host was inside NCCL, which was connecting, or waiting for room on its stream"
                if loan
                else "GPU was inside an NCCL kernel, and its host was not inside NCCL"
            )
            call = name_call(running.number, "an nccl call") if entered else None
            hint = f"Rank {self.rank}'s {inside}.\n"
            if self.spans_nodes and call and running.kernel_call:
                monitor.suspect(monitor.diagnosis.timeout((), call, hint))
            else:
                monitor.time_out(monitor.diagnosis.absentees(layout.Target.gpu), call, hint)

    def abort(self) -> None:
        self._begin_teardown("abort")

    def close(self) -> None:
        self._begin_teardown("abort" if self._failure or self._monitor.fault() else "destroy")
        if not becomes_true(
            lambda: all(each.is_done() for each in self._teardowns), _TEARDOWN_SECONDS
        ):
            logger.warning("NCCL is still closing; delete graphs that use it before the pipeline")

    def _variables_for_sharing(self) -> dict[str, str]:
        communicators = 2 if self.has_pairs else 1
        return {
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
            "NCCL_NVLS_ENABLE": "0",  # Multicast needs a GPU for each rank.
            # Ranks that wait must leave room for a late one's matrix products, or it never comes.
            "NCCL_MAX_CTAS": self._max_ctas_on(self.gpu.multiprocessors // 2 // communicators),
        }

    def _max_ctas_on(self, multiprocessors: int) -> str:
        return str(resident_blocks(multiprocessors, self._sharers, self._blocks))

    @made_once
    def _outcome_of_allocating(self) -> str | None:
        """Why allocating failed, or None. The first read allocates."""
        try:
            self._allocate()
        except SetupError as error:
            return str(error)
        return None

    def _allocate(self) -> None:
        self.scratch = self.gpu.allocate(SCRATCH_BYTES)  # For what NCCL cannot take as it is.
        self.marks = Marks(self.gpu, self._control, self._monitor.control.local_rank, self.ranks)

    def _connect(self) -> None:
        try:
            self._bootstrap.all_or_none(self.allocate)
            self._handle = self._open_among(range(self.ranks))
            if self.has_pairs:
                pair = sorted([self.rank, *self._rail], key=self._groups.places.__getitem__)
                self._pair_handle = self._open_among(pair if self._rail else ())
            self._run_on_all(lambda: self.gpu.run(self._warm_up, self.gpu.new_stream()))
        except SetupError as error:
            self._monitor.check()
            causes = str(error).removeprefix("set-up failed")
            self._failure = f"NCCL's set-up failed; NCCL_DEBUG=WARN shows why{causes}", error.ranks
            self.close()
            if self._generation is not None:
                self._regroup_to_retry(self._generation, NcclSetupError(*self._failure))
        else:
            self.is_connected = True

    def _regroup_to_retry(self, generation: int, failure: NcclSetupError) -> None:
        """Collective. Make a failed set-up a deferred fault, unless the last generation had one."""
        _failed_generations.add(generation)
        if not any(self._bootstrap.gather(generation - 1 in _failed_generations)):
            self._monitor.declare(PeerLostError(in_one_line(failure), failure.ranks))
            self._monitor.check()

    def _run_on_all(self, step: Callable[[], None]) -> None:
        """Run a step on every rank. If it fails on one it may never end on others, so they ask."""
        bootstrap, clock = self._bootstrap, AwakeClock()

        def start() -> DaemonTask:
            self._opening = DaemonTask(step)
            return self._opening

        def has_ended() -> bool:
            if becomes_true(daemon_task.is_done, _ASKING_SECONDS):
                daemon_task.result()
                return True
            if clock.read() > bootstrap.timeout:
                raise SetupError(f"it did not end within {bootstrap.timeout:g} s")
            return False

        daemon_task = bootstrap.all_or_none(start)
        while not all(bootstrap.gather(bootstrap.all_or_none(has_ended))):
            deliver_interrupt(clock.read())

    def _open_among(self, ranks: Sequence[int]) -> int:
        """Collective. Open a communicator of these ranks, if any, and return its handle or 0."""

        def new_identity() -> str | None:
            return nccl_module().get_unique_id().hex() if self.rank in ranks[:1] else None

        identities = self._bootstrap.gather(self._bootstrap.all_or_none(new_identity))
        self._run_on_all(lambda: self._open(ranks, identities[ranks[0]]) if ranks else None)
        return self._comms[-1].comm if ranks else 0

    def _open(self, ranks: Sequence[int], identity: str) -> None:
        arguments = len(ranks), bytes.fromhex(identity), ranks.index(self.rank)
        with self.gpu.context.aside():
            self._comms.append(nccl_module().NcclCommunicator(*arguments))
        if self._failure or self._monitor.fault():  # Whoever gave up found nothing to abort.
            self.abort()

    def _warm_up(self, stream: int) -> None:
        """Make each kind of call once, since NCCL connects at the first, which blocks the host.

        Sends between all pairs of a large job would take much memory, so they wait until needed.
        """
        byte, scratch = nccl_dtype("uint8"), self.scratch.address
        start, own = Address(scratch), Address(scratch + self.rank)
        peers = set(range(self.ranks)) - {self.rank} if self.ranks <= MAX_RANKS else self._rail

        def trades(peers: Iterable[int]) -> list[NcclCall]:
            return [
                NcclCall(method, own, Address(scratch + peer), 1, byte, peer=peer)
                for peer in sorted(peers)
                for method in (NcclMethod.send, NcclMethod.receive)
            ]

        for calls in (
            [NcclCall(NcclMethod.allreduce, start, start, 1, byte, op=nccl_op("sum"))],
            [NcclCall(NcclMethod.allgather, own, start, 1, byte)],
            trades(peers),
        ):
            NcclCalls(self, calls).run((), stream)
        if self._pair_handle:
            other_group = 1 - self._groups.places[self.rank].group
            NcclCalls(self, trades([other_group]), of_pair=True).run((), stream)

    def _begin_teardown(self, method: str) -> None:
        """Each communicator gets a thread, since one's abort may wait for another's kernel."""

        def tear_down(comm: NcclCommunicator) -> None:
            # A call that does not return in time is stuck inside NCCL, and needs the abort.
            self._withdraw(_CALL_SECONDS)
            with self.gpu.context.aside():
                # In a group, an abort tells that call to end at once, but frees only at the end.
                nccl_module().groupStart()
                getattr(comm, method)()
                becomes_true(lambda: self._withdraw(_CALL_SECONDS), math.inf)
                nccl_module().groupEnd()

        with self._teardown_lock:
            for comm in self._comms[len(self._teardowns) :]:
                try:
                    self._teardowns.append(DaemonTask(functools.partial(tear_down, comm)))
                except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm))  # Collecting could block.
