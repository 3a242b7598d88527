"""On one node a warm call of the nccl path never blocks the host, and keeps its promises."""

import functools
import time
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.paths import skip_without_nccl
from support.ranks import Case, catch, download, open_pipe, sleeping_barrier, upload

from allreduce import MismatchError
from allreduce.backends.select import Algorithm, Band
from allreduce.comm.communicator import Communicator

pytestmark = pytest.mark.gpu

COLUMNS = 1024
# In rows of float32. The larger takes more than one turn through the scratch buffer.
sizes = pytest.mark.parametrize("rows", [4, 10 * 1024], ids=["16KiB", "40MiB"])
collectives = pytest.mark.parametrize("collective", ["sum", "avg", "broadcast", "rmsnorm"])


class Call:
    """A call on new arrays. Their values are small whole numbers, whose sum is exact."""

    def __init__(self, pipe, collective, rows, is_strided=False, seed=0):
        shape, generator = (pipe.size, rows, COLUMNS), np.random.default_rng(seed)
        self.inputs = list(generator.integers(1, 9, shape, np.int8).astype(np.float32))
        strided = {"view": lambda x: x[::2].reshape(rows, COLUMNS), "length": 2 * rows * COLUMNS}
        self.x = Case(pipe, self.inputs, **(strided if is_strided else {}))
        self._collective = collective
        if collective == "broadcast":
            self.make = functools.partial(pipe.broadcast, self.x.array, 1)
        elif collective == "rmsnorm":
            self._residual = upload(pipe, np.ones((rows, COLUMNS), np.float32))
            self.make = functools.partial(
                pipe.allreduce_rmsnorm, self.x.array, self._residual, None
            )
        else:
            self.make = functools.partial(pipe.allreduce, self.x.array, collective)

    def check(self):
        if self._collective == "broadcast":
            assert np.array_equal(self.x.result(), self.inputs[1])
        elif self._collective == "rmsnorm":
            total = sum(self.inputs) + 1
            assert np.array_equal(download(self._residual), total)
            norm = total / np.sqrt(np.mean(total**2, axis=1, keepdims=True))
            assert np.allclose(self.x.result(), norm, rtol=1e-4)
        else:
            reference.assert_reduced(self.x.result(), self.inputs, self._collective)

    def assert_untouched(self):
        self.x.assert_untouched()
        assert self._collective != "rmsnorm" or (download(self._residual) == 1).all()


def warm_up(pipe, *arguments):
    for _ in range(2):  # The first may connect NCCL, which waits for all ranks.
        Call(pipe, *arguments).make()
        pipe.synchronize()


def call_before_the_peer(collective, rows, strided_rank):
    with open_pipe("gpu", path="nccl", timeout=20) as pipe:
        arguments = collective, rows, pipe.rank == strided_rank
        warm_up(pipe, *arguments)
        call = Call(pipe, *arguments, seed=1)
        pipe.barrier()
        if pipe.rank == 0:
            call.make()  # If this waited for the peer, it would time out.
        sleeping_barrier()
        if pipe.rank == 1:
            time.sleep(1)
            call.make()
        pipe.synchronize()
        call.check()


@sizes
@collectives
@pytest.mark.parametrize("strided_rank", [None, 0, 1])
def test_a_call_returns_before_a_late_peer_has_made_its_own(job, collective, rows, strided_rank):
    skip_without_nccl(job(2), "nccl")
    job(2).run(call_before_the_peer, collective, rows, strided_rank)


def disagree(collective, rows, difference):
    other = "max" if collective == "sum" else "sum"
    variants = [
        (collective, rows),
        (collective, rows + 1) if difference == "size" else (other, rows),
    ]
    with open_pipe("gpu", path="nccl", timeout=20) as pipe:
        for variant in variants:
            warm_up(pipe, *variant)
        call = Call(pipe, *variants[pipe.rank])
        pipe.barrier()
        sleeping_barrier()  # No rank may still be in that call when the fault comes.
        catch(MismatchError, lambda: (call.make(), pipe.synchronize()))
    call.assert_untouched()


@sizes
@collectives
@pytest.mark.parametrize("difference", ["size", "kind"])
def test_a_mismatch_of_warm_calls_changes_no_array(job, collective, rows, difference):
    skip_without_nccl(job(2), "nccl")
    job(2).run(disagree, collective, rows, difference)


def sum_by_auto(rows, other_path):
    """Return whether this rank's host compared a warm call. `auto` is tuned to choose NCCL."""
    with open_pipe("gpu", timeout=20) as pipe:
        comm = Communicator.of(pipe)
        comm.planner.retune({("peer", "float32"): [Band(0, (Algorithm("nccl"),))]})
        path = other_path if pipe.rank else None
        for seed in range(3):
            call = Call(pipe, "sum", rows, seed=seed)
            assert pipe.explain(call.x.array, path=path).path == "nccl"
            compare = comm.executor._compare_on_host
            with mock.patch.object(comm.executor, "_compare_on_host", wraps=compare) as spy:
                call.make(path=path)
            pipe.synchronize()
            call.check()
        return spy.called


@sizes
@pytest.mark.parametrize("other_path", ["auto", "nccl"])
def test_only_autos_large_calls_wait_for_the_hosts(job, rows, other_path):
    skip_without_nccl(job(2), "nccl")
    is_large = rows > 4
    assert job(2).run(sum_by_auto, rows, other_path) == [
        is_large,
        is_large and other_path == "auto",
    ]


def repeat_a_rounded_sum(collective):
    with open_pipe("gpu", path="nccl", timeout=20) as pipe:
        own = reference.random_inputs(pipe.rank, 1, (3 * 5001,), "float16")[0]
        results = set()
        for _ in range(3):
            x, out = upload(pipe, own), upload(pipe, own[:5001])
            result = pipe.allreduce(x) if collective == "allreduce" else pipe.reduce_scatter(x, out)
            pipe.synchronize()
            results.add(download(result).tobytes())
        return len(results)


@pytest.mark.parametrize("collective", ["allreduce", "reduce_scatter"])
def test_the_call_that_connects_has_the_bits_of_the_next(job, collective):
    skip_without_nccl(job(3), "nccl")
    assert job(3).run(repeat_a_rounded_sum, collective) == [1, 1, 1]
