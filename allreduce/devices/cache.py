"""Keeps compiled kernels on disk. Whatever is wrong with the cache, the kernel is just compiled."""

import contextlib
import fcntl
import functools
import grp
import hashlib
import logging
import os
import pwd
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from allreduce.devices.files import cache_folder, open_at_once, replace_whole, try_lock

logger = logging.getLogger("allreduce")

_DIGEST_BYTES = hashlib.sha256().digest_size
_MAX_BYTES = 64 << 20  # A kernel takes well under 1 MiB.
_WAIT_SECONDS = 10  # For another process's compilation, which takes a few.
_POLL_SECONDS = 0.02


def load_or_compile(name: str, compile_kernel: Callable[[], bytes]) -> bytes:
    """Return the code that is kept under this name, which must stand for all that it depends on."""
    folder = _trusted_folder()
    if folder is None:
        return compile_kernel()
    entry = folder / name
    if code := _load(entry):
        return code
    with _compilation_lock(entry.with_suffix(".lock")):
        if code := _load(entry):
            return code
        code = compile_kernel()
        try:
            replace_whole(entry, _digest(name, code) + code)
        except OSError as error:
            _warn_uncached(f"{folder}: {error.strerror}")
        return code


def _trusted_folder() -> Path | None:
    try:
        folder = cache_folder()
    except RuntimeError:
        _warn_uncached("there is no home folder")
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _others_can_write(folder.stat()):
            return folder
        _warn_uncached(f"another user owns {folder}, or can write to it")
    except OSError as error:
        _warn_uncached(f"{folder}: {error.strerror}")
    return None


def _load(entry: Path) -> bytes | None:
    try:
        with open_at_once(entry, os.O_NOFOLLOW) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
                return None
            if _others_can_write(status):
                _warn_once(
                    f"another user owns kernels in {entry.parent}, or can write to them, "
                    "so they are compiled afresh"
                )
                return None
            digest, code = file.read(_DIGEST_BYTES), file.read(status.st_size)
    except OSError as error:
        logger.debug("no cached kernel: %s", error)
        return None
    return code if digest == _digest(entry.name, code) else None


def _digest(name: str, code: bytes) -> bytes:
    """Hash an entry with its name, so that one kernel's entry cannot pass for another's."""
    return hashlib.sha256(name.encode() + b"\0" + code).digest()


def _others_can_write(status: os.stat_result) -> bool:
    """Whether another user can change a file.

    Root does not count: it can change the package itself, and may have filled the cache.
    """
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_personal(status.st_gid)


def _is_personal(group_id: int) -> bool:
    """Whether a group is this user's alone. Many systems let such a group write to new folders."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user.pw_name}


@contextlib.contextmanager
def _compilation_lock(lock: Path) -> Iterator[None]:
    """Let one process in at once, and the rest when it has left, died, or taken too long.

    This only saves work, since entries are written whole. So where locks fail, all go in at once.
    """
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            stack.callback(_remove_lock, lock)
            if not try_lock(descriptor, fcntl.LOCK_EX):
                end = time.monotonic() + _WAIT_SECONDS
                while not try_lock(descriptor, fcntl.LOCK_SH) and time.monotonic() < end:
                    time.sleep(_POLL_SECONDS)
        except OSError as error:
            logger.debug("compiling without a lock: %s", error)
        yield


def _remove_lock(lock: Path) -> None:
    try:
        lock.unlink(missing_ok=True)
    except OSError as error:
        logger.debug("a lock file stays: %s", error)


def _warn_uncached(reason: str) -> None:
    _warn_once(
        f"cannot cache kernels ({reason}), so every run compiles them; "
        "set ALLREDUCE_CACHE_DIR to a folder of your own"
    )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
