"""Steps in NumPy. A fused one computes its nodes in turn, and keeps what it drops to itself."""

from typing import Any

import numpy as np

from allreduce.arrays import numpy_at
from allreduce.compiler.actions import Action, Table
from allreduce.compiler.memory import stored
from allreduce.compiler.nodes import Node, Step
from allreduce.dtypes import numpy_dtype
from allreduce.ops.op import LocalOp
from allreduce.ops.quantized import Quantized
from allreduce.ops.view import NUMBER, View


def load_step(step: Step) -> list[Action]:
    def run(table: Table, stream: int) -> None:
        values: dict[Node | None, Any] = {}
        for node in step.nodes:
            operands = [
                values[source] if source in values else _value(view, table)
                for view, source in zip(node.operands, node.sources, strict=True)
            ]
            if node in step.outputs:
                values[node] = _value(node.out, table)
            else:
                values[node] = np.empty(node.out.shape, numpy_dtype(node.out.dtype))
            _compute(node, values[node], operands)

    return [Action(run)] if step.outputs[0].out.count else []


def _compute(node: Node, out: Any, operands: list[Any]) -> None:
    assert isinstance(node.op, LocalOp)
    try:
        with np.errstate(all="ignore"):
            node.op.on_cpu(out, *operands, **node.settings)
    except IndexError as error:
        raise IndexError(f"{node.op.name}: {error}\nat {node.line.quoted()}") from None


def _value(view: View | None, table: Table) -> Any:
    if view is None:
        return None
    if view.dtype == NUMBER:
        return np.uint32(table[view.slot]).view(np.float32)
    dtype, shape, strides, *_ = stored(view)
    array = numpy_at(table[view.slot] + view.offset, dtype, shape, strides)
    return Quantized(array, view.dtype) if view.is_quantized else array
