"""Lets a collective take any array that exports its memory, and keeps its streams in order.

A call `adopt`s its arrays before it is planned, and `acquire`s them once it is bound. When it has
been queued it must `release` them, or return a `releasing` handle. None of these blocks the host,
and none does anything for the arrays of NumPy, CuPy and PyTorch. docs/arrays.md states the rules.
"""

import operator
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from allreduce import _native, arrays
from allreduce._native import Handle, SideStreams
from allreduce.arrays import Array, ForeignArray, Stream, StreamLike
from allreduce.comm import dlpack
from allreduce.comm.executor import RankCall
from allreduce.fault.monitor import Monitor

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

Interface: TypeAlias = dict[str, Any]  # An `__array_interface__` or `__cuda_array_interface__`.

_UNREGISTERED = 0  # Of `cudaMemoryType`.


def adopt(
    given: Sequence[Any], stream: StreamLike, gpu: "Gpu | None"
) -> tuple[Sequence[Array], StreamLike]:
    """Return a call's arrays with a `ForeignArray` for each foreign one, and the call's stream."""
    interfaces = {
        index: _interface(array, "__cuda_array_interface__")
        for index, array in enumerate(given)
        if _is_foreign(array)
    }
    if not interfaces:
        return given, stream
    chosen = _choose_stream(given, interfaces, stream, gpu.index) if gpu else 0
    adopted = list(given)
    for index, interface in interfaces.items():
        adopted[index] = _export(given[index], interface, chosen, gpu)
    return adopted, stream if all(adopted[index].gpu is None for index in interfaces) else chosen


def readable(array: Any, gpu: "Gpu | None") -> Array:
    """Return an array, or its export, for a caller that only wants its metadata."""
    return adopt([array], None, gpu)[0][0]


def acquire(call: RankCall) -> RankCall:
    """Order a call after its arrays' streams, and have it keep their exports until it ends."""
    if not any(type(x) is ForeignArray and x.gpu is not None for x in call.arrays):
        return call
    for producer in _others(_producers(call), call.stream, call.home_streams):
        call.executor.side_streams.join(call.stream, producer, call.home_streams)
    return call._replace(is_foreign=True)


def release(calls: Sequence[RankCall]) -> None:
    """Order the arrays' streams after a call that every rank has queued."""
    for call in calls:
        if producers := _producers(call):  # A rank on the CPU has no `home_streams`.
            for producer in _others(producers, call.stream, call.home_streams):
                call.home_streams.join(producer, call.stream, call.executor.side_streams)


def releasing(handle: Handle, calls: Sequence[RankCall], monitor: Monitor) -> Handle:
    """Return a handle for a call in the background, whose `wait` orders the arrays' streams."""
    with_streams = [call for call in calls if _producers(call)]
    return _ReleasingHandle(handle, with_streams, monitor) if with_streams else handle


class _ReleasingHandle(Handle):  # type: ignore[misc]  # Only users may not derive from it.
    """Passes the order that a handle gives the current streams on to the arrays' own."""

    def __init__(self, handle: Handle, calls: Sequence[RankCall], monitor: Monitor) -> None:
        super().__init__(monitor)
        self._handle = handle
        self._waiters = [
            (*arrays.locate(call.arrays[0]), call.executor.side_streams.context, _producers(call))
            for call in calls
        ]

    def done(self) -> bool:
        return self._handle.done()

    def wait(self) -> Any:
        result = self._handle.wait()
        for library, gpu, context, producers in self._waiters:
            assert gpu is not None
            # The rank's own side streams may only be used under its lock.
            current, streams = library.current_stream(gpu), SideStreams(context)
            for producer in _others(producers, current, streams):
                streams.join(producer, current, streams)
        return result


# Streams.


def _choose_stream(
    given: Sequence[Any], interfaces: dict[int, Interface | None], stream: StreamLike, gpu: int
) -> Stream:
    if stream is not None:
        return arrays.stream_handle(stream)
    for index, array in enumerate(given):
        if index not in interfaces and array is not None:
            library, its_gpu = arrays.locate(array)
            if its_gpu is not None:
                return library.current_stream(gpu)
    for interface in interfaces.values():
        if interface and interface.get("stream") is not None:
            return _stream_of(interface)
    return arrays.CUPY.current_stream(gpu)


def _stream_of(interface: Interface) -> Stream:
    """Return the stream of a GPU array. Numba names none for those on the default stream."""
    stream = interface.get("stream")
    if stream is None or stream == dlpack.LEGACY_STREAM:
        return 0
    if not isinstance(stream, int) or stream <= 0:
        raise ValueError(f"__cuda_array_interface__ must not have the stream {stream!r}")
    return stream


