"""Foreign arrays on a GPU: a call is ordered with the streams of those who made them."""

import contextlib
import ctypes
import sys
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from support import fake_cuda
from support.fake_cuda import Timeline, queue_own_work
from support.foreign_arrays import WRAPPERS, ByCudaInterface, ByDlpack, ByOldDlpack
from support.job import DEADLINE, Job
from support.paths import require_torch, run_on_path
from support.ranks import Case, capture, catch, new_stream, upload

from allreduce import LocalPipeline, _native
from allreduce.arrays import library_of
from allreduce.comm import foreign
from allreduce.testing.pool import JobPool

# Streams, with a driver that only writes down what is queued. Streams 1xx are on the first GPU.

DEFAULT, CURRENT, OWN, OTHER, GIVEN = 100, 111, 112, 113, 114
BEFORE, CALL = 50, 1  # Kernels.


class OnFakeGpu:
    def __init__(self, stream, is_read_only=False):
        self.memory = np.zeros(4)
        changes = {"stream": stream, "data": (self.memory.ctypes.data, is_read_only)}
        self.__cuda_array_interface__ = self.memory.__array_interface__ | changes


class OnFakeGpuByDlpack(ByOldDlpack):
    def __init__(self):
        super().__init__(np.zeros(4), device=(2, 0))

    def __dlpack__(self, stream=None):
        self.consumer = stream
        return super().__dlpack__()


def bind_on_fake_gpu(given, stream=None, current=CURRENT):
    """Return a rank's call of one kernel, as a communicator binds it."""
    cuda = sys.modules["cupy.cuda"] = mock.Mock()
    sys.modules["cupy"] = types.SimpleNamespace(cuda=cuda)
    cuda.get_current_stream().ptr = current
    cuda.runtime.pointerGetAttributes().device = 0
    gpu = mock.MagicMock(index=0)
    adopted, chosen = foreign.adopt(given, stream, gpu)
    library_of(adopted[0])  # As the planner does, which registers the class.
    ranks = fake_cuda.Ranks(1)
    for each in (DEFAULT, OWN, OTHER):
        queue_own_work(BEFORE + each, each)
    (call,) = ranks.calls([chosen])
    return ranks, call._replace(arrays=adopted, is_foreign=False)


def order_streams():
    rows = [  # The arrays' streams, `stream=`, where the call runs, and what it is ordered with.
        ([OWN], None, OWN, {OWN}),
        ([1], None, DEFAULT, {DEFAULT}),
        ([None], None, CURRENT, {DEFAULT}),
        ([None, OWN, OTHER], None, OWN, {DEFAULT, OWN, OTHER}),
        ([OWN], GIVEN, GIVEN, {OWN}),
    ]
    for named, stream, running, ordered in rows:
        _, call = bind_on_fake_gpu(list(map(OnFakeGpu, named)), stream)
        _native.run([call := foreign.acquire(call)])
        foreign.release([call])
        timeline = Timeline()
        assert timeline.streams[CALL] == running
        assert timeline.before[CALL] == {BEFORE + each for each in ordered}
        followers = {each for each, kernels in timeline.awaited.items() if CALL in kernels}
        assert followers == ordered | {running}


def order_streams_at_the_wait():
    x = OnFakeGpu(OWN)
    ranks, call = bind_on_fake_gpu([x])
    call = foreign.acquire(call)
    handle = foreign.releasing(_native.start([call], x, None), [call], ranks.monitor)
    assert isinstance(handle, _native.Handle)
    assert handle.done()
    assert CALL not in Timeline().awaited[OWN]
    ranks, call = bind_on_fake_gpu([x])
    assert foreign.releasing(_native.start([call], x, None), [call], ranks.monitor).wait() is x
    timeline = Timeline()
    assert BEFORE + OWN in timeline.before[CALL]
    assert CALL in timeline.awaited[OWN] & timeline.awaited[CURRENT]


