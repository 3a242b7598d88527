"""The first pipeline on a topology measures it, once, and leaves no other trace."""

import contextlib
import functools
import gc
import io
import json
import os
import signal
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from support.faults import assert_no_more_held, held_resources, logged_warnings, on_nodes
from support.groups import on_islands
from support.job import DEADLINE, DIED, TESTS, Job
from support.paths import skip_without_nccl
from support.ranks import Case, can_run, catch, open_pipe, world

from allreduce import LocalPipeline, MismatchError, Pipeline, SetupError
from allreduce.backends.select import Algorithm, Band
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.topology import Member, Topology
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm import calibration, racer, tuning
from allreduce.comm.communicator import Communicator
from allreduce.comm.options import make_options
from allreduce.comm.racer import Racer
from allreduce.comm.tuning import read_entries, save_entry

TUNED = "the tuning table found it quickest"
MEASURING = "allreduce: measuring these"
STORED = TESTS / "data" / "tuning-v1.json"


@contextlib.contextmanager
def calibrating(file, switch="force", last=1 << 10):
    """As in a new process, with one size and all the time it needs. Yields standard error."""
    variables = {"ALLREDUCE_TUNING_FILE": str(file), "ALLREDUCE_CALIBRATE": switch}
    effort = calibration.EFFORT._replace(samples=2, round_us=1, seconds=1000)
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.dict(tuning._calibrated, clear=True),
        mock.patch.multiple(calibration, EFFORT=effort, _LAST_CPU_BYTES=last, _LAST_GPU_BYTES=last),
        contextlib.redirect_stderr(io.StringIO()) as told,
    ):
        yield told


@pytest.fixture
def file(tmp_path):
    return tmp_path / "cache" / "tuning.json"


def local_reason(**options):
    """Return why a new pipeline, which must work, takes its path."""
    with LocalPipeline(["cpu"] * 2, **options) as pipe:
        assert pipe.allreduce([np.ones(300, np.float32) for _ in "ab"])[1].sum() == 600
        return pipe.explain(np.empty(200, np.float32)).reason


def first_and_second_pipeline(file, device, nodes, switch):
    open_it = functools.partial(open_pipe, device)
    with on_nodes(nodes):
        with open_it() as pipe:  # What a process sets up only once is no trace of the calibration.
            if device == "gpu" and can_run(pipe, "nccl"):
                Case.random(pipe, 1).reduce(path="nccl")
        gc.collect()
        with open_it():
            usual = held_resources(device)
        with calibrating(file, switch) as told:
            with open_it() as pipe:
                assert held_resources(device)[:3] == usual[:3]
                assert (pipe.stats().calls, pipe.stats().bytes) == (0, 0)
                assert not (device == "gpu" and Communicator.of(pipe).nccl_link.is_connected)
                case = Case.random(pipe, 200, "int32")
                case.reduce()
                reasons = [pipe.explain(case.array).reason]
            tuning._calibrated.clear()
            with open_it() as pipe:
                reasons.append(pipe.explain(case.array).reason)
    return reasons, told.getvalue().count(MEASURING)


@pytest.mark.parametrize(("nodes", "switch"), [("aaa", "force"), ("aba", "")])
def test_a_job_measures_once(job, file, device, nodes, switch):
    if device == "gpu" and nodes != "aaa":
        pytest.skip("NCCL needs nodes from its start, as in the test of every size")
    results = job(3).run(first_and_second_pipeline, file, device, nodes, switch)
    assert results == [([TUNED, TUNED], lines) for lines in (1, 0, 0)]
    (key,) = read_entries(file)
    assert key.groups == ("" if switch else "1 x 2, 1 x 1")
    assert json.loads(file.read_text())["version"] == (1 if switch else 2)


def explain_on_islands(file):
    with calibrating(file, "force") as told:
        with open_pipe("cpu") as pipe:
            pipe.barrier()
        tuning._calibrated.clear()
        with on_islands("ABAB"), open_pipe("cpu") as pipe:
            return pipe.explain(np.ones(100)).reason, told.getvalue().count(MEASURING)


def test_an_entry_of_version_1_still_serves_a_machine_with_islands(job, file):
    assert job(4).run(explain_on_islands, file) == [(TUNED, lines) for lines in (1, 0, 0, 0)]
    assert json.loads(file.read_text())["version"] == 1


def disagree_at_once(file):
    with calibrating(file), open_pipe("cpu") as pipe:
        return str(catch(MismatchError, pipe.allreduce, np.ones(1 + pipe.rank))[0])


def test_the_first_call_is_call_1(job, file):
    assert all("disagree on call 1\n" in text for text in job(2).run(disagree_at_once, file))
    assert file.exists()


