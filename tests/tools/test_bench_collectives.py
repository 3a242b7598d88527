"""`allreduce bench --collective`: each collective's check, figures and baselines."""

import collections
import ctypes
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support.commands import ALLREDUCE, assert_refused, figures, run, run_script, write_script
from support.paths import NO_NCCL

from allreduce import LocalPipeline
from allreduce.bench import nccl_calls, sweep
from allreduce.bench.collectives import TIMED_COLLECTIVES
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import address_of, room_for
from allreduce.bench.skew import STEPS, skewed_counts
from allreduce.bench.timers import GpuClock, in_cycle, in_turn
from allreduce.bench.trial import Trial, TrialCase, TrialMethod
from allreduce.cli import main
from allreduce.collectives import COLLECTIVES

ONCE = ["--iters", "1", "-w", "0"]
OF_ARRAYS = [name for name, row in TIMED_COLLECTIVES.items() if not row.is_scalar]
BLOCKING = [name for name in OF_ARRAYS if name != "allreduce_async"]


def locally(capsys, *arguments, code=0):
    assert main(["bench", "--local", *ONCE, "--json", *arguments]) == code
    return json.loads(capsys.readouterr().out)["rows"]


def test_every_collective_has_a_row():
    assert set(COLLECTIVES) - set(TIMED_COLLECTIVES) == {"allgatherv", "reduce_scatterv"}


