"""Every case of the table of ops can be planned for a GPU, which needs none."""

import pytest
from support.op_cases import OP_NAMES, cases_of
from support.op_harness import noting
from support.op_plans import checked_call, plan_of

from allreduce.ops.plan import WARP, OpLaunch
from allreduce.ops.view import NUMBER, RESULT, SCRATCH, TensorView

ARCHITECTURES = (75, 90, 120)
MAX_THREADS = 1024


def first_and_last(view):
    """Return the offsets of a view's lowest and highest element."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return tuple(view.offset + sum(pick(0, each) for each in reaches) for pick in (min, max))


def assert_inside(view, whole):
    lowest, highest = first_and_last(whole.as_bytes() if whole.is_quantized else whole)
    first, last = first_and_last(view)
    assert lowest <= first <= last < highest + (1 if whole.is_quantized else whole.itemsize), view


def check_plan(plan, views):
    """`views` are those of the call's result and operands."""
    scratch = TensorView("uint8", (plan.scratch_bytes,), (1,))
    written = []
    for step in plan.steps:
        operands = step.operands if isinstance(step, OpLaunch) else step
        written.append(operands[0].slot)
        for view in (each for each in operands if each.dtype != NUMBER):
            whole = scratch if view.slot == SCRATCH else views[view.slot]
            if whole.count or whole is scratch:  # A sum of nothing has an address, but reads none.
                assert_inside(view, whole)
        if isinstance(step, OpLaunch):
            assert step.kernel.threads in range(WARP, MAX_THREADS + 1, WARP)
    assert set(written) <= {RESULT, SCRATCH}
    assert written[-1] == RESULT


@pytest.mark.parametrize("op", OP_NAMES)
def test_plans_write_the_result_and_stay_within_their_arrays(op):
    for case in cases_of(op):
        views = checked_call(case).views
        has_work = views[-1 if op == "set_rows" else RESULT].count
        for gpu in (*zip(ARCHITECTURES), (90, True)):  # The last is shared with other ranks.
            with noting(f"{case.id} on {gpu}"):
                plan = plan_of(case, *gpu)
                assert bool(plan.steps) == bool(has_work)
                if has_work:
                    check_plan(plan, views)
