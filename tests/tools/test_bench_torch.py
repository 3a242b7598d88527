"""`allreduce bench torch` and `bench ddp`. The jobs are few, since each must load PyTorch."""

import importlib.util
import json
import os
import sys

import pytest
from support.commands import ALLREDUCE, assert_refused, figures, run, run_script
from support.paths import NO_NCCL

from allreduce.bench import ranks

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

STEPS = ["tiny", "--iters", "1", "-w", "0"]


def against_the_baseline(folder, device, *arguments):
    """Return the printed rows and the JSON."""
    baseline = "gloo" if device == "cpu" else "nccl"
    command = ["bench", *arguments, "-n", 2, "--device", device, "--vs", baseline]
    outcome = run([*ALLREDUCE, *command, "--json", "out.json"], folder)
    if "--vs nccl cannot run" in outcome.stderr:
        pytest.skip(f"{NO_NCCL}: {outcome.stderr}")
    assert outcome.returncode == 0, outcome.stderr
    stored = json.loads((folder / "out.json").read_text())
    assert f"the {baseline} backend of PyTorch" in stored["peer"]
    return figures(outcome.stdout), stored


@pytest.mark.slow
@needs_torch
def test_the_sweep(tmp_path, device):
    arguments = ("torch", "-e", "64K", "-f", 8192, "-d", "f32,half", "--iters", 1, "-w", 0)
    printed, stored = against_the_baseline(tmp_path, device, *arguments, "--collective", "all")
    assert (stored["format"], stored["version"]) == ("allreduce-bench", 1)
    assert "torch.distributed.all_reduce" in stored["method"]
    assert [(len(row), row[7]) for row in printed] == [(13, "0")] * 8
    assert [row["collective"] for row in stored["rows"]] == ["allreduce"] * 4 + [
        "allreduce_async"
    ] * 4


@needs_torch
def test_training_steps(tmp_path, device):
    (printed,), stored = against_the_baseline(tmp_path, device, "ddp", *STEPS)
    assert (stored["format"], stored["version"], stored["ranks"]) == ("allreduce-ddp", 1, 2)
    (row,) = stored["rows"]
    ours, alone, baseline = row["time_ms"], row["alone_time_ms"], row["peer_time_ms"]
    assert printed[0] == row["model"] == "tiny"
    expected = [row["parameters"], ours, alone, 0, baseline, baseline / ours]
    assert list(map(float, printed[1:7])) == pytest.approx(expected, abs=0.01)
    spreads = [100 * row[key] for key in ("spread", "alone_spread", "peer_spread")]
    assert list(map(float, printed[7:])) == pytest.approx(spreads, abs=0.06)


@pytest.mark.slow
@needs_torch
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_each_ranks_threads_are_held_to_its_own_core(tmp_path):
    script = """
        import os, sys
        from mpi4py import MPI
        from allreduce.cli import main

        cores = sorted(os.sched_getaffinity(0))
        command = ["bench", "ddp", *sys.argv[1:], "--one-core", "--device", "cpu"]
        assert main(command) == 0
        for thread in os.listdir("/proc/self/task"):
            assert os.sched_getaffinity(int(thread)) == {cores[MPI.COMM_WORLD.rank]}
        os.sched_setaffinity(0, cores[:1])
        assert main(command) == 1
    """
    outcome = run_script(tmp_path, 2, script, *STEPS)
    assert outcome.returncode == 0, outcome.stderr
    assert "one core a rank" in outcome.stdout
    assert outcome.stderr.count("--one-core needs a core for each rank, but ranks 0") == 1


@pytest.mark.slow
@needs_torch
def test_each_check_can_fail(tmp_path):
    script = """
        import sys
        from allreduce.backends.call import CollectiveCall
        from allreduce.cli import main
        from allreduce.torch.runner import Runner

        right = Runner.run

        def bench(is_spoilt, *arguments):
            '''Spoil an element of the reductions for which `is_spoilt(number, rank)`.'''
            reductions = []

            def wrong(runner, calls, *rest, **keywords):
                key, (tensor, *_) = calls[0]
                order = CollectiveCall(*key)
                if order.collective == "allreduce":
                    reductions.append(order.wire)
                work = right(runner, calls, *rest, **keywords)
                if order.collective == "allreduce" and is_spoilt(len(reductions), runner.pipe.rank):
                    work.wait()
                    tensor[0] += 1
                return work

            Runner.run = wrong
            Runner.run_if_warm = lambda *_: None
            return main(["bench", *arguments, "--device", "cpu"]), set(reductions)

        steps = sys.argv[1:]
        assert bench(lambda *_: False, *steps, "--wire", "q8_0") == (0, {"q8_0"})
        # Alike on all ranks, so only the gradients show it; then too late for them to.
        assert bench(lambda number, _: number == 1, *steps) == (1, {None})
        assert bench(lambda number, rank: number == 5 and rank == 1, *steps) == (1, {None})
        assert bench(lambda _, rank: rank == 1, "--torch", "-e", "8", "--iters", "1") == (1, {None})
    """
    outcome = run_script(tmp_path, 2, script, "--ddp", *STEPS)
    assert outcome.returncode == 0, outcome.stderr
    lossy, gradients, weights, sweep = figures(outcome.stdout)
    assert (lossy[4], gradients[4], sweep[7]) == ("0", "2", "1")
    assert int(weights[4]) > 0
    assert outcome.stdout.count("FAILED") == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--vs gloo", "needs --torch or --ddp"),
        ("--torch --local", "--local cannot be used with --torch"),
        ("--torch --soak 1", "--soak cannot be used with --torch"),
        ("--torch --wire bf16", "--wire cannot be used with --torch"),
        ("--torch --vs mpi", "use nccl or gloo"),
        ("--torch --ddp tiny", "not allowed with"),
        ("--ddp gpt5", "unknown model 'gpt5'"),
        ("--ddp tiny -b 0", "-b cannot be used with --ddp"),
        ("--ddp tiny --check 1", "-c cannot be used with --ddp"),
        pytest.param("--ddp tiny --vs nccl --device cpu", "needs a GPU", marks=needs_torch),
    ],
)
def test_bad_flags(capsys, arguments, cause):
    assert_refused(capsys, ["bench", *arguments.split()], cause)


def test_without_pytorch(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_refused(capsys, ["bench", "--ddp", "tiny"], "allreduce[torch]")


@needs_torch
def test_without_mpi(capsys, monkeypatch):
    monkeypatch.setattr(ranks, "find_library", lambda: None)
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Or the command would leave it set.
    assert_refused(capsys, ["bench", "--torch"], "needs torchrun or MPI")


def test_the_command_loads_pytorch_only_when_asked(tmp_path):
    code = "import sys, allreduce.cli; print('torch' in sys.modules)"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "False\n"
