"""The stream on which a group's calls run beside the caller's work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import accelerator  # Its streams take a fraction of the time of `torch.cuda`'s.


class SideStream:
    """A stream of one GPU's. Its events must be used, and freed, within `selected`.

    Whatever PyTorch does to such an event ends by selecting the device that was current before,
    and that creates a context there: on GPU 0, in a rank that never selected its own.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self.device = torch.device("cuda", gpu)
        with self.selected():
            # PyTorch's, which is never destroyed: its allocator may use it after the group's end.
            self.stream = torch.Stream(self.device, priority=-1)

    def selected(self) -> Any:
        """Return a guard that selects this GPU, and then the previous one without its context."""
        return accelerator.device_index(self._gpu)

    def fork(self) -> Any:
        """Order this stream after the current one, and return that."""
        with self.selected():
            current = accelerator.current_stream(self._gpu)
            self.stream.wait_stream(current)
        return current

    def join(self, event: Any) -> Any:
        """Order the current stream after an event, and return it."""
        with self.selected():
            current = accelerator.current_stream(self._gpu)
            current.wait_event(event)
        return current

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call a function while this stream is the current one."""
        with self.selected():
            stream = accelerator.current_stream(self._gpu)
            try:
                accelerator.set_stream(self.stream)
                function(*arguments)
            finally:
                accelerator.set_stream(stream)
