"""Files in memory that have no name in any folder, and their seals.

A Python that was built for an old C library, as conda-forge's is, has neither `os.memfd_create` nor
these constants. They are the same on every Linux.
"""

import ctypes
import fcntl
import os

SEAL_SHRINK, SEAL_GROW, SEAL_WRITE = 2, 4, 8

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """Return the descriptor of an empty file that only this user can open, and may seal."""
    descriptor: int = _libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.fchmod(descriptor, 0o600)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def add_seals(descriptor: int, seals: int) -> None:
    fcntl.fcntl(descriptor, _F_ADD_SEALS, seals)


def get_seals(descriptor: int) -> int:
    """Raises OSError if the file is not in memory."""
    return fcntl.fcntl(descriptor, _F_GET_SEALS)
