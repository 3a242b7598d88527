"""An error ends the search: it names the ranks, their hosts, the call, and what came before."""

import contextlib
import logging
import os
import re
import resource
import signal
import socket
import time
from unittest import mock

import numpy as np
import pytest
from support.faults import NOTICE_SECONDS, on_nodes, set_timeout
from support.job import DIED, Job
from support.marks import slow_except
from support.ranks import Case, catch, open_pipe, reduce_now, upload, world

from allreduce import AllreduceError, LocalPipeline, MismatchError, PeerLostError, PeerTimeoutError
from allreduce.backends.nccl_link import Marks
from allreduce.comm.communicator import Communicator
from allreduce.devices import layout
from allreduce.devices.cpu import Cpu
from allreduce.errors import list_by_rank
from allreduce.fault import watchdog
from allreduce.fault.control_block import STATUSES_OFFSET
from allreduce.fault.signatures import collective_header

HOST = socket.gethostname()


def last_calls(message, rank):
    """Ranks whose calls are alike share an entry."""
    entries = re.split(r"\n  ranks? ([\d, -]+):", message.partition("Last calls:")[2])[1:]
    for ranks, calls in zip(entries[::2], entries[1::2], strict=True):
        spans = [list(map(int, span.split("-"))) for span in ranks.split(",")]
        if any(span[0] <= rank <= span[-1] for span in spans):
            return calls
    return ""


def make_three_calls(pipe):
    """Of different kinds, which kernels alone would not count."""
    pipe.allreduce(np.ones(5, np.int32), "max", path="mpi")
    pipe.barrier()
    reduce_now(pipe, upload(pipe, np.ones(7, np.float32)))
    world().Barrier()  # Or a slow rank would have the coming fault raised by its third call.


def fail_in_the_fourth_call(device, kind):
    pipe = open_pipe(device)
    make_three_calls(pipe)
    array = upload(pipe, np.ones(9 + (pipe.rank == 1), np.float32))
    if kind == "timeout":
        set_timeout(pipe)
    with mock.patch.object(logging.getLogger("allreduce"), "error") as log:
        world().Barrier()
        if pipe.rank == 1 and kind == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        if pipe.rank == 1 and kind != "mismatch":
            with contextlib.suppress(KeyError), pipe:
                time.sleep(1.5 * (kind == "timeout"))
                raise KeyError
            return None
        error, _ = catch(AllreduceError, reduce_now, pipe, array)
        pipe.close()
    assert [call.args[-1].args for call in log.call_args_list] in ([], [error.args])
    return type(error), str(error), error.ranks, log.call_count


@pytest.mark.parametrize(
    ("kind", "expected", "headline", "advice"),
    slow_except(
        [
            ("mismatch", MismatchError, "ranks disagree on call 4", "must make the same calls"),
            (
                "timeout",
                PeerTimeoutError,
                "rank 1 did not answer in call 5 within 0.5 s",
                "timeout",
            ),
            ("departure", PeerLostError, "rank 1 left before call 4", "see its output"),
            ("death", PeerLostError, "rank 1 died in or after call 3", "restart the job"),
        ],
        "mismatch",
        "death",
    ),
)
def test_what_an_error_tells(device, kind, expected, headline, advice):
    with Job(3) as job:
        first, odd, last = job.run(fail_in_the_fourth_call, device, kind, may_die=[1])
        pid = job.pids[1]
    if kind in ("mismatch", "death"):  # Else rank 1 may be the one that logs it.
        assert sum(each[-1] for each in (first, odd, last) if each != DIED) == 1
    for found, message, ranks, _ in (first, last):
        assert (found, message.splitlines()[0], ranks) == (expected, headline, [1])
        assert advice in message
        assert f"At fault:\n  rank 1: process {pid} on {HOST}\nLast calls:\n" in message
        own_calls = last_calls(message, 1)
        assert re.search(r"2\. barrier +test_errors\.py:\d+\n", own_calls)
        assert f"3. allreduce sum float32[7] on the {device.upper()}, by oneshot" in own_calls


def test_texts_of_several_lines_are_aligned():
    assert list_by_rank({0: "a\nb", 1: "c", 2: "a\nb"}).splitlines() == [
        "  ranks 0, 2: a",
        "              b",
        "  rank 1:     c",
    ]


def fail_on_another_node(kind):
    """Rank 0 is alone on its node, and must learn of rank 2 from afar."""
    with on_nodes(["north", "south", "south", "west"]):
        pipe = open_pipe("cpu")
    make_three_calls(pipe)
    if kind == "timeout":
        set_timeout(pipe)
    if pipe.rank == 2:
        if kind == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        return time.sleep(2)
    error, seconds = catch(AllreduceError, pipe.allreduce, np.ones(8))
    pipe.close()
    return type(error), str(error), error.ranks, seconds


@pytest.mark.parametrize(
    ("kind", "expected"),
    slow_except([("timeout", PeerTimeoutError), ("death", PeerLostError)], "timeout"),
)
def test_a_rank_on_another_node_is_named(kind, expected):
    with Job(4) as job:
        outcomes = job.run(fail_on_another_node, kind, may_die=[2])
        job.is_healthy = False
    assert outcomes.pop(2) == (DIED if kind == "death" else None)
    for found, message, ranks, seconds in outcomes:
        assert (found, ranks) == (expected, [2])
        assert f"rank 2: process {job.pids[2]} on south of {HOST}" in message
        assert "3. allreduce sum float32[7]" in last_calls(message, 2)
        assert seconds < NOTICE_SECONDS + 1


