"""Stream order and CUDA graphs."""

import time
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.faults import set_timeout, warm_pipe
from support.job import Job
from support.paths import NO_NCCL, OURS, require_torch, run_on_path, skip_without_nccl
from support.ranks import (
    Case,
    assign,
    can_run,
    capture,
    catch,
    download,
    kept_pipe,
    new_stream,
    open_pipe,
    sleeping_barrier,
    upload,
    world,
)
from support.seeds import next_seed

from allreduce import AllreduceError, MismatchError, PeerTimeoutError
from allreduce.backends.nccl_link import NcclLink
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator

pytestmark = pytest.mark.gpu


def replay_graph(pipe, path, counts):
    arrays = [upload(pipe, np.zeros(count, np.float32)) for count in counts]
    stream = new_stream()
    graph = capture(stream, lambda: [pipe.allreduce(array, path=path) for array in arrays])
    with stream:
        for replay in range(100):
            inputs = [
                reference.random_inputs(next_seed(), pipe.size, 97, "float32") for _ in counts
            ]
            for array, each in zip(arrays, inputs, strict=True):
                assign(array, np.resize(each[pipe.rank], array.size))
            graph.launch()
            if replay % 3 == 0:
                Case.random(pipe, 1000).reduce(path=path)
            pipe.synchronize()
            for array, each in zip(arrays, inputs, strict=True):
                tail = slice(-(array.size % 97 + 97), None)
                own = [np.resize(values, array.size)[tail] for values in each]
                reference.assert_reduced(download(array[tail]), own, path=path)


@pytest.mark.parametrize("counts", [[4096], [100, 600_000, 200_001]], ids=["one", "three"])
@pytest.mark.parametrize("path", ["auto", *OURS, "nccl"])
def test_graph_replays_with_eager_calls_between(job, path, counts):
    run_on_path(job(3), replay_graph, "gpu", path, counts)


@pytest.mark.parametrize("device", ["gpu-mapped", "gpu-engines"])
@pytest.mark.parametrize("path", OURS)
def test_graph_replays_on_the_pinned_transport(job, device, path):
    run_on_path(job(3), replay_graph, device, path, [100, 3_000_001])


def capture_every_collective(pipe, path):
    early, late, listed, broadcast = (Case.random(pipe, 300_000, "int32") for _ in range(4))
    whole, stream = Case.random(pipe, 3000, "int32"), new_stream()
    own = whole.array[1000 * pipe.rank :][:1000]

    def work():
        handle = pipe.allreduce_async(early.array, path=path)
        pipe.allreduce(late.array, path=path)  # On another stream, so only we order the two.
        pipe.allreduce_many([listed.array[:7], listed.array[7:]], path=path)
        pipe.broadcast(broadcast.array, 1, path=path)
        pipe.reduce_scatter(whole.array, own, path=path)
        pipe.allgather(own, whole.array, path=path)
        handle.wait()

    capture(stream, work).launch(stream)
    pipe.synchronize()
    assert broadcast.result().tobytes() == broadcast.inputs[1].tobytes()
    return [case.check() for case in (early, late, listed, whole)]


@pytest.mark.parametrize(
    ("device", "path"), [("gpu", "auto"), ("gpu", "nccl"), ("gpu-engines", "auto")]
)
@pytest.mark.smoke
def test_every_collective_can_be_captured(job, device, path):
    run_on_path(job(3), capture_every_collective, device, path)


def capture_first_use(path):
    if not can_run(kept_pipe("gpu"), path):
        return NO_NCCL
    with open_pipe("gpu") as pipe:
        case, stream = Case.random(pipe, 5000, "float16"), new_stream()
        graph = capture(stream, lambda: pipe.allreduce(case.array, "avg", path=path))
        case.assert_untouched()
        graph.launch(stream)
        pipe.synchronize()
        del graph
        return case.check("avg", path)


@pytest.mark.parametrize("path", ["auto", "nccl"])
def test_a_kernel_or_nccl_may_be_first_used_in_a_capture(job, path):
    digests = set(job(2).run(capture_first_use, path))
    if digests == {NO_NCCL}:
        pytest.skip(NO_NCCL)
    assert len(digests) == 1


