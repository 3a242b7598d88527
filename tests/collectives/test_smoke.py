"""The core of `make test-gpu`: every kernel, path and transport once. Other files mark the rest."""

from unittest import mock

import numpy as np
import pytest
from support import kernels
from support.exercises import (
    EXERCISES,
    LARGE,
    SMALL,
    Exercise,
    comes_out_right,
    fill_the_kernel_cache,
)
from support.groups import open_grouped
from support.op_cases import CASES
from support.op_harness import CuPy, check_call, expect_of_gpu
from support.op_plans import classes_and_formats, covering, plan_of
from support.paths import skip_without_nccl
from support.ranks import Case, download, open_pipe, upload

from allreduce import LocalPipeline, testing
from allreduce.devices import compiler
from allreduce.ops.plan import OpLaunch

pytestmark = [pytest.mark.gpu, pytest.mark.smoke]

RANKS = 3
COLLECTIVES = (
    "allreduce",
    "allreduce_many",
    "broadcast",
    "allgather",
    "reduce_scatter",
    "reduce",
    "alltoall",
)
THROUGH_NCCL = [
    *(Exercise(collective, "nccl", LARGE) for collective in COLLECTIVES),
    Exercise("allreduce", "nccl", SMALL, wire="q8_0"),
]
ON_TWO_ISLANDS = [
    Exercise("allreduce", "hierarchical", count, "bfloat16") for count in (SMALL, LARGE)
]


def normalise(pipe, rows):
    """Few rows are one kernel with their sum, and many are not."""
    x, residual = (upload(pipe, np.ones((rows, 1024), np.float32)) for _ in range(2))
    pipe.allreduce_rmsnorm(x, residual, None, 0.0)
    pipe.synchronize()
    assert (download(residual) == RANKS + 1).all()
    np.testing.assert_allclose(download(x), 1, 1e-6)


def make_every_call():
    """Return the transports that were taken, and the kernels that were launched."""
    from mpi4py import MPI

    transports = set()
    with mock.patch.object(compiler, "cubin", wraps=compiler.cubin) as cubin:
        for kind, exercises in EXERCISES.items():
            with open_pipe(kind) as pipe:
                assert [each for each in exercises if not comes_out_right(pipe, each)] == []
                transports.add(pipe.explain(upload(pipe, np.ones(1))).transport)
        with open_pipe("gpu") as pipe:
            assert [each for each in THROUGH_NCCL if not comes_out_right(pipe, each)] == []
            for dtype in ("float32", "bfloat16"):
                Case.random(pipe, SMALL, dtype).reduce("avg", "nccl")
            for rows in (2, 2000):
                normalise(pipe, rows)
        with open_grouped("gpu", "AAB") as pipe:
            assert [each for each in ON_TWO_ISLANDS if not comes_out_right(pipe, each)] == []
        with open_pipe("gpu", MPI.COMM_SELF) as pipe:
            assert comes_out_right(pipe, Exercise("allgather", "auto", SMALL))
    return transports, {call.args[0].kernel for call in cubin.call_args_list}


def test_every_collective_kernel_path_and_transport(job):
    fill_the_kernel_cache(RANKS)
    skip_without_nccl(job(RANKS), "nccl")
    for transports, used in job(RANKS).run(make_every_call):
        assert transports == {"peer", "pinned"}
        assert used == {*kernels.NAMES, "rmsnorm"} - {"ping"}  # Only the benchmarks run that one.


def test_the_same_calls_in_one_process():
    with LocalPipeline(testing.devices(RANKS), transport="peer", timeout=60) as pipe:
        assert [each for each in EXERCISES["gpu"] if not comes_out_right(pipe, each)] == []


def test_every_op_kernel_class_and_block_format():
    from allreduce.devices.cuda import Gpu

    architecture = Gpu(0).architecture

    def kernels_of(case):
        steps = plan_of(case, architecture).steps
        return {step.kernel for step in steps if isinstance(step, OpLaunch)}

    cases = covering(
        CASES, lambda case: {case.op}.union(*map(classes_and_formats, kernels_of(case)))
    )
    kernels.compile_all(set().union(*map(kernels_of, cases)), architecture, compiler.op_cubin)
    for case in cases:
        args, kwargs = case.arguments()
        expectation = expect_of_gpu(case.op, args, kwargs)
        check_call(CuPy(), case.op, args, kwargs, expectation, ("plain",))
