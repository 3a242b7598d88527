"""An op as data: what it takes, the shape of its result, and how each device computes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from allreduce.dtypes import ITEMSIZES
from allreduce.ops.view import Shape, View, broadcast
from allreduce.quant import FORMATS

FLOATS = ("float32", "float16", "bfloat16")
INDICES = ("int32", "int64")
DENSE = tuple(ITEMSIZES)
QUANTIZED = tuple(FORMATS)

OPS: dict[str, "Op"] = {}


class Result(NamedTuple):
    dtype: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class Op:
    """Its functions take the operands by position, and the settings by name."""

    name: str
    # The dtypes and formats of each operand. The last stands for any further ones.
    operands: Mapping[str, tuple[str, ...]]
    # Takes views. It raises if they do not fit each other, on every device alike.
    rule: Callable[..., Result]
    # Checks each setting, and gives it one hashable spelling.
    settings: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict, kw_only=True)
    optional: tuple[str, ...] = field(default=(), kw_only=True)  # Operands that may be None.
    in_place: tuple[str, ...] = field(default=(), kw_only=True)  # Operands that may be the result.

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def operand_name(self, position: int) -> str:
        return list(self.operands)[min(position, len(self.operands) - 1)]

    def supports(self, operand: str, dtype: str | None) -> bool:
        return operand in self.optional if dtype is None else dtype in self.operands[operand]

    def require_support(self, position: int, dtype: str | None) -> None:
        name = self.operand_name(position)
        if not self.supports(name, dtype):
            taken = ", ".join(self.operands[name])
            raise TypeError(f"{name} must be one of {taken}, not {dtype}")

    def result_of(self, views: Sequence[View | None], settings: Mapping[str, Any]) -> Result:
        for position, view in enumerate(views):
            self.require_support(position, view.dtype if view else None)
        return self.rule(*views, **settings)


@dataclass(frozen=True, eq=False)
class LocalOp(Op):
    # Takes the result and the operands as NumPy arrays, and fills the first.
    on_cpu: Callable[..., None]
    # Takes a `Plan`, then the result and the operands as views, and adds the launches.
    on_gpu: Callable[..., None]


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def require_axes(view: View, name: str, *axes: str) -> None:
    """The view must have these last axes, after any others."""
    require(view.ndim >= len(axes), f"{name} must have the axes [..., {', '.join(axes)}]")


def require_fit(view: View | None, name: str, shape: Shape) -> None:
    fits = view is None or broadcast(view.shape, shape) == shape
    require(fits, f"{name} must broadcast to {list(shape)}")


def require_blocks(columns: int, block_format: str) -> None:
    values = FORMATS[block_format].values
    require(
        columns % values == 0,
        f"a row of {columns} is no multiple of {block_format}'s block, which has {values} values",
    )
