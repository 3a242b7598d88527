"""The NumPy side of every op against PyTorch, SciPy and gguf. `op_bounds` states the bounds."""

import numpy as np
import pytest

for package in ("torch", "scipy", "gguf"):
    pytest.importorskip(package)

from support.op_cases import CASES, OP_NAMES, cases_of  # noqa: E402
from support.op_harness import (  # noqa: E402
    NumPy,
    PyTorch,
    awkward_view,
    check_call,
    each_case,
    noting,
    suits_pytorch,
)
from support.op_references import expect  # noqa: E402

from allreduce import ops  # noqa: E402


@each_case(CASES)
def test_numpy_arrays(case):
    args, kwargs = case.arguments()
    expectation = expect(case.op, args, kwargs)
    views = (None, awkward_view(case, expectation.result))
    check_call(NumPy(), case.op, args, kwargs, expectation, views)


def test_axes_and_shapes_may_be_any_sequence():
    x = np.ones((2, 3), np.float32)
    assert ops.sum(x, range(2)) == 6
    assert ops.repeat(x, np.array([4, 3], np.uint64)).shape == (4, 3)


@pytest.mark.parametrize("op", OP_NAMES)
def test_pytorch_tensors(op):
    for case in list(filter(suits_pytorch, cases_of(op)))[::7]:
        args, kwargs = case.arguments()
        with noting(case.id):
            check_call(PyTorch("cpu"), op, args, kwargs, expect(op, args, kwargs), (None, "padded"))
