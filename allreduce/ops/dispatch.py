"""Checks a call, makes its result, and runs it on the device of its arrays."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from allreduce.arrays import NUMPY, PYTORCH, ArrayInfo, Library, describe, dtype_of, library_of
from allreduce.comm.overlap import overlaps
from allreduce.ops.op import LocalOp, Op
from allreduce.ops.quantized import Quantized
from allreduce.ops.settings import is_number, read_each
from allreduce.ops.view import NUMBER, PACK_BYTES, RESULT, View, contiguous, float_bits
from allreduce.quant import FORMATS
from allreduce.tracing_state import thread

if TYPE_CHECKING:
    from allreduce.ops.gpu import LoadedPlan

_MAX_CHECKED_CALLS = 4096
_CPU_PACK_BYTES = 1  # NumPy computes there, so one check and one program serve every address.


class Checked:
    """All that follows from the forms of a call's result and operands, which come in that order.

    A form is that of `arrays.py`, but with the address modulo a pack, and then a block format or
    None. Or it is `NUMBER`, or None.
    """

    def __init__(self, op: Op, metas: tuple[Any, ...], settings: tuple[Any, ...]) -> None:
        self.op = op
        self.settings = dict(zip(op.settings, settings, strict=True))
        self._infos = {
            slot: _describe(op, meta, slot)
            for slot, meta in enumerate(metas)
            if isinstance(meta, tuple)
        }
        self.views = [_view(meta, self._infos.get(slot), slot) for slot, meta in enumerate(metas)]
        self.result = op.result_of(self.views[1:], self.settings)
        self.library, self.device, self.gpu = self._place(metas)
        if (out := self.views[RESULT]) is None:
            self.views[RESULT] = contiguous(*self.result, RESULT)
        elif (out.dtype, out.shape) != self.result:
            kind = ValueError if out.dtype == self.result.dtype else TypeError
            raise kind(f"out must be {_spell(*self.result)}, not {_spell(out.dtype, out.shape)}")

    @functools.cached_property
    def loaded(self) -> "LoadedPlan":
        from allreduce.ops.gpu import LoadedPlan, gpu_at

        assert isinstance(self.op, LocalOp)
        assert self.gpu is not None
        gpu = gpu_at(self.gpu)
        plan = gpu.new_plan()
        if all(self.result.shape):
            self.op.on_gpu(plan, *self.views, **self.settings)
        return LoadedPlan(gpu, plan)

    @functools.cached_property
    def result_meta(self) -> Any:
        """That of the array which `new_result` makes."""
        return meta_of(contiguous(*self.result, RESULT), self.library, self.device)

    @functools.cached_property
    def result_view(self) -> View | None:
        """The result as a later op would see it."""
        if RESULT in self._infos:
            return self.views[RESULT]
        return _view(self.result_meta, describe(self.result_meta[:-1]), RESULT)

    def new_result(self) -> Any:
        dtype, shape = self.result
        if dtype not in FORMATS:
            return self.library.empty(shape, dtype, self.device)
        stored = contiguous(dtype, shape, RESULT).as_bytes().shape
        return Quantized(self.library.empty(stored, "uint8", self.device), dtype)

    def require_apart(self, addresses: Sequence[int]) -> None:
        """The result may share memory with an operand only by being it, where the op allows."""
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

    def _place(self, metas: tuple[Any, ...]) -> tuple[Library, Any, int | None]:
        gpus = {info.gpu for info in self._infos.values()}
        if len(gpus) > 1:
            places = sorted("the CPU" if gpu is None else f"GPU {gpu}" for gpu in gpus)
            raise ValueError(f"the arrays must be on one device, not on {' and '.join(places)}")
        if len({metas[slot][0] for slot in self._infos}) > 1:
            raise TypeError("the arrays must be of one library: NumPy, CuPy or PyTorch")
        library, device, *_ = metas[min(self._infos)]
        return library, device, gpus.pop()


class Bound(NamedTuple):
    checked: Checked
    out: Any
    addresses: list[int]


def bind(op: Op, operands: Sequence[Any], out: Any, settings: Sequence[Any]) -> Bound:
    """Check a call, and make its result unless it has one. Nothing is launched."""
    try:
        inspected = [inspect(out, writes=True), *map(inspect, operands)]
        addresses = [address for address, _ in inspected]
        metas = tuple(meta for _, meta in inspected)
        checked = check(op, metas, read_each(op.settings, settings) if settings else ())
        if out is not None:
            checked.require_apart(addresses)
    except (TypeError, ValueError, OverflowError) as error:
        raise named(error, op, operands, out) from None
    if out is None:
        out = checked.new_result()
        addresses[RESULT] = inspect(out)[0]
    return Bound(checked, out, addresses)


def apply(op: LocalOp, operands: Sequence[Any], out: Any = None, *settings: Any) -> Any:
    """Run an op, and return its result. Settings come in the order of `op.settings`."""
    if tracer := thread.tracer:
        return tracer.record(op, operands, out, settings)
    checked, out, addresses = bind(op, operands, out, settings)
    library = checked.library
    if checked.gpu is not None:
        try:
            loaded = checked.loaded
        except ValueError as error:
            raise named(error, op, operands) from None
        loaded.run(addresses, library, checked.device)
    elif all(checked.result.shape):
        try:
            with np.errstate(all="ignore"):  # As on a GPU, inf and NaN are results like any other.
                arrays = (_as_numpy(each, library) for each in (out, *operands))
                op.on_cpu(*arrays, **checked.settings)
        except IndexError as error:
            raise named(error, op, operands) from None
    return out


def named(error: Exception, op: Op, operands: Sequence[Any], out: Any = None) -> Exception:
    """Return an error like this one that names the op and its operands."""
    shown = [_show(each) for each in operands if each is not None]
    if out is not None and not any(out is each for each in operands):
        shown.append(f"out={_show(out)}")
    kind = ValueError if isinstance(error, OverflowError) else type(error)
    return kind(f"{op.name}({', '.join(shown)}): {error}")


check = functools.lru_cache(_MAX_CHECKED_CALLS)(Checked)


def inspect(operand: Any, writes: bool = False) -> tuple[int, Any]:
    """Return an operand's address and form."""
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
    address, meta = library.inspect(operand, writes)
    on_cpu = library is NUMPY or (library is PYTORCH and operand.is_cpu)
    misalignment = address % (_CPU_PACK_BYTES if on_cpu else PACK_BYTES)
    return address, (*meta[:-1], misalignment, block_format)


