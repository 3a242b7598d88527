"""Reads where a rank stands, and formats that without the frames that tell a user nothing."""

import ctypes
import itertools
import re
import signal
import sysconfig
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import NamedTuple

_HARNESS = f"{Path(__file__).parent}/"
_PACKAGE = f"{Path(__file__).parents[1]}/"
_TORCH_COLLECTIVES = "/torch/distributed/distributed_c10d.py"
_OTHER_LIBRARIES = re.compile(  # Python's own, and PyTorch.
    rf"<frozen |{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages/|dist-packages/)"
    r"|.*-packages/torch/"
)

# The libraries and symbols of native code in which a rank waits for others. One that waits for its
# GPU is taken to wait for a collective that it has queued there.
_WAITS_NATIVELY = re.compile(
    rb"/mpi4py/MPI\.|/allreduce/_native\.|/libnccl\.|/libcuda\.|\(_ZN4c10d"
)
_MAX_NATIVE_FRAMES = 128

_DUMPED_THREAD = re.compile(r"^(Current thread|Thread) 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+|\?+) in (.*)')


class _Thread(NamedTuple):
    frames: list[FrameSummary]  # The outermost comes first.
    is_current: bool  # It made the dump, as one that crashes does.


class Stacks:
    """The Python stacks of a rank's threads, from a dump of `faulthandler`."""

    def __init__(self, dump: bytes) -> None:
        threads = [
            _Thread(_parse_frames(frames), title == "Current thread")
            for title, frames in _DUMPED_THREAD.findall(dump.decode("unicode_escape", "replace"))
        ]
        self._main = threads.pop().frames if threads else []
        self._others = [
            thread.frames
            for thread in threads
            if thread.is_current or not all(map(_is_library, thread.frames))
        ]

    def is_in_collective(self) -> bool:
        """Whether the main thread is in a call of this package or of `torch.distributed`."""
        return any(map(_communicates, self._main[len(_up_to_call(self._main)) :]))

    def format(self, *, is_brief: bool = False) -> str:
        """Show the main thread, and those that run the program's own code.

        A brief stack ends at the program's last call, so that ranks in the same call look alike.
        """
        main = _brief(self._main) if is_brief else self._main
        lines = traceback.format_list(main)
        for frames in filter(None, self._others):
            lines += ["Another thread:\n", *traceback.format_list(frames)]
        return "".join(lines)


def format_exception(error: BaseException, *, is_brief: bool) -> str:
    """Return a traceback without the harness. A brief one ends at the program's last call."""
    whole = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = whole
    while part is not None:
        frames = _without_harness(part.stack)
        part.stack[:] = _brief(frames) if is_brief else frames
        part = part.__cause__ or part.__context__
    return "".join(whole.format())


def on_signal(number: int, callback: Callable[[bool], None]) -> object:
    """Have a signal run `callback` on the main thread, even from within a native call.

    The callback is told whether that call waits for other ranks, which Python's frames cannot show
    of MPI's calls. The handler works for as long as the returned object is kept.

    Running Python there may rarely hang or crash the process. Signal only one that is to be ended.
    """
    libc, main = ctypes.CDLL(None), threading.get_ident()

    def handle(number: int) -> None:
        if threading.get_ident() == main:
            callback(any(map(_WAITS_NATIVELY.search, _native_stack(libc))))
        else:
            signal.pthread_kill(main, number)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    libc.signal(number, handler)
    return handler


def _native_stack(libc: ctypes.CDLL) -> list[bytes]:
    """Return "library(symbol+offset)" for each of this thread's native frames."""
    if not hasattr(libc, "backtrace"):  # As in musl.
        return []
    addresses = (ctypes.c_void_p * _MAX_NATIVE_FRAMES)()
    count = libc.backtrace(addresses, _MAX_NATIVE_FRAMES)
    libc.backtrace_symbols.restype = ctypes.POINTER(ctypes.c_char_p)
    return list(libc.backtrace_symbols(addresses, count)[:count])


def _parse_frames(dump: str) -> list[FrameSummary]:
    frames = [
        FrameSummary(file, int(line) if line.isdigit() else 0, function)
        for file, line, function in _DUMPED_FRAME.findall(dump)
    ]
    return _without_harness(frames[::-1])


def _without_harness(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """Drop the harness's frames, and the standard library's that lead to the program."""
    rest = (frame for frame in frames if not frame.filename.startswith(_HARNESS))
    return list(itertools.dropwhile(lambda frame: frame.filename.startswith("<frozen "), rest))


def _brief(frames: list[FrameSummary]) -> list[FrameSummary]:
    return _up_to_call(frames) or frames[:1]  # The harness itself closes a pipeline.


def _up_to_call(frames: list[FrameSummary]) -> list[FrameSummary]:
    return list(itertools.dropwhile(_is_library, reversed(frames)))[::-1]


def _is_library(frame: FrameSummary) -> bool:
    return _communicates(frame) or bool(_OTHER_LIBRARIES.match(frame.filename))


def _communicates(frame: FrameSummary) -> bool:
    return frame.filename.startswith(_PACKAGE) or frame.filename.endswith(_TORCH_COLLECTIVES)