def capture_at_different_moments():
    pipe = kept_pipe("gpu")
    case, stream = Case.random(pipe, 5000), new_stream()
    for moment in range(pipe.size):
        if moment == pipe.rank:
            graph = capture(stream, lambda: pipe.allreduce(case.array))
        Case.random(pipe, 10).reduce()
    graph.launch(stream)
    pipe.barrier()
    case.check()
    error, _ = catch(ValueError, capture, stream, lambda: pipe.allreduce(case.array, path="mpi"))
    return str(error)


def test_ranks_capture_when_they_like_but_never_mpi(job):
    assert "cannot be captured" in job(3).run(capture_at_different_moments)[0]


def replay_different_graphs():
    with open_pipe("gpu") as pipe:
        case, stream = Case.random(pipe, 1000), new_stream()
        graph = capture(stream, lambda: pipe.allreduce(case.array[: 1000 - 4 * pipe.rank]))
        graph.launch(stream)
        error, _ = catch(MismatchError, pipe.synchronize)
    case.assert_untouched()
    return str(error)


def test_replays_that_disagree_are_explained_from_their_headers(job):
    for message in job(2).run(replay_different_graphs):
        assert "rank 0: allreduce sum float32[1000]" in message
        assert "rank 1: allreduce sum float32[996]" in message


def overlap_replays(device):
    with open_pipe(device) as pipe:
        case, streams = Case.random(pipe, 1000), [new_stream(), new_stream()]
        graphs = [capture(stream, lambda: pipe.allreduce(case.array)) for stream in streams]
        world().Barrier()  # Or a slow rank would meet the fault while it captures.
        if pipe.rank == 0:  # The first waits for rank 1, so the second must meet it.
            for graph, stream in zip(graphs, streams, strict=True):
                graph.launch(stream)
            catch(AllreduceError, pipe.synchronize)
        world().Barrier()
        error, _ = catch(AllreduceError, pipe.synchronize)
    case.assert_untouched()
    return str(error)


@pytest.mark.parametrize("device", ["gpu", "gpu-mapped"])
def test_overlapping_replays_are_an_error(job, device):
    for message in job(2).run(overlap_replays, device):
        assert "two calls ran at once on rank 0" in message


def call_on_many_streams():
    pipe = kept_pipe("gpu")
    array = upload(pipe, np.ones(600_000, np.int64))
    streams = [new_stream() for _ in range(3)]
    time.sleep(0.2 * pipe.rank)
    for index in range(12):
        stream = streams[index % 3]
        if index % 2:
            pipe.allreduce(array, stream=stream if index % 4 == 1 else stream.ptr)
        else:
            with stream:
                pipe.allreduce(array)
    pipe.synchronize()
    return np.unique(download(array)).tolist()


def test_eager_calls_keep_host_order_across_streams(job):
    assert job(2).run(call_on_many_streams) == [[4096], [4096]]


def call_before_the_peer():
    import cupy

    pipe = kept_pipe("gpu")
    warm, case = Case.random(pipe, 1000), Case.random(pipe, 1000)
    warm.reduce()
    stream, pool = new_stream(), cupy.get_default_memory_pool()
    used = pool.total_bytes()
    if pipe.rank == 0:
        pipe.allreduce(case.array, stream=stream)
        assert not stream.done
    world().Barrier()  # Rank 0 would never get here if its call had waited.
    if pipe.rank == 1:
        pipe.allreduce(case.array, stream=stream)
    pipe.synchronize()
    assert pool.total_bytes() == used
    return case.check()


def test_a_call_neither_waits_nor_allocates(job):
    assert len(set(job(2).run(call_before_the_peer))) == 1


def load_a_kernel_while_the_peer_waits():
    with open_pipe("gpu") as pipe:
        cases = [Case.random(pipe, 1000, dtype) for dtype in reference.DTYPES]
        time.sleep(0.3 * pipe.rank)
        for case in cases:
            pipe.allreduce(case.array)
        pipe.synchronize()
        return [case.check() for case in cases]


