"""Where the package's files lie: what the build put in it, and what it keeps between runs."""

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import BinaryIO

from allreduce import _native

_DRAFT_PREFIX = ".allreduce-draft-"
_ABANDONED_SECONDS = 3600  # Generous, since a file server's clock may differ from ours.


def installed(folder: str) -> Path:
    """Return a folder that the build adds to the package."""
    return Path(_native.__file__).with_name(folder)


def cache_folder() -> Path:
    """Return the cache's folder. Raises RuntimeError if that needs a home, and there is none."""
    if chosen := os.environ.get("ALLREDUCE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "allreduce").expanduser()


def open_at_once(file: Path, flags: int = 0) -> BinaryIO:
    """Open for reading, without waiting for a named pipe to get a writer."""
    stream = open(  # noqa: SIM115
        file, "rb", opener=lambda name, usual: os.open(name, usual | flags | os.O_NONBLOCK)
    )
    os.set_blocking(stream.fileno(), True)
    return stream


def read_at_most(file: Path, mebibytes: int) -> bytes:
    """Return a file's content. Raises OSError, or ValueError if there is more than this."""
    with open_at_once(file) as stream:
        content = stream.read((mebibytes << 20) + 1)
    if len(content) > mebibytes << 20:
        raise ValueError(f"it is larger than {mebibytes} MiB")
    return content


def replace_whole(file: Path, content: bytes) -> None:
    """Write a file whole or not at all: many ranks may write the same one at once."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _remove_abandoned_drafts(file.parent)
    draft = file.with_name(_DRAFT_PREFIX + os.urandom(8).hex())
    try:
        draft.touch(mode=0o644, exist_ok=False)
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def try_lock(descriptor: int, kind: int) -> bool:
    """Take a lock of `flock` if it is free. Raises OSError where the file system has none."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        # Another process may have been quicker, and another user's draft is not ours to remove.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if time.time() - draft.lstat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
