"""The GPU kernels compile, which needs NVRTC but no GPU."""

import itertools
from unittest import mock

import pytest
from support import kernels, reference

from allreduce import SetupError
from allreduce.devices import compiler
from allreduce.devices.base import FUSED_GROUP_KERNELS, SEGMENT_KERNELS, KernelSpec

pytest.importorskip("cuda.bindings", reason="needs the nvrtc extra")

# Every dtype that has kernels, and every op of theirs.
REDUCTIONS = kernels.as_compiled(
    [
        *zip(reference.FLOATS, ["max", "avg", "sum", "min"], strict=True),
        *zip(reference.FLOAT8, ["avg", "max"], strict=True),
        ("bfloat16", "prod"),
        ("complex64", "prod"),
        ("complex128", "prod"),
        *zip(itertools.cycle(["int8", "int16", "int32", "int64"]), reference.all_ops_for("int8")),
        ("uint16", "prod"),
        ("uint64", "max"),
    ]
)
PROBE = KernelSpec("probe")
EXCHANGE = KernelSpec("exchange", "uint32", ranks=3, collective="alltoall")


def local_specs(reductions):
    specs = [
        PROBE,
        KernelSpec("mark"),
        KernelSpec("ping", ranks=3),
        KernelSpec("barrier", ranks=3, pinned=True),
        KernelSpec("copy", "uint32"),
        *(KernelSpec(kernel, "uint16") for kernel in SEGMENT_KERNELS),
        EXCHANGE,
        KernelSpec("group_barrier", ranks=1),
        *(KernelSpec(kernel, "uint16") for kernel in ("deal", "hand_on", "collect")),
        *(
            KernelSpec(kernel, "bfloat16", "avg")
            for kernel in ("combine_members", "combine_groups")
        ),
        *(KernelSpec(kernel, ranks=2, pinned=True) for kernel in FUSED_GROUP_KERNELS),
    ]
    for dtype, op in reductions:
        specs += [KernelSpec(kernel, dtype) for kernel in ("stage", "unstage")]
        specs += [KernelSpec(kernel, dtype, op) for kernel in ("reduce_staged", "accumulate")]
        if dtype.endswith("16") and op in ("sum", "avg"):
            specs += [KernelSpec("stage_wide", dtype), KernelSpec("unstage_wide", dtype, op)]
        elif op == "avg":
            specs.append(KernelSpec("divide", dtype, op))
    return list(dict.fromkeys(specs))


def spread_over_kernels(variants):
    """Give each variant to another kernel, view and rank count, in turn."""
    turns = zip(
        variants,
        itertools.cycle(kernels.COLLECTIVES),
        itertools.cycle(["dense", "strided", "ragged"]),
        itertools.cycle([2, 3, 4, 8, 3, 2, 16]),
        strict=False,
    )
    return [
        KernelSpec(kernel, ranks=ranks, **{"view": view, **variant})
        for variant, kernel, view, ranks in turns
    ]


def assert_compile(specs, architecture):
    assert {spec.kernel for spec in specs} == kernels.NAMES - {"kEnd"}
    for code in kernels.compile_all(specs, architecture):
        assert code.startswith(b"\x7fELF")


def test_each_collective_kernel_compiles():
    specs = kernels.collective_specs([("bfloat16", "sum")], [2], ["dense"])
    specs += [KernelSpec("twoshot_ll", ranks=4, one_pass_lanes=576), KernelSpec("ping", ranks=2)]
    assert {code[:4] for code in kernels.compile_all(specs, 90)} == {b"\x7fELF"}