def open_unlike(file, switches, paths):
    rank = world().rank
    with calibrating(file, switches[rank]) as told, open_pipe("cpu", path=paths[rank]) as pipe:
        return pipe.allreduce(1, path="ring"), told.getvalue()


@pytest.mark.parametrize(
    ("switches", "paths"),
    [
        (["force", "0"], ["auto"] * 2),
        (["0", "force"], ["auto"] * 2),
        (["force"] * 2, ["auto", "mpi"]),
    ],
)
def test_one_rank_that_does_not_want_it_is_enough(job, file, switches, paths):
    assert job(2).run(open_unlike, file, switches, paths) == [(2, "")] * 2


def split_twice(file, timeout):
    with calibrating(file) as told, open_pipe("cpu", timeout=timeout) as pipe:
        for key in (pipe.rank, -pipe.rank):
            with pipe.split(pipe.rank // 2, key) as part:
                assert part.allreduce(1) == part.size
        return told.getvalue().count(MEASURING)


def test_the_parts_of_a_split_are_a_topology_of_their_own(job):
    assert job(3).run(split_twice, f"{os.devnull}/none", 60) == [2, 0, 0]


def test_no_part_is_measured_if_the_other_ranks_could_time_out_meanwhile(job):
    assert job(3).run(split_twice, f"{os.devnull}/none", 59) == [1, 0, 0]


@pytest.mark.parametrize(
    ("members", "options", "is_measured"),
    [
        ([Member("a", "0"), Member("a", "1")], {}, True),
        ([Member("a", "0"), Member("a", "1")], {"reproducible": True}, True),
        ([Member("a"), Member("b")], {}, True),
        ([Member("a", "0"), Member("a", "0")], {}, False),
        ([Member("a"), Member("a")], {}, False),
        ([Member("a", "0"), Member("a")], {}, False),
        ([Member("a", "0"), Member("a", "1")], {"path": "ring"}, False),
        ([Member("a", "0"), Member("a", "1")], {"transport": "peer"}, False),
    ],
)
def test_what_is_measured_by_default(monkeypatch, members, options, is_measured):
    assert not make_options(**options).allows_calibration(Topology(tuple(members)))
    monkeypatch.delenv("ALLREDUCE_CALIBRATE")
    assert make_options(**options).allows_calibration(Topology(tuple(members))) == is_measured


@pytest.mark.parametrize(
    ("nodes", "nccl_problem", "names"),
    [
        ("aabb", None, "hierarchical nccl"),
        (range(40), None, "hierarchical nccl"),
        ("aabb", "it is missing", "hierarchical"),
        ("aaaa", None, "oneshot twoshot ring twoshot+pull hierarchical nccl"),
    ],
)
def test_what_is_raced_on_gpus(nodes, nccl_problem, names):
    members = (Member(str(node), str(i), socket=i % 2) for i, node in enumerate(nodes))
    topology = Topology(tuple(members), nccl_problem=nccl_problem)
    assert " ".join(map(tuning.name_of, tuning.allowed_algorithms("peer", topology))) == names
    assert tuning.find_uncalibrated(topology, {}) == (None if nccl_problem else "peer")


def choose_by_table_for_mpi():
    with on_nodes("ab"), open_pipe("cpu") as pipe:
        Communicator.of(pipe).planner.retune(tuning.ranking_first(Algorithm("mpi"), "shared"))
        return [pipe.explain(np.empty(200, np.float32), wire=wire).path for wire in (None, "q8_0")]


def test_a_lossy_wire_keeps_its_two_levels(job):
    assert job(2).run(choose_by_table_for_mpi) == [["mpi", "hierarchical"]] * 2


def test_a_bad_value_is_refused(file):
    with calibrating(file, "always"), pytest.raises(ValueError, match="off, force, not 'always'"):
        make_options()


def test_a_table_that_cannot_be_saved_serves_the_process(caplog):
    with calibrating(f"{os.devnull}/none") as told:
        assert local_reason() == local_reason() == TUNED
    assert told.getvalue().count(MEASURING) == 1
    (record,) = caplog.records
    assert "cannot write the tuning file" in record.getMessage()


@pytest.mark.parametrize(("mode", "entries"), [(0o444, 2), (0o664, 3)])
def test_a_file_keeps_its_mode_and_is_left_alone_if_write_protected(file, caplog, mode, entries):
    file.parent.mkdir()
    file.write_bytes(STORED.read_bytes())
    file.chmod(mode)
    with calibrating(file):
        assert local_reason() == TUNED
    assert (file.stat().st_mode & 0o777, len(read_entries(file))) == (mode, entries)
    assert ("is write-protected" in caplog.text) == (mode == 0o444)


def fail_on_rank_1(file, flaw, nodes):
    right, spoil = Racer._bind, lambda case: case.arrays[0][-1:].fill(0)
    flaws = {
        "no memory": mock.patch.object(Racer, "_allocate", side_effect=MemoryError("no memory")),
        "in mid-race": mock.patch.object(Racer, "_time", side_effect=MemoryError("in mid-race")),
        "wrong": mock.patch.object(
            Racer, "_bind", lambda self, case: lambda: (right(self, case)(), spoil(case))
        ),
    }
    gc.collect()
    open_pipe("cpu").close()  # It lets go of the pipelines that earlier tests have dropped.
    with calibrating(file) as told, on_nodes(nodes), logged_warnings() as warnings:
        gc.collect()
        before = held_resources("cpu")
        with flaws[flaw] if world().rank else contextlib.nullcontext():
            for _ in range(2):
                with open_pipe("cpu") as pipe:
                    case = Case.random(pipe, 200, "int32")
                    case.reduce()
                    assert pipe.explain(case.array).reason != TUNED
        assert_no_more_held(before, held_resources("cpu"))
        return told.getvalue().splitlines(), [each[0][0] % each[0][1:] for each in warnings]


@pytest.mark.parametrize("nodes", ["aa", "ab"])
@pytest.mark.parametrize("flaw", ["no memory", "in mid-race", "wrong"])
def test_a_failure_leaves_the_built_in_rule_with_one_warning(job, file, flaw, nodes):
    ((line,), (warning,)), other = job(2).run(fail_on_rank_1, file, flaw, nodes)
    assert line.startswith(MEASURING)
    assert other == ([], [])
    assert "keeps its built-in rule" in warning
    assert flaw in warning
    assert not file.exists()


def stall_on_rank_1(file):
    def stall(self, *arguments):
        monitor = self._ranks[0].monitor
        if world().rank:
            assert becomes_true(monitor.fault, DEADLINE)
        else:
            monitor.set_timeout(0.1)
        self._pipe.barrier()

    with (
        calibrating(file),
        logged_warnings() as warnings,
        mock.patch.object(exit_policy, "abort_status", 0),
        mock.patch.object(Racer, "_race", stall),
        open_pipe("cpu") as pipe,
    ):
        return pipe.allreduce(1), len(warnings), exit_policy.abort_status


def test_a_timeout_that_the_job_outlives_does_not_abort_it_at_exit(job, file):
    assert job(2).run(stall_on_rank_1, file) == [(2, 1, 0), (2, 0, 0)]


def test_a_failure_frees_the_arrays_at_once(file):
    def call_nothing(self, case):
        arrays.append(weakref.ref(self._memory[0]))
        return lambda: None

    arrays = []
    with calibrating(file), mock.patch.object(Racer, "_bind", call_nothing):
        gc.disable()
        try:
            assert local_reason() != TUNED
            assert [each() for each in arrays] == [None]
        finally:
            gc.enable()


@contextlib.contextmanager
def on_model(microseconds):
    """Have calls take `microseconds(path, size)`, on a clock that is yielded."""
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now

    def time(self, case, algorithm, calls):
        self._line_up()
        clock.now += calls * microseconds(algorithm.path, case.size) / 1e6
        return microseconds(algorithm.path, case.size)

    def verify(self, case, algorithm):
        time(self, case, algorithm, 1)

    with (
        mock.patch.object(racer, "time", clock),
        mock.patch.multiple(Racer, _time=time, _verify=verify),
    ):
        yield clock


def modelled(path, size, slowdown=1):
    """Latency and bandwidth, with a jump where a protocol would end."""
    latency, bytes_a_us = {"oneshot": (5, 2e4), "twoshot": (9, 6e4), "ring": (40, 9e4)}.get(
        path, (100, 1e4)
    )
    return latency + slowdown * size / bytes_a_us + 6 * (path == "oneshot" and size > 50_000)


def calibrate_model(file, microseconds):
    """Return the seconds that it took, and the greatest lag of `auto` at many sizes."""
    effort, paths = calibration.EFFORT, ("oneshot", "twoshot", "ring", "mpi")
    with (
        calibrating(file, last=64 << 20),
        mock.patch.object(calibration, "EFFORT", effort),
        on_model(microseconds) as clock,
        LocalPipeline(["cpu"] * 2) as pipe,
    ):
        lags = [
            microseconds(pipe.explain(np.empty(size // 4, np.float32)).path, size)
            / min(microseconds(path, size) for path in paths)
            for size in np.geomspace(1024, 1 << 29, 100, dtype=int)
        ]
    return clock.now, max(lags)


@pytest.mark.parametrize("slowdown", [1, 100, 10_000])
def test_auto_is_within_5_percent_after_5_seconds(file, slowdown):
    seconds, lag = calibrate_model(file, functools.partial(modelled, slowdown=slowdown))
    assert seconds < 5
    assert lag < 1.05


@pytest.mark.parametrize("cliff", [0, 100_000])
def test_a_link_that_suddenly_stalls_ends_the_calibration(file, caplog, cliff):
    seconds, _ = calibrate_model(file, lambda path, size: 900_000 if size > cliff else 10)
    assert 4 < seconds < 5
    # With no size timed, the next job must try again.
    assert bool(read_entries(file)) == file.exists() == (cliff > 0)
    assert ("could not be timed within 4 s" in caplog.text) == (cliff == 0)


def give_up_on_rank_1(file):
    ticks = iter(range(10**9))
    clock = types.SimpleNamespace(
        monotonic=lambda: 100 * next(ticks), perf_counter=lambda: next(ticks)
    )
    hurried = mock.patch.object(racer, "time", clock)
    with calibrating(file), hurried if world().rank else contextlib.nullcontext():
        pipe = open_pipe("cpu")
    with pipe:
        return pipe.allreduce(1), pipe.explain(np.empty(200, np.float32)).reason == TUNED


def test_all_ranks_stop_when_the_time_of_one_is_up(job, file):
    assert job(2).run(give_up_on_rank_1, file) == [(2, False)] * 2


def interrupt_rank_1(file, nodes):
    interrupt = mock.patch.object(Racer, "_time", side_effect=KeyboardInterrupt)
    with (
        calibrating(file),
        on_nodes(nodes),
        interrupt if world().rank else contextlib.nullcontext(),
    ):
        error, _ = catch(KeyboardInterrupt if world().rank else SetupError, open_pipe, "cpu")
    return str(error)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_peers_are_told_of_an_interrupt(job, file, nodes):
    assert "rank 1 raised KeyboardInterrupt" in job(2).run(interrupt_rank_1, file, nodes)[0]


def die_while_measuring(file):
    def kill(*arguments):
        os.kill(os.getpid(), signal.SIGKILL)

    death = mock.patch.object(Racer, "_race", side_effect=kill)
    with calibrating(file), death if world().rank else contextlib.nullcontext():
        return catch(SetupError, open_pipe, "cpu")[0].ranks


def test_a_rank_that_dies_meanwhile_is_named(doomed_job, file):
    assert doomed_job(2).run(die_while_measuring, file, may_die=[1]) == [[1], DIED]


def test_the_tuners_table_stays_if_it_came_meanwhile(file, monkeypatch):
    tuned = {dtype: [Band(7, (Algorithm("ring"),))] for dtype in tuning.TUNED_DTYPES}

    def measure(scratch, transport):
        save_entry(file, tuning.key_for(Communicator.of(scratch), transport), tuned)
        return dict.fromkeys(tuning.TUNED_DTYPES, ())

    monkeypatch.setattr(calibration, "_measure", measure)
    with calibrating(file):
        local_reason()
    assert list(read_entries(file).values()) == [tuned]


# On a GPU, with all sizes.


def calibrate_in_full(file, switch):
    import cupy

    stream, pool = cupy.cuda.Stream(non_blocking=True), cupy.get_default_memory_pool()
    with stream, calibrating(file, switch, last=256 << 20), logged_warnings() as warnings:
        before = cupy.cuda.Device().id, pool.total_bytes()
        with Pipeline() as pipe:
            assert (cupy.cuda.Device().id, pool.total_bytes()) == before
            assert cupy.cuda.get_current_stream().ptr == stream.ptr
            with cupy.cuda.Device(pipe.device):
                for count in (300, 3_000_001):
                    Case.random(pipe, count, "int32").reduce()
        return [each[0][0] % each[0][1:] for each in warnings]


@pytest.mark.gpu
@pytest.mark.parametrize("nodes", [1, 2])
def test_every_size_on_gpus(file, nodes):
    with Job(4, mps=True, nodes=nodes) as job:
        skip_without_nccl(job, "nccl")
        assert job.run(calibrate_in_full, file, "force") == [[]] * 4
    (table,) = read_entries(file).values()
    assert Algorithm("nccl") in table["bfloat16"][0].ranking


@pytest.mark.gpu
def test_nccl_that_cannot_connect_gives_one_warning(file):
    with Job(2, {"NCCL_NET": "no such network"}, mps=True) as job:
        skip_without_nccl(job, "nccl")
        (warning,), other = job.run(calibrate_in_full, file, "force")
    assert "NCCL's set-up failed" in warning
    assert not other
    assert not file.exists()


@pytest.mark.gpu
def test_the_ranks_of_one_process_on_gpus(file, caplog):
    import cupy

    gpus = [0, 1 % cupy.cuda.runtime.getDeviceCount()]
    with calibrating(file, last=16 << 20), LocalPipeline(gpus) as pipe:
        assert pipe.explain(cupy.empty(300, "float32")).reason == TUNED
        assert [each.calls for each in pipe.stats()] == [0, 0]
    assert not caplog.records
