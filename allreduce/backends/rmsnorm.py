"""The epilogue of `allreduce_rmsnorm`: what follows the sum. Each rank does it alone.

It is fused into a small call's kernel on a GPU, and is else a plan of its own after any allreduce.
"""

import functools
from collections.abc import Sequence

import numpy as np

from allreduce._native import HostStep, LaunchKernel
from allreduce.arrays import ArrayInfo, HostArray, Stream, ceil_div
from allreduce.backends.base import Resources
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan
from allreduce.backends.tiling import Tiling, one_pass_lanes
from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.compiler import THREAD_GROUPS_PER_BLOCK
from allreduce.devices.parameter import Parameter

# A block of a fused kernel trades squares through the states of all its channels.
_MAX_FUSED_PACKS = THREAD_GROUPS_PER_BLOCK * layout.CHANNEL_STRETCHES * layout.WARP_SIZE
_MAX_ROWS = (1 << 31) - 1  # A GPU's blocks.


def row_means(values: HostArray) -> HostArray:
    return np.asarray(values.mean(-1, np.float64, keepdims=True), np.float32)


def normalized(values: HostArray, eps: float) -> HostArray:
    return np.asarray(values * (1 / np.sqrt(row_means(values * values) + eps)))


def can_be_fused(call: CollectiveCall, tiling: Tiling) -> bool:
    """Whether the call has a norm that the allreduce's own kernel can do: see `oneshot_rmsnorm`."""
    if not (
        call.norm_columns and call.part_count and call.on_gpu and tiling.kernel == "oneshot_ll"
    ):
        return False
    fits = bool(tiling.one_pass_lanes) and tiling.slice_units <= _MAX_FUSED_PACKS
    fills_warps = call.norm_columns % (layout.WARP_SIZE * _pack_columns(call)) == 0
    return fits and fills_warps and _is_dense(call)


def parameter_of(call: CollectiveCall, template: layout.Struct) -> Parameter:
    """Return the parameter of a kernel that takes x, the residual, and the weight if any."""
    template.columns, template.eps = call.norm_columns, call.eps
    return Parameter(template, call.arrays, starts=[0] * len(call.arrays))


def with_norm(spec: KernelSpec, call: CollectiveCall, parameter: Parameter) -> KernelSpec:
    """Return the kernel that does the call's norm after what `spec` does."""
    _, residual, weight, *_ = (*(array.dtype for array in call.arrays), "NoWeight")
    view = "dense rows" if _is_dense(call) else parameter.view
    lanes = min(spec.one_pass_lanes, one_pass_lanes(_MAX_FUSED_PACKS, spec.ranks))
    return spec._replace(view=view, one_pass_lanes=lanes, norm=(residual, weight))


def plan_epilogue(call: CollectiveCall, resources: Resources) -> Plan:
    """Return the norm as a plan of its own."""
    if not call.on_gpu:
        return Plan([HostStep(functools.partial(_run_in_numpy, call))])
    rows, packs = (
        call.part_count // call.norm_columns,
        ceil_div(call.norm_columns, _pack_columns(call)),
    )
    if rows > _MAX_ROWS:
        raise ValueError(f"x has {rows:,} rows, which is more than a GPU launches")
    # The states of the GPU's workspace, if it has one, tell the kernel whether the sum failed.
    transports = resources.transports
    workspace = transports.gpu_workspace
    if call.choice.path == "hierarchical":
        workspace = transports.group_workspaces.get(call.choice.transport or "", workspace)
    parameter = parameter_of(call, layout.Call(states=workspace.states.address if workspace else 0))
    gpu = resources.device_for(on_gpu=True)
    spec = with_norm(KernelSpec("rmsnorm", call.dtype), call, parameter)
    lanes = min(max(layout.WARP_SIZE, 1 << (packs - 1).bit_length()), gpu.thread_group_size(spec))
    launch = gpu.prepare(spec, Grid(rows, 1, lanes), parameter.call, call.uses_pdl)
    return Plan([LaunchKernel(launch)], parameter)


def _run_in_numpy(call: CollectiveCall, addresses: Sequence[int], stream: Stream) -> None:
    x, residual, *weight = map(ArrayInfo.in_numpy, call.arrays, addresses)

    def rows_of(array: HostArray) -> HostArray:
        return np.ascontiguousarray(array, np.float32).reshape(-1, call.norm_columns)

    with np.errstate(all="ignore"):
        residual[...] = (rows_of(residual) + rows_of(x)).reshape(residual.shape)
        rows = normalized(rows_of(residual), call.eps)
        x[...] = (rows * rows_of(*weight) if weight else rows).reshape(x.shape)


def _pack_columns(call: CollectiveCall) -> int:
    return layout.GPU_PACK_BYTES // call.arrays[0].itemsize


def _is_dense(call: CollectiveCall) -> bool:
    return call.norm_columns % _pack_columns(call) == 0 and all(
        array.contiguous and array.misalignment % layout.GPU_PACK_BYTES == 0
        for array in call.arrays
    )
