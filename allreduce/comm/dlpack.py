"""Reads an array's DLPack export. NumPy's own reader takes neither GPUs, bfloat16 nor FP8."""

import ctypes
import functools
import importlib
from typing import Any

import numpy as np

from allreduce.arrays import Array, ForeignArray, Stream, c_strides

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13  # Of `DLDeviceType`.
_IS_READ_ONLY, _IS_COPIED = 1, 2
_VERSION = 1, 1
LEGACY_STREAM = 1  # The protocols' name for the default stream.

# By `DLDataTypeCode`, the dtypes' names without their bits.
_NUMPY_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
# By code and bits, those that `ml_dtypes` adds.
_FP8_FORMATS = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
_ML_DTYPES = {
    (4, 16): "bfloat16",
    **{(code, 8): f"float8_{name}" for code, name in enumerate(_FP8_FORMATS, start=7)},
}
_BOOL = 6, 8


class _Tensor(ctypes.Structure):
    """`DLTensor`, with which the capsule of DLPack before 1.0 begins."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since the attributes of `pythonapi` are shared by the whole process.
_has_name, _content = (
    ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for name, result in (
        ("PyCapsule_IsValid", ctypes.c_int),
        ("PyCapsule_GetPointer", ctypes.c_void_p),
    )
)


def is_on_gpu(array: Array) -> bool:
    device_type = int(array.__dlpack_device__()[0])
    if device_type not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ValueError(f"DLPack's device type {device_type} is not supported, only CPU and CUDA")
    return device_type in (_CUDA, _CUDA_MANAGED)


def export(array: Array, stream: Stream | None, is_known_writable: bool = False) -> ForeignArray:
    """Return an array's memory, without its GPU. Its producer makes it ready on `stream`.

    Before 1.0, DLPack cannot mark an array as read-only, and immutable ones such as JAX's use that
    version. So those are written only if another protocol has told that they may be.
    """
    name, refusal = type(array).__name__, ""
    # The capsule is never marked as used, so it goes on owning the tensor, and frees it.
    capsule = _capsule_of(array, LEGACY_STREAM if stream == 0 else stream)
    if _has_name(capsule, b"dltensor_versioned"):
        versioned = _VersionedTensor.from_address(_content(capsule, b"dltensor_versioned"))
        if versioned.major != _VERSION[0]:
            raise BufferError(f"it has DLPack {versioned.major}, and not {_VERSION[0]}")
        if versioned.flags & _IS_COPIED:
            raise BufferError("it gave a copy")
        tensor = versioned.tensor
        refusal = f"this {name} is read-only" if versioned.flags & _IS_READ_ONLY else ""
    elif _has_name(capsule, b"dltensor"):
        tensor = _Tensor.from_address(_content(capsule, b"dltensor"))
        if not is_known_writable:
            refusal = f"this {name} is read-only: before 1.0, DLPack cannot tell that it is mutable"
    else:
        raise BufferError("__dlpack__ returned no unused DLPack capsule")

    dtype, shape = _dtype(tensor.code, tensor.bits, tensor.lanes), tensor.shape[: tensor.ndim]
    if tensor.strides:
        # They wrap as they would in C, since CuPy divides negative strides as unsigned numbers.
        given = tensor.strides[: tensor.ndim]
        strides = tuple(ctypes.c_int64(dtype.itemsize * stride).value for stride in given)
    else:
        strides = c_strides(shape, dtype.itemsize)
    address = tensor.data + tensor.byte_offset
    return ForeignArray((array, capsule), address, None, dtype, tuple(shape), strides, refusal)


def _capsule_of(array: Array, stream: Stream | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=_VERSION, copy=False)
    except TypeError:  # This is how the protocol finds a producer from before 1.0.
        return array.__dlpack__(stream=stream)


@functools.cache
def _dtype(code: int, bits: int, lanes: int) -> np.dtype[Any]:
    if (code, bits) in _ML_DTYPES:
        module, name = "ml_dtypes", _ML_DTYPES[code, bits]
    elif (code, bits) == _BOOL:
        module, name = "numpy", "bool"
    else:
        module, name = "numpy", f"{_NUMPY_KINDS.get(code)}{bits}"
    element: type[np.generic] | None = getattr(importlib.import_module(module), name, None)
    if element and lanes == 1:
        return np.dtype(element)
    raise TypeError(
        f"DLPack's dtype of code {code}, {bits} bits and {lanes} lanes is not supported"
    )
