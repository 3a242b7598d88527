"""What ops.compile fuses, what it must not, and that neither changes a bit of any result."""

import functools

import numpy as np
import pytest
from support.graph_patterns import FUSED, UNFUSED
from support.graphs import assert_all_same, build, check_compiled, outcome, steps_of
from support.op_arrays import F16, I32, Array, between, special
from support.op_cases import OP_NAMES, cases_of
from support.op_harness import PyTorch, library_on, noting

from allreduce import ops


def each(patterns):
    return pytest.mark.parametrize("pattern", patterns, ids=[each.name for each in patterns])


@each([*FUSED, *UNFUSED])
def test_a_pattern_has_its_steps_and_the_eager_result(device, pattern):
    compiled = check_compiled(library_on(device), pattern.function, pattern.recipes)
    assert steps_of(compiled, *build(pattern.recipes)) == pattern.steps


@each(FUSED[::9])
@pytest.mark.parametrize("switch", ["fuse", "graphs", "dependent_launch", "retrace"])
def test_each_switch_gives_the_same(device, pattern, switch):
    function, recipes = pattern.function, pattern.recipes
    compiled = check_compiled(library_on(device), function, recipes, **{switch: False})
    unfused = [op for step in pattern.steps for op in step.split(" + ")]
    steps = steps_of(compiled, *build(recipes))
    assert sorted(steps) == sorted(unfused if switch == "fuse" else pattern.steps)


@each([*FUSED[::11], *UNFUSED])
def test_pytorch_tensors(device, with_torch, pattern):
    check_compiled(PyTorch("cpu" if device == "cpu" else "cuda"), pattern.function, pattern.recipes)


@pytest.mark.parametrize("op", OP_NAMES)
def test_every_op(device, op):
    def function(args, kwargs):
        result = getattr(ops, op)(*args, **kwargs)
        return result, ops.copy(result)

    library, compiled, held = library_on(device), ops.compile(function), []
    for case in cases_of(op)[::3]:
        for turn in range(2):
            with noting(case.id):
                expected, _ = outcome(library, function, case.arguments(turn))
                results, copies = outcome(library, compiled, case.arguments(turn))
                held.append(copies)
                assert_all_same(results, expected)


def test_an_inner_value_overflows_as_its_type_would(device):
    def there_and_back(x):
        return ops.scale(ops.scale(x, 1024), 1 / 1024)

    check_compiled(library_on(device), there_and_back, [Array((7, 64), F16, fill=special)])


def test_a_chain_too_long_for_one_kernel_is_cut(device):
    def total(*arrays):
        return functools.reduce(ops.add, arrays)

    recipes = [Array((100,))] * 40
    compiled = check_compiled(library_on(device), total, recipes)
    assert len(steps_of(compiled, *build(recipes))) == 3


def test_a_value_doubled_again_and_again_does_not_blow_up_its_kernel(device):
    def double(x):
        for _ in range(30):
            x = ops.add(x, x)
        return x

    check_compiled(library_on(device), double, [Array((100,))])


@pytest.mark.parametrize("retrace", [True, False])
def test_arguments_that_share_memory_only_on_a_later_call(device, retrace):
    def shift(x, out):
        ops.exp(ops.add(x, 1), out=out)

    library, compiled = library_on(device), ops.compile(shift, retrace=retrace)
    first, second = build([Array((100_016,))] * 2)
    for arguments, steps in (
        ((first[:-16], second[16:]), ["add + exp"]),
        ((first[:-16], first[16:]), ["add", "exp"]),
        ((first[16:], first[16:]), None),
    ):
        assert steps is None or steps_of(compiled, *arguments) == steps
        assert_all_same(*(outcome(library, way, arguments)[0] for way in (compiled, shift)))


@pytest.mark.smoke
def test_a_decoder_layer_with_a_cache(device):
    def layer(x, position, length, keys, values, norm, wq, wk, wv, wo):
        normed = ops.rms_norm(x, norm)
        q, k, v = (ops.linear(normed, w).reshape(1, -1, 64) for w in (wq, wk, wv))
        ops.set_rows(keys, position, ops.rope(k, position))
        ops.set_rows(values, position, v)
        heads = ops.attention(ops.rope(q, position), keys, values, length[0, ...])
        x = ops.add(x, ops.linear(heads.reshape(1, -1), wo))
        return x, ops.top_k(x, 3), ops.quantize(ops.concat([x, x]), "q8_0")

    indices = [Array((1,), I32, fill=between(1, 40))] * 2
    weights = [Array((outputs, 256), "q4_0") for outputs in (256, 128, 128, 256)]
    recipes = [Array((1, 256), F16), *indices, *[Array((40, 2, 64), F16)] * 2, Array((256,))]
    compiled = check_compiled(library_on(device), layer, recipes + weights)
    steps = steps_of(compiled, *build(recipes + weights))
    assert {"linear + linear + linear", "linear + add"} <= set(steps)


def test_explain_names_results_and_lines_and_runs_nothing():
    @ops.compile
    def double_in_place(x):
        return ops.sum(ops.add(ops.relu(x), x, out=x))

    x = np.ones((2, 3), np.float16)
    heading, *rows = double_in_place.explain(x).splitlines()
    assert heading == "double_in_place: 3 ops in 2 steps, with 0 bytes of temporaries"
    line = f"{__file__}:{double_in_place.__wrapped__.__code__.co_firstlineno + 2}"
    assert rows == [f"  relu + add  float16[2, 3]  {line}", f"  sum         float16[2]     {line}"]
    assert (x == 1).all()
