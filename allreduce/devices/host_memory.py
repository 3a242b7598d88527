"""Shared memory that has no name: a `memfd`, which leaves no file behind however a process ends."""

import ctypes
import mmap
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from allreduce.devices import memfd
from allreduce.errors import SetupError

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class HostMemory:
    def __init__(self, descriptor: int, nbytes: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        # Through libc, because Python's mmap would keep a descriptor open for each mapping.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, nbytes, access, mmap.MAP_SHARED, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, self.address, nbytes).atexit = False

    def export(self) -> str:
        """The inode tells this memory from whatever has the other two numbers later."""
        return f"{os.getpid()} {self._descriptor} {os.fstat(self._descriptor).st_ino}"

    def stop_exporting(self) -> None:
        self._close()


def allocate(nbytes: int) -> HostMemory:
    try:
        descriptor = memfd.create("allreduce")
        memory = HostMemory(descriptor, nbytes)
        # Reserved and sealed, so that a shortage is an error here and never a SIGBUS later.
        os.posix_fallocate(descriptor, 0, nbytes)
        memfd.add_seals(descriptor, memfd.SEAL_SHRINK | memfd.SEAL_GROW)
    except OSError as error:
        raise SetupError(f"cannot allocate {nbytes:,} bytes of shared memory: {error}") from None
    return memory


def attach(handle: str, nbytes: int) -> HostMemory:
    if not (numbers := re.fullmatch(r"(\d+) (\d+) (\d+)", handle)):
        raise SetupError(f"a peer's handle of its shared memory makes no sense: {handle[:50]!r}")
    link = Path(f"/proc/{numbers[1]}/fd/{numbers[2]}")
    try:
        found = link.stat()
        if found.st_ino != int(numbers[3]) or "memfd:allreduce" not in str(link.readlink()):
            raise SetupError(f"{link} is not the shared memory that a peer offered")
        if found.st_size != nbytes:
            raise SetupError(f"a peer's shared memory has {found.st_size:,} bytes, not {nbytes:,}")
        memory = HostMemory(os.open(link, os.O_RDWR), nbytes)
    except OSError as error:
        raise SetupError(f"cannot map {nbytes:,} bytes of a peer's memory: {error}") from None
    memory.stop_exporting()
    return memory


def require_memory(nbytes: int, ranks: int) -> None:
    """A memfd is not refused for its size: reserving it would summon the out-of-memory killer."""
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
    for line in _text_of(OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers):
            own = Path(group.lstrip("/"))
            texts = (_text_of(CGROUPS / controllers / each / name) for each in (own, *own.parents))
            yield from (int(text) for text in texts if text.isdecimal())


def _text_of(file: Path) -> str:
    return file.read_text().strip() if os.access(file, os.R_OK) else ""
