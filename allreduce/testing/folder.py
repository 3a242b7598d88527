"""What a job's caller and its ranks exchange, in a folder that only their user can enter.

Calls and results travel as files, and the socket carries only short notices. So neither a stopped
rank nor one that dies in mid-answer can block the caller in a send or a receive.
"""

import signal
from pathlib import Path

NOTICE_BYTES = 256

# To a rank.
CALL = "call"
QUIT = "quit"
# Asks for its stacks. MPI libraries have their own uses for SIGUSR1 and SIGUSR2.
STACK_SIGNAL = signal.SIGRTMIN + 5

# From a rank.
READY = "ready"  # Followed by its rank and its process id.
RETURNED = "returned"
FAILED = "failed"
FAILED_BY_PEER = "failed-by-peer"
EXITED = "exited"  # Followed by its status. Sent by its keeper.


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.socket = self.path / "socket"
        self.lock = self.path / "lock"
        self.output = self.path / "output"
        self.call = self.path / "call"

    def answer(self, rank: int) -> Path:
        """The pickled result, or the text of a failure."""
        return self.path / f"answer-{rank}"

    def stacks(self, rank: int) -> Path:
        return self.path / f"stacks-{rank}"
