"""Ops whose every element is a function of the same element of their operands, once broadcast."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from allreduce.arrays import Array, HostArray
from allreduce.ops.dispatch import apply, named
from allreduce.ops.map_kernel import plan_map
from allreduce.ops.op import OP_FLOATS, LocalOp, ResultSpec
from allreduce.ops.plan import OpPlan, template
from allreduce.ops.quantized import HostOperand, values_of
from allreduce.ops.settings import flag, is_number
from allreduce.ops.view import NUMBER, TensorView, broadcast

_InNumpy = Callable[..., HostArray]


@dataclass(frozen=True, eq=False)
class ElementwiseOp(LocalOp):
    """An op that is one formula for each element, and so can be fused into another's kernel."""

    # Takes a term for each operand, and returns one of `ops/formula.h`. Such terms nest.
    formula: Callable[..., str]


def _rule(*operands: TensorView) -> ResultSpec:
    dtypes = {view.dtype for view in operands} - {NUMBER}
    if not dtypes:
        raise TypeError("at least one operand must be an array")
    shape = broadcast(*(view.shape for view in operands))
    return ResultSpec(dtypes.pop() if len(dtypes) == 1 else "float32", shape)


def _define(
    name: str, operands: Mapping[str, tuple[str, ...]], function: str, in_numpy: _InNumpy
) -> ElementwiseOp:
    """Make an op from a class of `ops/functions.h`, and the same function in NumPy on float32."""
    formula = functools.partial(template, "Apply", function)

    def on_cpu(out: HostArray, *arrays: HostOperand) -> None:
        out[...] = in_numpy(*map(values_of, arrays))

    def on_gpu(plan: OpPlan, out: TensorView, *views: TensorView) -> None:
        plan_map(plan, out, views, formula)

    return ElementwiseOp(name, operands, _rule, on_cpu, on_gpu, formula, in_place=tuple(operands))


def _relu(x: HostArray) -> HostArray:
    return np.where(x < 0, 0, x)


def _sigmoid(x: HostArray) -> HostArray:
    values: HostArray = 1 / (1 + np.exp(-x))
    return values


def _silu(x: HostArray) -> HostArray:
    return x * _sigmoid(x)


@functools.cache
def _scaled_erfc() -> _InNumpy:
    """Return `erfc(z) * exp(z * z)` as a polynomial in `2 / (2 + z)`, since NumPy has no erf."""

    def sample(points: HostArray) -> HostArray:
        return np.array([math.erfc(z) * math.exp(z * z) for z in 2 / points - 2])

    return np.polynomial.Chebyshev.interpolate(sample, 14, domain=(0.1, 1))


def _gelu(x: HostArray) -> HostArray:
    z = np.abs(x, dtype=np.float64) / math.sqrt(2)
    tail = _scaled_erfc()(2 / (2 + z)) * np.exp(-z * z) / 2
    below: HostArray = np.where(x < 0, tail, 1 - tail).astype(np.float32)
    return x * below


def _gelu_tanh(x: HostArray) -> HostArray:
    return x * _sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


def _define_activation(
    name: str, gated: str, function: str, in_numpy: _InNumpy
) -> tuple[LocalOp, ...]:
    return (
        _define(name, _UNARY, function, in_numpy),
        _define(gated, _GATE, template("Gated", function), lambda gate, up: in_numpy(gate) * up),
    )


_UNARY = {"x": OP_FLOATS}
_BINARY = {"a": (*OP_FLOATS, NUMBER), "b": (*OP_FLOATS, NUMBER)}
_GATE = {"gate": OP_FLOATS, "up": OP_FLOATS}

ADD = _define("add", _BINARY, "Add", np.add)
SUB = _define("sub", _BINARY, "Subtract", np.subtract)
MUL = _define("mul", _BINARY, "Multiply", np.multiply)
DIV = _define("div", _BINARY, "Divide", np.divide)
SCALE = _define("scale", {"x": OP_FLOATS, "factor": (NUMBER,)}, "Multiply", np.multiply)
CLAMP = _define("clamp", {"x": OP_FLOATS, "low": (NUMBER,), "high": (NUMBER,)}, "Clamp", np.clip)
EXP = _define("exp", _UNARY, "Exp", np.exp)
SQRT = _define("sqrt", _UNARY, "Sqrt", np.sqrt)
SIGMOID = _define("sigmoid", _UNARY, "Sigmoid", _sigmoid)
TANH = _define("tanh", _UNARY, "Tanh", np.tanh)
RELU, REGLU = _define_activation("relu", "reglu", "Relu", _relu)
SILU, SWIGLU = _define_activation("silu", "swiglu", "Silu", _silu)
GELU, GEGLU = _define_activation("gelu", "geglu", "Gelu", _gelu)
GELU_TANH, GEGLU_TANH = _define_activation("gelu_tanh", "geglu_tanh", "GeluTanh", _gelu_tanh)


