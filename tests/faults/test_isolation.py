"""Jobs never interfere, other users stay out, and what a peer says is checked."""

import ctypes
import mmap
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.faults import open_files
from support.job import Job
from support.paths import OURS
from support.ranks import Case, catch, open_pipe, workspace_of, world

from allreduce import AllreduceError, MismatchError, PeerLostError, SetupError
from allreduce.bootstrap import descriptors
from allreduce.bootstrap.liveness import decode_note, encode_note, error_in_note, note_of_error
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.comm.communicator import Communicator
from allreduce.devices import host_memory, layout
from allreduce.fault import signatures
from allreduce.fault.control_block import STATUSES_OFFSET
from allreduce.transport.region import Region

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def work_beside_another_job(device, seed):
    """The job with seed 0 keeps failing its pipelines, which the other must never notice."""
    for repeat in range(10):
        with open_pipe(device) as pipe:
            for path in (*OURS, "mpi"):
                inputs = reference.random_inputs([seed, repeat], pipe.size, 4000, "float32")
                digest = Case(pipe, inputs).reduce(path=path)
            if seed == 0:
                catch(MismatchError, Case.random(pipe, 4 + 4 * pipe.rank).reduce)
    return digest


def test_two_jobs_at_once_never_interfere(job, device):
    jobs = job(2), job(2, environment={"SECOND_JOB": "1"})
    with ThreadPoolExecutor(2) as threads:
        runs = [
            threads.submit(each.run, work_beside_another_job, device, seed)
            for seed, each in enumerate(jobs)
        ]
    first, second = (set(run.result()) for run in runs)
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


def can_read(path, user):
    command = ["head", "-c1", path]
    return not subprocess.run(command, user=user, cwd="/", capture_output=True).returncode


@as_root
def test_another_user_cannot_open_shared_memory_even_while_it_is_offered():
    memory = host_memory.allocate(mmap.PAGESIZE)
    link = f"/proc/{os.getpid()}/fd/{memory.export()}"
    assert Path(link).stat().st_mode & 0o777 == 0o600
    assert can_read(link, user=0)
    assert not can_read(link, user=NOBODY)


def exchange_pipes(meddle):
    """Each rank offers a pipe that holds its number. Returns what it reads from the other's."""
    bootstrap, (own, inlet) = MpiBootstrap(world(), timeout=10), os.pipe()
    os.write(inlet, bytes([bootstrap.rank]))
    before = open_files()
    try:
        with meddle(), descriptors.exchange_descriptors(bootstrap, own, [0, 1]) as received:
            return os.read(received[1 - bootstrap.rank], 1)[0]
    except SetupError as error:
        return str(error)
    finally:
        assert open_files().count(pipe := f"pipe:[{os.fstat(own).st_ino}]") == before.count(pipe)
        os.close(own)
        os.close(inlet)
        bootstrap.close()


def with_strangers():
    """One connects first and says nothing, and one offers a descriptor without the secret."""
    listen = descriptors._listen

    def listen_and_intrude(stack):
        listener = listen(stack)
        stack.enter_context(descriptors._new_socket()).connect(listener.getsockname())
        with Path("/dev/zero").open("rb") as wrong:
            peer, destination = 1 - world().rank, (listener.getsockname().hex(), "guess")
            descriptors._send(wrong.fileno(), peer, [destination])
        return listener

    return mock.patch.object(descriptors, "_listen", listen_and_intrude)


def test_descriptors_of_gpu_memory_are_taken_from_the_jobs_ranks_alone(job):
    assert job(2).run(exchange_pipes, with_strangers) == [1, 0]


def with_another_users_socket():
    listen = descriptors._listen

    def listen_as_nobody(stack):
        os.seteuid(NOBODY * world().rank)
        try:
            return listen(stack)
        finally:
            os.seteuid(0)

    return mock.patch.object(descriptors, "_listen", listen_as_nobody)


@as_root
def test_descriptors_are_never_sent_to_another_user():
    with Job(2) as job:
        for message in job.run(exchange_pipes, with_another_users_socket):
            assert "rank 0: a peer's socket belongs to another user" in message


def ask_for_handles():
    from cuda.bindings import driver as cu

    with open_pipe("gpu") as pipe:
        array = pipe.empty(8, "float32")
        addresses = array.data.ptr, workspace_of(pipe).region.own.address
        return [int(cu.cuIpcGetMemHandle(address)[0]) for address in addresses]


@pytest.mark.gpu
def test_gpu_memory_has_no_handle_of_the_kind_that_any_user_can_open(job):
    for statuses in job(2).run(ask_for_handles):
        assert 0 not in statuses


