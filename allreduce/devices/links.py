"""Finds how a GPU is linked: to the node's other GPUs, and to the host's processors and memory.

NVML and the CUDA driver tell of the first, and name GPUs by UUID. Linux's sysfs tells of the
second, and names them by PCI address.
"""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from allreduce.devices.discovery import can_access_peer, visible_gpus

logger = logging.getLogger("allreduce")

SYSFS = Path("/sys")

_NVLINK_CAPABILITY = 2  # NVML_P2P_CAPS_INDEX_NVLINK
_SUPPORTED = 0  # NVML_P2P_STATUS_OK


def without_peer_access(own: str, others: Iterable[str]) -> list[str]:
    """Return the GPUs that ours cannot address. Of those that we do not see, only a proof tells."""
    return [other for other in others if _lacks_access(own, other)]


def over_nvlink(own: str, others: Iterable[str]) -> list[str]:
    """Return the GPUs that NVML knows to be joined to ours by NVLink, directly or by a switch."""
    return [other for other in others if _has_nvlink(own, other)]


def numa_node_of(bus_id: str) -> int | None:
    """Return the NUMA node of a PCI device, where the system tells."""
    try:
        node = int((SYSFS / "bus/pci/devices" / bus_id.lower() / "numa_node").read_bytes())
    except OSError:
        return None
    return node if node >= 0 else None


def socket_of(bus_id: str) -> int | None:
    """Return the socket of a PCI device, where the system tells. It may span NUMA nodes."""
    if (node := numa_node_of(bus_id)) is None:
        return None
    try:
        core = SYSFS / f"devices/system/cpu/cpu{min(_processors_of(node), default=None)}"
        return int((core / "topology/physical_package_id").read_text(encoding="ascii"))
    except OSError:
        return None


def bridges_above(bus_id: str) -> tuple[str, ...]:
    """Return the bridges of a PCI device from the host bridge down, where the system tells."""
    folder = (SYSFS / "bus/pci/devices" / bus_id.lower()).resolve().parent
    return tuple(name for name in folder.parts if ":" in name)


@contextlib.contextmanager
def running_on_numa_node(node: int | None) -> Iterator[None]:
    """Run this thread on a NUMA node's processors, if there is one and it has any for us.

    Linux takes a page from the NUMA node of the thread that first asks for it. Moving the thread
    works in containers too, most of which forbid `mbind`.
    """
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
    file = SYSFS / f"devices/system/node/node{node}/cpulist"
    listing = file.read_text(encoding="ascii").strip()
    for span in filter(None, listing.split(",")):
        first, _, last = span.partition("-")
        processors.update(range(int(first), int(last or first) + 1))
    return processors


def _lacks_access(own: str, other: str) -> bool:
    visible = visible_gpus()
    return other in visible and not can_access_peer(visible.index(own), visible.index(other))


def _has_nvlink(first: str, second: str) -> bool:
    nvml, handles, status = _nvml(), (ctypes.c_void_p(), ctypes.c_void_p()), ctypes.c_int()
    if nvml is None:
        return False
    for uuid, handle in zip((first, second), handles, strict=True):
        if nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
            return False
    failure = nvml.nvmlDeviceGetP2PStatus(*handles, _NVLINK_CAPABILITY, ctypes.byref(status))
    return not failure and status.value == _SUPPORTED


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return nvml if nvml.nvmlInit_v2() == 0 else None
