"""What the package knows of NumPy, CuPy and PyTorch: their arrays, dtypes and streams.

It never imports CuPy or PyTorch on its own: a caller who holds their arrays has done so.
"""

import functools
import math
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from allreduce import _native
from allreduce.dtypes import ITEMSIZES, DTypeLike, dtype_name, numpy_dtype, opaque_name
from allreduce.tracing_state import OUTLIVED, Symbol

# An array of NumPy, CuPy or PyTorch. They have no common type, and two of them are optional.
Array: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# A stream as a caller gives it: CuPy's, PyTorch's, a raw handle, or None for the current one.
StreamLike: TypeAlias = Any
Stream: TypeAlias = int  # The raw handle of a CUDA stream. Calls on the CPU pass 0.
# A device as a library names it: None for NumPy, an index for CuPy, and a `torch.device`.
DeviceLike: TypeAlias = Any

MASKED = "masked arrays are not supported: the mask would be ignored"

_ALIGNMENT = 64
_MAX_ELEMENTS_TO_ENUMERATE = 1 << 24


class TensorMeta(NamedTuple):
    """All that a plan depends on in an array, as its library gives it: cheap to read and hash."""

    library: "Library"
    device: DeviceLike
    dtype: DTypeLike
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # Its address modulo `_ALIGNMENT`.


# A `TensorMeta` as a plain tuple, which is much quicker to make. The two compare as equal.
PlainMeta: TypeAlias = tuple[
    "Library", DeviceLike, DTypeLike, tuple[int, ...], tuple[int, ...], int
]


@dataclass(frozen=True)
class ArrayInfo:
    """An array in the package's own terms."""

    gpu: int | None
    dtype: str
    count: int
    axes: tuple[tuple[int, int], ...]  # Extent and stride in bytes; merged, the fastest first.
    misalignment: int
    opaque: str = ""  # Its true dtype, if only its bytes are described.

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def contiguous(self) -> bool:
        return self.axes == ((self.count, self.itemsize),)

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """Its lowest byte, and the one after its highest, counted from its first element."""
        reaches = [(extent - 1) * stride for extent, stride in self.axes]
        return sum(min(0, each) for each in reaches), self.itemsize + sum(
            max(0, each) for each in reaches
        )

    def in_words(self, word_bytes: int) -> "ArrayInfo":
        """Return it as unsigned integers, of which each of its elements is one or more."""
        name = f"uint{8 * word_bytes}"
        count, axes = _split_elements(self.count, self.axes, self.itemsize, word_bytes)
        return ArrayInfo(self.gpu, name, count, axes, self.misalignment)

    def in_numpy(self, address: int) -> Array:
        """Return the elements at an address, in their order but with the merged axes."""
        return numpy_at(address, self.dtype, *zip(*reversed(self.axes), strict=True))


