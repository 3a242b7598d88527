"""An op as data: what it takes, the shape of its result, and how each device computes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from allreduce.ops.view import Shape, TensorView, broadcast
from allreduce.quant import FORMATS

# What the ops take. These are not derived from the collectives' table of dtypes: a new row
# there must not make the ops claim a dtype that their kernels and tests do not know.
OP_FLOATS = ("float32", "float16", "bfloat16")
INDICES = ("int32", "int64")
DENSE = (*OP_FLOATS, "float64", *INDICES, "uint8")
QUANTIZED = tuple(FORMATS)

OP_TABLE: dict[str, "Op"] = {}  # Every op, by its name.

# Checks the value of a setting, and returns its one hashable spelling.
SettingCheck = Callable[[Any], Any]


class ResultSpec(NamedTuple):
    """The dtype, or block format, and the shape of an op's result."""

    dtype: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class Op:
    """An op's name, what it takes, and the rule for its result. Making one lists it in `OP_TABLE`.

    Its *operands* are arrays or numbers, and its *settings* are the other arguments. Its functions
    take the operands by position, and the settings by name.
    """

    name: str
    # The dtypes and formats of each operand. The last stands for any further ones.
    operands: Mapping[str, tuple[str, ...]]
    # Infers the result from views. It raises if they do not fit each other, on every device alike.
    rule: Callable[..., ResultSpec]
    settings: Mapping[str, SettingCheck] = field(default_factory=dict, kw_only=True)
    optional: tuple[str, ...] = field(default=(), kw_only=True)  # Operands that may be None.
    in_place: tuple[str, ...] = field(default=(), kw_only=True)  # Operands that may be the result.

    def __post_init__(self) -> None:
        OP_TABLE[self.name] = self

    def operand_name(self, position: int) -> str:
        return list(self.operands)[min(position, len(self.operands) - 1)]

    def supports(self, operand: str, dtype: str | None) -> bool:
        return operand in self.optional if dtype is None else dtype in self.operands[operand]

    def require_support(self, position: int, dtype: str | None) -> None:
        name = self.operand_name(position)
        if not self.supports(name, dtype):
            taken = ", ".join(self.operands[name])
            raise TypeError(f"{name} must be one of {taken}, not {dtype}")

    def result_of(
        self, views: Sequence[TensorView | None], settings: Mapping[str, Any]
    ) -> ResultSpec:
        for position, view in enumerate(views):
            self.require_support(position, view.dtype if view else None)
        return self.rule(*views, **settings)


@dataclass(frozen=True, eq=False)
class LocalOp(Op):
    """An op that one rank computes alone."""

    # Takes the result and the operands as NumPy arrays, and fills the first.
    on_cpu: Callable[..., None]
    # Takes an `OpPlan`, then the result and the operands as views, and adds the launches.
    on_gpu: Callable[..., None]


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def require_axes(view: TensorView, name: str, *axes: str) -> None:
    """Raise unless the view has these last axes, after any others."""
    require(view.ndim >= len(axes), f"{name} must have the axes [..., {', '.join(axes)}]")


def require_fit(view: TensorView | None, name: str, shape: Shape) -> None:
    fits = view is None or broadcast(view.shape, shape) == shape
    require(fits, f"{name} must broadcast to {list(shape)}")


def require_blocks(columns: int, block_format: str) -> None:
    values = FORMATS[block_format].values
    require(
        columns % values == 0,
        f"a row of {columns} is no multiple of {block_format}'s block, which has {values} values",
    )
