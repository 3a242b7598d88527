"""Each collective gives what MPI's own gives, on seeded random cases.

Values are small integers, so that no order of a reduction rounds, and no integer overflows.
"""

import itertools
import math
import random

import numpy as np
import pytest
from support.paths import OURS, every_path, on_devices, run_on_path
from support.ranks import Case, world

ORDERED, ARITHMETIC = ("MIN", "MAX"), ("SUM", "PROD")
LOGICAL, BITWISE = ("LAND", "LOR", "LXOR"), ("BAND", "BOR", "BXOR")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The dtypes that MPI has, and the ops that its standard gives each.
MPI_OPS = {
    **dict.fromkeys(INTEGERS, ARITHMETIC + ORDERED + LOGICAL + BITWISE),
    **dict.fromkeys(("float32", "float64"), ARITHMETIC + ORDERED),
    **dict.fromkeys(("complex64", "complex128"), ARITHMETIC),
    "bool": LOGICAL,
}
REDUCTIONS = [(dtype, op) for dtype, ops in MPI_OPS.items() for op in ops]
# Each kind of call compiles a kernel there, so every path takes these, and the same cases.
GPU_REDUCTIONS = [("int16", "MIN"), ("complex64", "PROD")]

# The memory that an array takes, in its own sizes, and how to pick it from there.
VIEWS = [
    (1, lambda flat, shape: flat.reshape(shape)),
    (1, lambda flat, shape: flat.reshape(shape)[::-1]),
    (1, lambda flat, shape: flat.reshape(shape[::-1]).T),
    (2, lambda flat, shape: flat.reshape(2 * shape[0], *shape[1:])[1::2]),
    (2, lambda flat, shape: flat[1 : 1 + math.prod(shape)].reshape(shape)),  # Misaligned.
]


def mpi_constant(name):
    from mpi4py import MPI

    return getattr(MPI, name)


class Trial:
    """One random case. Each of its arrays has a contiguous twin, which is given to MPI."""

    def __init__(self, pipe, path, seed, dtype, op):
        self.pipe, self.path, self.op = pipe, path, mpi_constant(op)
        self._dtype, self._twins = np.dtype(dtype), []
        self._shared = shared = random.Random(seed)
        self._own = np.random.default_rng([seed, pipe.rank])
        self._row = shared.choice([(), (), (3,), (4,)])
        self._most_rows = shared.choice([3, 100, 100, 100, 20_000])
        self.root, self.count = shared.randrange(pipe.size), self._draw_count()
        self.pairs = np.array([[self._draw_count() for _ in self._ranks] for _ in self._ranks])
        self.counts = self.pairs[0].tolist()
        self.own_count = self.counts[pipe.rank]
        self._story = f"seed {seed}: {op} of {dtype}, rows of {self._row}, rank {pipe.rank}"

    def array(self, rows, only_on_root=False):
        """Return the same random values for MPI, and in a view that each rank draws for itself."""
        if only_on_root and self.pipe.rank != self.root:
            return None, None
        values = self._draw_values((rows, *self._row))
        room, pick = VIEWS[self._own.integers(len(VIEWS))]
        ours = Case(
            self.pipe,
            {self.pipe.rank: values},
            view=lambda flat: pick(flat, values.shape),
            length=room * values.size,
        )
        self._twins.append((values, ours))
        return values, ours.array

    def spec(self, values, counts):
        """Return mpi4py's buffer specification, whose counts are elements and not rows."""
        return None if values is None else [values, self.in_elements(counts)]

    def in_elements(self, counts):
        return [int(count) * math.prod(self._row) for count in counts]

    def check(self, name):
        """Compare all arrays, so that an input which was overwritten shows too."""
        self.pipe.synchronize()
        for number, (values, ours) in enumerate(self._twins):
            story = f"array {number} of {name}, {self._story}"
            np.testing.assert_array_equal(ours.result(), values, story, strict=True)

    @property
    def _ranks(self):
        return range(self.pipe.size)

    def _draw_count(self):
        return 0 if self._shared.random() < 0.2 else self._shared.randint(1, self._most_rows)

    def _draw_values(self, shape):
        low, high = {"b": (0, 2), "u": (0, 5)}.get(self._dtype.kind, (-4, 5))
        real, imaginary = self._own.integers(low, high, (2, *shape))
        return (real + 1j * imaginary if self._dtype.kind == "c" else real).astype(self._dtype)


def allreduce(trial, pipe):
    mpi_x, x = trial.array(trial.count)
    world().Allreduce(mpi_constant("IN_PLACE"), mpi_x, trial.op)
    pipe.allreduce(x, trial.op, path=trial.path)


def allreduce_out(trial, pipe):
    (mpi_x, x), (mpi_out, out) = trial.array(trial.count), trial.array(trial.count)
    world().Allreduce(mpi_x, mpi_out, trial.op)
    pipe.allreduce(x, trial.op, out=out, path=trial.path)


def reduce(trial, pipe):
    mpi_x, x = trial.array(trial.count)
    world().Reduce(mpi_x.copy(), mpi_x if pipe.rank == trial.root else None, trial.op, trial.root)
    pipe.reduce(x, trial.op, root=trial.root, path=trial.path)


def reduce_scatter_block(trial, pipe):
    (mpi_x, x), (mpi_out, out) = trial.array(pipe.size * trial.count), trial.array(trial.count)
    world().Reduce_scatter_block(mpi_x, mpi_out, trial.op)
    pipe.reduce_scatter(x, out, trial.op, path=trial.path)


