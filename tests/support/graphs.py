"""Runs a function of ops compiled and not, on guarded copies of the same arrays."""

import gc
import re

import numpy as np

from allreduce import ops
from allreduce._native import LaunchGraph
from allreduce.compiler.program import Program
from allreduce.compiler.trace import Trace
from allreduce.ops.plan import OpPlan
from support.op_arrays import offset_of
from support.op_bounds import assert_same
from support.op_harness import data_of, map_arrays, noting
from support.op_plans import MULTIPROCESSORS, aligned_as_on_a_gpu
from support.ranks import download


def build(recipes, seed=0):
    generator = np.random.default_rng(seed)
    return [recipe.build(generator) for recipe in recipes]


class Copies:
    """Arrays of `op_arrays` in a library. Views of one base stay views of one."""

    def __init__(self, library, originals):
        self._library, self._memories = library, {}
        self.arrays = map_arrays(self._copy, originals)

    def _copy(self, array):
        if id(array.base) not in self._memories:
            self._memories[id(array.base)] = array, self._library.upload(array.base)
        return self._library.view(self._memories[id(array.base)][1], array)

    def contents(self):
        """Guards included, in the arrays' own types, so that any NaN can stand for any other."""
        assert all(offset_of(array) % array.itemsize == 0 for array, _ in self._memories.values())
        return [download(memory).view(array.dtype) for array, memory in self._memories.values()]


def on_host(result):
    """Return the arrays of a result, as a flat list of NumPy's."""
    if isinstance(result, list | tuple):
        return [array for each in result for array in on_host(each)]
    return [] if result is None else [np.array(download(data_of(result)), order="C")]


def outcome(library, function, arguments):
    """Return all that a call leaves behind: its results, and then its arguments' memory."""
    copies = Copies(library, arguments)
    return on_host(function(*copies.arrays)) + copies.contents(), copies


def assert_all_same(results, expected):
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        with noting(f"in array {number} of the results and arguments"):
            assert_same(result, wanted, bitwise=False)


def check_compiled(library, function, recipes, seed=0, compare=assert_all_same, **switches):
    """The second call replays, on other values at other addresses."""
    compiled, held = ops.compile(function, **switches), []
    for turn in range(2):
        arguments = build(recipes, (seed, turn))
        expected, _ = outcome(library, function, arguments)
        results, copies = outcome(library, compiled, arguments)
        held.append(copies)
        compare(results, expected)
    return compiled


def steps_of(compiled, *arguments):
    """Return the ops of each step, as `explain` prints them."""
    return [re.split(r"\s\s+", row)[1] for row in compiled.explain(*arguments).splitlines()[1:]]


def executables_of(compiled):
    return list(compiled._state.cache.executables)


def graph_launches():
    """Return how often the graphs of this process's compiled functions have been launched."""
    gc.collect()
    return sum(each.launches for each in gc.get_objects() if issubclass(type(each), LaunchGraph))


def gpu_plans(function, arguments, architecture):
    """Plan a function's fused steps for a GPU, without having one."""
    trace = Trace()
    with aligned_as_on_a_gpu():
        trace.run(function, arguments, {})
    program = Program(trace.symbolic, trace.sharing(trace.addresses), trace.lines, fuses=True)
    for step in (each for each in program.steps if len(each.nodes) > 1):
        plan = OpPlan(architecture, MULTIPROCESSORS)
        plan.settled = range(trace.arguments)
        step.plan(plan)
        yield plan
