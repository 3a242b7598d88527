"""Arrays that export their memory: by DLPack, an array interface or the buffer protocol."""

import array
import contextlib
import ctypes
import mmap
import sys
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from support import fake_cuda
from support.fake_cuda import Timeline, queue_own_work
from support.job import DEADLINE, Job
from support.paths import on_devices, require_torch, run_on_path
from support.ranks import Case, capture, catch, download, kept_pipe, new_stream, upload, world

from allreduce import LocalPipeline, _native, ops
from allreduce.arrays import library_of
from allreduce.comm import foreign
from allreduce.comm.communicator import Communicator
from allreduce.compiler.pytree import is_array
from allreduce.dtypes import numpy_dtype
from allreduce.testing.pool import JobPool


class Wrapper:
    """An array of no known library. Each subclass has one protocol."""

    def __init__(self, inner, **changes):
        self.inner, self.changes = inner, changes


class ByInterface(Wrapper):
    @property
    def __array_interface__(self):
        return self.inner.__array_interface__ | self.changes


class ByCudaInterface(Wrapper):
    @property
    def __cuda_array_interface__(self):
        return self.inner.__cuda_array_interface__ | self.changes


class ByDlpack(Wrapper):
    def __dlpack_device__(self):
        return self.changes.get("device") or self.inner.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords)


class ByOldDlpack(ByDlpack):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)


class ByCopy(ByDlpack):
    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords | {"copy": True})


WRAPPERS = {"cpu": (ByInterface, ByDlpack, memoryview), "gpu": (ByCudaInterface, ByDlpack)}


@pytest.fixture(scope="module")
def local():
    with LocalPipeline(["cpu", "cpu"], timeout=60) as pipe:
        yield pipe


def read_only(values):
    values.flags.writeable = False
    return values


# Results.


def reduce_views(pipe, path):
    views = [
        ((6, 5), None, None),
        ((30,), lambda flat: flat[1::3], 91),
        ((6, 5), lambda flat: flat.reshape(5, 6).T, None),
        ((30,), lambda flat: flat[::-1], None),
        ((0,), None, None),
        ((), None, None),
    ]
    digests = []
    for wrap in WRAPPERS["cpu" if pipe.device == "cpu" else "gpu"]:
        for shape, view, length in views:
            case = Case.random(pipe, shape, view=view, length=length)
            x = wrap(case.array) if pipe.rank else case.array
            assert pipe.allreduce(x, path=path) is x
            pipe.synchronize()
            digests.append(case.check(path=path))
    return digests


@on_devices("auto", "mpi")
def test_the_result_lands_in_the_callers_memory(job, device, path):
    run_on_path(job(2), reduce_views, device, path)


def make_every_call(pipe, is_local, wrap, on_device):
    """Return what every collective leaves in its arrays, if `wrap` is applied to each."""
    ranks = range(2) if is_local else [pipe.rank]
    made = []

    def new(count):
        own = [on_device(np.arange(count, dtype="f4") + 9 * rank + len(made)) for rank in ranks]
        made.append(own)
        return list(map(wrap, own)) if is_local else wrap(own[0])

    def check(result, given):
        assert list(map(id, result)) == list(map(id, given)) if is_local else result is given

    def counts(*each):
        return list(each) if is_local else each[pipe.rank]

    check(pipe.allreduce(x := new(8)), x)
    check(pipe.allreduce(new(8), out=(out := new(8))), out)
    check(pipe.allreduce_async(x := new(8)).wait(), x)
    pipe.allreduce_many(list(zip(new(8), new(3), strict=True)) if is_local else [new(8), new(3)])
    check(pipe.allreduce_rmsnorm(x := new(8), new(8), new(8)), x)
    check(pipe.broadcast(x := new(8), 1), x)
    check(pipe.reduce(x := new(8), "max", root=1), x)
    check(pipe.allgather(new(4), out := new(8)), out)
    check(pipe.reduce_scatter(new(8), out := new(4)), out)
    check(pipe.gather(new(4), out := new(8), root=1), out)
    check(pipe.scatter(new(8), out := new(4), root=1), out)
    check(pipe.alltoall(new(8), out := new(8)), out)
    uneven = counts([1, 7], [7, 1])
    check(pipe.alltoall(new(8), out := new(8), send_counts=uneven, recv_counts=uneven), out)
    pipe.synchronize()
    return [download(each).tolist() for own in made for each in own]


def compare_every_call(pipe, device, is_local):
    home = types.SimpleNamespace(device=pipe.devices[0]) if is_local else pipe
    plain, *wrapped = (
        make_every_call(pipe, is_local, wrap, lambda values: upload(home, values))
        for wrap in (lambda x: x, *WRAPPERS[device])
    )
    assert wrapped == [plain] * len(wrapped)


def compare_every_call_on_a_rank(device):
    compare_every_call(kept_pipe(device), device, is_local=False)


def test_every_collective_takes_them(job, device):
    job(2).run(compare_every_call_on_a_rank, device)