def leave_other_streams_out_of_a_capture():
    _, call = bind_on_fake_gpu([OnFakeGpu(OWN)], GIVEN)
    fake_cuda.driver().fake_begin_capture(ctypes.c_uint64(GIVEN))
    _native.run([call := foreign.acquire(call)])
    foreign.release([call])
    timeline = Timeline()
    assert not timeline.before[CALL]
    assert CALL not in timeline.awaited[OWN]


def keep_the_export_until_the_gpu_is_idle():
    x = OnFakeGpuByDlpack()
    ranks, call = bind_on_fake_gpu([x])
    _native.run([foreign.acquire(call)])
    alive = weakref.ref(x.inner)
    del x, call
    assert alive() is not None
    assert ranks.executors[0].order.is_idle()
    assert alive() is None


def tell_dlpack_the_stream():
    for others, stream, current, told in [
        ([], None, CURRENT, CURRENT),
        ([], None, 0, 1),
        ([], GIVEN, CURRENT, GIVEN),
        ([OnFakeGpu(OWN)], None, CURRENT, OWN),
    ]:
        bind_on_fake_gpu([x := OnFakeGpuByDlpack(), *others], stream, current)
        assert x.consumer == told


def read_the_cuda_interface():
    both = OnFakeGpuByDlpack()
    both.__cuda_array_interface__ = OnFakeGpu(OWN).__cuda_array_interface__
    given = [OnFakeGpu(OWN), both, OnFakeGpu(OWN, is_read_only=True), OnFakeGpuByDlpack()]
    exports = bind_on_fake_gpu(given)[1].arrays
    assert [bool(each.refusal) for each in exports] == [False, False, True, True]
    assert [each.stream for each in exports] == [OWN, OWN, OWN, None]
    assert {(each.gpu, each.shape, each.strides) for each in exports} == {(0, (4,), (8,))}
    assert "stream 0" in str(catch(ValueError, bind_on_fake_gpu, [OnFakeGpu(0)])[0])


@pytest.fixture(scope="module")
def fake_gpu_job(tmp_path_factory):
    fake_cuda.build(folder := tmp_path_factory.mktemp("driver"))
    settings = {"deadline": DEADLINE, "environment": {"LD_LIBRARY_PATH": str(folder)}, "mps": False}
    with contextlib.closing(JobPool(Job)) as pool:
        yield lambda: pool.get(1, **settings)


@pytest.mark.parametrize(
    "check",
    [
        order_streams,
        order_streams_at_the_wait,
        leave_other_streams_out_of_a_capture,
        keep_the_export_until_the_gpu_is_idle,
        tell_dlpack_the_stream,
        read_the_cuda_interface,
    ],
)
def test_with_a_fake_driver(fake_gpu_job, check):
    fake_gpu_job().run(check)


# Streams, on a GPU.

DELAY = """
extern "C" __global__ void delay(int milliseconds) {
  for (int i = 0; i < 10 * milliseconds; ++i) __nanosleep(100000);
}
"""


def follow_and_precede_the_producer(pipe, path, way):
    """The input is written late, and the result read at once, both on the producer's stream."""
    import cupy

    x, seen = cupy.zeros(5000, "float32"), cupy.zeros(5000, "float32")
    delay, own, other = cupy.RawKernel(DELAY, "delay"), new_stream(), new_stream()
    named = ByCudaInterface(x, stream=own.ptr)

    def by_dlpack():
        with own:
            pipe.allreduce(ByDlpack(x), path=path)

    call = {
        "interface": lambda: pipe.allreduce(named, path=path),
        "given stream": lambda: pipe.allreduce(named, path=path, stream=other),
        "async": lambda: pipe.allreduce_async(named, path=path).wait(),
        "beside cupy": lambda: pipe.allreduce_many([seen[:0], named], path=path),
        "dlpack": by_dlpack,
    }[way]
    for milliseconds in (0, 300):  # The first round compiles.
        pipe.barrier()
        with own:
            delay((1,), (1,), (np.int32(milliseconds * (1 + pipe.rank)),))
            x.fill(1 + milliseconds)
        call()
        assert not (milliseconds and path != "mpi" and own.done), "the host was blocked"
        with own:
            seen[...] = x
        own.synchronize()
        assert np.unique(seen.get()).tolist() == [pipe.size * (1 + milliseconds)]


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["interface", "given stream", "async", "beside cupy", "dlpack"])
@pytest.mark.parametrize("path", ["auto", "mpi"])
def test_a_call_is_ordered_with_the_producers_stream(job, path, way):
    run_on_path(job(2), follow_and_precede_the_producer, "gpu", path, way)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["own streams", "given stream", "async"])
