"""Seeded random graphs give the same bits compiled and eager."""

import pytest
from support.graphs import build, check_compiled, steps_of
from support.marks import slow_except
from support.op_harness import library_on, noting
from support.random_graphs import random_function
from support.ranks import kept_pipe

from allreduce import ops

# Each new graph has kernels of its own to compile for a GPU.
GRAPHS = {"cpu": 12, "gpu": 2}
SWITCHES = [{}, {"retrace": False}, {}, {"graphs": False}, {"fuse": False}]


def check_graphs(device, batch, pipe=None):
    for seed in range(batch * GRAPHS[device], (batch + 1) * GRAPHS[device]):
        with noting(f"in the graph of seed {seed}"):
            switches = SWITCHES[seed % len(SWITCHES)]
            values = pipe.rank if pipe else 0
            check_compiled(library_on(device), *random_function(seed, pipe), values, **switches)


@pytest.mark.parametrize("batch", slow_except(range(8), 0, 1))
def test_without_a_pipeline(device, batch):
    check_graphs(device, batch)


def check_with_collectives(device, batch):
    pipe = kept_pipe(device, reproducible=True)
    check_graphs(device, batch, pipe)
    pipe.synchronize()


@pytest.mark.parametrize("ranks", slow_except([1, 2, 3], 2))
def test_with_collectives(job, device, ranks):
    job(ranks).run(check_with_collectives, device, ranks - 1)


def test_the_graphs_give_fusion_work():
    steps = []
    for seed in range(10):
        function, recipes = random_function(seed)
        steps += steps_of(ops.compile(function), *build(recipes))
    fused = [step for step in steps if "+" in step]
    assert len(fused) > len(steps) / 8
    assert {"linear", "rms_norm", "add"} <= {step.split()[0] for step in fused}