@dataclass(eq=False)
class Buffer:
    """Raw memory for a library to wrap. The arrays keep this object, and so `owner`, alive."""

    address: int
    nbytes: int
    gpu: int | None
    owner: object

    def _interface(self, for_gpu: bool) -> dict[str, Any]:
        if for_gpu != (self.gpu is not None):
            raise AttributeError("the buffer lies on the other kind of device")
        data = (self.address, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface(for_gpu=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(for_gpu=True)


@dataclass(eq=False, slots=True)
class ForeignArray:
    """The memory that any other kind of array has exported. Only the collectives take these."""

    owner: object  # While this lives, the memory is neither freed nor moved.
    address: int
    gpu: int | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    refusal: str = ""  # Why it must not be written, if it must not.
    stream: Stream | None = None  # That on which its producer uses it, if that is known.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Library(Protocol):
    """An array library: how to read its arrays, and how to make them."""

    strides_count_elements: bool

    def inspect(self, array: Array, writes: bool = True) -> tuple[int, PlainMeta]:
        """Return the array's address and metadata, or raise why it cannot be used."""

    def gpu_index(self, device: DeviceLike) -> int | None: ...

    def current_stream(self, gpu: int) -> Stream: ...

    def wrap(self, buffer: Buffer, shape: tuple[int, ...], dtype: str) -> Array:
        """Return an array over the start of a buffer."""

    def empty(self, shape: tuple[int, ...], dtype: str, device: DeviceLike) -> Array:
        """Return a new array on a device, which is named as in a `TensorMeta`."""

    def as_numpy(self, array: Array) -> HostArray:
        """Return a NumPy array over the memory of a CPU array."""


class _NumPy:
    """The `Library` of `numpy.ndarray`."""

    strides_count_elements = False

    def inspect(self, array: Array, writes: bool = True) -> tuple[int, PlainMeta]:
        if writes and not array.flags.writeable:
            raise ValueError("the array is read-only, and the result is written to it")
        address = array.ctypes.data
        return address, (self, None, array.dtype, array.shape, array.strides, address % _ALIGNMENT)

    def gpu_index(self, device: None) -> None:
        return None

    def current_stream(self, gpu: int) -> Stream:
        raise TypeError("NumPy has no streams")

    def wrap(self, buffer: Buffer, shape: tuple[int, ...], dtype: str) -> Array:
        return np.ndarray(shape, numpy_dtype(dtype), np.asarray(buffer).data)

    def empty(self, shape: tuple[int, ...], dtype: str, device: None) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def as_numpy(self, array: Array) -> HostArray:
        return np.asarray(array)  # A subclass may give the operators other meanings.


class _CuPy:
    """The `Library` of `cupy.ndarray`."""

    strides_count_elements = False

    def inspect(self, array: Array, writes: bool = True) -> tuple[int, PlainMeta]:
        memory = array.data
        address = memory.ptr
        meta = self, memory.device_id, array.dtype, array.shape, array.strides, address % _ALIGNMENT
        return address, meta

    def gpu_index(self, device: int) -> int:
        return device

    def current_stream(self, gpu: int) -> Stream:
        stream: int = sys.modules["cupy"].cuda.get_current_stream(gpu).ptr
        return stream

    def wrap(self, buffer: Buffer, shape: tuple[int, ...], dtype: str) -> Array:
        cupy = sys.modules["cupy"]
        memory = cupy.cuda.UnownedMemory(buffer.address, buffer.nbytes, buffer, buffer.gpu)
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        # CuPy makes no array of FP8, but views bytes as one.
        made_as = "uint8" if ITEMSIZES[dtype] == 1 else dtype
        return cupy.ndarray(shape, numpy_dtype(made_as), pointer).view(numpy_dtype(dtype))

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Array:
        cupy = sys.modules["cupy"]
        if cupy.cuda.runtime.getDevice() == device:
            return cupy.ndarray(shape, numpy_dtype(dtype))
        with cupy.cuda.Device(device):
            return cupy.ndarray(shape, numpy_dtype(dtype))

    def as_numpy(self, array: Array) -> HostArray:
        raise TypeError("CuPy has no CPU arrays")


class _Foreign(_CuPy):
    """The `Library` of `ForeignArray`. It passes for NumPy or CuPy, and so shares their plans."""

    def inspect(self, array: ForeignArray, writes: bool = True) -> tuple[int, PlainMeta]:
        if writes and array.refusal:
            raise ValueError(f"the result is written to the array, but {array.refusal}")
        library, misalignment = NUMPY if array.gpu is None else CUPY, array.address % _ALIGNMENT
        meta = library, array.gpu, array.dtype, array.shape, array.strides, misalignment
        return array.address, meta


class _PyTorch:
    """The `Library` of `torch.Tensor`."""

    strides_count_elements = True

    def inspect(self, array: Array, writes: bool = True) -> tuple[int, PlainMeta]:
        if array.layout is not sys.modules["torch"].strided or array.is_nested:
            raise TypeError("sparse and nested tensors are not supported; pass a dense tensor")
        if array.is_neg():
            raise ValueError("the tensor is a lazily negated view; call resolve_neg() first")
        if array.is_conj():
            raise ValueError("the tensor is a lazily conjugated view; call resolve_conj() first")
        address = array.data_ptr()
        if not address and array.numel():
            raise ValueError("the tensor has no memory of its own, as a meta tensor or DTensor")
        meta = self, array.device, array.dtype, array.shape, array.stride(), address % _ALIGNMENT
        return address, meta

    def gpu_index(self, device: DeviceLike) -> int | None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"tensors on '{device}' are not supported, only on cpu and cuda")
        return int(device.index) if device.type == "cuda" else None

    def current_stream(self, gpu: int) -> Stream:
        # What PyTorch's own compiler calls; the public way builds an object for each call.
        stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu)
        return stream

    def wrap(self, buffer: Buffer, shape: tuple[int, ...], dtype: str) -> Array:
        torch = sys.modules["torch"]
        if buffer.gpu is None:
            raw = torch.from_numpy(np.asarray(buffer))
        else:
            raw = torch.as_tensor(buffer, device=torch.device("cuda", buffer.gpu))
        nbytes = math.prod(shape) * ITEMSIZES[dtype]
        return raw[:nbytes].view(getattr(torch, dtype)).view(shape).detach()

    def empty(self, shape: tuple[int, ...], dtype: str, device: DeviceLike) -> Array:
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def as_numpy(self, array: Array) -> HostArray:
        torch = sys.modules["torch"]
        if array.dtype == torch.bfloat16:
            return np.asarray(array.detach().view(torch.int16).numpy()).view(
                numpy_dtype("bfloat16")
            )
        return np.asarray(array.detach().numpy())


