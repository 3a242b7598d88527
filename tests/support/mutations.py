"""Copies of `csrc/` with a fault put in, to show that a test would notice it."""

import shutil
from typing import NamedTuple

from allreduce.devices.layout import SOURCES


class Mutation(NamedTuple):
    """A text that a file of `csrc/` holds exactly once, and what replaces it."""

    file: str
    old: str
    new: str


def copy_sources(folder, *mutations):
    """Copy `csrc/` into `folder`, apply the mutations, and return the copy."""
    copy = shutil.copytree(SOURCES, folder / "csrc")
    for file, old, new in mutations:
        text = (copy / file).read_text()
        assert text.count(old) == 1, f"{file} must hold {old!r} once; update the mutation"
        (copy / file).write_text(text.replace(old, new))
    return copy
