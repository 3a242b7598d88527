"""What each op should give, by PyTorch in F64, SciPy, gguf or plain indexing.

Nothing here calls an op, or the package's block formats.
"""

import math

import gguf
import numpy as np
import scipy.linalg
import torch
from torch.nn import functional

from allreduce.ops import Quantized
from support import op_bounds
from support.op_harness import Expectation, keeps_bits
from support.reference import numpy_dtype

_FP4 = np.array(gguf.quants.NVFP4.kvalues, np.float32)


def decode(data, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    shape = gguf.quants.quant_shape_from_byte_shape(data.shape, kind)
    blocks = np.ascontiguousarray(data).reshape(1, -1)
    if blocks.size == 0:
        return np.zeros(shape, np.float32)
    with np.errstate(all="ignore"):
        values = _decode_q1_0(blocks) if name == "q1_0" else gguf.quants.dequantize(blocks, kind)
    return values.reshape(shape)


def encode(values, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    shape = gguf.quants.quant_shape_to_byte_shape(values.shape, kind)
    # Adding 0 rids gguf of -0.0, which as the first of a block of zeros it treats unlike ggml.
    row = values.astype(np.float32).reshape(1, -1) + np.float32(0)
    if row.size == 0:
        return np.zeros(shape, np.uint8)
    own = {"q1_0": _encode_q1_0, "nvfp4": _encode_nvfp4}.get(name)  # gguf has no quantiser.
    return (own(row) if own else gguf.quants.quantize(row, kind)).reshape(shape)


def _decode_q1_0(data):
    blocks, places = data.reshape(-1, 18), np.arange(128)
    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
    return np.where(blocks[:, 2 + places // 8] >> (places % 8) & 1, scales, -scales)


def _encode_q1_0(values):
    columns = values.reshape(-1, 128).T
    totals = np.zeros(columns.shape[1], np.float32)
    blocks = np.zeros((len(totals), 18), np.uint8)
    for index, column in enumerate(columns):
        totals += np.abs(column)
        blocks[column >= 0, 2 + index // 8] |= 1 << index % 8
    blocks[:, :2] = (totals / 128).astype("<f2")[:, None].view(np.uint8)
    return blocks


def _encode_nvfp4(values):
    groups = values.reshape(-1, 4, 16)
    scales = gguf.quants.NVFP4.fp32_to_ue4m3(np.abs(groups).max(-1) / 6)
    levels = gguf.quants.NVFP4.ue4m3_to_fp32(scales)[..., None, None] * _FP4
    codes = np.abs(levels - groups[..., None]).argmin(-1).astype(np.uint8)
    return np.hstack([scales, (codes[..., :8] + 16 * codes[..., 8:]).reshape(-1, 32)])


def _values(array):
    return decode(array.data, array.format) if isinstance(array, Quantized) else array


def _convert(array, dtype):
    if dtype is None or array.dtype.name == dtype:
        return array
    narrowed = torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype))
    return narrowed.float().numpy().astype(numpy_dtype(dtype))


def _set_rows(table, indices, rows):
    if isinstance(table, Quantized):
        return Quantized(_set_rows(table.data, indices, encode(rows, table.format)), table.format)
    table = table.copy()
    table[indices] = _convert(rows, table.dtype.name)
    return table


def _repeat(x, shape):
    x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
    places = [np.arange(large) % max(small, 1) for small, large in zip(x.shape, shape, strict=True)]
    return x[np.ix_(*places)]


def _argsort(x, descending=False):
    return torch.argsort(_tensor(x), dim=-1, descending=descending, stable=True).numpy()


_EXACT = {
    "repeat": _repeat,
    "copy": lambda x: x,
    "concat": np.concatenate,
    "cast": _convert,
    "get_rows": lambda table, indices, dtype=None: _convert(_values(table)[indices], dtype),
    "set_rows": _set_rows,
    "take_along": lambda x, indices: np.take_along_axis(x, indices, -1),
    "argmax": lambda x: _tensor(x).argmax(-1).numpy(),
    "argsort": _argsort,
    "top_k": lambda x, k, descending=True: _argsort(x, descending)[..., :k],
    "quantize": lambda x, name: Quantized(encode(x, name.lower()), name.lower()),
    "dequantize": lambda blocks, dtype=None: _convert(_values(blocks), dtype),
}


def _gelu(x, approximate=False):
    """`functional.gelu` makes NaN of inf in some of its loops."""
    if approximate:
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return x * torch.special.ndtr(x)


def _repeat_back(x, shape):
    """Each element is added to the one of which `repeat` would have made it a copy."""
    totals = torch.zeros(math.prod(shape), dtype=x.dtype)
    origins = _repeat(np.arange(len(totals)).reshape(shape), x.shape)
    return totals.index_add(0, torch.from_numpy(origins.ravel()), x.ravel()).reshape(shape)


def _norm(function, default_eps):
    def norm(x, weight=None, bias=None, eps=default_eps):
        normed = function(x, x.shape[-1:], eps=eps)
        return normed * (1 if weight is None else weight) + (0 if bias is None else bias)

    return norm


def _rope(x, positions, base=10000.0, pairing="halves", dims=None, frequencies=None):
    dims = dims or x.shape[-1]
    if frequencies is None:
        frequencies = base ** (-torch.arange(0, dims, 2, dtype=torch.float64) / dims)
    angles = (positions.float()[..., None, None] * frequencies.float()).double()
    halves = slice(dims // 2), slice(dims // 2, dims)
    real, imaginary = halves if pairing == "halves" else (slice(0, dims, 2), slice(1, dims, 2))
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles)
    result = x.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def _fwht(x):
    """A Hadamard matrix is the Kronecker product of two, which spares building a huge one."""
    size = x.shape[-1]
    low = min(size, 128)
    left, right = (torch.from_numpy(scipy.linalg.hadamard(n, float)) for n in (size // low, low))
    return (left @ x.unflatten(-1, (size // low, low)) @ right).flatten(-2) / math.sqrt(size)


def _attention(q, k, v, length=None, causal=True, scale=None):
    tokens, context = q.shape[-3], k.shape[-3]
    limits = torch.as_tensor(context if length is None else length)[..., None, None, None]
    if causal:
        limits = limits - tokens + 1 + torch.arange(tokens)[:, None]
    if q.numel() == 0:
        return q
    q, k, v = (each.nan_to_num().transpose(-3, -2) for each in (q, k, v))
    visible = torch.arange(context) < limits
    result = functional.scaled_dot_product_attention(
        q, k, v, visible.expand(*q.shape[:-1], context), scale=scale, enable_gqa=True
    )
    return result.transpose(-3, -2)


def _conv_transpose_1d(x, w, **options):
    batch = x.shape[:-2]
    result = functional.conv_transpose1d(x.reshape(math.prod(batch), *x.shape[-2:]), w, **options)
    return result.reshape(*batch, *result.shape[1:])


_ROUNDED = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "exp", "sqrt")},
    **{name: getattr(torch, name) for name in ("relu", "sigmoid", "tanh")},
    "scale": lambda x, factor: x * factor,
    "clamp": lambda x, low=None, high=None: x.clamp(low, high),
    "silu": functional.silu,
    "gelu": _gelu,
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "reglu": lambda gate, up: gate.relu() * up,
    "geglu": lambda gate, up, approximate=False: _gelu(gate, approximate) * up,
    "repeat_back": _repeat_back,
    "rms_norm": _norm(functional.rms_norm, 1e-6),
    "layer_norm": _norm(functional.layer_norm, 1e-5),
    "softmax": lambda x, mask=0, scale=1.0: torch.softmax(x * scale + mask, -1),
    "sum": lambda x, axis=-1, keepdims=False: x.sum(axis, keepdims),
    "mean": lambda x, axis=-1, keepdims=False: x.mean(axis, keepdims),
    "rope": _rope,
    "fwht": _fwht,
    "linear": lambda x, w: x @ w.T,
    "linear_indexed": lambda x, w, experts: (w[experts] @ x[..., None])[..., 0],
    "attention": _attention,
    "conv_transpose_1d": _conv_transpose_1d,
}
_PROMOTING = ("add", "sub", "mul", "div", "swiglu", "reglu", "geglu")


def _tensor(value):
    """Arrays become F64 or int64 tensors, and Python's floats are taken as F32."""
    value = _values(value)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.astype("i8" if value.dtype.kind == "i" else "f8", order="C"))
    return float(np.float32(value)) if isinstance(value, float) else value


def _result_type(op, args):
    operands = args if op in _PROMOTING else args[:1]
    dtypes = {each.dtype for each in operands if isinstance(each, np.ndarray)}
    return dtypes.pop() if len(dtypes) == 1 and op != "fwht" else np.dtype(np.float32)


def expect(op, args, kwargs):
    with np.errstate(all="ignore"):
        if op_bounds.is_exact(op):
            result = _EXACT[op](*args, **kwargs)
            return Expectation(result, bitwise=keeps_bits(op, args, result))
        tensors = {name: _tensor(each) for name, each in kwargs.items()}
        exact = _ROUNDED[op](*map(_tensor, args), **tensors).numpy()
    slack = op_bounds.slack_of(op, exact, args, kwargs)
    return Expectation(np.empty(exact.shape, _result_type(op, args)), exact, slack)
