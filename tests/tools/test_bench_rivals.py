"""`allreduce bench --vs best` and its rivals, and `--after-write`."""

import functools
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.commands import ALLREDUCE, assert_refused, figures, run, run_script
from support.faults import set_timeout
from support.paths import NO_NCCL
from support.ranks import catch, open_pipe, sleeping_barrier, workspace_of

from allreduce import AllreduceError, LocalPipeline, SetupError
from allreduce.bench import baselines
from allreduce.bench import trial as trial_module
from allreduce.bench.baselines import Baseline
from allreduce.bench.context import BenchContext
from allreduce.bench.floor import Ping
from allreduce.bench.rivals.base import RivalCall, verified_timers
from allreduce.bench.timers import CpuClock, in_turn
from allreduce.bench.trial import Trial, TrialCase, TrialMethod
from allreduce.cli import main
from allreduce.cli import sweep as sweep_command
from allreduce.comm.communicator import Communicator
from allreduce.comm.samples import Timing


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--vs nccl-symmetric --local", "nccl-symmetric cannot run: it needs a process for each"),
        ("--vs torch-symmetric -g 2", "torch-symmetric cannot run: it needs a process for each"),
        ("--vs nccl-symmetric -n 1", "at least 2 ranks"),
        ("--vs nccl-symmetric -d double", "only -o sum -d float32,float16,bfloat16"),
        ("--vs nccl-symmetric -o avg", "its allreduce takes only -o sum -d"),
        ("--vs nccl-symmetric --collective broadcast", "it has no broadcast"),
        ("--vs nccl-symmetric -b 0", "0 bytes of float32: it launches no kernel"),
        ("--vs torch-symmetric -d half", "only -o sum -d float32,bfloat16"),
        ("--vs torch-symmetric -d bf16 -b 6", "a multiple of 4 bytes"),
        ("--vs torch-symmetric -n 2 --collective allgather -b 16", "a multiple of 16 bytes"),
        ("--vs torch-symmetric -n 3 --collective reduce_scatter -b 48", "for 3 ranks"),
        ("--vs nccl-symmetric --collective allgather -d u8 -b 1K --device cpu", "needs a GPU"),
        ("--vs best -d int --local --device cpu", "--vs best needs a GPU"),
        ("--vs best --torch", "--vs best cannot be used with --torch"),
        ("--vs floor --device cpu", "--vs floor needs a GPU"),
        ("--after-write --device cpu", "--after-write needs a GPU"),
        *(
            (f"--after-write {mode}", f"--after-write cannot be used with {mode.split()[0]}")
            for mode in ("--ops", "--model tiny", "--torch", "--ddp tiny", "--soak 1")
        ),
    ],
)
def test_bad_flags(capsys, arguments, cause):
    assert_refused(capsys, ["bench", *arguments.split()], cause)


