"""Places memory on a GPU's NUMA node.

Linux takes a page from the node of the thread that first asks for it. Moving the thread there works
in containers too, most of which forbid `mbind`.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger("allreduce")

SYSFS = Path("/sys")


def node_of(bus_id: str) -> int | None:
    """Return the node of a PCI device, where the system tells."""
    try:
        node = int((SYSFS / "bus/pci/devices" / bus_id.lower() / "numa_node").read_text())
    except OSError:
        return None
    return node if node >= 0 else None


@contextlib.contextmanager
def running_on(node: int | None) -> Iterator[None]:
    """Run this thread on a node's processors, if there is a node and it has any for us."""
    before = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        if node is not None:
            try:
                os.sched_setaffinity(0, _processors_of(node))
            except OSError as error:
                logger.info("cannot place pinned memory on NUMA node %d: %s", node, error)
            else:
                stack.callback(os.sched_setaffinity, 0, before)
        yield


def _processors_of(node: int) -> set[int]:
    processors: set[int] = set()
    listing = (SYSFS / f"devices/system/node/node{node}/cpulist").read_text().strip()
    for span in filter(None, listing.split(",")):
        first, _, last = span.partition("-")
        processors.update(range(int(first), int(last or first) + 1))
    return processors
