"""`allreduce bench --collective`: each collective's check, figures and baselines."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from support.commands import ALLREDUCE, assert_refused, figures, run, run_script, write_script
from support.paths import NO_NCCL

from allreduce import LocalPipeline
from allreduce.bench import baselines
from allreduce.bench.collectives import TIMED_COLLECTIVES
from allreduce.bench.context import BenchContext
from allreduce.bench.timers import GpuClock, in_turn
from allreduce.cli import main
from allreduce.collectives import COLLECTIVES

ONCE = ["--iters", "1", "-w", "0"]
BLOCKING = ",".join(COLLECTIVES)


def locally(capsys, *arguments, code=0):
    assert main(["bench", "--local", *ONCE, "--json", *arguments]) == code
    return json.loads(capsys.readouterr().out)["rows"]


def test_every_collective_has_a_row():
    assert set(TIMED_COLLECTIVES) == {*COLLECTIVES, "allreduce_async"}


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
        "broadcast": (20000, 5000, "none", 20000, 1),
        "allgather": (19992, 1666, "none", 19992, 2 / 3),
        "reduce_scatter": (19992, 1666, "sum", 19992, 2 / 3),
    }
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    for row, (name, (*case, nbytes, factor)) in zip(rows, expected.items(), strict=True):
        assert [row[key] for key in ("collective", "size", "count", "op")] == [name, *case]
        assert row["algbw"] == pytest.approx(nbytes / row["time_us"] / 1e3)
        assert (row["busbw"], row["wrong"]) == (pytest.approx(row["algbw"] * factor), 0)
        assert f"\n# {name}\n" in outcome.stdout


def test_each_collective_takes_the_types_and_ops_that_it_can(capsys):
    arguments = ("-n", "3", "-b", "0", "-e", "40", "-f", "40", "-d", "all", "-o", "all")
    rows = locally(capsys, "--collective", BLOCKING, *arguments, "--device", "cpu")
    assert {row["wrong"] for row in rows} == {0}
    kinds = {(row["collective"], row["dtype"], row["op"]) for row in rows}
    counts = [sum(kind[0] == name for kind in kinds) for name in COLLECTIVES]
    assert dict(zip(COLLECTIVES, counts, strict=True)) == {
        **dict.fromkeys(("allreduce", "allreduce_many", "reduce_scatter"), 25),
        "allreduce_rmsnorm": 3,
        "broadcast": 7,
        "allgather": 7,
    }


@pytest.mark.parametrize(
    ("name", "operand"),
    [
        ("broadcast", 0),
        ("allgather", 0),
        ("allgather", 1),
        ("reduce_scatter", 0),
        ("reduce_scatter", 1),
        ("allreduce_rmsnorm", 0),
        ("allreduce_rmsnorm", 1),
        ("allreduce_rmsnorm", 2),
    ],
)
def test_one_wrong_element_of_any_array_is_counted(capsys, monkeypatch, device, name, operand):
    right = getattr(LocalPipeline, name)

    def wrong(pipe, *arguments):
        right(pipe, *arguments)
        arguments[operand][1].reshape(-1)[-1:] += 0.125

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
    rows = locally(capsys, "--collective", BLOCKING, *arguments)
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


# Our own check is given the baseline's calls in place of ours.
CHECK_THE_BASELINE = """
    import sys
    from allreduce.bench.trial import Trial
    from allreduce.cli import main

    timer, race = Trial.timer, Trial.race

    def noting(trial, loop, apart=False):
        trial.last = loop
        return timer(trial, loop, apart)

    def checking(trial, timers, samples):
        trial.loop = lambda *_: trial.last
        assert trial.count_wrong(1) == 0, trial.row.name
        return race(trial, timers, samples)

    Trial.timer, Trial.race = noting, checking
    cases = "--collective all --many 2 -b 32K -e 32K -o sum,max --iters 1 -w 0"
    sys.exit(main(["bench", *cases.split(), *sys.argv[1:]]))
"""


def test_mpi_computes_what_we_do(tmp_path, device):
    outcome = run_script(
        tmp_path,
        2,
        CHECK_THE_BASELINE,
        "--vs",
        "mpi",
        "--device",
        device,
        "-d",
        "f32,f64,i32,i64,u8",
    )
    assert outcome.returncode == 0, outcome.stderr
    assert len(figures(outcome.stdout)) == 51


@pytest.mark.gpu
def test_nccls_group_call_computes_what_we_do(tmp_path):
    arguments = ["--local", "-n", 2, "--stream-per-rank", "--vs", "nccl"]
    outcome = run(
        [sys.executable, write_script(tmp_path, CHECK_THE_BASELINE), *arguments], tmp_path
    )
    if "--vs nccl cannot run" in outcome.stderr:
        pytest.skip(f"{NO_NCCL}: {outcome.stderr}")
    assert outcome.returncode == 0, outcome.stderr
    assert len(figures(outcome.stdout)) == 11


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [[], ["--stream-per-rank"]])
def test_every_collective_is_replayed(capsys, streams):
    rows = locally(capsys, "--collective", "all", "-b", "16K", "-e", "16K", "-G", "1", *streams)
    assert [row["wrong"] for row in rows] == [0] * 7


@pytest.mark.parametrize(
    ("name", "method", "arguments"),
    [
        ("allreduce_async", "allReduce", (100, 100, 5, "float32", "max", 7)),
        ("broadcast", "broadcast", (100, 100, 5, "float32", 0, 7)),
        ("allgather", "allGather", (100, 200, 5, "float32", 7)),
        ("reduce_scatter", "reduceScatter", (100, 200, 5, "float32", "max", 7)),
    ],
)
def test_nccl_gets_one_bare_call(monkeypatch, name, method, arguments):
    for stub in ("nccl_dtype", "nccl_op", "nccl_module", "nccl_version"):
        monkeypatch.setattr(baselines, stub, str)
    monkeypatch.setenv(
        "NCCL_GRAPH_MIXING_SUPPORT", "1"
    )  # Or the baseline's would outlive the test.
    rank, arrays = mock.Mock(), [mock.Mock(**{"data.ptr": address}) for address in (100, 200)]
    trial = SimpleNamespace(
        row=TIMED_COLLECTIVES[name],
        count=5,
        dtype="float32",
        op="max",
        arrays=SimpleNamespace(lists=[arrays]),
        clock=mock.Mock(GpuClock, rank_streams=[SimpleNamespace(ptr=7)]),
        timer=lambda loop, apart: loop(1),
    )
    context = SimpleNamespace(ranks=[rank], connect_nccl=lambda: None)
    baselines.BASELINES["nccl"](context, 0).contenders(trial)
    assert rank.nccl_link.comm.mock_calls == [(method, arguments, {})]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--collective alltoall", "unknown collective 'alltoall'"),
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


def test_tensors_need_pytorch(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_refused(capsys, ["bench", "--tensors"], "--tensors needs PyTorch")
