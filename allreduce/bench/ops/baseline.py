"""The baseline of the ops: PyTorch's natural calls for each case, on the memory that ours use."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from allreduce.arrays import CUPY, PYTORCH, Array, Buffer, library_of
from allreduce.bench.ops.cases import OpCase
from allreduce.bench.ops.workloads import EPS, FACTOR, TOP_K
from allreduce.bench.timers import BoundCall
from allreduce.dtypes import dtype_name

# Takes a workload's arrays as tensors and returns the result, in the last of them or not.
TorchVariant = Callable[..., torch.Tensor]


class TorchBaseline:
    """Runs cases in PyTorch, on a GPU or with None on the CPU."""

    def __init__(self, gpu: int | None, stack: contextlib.ExitStack) -> None:
        """Make CuPy's current stream PyTorch's too, until `stack` closes."""
        self.description = f"PyTorch {torch.__version__}"
        self._gpu = gpu
        if gpu is not None:
            self._stream = torch.cuda.ExternalStream(CUPY.current_stream(gpu), gpu)
            stack.enter_context(torch.cuda.stream(self._stream))

    def variants(self, case: OpCase) -> dict[str, TorchVariant]:
        """Return each way that PyTorch has to do the case, by name."""
        return {} if case.format else _VARIANTS.get(case.op, {})

    def tensors(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        """Return tensors over the arrays' memory."""
        tensors = []
        for array in arrays:
            address, _ = library_of(array).inspect(array)
            buffer = Buffer(address, array.nbytes, self._gpu, array)
            tensors.append(PYTORCH.wrap(buffer, array.shape, dtype_name(array.dtype)))
        return tensors

    def replayed(self, call: BoundCall) -> BoundCall:
        """Return a call that launches a graph of this one, where there are graphs."""
        if self._gpu is None:
            return call
        # Only in a capture of its own does PyTorch keep what the calls allocate for the graph.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="relaxed"):
            call()
        replay: BoundCall = graph.replay
        return replay

    def free_cached_memory(self) -> None:
        if self._gpu is not None:
            torch.cuda.empty_cache()


def can_use_gpu() -> bool:
    return bool(torch.cuda.is_available())


def _into(function: Callable[..., torch.Tensor], *arguments: Any) -> TorchVariant:
    return lambda *tensors: function(*tensors[:-1], *arguments, out=tensors[-1])


def _swiglu(gate: torch.Tensor, up: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return torch.mul(functional.silu(gate), up, out=out)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, EPS)


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    length: torch.Tensor,
    out: torch.Tensor,
) -> torch.Tensor:
    # One token sees every key, and with no mask each backend can run.
    options = {"is_causal": queries.shape[2] > 1}
    if keys.shape[1] != queries.shape[1]:
        options["enable_gqa"] = True
    return functional.scaled_dot_product_attention(queries, keys, values, **options)


def _attention_by(backend: SDPBackend, *tensors: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return _attention(*tensors)


_VARIANTS: dict[str, dict[str, TorchVariant]] = {
    "copy": {"copy_": lambda x, out: out.copy_(x)},
    "add": {"add": _into(torch.add)},
    "add_row": {"add": _into(torch.add)},
    "mul": {"mul": _into(torch.mul)},
    "scale": {"mul": _into(torch.mul, FACTOR)},
    "exp": {"exp": _into(torch.exp)},
    "gelu": {"gelu": _into(torch.ops.aten.gelu.out)},
    "silu": {"silu": _into(torch.ops.aten.silu.out)},
    "tanh": {"tanh": _into(torch.tanh)},
    "swiglu": {"silu+mul": _swiglu},
    "cast": {"copy_": lambda x, out: out.copy_(x)},
    "rms_norm": {"rms_norm": _rms_norm},
    "layer_norm": {"layer_norm": _layer_norm},
    "softmax": {"softmax": _into(torch.softmax, -1)},
    "sum": {"sum": _into(torch.sum, -1)},
    "linear": {"linear": lambda x, weights, out: functional.linear(x, weights)},
    "argsort": {
        "sort": lambda x, out: torch.sort(x).indices,
        "sort:stable": lambda x, out: torch.sort(x, stable=True).indices,
    },
    "top_k": {"topk": lambda x, out: torch.topk(x, TOP_K).indices},
    "attention": {
        "sdpa": _attention,
        "sdpa:flash": functools.partial(_attention_by, SDPBackend.FLASH_ATTENTION),
        "sdpa:cudnn": functools.partial(_attention_by, SDPBackend.CUDNN_ATTENTION),
        "sdpa:efficient": functools.partial(_attention_by, SDPBackend.EFFICIENT_ATTENTION),
    },
}
