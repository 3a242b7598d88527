"""The GPU kernels with single warps stalled at random, which shows a barrier that is missing.

ThreadSanitizer cannot: on the CPU a thread group is one thread.
"""

import contextlib
import shutil
from unittest import mock

import pytest
from support.exercises import LARGE_AND_WHOLE, Exercise, comes_out_right, compile_ahead
from support.job import TESTS
from support.mutations import Mutation, copy_sources
from support.paths import OURS
from support.ranks import force_direction

from allreduce import LocalPipeline, testing
from allreduce.backends.kernels import KernelBackend
from allreduce.devices import compiler
from allreduce.devices.base import KernelSpec

TIMEOUT_SECONDS = 10
REPEATS = 2
BLOCKS = 4  # So few that arrays of modest size take several rounds.
# LL in one pass; LL on peer, in several rounds; and Simple, in several rounds.
SMALL, MEDIUM, LARGE = 1_301, 80_003, 600_001

SIMPLE_SUMS = [Exercise("allreduce", path, LARGE) for path in OURS]
EXERCISES = [
    *SIMPLE_SUMS,
    *(Exercise("allreduce", path, count) for path in OURS for count in (SMALL, MEDIUM)),
    Exercise("allreduce", "ring", LARGE, "bfloat16"),
    *(
        Exercise(collective, path, count)
        for collective in ("broadcast", "allgather", "reduce_scatter", "reduce", "alltoall")
        for path, count in [
            ("oneshot", SMALL),
            ("oneshot", MEDIUM),
            ("oneshot", LARGE),
            ("oneshot", LARGE_AND_WHOLE),
            ("ring", LARGE),
        ]
    ),
    Exercise("reduce", "twoshot", LARGE),
    Exercise("gather", "oneshot", LARGE),
    Exercise("scatter", "oneshot", LARGE_AND_WHOLE),
    Exercise("reduce_scatter", "oneshot", LARGE, has_counts=True),
]

LOST_BARRIERS = {
    "in signal": Mutation(
        "collectives/channel.h", "advance();\n    thread_group_sync();", "advance();"
    ),
    "in await": Mutation(
        "collectives/channel.h", "    return is_healthy_throughout();", "    return healthy_;"
    ),
}


@pytest.fixture
def stall_warps(tmp_path_factory, monkeypatch):
    """After `stall_warps(*mutations)`, kernels are compiled with stalls, and those mutations."""

    def switch_sources(*mutations):
        sources = copy_sources(tmp_path_factory.mktemp("stalls"), *mutations)
        shutil.copy(TESTS / "native/races/stalling_warps.h", sources / "platform/platform.h")
        monkeypatch.setattr(compiler, "SOURCES", sources)
        compiler._toolchain_digest.cache_clear()

    monkeypatch.setenv("ALLREDUCE_MAX_BLOCKS", str(BLOCKS))
    yield switch_sources
    compiler._toolchain_digest.cache_clear()


def that_go_wrong(exercises, ranks, way):
    devices, transport = testing.devices(ranks), "pinned" if way == "pinned" else "auto"
    with (
        mock.patch.object(KernelBackend, "_offer") if "staged" in way else contextlib.nullcontext(),
        LocalPipeline(devices, transport=transport, timeout=TIMEOUT_SECONDS) as pipe,
    ):
        force_direction(pipe, way)
        compile_ahead(pipe, exercises)
        return {each for each in exercises * REPEATS if not comes_out_right(pipe, each)}


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["staged-push", "staged-pull", "direct-pull", "pinned"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_stalled_warps_change_no_result(stall_warps, ranks, way):
    stall_warps()
    assert that_go_wrong(EXERCISES, ranks, way) == set()


@pytest.mark.gpu
@pytest.mark.parametrize("barrier", LOST_BARRIERS)
def test_the_stalls_show_a_lost_barrier_on_every_path(stall_warps, barrier):
    stall_warps(LOST_BARRIERS[barrier])
    assert that_go_wrong(SIMPLE_SUMS, 2, "staged-push") == set(SIMPLE_SUMS)


def test_the_stalls_and_each_lost_barrier_change_the_machine_code(stall_warps):
    pytest.importorskip("cuda.bindings", reason="needs the nvrtc extra")
    spec = KernelSpec("oneshot_simple", ranks=2, view="dense")
    codes = [compiler.cubin(spec, 90)]
    for mutations in [(), *((each,) for each in LOST_BARRIERS.values())]:
        stall_warps(*mutations)
        codes.append(compiler.cubin(spec, 90))
    assert len(set(codes)) == len(codes)
