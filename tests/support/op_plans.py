"""Plans the table's cases for a GPU without having one, and picks kernels that stand for them."""

import functools
import re
from unittest import mock

from allreduce import ops
from allreduce.ops import dispatch
from allreduce.ops.plan import OpLaunch, OpPlan
from allreduce.ops.view import PACK_BYTES
from allreduce.quant import FORMATS
from allreduce.tracing_state import thread
from support.op_cases import CASES

MULTIPROCESSORS = 132


class _Intercepted(Exception):  # noqa: N818
    """Ends a call once it has been checked."""


class _Interceptor:
    """A tracer that checks the first op as an eager call would, and stops there."""

    def record(self, *arguments):
        raise _Intercepted(dispatch.bind(*arguments).checked)


def aligned_as_on_a_gpu():
    """Ops otherwise ignore the alignment of CPU arrays."""
    return mock.patch.object(dispatch, "_CPU_PACK_BYTES", PACK_BYTES)


@functools.cache
def checked_call(case):
    """NumPy arrays give the same views as GPU arrays that are laid out alike."""
    args, kwargs = case.arguments()
    with aligned_as_on_a_gpu():
        try:
            thread.tracer = _Interceptor()
            getattr(ops, case.op)(*args, **kwargs)
        except _Intercepted as stopped:
            return stopped.args[0]
        finally:
            thread.tracer = None
    raise AssertionError(f"{case.op} called no op")


@functools.cache
def plan_of(case, architecture, is_shared=False):
    checked, plan = checked_call(case), OpPlan(architecture, MULTIPROCESSORS, is_shared)
    if all(checked.result.shape):
        checked.op.on_gpu(plan, *checked.views, **checked.settings)
    return plan


def planned_kernels(architecture):
    steps = (step for case in CASES for step in plan_of(case, architecture).steps)
    return list(dict.fromkeys(step.kernel for step in steps if isinstance(step, OpLaunch)))


def classes_in(kernel):
    return set(re.findall(r"\b[A-Z]\w*", kernel.name))


def formats_in(kernel):
    return FORMATS.keys() & re.findall(r"\w+", kernel.name)


def outer_class(kernel):
    return kernel.name.partition("<")[0]


def classes_and_formats(kernel):
    """A format has code of its own to encode, to decode and to multiply."""
    return classes_in(kernel) | {(outer_class(kernel), name) for name in formats_in(kernel)}


def covering(kernels, traits_of):
    """Return a few kernels that have between them every trait of any."""
    missing, chosen = {kernel: set(traits_of(kernel)) for kernel in kernels}, []
    while any(missing.values()):
        chosen.append(max(missing, key=lambda kernel: len(missing[kernel])))
        covered = missing.pop(chosen[-1])
        for traits in missing.values():
            traits -= covered
    return chosen