def test_pytorchs_rival_needs_pytorch(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_refused(capsys, ["bench", "--vs", "torch-symmetric"], "torch-symmetric needs PyTorch")


# `best`, over stand-ins whose times are known.


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Return a function that sweeps 1K, 2K and 4K on the CPU, with stand-ins for the rivals."""
    monkeypatch.setattr(baselines, "GPU_BASELINES", ())
    monkeypatch.setattr(sweep_command, "GPU_BASELINES", ())
    monkeypatch.chdir(tmp_path)

    def sweep(name, *stand_ins):
        for member, stand_in in zip(baselines.BEST_OF, stand_ins, strict=False):
            monkeypatch.setitem(baselines.BASELINES, member, stand_in)
        words = f"bench --local --device cpu -b 1K -e 4K --iters 1 --json a.json --vs {name}"
        return main(words.split()), *capsys.readouterr()

    return sweep


def steady(context, room):
    return Baseline.single("steady", lambda trial: lambda: 5.0)


def absent(context, room):
    raise SetupError("it is\n  not installed")


def only_at_1k(context, room, close=lambda: None):
    def contenders(trial):
        if trial.size > 1024:
            raise SetupError("too large")
        return {"slow": lambda: 9.0, "quick": lambda: 2.0}

    return Baseline("picky", contenders, close=close)


def test_best_takes_the_quickest_and_tells_what_it_left_out(bench, tmp_path):
    closed = []
    picky = functools.partial(only_at_1k, close=lambda: closed.append(True))
    code, out, _ = bench("best", steady, picky, absent)
    assert (code, closed) == (0, [True])
    notes = [
        "torch-symmetric is left out: it is not installed",
        "nccl-symmetric is left out of some cases: too large",
    ]
    assert [line[2:] for line in out.splitlines() if "left out" in line] == notes
    expected = [("quick", 2), ("nccl", 5), ("nccl", 5)]
    assert [(row[-1], float(row[9])) for row in figures(out)] == expected
    stored = json.loads((tmp_path / "a.json").read_text())
    assert [(row["peer_call"], row["peer_time_us"]) for row in stored["rows"]] == expected
    assert stored["peer"] == "the quickest of steady, picky"
    assert stored["peer_notes"].splitlines() == notes
    assert main(["compare", "a.json"]) == 0


@pytest.mark.parametrize(
    ("name", "stand_ins", "cause"),
    [
        ("nccl", [absent], "--vs nccl cannot run: it is"),
        ("nccl", [only_at_1k], "--vs nccl cannot take 2048 bytes of float32: too large"),
        ("best", [absent] * 3, "--vs best cannot run: nccl is left out: it is not installed; "),
        ("best", [absent, only_at_1k, absent], "--vs best cannot take 2048 bytes of float32: "),
    ],
)
def test_a_case_with_no_baseline_is_an_error(bench, name, stand_ins, cause):
    code, _, error = bench(name, *stand_ins)
    assert code == 1
    assert cause in error


def test_best_leaves_the_rivals_out_in_one_process(bench):
    code, out, _ = bench("best", steady)
    assert code == 0
    assert out.count("-symmetric is left out: it needs a process for each rank") == 2


# A trial of one rank, whose sum is its input.


@pytest.fixture
def make_trial():
    with LocalPipeline(["cpu"]) as pipe:
        context = BenchContext(pipe)

        def make(clock=None, **method):
            method, case = TrialMethod(2, warmups=0, **method), TrialCase("float32", "sum", 1024)
            return Trial(context, clock or CpuClock(), method, context.allocate(1024), case)

        yield make


def rival_of(**steps):
    """Each step gets the source, and the bytes that must get the result."""
    out = np.empty(1024, "uint8")

    def calls(trial, source, target):
        return [
            RivalCall(name, functools.partial(step, source, out), out)
            for name, step in steps.items()
        ]

    return SimpleNamespace(memory=np.empty(1024, "uint8"), calls=calls)


def right(source, out):
    out[...] = source.view("uint8")


def test_a_rival_is_timed_on_our_patterns_in_its_own_memory(make_trial):
    ours, rival = make_trial(wire="bf16"), rival_of(right=right)
    timers = verified_timers(rival, ours)
    assert list(timers) == ["right"]
    verified = rival.memory.copy()
    ours.race([ours.timer(in_turn([])), *timers.values()], 2)
    assert rival.memory.tobytes() == ours.arrays.lists[0][0].tobytes() != verified.tobytes()


def test_a_rival_cannot_pass_on_the_result_of_another_call(make_trial):
    rival = rival_of(right=right, idle=lambda source, out: None)
    with pytest.raises(SetupError, match="idle got the allreduce of float32 wrong"):
        verified_timers(rival, make_trial())


class CountingClock(CpuClock):
    """Its time passes only by `spend`."""

    def __init__(self):
        self.spent = []

    def spend(self, time):
        return functools.partial(self.spent.append, time)

    def timer(self, loop, iterations, graph_launches=0, apart=False):
        def measure():
            self.spent.clear()
            loop(iterations)
            return sum(self.spent) / iterations

        return measure


def test_each_call_follows_a_write_whose_time_is_subtracted(make_trial, monkeypatch):
    clock, written = CountingClock(), []

    def bind_writes(clock, inputs, apart):
        written.append(inputs)
        return [clock.spend(2 if apart else 3)]

    monkeypatch.setattr(trial_module, "bind_writes", bind_writes)
    trial = make_trial(clock, after_write=True)
    ours = trial.timer(in_turn([clock.spend(10)]))
    assert (ours(), clock.spent) == (13, [3, 10, 3, 10])
    assert written[0][0][0] is trial.arrays.bytes[0].arrays[0]
    apart = trial.timer(in_turn([clock.spend(20)]), apart=True)
    timings = trial.race([ours, apart, lambda: 7.0], 3)
    assert [timing.median for timing in timings] == [10, 20, 7]


def test_a_subtraction_keeps_the_range_and_a_positive_time():
    assert Timing(10, 0.1).less(6) == pytest.approx(Timing(4, 0.25))
    assert Timing(10, 0).less(11).median > 0


def test_a_time_that_is_lost_in_the_noise_counts_in_no_mean(capsys, monkeypatch):
    races = iter([[Timing(5, 0).less(6), Timing(9, 0)], [Timing(2, 0), Timing(6, 0)]])
    monkeypatch.setattr(Trial, "race", lambda *_: next(races))
    assert (
        main(
            [
                "bench",
                "--local",
                "-n",
                "2",
                "--device",
                "cpu",
                "-b",
                "8",
                "-e",
                "16",
                "--vs",
                "copy",
            ]
        )
        == 0
    )
    output = capsys.readouterr().out
    assert "allreduce of 8 B is lost in the noise" in output
    assert "geometric mean 3.00, from 3.00 to 3.00" in output


def test_pytorchs_group_starts_beside_a_pipeline(tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch.distributed as dist
        from allreduce import Pipeline
        from allreduce.bench.rivals.pytorch import start_group

        with Pipeline(device="cpu") as pipe:
            assert start_group(30) == dist.group.WORLD.group_name
            assert (dist.get_rank(), dist.get_world_size()) == (pipe.rank, 2)
            pipe.barrier()  # Gloo fails a rank that is still connecting when its peer closes.
            dist.destroy_process_group()
    """
    outcome = run_script(tmp_path, 2, script)
    assert outcome.returncode == 0, outcome.stderr


# On a GPU.

SHORT = ["-n", 2, "-b", "1K", "-e", "1M", "-f", 1024, "--iters", 2, "-w", 1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rival", "collectives"),
    [
        ("nccl-symmetric", "allreduce,allgather,reduce_scatter"),
        ("torch-symmetric", "allreduce,reduce_scatter"),
    ],
)
@pytest.mark.parametrize("mode", ["-G 0", "-G 1 --after-write"])
def test_a_rival_is_verified_and_timed(tmp_path, rival, collectives, mode):
    if rival == "torch-symmetric":
        pytest.importorskip("torch")
    arguments = [*SHORT, "-d", "float,bf16", "--collective", collectives, *mode.split()]
    outcome = run([*ALLREDUCE, "bench", *arguments, "--vs", rival], tmp_path)
    if "needs NCCL 2." in outcome.stderr:
        pytest.skip(f"{NO_NCCL}: {outcome.stderr}")
    assert outcome.returncode == 0, outcome.stderr
    winners = [row[-1].partition(":")[0] for row in figures(outcome.stdout)]
    assert winners == [rival] * 4 * len(collectives.split(","))


@pytest.mark.gpu
def test_nccls_silent_fallback_is_noticed(tmp_path):
    script = """
        import sys
        from allreduce.bench.rivals import limits
        from allreduce.cli import main

        limits.nccl_case_problem = limits.CASE_PROBLEMS["nccl-symmetric"] = lambda *_: None
        sys.exit(main("bench -b 1M -e 1M -d int --vs nccl-symmetric".split()))
    """
    outcome = run_script(tmp_path, 2, script)
    if "needs NCCL 2." in outcome.stderr:
        pytest.skip(f"{NO_NCCL}: {outcome.stderr}")
    assert outcome.returncode == 1
    assert "and not a symmetric kernel" in outcome.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["", "-G 1 --empty", "-G 1 --stream-per-rank"])
