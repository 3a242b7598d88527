"""The baseline of the ops: PyTorch's natural calls for each case, on the memory that ours use."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from allreduce.bench.ops.cases import OpCase
from allreduce.bench.ops.workloads import EPS, FACTOR, TOP_K, into_last
from allreduce.bench.timers import BoundCall
from allreduce.bench.torch.tensors import current_cupy_stream

# Binds a workload's arrays, as tensors. The call returns the result, in the last of them or not;
# a sort returns the values too.
TorchVariant = Callable[..., BoundCall]


class TorchBaseline:
    """Runs cases in PyTorch, on a GPU or with None on the CPU."""

    def __init__(self, gpu: int | None, stack: contextlib.ExitStack) -> None:
        """Make CuPy's current stream PyTorch's too, until `stack` closes."""
        self.description = f"PyTorch {torch.__version__}"
        self._gpu = gpu
        if gpu is not None:
            self._stream = current_cupy_stream(gpu)
            stack.enter_context(torch.cuda.stream(self._stream))

    def variants(self, case: OpCase) -> dict[str, TorchVariant]:
        """Return each way that PyTorch has to do the case, by name."""
        return {} if case.format else _VARIANTS.get(case.op, {})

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


def _copy(x: torch.Tensor, out: torch.Tensor) -> BoundCall:
    return functools.partial(out.copy_, x)


def _swiglu(gate: torch.Tensor, up: torch.Tensor, out: torch.Tensor) -> BoundCall:
    return lambda: torch.mul(functional.silu(gate), up, out=out)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> BoundCall:
    return functools.partial(functional.rms_norm, x, weight.shape, weight, EPS)


def _layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, out: torch.Tensor
) -> BoundCall:
    return functools.partial(functional.layer_norm, x, weight.shape, weight, bias, EPS)


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    length: torch.Tensor,
    out: torch.Tensor,
) -> BoundCall:
    # One token sees every key, and with no mask each backend can run.
    options = {"is_causal": queries.shape[2] > 1}
    if keys.shape[1] != queries.shape[1]:
        options["enable_gqa"] = True
    attend = functional.scaled_dot_product_attention
    return functools.partial(attend, queries, keys, values, **options)


def _attention_by(backend: SDPBackend, *tensors: torch.Tensor) -> BoundCall:
    attend = _attention(*tensors)

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            return attend()

    return call


_VARIANTS: dict[str, dict[str, TorchVariant]] = {
    "copy": {"copy_": _copy},
    "add": {"add": into_last(torch.add)},
    "add_row": {"add": into_last(torch.add)},
    "mul": {"mul": into_last(torch.mul)},
    "scale": {"mul": into_last(torch.mul, FACTOR)},
    "exp": {"exp": into_last(torch.exp)},
    "gelu": {"gelu": into_last(torch.ops.aten.gelu.out)},
    "silu": {"silu": into_last(torch.ops.aten.silu.out)},
    "tanh": {"tanh": into_last(torch.tanh)},
    "swiglu": {"silu+mul": _swiglu},
    "cast": {"copy_": _copy},
    "rms_norm": {"rms_norm": _rms_norm},
    "layer_norm": {"layer_norm": _layer_norm},
    "softmax": {"softmax": into_last(torch.softmax, -1)},
    "sum": {"sum": into_last(torch.sum, -1)},
    "linear": {"linear": lambda x, weights, out: functools.partial(functional.linear, x, weights)},
    "argsort": {
        "sort": lambda x, out: functools.partial(torch.sort, x),
        "sort:stable": lambda x, out: functools.partial(torch.sort, x, stable=True),
    },
    "top_k": {"topk": lambda x, out: functools.partial(torch.topk, x, TOP_K)},
    "attention": {
        "sdpa": _attention,
        "sdpa:flash": functools.partial(_attention_by, SDPBackend.FLASH_ATTENTION),
        "sdpa:cudnn": functools.partial(_attention_by, SDPBackend.CUDNN_ATTENTION),
        "sdpa:efficient": functools.partial(_attention_by, SDPBackend.EFFICIENT_ATTENTION),
    },
}