def reduce_scatter(trial, pipe):
    (mpi_x, x), (mpi_out, out) = trial.array(sum(trial.counts)), trial.array(trial.own_count)
    world().Reduce_scatter(mpi_x, mpi_out, trial.in_elements(trial.counts), trial.op)
    pipe.reduce_scatter(x, out, trial.op, counts=trial.counts, path=trial.path)


def bcast(trial, pipe):
    mpi_x, x = trial.array(trial.count)
    world().Bcast(mpi_x, trial.root)
    pipe.broadcast(x, trial.root, path=trial.path)


def gather(trial, pipe):
    mpi_x, x = trial.array(trial.count)
    mpi_out, out = trial.array(pipe.size * trial.count, only_on_root=True)
    world().Gather(mpi_x, mpi_out, trial.root)
    pipe.gather(x, out, root=trial.root, path=trial.path)


def gatherv(trial, pipe):
    mpi_x, x = trial.array(trial.own_count)
    mpi_out, out = trial.array(sum(trial.counts), only_on_root=True)
    counts = None if out is None else trial.counts
    world().Gatherv(mpi_x, trial.spec(mpi_out, counts), trial.root)
    pipe.gather(x, out, root=trial.root, counts=counts, path=trial.path)


def scatter(trial, pipe):
    mpi_x, x = trial.array(pipe.size * trial.count, only_on_root=True)
    mpi_out, out = trial.array(trial.count)
    world().Scatter(mpi_x, mpi_out, trial.root)
    pipe.scatter(x, out, root=trial.root, path=trial.path)


def scatterv(trial, pipe):
    mpi_x, x = trial.array(sum(trial.counts), only_on_root=True)
    mpi_out, out = trial.array(trial.own_count)
    counts = None if x is None else trial.counts
    world().Scatterv(trial.spec(mpi_x, counts), mpi_out, trial.root)
    pipe.scatter(x, out, root=trial.root, counts=counts, path=trial.path)


def allgather(trial, pipe):
    (mpi_x, x), (mpi_out, out) = trial.array(trial.count), trial.array(pipe.size * trial.count)
    world().Allgather(mpi_x, mpi_out)
    pipe.allgather(x, out, path=trial.path)


def allgatherv(trial, pipe):
    (mpi_x, x), (mpi_out, out) = trial.array(trial.own_count), trial.array(sum(trial.counts))
    world().Allgatherv(mpi_x, trial.spec(mpi_out, trial.counts))
    pipe.allgather(x, out, counts=trial.counts, path=trial.path)


def alltoall(trial, pipe):
    rows = pipe.size * trial.count
    (mpi_x, x), (mpi_out, out) = trial.array(rows), trial.array(rows)
    world().Alltoall(mpi_x, mpi_out)
    pipe.alltoall(x, out, path=trial.path)


def alltoallv(trial, pipe):
    sent, received = trial.pairs[pipe.rank], trial.pairs[:, pipe.rank]
    (mpi_x, x), (mpi_out, out) = trial.array(sent.sum()), trial.array(received.sum())
    world().Alltoallv(trial.spec(mpi_x, sent), trial.spec(mpi_out, received))
    pipe.alltoall(x, out, send_counts=sent, recv_counts=received, path=trial.path)


REDUCERS = [allreduce, allreduce_out, reduce, reduce_scatter_block, reduce_scatter]
MOVERS = [bcast, gather, gatherv, scatter, scatterv, allgather, allgatherv, alltoall, alltoallv]


def draw_cases(pipe, path):
    """Return each case's collective, reduction and seed. The CPU takes every reduction once."""
    if pipe.device == "cpu":
        generator = random.Random(f"{path} {pipe.size}")
        dealt = generator.sample(REDUCTIONS, len(REDUCTIONS))
        cases = [*zip(itertools.cycle(REDUCERS), dealt)]
        cases += zip(itertools.cycle(MOVERS), 4 * [(dtype, "NO_OP") for dtype in MPI_OPS])
    else:
        generator = random.Random(pipe.size)
        cases = [*itertools.product(REDUCERS + 2 * MOVERS, GPU_REDUCTIONS)]
    return [(*case, generator.getrandbits(32)) for case in cases]


def compare_arrays(pipe, path):
    for collective, reduction, seed in draw_cases(pipe, path):
        trial = Trial(pipe, path, seed, *reduction)
        collective(trial, pipe)
        trial.check(collective.__name__)


@every_path
@pytest.mark.parametrize("ranks", [2, 3])
def test_arrays(job, device, path, ranks):
    run_on_path(job(ranks), compare_arrays, device, path)


# mpi4py applies Python's operators to scalars. Its LAND and LOR are logical only on bools.
SCALAR_OPS = {
    int: ARITHMETIC + ORDERED + BITWISE,
    float: ARITHMETIC + ORDERED,
    complex: ARITHMETIC,
    bool: ("SUM", *LOGICAL),
    np.int16: ARITHMETIC + ORDERED + BITWISE,
    np.float32: ARITHMETIC + ORDERED,
    np.complex64: ARITHMETIC,
}


def compare_scalars(pipe, path):
    generator = random.Random(pipe.rank)
    for kind, ops in SCALAR_OPS.items():
        for name in 3 * ops:
            number = generator.randint(-2, 2)
            if np.dtype(kind).kind == "c":
                number += 1j * generator.randint(-2, 2)
            value, op = kind(number), mpi_constant(name)
            expected, result = world().allreduce(value, op), pipe.allreduce(value, op, path=path)
            assert (result, type(result)) == (expected, type(expected)), f"{name} of {value!r}"


@on_devices("auto", *OURS, "mpi")
@pytest.mark.parametrize("ranks", [2, 3])
def test_scalars(job, device, path, ranks):
    run_on_path(job(ranks), compare_scalars, device, path)
