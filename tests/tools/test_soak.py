"""`allreduce bench --soak`, and many random calls in a row."""

import contextlib
import itertools
import json
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support.commands import ALLREDUCE, assert_refused, run, write_script
from support.faults import on_nodes
from support.job import ENVIRONMENT
from support.ranks import open_pipe

from allreduce import LocalPipeline
from allreduce.arrays import ArrayInfo
from allreduce.backends.call import CollectiveCall
from allreduce.backends.select import OUR_PATHS, PATHS
from allreduce.bench.context import BenchContext
from allreduce.cli import main
from allreduce.comm.communicator import Communicator
from allreduce.devices.cpu import Cpu
from allreduce.diagnostics.soak.arena import Arena
from allreduce.diagnostics.soak.calls import draw_call, draw_kinds
from allreduce.diagnostics.soak.collectives import COLLECTIVES
from allreduce.diagnostics.soak.kernels import load_kernels
from allreduce.diagnostics.soak.report import judge
from allreduce.diagnostics.soak.run import _CPU_KINDS, _GPU_KINDS, Soak, run_soak
from allreduce.dtypes import DTYPES
from allreduce.launcher.mpirun import find_launcher

EVERY_REDUCTION = [(name, op) for name, dtype in DTYPES.items() for op in dtype.ops]
SUMS = [("float32", "sum")]
FEW_KERNELS = ["-d", "f32", "-o", "sum"]


@pytest.fixture(autouse=True)
def keep_nccl_on_loopback():
    with mock.patch.dict(os.environ, ENVIRONMENT):
        yield


def soak_on_ranks(device, soak):
    with open_pipe(device) as pipe:
        return run_soak(BenchContext(pipe), soak, lambda text: None)


@pytest.mark.slow
def test_100_000_mixed_calls_with_random_delays(job, device):
    soak = Soak(EVERY_REDUCTION, (0, 4 << 20), calls=100_000, seed=1)
    report, *_ = job(2 if device == "cpu" else 3).run(soak_on_ranks, device, soak)
    print(report.summary())
    assert report.calls >= 100_000
    assert report.first_wrong is None
    assert set(report.by_collective) == set(COLLECTIVES)
    assert set(report.by_path) >= {"auto", "oneshot", "twoshot", "ring", "mpi"}
    assert device == "cpu" or set(report.by_launch) == {"eager", "two streams", "graph"}
    report.resources.pop("gpu_bytes", None)  # Other tests may be using the GPU.
    assert {trend.verdict for trend in report.resources.values()} <= {"flat", "rose once"}


@pytest.mark.parametrize("direction", ["push", "pull"])
def test_large_calls_in_either_direction(job, device, direction):
    """Only they push or pull, or skip staging; a soak of all sizes seldom draws one."""
    low = 1 << 20 if device == "gpu" else 1 << 10
    soak = Soak([("float32", "sum")], (low, 8 * low), calls=1000, seed=5)
    for report in job(3).run(soak_on_ranks, f"{device}-{direction}", soak):
        assert report.first_wrong is None


def soak_on_two_nodes():
    with on_nodes("ab"):
        return soak_on_ranks("cpu", Soak(SUMS, (0, 1 << 20), calls=500))


def test_several_nodes_agree_on_a_seed_and_take_the_paths_that_can_run(job):
    first, second = job(2).run(soak_on_two_nodes)
    assert first == second
    assert (first.wrong, set(first.by_path)) == (0, {"auto", "hierarchical", "mpi"})


def test_the_command(tmp_path, device):
    command = ["bench", "-n", 3, "--soak", 0.3, *FEW_KERNELS, "--device", device]
    outcome = run([*ALLREDUCE, *command, "--json", "soak.json"], tmp_path)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    stored = json.loads((tmp_path / "soak.json").read_text())
    assert (stored["format"], stored["version"]) == ("allreduce-soak", 1)
    assert (stored["wrong"], stored["failed"]) == (0, False)
    assert stored["calls"] == sum(stored["by_path"].values()) > 0
    assert stored["seconds"] >= 0.3
    assert stored["resources"]["shared_bytes"]["end"] > 0
    assert ("gpu_bytes" in stored["resources"]) == (device == "gpu")
    assert outcome.stdout.startswith(f"# allreduce soak: seed {stored['seed']}, 3 ranks on")
    assert f"# calls: {stored['calls']:,} in" in outcome.stdout
    assert re.search(r"# descriptors: \d+ at the end \(rank \d\): too short to", outcome.stdout)


def locally(capsys, *arguments, code=0):
    """Return the JSON."""
    command = ["bench", "--local", "--soak", "0.1", "--seed", "4", "--json", *FEW_KERNELS]
    assert main([*command, *arguments]) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("ranks", ["1", "3"])
