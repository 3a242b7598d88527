"""The tables of collectives, dtypes, wires, backends and transports: Python and C++ have the same
rows, and an unknown member is an error in both."""

import os
import shlex
import shutil

import numpy as np
import pytest
from support.commands import run
from support.marks import slow_except

from allreduce import LocalPipeline, Pipeline, SetupError
from allreduce.arrays import ArrayInfo
from allreduce.backends.call import Choice, CollectiveCall
from allreduce.backends.plan import Repeat
from allreduce.backends.select import BACKENDS, PATHS, backend_for
from allreduce.bootstrap.topology import Member, Topology
from allreduce.collectives import COLLECTIVES
from allreduce.comm.communicator import Communicator
from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.cpu import Cpu
from allreduce.dtypes import DTYPES, numpy_dtype
from allreduce.wires import WIRES

TWO_GPUS = Topology((Member("a", "0"), Member("a", "1")))


@pytest.mark.parametrize(
    ("table", "enum"),
    [(COLLECTIVES, layout.Collective), (DTYPES, layout.DType), (WIRES, layout.Wire)],
)
def test_a_table_has_the_members_of_its_enum_in_their_order(table, enum):
    assert [*table, "kEnd"] == [member.name for member in enum]


def test_the_rows_agree_with_numpy_and_with_the_kernels():
    for name, row in DTYPES.items():
        assert row.itemsize == numpy_dtype(name).itemsize
        assert (
            row.word_bytes == DTYPES[row.moves_as].itemsize == row.itemsize >> ("complex" in name)
        )
    block = WIRES["q8_0"].block
    assert (block.elements, block.nbytes) == (layout.Q8_ELEMENTS, layout.Q8_BYTES)
    assert block.granule == layout.WARP_SIZE


WITH_COUNTS = {row.with_counts for row in COLLECTIVES.values()}


@pytest.mark.parametrize("collective", [name for name in COLLECTIVES if name not in WITH_COUNTS])
def test_every_collective_is_a_method_of_both_pipelines(collective):
    assert callable(getattr(Pipeline, collective))
    assert callable(getattr(LocalPipeline, collective))


def chosen(collective, choice):
    array = ArrayInfo(0, "float32", 8, ((8, 4),), 0)
    return CollectiveCall(collective, arrays=(array,), choice=choice)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_exactly_one_backend_supports_each_choice(collective):
    ours = [Choice(path, "pinned", "") for path in COLLECTIVES[collective].algorithms]
    others = [Choice("nccl", None, ""), Choice("mpi", None, "")]
    if not COLLECTIVES[collective].is_exchange:
        others.append(Choice("oneshot", "pinned", "", True))
    for choice in ours + others:
        call = chosen(collective, choice)
        assert sum(backend.supports(call, TWO_GPUS) for backend in BACKENDS) == 1, choice


def test_an_unknown_path_has_no_backend():
    assert "tree" not in PATHS
    with pytest.raises(ValueError, match="allreduce cannot take path 'tree'"):
        backend_for(chosen("allreduce", Choice("tree", "peer", "")), TWO_GPUS)


def test_an_unknown_collective_never_runs_as_allreduce():
    with LocalPipeline(["cpu"]) as pipe:
        comm, x = Communicator.of(pipe), np.ones(4, np.float32)
        for given in ([x], []):
            with pytest.raises(ValueError, match=r"collective must be one of .*, not 'scan'"):
                comm.call(comm.collective, CollectiveCall("scan"), given, None)
        assert not comm.warm.run(("scan",), [x], None)


@pytest.mark.parametrize("collective", ["allgather", "allreduce_many", "kEnd"])
def test_the_cpu_has_no_kernel_that_the_table_lacks(collective):
    with pytest.raises(SetupError, match="the CPU has no kernel"):
        Cpu().prepare(KernelSpec("twoshot_ll", collective=collective), Grid(1, 1), layout.Call())


def check_syntax(sources):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    return run([*compiler, "-std=c++17", "-fsyntax-only", "-I.", "cpu_entry.cpp"], sources)


@pytest.mark.parametrize(
    ("last", "complaint"),
    slow_except(
        [
            ("reduce_scatterv,\n  kEnd", "this collective has no one-shot kernel"),
            ("float8_e5m2,\n  kEnd", "Format<"),
            ("q4, kEnd", "WireDTypes<"),
        ],
        "Format<",
    ),
    ids=["collective", "dtype", "wire"],
)
def test_a_member_without_its_cpp_does_not_compile(tmp_path, last, complaint):
    sources = shutil.copytree(layout.SOURCES, tmp_path / "csrc")
    text = (sources / "layout.h").read_text()
    assert text.count(last) == 1
    (sources / "layout.h").write_text(text.replace(last, last.replace("kEnd", "added, kEnd")))
    outcome = check_syntax(sources)
    assert outcome.returncode != 0
    assert complaint in outcome.stderr


def test_a_plan_does_not_grow_with_its_arrays():
    def plan_for(count):
        array = ArrayInfo(None, "float32", count, ((count, 4),), 0)
        (plan,) = planner.prepare(CollectiveCall("allreduce", path="mpi"), (array,)).plans
        held = sum(len(each.steps) if isinstance(each, Repeat) else 1 for each in plan.steps)
        repeats = [each for each in plan.steps if isinstance(each, Repeat)]
        return held, held + sum(len(each.steps) * (each.times - 1) for each in repeats)

    with LocalPipeline(["cpu"] * 2) as pipe:
        planner = Communicator.of(pipe).planner
        (small_held, small_run), (large_held, large_run) = map(plan_for, (1 << 22, 1 << 30))
    assert large_held == small_held
    assert large_run == 256 * small_run
