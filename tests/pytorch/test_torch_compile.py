"""A function under `torch.compile` can call a pipeline and the ops, cold and warm."""

import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from support.warm import as_operand, both_kinds, is_local, run_on_kind, uploaded

from allreduce import ops

pytestmark = [pytest.mark.usefixtures("with_torch"), pytest.mark.slow]


def call_while_compiled(pipe):
    twice = ops.compile(lambda x: ops.add(x, x))

    def step(operand):
        doubled = as_operand(pipe, [x * 2 for x in (operand if is_local(pipe) else [operand])])
        total = pipe.allreduce(doubled)
        total = pipe.allreduce_async(total).wait()
        pipe.allreduce_many([[x] for x in total] if is_local(pipe) else [total], "max")
        pipe.synchronize()
        own = total[0] if is_local(pipe) else ops.allreduce(total, pipe, "max")
        return twice(ops.add(own, own)) + 1

    compiled = torch.compile(step, backend="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Of each builtin that it cannot trace.
        for value in (1, 2, 3):  # The first call is cold.
            result = compiled(uploaded(pipe, np.full(5, value, np.float32), "torch"))
            assert result.tolist() == [8 * value * pipe.size**2 + 1] * 5


@both_kinds
def test_cold_and_warm_calls_give_their_results(job, kind, device):
    run_on_kind(job, call_while_compiled, kind, device)
