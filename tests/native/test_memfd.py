"""Files in memory, made through libc."""

import errno
import os
import stat
from pathlib import Path

import pytest

from allreduce.devices import host_memory


@pytest.fixture
def descriptor():
    with os.fdopen(host_memory.create_memfd("tested"), "rb") as file:
        os.write(file.fileno(), b"1234")
        yield file.fileno()


def test_it_is_private_to_the_user_and_the_program(descriptor):
    assert Path(f"/proc/self/fd/{descriptor}").readlink().name.startswith("memfd:tested")
    assert stat.S_IMODE(os.fstat(descriptor).st_mode) == 0o600
    assert not os.get_inheritable(descriptor)


@pytest.mark.parametrize(
    ("seal", "change"),
    [
        (host_memory.SEAL_SHRINK, lambda descriptor: os.ftruncate(descriptor, 1)),
        (host_memory.SEAL_GROW, lambda descriptor: os.ftruncate(descriptor, 9)),
        (host_memory.SEAL_WRITE, lambda descriptor: os.pwrite(descriptor, b"x", 0)),
    ],
    ids=["shrink", "grow", "write"],
)
def test_a_seal_forbids_its_change(descriptor, seal, change):
    host_memory.add_seals(descriptor, seal)
    assert host_memory.get_seals(descriptor) & seal
    with pytest.raises(PermissionError):
        change(descriptor)


def test_a_refusal_has_its_errno():
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        host_memory.create_memfd("n" * 300)
