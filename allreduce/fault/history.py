"""What the flight recorder knows of a call: what it was, where, when, and whom it waited for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from allreduce import _native
from allreduce.fault.signatures import in_words
from allreduce.tracing_state import is_library

Result = TypeVar("Result")

CALLS_IN_HISTORY = 1024

_native.register_library_test(is_library)


@dataclass(frozen=True)
class CallRecord:
    """One of a rank's calls, as `Pipeline.history` returns it."""

    number: int  # Its sequence number, as errors give it.
    call: str  # In words.
    file: str | None  # This and the next are None if no line of the program is known.
    line: int | None
    time: float  # When it was made, as `time.time()` tells it.
    seconds: float | None  # How long the host was in it, or None if it still is.
    wait_seconds: float  # For the rank that came last.
    waited_for: int | None  # That rank.


class Entry(NamedTuple):
    """A call as a log holds it. `csrc/layout.h` explains the fields."""

    number: int
    signature: bytes
    file: bytes
    line: int
    began_ns: int
    ended_ns: int
    wait_ns: int
    waited_for: int | None
    replay_key: int
    span: int
    gpu_began_ns: int
    gpu_ended_ns: int

    @property
    def where(self) -> str:
        return name_line(self.file, self.line)

    def record(self) -> CallRecord:
        seconds = max(self.ended_ns - self.began_ns, 0) / 1e9 if self.ended_ns else None
        return CallRecord(
            self.number,
            in_words(self.signature),
            _decode(self.file) or None,
            self.line or None,
            self.began_ns / 1e9,
            seconds,
            self.wait_ns / 1e9,
            self.waited_for,
        )


@functools.lru_cache(1024)
def name_line(file: bytes, line: int) -> str:
    """Return a text such as "train.py:88", or an empty one if the line is not known."""
    return f"{printable(_decode(file).rpartition('/')[2]) or '?'}:{line}" if line else ""


def printable(text: str) -> str:
    """Escape what a terminal would act on, or could not be encoded."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def for_this_line(function: Callable[..., Result]) -> Callable[..., Result]:
    """Return a function whose calls count as the caller's line's, on whichever thread it runs."""
    return functools.partial(_native.call_on_behalf_of, _native.caller_line(), function)


def _decode(file: bytes) -> str:
    try:
        return file.decode(errors="surrogatepass")
    except UnicodeDecodeError:  # The log is damaged.
        return file.decode(errors="replace")
