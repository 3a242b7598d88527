"""`allreduce bench torch` and `bench ddp`. The jobs are few, since each must load PyTorch."""

import importlib.util
import json
import os
import sys

import pytest
from support.commands import ALLREDUCE, assert_refused, figures, run, run_script, write_script
from support.paths import NO_NCCL

from allreduce.bench import ranks

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

ONE_STEP = ["--iters", "1", "-w", "0"]
STEPS = ["tiny", *ONE_STEP]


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
@pytest.mark.parametrize("flags", [[], pytest.param(["--symmetric"], marks=pytest.mark.slow)])
def test_training_steps(tmp_path, device, flags):
    models = ["tiny", "fsdp-tiny", "moe-tiny"]
    command = "ddp", ",".join(models), *ONE_STEP, *flags
    table, stored = against_the_baseline(tmp_path, device, *command)
    assert ("symmetric buffers" in stored["method"]) == bool(flags)
    assert (stored["format"], stored["version"], stored["ranks"]) == ("allreduce-ddp", 1, 2)
    # A model that is divided still counts whole.
    assert [row["parameters"] for row in stored["rows"]] == [117_504, 117_504, 182_080]
    for model, printed, row in zip(models, table, stored["rows"], strict=True):
        ours, alone, baseline = row["time_ms"], row["alone_time_ms"], row["peer_time_ms"]
        assert printed[0] == row["model"] == model
        expected = [row["parameters"], ours, alone, 0, baseline, baseline / ours]
        assert list(map(float, printed[1:7])) == pytest.approx(expected, abs=0.01)
        spreads = [100 * row[key] for key in ("spread", "alone_spread", "peer_spread")]
        assert list(map(float, printed[7:])) == pytest.approx(spreads, abs=0.06)


@pytest.mark.slow
@needs_torch
def test_all_leaves_out_what_cannot_run(tmp_path):
    """Three ranks also make the shards of FSDP2 uneven."""
    script = """
        import dataclasses, sys
        from allreduce.bench.torch.shapes import MODELS
        from allreduce.cli import main

        for name in ("gpt2", "wide", "tables", "fsdp-gpt2"):
            del MODELS[name]
        small = dataclasses.replace(MODELS["moe-tiny"].shape, router=None)
        MODELS["fsdp-llama"] = dataclasses.replace(MODELS["fsdp-llama"], shape=small)
        command = ["bench", "ddp", "all", "--device", "cpu", *sys.argv[1:]]
        assert main(command) == main([*command, "--wire", "bf16"]) == 0
    """
    outcome = run_script(tmp_path, 3, script, *ONE_STEP)
    assert outcome.returncode == 0, outcome.stderr
    models = [row[0] for row in figures(outcome.stdout)]
    assert models == ["tiny", "fsdp-llama", "fsdp-tiny", "moe-tiny", "tiny"]
    assert "# moe is left out: its 32 experts cannot be divided evenly among 3" in outcome.stdout
    assert "# fsdp-tiny is left out: --wire is only for DDP" in outcome.stdout


@pytest.mark.slow
@needs_torch
def test_each_copy_communicates_in_its_own_group_only(tmp_path):
    script = """
        import collections
        import torch
        import torch.distributed as dist
        from allreduce.bench.torch.context import open_torch_context
        from allreduce.bench.torch.models import build_model
        from allreduce.bench.torch.shapes import MODELS
        from allreduce.bench.torch.trainers import TRAINERS
        from allreduce.torch.runner import Runner

        right, calls = Runner.run, []

        def noted(runner, made, outputs, *rest, **keywords):
            calls.append((made[0][0][0], outputs[0].dtype, len(outputs[0])))
            return right(runner, made, outputs, *rest, **keywords)

        def our_calls(context, name, group, steps=1):
            model = build_model(MODELS[name].shape, context.device)
            trainer = TRAINERS[MODELS[name].parallelism](context, model, group)
            trainer.train(2)
            calls.clear()
            trainer.train(steps)
            return collections.Counter(call[:2] for call in calls)

        Runner.run = noted
        Runner.run_if_warm = Runner._start_if_warm = lambda *_: None
        with open_torch_context({"device": "cpu"}) as context:
            for group in (None, dist.new_group(backend="gloo")):
                assert not our_calls(context, "fsdp-tiny", group)
                assert not our_calls(context, "moe-tiny", group)
            # Each of two blocks is gathered for both passes, and the root once.
            assert our_calls(context, "fsdp-tiny", dist.group.WORLD) == {
                ("allgather", torch.bfloat16): 5,
                ("reduce_scatter", torch.float32): 3,
            }
            assert our_calls(context, "moe-tiny", dist.group.WORLD, steps=10) == {
                ("alltoall", torch.int64): 10 * 2,
                ("alltoall", torch.bfloat16): 10 * 2 * 4,
                ("allreduce", torch.float32): 10,
            }
            # Fixed splits would give three lengths: one for each layer, and that of a combine.
            assert len({call for call in calls if call[1] == torch.bfloat16}) > 3
    """
    outcome = run_script(tmp_path, 2, script)
    assert outcome.returncode == 0, outcome.stderr


