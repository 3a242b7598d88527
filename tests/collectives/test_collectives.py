"""broadcast, allgather and reduce_scatter."""

import numpy as np
import pytest
from support.collective_checks import allgather_sizes, broadcast_sizes, reduce_scatter_sizes
from support.marks import slow_except
from support.paths import (
    every_path_and_transport,
    on_devices,
    on_pinned,
    require_torch,
    run_on_path,
)
from support.ranks import Case, catch, download, kept_pipe, open_pipe, upload

from allreduce import MismatchError

every_collective = pytest.mark.parametrize(
    "collective", [broadcast_sizes, allgather_sizes, reduce_scatter_sizes]
)


@every_path_and_transport
@every_collective
@pytest.mark.parametrize(("ranks", "dtype"), [(2, "float32"), (3, "bfloat16")])
def test_sizes_and_strides(job, device, path, collective, ranks, dtype):
    run_on_path(job(ranks), collective, device, path, dtype)


@on_devices("auto", "ring")
@every_collective
@pytest.mark.parametrize(
    ("ranks", "dtype"), slow_except([(1, "float16"), (4, "int64"), (8, "uint8")], 1, 4)
)
def test_other_rank_counts_and_dtypes(job, device, path, collective, ranks, dtype):
    run_on_path(job(ranks), collective, device, path, dtype)


def work_in_place(pipe, path):
    for count in (5, 200_000):
        own = slice(pipe.rank * count, (pipe.rank + 1) * count)
        layout = {"view": lambda flat: flat[::-2], "length": 2 * count * pipe.size}
        whole = Case.random(pipe, count * pipe.size, "int32", **(layout if pipe.rank else {}))
        pipe.reduce_scatter(whole.array, whole.array[own], path=path)
        pipe.allgather(whole.array[own], whole.array, path=path)
        pipe.synchronize()
        whole.check()


@every_path_and_transport
def test_the_part_may_lie_in_the_whole(job, device, path):
    run_on_path(job(3), work_in_place, device, path)


def broadcast_without_pause(pipe, path):
    arrays = [upload(pipe, np.full(30, (pipe.rank + 1) * index, np.int32)) for index in range(300)]
    for index, array in enumerate(arrays):
        pipe.broadcast(array, path=path) if index % 7 else pipe.allreduce(array, path=path)
    pipe.synchronize()
    return [np.unique(download(array)).tolist() for array in arrays]


@on_devices("oneshot", "ring")
def test_a_root_never_overruns_its_readers(job, device, path):
    expected = [[index if index % 7 else 6 * index] for index in range(300)]
    assert run_on_path(job(3), broadcast_without_pause, device, path) == expected


def send_what_cannot_be_written():
    pipe = kept_pipe("cpu")
    constant = np.broadcast_to(np.float32(pipe.rank + 1), 4)
    gathered = pipe.allgather(constant, np.empty(8, np.float32))
    summed = pipe.reduce_scatter(constant, np.empty(2, np.float32))
    broadcast = pipe.broadcast(constant if pipe.rank else np.empty(4, np.float32), root=1)
    return gathered.tolist(), summed.tolist(), broadcast.tolist()


def test_inputs_may_be_read_only(job):
    expected = ([1] * 4 + [2] * 4, [3, 3], [2] * 4)
    assert job(2).run(send_what_cannot_be_written) == [expected] * 2


def gather_tensors(device):
    pipe = kept_pipe(device)
    part = upload(pipe, np.full(3, pipe.rank, np.int64), "torch")
    whole = pipe.allgather(part, upload(pipe, np.zeros((2, 3), np.int64), "torch"))
    pipe.synchronize()
    return whole.tolist()


def test_pytorch_tensors(job, device):
    require_torch(device)
    assert job(2).run(gather_tensors, device) == [[[0, 0, 0], [1, 1, 1]]] * 2


def pass_bad_arguments(device):
    pipe = kept_pipe(device)
    part, whole, wide = Case.random(pipe, 4), Case.random(pipe, 8), Case.random(pipe, 8, "int32")
    x, out = part.array, whole.array
    bad_calls = [
        (ValueError, "from 0 to 1, not 2", pipe.broadcast, x, 2),
        (ValueError, "from 0 to 1, not -1", pipe.broadcast, x, -1),
        (TypeError, "not True", pipe.broadcast, x, True),
        (TypeError, "not 1.0", pipe.broadcast, x, 1.0),
        (ValueError, "out must have 2 x 4 elements", pipe.allgather, x, out[:7]),
        (ValueError, "x must have 2 x 3 elements", pipe.reduce_scatter, out, x[:3]),
        (TypeError, "x is float32, but out is int32", pipe.allgather, x, wide.array),
        (TypeError, "not NoneType", pipe.allgather, x, None),
        (ValueError, "share memory", pipe.allgather, out[::2], out),
        (ValueError, "share memory", pipe.reduce_scatter, out, out[4 * pipe.rank :][:4][::-1]),
        (ValueError, "share memory", pipe.allgather, out[1:5], out),
        (TypeError, "floating-point", pipe.reduce_scatter, wide.array, wide.array[:4], "avg"),
    ]
    if device == "gpu":
        bad_calls.append((ValueError, "one device", pipe.allgather, x, np.zeros(8, np.float32)))
    for kind, cause, *call in bad_calls:
        assert cause in str(catch(kind, *call)[0])
    for case in (part, whole, wide):
        case.assert_untouched()
    part.reduce()


def test_bad_arguments_are_rejected(job, device):
    job(2).run(pass_bad_arguments, device)


def disagree(device, path):
    messages = []
    for difference in ("root", "collective"):
        with open_pipe(device, path=path) as pipe:
            part, whole = Case.random(pipe, 1000), Case.random(pipe, 2000)

            def call(pipe=pipe, x=part.array, out=whole.array, difference=difference):
                if difference == "root":
                    pipe.broadcast(x, 1 - pipe.rank)
                else:
                    pipe.allgather(x, out) if pipe.rank else pipe.reduce_scatter(out, x)
                pipe.synchronize()

            messages.append(str(catch(MismatchError, call)[0]))
        part.assert_untouched()
        whole.assert_untouched()
    return messages


@pytest.mark.parametrize(
    ("device", "path"), on_devices("auto", "ring", "mpi").args[1] + on_pinned("auto").args[1]
)
def test_ranks_that_disagree(job, device, path):
    for root, collective in job(2).run(disagree, device, path):
        assert "rank 0: broadcast float32[1000] from rank 1" in root
        assert "rank 0: reduce_scatter sum float32[1000] a rank" in collective
        assert "rank 1: allgather float32[1000] a rank" in collective