@pytest.mark.slow
def test_every_kernel_and_every_variant_compiles_for_hopper():
    variants = [{"dtype": dtype, "op": op} for dtype, op in REDUCTIONS]
    variants += [{"pinned": True}] * len(kernels.COLLECTIVES)
    variants += [{"view": view} for view in ("list", "long list")]
    specs = spread_over_kernels(variants) + local_specs([*REDUCTIONS[1:4], ("float32", "avg")])
    wires = [("bf16", "float32"), ("q8_0", "float32"), ("q8_0", "float16"), ("q8_0", "bfloat16")]
    for (wire, dtype), kernel in zip(wires, kernels.COLLECTIVES[1:], strict=True):
        specs += [
            KernelSpec(kernel, dtype, "avg", 2, wire=wire),
            KernelSpec("reduce_staged", dtype, wire=wire),
        ]
    specs += [
        KernelSpec("twoshot_simple", ranks=2, wire="q4", pinned=True),
        KernelSpec("ring", ranks=3, view="feedback", wire="bf16", out_of_place=True),
        KernelSpec("reduce_staged", "bfloat16", "avg", view="feedback", wire="q4"),
        KernelSpec("deal", view="feedback", wire="bf16"),
        KernelSpec("combine_groups", view="feedback", wire="bf16"),
        KernelSpec("oneshot_ll", "float16", "avg", 3, wire="q4", one_pass_lanes=384),
    ]
    for collective in ("broadcast", "allgather", "reduce_scatter", "reduce"):
        for kernel in ("oneshot_ll", "oneshot_simple", "ring"):
            specs.append(KernelSpec(kernel, ranks=3, collective=collective))
        dense = KernelSpec("oneshot_ll", ranks=3, view="dense", collective=collective)
        specs += [
            dense._replace(one_pass_lanes=576),
            dense._replace(kernel="oneshot_simple", pulls=True),
        ]
    specs += [
        KernelSpec("twoshot_simple", ranks=8, view="dense", collective="reduce"),
        KernelSpec("twoshot_simple", ranks=2, view="dense", out_of_place=True),
        KernelSpec("oneshot_ll", ranks=2, out_of_place=True, one_pass_lanes=576),
        KernelSpec("ring", "float8_e4m3fn", ranks=3),
        EXCHANGE._replace(view="flat", one_pass_lanes=1024, ranks=16, pinned=True),
        EXCHANGE._replace(dtype="bfloat16", collective="reduce_scatterv"),
    ]
    assert_compile(specs, 90)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 120])
def test_a_covering_subset_compiles_for_other_gpus(architecture):
    specs = spread_over_kernels(
        {"dtype": dtype, "op": op} for dtype, op in REDUCTIONS[:6] + REDUCTIONS[-4:]
    )
    specs += local_specs([("bfloat16", "avg"), ("float32", "avg")])
    assert_compile(
        [*specs, *(KernelSpec("stage", "float16", wire=wire) for wire in ("q8_0", "q4"))],
        architecture,
    )


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_norms_after_a_sum_compile(architecture):
    specs = [
        KernelSpec(
            "oneshot_ll",
            "bfloat16",
            ranks=4,
            view="dense rows",
            one_pass_lanes=576,
            norm=("float32",) * 2,
        ),
        KernelSpec("rmsnorm", "float16", view="strided", norm=("float16", "NoWeight")),
    ]
    assert {code[:4] for code in kernels.compile_all(specs, architecture)} == {b"\x7fELF"}


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("ALLREDUCE_CACHE_DIR", str(tmp_path / "cache"))
    with mock.patch.object(compiler, "_compile", wraps=compiler._compile) as counted:
        yield counted


def test_the_cache_is_used_unless_an_entry_is_damaged(tmp_path, compilations):
    code = compiler.cubin(PROBE, 90)
    assert compiler.cubin(PROBE, 90) == code
    assert compilations.call_count == 1
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert len(compiler.cubin(PROBE, 90)) == len(code)
    assert compilations.call_count == 2


def test_a_compiler_error_shows_its_log(compilations):
    with pytest.raises(SetupError, match="no_such_kernel"):
        compiler.cubin(KernelSpec("no_such_kernel"), 90)


def test_a_gpu_too_old_for_this_nvrtc_names_the_extra(compilations):
    with pytest.raises(SetupError, match="cuda12"):
        compiler.cubin(PROBE, 1)