def test_in_one_process(capsys, device, ranks):
    report = locally(capsys, "-n", ranks, "--device", device)
    assert set(report["by_collective"]) == set(COLLECTIVES)


def test_many_dtypes_and_ops_in_one_process():
    with LocalPipeline(["cpu"] * 3) as pipe:
        soak = Soak(EVERY_REDUCTION, (0, 1 << 16), calls=256, seed=2)
        assert run_soak(BenchContext(pipe), soak, print).first_wrong is None


def test_the_cpu_draws_every_reduction_and_a_gpu_few_kinds():
    on_cpu, on_gpu = (
        draw_kinds(random.Random(0), PATHS, EVERY_REDUCTION, count)
        for count in (_CPU_KINDS, _GPU_KINDS)
    )
    assert {(kind.dtype, kind.op) for kind in on_cpu} >= set(EVERY_REDUCTION)
    undrawn = set(itertools.product(COLLECTIVES, PATHS)) - {(k.collective, k.path) for k in on_gpu}
    assert undrawn == {
        (name, "hierarchical") for name, row in COLLECTIVES.items() if row.is_exchange
    }
    assert len(on_gpu) <= len(COLLECTIVES) * len(PATHS)


def test_unequal_counts_have_zeros_and_keep_to_the_size():
    generator = random.Random(0)
    for kind in draw_kinds(generator, ["auto"], SUMS, 1):
        if kind.row.has_unequal_counts:
            calls = [draw_call(generator, kind, (4000, 4000), 3) for _ in range(100)]
            assert {call.nbytes for call in calls} == {4000}
            assert 0 < sum(0 in call.counts for call in calls) < len(calls)


def test_loading_kernels_leaves_none_to_the_soak():
    """Only a GPU needs that, but the CPU's plans name their kernels in the same way."""
    paths, soak = ["auto", *OUR_PATHS, "mpi"], Soak(SUMS, (0, 1 << 16), calls=500, seed=4)
    with (
        LocalPipeline(["cpu"] * 2) as pipe,
        mock.patch.object(Cpu, "prepare", autospec=True, side_effect=Cpu.prepare) as prepare,
    ):
        context = BenchContext(pipe)
        load_kernels(context, draw_kinds(random.Random(0), paths, SUMS, 1), soak.sizes)
        loaded = {call.args[1] for call in prepare.call_args_list}
        prepare.reset_mock()
        run_soak(context, soak, print)
        needed = {call.args[1] for call in prepare.call_args_list}
    assert needed
    assert needed <= loaded


def test_threads_that_load_kernels_at_once_share_one_set_of_buffers():
    call, arrays = (
        CollectiveCall("allreduce", path="mpi"),
        (ArrayInfo(None, "float32", 4, ((4, 4),), 0),),
    )
    with LocalPipeline(["cpu", "cpu"]) as pipe:
        comm = Communicator.of(pipe)
        allocate = comm.cpu.allocate

        def slowly(nbytes):
            time.sleep(0.05)
            return allocate(nbytes)

        with (
            mock.patch.object(comm.cpu, "allocate", side_effect=slowly) as counted,
            ThreadPoolExecutor(4) as threads,
        ):
            list(threads.map(comm.planner.load_kernels, [call] * 4, [arrays] * 4))
    assert counted.call_count == 1


@pytest.mark.gpu
def test_streams_and_graphs_in_one_process(monkeypatch):
    monkeypatch.setattr("allreduce.diagnostics.soak.run._ALSO_REPLAYED", 0.2)
    with LocalPipeline([0, 0]) as pipe:
        report = run_soak(BenchContext(pipe), Soak(SUMS, (0, 4 << 20), calls=10_000, seed=1), print)
    assert report.first_wrong is None
    assert set(report.by_launch) == {"eager", "two streams", "graph"}


@pytest.mark.parametrize(
    ("arguments", "paths"),
    [
        ("--path ring", {"ring"}),
        ("--path auto", {"auto"}),
        ("--transport shared", {"auto", "oneshot", "twoshot", "ring"}),
    ],
)
def test_flags_narrow_it(capsys, arguments, paths):
    report = locally(capsys, "--device", "cpu", "-b", "1K", "-e", "1K", *arguments.split())
    assert set(report["by_path"]) == paths
    assert report["bytes"] == 1024 * report["calls"]
    assert "types float32; ops sum;" in report["method"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--seed 0", "--seed needs --soak"),
        ("--soak 1 --seed x", "not a whole number"),
        *((f"--soak={text}", "not a positive number") for text in ("0", "-1", "nan", "inf", "1h")),
        ("--soak 1 -b 2M -e 1M", "larger than -e"),
        ("--soak 1 -d int -o avg", "floating-point"),
        ("--soak 1 --path nccl --device cpu", "needs a GPU"),
        *(
            (f"--soak 1 {flag}", f"{flag.split()[0]} cannot be used with --soak")
            for flag in ("-f 2", "-w 5", "--iters 1", "-c 1", "-G 0", "--many 2", "--empty")
        ),
        ("--soak 1 --wire bf16", "--wire cannot"),
        ("--soak 1 --vs copy", "--vs cannot"),
    ],
)
def test_bad_flags(capsys, arguments, cause):
    assert_refused(capsys, ["bench", *arguments.split()], cause)


