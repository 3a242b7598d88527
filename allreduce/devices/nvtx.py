"""NVTX ranges, by which a profiler such as Nsight Systems names our calls on its timeline."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class NvtxRanges:
    """It uses CuPy's NVTX on a GPU, or else the `nvtx` package. Without either it does nothing."""

    def __init__(self, has_gpu: bool) -> None:
        self._push: Callable[[str], Any] | None = None
        self._pop: Callable[[], Any]
        if has_gpu and (nvtx := importlib.import_module("cupy.cuda").nvtx).available:
            self._push, self._pop = nvtx.RangePush, nvtx.RangePop
        elif (spec := importlib.util.find_spec("nvtx")) and spec.origin:  # Not a mere folder.
            nvtx = importlib.import_module("nvtx")
            self._push, self._pop = nvtx.push_range, nvtx.pop_range

    def traced(
        self, label: str, function: Callable[Parameters, Result]
    ) -> Callable[Parameters, Result]:
        if self._push is None:
            return function
        push, pop = self._push, self._pop

        def run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            push(label)
            try:
                return function(*arguments, **keywords)
            finally:
                pop()

        return run