NUMPY: Library = _NumPy()
CUPY: Library = _CuPy()
PYTORCH: Library = _PyTorch()
FOREIGN: Library = _Foreign()


_libraries: dict[type, Library] = {}


def library_of(array: Array) -> Library:
    kind = type(array)
    return _libraries.get(kind) or library_of_type(kind)


def library_of_type(kind: type) -> Library:
    if kind not in _libraries:
        library = _find_library(kind)
        if library is None:
            raise TypeError(f"expected a NumPy, CuPy or PyTorch array, not {kind.__name__}")
        _show_to_executor(kind, library)
        _libraries[kind] = library
    return _libraries[kind]


def has_library(kind: type) -> bool:
    """Whether arrays of this class can be read as they are, without an export."""
    return kind in _libraries or _find_library(kind) is not None


def _show_to_executor(kind: type, library: Library) -> None:
    """Let warm calls read arrays of this class, and their streams: see `csrc/host/arrays.cpp`."""
    if library is CUPY:
        current_stream = sys.modules["cupy"].cuda.get_current_stream  # It has no Python frame.
        _native.register_array_type(kind, _native.Library.cupy, current_stream)
    else:
        reader = _native.Library.numpy if library is NUMPY else _native.Library.pytorch
        _native.register_array_type(kind, reader, library.current_stream)


