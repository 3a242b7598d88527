"""An NCCL communicator that cannot hang the process.

Its init, first call, abort and destroy can each block for ever, so they run as errands.
"""

import contextlib
import ctypes
import functools
import logging
import os
import threading
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from allreduce.devices.discovery import advise_install
from allreduce.errors import PeerLostError, SetupError
from allreduce.group.base import Group
from allreduce.group.diagnosis import name_call
from allreduce.group.monitor import Monitor
from allreduce.group.waiting import Errand, becomes_true
from allreduce.paths.nccl_marks import Marks
from allreduce.transport.geometry import resident_blocks

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")

SCRATCH_BYTES = 16 << 20
_FIRST_VERSION_TO_SHARE_A_GPU = 23_000
_CALL_SECONDS = 0.3
_TEARDOWN_SECONDS = 2.0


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
    return int(getattr(nccl_module(), f"NCCL_{dtype.upper()}"))


def nccl_op(op: str) -> int:
    return int(getattr(nccl_module(), f"NCCL_{op.upper()}"))


class NcclLink:
    def __init__(
        self, group: Group, monitor: Monitor, gpu: "Gpu", control: int, sharers: int, blocks: int
    ) -> None:
        """`control` is the control block's address on the GPU.

        `sharers` is the most ranks that share a GPU, and `blocks` how many each may then use.
        """
        self.gpu = gpu
        self.rank = group.rank
        self.ranks = group.size
        self.spans_nodes = monitor.spans_nodes
        self.is_connected = False
        self.comm: Any = None
        self._group = group
        self._monitor = monitor
        self._control = control
        self._sharers = sharers
        self._blocks = blocks
        self._running = (0, 0.0)  # The GPU's mark of a call, and when the watchdog first saw it.
        self._lent_since: float | None = None
        self._opening: Errand | None = None
        self._teardown: Errand | None = None
        self._in_use = threading.Lock()
        self._teardown_lock = threading.Lock()

    @property
    def may_hold_gpu(self) -> bool:
        """Whether its first call, which is on no stream that we watch, may still be running."""
        return self.comm is not None and self._opening is not None and not self._opening.is_done()

    def allow_shared_gpus(self, beside_compute: bool = False) -> None:
        """NCCL reads these once, when any library of the process first connects."""
        if self._sharers > 1:
            # Ranks that wait must leave room for a late one's matrix products, or it never comes.
            room = self.gpu.multiprocessors // (2 if beside_compute else 1)
            blocks = resident_blocks(room, self._sharers, self._blocks)
            os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
            os.environ.setdefault("NCCL_MAX_CTAS", str(blocks))

    def connect(self) -> None:
        """Collective. It takes seconds, so it waits for the first call that needs NCCL."""
        if self.is_connected:
            return
        self.allow_shared_gpus()
        identity = self._group.gather(self._group.together(self._prepare))[0]
        self._opening = Errand(lambda: self._open(bytes.fromhex(identity)))
        self._monitor.wait(self._opening.is_done, "NCCL's set-up")
        self._monitor.check()
        try:
            self._opening.result()
        except nccl_module().NcclError as error:
            message = f"NCCL's set-up failed: {error}. NCCL_DEBUG=WARN shows why."
            raise SetupError(message, [self._group.rank]) from error
        self.is_connected = True

    @contextlib.contextmanager
    def use(self) -> Iterator[Any]:
        """Lend the communicator, unless a fault means that it is being freed.

        A call may block the host: NCCL connects to a peer when an algorithm first needs that.
        """
        with self._in_use:
            self._monitor.check()
            self._lent_since = time.monotonic()
            try:
                yield self.comm
            finally:
                self._lent_since = None

    def inspect(self) -> None:
        if not self.is_connected:
            return
        monitor, control = self._monitor, self._monitor.control
        try:
            self.comm.check_async_error()
        except nccl_module().NcclError as error:
            monitor.look_for_deaths()
            advice = "See the other ranks' errors, and NCCL_DEBUG=WARN; then restart the job."
            monitor.declare(PeerLostError(f"NCCL lost a peer: {error}\n{advice}"))
        status, now = control.statuses[control.place], time.monotonic()
        if (entered := status.nccl_entered) != self._running[0]:
            self._running = (entered, now)
        if entered and now - self._running[1] > self._group.timeout:
            monitor.time_out(self._absentees(), name_call(status.nccl_number, "an nccl call"))
        elif now - (self._lent_since or now) > self._group.timeout:
            monitor.time_out(self._absentees(), None)

    def abort(self) -> None:
        self._begin_teardown("abort")

    def close(self) -> None:
        self._begin_teardown("abort" if self._monitor.fault() else "destroy")
        if self._teardown and not becomes_true(self._teardown.is_done, _TEARDOWN_SECONDS):
            logger.warning("NCCL is still closing; delete graphs that use it before the pipeline")

    def _absentees(self) -> list[int]:
        """Return the ranks of this node that are stopped, or whose GPU is not in an NCCL call."""
        control = self._monitor.control
        return [
            rank
            for place, rank in enumerate(control.ranks)
            if rank != self.rank
            and (control.is_stopped(place) or not control.statuses[place].nccl_entered)
        ]

    def _prepare(self) -> str | None:
        self.scratch = self.gpu.allocate(SCRATCH_BYTES)
        self.marks = Marks(self.gpu, self._control, self._monitor.control.place, self.ranks)
        return nccl_module().get_unique_id().hex() if self._group.rank == 0 else None

    def _open(self, identity: bytes) -> None:
        with self.gpu.context.aside():
            self.comm = nccl_module().NcclCommunicator(self.ranks, identity, self._group.rank)
        if self._monitor.fault():  # The watchdog has found nothing to abort, and gone.
            self.abort()
            return

        def call_first(stream: int) -> None:
            buffer, dtype, op = self.scratch.address, nccl_dtype("uint8"), nccl_op("sum")
            with self.use() as comm:
                comm.allReduce(buffer, buffer, 1, dtype, op, stream)

        # It makes the first connections, and so is the likeliest to block its stream.
        self.gpu.run(call_first, self.gpu.new_stream())

    def _begin_teardown(self, method: str) -> None:
        def tear_down() -> None:
            # A call that does not return in time is stuck inside NCCL, and needs the abort.
            if self._in_use.acquire(timeout=_CALL_SECONDS):
                self._in_use.release()
            with self.gpu.context.aside():
                getattr(self.comm, method)()

        with self._teardown_lock:
            if self.comm is None or self._teardown is not None:
                return
            try:
                self._teardown = Errand(tear_down)
            except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.comm))  # Collecting could block.
