"""Decides how a process with pipelines ends.

Finalising MPI waits for every rank, so after a fault it could wait for ever. The job is then
aborted instead, with a non-zero exit code. All that leans on the internals of `threading` and
`multiprocessing` for this is in `ExitPolicy._install`.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from allreduce.errors import describe_exception
from allreduce.interrupts import guarded, uninterrupted

# An abort kills the peers, so they first get a moment to show their own errors.
_GRACE_SECONDS = 0.5

_THREADS_SECONDS = 3.0  # How long a failing rank waits for the program's threads.

# Closes something without the other ranks. It takes the reason, and whether to hurry.
Leave = Callable[[str, bool], None]


class _Leavable(Protocol):
    """The ranks of one pipeline in this process, which can be closed without their peers."""

    def leave(self, reason: str, hurry: bool) -> None: ...

    def is_unused(self) -> bool: ...


Leavable = TypeVar("Leavable", bound=_Leavable)


class ExitPolicy:
    """Keeps track of a process's open pipelines, and decides how the process must exit."""

    def __init__(self) -> None:
        self.abort_status = 0  # The exit code with which the job is aborted, if not 0.
        self.before_finalizing: Callable[[], None] | None = None  # Called at an orderly exit.
        self._open: dict[Leave, Callable[[], bool]] = {}  # Each with its `is_dropped`.
        self._owner: int | None = None  # The process that installed the hooks.
        self._has_unseen_fault = False
        self._has_left_for_error = False

    def install(self) -> None:
        """Install the exit hooks. From now on, an uncaught exception aborts the job."""
        if self._owner is None:
            uninterrupted(self._install)

    def set_up(
        self,
        pipeline: object,
        create: Callable[[], Leavable],
        shield: Callable[[Callable[[], None]], None] = uninterrupted,
    ) -> Leavable:
        """Create a pipeline's ranks and watch them. If an interrupt comes, they leave again."""
        alive, created = weakref.ref(pipeline), list[Leavable]()

        def create_and_watch() -> None:
            created.append(ranks := create())
            self.watch(ranks.leave, lambda: alive() is None and ranks.is_unused())

        self._leave_dropped()
        try:
            shield(create_and_watch)
            return created[0]
        except BaseException as error:
            for ranks in created:
                ranks.leave(describe_exception(error), True)
            raise

    def watch(self, leave: Leave, is_dropped: Callable[[], bool] = bool) -> None:
        """Call `leave` at exit, or once it `is_dropped`, unless `forget` comes first."""
        self._open[leave] = is_dropped

    def forget(self, leave: Leave) -> None:
        self._open.pop(leave, None)

    def leave_for(self, error: BaseException, leave: Leave) -> None:
        """Leave a pipeline whose `with` block an exception has ended."""
        self._has_left_for_error = True
        if isinstance(error, SystemExit) and error.code:  # The exit hook cannot see these.
            self.abort_job_at_exit(error.code if isinstance(error.code, int) else 1)
        leave(describe_exception(error), not _is_clean_exit(error))

    def abort_job_at_exit(self, status: int = 1) -> None:
        self.install()
        self.abort_status = self.abort_status or status

    def fail_process_at_exit(self) -> None:
        """Exit with an error, even without MPI, for a fault that the program never saw."""
        self._has_unseen_fault = True
        self.abort_job_at_exit()

    def _leave_dropped(self) -> None:
        """Leave the pipelines that the program can no longer close.

        Ctrl-C just before a `with` block begins or ends drops one. A finalizer could run at any
        moment, so this is done at the next set-up, which is a safe one.
        """
        for leave, is_dropped in self._open.copy().items():
            if guarded(is_dropped):
                leave("dropped its pipeline", True)

    def _install(self) -> None:
        self._owner = os.getpid()
        atexit.register(self._at_exit)
        children = sys.modules.get("multiprocessing.process")
        if children and children.parent_process():  # If it was forked, it skips `atexit`.
            finalize = sys.modules["multiprocessing.util"].Finalize
            finalize(None, self._at_end_of_child, exitpriority=0)
        with contextlib.suppress(RuntimeError):  # The threads are being joined already.
            import concurrent.futures.thread  # noqa: F401  # So that its own hook runs after ours.

            threading._register_atexit(self._before_threads_are_joined)  # type: ignore[attr-defined]

    def _before_threads_are_joined(self) -> None:
        """Set a deadline for the program's threads, which could put `_at_exit` off for ever."""
        mpi = sys.modules.get("mpi4py.MPI")
        has_peers = mpi is not None and _is_mpi_running() and mpi.COMM_WORLD.size > 1
        is_failing = (self._open or self._has_left_for_error) and _uncaught_exception()
        if os.getpid() == self._owner and has_peers and is_failing and _has_other_threads():
            timer = threading.Timer(_THREADS_SECONDS, _exit_unless_threads_ended)
            timer.daemon = True
            timer.start()

    def _leave_all(self, error: BaseException | None) -> None:
        for leave in self._open.copy():
            leave(describe_exception(error) if error else "exited", error is not None)

    def _at_end_of_child(self) -> None:
        error = sys.exception()
        self._leave_all(None if _is_clean_exit(error) else error)

    def _at_exit(self) -> None:
        if os.getpid() != self._owner:  # A forked child is no rank.
            return
        error = _uncaught_exception()
        try:
            self._leave_all(error)
        finally:
            mpi = sys.modules.get("mpi4py.MPI")
            if mpi is None or (_is_mpi_running() and mpi.COMM_WORLD.size == 1):
                if self._has_unseen_fault and not error:
                    _flush()
                    os._exit(self.abort_status)
            elif self.abort_status or error:
                self._abort_job()
            elif self.before_finalizing and _is_mpi_running():
                self.before_finalizing()

    def _abort_job(self) -> None:
        from mpi4py import run

        is_mpi_running = _is_mpi_running()
        if not is_mpi_running and not self.abort_status:  # The exception gives its own exit code.
            return
        _flush()
        time.sleep(_GRACE_SECONDS)
        if not is_mpi_running:
            os._exit(self.abort_status)
        run.set_abort_status(self.abort_status or 1)


exit_policy = ExitPolicy()  # A process exits once, so it has one.


def _is_mpi_running() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def _uncaught_exception() -> BaseException | None:
    """Return the exception that is ending the program. Test runners and prompts set it too."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def _is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and not error.code


def _has_other_threads() -> bool:
    main = threading.main_thread()
    return any(thread is not main and not thread.daemon for thread in threading.enumerate())


def _exit_unless_threads_ended() -> None:
    if _has_other_threads():
        print("allreduce: ending the failed job without this rank's threads", file=sys.stderr)
        _flush()
        os._exit(1)  # Launchers end a job whose rank exits without finalising MPI.


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
