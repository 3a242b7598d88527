"""How a GPU is linked to the others of its node. It needs only the driver's own libraries."""

import ctypes
import functools
from collections.abc import Iterable

from allreduce.devices.discovery import can_access_peer, visible_gpus

_NVLINK_CAPABILITY = 2  # NVML_P2P_CAPS_INDEX_NVLINK
_SUPPORTED = 0  # NVML_P2P_STATUS_OK


def without_peer_access(own: str, others: Iterable[str]) -> list[str]:
    """Return the GPUs that ours cannot address. Of those that we do not see, only a proof tells."""
    return [other for other in others if _lacks_access(own, other)]


def over_nvlink(own: str, others: Iterable[str]) -> list[str]:
    """Return the GPUs that NVML knows to be joined to ours by NVLink, directly or by a switch."""
    return [other for other in others if _has_nvlink(own, other)]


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