def meta_of(view: View, library: Library, device: Any) -> Any:
    """Return the form of an array that has this view."""
    block_format = view.dtype if view.is_quantized else None
    view = view.as_bytes() if block_format else view
    unit = view.itemsize if library.strides_count_elements else 1
    strides = tuple(stride // unit for stride in view.strides)
    misalignment = view.alignment % PACK_BYTES
    return (
        library,
        device,
        dtype_of(library, view.dtype),
        view.shape,
        strides,
        misalignment,
        block_format,
    )


def _describe(op: Op, meta: Any, slot: int) -> ArrayInfo:
    _, _, dtype, *_, block_format = meta
    if slot != RESULT and getattr(dtype, "isnative", True):
        # Before `describe`, which would advise dtypes that this op does not take.
        op.require_support(slot - 1, block_format or _spell_dtype(dtype))
    return describe(meta[:-1], writes=slot == RESULT)


def _view(meta: Any, info: ArrayInfo | None, slot: int) -> View | None:
    if info is None:
        return meta and View(NUMBER, slot=slot)
    library, _, _, shape, strides, misalignment, block_format = meta
    unit = info.itemsize if library.strides_count_elements else 1
    # An axis of one element may have any stride, and kernels count on aligned ones.
    axes = zip(shape, strides, strict=True)
    shape, strides = tuple(shape), tuple(0 if size == 1 else step * unit for size, step in axes)
    alignment = math.gcd(misalignment, PACK_BYTES)
    if block_format is None:
        return View(info.dtype, shape, strides, slot, 0, alignment)
    if info.count and strides[-1] != 1:
        raise ValueError("the bytes of each quantised row must be contiguous; pass a copy")
    block = FORMATS[block_format]
    shape = (*shape[:-1], shape[-1] // block.nbytes * block.values)
    return View(block_format, shape, (*strides[:-1], block.nbytes), slot, 0, alignment)


def _as_numpy(operand: Any, library: Library) -> Any:
    if operand is None:
        return None
    if isinstance(operand, Quantized):
        return Quantized(library.as_numpy(operand.data), operand.format)
    return np.float32(operand) if is_number(operand) else library.as_numpy(operand)


def _show(operand: Any) -> str:
    if isinstance(operand, Quantized):
        return _spell(operand.format, operand.shape)
    if is_number(operand):
        return str(operand)
    try:
        return _spell(_spell_dtype(operand.dtype), operand.shape)
    except (AttributeError, RuntimeError):  # It is no array, or a nested tensor.
        return type(operand).__name__


def _spell_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _spell(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"