def add(a: Array | float, b: Array | float, *, out: Array | None = None) -> Array:
    """Return `a + b`. Either may be a number."""
    return apply(ADD, (a, b), out)


def sub(a: Array | float, b: Array | float, *, out: Array | None = None) -> Array:
    """Return `a - b`. Either may be a number."""
    return apply(SUB, (a, b), out)


def mul(a: Array | float, b: Array | float, *, out: Array | None = None) -> Array:
    """Return `a * b`. Either may be a number."""
    return apply(MUL, (a, b), out)


def div(a: Array | float, b: Array | float, *, out: Array | None = None) -> Array:
    """Return `a / b`. Either may be a number."""
    return apply(DIV, (a, b), out)


def scale(x: Array, factor: float, *, out: Array | None = None) -> Array:
    """Return `x * factor`."""
    return apply(SCALE, (x, factor), out)


def clamp(
    x: Array, low: float | None = None, high: float | None = None, *, out: Array | None = None
) -> Array:
    """Return `x` held between two numbers. NaN stays NaN."""
    operands = x, -math.inf if low is None else low, math.inf if high is None else high
    are_plain = {type(operands[1]), type(operands[2])} <= {float, int}  # This calls no Python.
    if (are_plain or all(map(is_number, operands[1:]))) and not operands[1] <= operands[2]:
        raise named(ValueError("low must not be above high, and neither be NaN"), CLAMP, operands)
    return apply(CLAMP, operands, out)


def exp(x: Array, *, out: Array | None = None) -> Array:
    """Return `e ** x`."""
    return apply(EXP, (x,), out)


def sqrt(x: Array, *, out: Array | None = None) -> Array:
    """Return the square root of `x`."""
    return apply(SQRT, (x,), out)


def sigmoid(x: Array, *, out: Array | None = None) -> Array:
    """Return `1 / (1 + exp(-x))`."""
    return apply(SIGMOID, (x,), out)


def tanh(x: Array, *, out: Array | None = None) -> Array:
    """Return the hyperbolic tangent of `x`."""
    return apply(TANH, (x,), out)


def relu(x: Array, *, out: Array | None = None) -> Array:
    """Return `max(x, 0)`."""
    return apply(RELU, (x,), out)


def silu(x: Array, *, out: Array | None = None) -> Array:
    """Return `x * sigmoid(x)`."""
    return apply(SILU, (x,), out)


def gelu(x: Array, approximate: bool = False, *, out: Array | None = None) -> Array:
    """Return `x` times its normal distribution function; if `approximate`, the tanh form."""
    if type(approximate) is not bool:
        approximate = _read_approximate(approximate, GELU, (x,))
    return apply(GELU_TANH if approximate else GELU, (x,), out)


def reglu(gate: Array, up: Array, *, out: Array | None = None) -> Array:
    """Return `relu(gate) * up`."""
    return apply(REGLU, (gate, up), out)


def swiglu(gate: Array, up: Array, *, out: Array | None = None) -> Array:
    """Return `silu(gate) * up`."""
    return apply(SWIGLU, (gate, up), out)


def geglu(gate: Array, up: Array, approximate: bool = False, *, out: Array | None = None) -> Array:
    """Return `gelu(gate, approximate) * up`."""
    if type(approximate) is not bool:
        approximate = _read_approximate(approximate, GEGLU, (gate, up))
    return apply(GEGLU_TANH if approximate else GEGLU, (gate, up), out)


def _read_approximate(value: object, op: LocalOp, operands: tuple[Array, ...]) -> bool:
    try:
        return flag(value)
    except TypeError as error:  # PyTorch's "none" would pass for true.
        raise named(TypeError(f"approximate {error}"), op, operands) from None
