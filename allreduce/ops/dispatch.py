"""The eager call of an op: it checks the operands, makes the result, and runs on their device.

The check and the GPU's plan depend only on the operands' metadata, so they are made once for each.
A call like an earlier one runs none of this, but `csrc/host/warm_ops.cpp`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np

from allreduce._native import Step, WarmOps
from allreduce.arrays import (
    NUMPY,
    PYTORCH,
    Array,
    ArrayInfo,
    DeviceLike,
    Library,
    TensorMeta,
    describe,
    dtype_of,
    library_of,
)
from allreduce.comm.overlap import overlaps
from allreduce.dtypes import DTypeLike
from allreduce.ops.memory import Allocator, allocator
from allreduce.ops.op import LocalOp, Op
from allreduce.ops.quantized import HostOperand, Quantized
from allreduce.ops.settings import is_number, read_each
from allreduce.ops.view import NUMBER, PACK_BYTES, RESULT, Shape, TensorView, contiguous, float_bits
from allreduce.quant import FORMATS
from allreduce.tracing_state import thread, untraced_call

if TYPE_CHECKING:
    from allreduce.ops.gpu import LoadedPlan

# An array of any library, a `Quantized`, a number, or None where an operand is optional.
Operand: TypeAlias = Any

_MAX_CHECKED_CALLS = 4096
_CPU_PACK_BYTES = 1  # NumPy computes there, so one check and one program serve every address.

_new = tuple.__new__  # Three times as quick as a named tuple's own constructor.


class OperandMeta(NamedTuple):
    """The `TensorMeta` of an op's array, and its block format if it is quantised."""

    library: Library
    device: DeviceLike
    dtype: DTypeLike  # If it is quantised, this and the next two describe its bytes.
    shape: Shape
    strides: Shape  # As its library counts them.
    misalignment: int  # Its address modulo a pack.
    block_format: str | None

    @property
    def tensor(self) -> TensorMeta:
        return TensorMeta(
            self.library, self.device, self.dtype, self.shape, self.strides, self.misalignment
        )

    def with_format(self, block_format: str | None) -> "OperandMeta":
        """Return what `_replace` would, in a fraction of its time."""
        return _new(OperandMeta, self[:-1] + (block_format,))  # noqa: RUF005


# What a call has in a slot: an array, a number (`NUMBER`), or nothing.
SlotMeta: TypeAlias = OperandMeta | str | None


class WarmOp(NamedTuple):
    """What native code needs to make a checked call again."""

    allocate_result: Allocator
    result_format: str | None  # If it is quantised.
    compute: Callable[[Operand, Sequence[Operand]], Operand]  # On the CPU.
    gpu: int | None = None
    context: int = 0
    steps: Sequence[Step] = ()
    allocate_scratch: Allocator | None = None


