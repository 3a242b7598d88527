"""The lossy wire formats: the described bits, the same on every rank and path, and no lost inf."""

import numpy as np
import pytest
from support import reference, wires
from support.collective_checks import reduce_on_wire, reduce_sizes_on_wire
from support.marks import slow_except
from support.paths import every_path_and_transport, run_on_path
from support.ranks import Case, catch, kept_pipe, open_pipe, reduce_now, upload

from allreduce import MismatchError

FORMATS = [("bf16", "float32"), ("q8_0", "float32"), ("q4", "float32")]


@every_path_and_transport
@pytest.mark.parametrize(("wire", "dtype"), FORMATS)
@pytest.mark.parametrize(("ranks", "op"), slow_except([(2, "sum"), (3, "avg")], 2))
def test_sizes(job, device, path, wire, dtype, ranks, op):
    run_on_path(job(ranks), reduce_sizes_on_wire, device, path, wire, dtype, op)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("path", ["auto", "mpi"])
@pytest.mark.parametrize("wire", ["q8_0", "q4"])
def test_blocks_take_16_bit_floats(job, device, wire, path, dtype):
    run_on_path(
        job(3), reduce_sizes_on_wire, device, path, wire, reference.numpy_dtype(dtype), "avg"
    )


def reduce_at_every_scale(pipe, path):
    generator, shape = np.random.default_rng(4), (pipe.size, 1 << 13)
    normal = generator.standard_normal(shape).clip(-3, 3) / pipe.size
    heavy = generator.standard_t(3, shape)
    kinds = [
        (normal, [1e-38, 1e-30, 1e-19, 1, 1e30, 1e38]),
        (heavy, [1e-38, 1, 1e35]),
        (generator.standard_cauchy(shape), [1e-38, 1e30]),
        (normal * (generator.random(shape) < 0.03), [1]),
        (normal[:, :1000:25], [1]),  # A block and a short one.
    ]
    for values, scales in kinds:
        for scale in scales:
            inputs = list((values * scale).astype(np.float32))
            result = reduce_on_wire(Case(pipe, inputs), "q4", "sum", path)
            assert wires.relative_error(result, inputs) < 0.16, scale


def test_q4_is_within_16_percent_at_any_scale(job, device):
    run_on_path(job(3), reduce_at_every_scale, device, "auto")


def reduce_plain_blocks(pipe, path):
    values = np.concatenate([np.zeros(32), np.full(32, 3), np.eye(32).ravel()], dtype=np.float32)
    result = reduce_on_wire(Case(pipe, [values] * pipe.size), "q4", "avg", path)
    np.testing.assert_allclose(result, values, rtol=0.01, atol=1e-6)
    assert result[:32].tobytes() == bytes(128)


def test_q4_keeps_blocks_that_are_zero_constant_or_one_hot(job, device):
    run_on_path(job(3), reduce_plain_blocks, device, "auto")


def reduce_specials_as_q4(pipe, path):
    inputs = [np.ones(200, np.float32) for _ in range(pipe.size)]
    inputs[0][[3, 40, 100, 199]] = np.inf, np.nan, np.inf, -np.inf
    inputs[1][[4, 41, 100]] = -np.inf
    inputs[2][[3, 5]] = np.inf
    result = reduce_on_wire(Case(pipe, inputs), "q4", "sum", path)
    with np.errstate(all="ignore"):
        expected = sum(inputs)
    is_spoilt = np.isin(np.arange(200) // 32, [0, 1, 3, 6])
    expected[is_spoilt & np.isfinite(expected)] = np.nan
    np.testing.assert_allclose(result, expected, rtol=0.02)


@every_path_and_transport
def test_q4_keeps_inf_and_nan_in_place_and_spoils_only_their_blocks(job, device, path):
    run_on_path(job(3), reduce_specials_as_q4, device, path)


def reduce_extremes(pipe, path, wire):
    inputs = [np.ones(320, np.float32) for _ in range(pipe.size)]
    inputs[0][[3, 40, 100]] = np.inf, np.nan, np.inf
    inputs[1][[70, 100]] = -np.inf
    for each in inputs:
        each[128:160], each[160:192], each[192:224], each[224:256] = 1e-30, 1e30, 3e38, 0
    result = reduce_on_wire(Case(pipe, inputs), wire, "sum", path)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, sum(inputs), rtol=0.02)
    return result[np.isfinite(result)].tobytes()


@every_path_and_transport
@pytest.mark.parametrize("wire", ["bf16", "q8_0"])
def test_inf_and_nan_arrive_and_their_neighbours_survive(job, device, path, wire):
    run_on_path(job(3), reduce_extremes, device, path, wire)


def reduce_the_largest_float16(pipe, path):
    inputs = [np.repeat(np.float16([65504, -65300, 40000]), 32) for _ in range(pipe.size)]
    inputs[1][:64] = 0
    case = Case(pipe, inputs)
    reduce_now(pipe, case.array, wire="q8_0", path=path)
    return case.result()[::32].tolist()


def test_only_a_true_float16_overflow_becomes_inf(job, device):
    result = run_on_path(job(2), reduce_the_largest_float16, device, "auto")
    assert result == [65504, -65504, np.inf]


def reduce_list_on_wire(pipe, path, wire):
    cases = [Case.random(pipe, count) for count in (5, 0, 100, 4096, 33)]
    pipe.allreduce_many([case.array for case in cases], wire=wire, path=path)
    pipe.synchronize()
    for case in cases:
        assert reference.same_bits(case.result(), wires.reduce(wire, case.inputs)).all()


@pytest.mark.parametrize("wire", ["bf16", "q8_0", "q4"])
@pytest.mark.parametrize("path", ["auto", "mpi"])
def test_each_array_of_a_list_has_its_own_blocks(job, device, path, wire):
    run_on_path(job(3), reduce_list_on_wire, device, path, wire)


def pass_bad_wires(device):
    pipe = kept_pipe(device)
    bad_calls = [
        (ValueError, "float32", {"wire": "fp8"}, "one of 'bf16', 'q8_0'"),
        (TypeError, "float32", {"wire": 8}, "one of 'bf16', 'q8_0'"),
        (TypeError, "int32", {"wire": "q8_0"}, "not int32"),
        (TypeError, "float16", {"wire": "bf16"}, "not float16"),
        (ValueError, "float32", {"wire": "bf16", "op": "max"}, "not 'max'"),
    ]
    for kind, dtype, keywords, cause in bad_calls:
        case = Case.random(pipe, 100, dtype)
        assert cause in str(catch(kind, pipe.allreduce, case.array, **keywords)[0])
        case.assert_untouched()
    already_narrow = Case.random(pipe, 100, "bfloat16")
    reduce_now(pipe, already_narrow.array, wire="bf16")
    already_narrow.check()


def test_bad_wires_are_rejected(job, device):
    job(2).run(pass_bad_wires, device)


def disagree_on_the_wire(device):
    with open_pipe(device) as pipe:
        array, wire = upload(pipe, np.ones(64, np.float32)), "bf16" if pipe.rank else None
        return str(catch(MismatchError, reduce_now, pipe, array, wire=wire)[0])


def test_ranks_must_agree_on_the_wire(job, device):
    assert all("as bf16" in message for message in job(2).run(disagree_on_the_wire, device))
