"""NVTX ranges, by which a profiler such as Nsight Systems names our calls on its timeline."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator


class NvtxRanges:
    """Pushes and pops ranges, once `load` has found a library for that."""

    def __init__(self) -> None:
        # Built-in functions do nothing more quickly than a lambda does.
        self.push: Callable[[str], object] = len
        self.pop: Callable[[], object] = tuple

    def load(self, has_gpu: bool) -> None:
        """Use CuPy's NVTX on a GPU, or else the `nvtx` package if it is installed."""
        if has_gpu and (nvtx := importlib.import_module("cupy.cuda").nvtx).available:
            self.push, self.pop = nvtx.RangePush, nvtx.RangePop
        elif (spec := importlib.util.find_spec("nvtx")) and spec.origin:  # Not a mere folder.
            nvtx = importlib.import_module("nvtx")
            self.push, self.pop = nvtx.push_range, nvtx.pop_range

    @contextlib.contextmanager
    def range(self, label: str) -> Iterator[None]:
        self.push(label)
        try:
            yield
        finally:
            self.pop()