class CheckedCall:
    """A call that its op accepts, with all that follows from its metadata. `check` caches these.

    `metas` and `views` have the result in the first slot, and then the operands.
    """

    def __init__(self, op: Op, metas: tuple[SlotMeta, ...], settings: tuple[Any, ...]) -> None:
        self.op = op
        self.settings = dict(zip(op.settings, settings, strict=True))
        arrays = {slot: meta for slot, meta in enumerate(metas) if isinstance(meta, OperandMeta)}
        self._infos = {slot: _describe(op, meta, slot) for slot, meta in arrays.items()}
        self.views = [
            TensorView(NUMBER, slot=slot) if meta is NUMBER else None
            for slot, meta in enumerate(metas)
        ]
        for slot, meta in arrays.items():
            self.views[slot] = _view(meta, self._infos[slot], slot)
        self.result = op.result_of(self.views[1:], self.settings)
        self.library, self.device, self.gpu = self._common_device(list(arrays.values()))
        if (out := self.views[RESULT]) is None:
            self.views[RESULT] = contiguous(*self.result, RESULT)
        elif (out.dtype, out.shape) != self.result:
            kind = ValueError if out.dtype == self.result.dtype else TypeError
            raise kind(f"out must be {_spell(*self.result)}, not {_spell(out.dtype, out.shape)}")

    @functools.cached_property
    def loaded(self) -> "LoadedPlan":
        """The call's plan, loaded on its GPU."""
        from allreduce.ops.gpu import LoadedPlan, gpu_at

        assert isinstance(self.op, LocalOp)
        assert self.gpu is not None
        gpu = gpu_at(self.gpu)
        plan = gpu.new_plan()
        if all(self.result.shape):
            self.op.on_gpu(plan, *self.views, **self.settings)
        return LoadedPlan(gpu, plan)

    @functools.cached_property
    def warm(self) -> WarmOp:
        result = contiguous(*self.result, RESULT)
        block_format = result.dtype if result.is_quantized else None
        stored = result.as_bytes() if block_format else result
        warm = WarmOp(allocator(stored, self.library, self.device), block_format, self.compute)
        if self.gpu is None:
            return warm
        from allreduce.ops.gpu import gpu_at

        warm = warm._replace(gpu=self.gpu, context=gpu_at(self.gpu).context.handle)
        if not isinstance(self.op, LocalOp):
            return warm
        scratch = TensorView("uint8", (self.loaded.scratch_bytes,))
        allocate = allocator(scratch, self.library, self.device) if scratch.count else None
        return warm._replace(steps=self.loaded.steps, allocate_scratch=allocate)

    @functools.cached_property
    def result_meta(self) -> OperandMeta:
        """The metadata of the array that `new_result` makes."""
        meta: OperandMeta = meta_of(contiguous(*self.result, RESULT), self.library, self.device)
        return meta

    @functools.cached_property
    def result_view(self) -> TensorView | None:
        """The result as a later op would see it."""
        if RESULT in self._infos:
            return self.views[RESULT]
        return _view(self.result_meta, describe(self.result_meta.tensor), RESULT)

    def new_result(self) -> Operand:
        dtype, shape = self.result
        if dtype not in FORMATS:
            return self.library.empty(shape, dtype, self.device)
        stored = contiguous(dtype, shape, RESULT).as_bytes().shape
        return Quantized(self.library.empty(stored, "uint8", self.device), dtype)

    def compute(self, out: Operand, operands: Sequence[Operand]) -> Operand:
        """Fill the result on the CPU, and return it."""
        assert isinstance(self.op, LocalOp)
        if not all(self.result.shape):
            return out
        try:
            with np.errstate(all="ignore"):  # As on a GPU, inf and NaN are results like any other.
                arrays = (_as_numpy(each, self.library) for each in (out, *operands))
                self.op.on_cpu(*arrays, **self.settings)
        except IndexError as error:
            raise named(error, self.op, operands) from None
        return out

    def require_apart(self, addresses: Sequence[int]) -> None:
        """Raise if the result overlaps an operand, unless it is one that may be in place."""
        out, start = self._infos[RESULT], addresses[RESULT]
        for slot, info in self._infos.items():
            distance = addresses[slot] - start
            is_near = out.span[0] - info.span[1] < distance < out.span[1] - info.span[0]
            if slot == RESULT or not is_near:
                continue
            name = self.op.operand_name(slot - 1)
            is_same = not distance and (info.axes, info.itemsize) == (out.axes, out.itemsize)
            if is_same and name in self.op.in_place:
                continue
            if any(overlaps((out, info), (start, addresses[slot]))):
                raise ValueError(f"the result shares memory with {name}; pass a copy")

    def _common_device(self, metas: list[OperandMeta]) -> tuple[Library, DeviceLike, int | None]:
        gpus = {info.gpu for info in self._infos.values()}
        if len(gpus) > 1:
            devices = sorted("the CPU" if gpu is None else f"GPU {gpu}" for gpu in gpus)
            raise ValueError(f"the arrays must be on one device, not on {' and '.join(devices)}")
        if len({meta.library for meta in metas}) > 1:
            raise TypeError("the arrays must be of one library: NumPy, CuPy or PyTorch")
        return metas[0].library, metas[0].device, gpus.pop()


class BoundCall(NamedTuple):
    """A checked call, with its result and the address in each slot."""

    checked: CheckedCall
    out: Operand
    addresses: list[int]


def bind(op: Op, operands: Sequence[Operand], out: Operand, settings: Sequence[Any]) -> BoundCall:
    """Check a call, and make its result unless it has one. Nothing is launched."""
    try:
        inspected = [inspect(out, writes=True), *map(inspect, operands)]
        addresses = [address for address, _ in inspected]
        metas = tuple([meta for _, meta in inspected])
        checked = check(op, metas, read_each(op.settings, settings) if settings else ())
        if out is not None:
            checked.require_apart(addresses)
    except (TypeError, ValueError, OverflowError) as error:
        raise named(error, op, operands, out) from None
    if out is None:
        out = checked.new_result()
        addresses[RESULT] = inspect(out)[0]
    return _new(BoundCall, (checked, out, addresses))


def _apply_cold(
    op: LocalOp, operands: tuple[Operand, ...], out: Operand, *settings: Any
) -> Operand:
    """Make a call that the warm path has declined: a first one, a traced one, or a wrong one."""
    if tracer := thread.tracer:
        return tracer.record(op, operands, out, settings)
    checked, result, addresses = bind(op, operands, out, settings)
    try:
        warm = checked.warm  # It plans the op for a GPU.
    except ValueError as error:
        raise named(error, op, operands) from None
    _warm_ops.remember(op, operands, out, settings, warm)
    if checked.gpu is None:
        return checked.compute(result, operands)
    checked.loaded.run(addresses, checked.library, checked.device)
    return result


_warm_ops = WarmOps(functools.partial(untraced_call, _apply_cold))

# `apply(op, operands, out, *settings)` runs an op, and returns its result. Settings come in the
# order of `op.settings`.
apply = _warm_ops.apply


