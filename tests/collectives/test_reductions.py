"""`reduce`, `out=`, scalars, and the rarer reductions and dtypes."""

import numpy as np
import pytest
from support import reference
from support.collective_checks import reduce_to_roots
from support.exchanges import laid_out
from support.marks import slow_except
from support.paths import every_path, every_path_and_transport, on_devices, run_on_path
from support.ranks import Case, catch, open_pipe, upload
from support.seeds import next_seed

from allreduce import LocalPipeline, MismatchError, Pipeline, testing
from allreduce.comm.communicator import Communicator


def counts_for(pipe):
    return 0, 5, 4096, (1_000_000 if pipe.device == "cpu" else 5_000_000) // pipe.size | 1


@every_path_and_transport
def test_reduce_writes_only_the_root(job, device, path):
    run_on_path(job(3), reduce_to_roots, device, path)


@on_devices("auto")
@pytest.mark.parametrize("ranks", slow_except([1, 2, 8], 1, 2))
def test_reduce_on_other_rank_counts(job, device, path, ranks):
    run_on_path(job(ranks), reduce_to_roots, device, path)


def reduce_out_of_place(pipe, path):
    digests = []
    for turn, count in enumerate((*counts_for(pipe), 1 << 19, 1 << 19)):
        inputs, before = (
            reference.random_inputs(next_seed(), pipe.size, count, "float32") for _ in range(2)
        )
        x, out = laid_out(pipe, inputs, pipe.rank == 0 and turn < 4), laid_out(pipe, before, False)
        if pipe.rank == 2:  # `out` is each rank's own affair, and may be `x`.
            pipe.allreduce(x.array, "avg", out=x.array if turn % 2 else None, path=path)
            out = x
        else:
            assert pipe.allreduce(x.array, "avg", out=out.array, path=path) is out.array
            pipe.synchronize()
            x.assert_untouched()
        pipe.synchronize()
        out.inputs = inputs
        digests.append(out.check("avg", path))
    return digests


@every_path_and_transport
def test_out_gets_the_result_and_x_is_only_read(job, device, path):
    run_on_path(job(3), reduce_out_of_place, device, path)


@on_devices("auto")
@pytest.mark.parametrize("ranks", [1, 2])
def test_out_on_other_rank_counts(job, device, path, ranks):
    run_on_path(job(ranks), reduce_out_of_place, device, path)