def soak_locally(seed=5, calls=500):
    with LocalPipeline(["cpu"] * 2) as pipe:
        return run_soak(
            BenchContext(pipe), Soak(SUMS, (64, 1 << 16), calls=calls, seed=seed), print
        )


@contextlib.contextmanager
def replacing(collective, replacement):
    """`replacement` is given a function that makes the real call, and the first argument."""
    right = Arena.bind

    def bind(arena, placed):
        method = right(arena, placed)
        if placed.call.kind.collective != collective:
            return method
        return lambda stream: replacement(lambda: method(stream=stream), method.args[0])

    with mock.patch.object(Arena, "bind", bind):
        yield


def inputs_of(seed):
    inputs = []

    def note(call, arrays):
        inputs.append(arrays[1].tobytes())
        call()

    with replacing("allreduce", note):
        soak_locally(seed)
    return inputs


def test_a_seed_decides_the_calls_and_no_input_repeats():
    inputs = inputs_of(seed=8)
    assert inputs == inputs_of(seed=8) != inputs_of(seed=9)
    assert len(set(inputs)) == len(inputs) > 100


def flip_a_bit(call, arrays):
    call()
    arrays[1].view(np.uint32)[3] ^= 1


def write_past_the_end(call, arrays):
    call()
    last = arrays[1][-1:]
    np.lib.stride_tricks.as_strided(last, (2,), arrays[1].strides)[1] = 0


def skip(call, arrays):
    pass


@pytest.mark.parametrize(
    ("collective", "fault", "told"),
    [
        ("allreduce", flip_a_bit, "on rank 1, element 3 of array 0 is"),
        ("allgather", flip_a_bit, "on rank 1, element 3 of array 0 is"),
        ("broadcast", write_past_the_end, "on rank 1, a guard was overwritten"),
        *((name, skip, "element") for name in COLLECTIVES if name != "allreduce_async"),
    ],
)
def test_a_fault_is_found_and_described(collective, fault, told):
    with replacing(collective, fault):
        report = soak_locally()
    assert report.has_failed
    assert report.wrong == report.by_collective[collective]
    assert re.search(rf"memory\), {collective} .*float32\[\d+\].* by \w+: ", report.first_wrong)
    assert told in report.first_wrong


def test_one_wrong_call_on_any_rank_fails_the_users_own_job(tmp_path):
    script = """
        import itertools, sys
        from allreduce import Pipeline
        from allreduce.cli import main

        right, numbers = Pipeline.allreduce, itertools.count()

        def wrong(pipe, array, *arguments, **keywords):
            right(pipe, array, *arguments, **keywords)
            if "out" not in keywords and next(numbers) == 200 and pipe.rank == 1:
                array[0] += 1

        Pipeline.allreduce = wrong
        sys.exit(main(["bench", "--soak", "100", "--device", "cpu", "-b", "4", *sys.argv[1:]]))
    """
    launcher = find_launcher()
    command = [*launcher.command(2), sys.executable, write_script(tmp_path, script), *FEW_KERNELS]
    outcome = run(command, tmp_path, **launcher.environment())
    assert outcome.returncode == 1
    assert "on rank 1, element 0" in outcome.stdout
    assert re.search(r"# wrong calls: 1\n# seed \d+: FAILED", outcome.stdout)


def test_a_leaked_descriptor_is_found(monkeypatch):
    monkeypatch.setattr("allreduce.diagnostics.soak.report.WARM_UP_BATCHES", 10)
    monkeypatch.setattr("allreduce.diagnostics.soak.calls.BATCH_CALLS", 16)
    with contextlib.ExitStack() as stack:

        def leak(call, arrays):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            call()

        with replacing("broadcast", leak):
            report = soak_locally(calls=16 * 30)
    assert (report.wrong, report.has_failed) == (0, True)
    assert report.resources["descriptors"].verdict == "grows"
    assert report.resources["threads"].verdict == "flat"


@pytest.mark.parametrize(
    ("amounts", "verdict"),
    [
        ([50, 58, 52, 60, 59], "flat"),
        ([50, 90, 90, 90, 91], "rose once"),
        ([50, 50, 50, 90, 90], "rose once"),
        ([50, 54, 58, 62, 66], "grows"),
    ],
)
def test_only_steady_growth_is_a_leak(amounts, verdict):
    assert judge(amounts, noise=10) == verdict