def _find_library(kind: type) -> Library | None:
    def derives_from(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if issubclass(kind, Symbol):  # First, since a traced tensor is a tensor too.
        raise TypeError(OUTLIVED)
    if derives_from("numpy.ma", "MaskedArray"):
        raise TypeError(MASKED)
    if issubclass(kind, np.ndarray):
        return NUMPY
    if derives_from("cupy", "ndarray"):
        return CUPY
    if derives_from("torch", "Tensor"):
        return PYTORCH
    return FOREIGN if kind is ForeignArray else None


def locate(array: Array) -> tuple[Library, int | None]:
    """Return an array's library, and its GPU's index if it has one."""
    library = library_of(array)
    if library is NUMPY:
        return library, None
    if library is FOREIGN:
        return NUMPY if array.gpu is None else CUPY, array.gpu
    return library, library.gpu_index(array.data.device_id if library is CUPY else array.device)


def numpy_at(address: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """Return a NumPy array over CPU memory that something else keeps alive."""
    interface = {
        "version": 3,
        "typestr": f"|V{ITEMSIZES[dtype]}",
        "shape": tuple(shape),
        "strides": tuple(strides),
        "data": (address or 1, False),  # An empty tensor has no address, and NumPy wants one.
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(numpy_dtype(dtype))


def dtype_of(library: Library, name: str) -> DTypeLike:
    """Return a dtype as a library's arrays have it."""
    return getattr(sys.modules["torch"], name) if library is PYTORCH else numpy_dtype(name)


def describe(meta: PlainMeta, writes: bool = True, only_moves: bool = False) -> ArrayInfo:
    """Check that such an array can be read, and if need be written, and describe it.

    If a call `only_moves` it, it may have any dtype.
    """
    library, device, dtype, shape, strides, misalignment = meta
    opaque = opaque_name(dtype) if only_moves else ""
    name, gpu = "uint8" if opaque else dtype_name(dtype), library.gpu_index(device)
    itemsize, count = dtype.itemsize if opaque else ITEMSIZES[name], math.prod(shape)
    if gpu is not None and count and not library.strides_count_elements and not opaque:
        offsets = [stride for extent, stride in zip(shape, strides, strict=True) if extent > 1]
        if any(offset % itemsize for offset in (misalignment, *offsets)):
            raise _misaligned(itemsize)
    if library.strides_count_elements:
        strides = tuple(stride * itemsize for stride in strides)
    axes = _merge_axes(shape, strides) if count > 1 else ((count, itemsize),)
    if writes and _may_overlap(axes, itemsize):
        raise ValueError(
            f"the array's elements overlap in memory (shape {tuple(shape)}, strides {strides}), "
            "as after a broadcast or expand; pass a copy"
        )
    if opaque:
        count, axes = _split_elements(count, axes, itemsize, 1)
    return ArrayInfo(gpu, name, count, axes, misalignment, opaque)


def require_aligned(
    library: Library, described: Sequence[ArrayInfo], addresses: Sequence[int]
) -> None:
    """Check the addresses of GPU arrays that were described without their alignment."""
    if not library.strides_count_elements:
        for array, address in zip(described, addresses, strict=True):
            if array.count and address % array.itemsize:
                raise _misaligned(array.itemsize)


def _misaligned(itemsize: int) -> ValueError:
    return ValueError(f"the GPU array's elements are not aligned to their {itemsize} bytes")


def streams_for(library: Library, gpu: int | None, stream: StreamLike) -> tuple[int, int]:
    """Return the current stream of an array's library, and the stream of a call on the array."""
    if gpu is None:
        if stream is not None:
            raise ValueError("a stream was given, but the array is on the CPU")
        return 0, 0
    current = library.current_stream(gpu)
    return current, current if stream is None else stream_handle(stream)


def stream_handle(stream: StreamLike) -> int:
    """Return the raw handle of a CuPy or PyTorch stream, or the handle itself."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or handle < 0:
        raise TypeError(f"stream must be a CuPy or PyTorch stream or a raw handle, not {stream!r}")
    return handle


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the strides of a contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def _merge_axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent == 1:
            continue
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * extent, axes[-1][1])
        else:
            axes.append((extent, stride))
    return tuple(axes)


def _split_elements(
    count: int, axes: tuple[tuple[int, int], ...], itemsize: int, word_bytes: int
) -> tuple[int, tuple[tuple[int, int], ...]]:
    """Return an array's count and axes, once each element is cut into words."""
    words = itemsize // word_bytes
    (extent, stride), *slower = axes
    if stride == itemsize:
        return count * words, ((extent * words, word_bytes), *slower)
    return count * words, ((words, word_bytes), *axes) if words > 1 else axes


def _may_overlap(axes: tuple[tuple[int, int], ...], itemsize: int) -> bool:
    span = itemsize
    for extent, stride in sorted(axes, key=lambda axis: abs(axis[1])):
        if abs(stride) < span:
            break
        span += (extent - 1) * abs(stride)
    else:
        return False
    # Axes that interleave may still miss each other, which only their offsets can show.
    if math.prod(extent for extent, _ in axes) > _MAX_ELEMENTS_TO_ENUMERATE:
        return True
    offsets = functools.reduce(
        np.add.outer, (np.arange(extent) * stride for extent, stride in axes)
    )
    return bool(np.diff(np.sort(offsets, axis=None)).min() < itemsize)