def test_first_use_of_a_dtype_while_a_peer_waits(job):
    first, second = job(2).run(load_a_kernel_while_the_peer_waits)
    assert first == second


def drop_the_array_in_flight():
    import cupy

    pipe = kept_pipe("gpu")
    Case.random(pipe, 4096).reduce()
    cupy.full(1, 7, cupy.float32)
    array = cupy.ones(4096, cupy.float32)
    stream = new_stream()
    time.sleep(0.3 * pipe.rank)
    pipe.allreduce(array, stream=stream)
    del array
    reused = cupy.full(4096, 7, cupy.float32)
    pipe.synchronize()
    return np.unique(download(reused)).tolist()


def test_an_array_on_another_stream_is_kept_until_its_call_ends(job):
    assert job(2).run(drop_the_array_in_flight) == [[7], [7]]


def borrow_many_arrays():
    import cupy

    pipe, stream, pool = kept_pipe("gpu"), new_stream(), cupy.get_default_memory_pool()
    before, peak = pool.used_bytes(), 0
    for _ in range(100):
        pipe.allreduce(cupy.empty(1 << 20, cupy.float32), stream=stream)
        stream.synchronize()
        peak = max(peak, pool.used_bytes() - before)
    pipe.synchronize()
    return peak >> 20, pool.used_bytes() <= before


def test_borrowed_arrays_are_given_back(job):
    for mebibytes, is_all_returned in job(2).run(borrow_many_arrays):
        assert mebibytes <= 32
        assert is_all_returned


def use_pytorch_streams_and_graphs():
    import torch

    pipe = kept_pipe("gpu")
    torch.cuda.set_device(pipe.device)
    tensor = torch.zeros(1 << 20, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A call on any other stream would overtake the fill.
        tensor.fill_(pipe.rank + 1)
        pipe.allreduce(tensor)
        eager = tensor.unique().tolist()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = pipe.allreduce(tensor * 2)
    graph.replay()
    pipe.synchronize()
    return eager, doubled.unique().tolist()


def test_pytorch_streams_and_graphs(job):
    require_torch("gpu")
    assert job(2).run(use_pytorch_streams_and_graphs) == [([3], [12])] * 2


def replay_nccl_alone():
    pipe = open_pipe("gpu", timeout=8)
    if not can_run(pipe, "nccl"):
        pipe.close()
        return NO_NCCL
    case, stream = Case.random(pipe, 1000), new_stream()
    graph = capture(stream, lambda: pipe.allreduce(case.array, path="nccl"))
    if pipe.rank == 0:
        graph.launch(stream)
        catch(PeerTimeoutError, pipe.synchronize)
    world().Barrier()
    error, _ = catch(PeerTimeoutError, pipe.synchronize)
    del graph
    pipe.close()
    return str(error)


def test_an_nccl_replay_has_a_deadline():
    with Job(2) as job:
        messages = job.run(replay_nccl_alone)
    if NO_NCCL in messages:
        pytest.skip(NO_NCCL)
    headline = "rank 1 did not answer in a graph's replay (an nccl call) within 8 s"
    assert [message.splitlines()[0] for message in messages] == [headline] * 2
    assert all("Rank 0's GPU was inside an NCCL kernel" in message for message in messages)


def stay_inside_nccl():
    pipe, array = warm_pipe("gpu", "nccl", 1000)
    set_timeout(pipe)
    if pipe.rank == 0:
        with mock.patch.object(NcclLink, "_loan", 7):  # As during a call that does not return.
            becomes_true(Communicator.of(pipe).monitor.fault, 10)
    sleeping_barrier()
    error, _ = catch(PeerTimeoutError, pipe.allreduce, array)
    pipe.close()
    return str(error)


def test_a_host_that_is_inside_nccl_has_a_deadline():
    with Job(2) as job:
        skip_without_nccl(job, "nccl")
        assert all("Rank 0's host was inside NCCL" in each for each in job.run(stay_inside_nccl))