def checked_result(
    op: Op, operands: tuple[Operand, ...], out: Operand, settings: tuple[Any, ...]
) -> Operand:
    """Check a call of an op that the caller runs itself, and return `out` or a new result."""
    result = _warm_ops.result(op, operands, out, settings)
    return untraced_call(_cold_result, op, operands, out, settings) if result is None else result


def _cold_result(
    op: Op, operands: tuple[Operand, ...], out: Operand, settings: tuple[Any, ...]
) -> Operand:
    checked, result, _ = bind(op, operands, out, settings)
    _warm_ops.remember(op, operands, out, settings, checked.warm)
    return result


def named(error: Exception, op: Op, operands: Sequence[Operand], out: Operand = None) -> Exception:
    """Return an error like this one that names the op and its operands."""
    shown = [_show(each) for each in operands if each is not None]
    if out is not None and not any(out is each for each in operands):
        shown.append(f"out={_show(out)}")
    kind = ValueError if isinstance(error, OverflowError) else type(error)
    return kind(f"{op.name}({', '.join(shown)}): {error}")


check: Callable[..., CheckedCall] = functools.lru_cache(_MAX_CHECKED_CALLS)(CheckedCall)


def inspect(operand: Operand, writes: bool = False) -> tuple[int, SlotMeta]:
    """Return an operand's address and metadata. A number's bits stand in for its address."""
    if operand is None:
        return 0, None
    block_format = None
    if isinstance(operand, Quantized):
        operand, block_format = operand.data, operand.format
    try:
        library = library_of(operand)
    except TypeError:
        if writes or not is_number(operand):
            raise
        return float_bits(float(operand)), NUMBER
    address, (_, device, dtype, shape, strides, _) = library.inspect(operand, writes)
    on_cpu = library is NUMPY or (library is PYTORCH and operand.is_cpu)
    misalignment = address % (_CPU_PACK_BYTES if on_cpu else PACK_BYTES)
    fields = library, device, dtype, shape, strides, misalignment, block_format
    return address, _new(OperandMeta, fields)


# The same function, typed for a caller who knows that it has an array.
inspect_array = cast("Callable[[Array], tuple[int, OperandMeta]]", inspect)


def meta_of(view: TensorView, library: Library, device: DeviceLike) -> OperandMeta:
    """Return the metadata of an array that has this view."""
    block_format = view.dtype if view.is_quantized else None
    view = view.as_bytes() if block_format else view
    unit = view.itemsize if library.strides_count_elements else 1
    strides = tuple(stride // unit for stride in view.strides)
    misalignment = view.alignment % PACK_BYTES
    dtype = dtype_of(library, view.dtype)
    return OperandMeta(library, device, dtype, view.shape, strides, misalignment, block_format)


def _describe(op: Op, meta: OperandMeta, slot: int) -> ArrayInfo:
    if slot != RESULT and getattr(meta.dtype, "isnative", True):
        # Before `describe`, which would advise dtypes that this op does not take.
        op.require_support(slot - 1, meta.block_format or _spell_dtype(meta.dtype))
    return describe(meta.tensor, writes=slot == RESULT)


def _view(meta: OperandMeta, info: ArrayInfo, slot: int) -> TensorView:
    unit = info.itemsize if meta.library.strides_count_elements else 1
    # An axis of one element may have any stride, and kernels count on aligned ones.
    axes = zip(meta.shape, meta.strides, strict=True)
    shape, strides = (
        tuple(meta.shape),
        tuple(0 if size == 1 else step * unit for size, step in axes),
    )
    alignment = math.gcd(meta.misalignment, PACK_BYTES)
    if (block_format := meta.block_format) is None:
        return TensorView(info.dtype, shape, strides, slot, 0, alignment)
    if info.count and strides[-1] != 1:
        raise ValueError("the bytes of each quantised row must be contiguous; pass a copy")
    block = FORMATS[block_format]
    shape = (*shape[:-1], shape[-1] // block.nbytes * block.values)
    return TensorView(block_format, shape, (*strides[:-1], block.nbytes), slot, 0, alignment)


def _as_numpy(operand: Operand, library: Library) -> HostOperand:
    if operand is None:
        return None
    if isinstance(operand, Quantized):
        return Quantized(library.as_numpy(operand.data), operand.format)
    return np.float32(operand) if is_number(operand) else library.as_numpy(operand)


def _show(operand: Operand) -> str:
    if isinstance(operand, Quantized):
        return _spell(operand.format, operand.shape)
    if is_number(operand):
        return str(operand)
    try:
        return _spell(_spell_dtype(operand.dtype), operand.shape)
    except (AttributeError, RuntimeError):  # It is no array, or a nested tensor.
        return type(operand).__name__


def _spell_dtype(dtype: DTypeLike) -> str:
    return str(dtype).removeprefix("torch.")


def _spell(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"
