"""What a test's function uses on a rank: pipelines, guarded arrays, and CuPy's streams."""

import dataclasses
import functools
import hashlib
import time
from unittest import mock

import numpy as np
import pytest

import allreduce
from allreduce import arrays
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator
from allreduce.devices import layout
from support import pinned, reference
from support.job import DEADLINE
from support.seeds import next_seed

GUARD = 64  # Elements on each side: a whole number of packs, so the array stays aligned.


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def sleeping_barrier():
    """A barrier for ranks that may wait long. MPI's own would spin all the while."""
    assert becomes_true(world().Ibarrier().Test, DEADLINE), "a rank never came"


def open_pipe(device, comm=None, **options):
    """A new pipeline on "cpu" or "gpu", or one of `pinned.KINDS`. Ranks go round the GPUs.

    "gpu-push", "gpu-pull" and the like do that, whatever the machine's default.
    """
    options.setdefault("timeout", 60)
    on_cpu = device.startswith("cpu")
    if device in pinned.KINDS and not on_cpu:
        options["transport"] = "pinned"
    pipe = allreduce.Pipeline(comm, device="cpu" if on_cpu else None, **options)
    assert (pipe.device == "cpu") == on_cpu
    if device in pinned.KINDS:
        pinned.force(pipe, device)
    force_direction(pipe, device)
    if not on_cpu:
        import cupy

        cupy.cuda.Device(pipe.device).use()
    return pipe


def open_with_threads(threads):
    """A new pipeline on the CPU, for which this rank seems to have cores for so many threads."""
    with mock.patch("os.sched_getaffinity", return_value=range(threads * world().size)):
        return open_pipe("cpu")


def force_direction(pipe, kind):
    if kind.endswith(("-push", "-pull")):
        for comm in Communicator.all_of(pipe):
            comm.planner.options = dataclasses.replace(comm.options, pull=kind.endswith("-pull"))


@functools.cache
def kept_pipe(device, reproducible=False):
    """A pipeline that serves many tests."""
    return open_pipe(device, reproducible=reproducible)


def can_run(pipe, path):
    return path != "nccl" or Communicator.of(pipe).topology.nccl_problem is None


def workspace_of(pipe):
    """Of a pipeline, or of one of its communicators."""
    comm = pipe if isinstance(pipe, Communicator) else Communicator.of(pipe)
    workspaces = comm.transports.workspaces
    return workspaces["shared"] if pipe.device == "cpu" else [*workspaces.values()][-1]


def _rows_of_bytes(pipe, address, row_bytes):
    workspace = workspace_of(pipe)
    shape = (workspace.geometry.channels, row_bytes)
    buffer = arrays.Buffer(address, shape[0] * row_bytes, workspace.device.gpu, workspace)
    return (arrays.NUMPY if pipe.device == "cpu" else arrays.CUPY).wrap(buffer, shape, "uint8")


def offset_in_state(field):
    """Return where a 64-bit field of a `ChannelState` lies."""
    return bytes(layout.ChannelState(**{field: 1})).index(1)


def channel_memory(pipe):
    """This rank's workspace as an array of bytes, a row for each channel."""
    workspace = workspace_of(pipe)
    return _rows_of_bytes(pipe, workspace.region.own.address, workspace.geometry.channel_bytes)


def slot_memory(pipe):
    """The same without each channel's head."""
    return channel_memory(pipe)[:, layout.ChannelHead.SIZE :]


def channel_states(pipe):
    """The state of each of this rank's channels, as a row of bytes."""
    workspace = workspace_of(pipe)
    if not workspace.geometry.is_pinned:
        return channel_memory(pipe)
    return _rows_of_bytes(pipe, workspace.states.address, layout.ChannelState.SIZE)