def test_every_collective_of_a_local_pipeline_takes_them(device):
    with LocalPipeline(["cpu" if device == "cpu" else 0] * 2, timeout=60) as pipe:
        compare_every_call(pipe, device, is_local=True)


def mapped(values):
    memory = mmap.mmap(-1, len(values))
    memory.write(bytes(values))
    return memory


@pytest.mark.parametrize(
    "make",
    [
        bytearray,
        mapped,
        *(lambda values, code=code: array.array(code, values) for code in "bBhHiIlLqQfd"),
        lambda values: (ctypes.c_double * 4)(*values),
        lambda values: (ctypes.c_long * 2 * 2)(tuple(values[:2]), tuple(values[2:])),
        lambda values: memoryview(array.array("i", values)).cast("B").cast("i", (2, 2)),
        lambda values: memoryview(array.array("d", np.repeat(values, 2)))[::2],
    ],
)
def test_buffers_of_the_standard_library(local, make):
    buffers = [make([1, 2, 3, 4]), make([10, 20, 30, 40])]
    local.allreduce(buffers)
    for each in buffers:
        assert np.ravel(memoryview(each)).tolist() == [11, 22, 33, 44]


def test_kinds_mix_within_a_call_and_between_ranks(local):
    outs = [np.zeros(4, np.uint8), bytearray(4)]
    local.allgather([b"ab", ByDlpack(np.frombuffer(b"cd", np.uint8))], outs)
    assert list(map(bytes, outs)) == [b"abcd"] * 2


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64"]
)
def test_dlpack_has_numpys_dtypes(local, dtype):
    first, second = np.array([0, 1, 3], dtype), np.array([0, 0, 2], dtype)
    expected = first + second
    local.allreduce([ByDlpack(first), second])
    assert first.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_dlpack_has_the_narrow_floats(local, dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([1.0, -2.0, 0.5]).to(getattr(torch, dtype))
    local.allreduce([ByDlpack(tensor), np.array([2, 1, 1], numpy_dtype(dtype))])
    assert tensor.float().tolist() == [3, -1, 1.5]


def test_a_repeated_call_is_not_planned_again(local):
    memory, planner = [np.ones(41), np.ones(41)], Communicator.of(local).planner
    local.allreduce(list(map(memoryview, memory)))
    with mock.patch.object(planner, "_prepare", side_effect=AssertionError("planned again")):
        for wrap in WRAPPERS["cpu"]:
            local.allreduce(list(map(wrap, memory)))
    assert memory[0].tolist() == [16] * 41


def explain_and_allocate(device):
    pipe = kept_pipe(device)
    x = upload(pipe, np.ones(8, np.float32))
    for wrap in WRAPPERS[device]:
        assert pipe.explain(wrap(x)) == pipe.explain(x)
        assert type(pipe.empty(3, "int32", like=wrap(x))) is type(x)
    assert pipe.explain(ByOldDlpack(x)) == pipe.explain(x)


def test_explain_and_empty_take_them(job, device):
    job(2).run(explain_and_allocate, device)


# Immutable arrays, and things that are no arrays.

IMMUTABLE = {
    "bytes": lambda values: values.tobytes(),
    "memoryview": lambda values: memoryview(values).toreadonly(),
    "interface": lambda values: ByInterface(read_only(values)),
    "interface of bytes": lambda values: ByInterface(values, data=values.tobytes()),
    "dlpack": lambda values: ByDlpack(read_only(values)),
    "old dlpack": ByOldDlpack,
}


@pytest.mark.parametrize("make", IMMUTABLE.values(), ids=IMMUTABLE)
def test_an_immutable_array_is_read_but_never_written(local, make):
    values, other = np.array([1, 2], np.uint8), np.array([5, 5], np.uint8)
    x = make(values)
    with pytest.raises(ValueError, match=f"rank 1: .* this {type(x).__name__} is read-only"):
        local.allreduce([other, x])
    with pytest.raises(ValueError, match="read-only"):
        local.broadcast([other, x], 0)
    assert other.tolist() == [5, 5]
    local.broadcast([other, x], 1)
    assert other.tolist() == values.tolist() == [1, 2]


class OnlyConverts:
    def __array__(self, dtype=None, copy=None):
        return np.ones(4)


def released(view):
    view.release()
    return view


ONES = np.ones(4)
REFUSED = {
    "list": (lambda: [1.0], TypeError, "or a buffer, not list"),
    "str": (lambda: "text", TypeError, "not str"),
    "dict": (dict, TypeError, "not dict"),
    "class": (lambda: ByDlpack, TypeError, "not type"),
    "scalar": (lambda: np.float64(1), TypeError, "not float64"),
    "converts": (OnlyConverts, TypeError, "__array__ may return a copy"),
    "masked": (lambda: np.ma.ones(4), TypeError, "mask"),
    "interface with mask": (lambda: ByInterface(ONES, mask=ONES), TypeError, "mask"),
    "bad interface": (lambda: types.SimpleNamespace(__array_interface__={}), TypeError, "typestr"),
    "objects": (lambda: (ctypes.py_object * 4)(), TypeError, "object"),
    "released": (lambda: released(memoryview(ONES)), ValueError, "released"),
    "copy": (lambda: ByCopy(ONES), ValueError, "cannot share its memory: it gave a copy"),
    "no export": (lambda: ByDlpack(np.ones(4, "M8[s]")), ValueError, "cannot share its memory"),
    "other device": (lambda: ByDlpack(ONES, device=(10, 0)), ValueError, "device type 10"),
    "gpu": (lambda: ByDlpack(ONES, device=(2, 0)), ValueError, "pipeline is on the CPU"),
}


@pytest.mark.parametrize(("make", "kind", "words"), REFUSED.values(), ids=REFUSED)
def test_what_is_refused(local, make, kind, words):
    outs = [np.zeros(8), np.zeros(8)]
    with pytest.raises(kind, match=words):
        local.allgather([ONES, make()], outs)
    assert not np.any(outs)


def test_the_usual_checks_hold(local):
    memory = memoryview(bytearray(8))
    with pytest.raises(ValueError, match="share memory"):
        local.allreduce([memory[:5], memory[3:]])
    with pytest.raises(ValueError, match="on the CPU"):
        local.allreduce([memory[:4], memory[4:]], stream=0)
    with pytest.raises(TypeError, match="byte order"):
        local.allreduce([(ctypes.c_float.__ctype_be__ * 2)() for _ in range(2)])


def test_the_ops_and_the_compiler_do_not_take_them(local):
    local.allreduce([bytearray(4), ByDlpack(np.ones(4, np.uint8))])
    assert not any(map(is_array, (bytes, bytearray, memoryview, ByDlpack)))
    with pytest.raises(TypeError, match="not ByDlpack"):
        ops.add(ByDlpack(np.ones(4, np.float32)), 1.0)


# Lifetimes.


def hold_until_the_call_ends():
    pipe = kept_pipe("cpu")
    if pipe.rank:
        world().recv(source=0)
        for _ in range(4):
            pipe.allreduce(np.ones(8, np.uint8))
        return
    resizable = [bytearray(8), array.array("B", bytes(8)), bytearray(8)]
    behind_interface = ByInterface(np.zeros(8, np.uint8), data=resizable[2])
    dropped = np.zeros(8, np.uint8)
    given = [*resizable[:2], behind_interface, ByDlpack(dropped)]
    handles = [pipe.allreduce_async(each) for each in given]
    alive = weakref.ref(dropped)
    del dropped, given[3].inner
    try:
        for each in resizable:
            catch(BufferError, each.append, 0)
        assert alive() is not None
    finally:
        world().send(None, dest=1)
    for handle in handles:
        handle.wait()
    for each in resizable:
        each.append(7)
        assert list(each) == [1] * 8 + [7]
    assert alive() is None


def test_memory_is_held_during_a_call_and_no_longer(job):
    job(2).run(hold_until_the_call_ends)


@pytest.mark.parametrize("path", ["auto", "mpi"])
def test_a_local_pipeline_lets_go_of_every_ranks_buffer(local, path):
    buffers = [bytearray(b"\1"), bytearray(b"\1")]
    local.allreduce(buffers, path=path)
    for each in buffers:
        each.append(1)
    local.allreduce_async(buffers, path=path).wait()
    for each in buffers:
        each.append(1)
    assert buffers == [b"\4\2\1"] * 2


# Real libraries, where they are installed.


@pytest.mark.parametrize("dtype", ["float32", "int32", "bfloat16", "float8_e4m3fn"])
def test_jax_arrays_are_inputs(local, dtype):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = [jax.numpy.arange(4.0).astype(dtype) for _ in range(2)]
    outs = [np.zeros(4, numpy_dtype(dtype)) for _ in inputs]
    local.allreduce(inputs, out=outs)
    with pytest.raises(ValueError, match="read-only"):
        local.allreduce(inputs)
    assert [x.tolist() for x in (inputs[0], outs[1])] == [[0, 1, 2, 3], [0, 2, 4, 6]]


def test_a_jax_tracer_is_refused(local):
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"not \w*Tracer"):
        jax.jit(lambda x: local.allreduce([x, x]))(1.0)


def test_pandas_objects_are_refused(local):
    pandas = pytest.importorskip("pandas")
    for kind in (pandas.Series, pandas.DataFrame, pandas.Index):
        with pytest.raises(TypeError, match=f"not {kind.__name__}.*copy"):
            local.allreduce([kind([1.0]), kind([2.0])])


@pytest.mark.gpu
def test_numba_device_arrays():
    cuda = pytest.importorskip("numba.cuda")
    with LocalPipeline([0, 0], timeout=60) as pipe:
        streams = [cuda.stream(), 0]
        arrays = [cuda.to_device(np.arange(5.0), stream) for stream in streams]
        pipe.allreduce(arrays)
        results = [x.copy_to_host(stream=x.stream) for x in arrays]
        streams[0].synchronize()
    assert [x.tolist() for x in results] == [[0, 2, 4, 6, 8]] * 2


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
