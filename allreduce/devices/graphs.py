"""A CUDA graph whose kernels can be given new arguments. Importing this needs cuda-bindings."""

import contextlib
from collections.abc import Iterator

from cuda.bindings import driver as cu

from allreduce.arrays import Stream
from allreduce.devices.driver import Context, checked

# Other threads, and this one's collector, may then go on calling CUDA.
_MODE = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class CudaGraph:
    """A CUDA graph that is captured once, and launched many times.

    It is destroyed with its last reference. A launch that is under way ends all the same.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kernels: list[tuple[cu.CUgraphNode, cu.CUDA_KERNEL_NODE_PARAMS]] = []
        self._executable: cu.CUgraphExec | None = None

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
            self._executable = checked(cu.cuGraphInstantiate(checked(ended), 0))
        context.release_with(self, cu.cuGraphExecDestroy, self._executable)

    def last_kernel(self, stream: Stream) -> int:
        """Return a number for the kernel that was just queued, during the capture."""
        information = cu.cuStreamGetCaptureInfo(stream)
        checked(information)
        (last,) = information[4]
        node = cu.CUgraphNode(int(last))
        self._kernels.append((node, checked(cu.cuGraphKernelNodeGetParams(node))))
        return len(self._kernels) - 1

    def set_arguments(self, kernel: int, arguments: int) -> None:
        """Give a kernel new arguments for later launches. Earlier launches keep theirs.

        `arguments` is the address of an array of pointers.
        """
        node, parameters = self._kernels[kernel]
        parameters.kernelParams = arguments
        with self._context:
            checked(cu.cuGraphExecKernelNodeSetParams(self._executable, node, parameters))

    def launch(self, stream: Stream) -> None:
        with self._context:
            checked(cu.cuGraphLaunch(self._executable, stream))
