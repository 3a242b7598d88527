"""Opens the files of a model, so that whatever is wrong with one is a `ModelError`."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from allreduce.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def open_regular(path: Path) -> Iterator[BinaryIO]:
    try:
        # Before it is opened, since opening a FIFO would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path}: not a regular file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ModelError(f"{path}: {(error.strerror or str(error)).lower()}") from error


def check_downloaded(path: Path, file: BinaryIO) -> None:
    """Refuse what a download leaves in the place of a file that it did not fetch."""
    start = os.pread(file.fileno(), len(_LFS_POINTER), 0)
    if not start:
        raise ModelError(f"{path}: the file is empty")
    if start == _LFS_POINTER:
        raise ModelError(f"{path}: a Git LFS pointer, not the file itself; run 'git lfs pull'")
