"""NVTX ranges, by which a profiler such as Nsight Systems names our calls on its timeline."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple


class Nvtx(NamedTuple):
    """The functions that begin and end a range."""

    push: Callable[[str], object]
    pop: Callable[[], object]


def find_nvtx(has_gpu: bool) -> Nvtx | None:
    """Return CuPy's NVTX on a GPU, or else that of the `nvtx` package if it is installed."""
    if has_gpu and "NVTX_INJECTION64_PATH" not in os.environ:
        return None  # By that a profiler attaches. Without one, ranges would only slow small calls.
    if has_gpu and (nvtx := importlib.import_module("cupy.cuda").nvtx).available:
        return Nvtx(nvtx.RangePush, nvtx.RangePop)
    if (spec := importlib.util.find_spec("nvtx")) and spec.origin:  # Not a mere folder.
        nvtx = importlib.import_module("nvtx")
        return Nvtx(nvtx.push_range, nvtx.pop_range)
    return None
