"""The ops' kernels under compute-sanitizer, which sees reads and races that guards cannot."""

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds
from support import kernels
from support.graph_patterns import FUSED
from support.graphs import Copies, build
from support.op_cases import CASES
from support.op_harness import Call, CuPy
from support.op_plans import planned_kernels
from support.sanitizer import NEEDS_SANITIZER, run_with_our_imports, under_sanitizer

from allreduce import ops
from allreduce.devices import compiler

pytestmark = NEEDS_SANITIZER

PARTS = 8
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}


class Unguarded(CuPy):
    """An array ends where its allocation does."""

    def view(self, memory, array):
        end = byte_bounds(array)[1] - array.base.ctypes.data
        return super().view(memory[: max(1, end)].copy(), array)


@pytest.fixture(scope="module")
def compiled():
    from allreduce.devices.cuda import Gpu

    architecture = Gpu(0).architecture
    kernels.compile_all(planned_kernels(architecture), architecture, compiler.op_cubin)


def call_cases(part):
    import cupy

    cases = CASES[int(part) :: PARTS]
    for case in cases:
        Call(Unguarded(), case.op, *case.arguments()).launch()
        cupy.cuda.Device().synchronize()
    print(f"called {len(cases)}")


def call_patterns():
    import cupy

    for pattern in FUSED:
        copies = Copies(Unguarded(), build(pattern.recipes))
        ops.compile(pattern.function)(*copies.arrays)
        cupy.cuda.Device().synchronize()
    print(f"called {len(FUSED)}")


def assert_clean(tool, folder, calls, function, *arguments):
    outcome = run_with_our_imports(under_sanitizer(tool, function, *arguments), folder)
    output = outcome.stdout + outcome.stderr
    assert outcome.returncode == 0, output
    assert CLEAN[tool] in output
    assert f"called {calls}" in output


def read_one_element_too_many():
    import cupy

    short = cupy.zeros(1000, np.float32)
    ops.exp(cupy.ndarray(1001, short.dtype, short.data))
    cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("tool", CLEAN)
def test_the_sanitizer_finds_nothing(compiled, tmp_path, tool, part):
    assert_clean(tool, tmp_path, len(CASES[part::PARTS]), call_cases, part)


@pytest.mark.parametrize("tool", CLEAN)
def test_nor_in_fused_kernels(tmp_path, tool):
    assert_clean(tool, tmp_path, len(FUSED), call_patterns)


def test_an_array_that_is_longer_than_its_allocation_is_reported(tmp_path):
    outcome = run_with_our_imports(under_sanitizer("memcheck", read_one_element_too_many), tmp_path)
    assert "Invalid __global__ read" in outcome.stdout + outcome.stderr
