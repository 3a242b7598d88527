"""A script that serves PyTorch's store for an elastic job, so that rank 0 may die like any other.

It ends once the process that started it has, and no client is left. If the port is taken, as by the
server that an earlier rank 0 started, it ends at once.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from allreduce.bootstrap.processes import birth_of

_POLL_SECONDS = 0.2
_OWN_SOCKETS = 3  # The listener, and both ends of the connection that a server has to itself.


def main(host: str, port: int, starter: int) -> None:
    birth = birth_of(starter)
    if os.fork():  # So that it is no child of the rank's.
        os._exit(0)
    import torch.distributed as dist

    _server = dist.TCPStore(host, port, is_master=True, wait_for_workers=False)
    while (birth and birth_of(starter) == birth) or _count_sockets() > _OWN_SOCKETS:
        time.sleep(_POLL_SECONDS)


def _count_sockets() -> int:
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has been closed meanwhile.
            count += descriptor.readlink().name.startswith("socket:")
    return count


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
