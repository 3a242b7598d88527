"""Arrays that export their memory: by DLPack, an array interface or the buffer protocol."""

import array
import ctypes
import mmap
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from support.foreign_arrays import (
    WRAPPERS,
    ByCopy,
    ByDlpack,
    ByInterface,
    ByOldDlpack,
)
from support.paths import on_devices, run_on_path
from support.ranks import Case, catch, download, kept_pipe, upload, world

from allreduce import LocalPipeline, ops
from allreduce.comm.communicator import Communicator
from allreduce.compiler.pytree import is_array
from allreduce.dtypes import numpy_dtype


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
