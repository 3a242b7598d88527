"""Host memory that the ranks of a node share, and the check that there is enough of it.

It has no path: it is a `memfd`, which leaves no file behind however a process ends. One rank
allocates it, and its peers attach it by its descriptor.
"""

import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from allreduce.errors import SetupError

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# A Python that was built for an old C library, as conda-forge's is, has neither `os.memfd_create`
# nor these constants. They are the same on every Linux.
SEAL_SHRINK, SEAL_GROW, SEAL_WRITE = 2, 4, 8
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_MAP_FIXED = 0x10

_SIZE_SEALS = SEAL_SHRINK | SEAL_GROW

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class HostMemory:
    """A mapping of a memory file. It does not need the file's descriptor afterwards."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        # Python's mmap unmaps with no finalizer that Ctrl-C could break off. But it would keep a
        # descriptor open for each mapping, so it only reserves the addresses.
        self._addresses = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.address: int = np.frombuffer(self._addresses, np.uint8).ctypes.data
        self._map(descriptor)

    def export(self) -> int:
        raise TypeError("only the rank that allocated shared memory can export it")

    def stop_exporting(self) -> None:
        """Do nothing, since it is never exported."""

    def make_private(self) -> None:
        copy = allocate(len(self._addresses))
        ctypes.memmove(copy.address, self.address, len(self._addresses))
        self._map(copy.export())

    def _map(self, descriptor: int) -> None:
        nbytes = len(self._addresses)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(self.address, nbytes, access, flags, descriptor, 0) != self.address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _OwnMemory(HostMemory):
    """Memory that this process allocated. It owns the descriptor while peers may need it."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        super().__init__(descriptor, nbytes)

    def export(self) -> int:
        return self._descriptor

    def stop_exporting(self) -> None:
        self._close()


def allocate(nbytes: int, name: str = "allreduce") -> HostMemory:
    """Return new, zeroed memory that can be exported to peers."""
    try:
        memory = _OwnMemory(create_memfd(name), nbytes)
        # Reserved and sealed, so that a shortage is an error here and never a SIGBUS later.
        os.posix_fallocate(memory.export(), 0, nbytes)
        add_seals(memory.export(), _SIZE_SEALS)
    except OSError as error:
        raise SetupError(f"cannot allocate {nbytes:,} bytes of shared memory: {error}") from None
    return memory


def attach(descriptor: int, nbytes: int) -> HostMemory:
    """Map a peer's memory. The descriptor stays the caller's."""
    try:
        if get_seals(descriptor) & _SIZE_SEALS != _SIZE_SEALS:
            raise SetupError("a peer's shared memory is not sealed")
        if (size := os.fstat(descriptor).st_size) != nbytes:
            raise SetupError(f"a peer's shared memory has {size:,} bytes, not {nbytes:,}")
        return HostMemory(descriptor, nbytes)
    except OSError as error:
        raise SetupError(f"cannot map {nbytes:,} bytes of a peer's memory: {error}") from None


def can_read(pid: int, address: int) -> bool:
    """Whether this process can read a byte of another's memory."""
    byte, iovec, word = ctypes.c_char(), ctypes.c_size_t * 2, ctypes.c_ulong
    local, remote = iovec(ctypes.addressof(byte), 1), iovec(address, 1)
    return bool(_libc.process_vm_readv(pid, local, word(1), remote, word(1), word(0)) == 1)


def create_memfd(name: str) -> int:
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
    """Return the seals of a memory file. Any other file raises OSError."""
    return fcntl.fcntl(descriptor, _F_GET_SEALS)


def require_memory(nbytes: int, ranks: int) -> None:
    """Raise SetupError if the node cannot hold `nbytes` for each of its ranks.

    Linux does not refuse a memfd for its size: reserving it would summon the out-of-memory killer.
    """
    installed_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if nbytes * ranks > installed_bytes:
        raise SetupError(
            f"cannot allocate {nbytes:,} bytes for each of {ranks} ranks: "
            f"the machine has {installed_bytes:,}"
        )
    # Only one rank's bytes, since each may have a control group of its own.
    if nbytes > (allowed_bytes := min(_cgroup_limits(), default=installed_bytes)):
        raise SetupError(
            f"cannot allocate {nbytes:,} bytes: this process's control group allows "
            f"{allowed_bytes:,}"
        )


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's control groups, and of those above them."""
    for line in _text_of(OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers):
            own = Path(group.lstrip("/"))
            texts = (_text_of(CGROUPS / controllers / each / name) for each in (own, *own.parents))
            yield from (int(text) for text in texts if text.isdecimal())


def _text_of(file: Path) -> str:
    return os.fsdecode(file.read_bytes()).strip() if os.access(file, os.R_OK) else ""