def test_a_local_call_is_ordered_with_each_producers_stream(way):
    import cupy

    arrays, seen = ([cupy.zeros(5000, "float32") for _ in range(2)] for _ in range(2))
    delay, streams, other = (
        cupy.RawKernel(DELAY, "delay"),
        [new_stream(), new_stream()],
        new_stream(),
    )
    named = [ByCudaInterface(x, stream=own.ptr) for x, own in zip(arrays, streams, strict=True)]
    with LocalPipeline([0, 0], timeout=60) as pipe:
        # A kernel that is first loaded while others wait could stall them.
        seen[0][...] = arrays[0]
        for milliseconds in (0, 300):
            for rank, own in enumerate(streams):
                with own:
                    delay((1,), (1,), (np.int32(milliseconds * rank),))
                    arrays[rank].fill(1 + milliseconds)
            if way == "async":
                pipe.allreduce_async(named).wait()
            else:
                pipe.allreduce(named, stream=other if way == "given stream" else None)
            for rank, own in enumerate(streams):
                with own:
                    seen[rank][...] = arrays[rank]
            cupy.cuda.Device().synchronize()
            assert {value for x in seen for value in x.get()} == {2 + 2 * milliseconds}


def replay(pipe, path):
    for wrap in WRAPPERS["gpu"]:
        case, stream = Case.random(pipe, 5000), new_stream()
        x = wrap(case.array)
        graph = capture(stream, lambda x=x: pipe.allreduce(x, path=path))
        case.assert_untouched()
        graph.launch(stream)
        pipe.synchronize()
        case.check()


@pytest.mark.gpu
def test_a_call_can_be_captured(job):
    run_on_path(job(2), replay, "gpu", "auto")


def read_into_a_tensor(pipe, path):
    import torch

    source = torch.ones(64, dtype=torch.bfloat16, device=f"cuda:{pipe.device}")
    out = torch.zeros_like(source)
    with pytest.raises(ValueError, match="read-only"):
        pipe.allreduce(ByOldDlpack(source), path=path)
    pipe.allreduce(ByOldDlpack(source), out=out, path=path)
    assert (source.tolist(), out.tolist()) == ([1] * 64, [pipe.size] * 64)


@pytest.mark.gpu
def test_an_immutable_gpu_array_is_reduced_into_a_tensor(job):
    require_torch("gpu")
    run_on_path(job(2), read_into_a_tensor, "gpu", "auto")


def give_bad_gpu_arrays(pipe, path):
    x, host = upload(pipe, np.ones(8, np.float32)), np.ones(8, np.float32)
    for changes, words in [
        ({"data": (x.data.ptr, True)}, "read-only"),
        ({"data": (x.data.ptr + 1, False)}, "not aligned"),
        ({"data": (host.ctypes.data, False)}, "CUDA does not know"),
        ({"stream": 0}, "stream 0"),
    ]:
        with pytest.raises(ValueError, match=words):
            pipe.allreduce(ByCudaInterface(x, **changes), path=path)
    pipe.barrier()


@pytest.mark.gpu
def test_bad_gpu_arrays(job):
    run_on_path(job(2), give_bad_gpu_arrays, "gpu", "auto")
