"""The GPU kernels under compute-sanitizer's memcheck, which sees a read that guards cannot.

It may run a process's kernels one at a time, so each rank is a process with its own sanitizer.
They take turns on a shared GPU, at milliseconds a step, and so the calls are few.
"""

from support.exercises import EXERCISES, SMALL, comes_out_right, fill_the_kernel_cache
from support.ranks import open_pipe
from support.sanitizer import NEEDS_SANITIZER, run_with_our_imports, under_sanitizer

from allreduce import arrays
from allreduce.launcher.mpirun import find_launcher

pytestmark = NEEDS_SANITIZER

RANKS = 2
TIMEOUT_SECONDS = 30
ALL_RIGHT = "every result was right"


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
    fill_the_kernel_cache(RANKS)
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