@needs_torch
def test_a_mixture_is_the_weighted_sum_of_each_tokens_experts(tmp_path):
    """The benchmark's own check cannot show this, since its reference is the same layer."""
    script = """
        import torch
        from allreduce.bench.torch.experts import MixtureOfExperts
        from allreduce.bench.torch.shapes import RouterShape

        def by_every_expert(tokens):
            gate, up = (tokens @ layer.experts.gate_and_up.mT).chunk(2, -1)
            results = (torch.nn.functional.silu(gate) * up) @ layer.experts.down.mT
            logits, choices = layer.router(tokens).float().topk(2)
            gates = torch.zeros(len(tokens), 6).scatter(1, choices, logits.softmax(1))
            return (results * gates.T.unsqueeze(-1)).sum(0)

        torch.manual_seed(0)
        layer = MixtureOfExperts(16, 8, RouterShape(experts=6, top_k=2)).bfloat16()
        hidden = torch.randn(1, 20, 16, dtype=torch.bfloat16, requires_grad=True)
        got, expected = (
            [result, *torch.autograd.grad(result.square().sum(), [hidden, *layer.parameters()])]
            for result in (layer(hidden)[0].float(), by_every_expert(hidden[0]))
        )
        for one, other in zip(got, expected, strict=True):
            assert (one - other).abs().max() < 0.03 * other.abs().max()
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert outcome.returncode == 0, outcome.stderr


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
            Runner.run_if_warm = Runner._start_if_warm = lambda *_: None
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


@pytest.mark.slow
@needs_torch
def test_the_checks_of_divided_models_can_fail(tmp_path):
    script = """
        import itertools, sys
        from allreduce.cli import main
        from allreduce.torch.runner import Runner

        right = Runner.run

        def bench(model, collective, is_spoilt):
            '''Reverse rank 1's results of the calls for which `is_spoilt(number)`.'''
            numbers = itertools.count(1)

            def wrong(runner, calls, outputs, *rest, **keywords):
                work = right(runner, calls, outputs, *rest, **keywords)
                if calls[0][0][0] == collective and is_spoilt(next(numbers)) and runner.pipe.rank:
                    work.wait()
                    outputs[0].data.copy_(outputs[0].flip(0))
                return work

            Runner.run = wrong
            Runner.run_if_warm = Runner._start_if_warm = lambda *_: None
            return main(["bench", "ddp", model, "--device", "cpu", *sys.argv[1:]])

        assert bench("fsdp-tiny", "reduce_scatter", lambda number: number == 1) == 1
        # The last all-to-all of the first backward pass.
        assert bench("moe-tiny", "alltoall", lambda number: number == 10) == 1
        # These are too late for the gradients, so only the weights show them.
        assert bench("fsdp-tiny", "allgather", lambda number: number > 20) == 1
        assert bench("moe-tiny", "allreduce", lambda number: number == 5) == 1
    """
    outcome = run_script(tmp_path, 2, script, *ONE_STEP)
    assert outcome.returncode == 0, outcome.stderr
    assert [int(row[4]) > 0 for row in figures(outcome.stdout)] == [True] * 4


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
        pytest.param(
            "ddp tiny,fsdp-tiny --wire bf16", "fsdp-tiny cannot run: --wire", marks=needs_torch
        ),
        pytest.param("--ddp moe --wire q8_0", "it uses expert parallelism", marks=needs_torch),
        pytest.param(
            "ddp moe -n 3", "32 experts cannot be divided evenly among 3 ranks", marks=needs_torch
        ),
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
