"""The choice of path and of tiling, on described machines."""

import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce import SetupError
from allreduce.devices import compiler
from allreduce.group.topology import Member, Topology
from allreduce.paths.nccl_link import SCRATCH_BYTES
from allreduce.paths.select import Request, choose_path, nccl_arithmetic
from allreduce.paths.tiling import choose_tiling
from allreduce.transport.geometry import MOST_BLOCKS, gpu_geometry, resident_blocks


def machine(gpus, nodes=None, **problems):
    nodes = nodes or "a" * len(gpus)
    return Topology(tuple(map(Member, nodes, gpus)), **problems)


DISTINCT = machine("0123")
SHARED = machine("0000")
TWO_NODES = machine("0123", "aabb")
NO_PEER = machine("01", peer_problem="writes were dropped")
NO_NCCL = machine("0123", nccl_problem="NCCL is missing")
NEITHER = machine("01", peer_problem="writes were dropped", nccl_problem="NCCL is missing")
CROWDED = machine([None] * 17)
LARGE = 1 << 24


@pytest.mark.parametrize(
    ("topology", "call", "path", "transport", "reason"),
    [
        (DISTINCT, Request(1024, "float32", True), "oneshot", "peer", "small"),
        (DISTINCT, Request(1 << 20, "float32", True), "twoshot", "peer", "large"),
        (DISTINCT, Request((1 << 20) + 1, "float32", True), "nccl", None, "distinct GPUs"),
        (DISTINCT, Request(LARGE, "float32", True, "avg"), "nccl", None, "distinct GPUs"),
        (DISTINCT, Request(LARGE, "float32", True, "max"), "twoshot", "peer", "large"),
        (DISTINCT, Request(LARGE, "bfloat16", True), "twoshot", "peer", "large"),
        (DISTINCT, Request(LARGE, "float32", True, reproducible=True), "twoshot", "peer", "large"),
        (DISTINCT, Request(LARGE, "float32", True, transport="peer"), "twoshot", "peer", "large"),
        (DISTINCT, Request(LARGE, "float32", False), "twoshot", "shared", "large"),
        (DISTINCT, Request(8, "float32", True, path="ring"), "ring", "peer", "asked for"),
        (SHARED, Request(LARGE, "float32", True), "twoshot", "peer", "large"),
        (NO_NCCL, Request(LARGE, "float32", True), "twoshot", "peer", "large"),
        (TWO_NODES, Request(8, "float32", True), "nccl", None, "spans 2 nodes"),
        (TWO_NODES, Request(8, "float32", False), "mpi", None, "spans 2 nodes"),
        (NO_PEER, Request(8, "float32", True), "nccl", None, "dropped"),
        (NO_PEER, Request(8, "float32", False), "oneshot", "shared", "small"),
        (NEITHER, Request(8, "float32", True), "mpi", None, "dropped, and NCCL is missing"),
        (CROWDED, Request(8, "float32", False), "mpi", None, "at most 16"),
    ],
)
def test_choices(topology, call, path, transport, reason):
    choice = choose_path(call, topology)
    assert (choice.path, choice.transport) == (path, transport)
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("topology", "call", "kind", "cause"),
    [
        (TWO_NODES, Request(8, "float32", True, path="ring"), SetupError, "spans 2 nodes"),
        (NO_PEER, Request(8, "float32", True, transport="peer"), SetupError, "dropped"),
        (NO_NCCL, Request(8, "float32", True, path="nccl"), SetupError, "NCCL is missing"),
        (DISTINCT, Request(8, "float32", True, transport="shared"), ValueError, "cannot carry"),
        (machine(["0", None]), Request(8, "float32", True), SetupError, "rank 1 has none"),
    ],
)
def test_what_was_named_is_never_substituted(topology, call, kind, cause):
    with pytest.raises(kind, match=cause):
        choose_path(call, topology)


@pytest.mark.parametrize(
    ("call", "arithmetic"),
    [
        (Request(8, "bfloat16", True), "widened"),
        (Request(8, "bfloat16", True, path="nccl"), "native"),
        (Request(8, "float16", True, "avg", "nccl"), "widened"),
        (Request(8, "float32", True), "native"),
        (Request(8, "float32", True, "min"), "ordered"),
        (Request(8, "float32", True, path="nccl", reproducible=True), "ordered"),
        (Request(8, "int32", True, "min", reproducible=True), "native"),
    ],
)
def test_how_nccl_adds(call, arithmetic):
    assert nccl_arithmetic(call) == arithmetic


GPU = types.SimpleNamespace(gpu=0, pack_bytes=16, lockstep_lanes=32, team_size=compiler.team_size)


def test_every_gpu_workspace_fits_64_mib():
    for ranks in range(2, 17):
        for blocks in range(1, MOST_BLOCKS + 1):
            for sharers in (1, ranks):
                geometry = gpu_geometry(ranks, sharers, blocks)
                assert geometry.workspace_bytes + SCRATCH_BYTES <= 64 << 20
                assert geometry.twoshot_slice_bytes % 512 == geometry.ring_slice_bytes % 512 == 0


@given(
    path=st.sampled_from(["oneshot", "twoshot", "ring"]),
    nbytes=st.integers(0, 1 << 38) | st.integers(0, 1 << 23),
    ranks=st.integers(2, 16),
    multiprocessors=st.integers(16, 200),
    most=st.integers(1, MOST_BLOCKS),
)
def test_a_tiling_covers_the_array_and_fits_the_gpu(path, nbytes, ranks, multiprocessors, most):
    geometry = gpu_geometry(ranks, ranks, resident_blocks(multiprocessors, ranks, most))
    tiling = choose_tiling(path, nbytes, GPU, geometry)
    slice_bytes, slices = tiling.slice_packs * 16, 1 if path == "oneshot" else ranks
    is_stamped = tiling.kernel in compiler.STAMPED_KERNELS
    assert tiling.rounds * tiling.grid.teams * slices * slice_bytes >= max(1, nbytes)
    assert slice_bytes <= (
        geometry.stamped_slice_bytes if is_stamped else geometry.flagged_slot_bytes
    )
    assert tiling.grid.teams <= geometry.channels
    assert tiling.grid.blocks * ranks <= multiprocessors
    assert tiling.rounds < 1 << 32
