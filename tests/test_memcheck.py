"""The GPU kernels under compute-sanitizer's memcheck, which sees a read that guards cannot.

It may run a process's kernels one at a time, so each rank is a process with its own sanitizer.
They take turns on a shared GPU, at milliseconds a step, and so the calls are few.
"""

from support import pinned
from support.exercises import Exercise, comes_out_right, compile_ahead
from support.ranks import open_pipe
from support.sanitizer import NEEDS_SANITIZER, run_with_our_imports, under_sanitizer

from allreduce import LocalPipeline, arrays, testing
from allreduce.cli.mpirun import find_launcher
from allreduce.local import ends_of

pytestmark = NEEDS_SANITIZER

RANKS = 2
TIMEOUT_SECONDS = 30
ALL_RIGHT = "every result was right"
# Stamped and flagged, on both transports. Each ends in a short pack.
SMALL, LARGE = 1_001, 600_001

ON_BOTH_TRANSPORTS = [
    Exercise("allreduce", "oneshot", SMALL),
    Exercise("allreduce", "oneshot", LARGE),
    Exercise("allreduce", "twoshot", SMALL, "float16", "strided"),
    Exercise("allreduce", "twoshot", LARGE),
    Exercise("allreduce", "ring", LARGE, "bfloat16"),
    Exercise("broadcast", "oneshot", SMALL, "uint8"),
    Exercise("allgather", "oneshot", LARGE),
    Exercise("reduce_scatter", "oneshot", SMALL, memory="strided"),
]
EXERCISES = {
    "gpu": [
        *ON_BOTH_TRANSPORTS,
        Exercise("allreduce", "oneshot", 0),
        Exercise("allreduce", "twoshot", LARGE, memory="symmetric"),
        Exercise("allreduce", "ring", SMALL, memory="misaligned"),
        Exercise("allreduce", "oneshot", SMALL, wire="bf16"),
        Exercise("allreduce", "twoshot", SMALL, wire="q8_0"),
        Exercise("allreduce_many", "twoshot", SMALL),
        Exercise("broadcast", "ring", LARGE),
        Exercise("allgather", "ring", SMALL),
        Exercise("reduce_scatter", "ring", SMALL, "float16"),
        Exercise("allreduce", "mpi", LARGE),
        Exercise("allreduce", "mpi", SMALL, memory="strided", wire="q8_0"),
        Exercise("broadcast", "mpi", SMALL, memory="misaligned"),
        Exercise("allgather", "mpi", SMALL),
        Exercise("reduce_scatter", "mpi", SMALL),
    ],
    "gpu-mapped": ON_BOTH_TRANSPORTS,
    "gpu-engines": [Exercise("allreduce", path, LARGE) for path in ("twoshot", "ring")],
}


def fill_the_kernel_cache():
    for kind, exercises in EXERCISES.items():
        transport = "pinned" if kind in pinned.KINDS else "auto"
        with LocalPipeline(testing.devices(RANKS), transport=transport) as pipe:
            pinned.force_way(ends_of(pipe)[0].planner, kind == "gpu-engines")
            compile_ahead(pipe, exercises)


def make_every_call():
    for kind, exercises in EXERCISES.items():
        with open_pipe(kind, timeout=TIMEOUT_SECONDS) as pipe:
            wrong = [each for each in exercises if not comes_out_right(pipe, each)]
        assert not wrong, f"on {kind}: {wrong}"
    print(ALL_RIGHT, flush=True)


def read_one_element_too_many():
    import cupy

    with open_pipe("gpu", timeout=TIMEOUT_SECONDS) as pipe:
        short, out = cupy.empty(SMALL - 1, "float32"), cupy.empty(SMALL, "float32")
        claimed = arrays.Buffer(short.data.ptr, out.nbytes, pipe.device, short)
        pipe.allgather(arrays.CUPY.wrap(claimed, out.shape, "float32"), out)


def test_no_kernel_touches_memory_outside_its_allocations(tmp_path):
    fill_the_kernel_cache()
    launcher = find_launcher()
    command = [*launcher.command(RANKS), *under_sanitizer("memcheck", make_every_call)]
    outcome = run_with_our_imports(command, tmp_path, **launcher.environment())
    output = outcome.stdout + outcome.stderr
    assert outcome.returncode == 0, output
    assert output.count(ALL_RIGHT) == output.count("ERROR SUMMARY: 0 errors") == RANKS, output
    assert "falling back" not in output, "a transport went unchecked"


def test_an_array_that_is_longer_than_its_allocation_is_reported(tmp_path):
    outcome = run_with_our_imports(under_sanitizer("memcheck", read_one_element_too_many), tmp_path)
    output = outcome.stdout + outcome.stderr
    assert outcome.returncode != 0, output
    assert "Invalid __global__ read" in output
    assert "allreduce_kernel" in output
