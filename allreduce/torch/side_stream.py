"""The stream on which a group's calls run beside the caller's work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import accelerator  # Its streams take a fraction of the time of `torch.cuda`'s.


class SideStream:
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self.device = torch.device("cuda", gpu)
        # PyTorch's, which is never destroyed: its allocator may use it after the group's end.
        self.stream = torch.Stream(self.device, priority=-1)

    def fork(self) -> None:
        self.stream.wait_stream(accelerator.current_stream(self._gpu))

    def join(self, event: Any) -> None:
        accelerator.current_stream(self._gpu).wait_event(event)

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call a function while this stream is the current one."""
        gpu, stream = accelerator.current_device_index(), accelerator.current_stream(self._gpu)
        accelerator.set_stream(self.stream)
        try:
            function(*arguments)
        finally:
            accelerator.set_stream(stream)
            if gpu != self._gpu:
                accelerator.set_device_index(gpu)
