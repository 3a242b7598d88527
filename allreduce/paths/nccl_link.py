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

from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.discovery import advise_install
from allreduce.devices.parameter import Parameter
from allreduce.errors import PeerLostError, SetupError
from allreduce.group.base import Group
from allreduce.group.control import STATUSES_OFFSET
from allreduce.group.monitor import Monitor
from allreduce.group.waiting import Errand, becomes_true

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
        self, group: Group, monitor: Monitor, gpu: "Gpu", control: int, shared_blocks: int | None
    ) -> None:
        """`control` is the control block's address on the GPU.

        `shared_blocks` is how many blocks a rank may use, given if ranks share a GPU.
        """
        self.gpu = gpu
        self.rank = group.rank
        self.ranks = group.size
        self.comm: Any = None
        self._group = group
        self._monitor = monitor
        self._shared_blocks = shared_blocks
        self._mark = Parameter(
            layout.Call(rank=monitor.control.place, statuses=control + STATUSES_OFFSET)
        ).call
        self._running = (0, 0.0)  # The GPU's mark of a call, and when the watchdog first saw it.
        self._teardown: Errand | None = None
        self._in_use = threading.Lock()

    def connect(self) -> None:
        """Collective. It takes seconds, so it waits for the first call that needs NCCL."""
        if self.comm is not None:
            return
        if self._shared_blocks:
            os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
            os.environ.setdefault("NCCL_MAX_CTAS", str(self._shared_blocks))
        identity = self._group.gather(self._group.together(self._prepare))[0]
        errand = Errand(lambda: self._open(bytes.fromhex(identity)))
        self._monitor.wait(errand.is_done, "NCCL's set-up")
        try:
            self.comm = errand.result()
        except nccl_module().NcclError as error:
            message = f"NCCL's set-up failed: {error}. NCCL_DEBUG=WARN shows why."
            raise SetupError(message, [self._group.rank]) from error

    @contextlib.contextmanager
    def use(self) -> Iterator[Any]:
        """Lend the communicator, unless a fault means that it is being freed."""
        with self._in_use:
            self._monitor.check()
            yield self.comm

    def mark(self, stream: int, entering: bool) -> None:
        """Queue the note by which the watchdog times NCCL's work, in graph replays too."""
        self._mark.token = entering
        self._launch_mark(stream)

    def inspect(self) -> None:
        if self.comm is None:
            return
        try:
            self.comm.check_async_error()
        except nccl_module().NcclError as error:
            self._monitor.declare(PeerLostError(f"NCCL lost a peer: {error}"))
        control = self._monitor.control
        entered, now = control.statuses[control.place].nccl_entered, time.monotonic()
        if entered != self._running[0]:
            self._running = (entered, now)
        elif entered and now - self._running[1] > self._monitor.timeout:
            self._monitor.declare(self._monitor.timed_out((), "an nccl call"))

    def abort(self) -> None:
        self._begin_teardown("abort")

    def close(self) -> None:
        self._begin_teardown("abort" if self._monitor.fault() else "destroy")
        if self._teardown and not becomes_true(self._teardown.is_done, _TEARDOWN_SECONDS):
            logger.warning("NCCL is still closing; delete graphs that use it before the pipeline")

    def _prepare(self) -> str | None:
        self.scratch = self.gpu.allocate(SCRATCH_BYTES)
        self._launch_mark = self.gpu.prepare(KernelSpec("mark"), Grid(1, 1), self._mark)
        return nccl_module().get_unique_id().hex() if self._group.rank == 0 else None

    def _open(self, identity: bytes) -> Any:
        with self.gpu.context.aside():
            comm = nccl_module().NcclCommunicator(self.ranks, identity, self._group.rank)
        # The first call is the one that connects to the peers.
        buffer, dtype, op = self.scratch.address, nccl_dtype("uint8"), nccl_op("sum")
        self.gpu.run(lambda stream: comm.allReduce(buffer, buffer, 1, dtype, op, stream))
        return comm

    def _begin_teardown(self, method: str) -> None:
        def tear_down() -> None:
            # A call that does not return in time is stuck inside NCCL, and needs the abort.
            if self._in_use.acquire(timeout=_CALL_SECONDS):
                self._in_use.release()
            with self.gpu.context.aside():
                getattr(self.comm, method)()

        if self.comm is not None and self._teardown is None:
            try:
                self._teardown = Errand(tear_down)
            except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.comm))  # Collecting could block.
