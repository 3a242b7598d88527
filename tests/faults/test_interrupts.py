"""An exception from a signal's handler, at any moment: nothing crashes, hangs or leaks, and the
caller gets that very exception.

Handlers run on the main thread, so one test raises at every line of the package that runs there.
The other sends real signals, which also land between the lines and in other libraries.
"""

import collections
import contextlib
import gc
import io
import logging
import random
import signal
import statistics
import sys
import time
import timeit
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.faults import assert_no_more_held, held_resources, on_nodes, signal_self_later
from support.job import Job
from support.marks import slow_except
from support.paths import skip_without_nccl
from support.ranks import catch, open_pipe, sleeping_barrier, world

import allreduce
from allreduce import MismatchError, PeerLostError, SetupError
from allreduce.bootstrap import mpi_comms
from allreduce.bootstrap.waiting import becomes_true
from allreduce.fault import network_recorder

PACKAGE = str(Path(allreduce.__file__).parent)
RANKS = 2
COUNT = 3000
TIMEOUT = 20
LONG_WAIT_SECONDS = 0.06
# What the other ranks may get. An `Exception` while arguments are read is an argument error.
PEERS_ERRORS = (PeerLostError, SetupError, MismatchError)

# The lines at which an exception has been raised, for each kind of pipeline and device.
_raised = collections.defaultdict(set)


class AlarmError(Exception):
    """What a handler of the program's might raise. Unlike Ctrl-C's, `except Exception` takes it."""


class Ranks:
    """The ranks of this process, so that one call serves both kinds of pipeline."""

    def __init__(self, kind, device):
        self.is_local, self.device = kind == "local", device
        self.nodes = "ab" if kind == "two nodes" else None
        self.xp = np if device == "cpu" else __import__("cupy")

    def open(self):
        if self.is_local:
            return allreduce.LocalPipeline(["cpu" if self.device == "cpu" else 0] * RANKS)
        with on_nodes(self.nodes) if self.nodes else contextlib.nullcontext():
            return open_pipe(self.device, timeout=TIMEOUT)

    def each(self, make):
        return [make() for _ in range(RANKS)] if self.is_local else make()

    def ones(self, count=COUNT):
        return self.each(lambda: self.xp.ones(count, "float32"))

    def assert_all(self, arrays, value):
        assert all((x == value).all() for x in (arrays if self.is_local else [arrays]))


def summing(path=None):
    def call(pipe, ranks):
        x = pipe.allreduce(ranks.ones(), path=path)
        pipe.synchronize()
        ranks.assert_all(x, RANKS)

    return call


def with_an_argument_error(pipe, ranks):
    with contextlib.suppress(ValueError):
        pipe.allreduce(ranks.ones(), "no such op")
    pipe.barrier()


def with_a_late_peer(pipe, ranks):
    """Keep rank 0 waiting until it sleeps between polls, which a short wait never does."""
    x = pipe.broadcast(ranks.ones(8), path="mpi")
    time.sleep(LONG_WAIT_SECONDS * world().rank)
    pipe.broadcast(x, root=1, path="mpi")


def splitting(pipe, ranks):
    child = pipe.split([0] * RANKS)[0] if ranks.is_local else pipe.split(0)
    with child:
        pass


CALLS = {
    "allreduce": summing(),
    "mpi": summing("mpi"),
    "nccl": summing("nccl"),
    "many": lambda pipe, ranks: pipe.allreduce_many(
        ranks.each(lambda: [ranks.xp.ones(5, dtype) for dtype in ("float32", "int32")])
    ),
    "async": lambda pipe, ranks: pipe.allreduce_async(ranks.ones()).wait(),
    "rmsnorm": lambda pipe, ranks: pipe.allreduce_rmsnorm(ranks.ones(), ranks.ones(), ranks.ones()),
    "broadcast": lambda pipe, ranks: pipe.broadcast(ranks.ones()),
    "broadcast by mpi": lambda pipe, ranks: pipe.broadcast(ranks.ones(8), path="mpi"),
    "late peer": with_a_late_peer,
    "allgather": lambda pipe, ranks: pipe.allgather(ranks.ones(), ranks.ones(RANKS * COUNT)),
    "reduce_scatter": lambda pipe, ranks: pipe.reduce_scatter(ranks.ones(8), ranks.ones(4)),
    "empty": lambda pipe, ranks: pipe.empty(COUNT, "float32"),
    "barrier": lambda pipe, ranks: (pipe.barrier(), pipe.stats()),
    "split": splitting,
    "argument error": with_an_argument_error,
    "close": lambda pipe, ranks: pipe.close(),
}


