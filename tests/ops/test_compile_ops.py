"""The op library's kernels compile. The table's plans name hundreds, so a few stand for them."""

import struct

import pytest
from support import kernels
from support.graph_patterns import FUSED
from support.graphs import build, gpu_plans
from support.marks import slow_except
from support.op_arrays import FLOATS
from support.op_plans import classes_and_formats, classes_in, covering, outer_class, planned_kernels

from allreduce.devices import compiler

pytest.importorskip("cuda.bindings", reason="needs the nvrtc extra")

_FUSING = {"Rounded", "Given", "Direct"}
_STACK_OF_SINES = 32  # Bytes, with which `sincosf` reduces a huge angle.


def headers_and_types(kernel):
    """What differs between GPUs is in a few headers, and in how a result is rounded to 16 bits."""
    arguments = kernel.name.split(",") if outer_class(kernel) == "Map" else []
    return {kernel.headers[0]} | set(FLOATS).intersection(arguments)


def shape_of(kernel):
    """Which classes meet in it, and how many results and sums it has."""
    counts = kernel.name.count("Part<"), "Given<1>" in kernel.name
    return {(outer_class(kernel), each) for each in (counts, *classes_in(kernel) & _FUSING)}


@pytest.mark.parametrize(
    ("architecture", "traits_of"),
    slow_except([(90, classes_and_formats), (75, headers_and_types), (120, headers_and_types)], 75),
)
def test_a_covering_subset_compiles(architecture, traits_of):
    chosen = covering(planned_kernels(architecture), traits_of)
    compiled = kernels.compile_all(chosen, architecture, compiler.op_cubin)
    assert {code[:4] for code in compiled} == {b"\x7fELF"}


def stack_bytes(code):
    """From the cubin's attribute EIATTR_FRAME_SIZE: its tag, a function's number, and the bytes."""
    return struct.unpack_from("<I", code, code.index(b"\x04\x11\x08\x00") + 8)[0]


@pytest.mark.slow
def test_fused_kernels_compile_and_keep_their_addresses_in_registers():
    plans = (plan for each in FUSED for plan in gpu_plans(each.function, build(each.recipes), 90))
    chosen = covering({step.kernel: None for plan in plans for step in plan.steps}, shape_of)
    compiled = kernels.compile_all(chosen, 90, compiler.op_cubin)
    for kernel, code in zip(chosen, compiled, strict=True):
        assert stack_bytes(code) <= (_STACK_OF_SINES if outer_class(kernel) == "Rope" else 0), (
            kernel
        )
