"""How a process with pipelines ends.

Finalising MPI waits for every rank, so after a fault it could wait for ever. The job is then
aborted instead, with a non-zero exit code.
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

from allreduce.interrupts import guarded, uninterrupted

# An abort kills the peers, so they first get a moment to show their own errors.
_GRACE_SECONDS = 0.5

_THREADS_SECONDS = 3.0

Leave = Callable[[str, bool], None]


class _Leaving(Protocol):
    def leave(self, reason: str, hurry: bool) -> None: ...

    def is_unused(self) -> bool: ...


Ranks = TypeVar("Ranks", bound=_Leaving)

_open: dict[Leave, Callable[[], bool]] = {}  # Each with a test of whether it has been dropped.
_owner: int | None = None
_abort_status = 0
_has_unseen_fault = False
_has_left_for_error = False


def watch(leave: Leave, is_dropped: Callable[[], bool] = bool) -> None:
    """Call `leave(reason, hurry)` at exit, or once it `is_dropped`, unless `forget` comes first."""
    _open[leave] = is_dropped


def set_up(
    pipeline: object,
    create: Callable[[], Ranks],
    shield: Callable[[Callable[[], None]], None] = uninterrupted,
) -> Ranks:
    """Create a pipeline's ranks and watch them. If an interrupt comes, they leave again."""
    alive, created = weakref.ref(pipeline), list[Ranks]()

    def create_and_watch() -> None:
        created.append(ranks := create())
        watch(ranks.leave, lambda: alive() is None and ranks.is_unused())

    _leave_dropped()
    try:
        shield(create_and_watch)
        return created[0]
    except BaseException as error:
        for ranks in created:
            ranks.leave(describe_exception(error), True)
        raise


def forget(leave: Leave) -> None:
    _open.pop(leave, None)


def _leave_dropped() -> None:
    """Leave the pipelines that the program can no longer close, as after Ctrl-C just before a
    `with` block began or ended. A finalizer could do that at any moment; set-up is a safe one."""
    for leave, is_dropped in _open.copy().items():
        if guarded(is_dropped):
            leave("dropped its pipeline", True)


def leave_for(error: BaseException, leave: Leave) -> None:
    """Leave a pipeline whose `with` block an exception has ended."""
    global _has_left_for_error
    _has_left_for_error = True
    if isinstance(error, SystemExit) and error.code:  # The exit hook cannot see these.
        abort_job_at_exit(error.code if isinstance(error.code, int) else 1)
    leave(describe_exception(error), not _is_clean_exit(error))


def abort_job_at_exit(status: int = 1) -> None:
    global _abort_status
    install()
    _abort_status = _abort_status or status


def fail_process_at_exit() -> None:
    """For a fault that the program never saw. It counts in a process without MPI too."""
    global _has_unseen_fault
    _has_unseen_fault = True
    abort_job_at_exit()


def describe_exception(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error}".removesuffix(": ")


def install() -> None:
    """From now on, an uncaught exception aborts the job."""
    if _owner is None:
        uninterrupted(_install)


def _install() -> None:
    global _owner
    _owner = os.getpid()
    atexit.register(_at_exit)
    children = sys.modules.get("multiprocessing.process")
    if children and children.parent_process():  # If it was forked, it skips `atexit`.
        sys.modules["multiprocessing.util"].Finalize(None, _at_end_of_child, exitpriority=0)
    with contextlib.suppress(RuntimeError):  # The threads are being joined already.
        import concurrent.futures.thread  # noqa: F401  # So that its own hook runs after ours.

        threading._register_atexit(_before_threads_are_joined)  # type: ignore[attr-defined]


def _uncaught_exception() -> BaseException | None:
    """Return the exception that is ending the program. Test runners and prompts set it too."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def _before_threads_are_joined() -> None:
    """`_at_exit` comes only after that, so a thread of the program's could put it off for ever."""
    mpi = sys.modules.get("mpi4py.MPI")
    has_peers = mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1
    is_failing = (_open or _has_left_for_error) and _uncaught_exception()
    if os.getpid() == _owner and has_peers and is_failing and _has_other_threads():
        timer = threading.Timer(_THREADS_SECONDS, _exit_unless_threads_ended)
        timer.daemon = True
        timer.start()


def _has_other_threads() -> bool:
    main = threading.main_thread()
    return any(thread is not main and not thread.daemon for thread in threading.enumerate())


def _exit_unless_threads_ended() -> None:
    if _has_other_threads():
        print("allreduce: ending the failed job without this rank's threads", file=sys.stderr)
        _flush()
        os._exit(1)  # Launchers end a job whose rank exits without finalising MPI.


def _leave_all(error: BaseException | None) -> None:
    for leave in _open.copy():
        leave(describe_exception(error) if error else "exited", error is not None)


def _at_end_of_child() -> None:
    error = sys.exception()
    _leave_all(None if _is_clean_exit(error) else error)


def _is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and not error.code


def _at_exit() -> None:
    if os.getpid() != _owner:  # A forked child is no rank.
        return
    error = _uncaught_exception()
    try:
        _leave_all(error)
    finally:
        mpi = sys.modules.get("mpi4py.MPI")
        is_running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
        if mpi is None or (is_running and mpi.COMM_WORLD.size == 1):
            if _has_unseen_fault and not error:
                _flush()
                os._exit(_abort_status)
        elif _abort_status or error:
            _abort_job(is_running)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _abort_job(mpi_is_running: bool) -> None:
    from mpi4py import run

    if not mpi_is_running and not _abort_status:  # The exception gives its own exit code.
        return
    _flush()
    time.sleep(_GRACE_SECONDS)
    if not mpi_is_running:
        os._exit(_abort_status)
    run.set_abort_status(_abort_status or 1)