def _producers(call: RankCall) -> set[Stream]:
    return {x.stream for x in call.arrays if type(x) is ForeignArray and x.stream is not None}


def _others(producers: set[Stream], stream: Stream, home: SideStreams) -> set[Stream]:
    """Return those to be ordered with a stream. A capture can depend on nothing outside it."""
    others = producers - {stream}
    return set() if others and _native.is_capturing(stream, home.context) else others


# Exports.


def _is_foreign(array: Any) -> bool:
    return array is not None and not arrays.has_library(type(array))


def _export(
    array: Any, interface: Interface | None, stream: Stream, gpu: "Gpu | None"
) -> ForeignArray:
    """`interface` is its `__cuda_array_interface__`."""
    # JAX's tracers have only `__dlpack__`.
    has_dlpack = hasattr(array, "__dlpack_device__") and not isinstance(array, type)
    try:
        if interface is None and not (has_dlpack and dlpack.is_on_gpu(array)):
            return _on_cpu(array, has_dlpack)
        if gpu is None:
            raise ValueError("the array is on a GPU, but the pipeline is on the CPU")
        # DLPack knows more dtypes, and can wait for work on streams that the interface omits.
        if has_dlpack or interface is None:
            exported = dlpack.export(array, stream, bool(interface and not interface["data"][1]))
        else:
            exported = _from_cuda_interface(array, interface)
    except (BufferError, RuntimeError) as error:  # Not all producers raise the protocol's.
        raise ValueError(f"this {type(array).__name__} cannot share its memory: {error}") from None
    exported.gpu = _gpu_at(exported.address, gpu) if exported.nbytes else gpu.index
    exported.stream = _stream_of(interface) if interface else None
    return exported


def _on_cpu(array: Any, has_dlpack: bool) -> ForeignArray:
    if isinstance(array, np.generic):  # Its interface is that of a copy.
        raise _no_array(array)
    try:
        # While this view lives, a `bytearray` or an `array.array` cannot be resized.
        source: object = memoryview(array)
    except (TypeError, BufferError) as error:
        if interface := _interface(array, "__array_interface__"):
            source = _holding_data(array, interface)
        elif has_dlpack:
            return dlpack.export(array, None)
        else:
            raise _no_array(array) if isinstance(error, TypeError) else error from None
    view = np.asarray(source, copy=False)
    refusal = "" if view.flags.writeable else _read_only(array)
    return ForeignArray(view, view.ctypes.data, None, view.dtype, view.shape, view.strides, refusal)


def _holding_data(array: Any, interface: Interface) -> object:
    """If an interface's data is a buffer, NumPy would not keep that from being resized."""
    if not isinstance(interface["data"], tuple):
        interface = interface | {"data": memoryview(interface["data"])}
    return types.SimpleNamespace(__array_interface__=interface, owner=array)


def _from_cuda_interface(array: Any, interface: Interface) -> ForeignArray:
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and any(name for name, *_ in interface.get("descr") or ()):
        dtype = np.dtype(interface["descr"])
    shape = tuple(map(operator.index, interface["shape"]))
    strides = tuple(interface.get("strides") or arrays.c_strides(shape, dtype.itemsize))
    address, is_read_only = interface["data"]
    refusal = _read_only(array) if is_read_only else ""
    return ForeignArray(array, address or 0, None, dtype, shape, strides, refusal)


def _interface(array: Any, name: str) -> Interface | None:
    interface: Interface | None = None if isinstance(array, type) else getattr(array, name, None)
    if interface is None:
        return None
    if not isinstance(interface, dict) or not interface.keys() >= {"shape", "typestr", "data"}:
        raise TypeError(f"{name} must be a dict with a shape, a typestr and data")
    if interface.get("mask") is not None:
        raise TypeError(arrays.MASKED)
    return interface


def _gpu_at(address: int, gpu: "Gpu") -> int:
    """Return the GPU of some memory. Some versions of cuda-bindings always answer 0 to this."""
    from cupy.cuda import runtime

    with gpu.context.aside():
        attributes = runtime.pointerGetAttributes(address)
    if attributes.type == _UNREGISTERED:
        raise ValueError("the array claims to be on a GPU, but CUDA does not know its memory")
    return int(attributes.device)


def _read_only(array: Any) -> str:
    return f"this {type(array).__name__} is read-only"


def _no_array(thing: Any) -> TypeError:
    expected = "a NumPy, CuPy or PyTorch array, or one with DLPack, an array interface or a buffer"
    reason = ", whose __array__ may return a copy" if hasattr(type(thing), "__array__") else ""
    return TypeError(f"expected {expected}, not {type(thing).__name__}{reason}")