@contextlib.contextmanager
def watching_lines(on_line):
    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def thread_state(device):
    """What a call changes for a while, and must put back."""
    if device == "cpu":
        return gc.isenabled()
    from cuda.bindings import driver as cu

    mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(0))[1]
    return gc.isenabled(), int(cu.cuCtxGetCurrent()[1]), int(mode)


def measure(ranks):
    """After a whole pipeline's life, which shows that one still works, and frees what was left."""
    gc.collect()  # The exceptions' tracebacks hold the pipelines.
    with ranks.open() as pipe:
        summing()(pipe, ranks)
    del pipe
    gc.collect()
    sleeping_barrier()
    threads = len(list(Path("/proc/self/task").iterdir()))
    held = held_resources(ranks.device)
    sleeping_barrier()
    return held, len(mpi_comms._comms), threads


@contextlib.contextmanager
def leaving_nothing(ranks):
    """Exceptions that Python could only print count as lost."""
    lost = []
    is_quiet = mock.patch.object(logging.getLogger("allreduce"), "disabled", True)
    with is_quiet, mock.patch.object(sys, "unraisablehook", lost.append):
        held, comms, threads = measure(ranks)
        state = thread_state(ranks.device)
        yield lost
        assert thread_state(ranks.device) == state
        held_after, comms_after, _ = measure(ranks)
    assert not lost, [(each.exc_value, each.object) for each in lost]
    assert_no_more_held(held, held_after)
    assert comms_after == comms, f"{comms_after - comms} communicators were left"
    assert becomes_true(lambda: len(list(Path("/proc/self/task").iterdir())) <= threads, 2)


def raise_at_every_line(kind, device, call, every=1, repeats=False):
    """Return how many of a call's lines have raised, and how many it has.

    Set-up is interrupted on all ranks, and a call on the first. Without `repeats`, a line that has
    raised in another call of this kind of pipeline is spared.
    """
    ranks, is_set_up = Ranks(kind, device), call == "set-up"

    def live(on_line):
        if is_set_up:
            with watching_lines(on_line), ranks.open():
                return
        with ranks.open() as pipe, watching_lines(on_line):
            CALLS[call](pipe, ranks)

    def try_at(line, error):
        hits = []

        def on_line(current):
            if current == line and (is_set_up or world().rank == 0):
                hits.append(line)
                raise error

        start = time.monotonic()
        try:
            live(on_line)
        except BaseException as caught:
            expected = caught is error if hits else isinstance(caught, PEERS_ERRORS)
            assert expected, f"{caught!r} after an interrupt at {line}"  # noqa: PT017
        else:
            assert not hits, f"the interrupt at {line} was lost"
        error.__traceback__ = None  # A traced generator hides this cycle from the collector.
        assert time.monotonic() - start < TIMEOUT, f"a rank hung after an interrupt at {line}"
        return bool(hits)

    lines = []
    live(id)
    live(lines.append)
    lines = list(dict.fromkeys(lines))[::every]
    raised = set() if repeats else _raised[kind, device]
    new_lines = world().bcast([line for line in lines if line not in raised])
    # Between nodes each fault would take two seconds, in case a third rank needs our messages.
    hurry = mock.patch.multiple(
        network_recorder, becomes_true=lambda condition, seconds: condition()
    )
    with leaving_nothing(ranks), hurry:
        kinds = [KeyboardInterrupt, AlarmError]
        raised.update(line for n, line in enumerate(new_lines) if try_at(line, kinds[n % 2]()))
    return len(raised.intersection(lines)), len(lines)


def check_every_line(job, kind, device, call, **options):
    (raised, lines), *_ = job.run(raise_at_every_line, kind, device, call, **options)
    assert raised > 0.5 * lines, "only the lines of a wait may differ from run to run"


ON_CPU = [
    *(("processes", call) for call in ("set-up", *CALLS) if call != "nccl"),
    *(("local", call) for call in ("set-up", *CALLS) if call not in {"nccl", "late peer"}),
    *(("two nodes", call) for call in ("set-up", "allreduce", "close")),
]


@pytest.mark.parametrize("repeats", [False, pytest.param(True, marks=pytest.mark.huge)])
@pytest.mark.parametrize(("kind", "call"), slow_except(ON_CPU, "set-up", "local"))
def test_an_exception_at_every_line(job, kind, call, repeats):
    check_every_line(job(1 if kind == "local" else RANKS), kind, "cpu", call, repeats=repeats)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        *(("processes", call) for call in ("set-up", "allreduce", "async", "mpi", "empty")),
        *(("local", call) for call in ("set-up", "allreduce", "async", "close")),
    ],
)
def test_an_exception_at_every_line_on_the_gpu(job, kind, call):
    check_every_line(job(1 if kind == "local" else RANKS), kind, "gpu", call)


@pytest.mark.gpu
def test_an_exception_at_some_lines_of_an_nccl_call():
    """Each line takes a new communicator, and so a second."""
    with Job(RANKS, mps=True) as job:
        skip_without_nccl(job, "nccl")
        check_every_line(job, "processes", "gpu", "nccl", every=23)


def take_signals(kind, device, signals):
    """Each rank gets one in each life of a pipeline, at a moment of its own."""
    ranks, moments, calls = Ranks(kind, device), random.Random(world().rank), dict(CALLS)
    del calls["nccl"], calls["close"], calls["split"], calls["late peer"]

    def live():
        with ranks.open() as pipe:
            for call in calls.values():
                call(pipe, ranks)

    def interrupt(*_):
        raise KeyboardInterrupt("ours")

    signal.signal(signal.SIGALRM, interrupt)
    # One slow life, taken for the usual, would send most signals after the end of theirs.
    seconds = statistics.median(timeit.repeat(live, gc.enable, repeat=7, number=1))
    in_a_life = 0
    with leaving_nothing(ranks) as lost:
        for _ in range(signals):
            world().Barrier()
            has_ended = False
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, seconds))
                with contextlib.suppress(PeerLostError, SetupError):
                    live()
                has_ended = True
                becomes_true(bool, seconds + 5)
                pytest.fail(f"the interrupt was lost: {lost}")
            except KeyboardInterrupt:
                in_a_life += not has_ended
    return in_a_life


@pytest.mark.parametrize("signals", [100, pytest.param(2000, marks=pytest.mark.huge)])
@pytest.mark.parametrize("kind", slow_except(["processes", "local"], "local"))
def test_signals_at_random_moments(kind, signals):
    with Job(1 if kind == "local" else RANKS, deadline=60 + signals) as job:
        assert sum(job.run(take_signals, kind, "cpu", signals)) > signals / 4
        job.is_healthy = False


def give_up_and_come_again():
    world().Barrier()
    if world().rank == 0:
        signal_self_later(signal.SIGINT, 0.1)
        catch(KeyboardInterrupt, open_pipe, "cpu")
        world().send(None, 1)
    else:
        world().recv(source=0)
    ranks = Ranks("processes", "cpu")
    with ranks.open() as pipe:
        summing()(pipe, ranks)


def test_a_rank_that_stopped_waiting_for_its_peers_can_set_up_again(job):
    job(RANKS).run(give_up_and_come_again)


def interrupt_a_stuck(call):
    ranks = Ranks("processes", "cpu")
    pipe = ranks.open()
    if pipe.rank == 0:
        signal_self_later(signal.SIGINT, 0.1)
        catch(KeyboardInterrupt, CALLS[call], pipe, ranks)
    sleeping_barrier()
    message = str(catch(PeerLostError, pipe.barrier)[0]) if pipe.rank else None
    pipe.close()
    return message


@pytest.mark.parametrize("call", ["empty", "close"])
def test_ctrl_c_ends_a_wait_for_peers_that_never_come(job, call):
    assert "rank 0 raised KeyboardInterrupt" in job(RANKS).run(interrupt_a_stuck, call)[1]


class PreemptedError(RuntimeError):
    """Errors of MPI and NCCL are RuntimeErrors too, and a peer's fault may take their place."""


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def be_preempted_in_a_wait():
    with open_pipe("cpu") as pipe, handling(mock.Mock(side_effect=PreemptedError)):
        if pipe.rank == 0:
            signal_self_later(signal.SIGUSR1, 0.1)
            catch(PreemptedError, pipe.allreduce, np.ones(8))
        sleeping_barrier()
        return catch(PeerLostError, pipe.barrier)[0].ranks


def test_a_handlers_runtime_error_is_not_replaced(job):
    assert job(RANKS).run(be_preempted_in_a_wait) == [[0], [0]]


def close_from_a_handler_inside_the_log():
    pipe, log = open_pipe("cpu"), logging.StreamHandler(io.StringIO())
    if pipe.rank == 1:
        catch(MismatchError, pipe.barrier)
        pipe.close()
        return True
    logging.getLogger("allreduce").addHandler(log)
    with handling(lambda: catch(MismatchError, pipe.close)), log.lock:
        signal.raise_signal(signal.SIGUSR1)
    logging.getLogger("allreduce").removeHandler(log)
    return "MismatchError" in log.stream.getvalue()


def test_a_handler_may_close_while_its_thread_is_logging(job):
    assert job(RANKS).run(close_from_a_handler_inside_the_log) == [True, True]