def upload(pipe, values, library="default"):
    """Copy a NumPy array to the pipeline's device."""
    values = np.array(values, order="C")
    if library == "torch":
        import torch

        tensor = torch.from_numpy(values.view(f"i{values.itemsize}"))
        tensor = tensor.view(getattr(torch, values.dtype.name))
        return tensor if pipe.device == "cpu" else tensor.to(f"cuda:{pipe.device}")
    if pipe.device == "cpu" or library == "numpy":
        return values
    import cupy

    with cupy.cuda.Device(pipe.device):
        if values.dtype.name in reference.FLOAT8:  # CuPy makes none, but views bytes as such.
            return cupy.asarray(values.view(np.uint8)).view(values.dtype)
        return cupy.asarray(values)


def download(array):
    if type(array).__module__.startswith("torch"):
        import torch

        name = str(array.dtype).removeprefix("torch.")
        bits = array.detach().view(getattr(torch, f"int{8 * array.element_size()}"))
        return bits.cpu().numpy().view(reference.numpy_dtype(name)).copy()
    if isinstance(array, np.ndarray):
        return array.copy()
    is_float8 = array.dtype.name in reference.FLOAT8
    return array.view(np.uint8).get().view(array.dtype) if is_float8 else array.get()


def assign(array, values):
    """Overwrite a contiguous NumPy or CuPy array, in the order of the current stream."""
    if isinstance(array, np.ndarray):
        array[...] = values
    else:
        array.set(np.ascontiguousarray(values))


class Case:
    """One call's data: every rank's input, and this rank's as a view of a guarded array."""

    def __init__(self, pipe, inputs, *, library="default", view=None, length=None):
        """`view` picks this rank's elements, in the inputs' shape, from a 1-d array of `length`."""
        self.pipe, self.inputs = pipe, inputs
        own = inputs[pipe.rank]
        length = own.size if length is None else length
        self._pick = lambda whole: (view or (lambda flat: flat.reshape(own.shape)))(
            whole[GUARD : GUARD + length]
        )
        self._before = np.full(length + 2 * GUARD, 77, own.dtype)
        self._pick(self._before)[...] = own
        self._whole = upload(pipe, self._before, library)
        self.array = self._pick(self._whole)

    @classmethod
    def random(cls, pipe, shape, dtype="float32", **options):
        return cls(pipe, reference.random_inputs(next_seed(), pipe.size, shape, dtype), **options)

    def reduce(self, op="sum", path="auto"):
        """Make the call, check it, and return a digest that must be the same on every rank."""
        assert self.pipe.allreduce(self.array, op, path=path) is self.array
        self.pipe.synchronize()
        return self.check(op, path)

    def check(self, op="sum", path="auto"):
        result = self.result()
        reference.assert_reduced(result, self.inputs, op, path)
        return hashlib.sha256(result.tobytes()).hexdigest()

    def result(self):
        """What the array holds now. Nothing around it may have changed."""
        after = download(self._whole)
        result = self._pick(after).copy()
        self._pick(after)[...] = self._pick(self._before)
        assert self._is_as_before(after), "elements outside the array changed"
        return result

    def assert_untouched(self):
        is_numpy = isinstance(self._whole, np.ndarray)
        assert self._is_as_before(self._whole if is_numpy else download(self._whole))

    def _is_as_before(self, whole):
        """Compare bits. Copying large arrays into `bytes` would take longer than the call did."""
        unsigned = f"u{min(whole.itemsize, 8)}"
        return np.array_equal(whole.view(unsigned), self._before.view(unsigned))


def catch(kind, function, *arguments, **keywords):
    """Return the exception that a call must raise, and the seconds that it took."""
    start = time.monotonic()
    with pytest.raises(kind) as caught:
        function(*arguments, **keywords)
    return caught.value, time.monotonic() - start


def reduce_now(pipe, array, op="sum", **keywords):
    pipe.allreduce(array, op, **keywords)
    pipe.synchronize()


def new_stream():
    import cupy

    cupy.cuda.Device().synchronize()  # It will not wait for uploads on the default stream.
    return cupy.cuda.Stream(non_blocking=True)


def capture(stream, work):
    with stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph
