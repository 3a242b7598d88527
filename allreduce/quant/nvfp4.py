"""NVFP4: four groups of 16 four-bit floats, each times an unsigned eight-bit float (E4M3)."""

import numpy as np

from allreduce.quant import fp4
from allreduce.quant.base import Bytes, Floats, Format
from allreduce.quant.packing import read_blocks, write_blocks

_BLOCK = np.dtype([("scales", "u1", 4), ("codes", "u1", (4, 8))])
_BIAS = 7
_LEAST_NORMAL = 2.0 ** (1 - _BIAS)
_TOP_BINADE = 0x78
_GREATEST = 0x7E  # 448.
_NAN = 0x7F


def _tabulate_units() -> Floats:
    exponents, fractions = np.divmod(np.arange(256) % 128, 8)
    significands = np.where(exponents == 0, fractions, fractions + 8) / 8
    scales = np.ldexp(significands, np.maximum(exponents, 1) - _BIAS)
    scales[_NAN] = 0  # As ggml reads it.
    units: Floats = (scales / 2).astype(np.float32)
    return units


_UNITS = _tabulate_units()


def _round_scales(scales: Floats) -> Bytes:
    """Round as ggml does: ties go up, a subnormal stays one, and from 248 on all become 448."""
    # With half a step added, an F32's exponent and top three bits of fraction are the answer.
    normal = ((scales.view(np.uint32) + (1 << 19)) >> 20).astype(np.int32) - ((127 - _BIAS) << 3)
    normal = np.where(normal >= _TOP_BINADE, _GREATEST, normal)
    subnormal = np.minimum(scales * np.float32(8 / _LEAST_NORMAL) + np.float32(0.5), 7)
    return np.where(scales < _LEAST_NORMAL, subnormal, normal).astype(np.uint8)


def _decode(data: Bytes) -> Floats:
    blocks = read_blocks(data, _BLOCK)
    return fp4.decode_groups(blocks["codes"], _UNITS.take(blocks["scales"])).reshape(-1, 64)


def _encode(values: Floats) -> Bytes:
    groups = values.reshape(-1, 4, 16)
    scales = _round_scales(np.abs(groups).max(axis=2) / np.float32(6))
    return write_blocks(_BLOCK, scales=scales, codes=fp4.encode_groups(groups, _UNITS.take(scales)))


FORMAT = Format("nvfp4", 64, _BLOCK.itemsize, _decode, _encode)
