"""`allreduce_rmsnorm`: the sum and the residual are exact, and the norm alike on every rank."""

import hashlib

import numpy as np
import pytest
from support import reference
from support.graphs import Copies
from support.op_arrays import BF16, F16, F32, place
from support.op_bounds import assert_same, assert_within
from support.op_harness import PyTorch, library_on, noting
from support.paths import every_path_and_transport, run_on_path
from support.ranks import (
    capture,
    catch,
    channel_states,
    download,
    kept_pipe,
    new_stream,
    offset_in_state,
    open_pipe,
    upload,
)
from support.seeds import next_seed

from allreduce import LocalPipeline, MismatchError

EPS = 0.01


class Norm:
    """One call's data. The inputs are small whole numbers, whose sum no path rounds."""

    def __init__(self, ranks, shape, dtypes=(BF16,) * 3, seed=None):
        generator = np.random.default_rng(next_seed() if seed is None else seed)
        x, residual, weight = (dtype and reference.numpy_dtype(dtype) for dtype in dtypes)
        self.inputs = [np.array(each) for each in generator.integers(-9, 9, (ranks, *shape))]
        self.inputs = [each.astype(x) for each in self.inputs]
        # Rows differ in size, so that one with another's squares shows.
        sizes = 2.0 ** generator.integers(0, 7, (*shape[:-1], 1))
        self.residual = (generator.standard_normal(shape) * sizes).astype(residual)
        self.weight = weight and generator.standard_normal(shape[-1:]).astype(weight)

    def arrays(self, rank, library, view="plain"):
        given = self.inputs[rank], self.residual, self.weight
        self._originals = [each if each is None else place(each, view) for each in given]
        self._copies = Copies(library, self._originals)
        return self._copies.arrays

    def check(self):
        """Return the bytes of the results. Nothing else may have changed."""
        memories = self._copies.contents()
        results = []
        for memory, original in zip(memories, self._originals[:2], strict=False):
            start = original.ctypes.data - original.base.ctypes.data
            array = np.ndarray(original.shape, original.dtype, memory, start, original.strides)
            results.append(array.copy())
            array[...] = original
        for memory, original in zip(memories, self._originals, strict=False):
            assert memory.tobytes() == original.base.tobytes(), "something else was written"
        self.check_results(*results)
        return b"".join(each.tobytes() for each in results)

    def check_results(self, x, residual):
        total = reference.reduce_in_order(self.inputs, "sum").astype(np.float32)
        assert_same(residual, (self.residual.astype(np.float32) + total).astype(residual.dtype))
        if x.size:
            wide = residual.astype(np.float64)
            exact = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + EPS)
            exact *= 1 if self.weight is None else self.weight.astype(np.float64)
            assert_within(x, exact, 32 * 2.0**-24 * np.abs(exact))


def check_calls(pipe, path, calls, library=None):
    """Rank 1 takes the views, so that it may use another kernel than its peers."""
    digest = hashlib.sha256()
    for shape, dtypes, view in calls:
        with noting(f"{dtypes}{list(shape)}, {view}"):
            norm = Norm(pipe.size, shape, dtypes)
            own = library or library_on("cpu" if pipe.device == "cpu" else "gpu")
            x, residual, weight = norm.arrays(pipe.rank, own, view if pipe.rank == 1 else "plain")
            assert pipe.allreduce_rmsnorm(x, residual, weight, EPS, path=path) is x
            pipe.synchronize()
            digest.update(norm.check())
    return digest.hexdigest()


SAME = (BF16,) * 3
FEW = [((2, 4096), SAME, "plain"), ((3, 50), SAME, "plain"), ((0, 256), SAME, "plain")]
MANY = [
    *(((rows, 4096), SAME, "plain") for rows in (1, 3, 16, 17, 150)),
    *(((2, columns), SAME, "plain") for columns in (0, 1, 8, 256, 264, 768, 11008, 70_001)),
    *(((5, 4096), SAME, view) for view in ("unaligned", "pitched", "transposed", "reversed")),
    ((16384,), (F32, F32, None), "plain"),
    ((2, 3, 1024), (F16, F32, F32), "stepped"),
    ((7, 384), (F32, BF16, F16), "plain"),
]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_shapes_types_and_views(job, device, ranks):
    run_on_path(job(ranks), check_calls, device, "auto", MANY)


@every_path_and_transport
def test_every_path(job, device, path):
    run_on_path(job(3), check_calls, device, path, FEW)


def check_tensors(pipe, path):
    return check_calls(pipe, path, FEW, PyTorch("cpu" if pipe.device == "cpu" else "cuda"))


def test_pytorch_tensors(job, device, with_torch):
    run_on_path(job(2), check_tensors, device, "auto")


def test_a_local_pipeline(device):
    with LocalPipeline(["cpu" if device == "cpu" else 0] * 3) as pipe:
        for shape in ((2, 4096), (3, 50)):
            norms = [Norm(3, shape, seed=0) for _ in range(3)]
            arrays = [norm.arrays(rank, library_on(device)) for rank, norm in enumerate(norms)]
            pipe.allreduce_rmsnorm(*zip(*arrays, strict=True), EPS)
            pipe.synchronize()
            assert len({norm.check() for norm in norms}) == 1


def replay_back_to_back(first_stamp):
    """Calls of changing sizes follow each other unawaited, between plain ones."""
    with open_pipe("gpu") as pipe, new_stream() as stream:
        pipe.allreduce(spare := upload(pipe, np.zeros(3000, np.float32)))
        offset = offset_in_state("tickets")
        channel_states(pipe)[0, offset : offset + 8].view(np.uint64).fill(first_stamp * 256)
        norms = [Norm(pipe.size, (rows, 4096)) for rows in (1, 16, 2, 5, 1, 8) * 4]
        calls = [norm.arrays(pipe.rank, library_on("gpu")) for norm in norms]

        def work():
            for index, arrays in enumerate(calls):
                pipe.allreduce_rmsnorm(*arrays, EPS)
                if index % 3 == 0:
                    pipe.allreduce(spare)

        capture(stream, work).launch(stream)
        pipe.synchronize()
        return [norm.check() for norm in norms]


@pytest.mark.gpu
@pytest.mark.parametrize("first_stamp", [0, (1 << 32) - 10])
@pytest.mark.parametrize("ranks", [2, 4])
def test_graphs_and_stamps_that_wrap(job, ranks, first_stamp):
    first, *others = job(ranks).run(replay_back_to_back, first_stamp)
    assert all(other == first for other in others)


def differ(device, columns):
    pipe = open_pipe(device)
    shape = (1, 2 * columns) if pipe.rank else (2, columns)
    x, residual = (upload(pipe, np.ones(shape, np.float32)) for _ in range(2))

    def call():
        pipe.allreduce_rmsnorm(x, residual, None)
        pipe.synchronize()

    error, _ = catch(MismatchError, call)
    assert (download(x) == 1).all()
    assert (download(residual) == 1).all()
    pipe.close()
    return str(error)


@pytest.mark.parametrize("columns", [50, 2048])
def test_rows_that_differ_are_a_mismatch_and_nothing_is_written(job, device, columns):
    for message in job(2).run(differ, device, columns):
        assert f"in rows of {columns}" in message
        assert f"in rows of {2 * columns}" in message


def pass_bad_arguments(device):
    pipe = kept_pipe(device)

    def ones(*shape, dtype=np.float32):
        return upload(pipe, np.ones(shape, dtype))

    x, residual, weight = ones(2, 8), ones(2, 8), ones(8)
    for kind, arguments, cause in (
        (ValueError, (x, ones(8), weight), "residual must have the shape [2, 8]"),
        (ValueError, (x, residual, ones(2, 8)), "weight must have the shape [8]"),
        (ValueError, (ones(), ones(), None), "[..., columns]"),
        (ValueError, (x, x, weight), "x and residual share memory"),
        (ValueError, (x, residual, residual[0]), "residual and weight share memory"),
        (ValueError, (x, residual, weight, -1), "eps must be finite"),
        (TypeError, (x, residual, weight, "1e-6"), "eps must be a number"),
        (TypeError, (ones(2, 8, dtype=np.int32), residual, weight), "x must be one of"),
        (TypeError, (x, None, weight), "NoneType"),
    ):
        assert cause in str(catch(kind, pipe.allreduce_rmsnorm, *arguments)[0])
    pipe.allreduce_rmsnorm(x, residual, weight)
    return download(residual).tolist()


def test_bad_arguments_do_no_harm(job, device):
    assert job(2).run(pass_bad_arguments, device) == [[[3] * 8] * 2] * 2
