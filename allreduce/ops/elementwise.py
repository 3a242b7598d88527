"""Ops whose every element is a function of the same element of their operands, once broadcast."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from allreduce.ops.dispatch import apply, named
from allreduce.ops.mapping import plan_map
from allreduce.ops.op import FLOATS, LocalOp, Result
from allreduce.ops.plan import Plan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import flag, is_number
from allreduce.ops.view import NUMBER, View, broadcast


@dataclass(frozen=True, eq=False)
class ElementwiseOp(LocalOp):
    # Takes a term for each operand, and returns one of `ops/formula.h`. Such terms nest.
    formula: Callable[..., str]


def _rule(*operands: View) -> Result:
    dtypes = {view.dtype for view in operands} - {NUMBER}
    if not dtypes:
        raise TypeError("at least one operand must be an array")
    shape = broadcast(*(view.shape for view in operands))
    return Result(dtypes.pop() if len(dtypes) == 1 else "float32", shape)


def _define(
    name: str, operands: Mapping[str, tuple[str, ...]], function: str, in_numpy: Callable[..., Any]
) -> ElementwiseOp:
    """`function` is a class of `ops/functions.h`, and `in_numpy` does the same on float32."""
    formula = functools.partial(template, "Apply", function)

    def on_cpu(out: Any, *arrays: Any) -> None:
        out[...] = in_numpy(*map(values_of, arrays))

    def on_gpu(plan: Plan, out: View, *views: View) -> None:
        plan_map(plan, out, views, formula)

    return ElementwiseOp(name, operands, _rule, on_cpu, on_gpu, formula, in_place=tuple(operands))


def _relu(x: Any) -> Any:
    return np.where(x < 0, 0, x)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _silu(x: Any) -> Any:
    return x * _sigmoid(x)


@functools.cache
def _scaled_erfc() -> Any:
    """NumPy has no erf. Return `erfc(z) * exp(z * z)` as a polynomial in `2 / (2 + z)`."""

    def sample(points: Any) -> Any:
        return np.array([math.erfc(z) * math.exp(z * z) for z in 2 / points - 2])

    return np.polynomial.Chebyshev.interpolate(sample, 14, domain=(0.1, 1))


def _gelu(x: Any) -> Any:
    z = np.abs(x, dtype=np.float64) / math.sqrt(2)
    tail = _scaled_erfc()(2 / (2 + z)) * np.exp(-z * z) / 2
    return x * np.where(x < 0, tail, 1 - tail).astype(np.float32)


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


def _define_activation(name: str, gated: str, function: str, in_numpy: Any) -> tuple[LocalOp, ...]:
    return (
        _define(name, _UNARY, function, in_numpy),
        _define(gated, _GATE, template("Gated", function), lambda gate, up: in_numpy(gate) * up),
    )


_UNARY = {"x": FLOATS}
_BINARY = {"a": (*FLOATS, NUMBER), "b": (*FLOATS, NUMBER)}
_GATE = {"gate": FLOATS, "up": FLOATS}

ADD = _define("add", _BINARY, "Add", np.add)
SUB = _define("sub", _BINARY, "Subtract", np.subtract)
MUL = _define("mul", _BINARY, "Multiply", np.multiply)
DIV = _define("div", _BINARY, "Divide", np.divide)
SCALE = _define("scale", {"x": FLOATS, "factor": (NUMBER,)}, "Multiply", np.multiply)
CLAMP = _define("clamp", {"x": FLOATS, "low": (NUMBER,), "high": (NUMBER,)}, "Clamp", np.clip)
EXP = _define("exp", _UNARY, "Exp", np.exp)
SQRT = _define("sqrt", _UNARY, "Sqrt", np.sqrt)
SIGMOID = _define("sigmoid", _UNARY, "Sigmoid", _sigmoid)
TANH = _define("tanh", _UNARY, "Tanh", np.tanh)
RELU, REGLU = _define_activation("relu", "reglu", "Relu", _relu)
SILU, SWIGLU = _define_activation("silu", "swiglu", "Silu", _silu)
GELU, GEGLU = _define_activation("gelu", "geglu", "Gelu", _gelu)
GELU_TANH, GEGLU_TANH = _define_activation("gelu_tanh", "geglu_tanh", "GeluTanh", _gelu_tanh)


def add(a: Any, b: Any, *, out: Any = None) -> Any:
    """Return `a + b`. Either may be a number."""
    return apply(ADD, (a, b), out)


def sub(a: Any, b: Any, *, out: Any = None) -> Any:
    """Return `a - b`. Either may be a number."""
    return apply(SUB, (a, b), out)


def mul(a: Any, b: Any, *, out: Any = None) -> Any:
    """Return `a * b`. Either may be a number."""
    return apply(MUL, (a, b), out)


def div(a: Any, b: Any, *, out: Any = None) -> Any:
    """Return `a / b`. Either may be a number."""
    return apply(DIV, (a, b), out)


def scale(x: Any, factor: float, *, out: Any = None) -> Any:
    """Return `x * factor`."""
    return apply(SCALE, (x, factor), out)


def clamp(x: Any, low: float | None = None, high: float | None = None, *, out: Any = None) -> Any:
    """Return `x` held between two numbers. NaN stays NaN."""
    operands = x, -math.inf if low is None else low, math.inf if high is None else high
    if all(map(is_number, operands[1:])) and not operands[1] <= operands[2]:
        raise named(ValueError("low must not be above high, and neither be NaN"), CLAMP, operands)
    return apply(CLAMP, operands, out)


def exp(x: Any, *, out: Any = None) -> Any:
    """Return `e ** x`."""
    return apply(EXP, (x,), out)


def sqrt(x: Any, *, out: Any = None) -> Any:
    """Return the square root of `x`."""
    return apply(SQRT, (x,), out)


def sigmoid(x: Any, *, out: Any = None) -> Any:
    """Return `1 / (1 + exp(-x))`."""
    return apply(SIGMOID, (x,), out)


def tanh(x: Any, *, out: Any = None) -> Any:
    """Return the hyperbolic tangent of `x`."""
    return apply(TANH, (x,), out)


def relu(x: Any, *, out: Any = None) -> Any:
    """Return `max(x, 0)`."""
    return apply(RELU, (x,), out)


def silu(x: Any, *, out: Any = None) -> Any:
    """Return `x * sigmoid(x)`."""
    return apply(SILU, (x,), out)


def gelu(x: Any, approximate: bool = False, *, out: Any = None) -> Any:
    """Return `x` times its normal distribution function; if `approximate`, the tanh form."""
    return _apply_gelu(GELU, GELU_TANH, (x,), approximate, out)


def reglu(gate: Any, up: Any, *, out: Any = None) -> Any:
    """Return `relu(gate) * up`."""
    return apply(REGLU, (gate, up), out)


def swiglu(gate: Any, up: Any, *, out: Any = None) -> Any:
    """Return `silu(gate) * up`."""
    return apply(SWIGLU, (gate, up), out)


def geglu(gate: Any, up: Any, approximate: bool = False, *, out: Any = None) -> Any:
    """Return `gelu(gate, approximate) * up`."""
    return _apply_gelu(GEGLU, GEGLU_TANH, (gate, up), approximate, out)


def _apply_gelu(
    exact: LocalOp, with_tanh: LocalOp, operands: tuple[Any, ...], approximate: bool, out: Any
) -> Any:
    try:
        op = with_tanh if flag(approximate) else exact
    except TypeError as error:  # PyTorch's "none" would pass for true.
        raise named(TypeError(f"approximate {error}"), exact, operands) from None
    return apply(op, operands, out)