def come_late_between_nodes(seconds):
    with on_nodes("abc"):
        pipe = open_pipe("cpu")
    set_timeout(pipe)
    time.sleep(seconds * (pipe.rank == 1))
    # The late rank finds the others in the first barrier, and learns of the fault in the second.
    error, _ = catch(PeerTimeoutError, lambda: (pipe.barrier(), pipe.barrier()))
    pipe.close()
    return error.ranks


@pytest.mark.slow
def test_a_rank_that_answers_the_liveness_probe_but_came_too_late_is_named():
    with Job(3) as job:
        assert job.run(come_late_between_nodes, 0.75) == [[1]] * 3
        job.is_healthy = False


def go_wrong_unchecked_between_nodes(how):
    with on_nodes("aab"):
        pipe = open_pipe("cpu", check=False)
    world().Barrier()
    if how == "leaves" and pipe.rank == 1:
        with contextlib.suppress(KeyError), pipe:
            raise KeyError
        return None
    array = np.ones(1000 + 8 * (pipe.rank == 2), np.float32)
    error, seconds = catch(AllreduceError, lambda: (pipe.allreduce(array), pipe.barrier()))
    pipe.close()
    return type(error), error.ranks, seconds < NOTICE_SECONDS + 2


@pytest.mark.slow
def test_unchecked_calls_between_nodes_are_vouched_for_and_notice_a_departure():
    with Job(3) as job:
        outcomes = job.run(go_wrong_unchecked_between_nodes, "disagrees")
        assert outcomes == [(MismatchError, [2], True)] * 3
        outcomes = job.run(go_wrong_unchecked_between_nodes, "leaves")
        assert outcomes[::2] == [(PeerLostError, [1], True)] * 2
        job.is_healthy = False


def run_out_of_descriptors():
    with open_pipe("cpu") as pipe:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        time.sleep(0.3)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return Case.random(pipe, 8).reduce()


@pytest.mark.slow
def test_a_moment_without_descriptors_is_no_fault():
    with Job(2) as job:
        assert len(set(job.run(run_out_of_descriptors))) == 1


def keep_the_others_waiting(device):
    logger = logging.getLogger("allreduce")
    with (
        mock.patch.object(watchdog, "WARNING_SECONDS", 0.3),
        mock.patch.object(logger, "warning") as warning,
        open_pipe(device) as pipe,
    ):
        Case.random(pipe, 8).reduce()
        case = Case.random(pipe, 8)
        world().Barrier()
        warning.reset_mock()
        time.sleep(1.2 * (pipe.rank == 0))
        case.reduce()
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_a_long_wait_is_warned_of_once(job, device):
    warning = "rank 1 has waited 0.3 s for rank 0 to make call 2; the deadline is 60 s"
    assert job(3).run(keep_the_others_waiting, device) == [[], [warning], []]


class Voter:
    """One rank's marks, on a node of its own, with the CPU for its GPU."""

    def __init__(self, count=8):
        cpu = Cpu()
        self.control = cpu.allocate(1 << 16)
        self.abort = np.ctypeslib.as_ctypes_type("u4").from_address(self.control.address)
        self.status = layout.Status.at(self.control.address + STATUSES_OFFSET)
        self.marks = Marks(cpu, self.control.address, local_rank=0, ranks=2)
        self._steps = self.marks.steps(collective_header("allreduce", count=count), 4 * count)
        self.ballot = np.ctypeslib.as_ctypes_type("u8").from_address(self.marks.ballot)

    def mark(self, name):
        self._steps[name].run((), 0, sequence=5)


def trusts(voter, peer, peer_votes=True):
    for each in (voter, peer)[: 1 + peer_votes]:
        each.mark("vote")
    voter.ballot.value += peer.ballot.value
    voter.mark("count_votes")
    for each in (voter, peer):
        each.mark("leave")
    return not voter.abort.value


def test_an_nccl_result_between_nodes_is_trusted_only_if_every_rank_vouches_for_it():
    voter, peer = Voter(), Voter()
    assert trusts(voter, peer)
    assert trusts(voter, peer)
    assert not trusts(voter, peer, peer_votes=False), "a stale vote passed"
    assert voter.status.reports[layout.Target.gpu].fault == layout.Fault.spoilt
    assert not trusts(Voter(), Voter(count=9))
    aborted = Voter()
    aborted.abort.value = 1
    assert not trusts(Voter(), aborted)


@pytest.mark.parametrize("odd_rank", [0, 1])
def test_a_librarys_error_after_a_mismatch_is_raised_as_the_mismatch(odd_rank):
    with LocalPipeline(["cpu"] * 3) as pipe:
        comm = Communicator.of(pipe)

        def call_of_nccl():
            comm.monitor.declare(MismatchError("ranks disagree", [odd_rank]))
            raise RuntimeError("NCCL was aborted")

        with pytest.raises(MismatchError, match="ranks disagree"):
            comm.call(call_of_nccl)