def ways_in():
    """This process's descriptors of memory for data, and its sockets that listen on TCP or for us.

    That of the control block, which has another name, is for `allreduce status`.
    """
    tables = [Path("/proc/self/net", name) for name in ("tcp", "tcp6")]
    rows = [
        row.split() for table in tables if table.exists() for row in table.read_text().splitlines()
    ]
    listening = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    unix = (row.split() for row in Path("/proc/self/net/unix").read_text().splitlines())
    listening |= {f"socket:[{row[6]}]" for row in unix if row[-1].startswith("@allreduce")}
    return {
        link for link in open_files() if link in listening or link.startswith("/memfd:allreduce ")
    }


def list_new_ways_in(device):
    before = ways_in()
    with open_pipe(device) as pipe:
        for array in (pipe.empty(8, "float32"), pipe.empty(8, "float32", like=np.ones(1))):
            pipe.allreduce(array, path="mpi")
        return ways_in() - before


def test_an_open_pipeline_offers_no_descriptor_of_data_and_listens_on_no_port(job, device):
    assert job(2).run(list_new_ways_in, device) == [set(), set()]


def test_shared_memory_is_checked_before_it_is_mapped(tmp_path):
    memory = host_memory.allocate(8192)
    assert host_memory.attach(memory.export(), 8192).address != memory.address
    with (
        (tmp_path / "data").open("wb") as file,
        os.fdopen(host_memory.create_memfd("open"), "wb") as unsealed,
    ):
        for descriptor, nbytes, cause in [
            (memory.export(), 16384, "has 8,192 bytes, not 16,384"),
            (unsealed.fileno(), 8192, "is not sealed"),
            (file.fileno(), 8192, "cannot map|is not sealed"),
        ]:
            os.ftruncate(descriptor, 8192)
            with pytest.raises(SetupError, match=cause):
                host_memory.attach(descriptor, nbytes)
    with pytest.raises(PermissionError):  # It would be a SIGBUS for the peers.
        os.ftruncate(memory.export(), 0)


def offer_another_size(device):
    with open_pipe(device) as pipe:
        allocator, nbytes = workspace_of(pipe).device, 4096 << pipe.rank
        return str(catch(SetupError, Region, Communicator.of(pipe).bootstrap, allocator, nbytes)[0])


def test_regions_of_different_sizes_are_rejected(job, device):
    for message in job(2).run(offer_another_size, device):
        assert "rank 0: 4096 bytes\n  rank 1: 8192 bytes" in message


def announce(length):
    bootstrap = MpiBootstrap(world(), timeout=10)
    if bootstrap.rank == 1:
        bootstrap.comm.Iallgather(np.array([length], np.int32), np.empty(2, np.int32)).Wait()
        return bootstrap.close()
    error, _ = catch(SetupError, bootstrap.gather, None)
    bootstrap.close()
    return str(error)


@pytest.mark.parametrize("length", [-1, 2**31 - 1])
def test_an_absurd_length_is_rejected(job, length):
    assert job(2).run(announce, length)[0] == f"rank 1 announced a message of {length} bytes"


def run_another_build():
    with mock.patch.object(layout, "build_id", return_value=str(world().rank == 2)):
        error, _ = catch(SetupError, open_pipe, "cpu")
    return "different builds" in str(error), error.ranks


def test_ranks_of_different_builds_are_rejected(job):
    assert job(3).run(run_another_build) == [(True, [2])] * 3


@pytest.mark.parametrize(
    "text",
    [b"", b"\xff", b"[1]", b"[" * 3000, b'{"error": 1, "text": "", "ranks": []}'],
    ids=range(5),
)
def test_a_note_that_makes_no_sense_says_nothing(text):
    assert error_in_note(decode_note(text), size=2) is None


def test_a_note_is_cut_to_fit_and_names_only_real_ranks_and_errors():
    text = encode_note(note_of_error(PeerLostError("é" * 5000, [1, 2, -1])), 300)
    error = error_in_note(decode_note(text), size=2)
    assert (len(text) <= 300, type(error), error.ranks) == (True, PeerLostError, [1])
    assert (
        type(error_in_note({"error": "name_ranks", "text": "", "ranks": []}, 2)) is AllreduceError
    )
    assert "unknown call" in signatures.in_words(b"\xff" * signatures.HEADER_BYTES)


def overwrite_the_control_block():
    pipe = open_pipe("cpu")
    control = Communicator.of(pipe).monitor.control
    world().Barrier()
    if pipe.rank == 0:
        # Rank 1's reports and notes, which follow the first 32 bytes of its status.
        start = control.address + STATUSES_OFFSET + layout.Status.SIZE + 32
        ctypes.memset(start, 0xFF, layout.Status.SIZE - 32)
        ctypes.memset(control.address, 1, 1)  # The abort word.
    world().Barrier()
    error, _ = catch(AllreduceError, pipe.barrier)
    pipe.close()
    return str(error)


def test_a_damaged_control_block_is_an_error_and_no_crash(job):
    for message in job(2).run(overwrite_the_control_block):
        assert "overwritten" in message
