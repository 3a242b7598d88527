"""What the tests of faults use on a rank."""

import contextlib
import logging
import os
import socket
import threading
from pathlib import Path
from unittest import mock

import numpy as np

from allreduce.bootstrap.processes import boot_id
from allreduce.comm.communicator import Communicator
from support.ranks import open_pipe, reduce_now, upload, world

NOTICE_SECONDS = 2  # The promise for a mismatch, and for a death on the same node.
SHORT_TIMEOUT = 0.5
# Half of a straggler's delay must be longer than a busy machine stalls a rank.
LATE_SECONDS = 0.5


def set_timeout(pipe, seconds=SHORT_TIMEOUT):
    """Shorten the timeout, once set-up, compiling and connecting NCCL have taken their time."""
    pipe.barrier()
    Communicator.of(pipe).monitor.set_timeout(seconds)
    world().Barrier()


def warm_pipe(device, path, count, **options):
    """Return a pipeline that has made one call on an array, and the array."""
    pipe = open_pipe(device, path=path, **options)
    array = upload(pipe, np.ones(count, np.float32))
    pipe.allreduce(array, "max")
    pipe.synchronize()
    world().Barrier()  # No rank may still be in a call of the pipeline when a fault comes.
    return pipe, array


def signal_self_later(number, seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


def keep_calling(pipe, array):
    while True:
        reduce_now(pipe, array, "max")


def on_nodes(names):
    """Put each rank of the next pipeline on the node of that name.

    NCCL reads its variable once, and the job serves other tests. So it gets what it takes itself.
    """
    host = socket.gethostname() + boot_id()
    return mock.patch.dict(os.environ, ALLREDUCE_NODE_NAME=names[world().rank], NCCL_HOSTID=host)


@contextlib.contextmanager
def logged_warnings():
    with mock.patch.object(logging.getLogger("allreduce"), "warning") as warning:
        yield warning.call_args_list


def open_files():
    """What each of this process's descriptors stands for."""
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # Closed since the folder was listed.
            targets.append(str(descriptor.readlink()))
    return targets


def held_resources(device):
    """Mappings, descriptors, threads, and mebibytes on the GPU."""
    mappings = Path("/proc/self/maps").read_text().count("memfd:allreduce")
    # The watchdogs of other pipelines have a file of /proc open now and then.
    descriptors = sum(not target.startswith("/proc/") for target in open_files())
    if device == "cpu":
        return mappings, descriptors, threading.active_count(), 0
    import cupy

    free, total = cupy.cuda.Device().mem_info
    return mappings, descriptors, threading.active_count(), (total - free) >> 20


def assert_no_more_held(before, after):
    assert after[:3] == before[:3], (before, after)
    assert after[3] < before[3] + 32, (before, after)  # One workspace is more.