def test_every_collective_is_right_after_a_write(capsys, mode):
    words = (
        f"--local -n 2 --collective all -b 4108 -e 4108 --iters 2 --after-write --vs copy {mode}"
    )
    assert main(["bench", *words.split()]) == 0
    output = capsys.readouterr().out
    assert "whose time is subtracted" in output
    assert [row[7] for row in figures(output)] == ["0"] * 13


def ping_in_turn(device, pings):
    """Rank 1 stops one short, and rank 0 must then wait in vain."""
    pipe = open_pipe(device)
    set_timeout(pipe)
    ping = Ping(workspace_of(pipe))
    for _ in range(pings - 1):
        ping(0)
    wait_for_kernels(pipe)
    pipe.barrier()
    if pipe.rank == 0:
        ping(0)
        wait_for_kernels(pipe)
    sleeping_barrier()
    return catch(AllreduceError, pipe.synchronize)[0].ranks


def wait_for_kernels(pipe):
    if gpu := Communicator.of(pipe).gpu:
        gpu.synchronize()


@pytest.mark.parametrize("pings", [1, 9])
def test_a_ping_of_the_floor_waits_for_its_peer(job, device, pings):
    ranks = job(2)
    assert ranks.run(ping_in_turn, device, pings)[0] == [1]
    ranks.is_healthy = False  # They keep a pipeline that has timed out.


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["", "-G 2 --after-write"])
def test_the_floor_is_timed_for_any_number_of_calls(capsys, mode):
    assert main(f"bench --local -n 2 -b 1K -e 4K --iters 4 --vs floor {mode}".split()) == 0
    output = capsys.readouterr().out
    assert "the time of the floor (a launch, " in output
    assert len(figures(output)) == 3
