"""The formats of four-bit floats (E2M1): MXFP4 and NVFP4.

A code is a sign bit above one of eight magnitudes. The magnitudes are doubled here, which makes
them whole, so a *unit* is half a group's scale.
"""

import numpy as np

from allreduce.quant.base import (
    BlockFormat,
    Bytes,
    Floats,
    pack_nibbles,
    read_blocks,
    unpack,
    widen,
    write_blocks,
)

_MAGNITUDES = (0, 1, 2, 3, 4, 6, 8, 12)
_SIGN = np.uint8(8)
_LEVELS = np.array([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], np.float32)  # No -0.0.


def _decode_groups(packed: Bytes, units: Floats) -> Floats:
    return widen(units) * _LEVELS.take(unpack(packed, 4))


def _encode_groups(values: Floats, units: Floats) -> Bytes:
    """Pack for each value the first code whose distance from it, in F32, is least."""
    targets = np.abs(values)
    codes = np.zeros(values.shape, np.uint8)
    least = targets
    for code, magnitude in enumerate(_MAGNITUDES[1:], start=1):
        distances = np.abs(widen(units) * np.float32(magnitude) - targets)
        codes = np.maximum(codes, (distances < least) * np.uint8(code))
        least = np.minimum(least, distances)
    return pack_nibbles(codes | ((values < 0) & (codes != 0)) * _SIGN)


# MXFP4: 32 four-bit floats, times a power of two that is stored as its biased exponent.

_MXFP4_BLOCK = np.dtype([("exponent", "u1"), ("codes", "u1", 16)])
_E8M0_BIAS = 127
_TOP_EXPONENT = 2  # Of a four-bit float, whose greatest value is 1.5 * 2**2.
_MXFP4_UNITS = np.ldexp(0.5, np.arange(256) - _E8M0_BIAS).astype(np.float32)


def _decode_mxfp4(data: Bytes) -> Floats:
    blocks = read_blocks(data, _MXFP4_BLOCK)
    return _decode_groups(blocks["codes"], _MXFP4_UNITS.take(blocks["exponent"]))


def _encode_mxfp4(values: Floats) -> Bytes:
    peaks = np.abs(values).max(axis=1)
    # As in ggml, the logarithm of a peak just below a power of two rounds up to a whole number.
    # Taking it in F64 first gives the same answer with every maths library.
    logarithms = np.log2(peaks.astype(np.float64)).astype(np.float32)
    exponents = np.clip(np.floor(logarithms) - _TOP_EXPONENT + _E8M0_BIAS, 0, 254).astype(np.uint8)
    codes = _encode_groups(values, _MXFP4_UNITS.take(exponents))
    return write_blocks(_MXFP4_BLOCK, exponent=exponents, codes=codes)


MXFP4 = BlockFormat("mxfp4", 32, _MXFP4_BLOCK.itemsize, _decode_mxfp4, _encode_mxfp4)


# NVFP4: four groups of 16 four-bit floats, each times an unsigned eight-bit float (E4M3).

_NVFP4_BLOCK = np.dtype([("scales", "u1", 4), ("codes", "u1", (4, 8))])
_E4M3_BIAS = 7
_E4M3_MIN_NORMAL = 2.0 ** (1 - _E4M3_BIAS)
_E4M3_TOP_BINADE = 0x78
_E4M3_MAX = 0x7E  # 448.
_E4M3_NAN = 0x7F


def _tabulate_nvfp4_units() -> Floats:
    exponents, fractions = np.divmod(np.arange(256) % 128, 8)
    significands = np.where(exponents == 0, fractions, fractions + 8) / 8
    scales = np.ldexp(significands, np.maximum(exponents, 1) - _E4M3_BIAS)
    scales[_E4M3_NAN] = 0  # As ggml reads it.
    units: Floats = (scales / 2).astype(np.float32)
    return units


_NVFP4_UNITS = _tabulate_nvfp4_units()


def _round_to_e4m3(scales: Floats) -> Bytes:
    """Round as ggml does: ties go up, a subnormal stays one, and from 248 on all become 448."""
    # With half a step added, an F32's exponent and top three bits of fraction are the answer.
    normal = ((scales.view(np.uint32) + (1 << 19)) >> 20).astype(np.int32) - (
        (127 - _E4M3_BIAS) << 3
    )
    normal = np.where(normal >= _E4M3_TOP_BINADE, _E4M3_MAX, normal)
    subnormal = np.minimum(scales * np.float32(8 / _E4M3_MIN_NORMAL) + np.float32(0.5), 7)
    return np.where(scales < _E4M3_MIN_NORMAL, subnormal, normal).astype(np.uint8)


def _decode_nvfp4(data: Bytes) -> Floats:
    blocks = read_blocks(data, _NVFP4_BLOCK)
    return _decode_groups(blocks["codes"], _NVFP4_UNITS.take(blocks["scales"])).reshape(-1, 64)


def _encode_nvfp4(values: Floats) -> Bytes:
    groups = values.reshape(-1, 4, 16)
    scales = _round_to_e4m3(np.abs(groups).max(axis=2) / np.float32(6))
    return write_blocks(
        _NVFP4_BLOCK, scales=scales, codes=_encode_groups(groups, _NVFP4_UNITS.take(scales))
    )


NVFP4 = BlockFormat("nvfp4", 64, _NVFP4_BLOCK.itemsize, _decode_nvfp4, _encode_nvfp4)