def test_sizes_and_bandwidths_are_those_of_nccl_tests(tmp_path, device):
    command = ["bench", "-n", 3, "--collective", "all", "--many", 2, "-b", 20000, "-e", 20000]
    outcome = run([*ALLREDUCE, *command, *ONCE, "--device", device, "--json", "a.json"], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    # The size, the count, the op, the bytes of a call, and busbw over algbw.
    expected = {
        "allreduce": (20000, 5000, "sum", 20000, 4 / 3),
        "allreduce_async": (20000, 5000, "sum", 20000, 4 / 3),
        "allreduce_many": (20000, 5000, "sum", 40000, 4 / 3),
        "allreduce_rmsnorm": (16384, 4096, "sum", 16384, 4 / 3),
        "allreduce_out": (20000, 5000, "sum", 20000, 4 / 3),
        "broadcast": (20000, 5000, "none", 20000, 1),
        "allgather": (19992, 1666, "none", 19992, 2 / 3),
        "reduce_scatter": (19992, 1666, "sum", 19992, 2 / 3),
        "reduce": (20000, 5000, "sum", 20000, 1),
        **dict.fromkeys(("gather", "scatter", "alltoall"), (19992, 1666, "none", 19992, 2 / 3)),
        # 39 rows of 512 bytes.
        "alltoallv": (19968, 1664, "none", round(512 * skewed_counts(39, 3).sum(2).mean()), 2 / 3),
    }
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    for row, (name, (*case, nbytes, factor)) in zip(rows, expected.items(), strict=True):
        assert [row[key] for key in ("collective", "size", "count", "op")] == [name, *case]
        assert row["algbw"] == pytest.approx(nbytes / row["time_us"] / 1e3)
        assert (row["busbw"], row["wrong"]) == (pytest.approx(row["algbw"] * factor), 0)
        assert f"\n# {name}\n" in outcome.stdout


def test_each_collective_takes_the_types_and_ops_that_it_can(capsys, monkeypatch):
    monkeypatch.setattr(sweep, "SAMPLES", 1)
    small = ("-n", "3", "-b", "200", "-e", "200", "--device", "cpu")
    rows = locally(capsys, *small, "-d", "all", "-o", "all")
    others = "--collective", ",".join([*BLOCKING[1:], "allreduce_scalar"])
    rows += locally(capsys, *small, *others, "-d", "bf16,f64,c128,bool", "-o", "sum,xor")
    assert {row["wrong"] for row in rows} == {0}
    assert collections.Counter(row["collective"] for row in rows) == {
        **dict.fromkeys(BLOCKING, 4),
        **dict.fromkeys(("allreduce_many", "allreduce_out", "reduce_scatter", "reduce"), 5),
        **dict.fromkeys(("allreduce_rmsnorm", "allreduce_scalar"), 1),
        "allreduce": 126,
    }


def test_every_collective_takes_the_smallest_sizes(capsys, monkeypatch, device):
    monkeypatch.setattr(sweep, "SAMPLES", 1)
    arguments = ("-n", "3", "-b", "0", "-e", "40", "-f", "40", "--device", device, "--vs", "copy")
    rows = locally(capsys, "--collective", ",".join(BLOCKING), *arguments)
    assert [row["wrong"] for row in rows] == [0] * 2 * len(BLOCKING)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_skewed_counts_are_those_of_a_mixture_of_experts(ranks):
    counts = skewed_counts(64 * ranks, ranks)
    sent, received = counts.sum(axis=2), counts.sum(axis=1)
    assert len(np.unique(counts, axis=0)) == STEPS
    assert (counts.min(), sent.max() <= 64 * ranks, len(np.unique(sent)) > STEPS) == (0, True, True)
    assert len(set(received.argmax(axis=1))) > ranks / 2
    assert np.median(received.max(axis=1) / received.mean(axis=1)) > 1.25


def test_every_step_of_an_alltoallv_is_verified_and_timed(capsys, monkeypatch):
    right, seen = LocalPipeline.alltoall, []

    def wrong_once(pipe, arrays, outs, **counts):
        right(pipe, arrays, outs, **counts)
        seen.append(counts["send_counts"])
        if len(seen) == STEPS:
            max(outs, key=len)[-1, -1] += 1

    monkeypatch.setattr(LocalPipeline, "alltoall", wrong_once)
    arguments = ("--collective", "alltoallv", "-n", "2", "-b", "1M", "-e", "1M", "--device", "cpu")
    assert [row["wrong"] for row in locally(capsys, *arguments, code=1)] == [1]
    assert len(seen) > 8 * STEPS
    assert seen == (skewed_counts(128, 2).tolist() * len(seen))[: len(seen)]


@pytest.mark.parametrize(
    ("name", "operand"),
    [
        ("broadcast", 0),
        ("allgather", 0),
        ("allgather", 1),
        ("reduce_scatter", 0),
        ("reduce_scatter", 1),
        ("reduce", 0),
        ("gather", 0),
        ("gather", 1),
        ("scatter", 0),
        ("scatter", 1),
        ("alltoall", 0),
        ("alltoall", 1),
        ("allreduce_rmsnorm", 0),
        ("allreduce_rmsnorm", 1),
        ("allreduce_rmsnorm", 2),
    ],
)
def test_one_wrong_element_of_any_array_is_counted(capsys, monkeypatch, device, name, operand):
    right = getattr(LocalPipeline, name)

    def wrong(pipe, *arguments):
        right(pipe, *arguments)
        [x for x in arguments[operand] if x is not None][-1].reshape(-1)[-1:] += 0.125

    monkeypatch.setattr(LocalPipeline, name, wrong)
    # More than a period of the patterns in each part.
    arguments = ("--collective", name, "-b", "640K", "-e", "640K", "--device", device)
    assert [row["wrong"] for row in locally(capsys, *arguments, code=1)] == [1]


def test_a_row_names_its_own_collectives_path(capsys):
    arguments = ("--collective", "allreduce,allgather", "-b", "1M", "-e", "1M", "--device", "cpu")
    assert [row["path"] for row in locally(capsys, *arguments)] == ["twoshot", "oneshot"]


def test_tensors_are_passed(capsys, monkeypatch, with_torch, device):
    right, kinds = LocalPipeline.allgather, set()

    def noting(pipe, arrays, outs):
        kinds.update(type(each).__name__ for each in (*arrays, *outs))
        right(pipe, arrays, outs)

    monkeypatch.setattr(LocalPipeline, "allgather", noting)
    arguments = ("--tensors", "-d", "bf16", "-b", "0", "-e", "1K", "-f", "1024", "--device", device)
    rows = locally(capsys, "--collective", ",".join(BLOCKING), *arguments)
    assert ({row["wrong"] for row in rows}, kinds) == ({0}, {"Tensor"})


def test_a_call_is_bound_as_a_user_would_make_it():
    with LocalPipeline(["cpu"] * 2) as pipe:
        call = BenchContext(pipe).bind("allgather", ["ab", "cd"], wire=None, path="ring")
        assert (call.func, call.args) == (pipe.allgather, (["a", "b"], ["c", "d"]))
        assert call.keywords == {"path": "ring"}


def test_a_loop_adds_no_frame_for_each_call():
    made, frames = [], []
    loop = in_turn([lambda: made.append("a"), lambda: made.append("b")])
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        loop(2)
    finally:
        sys.setprofile(None)
    assert (made, frames) == (list("abab"), ["loop", *["<lambda>"] * 4])


# Every loop that is timed gets our own check first, and so the baseline's loops do too.
CHECK_THE_BASELINE = """
    import sys
    from allreduce.bench import sweep
    from allreduce.bench.trial import Trial
    from allreduce.cli import main

    timer = Trial.timer

    def checking(trial, loop, apart=False):
        assert trial.count_wrong_after(loop, 1) == 0, trial.case
        return timer(trial, loop, apart)

    Trial.timer, sweep.SAMPLES = checking, 1
    for cases in sys.argv[2:]:
        assert main(f"bench -b 32K -e 32K --iters 1 -w 0 {sys.argv[1]} {cases}".split()) == 0
"""
EVERY_COLLECTIVE = "--collective all --many 2 -o sum,max"
# How many rows those are with float and int: that of the norm, and those of the others.
EVERY_COLLECTIVES_ROWS = 1 + 6 * 4 + 6 * 2
EVERY_TYPE = "--collective broadcast,alltoall -d all"


def test_mpi_computes_what_we_do(tmp_path, device):
    every_reduction = "-d all -o sum,min,max,prod,and,or,xor,land,lor,lxor"
    sweeps = f"{EVERY_COLLECTIVE} -d float,int", EVERY_TYPE, every_reduction
    outcome = run_script(tmp_path, 2, CHECK_THE_BASELINE, f"--vs mpi --device {device}", *sweeps)
    assert outcome.returncode == 0, outcome.stderr
    assert len(figures(outcome.stdout)) == EVERY_COLLECTIVES_ROWS + 2 * 17 + 102


@pytest.mark.gpu
@pytest.mark.parametrize("is_local", [True, False])
def test_nccl_computes_what_we_do(tmp_path, is_local):
    sweeps = f"{EVERY_COLLECTIVE} -d float,int", EVERY_TYPE, "-d i8,u64 -o all"
    if is_local:
        script = write_script(tmp_path, CHECK_THE_BASELINE)
        flags = "--local -n 2 --stream-per-rank --vs nccl"
        outcome = run([sys.executable, script, flags, *sweeps], tmp_path)
    else:
        replayed = "--collective reduce,gather,scatter,alltoall,alltoallv -G 1"
        outcome = run_script(tmp_path, 3, CHECK_THE_BASELINE, "--vs nccl", *sweeps, replayed)
    if "--vs nccl cannot run" in outcome.stderr:
        pytest.skip(f"{NO_NCCL}: {outcome.stderr}")
    assert outcome.returncode == 0, outcome.stderr
    assert len(figures(outcome.stdout)) == EVERY_COLLECTIVES_ROWS + 2 * 17 + 8 + 5 * (not is_local)


def test_mpi_is_no_baseline_for_ranks_that_it_has_not_joined(tmp_path):
    script = """
        from types import SimpleNamespace
        from allreduce.bench.baselines import open_baseline

        open_baseline("mpi", SimpleNamespace(size=2), 0)
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert "--vs mpi cannot run: MPI has joined 1 of the 2 ranks" in outcome.stderr


def test_a_scalar_sum_is_verified_and_timed_against_mpi(tmp_path):
    script = """
        import sys
        from allreduce import Pipeline
        from allreduce.cli import main

        words = "bench --collective allreduce_scalar --device cpu --vs mpi --iters 2".split()
        assert main(words) == 0
        Pipeline.allreduce = lambda pipe, x: x + 0.5
        assert main(words) == 1
    """
    outcome = run_script(tmp_path, 2, script)
    assert outcome.returncode == 0, outcome.stderr
    rows = [(*row[:4], row[7], len(row)) for row in figures(outcome.stdout)]
    assert rows == [("8", "1", "float64", "sum", wrong, 13) for wrong in "02"]


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [[], ["--stream-per-rank"]])
def test_every_collective_is_replayed(capsys, streams):
    rows = locally(capsys, "--collective", "all", "-b", "16K", "-e", "16K", "-G", "1", *streams)
    assert [row["wrong"] for row in rows] == [0] * len(OF_ARRAYS)


@pytest.fixture
def nccl(monkeypatch):
    """A mock of NCCL, with a communicator for each of 3 ranks, and a maker of trials for them."""
    nccl = mock.Mock(**{"get_version.return_value": 22_800})
    monkeypatch.setattr(nccl_calls, "nccl_module", lambda: nccl)
    monkeypatch.setattr(nccl_calls, "nccl_function", lambda name: getattr(nccl, name))
    for stub in ("nccl_dtype", "nccl_op"):
        monkeypatch.setattr(nccl_calls, stub, str)
    nccl.comms = [mock.Mock(comm=100 + rank) for rank in range(3)]
    clock = mock.Mock(GpuClock, rank_streams=[SimpleNamespace(ptr=7 + rank) for rank in range(3)])
    with LocalPipeline(["cpu"] * 3) as pipe:

        def trial(name, dtype="float32"):
            context, case = BenchContext(pipe), TrialCase(dtype, "max", 60, name)
            memory = context.allocate(room_for(case.layouts(3, 1), dtype))
            context.ranks = [
                SimpleNamespace(bootstrap=rank.bootstrap, nccl_link=SimpleNamespace(comm=comm))
                for rank, comm in zip(context.ranks, nccl.comms, strict=True)
            ]
            return Trial(context, clock, TrialMethod(), memory, case)

        nccl.trial = trial
        yield nccl


@pytest.mark.parametrize(
    ("name", "dtype", "method", "arguments"),
    [
        ("allreduce_async", "float32", "allReduce", (15, "float32", "max", 7)),
        ("allreduce_out", "float32", "allReduce", (15, "float32", "max", 7)),
        ("broadcast", "float32", "broadcast", (15, "float32", 0, 7)),
        ("allgather", "int16", "allGather", (20, "uint8", 7)),
        ("reduce_scatter", "float32", "reduceScatter", (5, "float32", "max", 7)),
        ("reduce", "float32", "reduce", (15, "float32", "max", 0, 7)),
    ],
)
def test_nccl_gets_one_bare_call(nccl, name, dtype, method, arguments):
    trial = nccl.trial(name, dtype)
    (steps,) = nccl_calls.nccl_ways(trial).values()
    in_cycle(steps)(1)
    arrays = trial.arrays.lists[0]
    addresses = address_of(arrays[0]), address_of(arrays[-1])
    assert nccl.comms[0].mock_calls == [(method, (*addresses, *arguments), {})]


@pytest.mark.parametrize(
    ("name", "function", "root"),
    [("alltoall", "AlltoAll", []), ("gather", "Gather", [0]), ("scatter", "Scatter", [0])],
)
def test_nccls_own_exchange_is_a_contender_where_it_exists(nccl, name, function, root):
    trial = nccl.trial(name)
    in_cycle(nccl_calls.nccl_ways(trial)[f"nccl:{function}"])(1)
    given = [getattr(each, "value", each) for each in getattr(nccl, function).call_args.args]
    assert given == [*map(address_of, trial.arrays.lists[2]), 5, "float32", *root, 102, 9]
    nccl.get_version.return_value = 22_707
    assert list(nccl_calls.nccl_ways(trial)) == ["nccl:send-recv"]


@pytest.mark.parametrize("name", ["alltoall", "alltoallv", "gather", "scatter"])
def test_nccls_sends_and_receives_compute_what_we_do(nccl, name):
    def deliver():
        sent, received = {}, {}
        for rank, comm in enumerate(nccl.comms):
            for method, (address, nbytes, dtype, peer, stream), _ in comm.mock_calls:
                assert (nbytes > 0, dtype, stream) == (True, "uint8", 7 + rank)
                side, pair = (sent, (rank, peer)) if method == "send" else (received, (peer, rank))
                side[pair] = address, nbytes
            comm.reset_mock()
        assert sent.keys() == received.keys()
        for pair, (address, nbytes) in received.items():
            assert sent[pair][1] == nbytes
            ctypes.memmove(address, *sent[pair])

    nccl.groupEnd = deliver
    trial = nccl.trial(name)
    assert trial.count_wrong_after(in_cycle(nccl_calls.nccl_ways(trial)["nccl:send-recv"]), 1) == 0


def test_all_leaves_out_what_the_wire_cannot_take(capsys):
    arguments = ("-d", "all", "-o", "all", "--wire", "bf16", "-e", "8", "--device", "cpu")
    assert {row["op"] for row in locally(capsys, *arguments)} == {"sum", "avg"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--collective scan", "unknown collective 'scan'"),
        ("--collective allreduce_scalar", "allreduce_scalar needs --device cpu"),
        ("--collective allreduce_scalar --device cpu --vs copy", "which has no array"),
        ("--collective allreduce_scalar -d int", "takes only -o sum -d float64"),
        ("--collective alltoall --vs nccl-symmetric", "it has no alltoall"),
        ("-d int -o sum,xor --vs nccl", "--vs nccl cannot take -o xor"),
        ("-d int,int16 -o all --vs best", "--vs best cannot reduce int16"),
        ("--collective allgather --many 2", "--many is for allreduce_many"),
        ("--collective allreduce,broadcast --wire bf16", "--wire cannot be used with broadcast"),
        ("--collective allreduce_rmsnorm -d int", "allreduce_rmsnorm takes only -o sum -d float32"),
        ("--collective allreduce_rmsnorm -o max", "allreduce_rmsnorm takes only -o sum"),
        ("--collective all --vs calls", "no collective but allreduce_many"),
        ("--collective allgather --vs pcie", "not of allgather"),
        ("--stream-per-rank -n 2", "--stream-per-rank needs --local"),
        ("--stream-per-rank --local --device cpu", "--stream-per-rank needs a GPU"),
        ("torch --collective allgather", "use allreduce, allreduce_async, all"),
        ("--torch --collective allgather", "--collective allgather cannot be used with --torch"),
        ("--ddp tiny --collective allreduce", "--collective cannot be used with --ddp"),
        ("--torch --tensors", "--tensors cannot be used with --torch"),
        ("--ops --tensors", "--tensors cannot be used with --ops"),
        ("--soak 1 --stream-per-rank", "--stream-per-rank cannot be used with --soak"),
    ],
)
def test_bad_flags(capsys, arguments, cause):
    assert_refused(capsys, ["bench", *arguments.split()], cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-d all -o sum,land --torch", "torch.distributed has no -o land"),
        ("torch -d c64 -o prod --vs gloo", "--vs gloo cannot take -o prod of complex64"),
    ],
)
def test_ops_that_pytorch_cannot_take(capsys, with_torch, arguments, cause):
    assert_refused(capsys, ["bench", *arguments.split()], cause)


def test_tensors_need_pytorch(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_refused(capsys, ["bench", "--tensors"], "--tensors needs PyTorch")
