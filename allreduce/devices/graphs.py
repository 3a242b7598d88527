"""A CUDA graph whose kernels can be given new arguments. Importing this needs cuda-bindings."""

import contextlib
from collections.abc import Iterator, Sequence

from cuda.bindings import driver as cu

from allreduce._native import KernelArguments, LaunchGraph
from allreduce.arrays import Stream
from allreduce.devices.driver import Context, checked

# Other threads, and this one's collector, may then go on calling CUDA.
_MODE = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class CudaGraph(LaunchGraph):
    """A CUDA graph that is captured once. As a step of a plan, it launches itself.

    It is destroyed with its last reference. A launch that is under way ends all the same.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    @contextlib.contextmanager
    def capture(self) -> Iterator[Stream]:
        """Yield the stream on which to queue the work. The caller's may be the default one."""
        context = self._context
        with context.aside():
            stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                checked(cu.cuStreamBeginCapture(stream, _MODE))
                try:
                    yield int(stream)
                finally:
                    ended = cu.cuStreamEndCapture(stream)
                    if not ended[0]:
                        context.release_with(self, cu.cuGraphDestroy, ended[1])
            finally:
                cu.cuStreamDestroy(stream)
            executable = checked(cu.cuGraphInstantiate(checked(ended), 0))
        context.release_with(self, cu.cuGraphExecDestroy, executable)
        self._executable = int(executable)

    def track_last_kernel(
        self, stream: Stream, arguments: KernelArguments, table: Sequence[int]
    ) -> None:
        """Have the kernel that was just captured with this table follow its arrays as they move."""
        information = cu.cuStreamGetCaptureInfo(stream)
        checked(information)
        (last,) = information[4]
        self._track(int(last), arguments, table)