def reduce_with_each_op(pipe, path, dtype):
    digests = []
    for op in reference.all_ops_for(dtype):
        for count in (67, 300_001 // reference.numpy_dtype(dtype).itemsize):
            inputs = reference.random_inputs(next_seed(), pipe.size, count, dtype)
            if op.startswith("l"):
                inputs = [np.where(each % 3, each, 0).astype(dtype) for each in inputs]
            digests.append(laid_out(pipe, inputs, pipe.rank == 1).reduce(op, path))
    return digests


@pytest.mark.parametrize("dtype", reference.DTYPES + reference.RARER_DTYPES)
@pytest.mark.parametrize(
    ("device", "path"),
    [
        *(("cpu", path) for path in ("oneshot", "twoshot", "ring", "mpi")),
        *(pytest.param("gpu", path, marks=pytest.mark.gpu) for path in ("oneshot", "nccl")),
    ],
)
def test_every_dtype_has_its_ops(job, device, path, dtype):
    run_on_path(job(3), reduce_with_each_op, device, path, dtype)


def reduce_parts(pipe, path, dtype, op):
    count = 700_003 // reference.numpy_dtype(dtype).itemsize
    whole, listed = Case.random(pipe, pipe.size * count, dtype), Case.random(pipe, count, dtype)
    parts = [each.reshape(pipe.size, -1)[pipe.rank] for each in whole.inputs]
    for counts in (None, [count] * pipe.size):
        part = Case.random(pipe, count, dtype)
        pipe.reduce_scatter(whole.array, part.array, op, counts=counts, path=path)
        pipe.synchronize()
        reference.assert_reduced(part.result(), parts, op, path)
    pipe.reduce(whole.array, op, root=1, path=path)
    pipe.allreduce_many([listed.array], op, path=path)
    pipe.synchronize()
    whole.check(op, path) if pipe.rank == 1 else whole.assert_untouched()
    return listed.check(op, path)


@every_path
@pytest.mark.parametrize(("dtype", "op"), [("float8_e4m3fn", "avg"), ("complex64", "prod")])
def test_the_other_collectives_have_them_too(job, device, path, dtype, op):
    run_on_path(job(3), reduce_parts, device, path, dtype, op)


def reduce_all_codes(pipe, path, dtype):
    codes = np.arange(256, dtype=np.uint8).view(reference.numpy_dtype(dtype))
    inputs = [each.ravel() for each in np.meshgrid(codes, codes)]
    return [Case(pipe, inputs).reduce(op, path) for op in ("sum", "avg", "prod", "max")]


@on_devices("auto")
@pytest.mark.parametrize("dtype", reference.FLOAT8)
def test_every_two_float8_values(job, device, path, dtype):
    run_on_path(job(2), reduce_all_codes, device, path, dtype)


@pytest.mark.parametrize(
    ("dtype", "values", "total"),
    [
        ("float8_e4m3fn", [16, 1, 1], 18),  # Rounding after each addition would give 16.
        ("float8_e4m3fn", [448, 448, -448], 448),
        ("float8_e4m3fn", [448, 32, 0], np.nan),
        ("float8_e5m2", [-57344, -8192, 0], -np.inf),
    ],
)
def test_float8_is_rounded_once_and_overflows_visibly(dtype, values, total):
    with LocalPipeline(["cpu"] * 3) as pipe:
        arrays = pipe.allreduce([np.full(1, each, reference.numpy_dtype(dtype)) for each in values])
    np.testing.assert_equal(float(arrays[0][0]), total)


@pytest.mark.parametrize("dtype", reference.DTYPES + reference.RARER_DTYPES)
def test_an_absent_local_rank_changes_no_result(dtype):
    with LocalPipeline(["cpu"] * 3) as pipe:
        for op in set(reference.all_ops_for(dtype)) - {"avg"}:
            for count in (1, 200, 1):
                inputs = reference.random_inputs(count, 2, count, dtype)
                arrays = pipe.allreduce([inputs[0].copy(), None, inputs[1].copy()], op)
                np.testing.assert_array_equal(arrays[2], reference.reduce_in_order(inputs, op))


@on_devices("auto", "nccl", "mpi")
def test_local_ranks_reduce_and_take_out(device, path):
    with LocalPipeline(["cpu"] * 2 if device == "cpu" else testing.devices(2)) as pipe:
        for _ in range(3):
            ranks = Communicator.all_of(pipe)
            xs, outs = ([upload(rank, np.full(9, 2.0 + rank.rank)) for rank in ranks] for _ in "xo")
            assert pipe.allreduce(xs, "prod", out=outs, path=path) is outs
            assert pipe.reduce(xs, root=1, path=path) is xs
            pipe.synchronize()
            assert [set(each.tolist()) for each in (*xs, *outs)] == [{2}, {5}, {6}, {6}]


SCALARS = [
    (1.5, "sum", 3.0),
    (3, "sum", 6),
    (3, "avg", 3.0),
    (-3, "prod", 9),
    (6, "xor", 0),
    (True, "sum", 2),
    (True, "and", True),
    (1 + 2j, "prod", -3 + 4j),
    (np.float32(1.5), "max", np.float32(1.5)),
    (np.float64(1.5), "sum", np.float64(3)),
    (np.uint8(200), "sum", np.uint8(144)),
    (np.True_, "sum", np.True_),
]


def reduce_scalars(device):
    with open_pipe(device, transport="auto" if device == "cpu" else "peer") as pipe:
        return [pipe.allreduce(x, op) for x, op, _ in SCALARS * 2]


def test_a_scalar_gives_a_scalar_of_its_kind(job, device):
    expected = [repr(result) for _, _, result in SCALARS]
    for results in job(2).run(reduce_scalars, device):
        assert list(map(repr, results)) == expected * 2
    with LocalPipeline(["cpu"] * 2) as pipe:
        assert [repr(pipe.allreduce([x, x], op)[1]) for x, op, _ in SCALARS] == expected


def refuse_a_large_int():
    with open_pipe("cpu") as pipe:
        for x, op in ((1 << 62, "sum"), (-(1 << 32), "prod"), (1 << 63, "max")):
            assert "could overflow" in str(catch(ValueError, pipe.allreduce, x, op)[0])
        assert pipe.allreduce((1 << 62) - 1) == (1 << 63) - 2
        return str(catch(MismatchError, pipe.allreduce, [1, 1.0][pipe.rank])[0])


def test_an_int_never_wraps_and_is_no_float(job):
    for text in job(2).run(refuse_a_large_int):
        assert "sum int64[1]" in text
        assert "sum float64[1]" in text


def test_pytorchs_constants_name_the_ops():
    ops = pytest.importorskip("torch.distributed").ReduceOp
    results = {ops.SUM: 9, ops.PRODUCT: 18, ops.MIN: 3, ops.MAX: 6, ops.BAND: 2, ops.BXOR: 5}
    with LocalPipeline(["cpu"] * 2) as pipe:
        for op, result in [*results.items()] * 2:
            assert pipe.allreduce([3, 6], op) == pipe.allreduce([3, 6], ops(op)) == [result] * 2
        with pytest.raises(TypeError, match=r"op must be one of .*PREMUL_SUM"):
            pipe.allreduce([3, 6], ops.PREMUL_SUM)


@pytest.mark.parametrize(
    ("x", "keywords", "kind", "text"),
    [
        (np.ones(2, complex), {"op": "min"}, TypeError, "'min' needs a real array, not complex128"),
        (np.ones(2), {"op": "xor"}, TypeError, "'xor' needs an integer or bool array, not float64"),
        (1.5, {"op": "and"}, TypeError, "'and' needs an integer or bool array"),
        (1.5, {"out": np.ones(1)}, TypeError, "takes no `out`"),
        (np.ones(2, "S2"), {}, TypeError, "dtype bytes16 is not supported"),
        (np.ones(2), {"out": np.ones(3)}, ValueError, "x has 2 elements, but out has 3"),
        (np.ones(2), {"out": np.ones(2, "f4")}, TypeError, "out is float32, but x is float64"),
        (np.ones(2), {"out": np.broadcast_to(1.0, 2)}, ValueError, "read-only"),
        (None, {"out": np.ones(2)}, TypeError, "not NoneType"),
    ],
)
def test_bad_arguments_name_their_cause(x, keywords, kind, text):
    with Pipeline(device="cpu") as pipe:
        for _ in range(2):
            with pytest.raises(kind, match=text):
                pipe.allreduce(x, **keywords)
            for good in ({}, {}, {"out": np.ones(2)}, {"out": np.ones(2)}):
                pipe.allreduce(np.ones(2), **good)


def test_a_lazy_conjugate_is_not_taken_for_a_warm_tensor():
    x = pytest.importorskip("torch").ones(4) * 1j
    with Pipeline(device="cpu") as pipe:
        for _ in range(2):
            pipe.allreduce(x)
        with pytest.raises(ValueError, match="resolve_conj"):
            pipe.allreduce(x.conj())


def test_a_permuted_view_is_neither_the_same_array_nor_its_segment():
    wholes = [np.ones((2, 3, 3, 3)) for _ in range(2)]
    cubes = [np.ones((4, 3, 3)) for _ in range(2)]
    with LocalPipeline(["cpu"] * 2) as pipe:
        with pytest.raises(ValueError, match="share memory"):
            pipe.allreduce([each.transpose(1, 0, 2) for each in cubes], out=cubes)
        with pytest.raises(ValueError, match="share memory"):
            pipe.allgather([w[r] for r, w in enumerate(wholes)], [w.swapaxes(1, 2) for w in wholes])
        with pytest.raises(TypeError, match="out must hold an array for every rank"):
            pipe.allreduce(cubes, out=[None, None])
    assert (cubes[0] == 1).all()


def test_out_may_not_overlap_x_in_part():
    memory = np.ones(3)
    with Pipeline(device="cpu") as pipe:
        for _ in range(2):
            pipe.allreduce(memory[:2], out=memory[:2])
        with pytest.raises(ValueError, match="out and x share memory"):
            pipe.allreduce(memory[:2], out=memory[1:])
