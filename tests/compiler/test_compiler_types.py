"""A compiled function that asks what kind of array it has hears what an eager one does."""

import collections.abc
import functools
import numbers
import sys
import typing

import numpy as np
import pytest
from support.ranks import download

from allreduce import ops

KINDS = (np.ndarray,)
NAMES = (
    *("shape", "astype", "get", "numpy", "data_ptr", "numel", "tobytes", "unheard_of"),
    *("__array__", "__array_function__", "__array_ufunc__", "__torch_function__", "__dlpack__"),
)
PROTOCOLS = (collections.abc.Hashable, collections.abc.Sized, typing.SupportsRound, numbers.Number)

either_way = pytest.mark.parametrize("retrace", [True, False])


class Tagged(np.ndarray):
    pass


def ones(device):
    module = np if device == "cpu" else pytest.importorskip("cupy")
    return module.ones((2, 3), np.float32)


def answers(x, classes):
    @functools.singledispatch
    def dispatched(_):
        return None

    for kind in classes:
        dispatched.register(kind, lambda _, kind=kind: kind)
    match x:
        case np.ndarray(ndim=2):
            matched = True
        case _:
            matched = False
    torch = sys.modules.get("torch")
    return {
        "isinstance": [isinstance(x, kind) for kind in (*classes, *PROTOCOLS)],
        "hasattr": [name for name in NAMES if hasattr(x, name)],
        "class": x.__class__.__name__,
        "dispatched": repr(dispatched(x)),
        "matched": matched,
        "is_tensor": torch and torch.is_tensor(x),
    }


def assert_same_answers(arguments, classes, retrace):
    def ask(x):
        arrays = (x, x[1:], x.T, x.T.reshape(6), ops.exp(x), ops.exp(x)[0], ops.exp(x, out=x))
        return [answers(array, classes) for array in arrays]

    compiled = ops.compile(ask, retrace=retrace)
    for x in arguments * 2:
        assert compiled(x) == ask(x)


@either_way
def test_a_branch_on_classes_that_are_named_elsewhere(device, retrace):
    def function(x):
        return ops.add(x, x) if isinstance(x, KINDS) else ops.mul(x, x)

    result = ops.compile(function, retrace=retrace)(3 * ones(device))
    assert (download(result) == (6 if device == "cpu" else 9)).all()


@either_way
def test_arrays_and_their_views_and_results(device, retrace):
    x = ones(device)
    arguments = [x, x.view(Tagged)] if device == "cpu" else [x]
    assert_same_answers(arguments, (np.ndarray, type(x), Tagged), retrace)


@either_way
def test_tensors_and_parameters(device, with_torch, retrace):
    import torch

    class Marked(torch.Tensor):
        pass

    x = torch.ones(2, 3, device="cpu" if device == "cpu" else "cuda")
    arguments = [x, torch.nn.Parameter(x, requires_grad=False), x.as_subclass(Marked)]
    classes = (np.ndarray, torch.Tensor, torch.nn.Parameter, Marked)
    assert_same_answers(arguments, classes, retrace)


def test_pytorchs_classes_for_each_dtype(with_torch):
    import torch

    is_float = ops.compile(lambda x: isinstance(x, torch.FloatTensor))
    with torch.inference_mode():
        assert not is_float(torch.ones(3, dtype=torch.float64))
    assert not is_float(torch.ones(3, dtype=torch.float64))
    assert is_float(torch.ones(3))


def test_what_any_array_allows_a_tensor_does_too(with_torch):
    import torch

    def function(x):
        return f"{x}", torch.as_tensor(x) is x, ops.concat(list(reversed(x)))

    text, is_same, rows = ops.compile(function)(torch.arange(4.0).reshape(2, 2))
    assert (text, is_same, rows.tolist()) == ("<Traced float32[2, 2]>", True, [2, 3, 0, 1])


@either_way
def test_an_arrays_own_attribute_is_refused_and_not_taken_for_absent(retrace):
    compiled = ops.compile(lambda x: ops.scale(x, getattr(x, "factor", 1)), retrace=retrace)
    x = ones("cpu").view(Tagged)
    assert (compiled(x) == 1).all()
    x.factor = 2
    with pytest.raises(TypeError, match=r"\.factor cannot be traced"):
        compiled(x)
