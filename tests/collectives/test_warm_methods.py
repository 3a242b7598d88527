"""The pipelines' native methods take their arguments, and look, as their Python functions do."""

import functools
import gc
import inspect
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
from support.frames import frames_of

from allreduce import LocalPipeline, Pipeline, _native


@pytest.fixture
def pipe():
    with LocalPipeline(["cpu", "cpu"]) as opened:
        yield opened


def pair(*values):
    return [np.full(2, value, np.float32) for value in values]


def built_at_run_time(text):
    """Return a string that is equal to this one, but another object, as from a file."""
    return text.encode().decode()


@pytest.mark.parametrize("positional", range(4))
def test_each_argument_may_be_given_by_position_or_by_name(pipe, positional):
    def call(op):
        arrays, outs = pair(1, 2), [np.zeros(1, np.float32) for _ in range(2)]
        given = [("arrays", arrays), ("outs", outs), ("op", op), ("path", "ring")]
        values, named = [value for _, value in given[:positional]], dict(given[positional:][::-1])
        bound = functools.partial(pipe.reduce_scatter, *values, **named)
        frames = frames_of(lambda: results.append(bound()))[1:]
        assert results.pop() is outs
        return [float(out[0]) for out in outs], not frames

    results = []
    assert [call("max"), call("min")] == [([2, 2], False), ([1, 1], False)]
    assert [call("max"), call("min")] == [([2, 2], True), ([1, 1], True)]


@pytest.mark.parametrize(
    ("count", "keywords", "words"),
    [
        (0, {}, "missing 1 required positional argument: 'arrays'"),
        (0, {"op": "sum"}, "missing 1 required positional argument: 'arrays'"),
        (3, {}, "takes from 2 to 3 positional arguments but 4 were given"),
        (2, {"op": "sum"}, "got multiple values for argument 'op'"),
        (1, {"root": 0}, "got an unexpected keyword argument 'root'"),
    ],
)
def test_arguments_that_do_not_fit_get_pythons_own_error(pipe, count, keywords, words):
    arrays = pipe.allreduce(pair(1, 2))
    with pytest.raises(TypeError, match=f"LocalPipeline.allreduce\\(\\) {words}"):
        pipe.allreduce(*(arrays, "sum", None)[:count], **keywords)
    assert [x[0] for x in arrays] == [3, 3]


def test_strings_that_a_program_has_built_make_warm_calls_too(pipe):
    def call(op):
        arrays = pair(1, 2)
        keywords = {built_at_run_time("op"): built_at_run_time(op)}
        return not frames_of(functools.partial(pipe.allreduce, arrays, **keywords)), arrays[0][0]

    assert [call(op) for op in ("max", "min") * 2] == [(False, 2), (False, 1), (True, 2), (True, 1)]


def test_a_call_through_the_class_or_a_subclass_is_warm():
    class Doubling(LocalPipeline):
        def allreduce(self, arrays):
            return super().allreduce(super().allreduce(arrays))

    with Doubling(["cpu", "cpu"]) as pipe:
        arrays = pipe.allreduce(pair(1, 2))
        assert frames_of(functools.partial(pipe.allreduce, arrays)) == [pipe.allreduce.__qualname__]
        assert frames_of(functools.partial(LocalPipeline.allreduce, pipe, arrays)) == []
        assert arrays[0][0] == 48


def test_a_method_can_be_inspected_pickled_and_patched(pipe):
    assert inspect.isfunction(Pipeline.broadcast)
    assert pickle.loads(pickle.dumps(Pipeline.broadcast)) is Pipeline.broadcast
    assert " ".join(inspect.signature(pipe.broadcast).parameters) == "arrays root path stream"
    assert (pipe.broadcast.__name__, pipe.broadcast.__self__) == ("broadcast", pipe)
    assert inspect.getdoc(pipe.broadcast).startswith("Replace each array")
    assert inspect.getfullargspec(Pipeline.broadcast).kwonlyargs == ["path", "stream"]

    arrays = weakref.WeakMethod(pipe.broadcast)()(pair(1, 2))
    with mock.patch.object(LocalPipeline, "broadcast", autospec=True) as patched:
        pipe.broadcast(arrays, 1)
    patched.assert_called_once_with(pipe, arrays, root=1)
    assert frames_of(functools.partial(pipe.broadcast, arrays)) == []


def test_a_handle_takes_a_programs_attributes_and_is_still_collected(pipe):
    handle = pipe.allreduce_async(pair(1, 2))
    handle.bucket = [handle]
    assert handle.bucket[0].wait()[0][0] == 3
    watched = weakref.ref(handle)
    del handle
    gc.collect()
    assert watched() is None


def test_other_native_methods_are_of_a_kind_that_torch_compile_knows():
    assert type(vars(_native.WarmCalls)["run"]).__name__ == "instancemethod"
