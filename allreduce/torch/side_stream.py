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

    def fork(self) -> Any:
        """Order this stream after the current one, and return that."""
        current = accelerator.current_stream(self._gpu)
        self.stream.wait_stream(current)
        return current

    def join(self, event: Any) -> Any:
        """Order the current stream after an event, and return it."""
        current = accelerator.current_stream(self._gpu)
        current.wait_event(event)
        return current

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
