"""The choice of path and of tiling, on described machines."""

import dataclasses
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allreduce import SetupError
from allreduce.arrays import ArrayInfo
from allreduce.backends.call import Choice, CollectiveCall
from allreduce.backends.mpi import BUFFER_BYTES
from allreduce.backends.nccl import nccl_arithmetic
from allreduce.backends.nccl_link import SCRATCH_BYTES
from allreduce.backends.select import Algorithm, Band, choose_path
from allreduce.backends.tiling import Tiling, choose_tiling, needs_entry_barrier
from allreduce.bootstrap.topology import Member, Topology
from allreduce.devices import compiler, layout
from allreduce.devices.base import Grid
from allreduce.dtypes import ITEMSIZES
from allreduce.transport.geometry import MAX_BLOCKS, gpu_geometry, pinned_geometry, resident_blocks
from allreduce.transport.table import TRANSPORTS


def call_of(count, dtype, on_gpu, op="sum", path="auto", collective="allreduce", **fields):
    """Return a call as the planner hands it to the selector."""
    array = ArrayInfo(0 if on_gpu else None, dtype, count, ((count, ITEMSIZES[dtype]),), 0)
    return CollectiveCall(collective, op, path, arrays=(array,), part_count=count, **fields)


def machine(gpus, nodes=None, **problems):
    nodes = nodes or "a" * len(gpus)
    return Topology(tuple(map(Member, nodes, gpus)), **problems)


def linked(gpus, nvlinks=(), peer_access=True, **problems):
    """One node. `nvlinks` are the groups of GPUs that NVLink joins."""
    members = []
    for gpu in gpus:
        nvlinked = next((group.replace(gpu, "") for group in nvlinks if gpu in group), "")
        unreachable = "" if peer_access else gpus.replace(gpu, "")
        members.append(Member("a", gpu, tuple(nvlinked), tuple(unreachable)))
    return Topology(tuple(members), **problems)


def on_pcie(*locations, **problems):
    """One node. Each GPU's location is its socket, and then its bridges."""
    members = [
        Member("a", str(gpu), socket=int(place[0]), pci_path=tuple(place[1:]))
        for gpu, place in enumerate(locations)
    ]
    return Topology(tuple(members), **problems)


PCIE = on_pcie("0a", "0a", "0b", "0b")
TWO_SOCKETS = on_pcie("0a", "0a", "1b", "1b")
DISTINCT = linked("0123", ["0123"])
ONE_PROCESS = linked("0123", ["0123"], in_one_process=True)
PAIR = linked("01", ["01"], in_one_process=True)
NVSWITCH = linked("01234567", ["01234567"])
NVLINK_PAIRS = linked("0123", ["01", "23"])
CONSUMER = linked("01", peer_access=False)
FOUR_CONSUMER = linked("0123", peer_access=False)
SHARED = machine("0000")
TWO_NODES = machine("01234567", "aaaabbbb")
UNEQUAL_NODES = machine("01234", "aaaab")
CLUSTER = machine(list(map(str, range(1024))), [str(rank // 8) for rank in range(1024)])
NO_PEER = machine("01", transport_problems={"peer": "writes were dropped"})
NO_PINNED = linked(
    "01", peer_access=False, transport_problems={"pinned": "memory cannot be locked"}
)
NO_NCCL = machine("0123", nccl_problem="NCCL is missing")
NOTHING = machine(
    "01", transport_problems={"peer": "dropped", "pinned": "locked"}, nccl_problem="missing"
)
CROWDED = machine([None] * 17)
LARGE = 1 << 24
LARGE_BROADCAST = call_of(LARGE, "uint8", True, collective="broadcast")
LARGE_REDUCE = call_of(LARGE, "float32", True, collective="reduce")
LARGE_BF16_REDUCE = call_of(LARGE, "bfloat16", True, collective="reduce")
EIGHT_SHARED = machine("0" * 8)


@pytest.mark.parametrize(
    ("topology", "call", "path", "transport", "reason"),
    [
        (DISTINCT, call_of(1024, "float32", True), "oneshot", "peer", "small"),
        (DISTINCT, call_of(1 << 20, "float32", True), "twoshot", "peer", "large"),
        (DISTINCT, call_of((1 << 20) + 1, "float32", True), "nccl", None, "distinct GPUs"),
        (DISTINCT, call_of(LARGE, "float32", True, "avg"), "nccl", None, "distinct GPUs"),
        (DISTINCT, call_of(LARGE, "float32", True, "max"), "twoshot", "peer", "large"),
        (DISTINCT, call_of(LARGE, "bfloat16", True), "twoshot", "peer", "large"),
        (DISTINCT, call_of(LARGE, "float32", True, reproducible=True), "twoshot", "peer", "large"),
        (DISTINCT, call_of(LARGE, "float32", True, transport="peer"), "twoshot", "peer", "large"),
        (DISTINCT, call_of(LARGE, "float32", False), "twoshot", "shared", "large"),
        (DISTINCT, call_of(8, "float32", True, path="ring"), "ring", "peer", "asked for"),
        (SHARED, call_of(LARGE, "float32", True), "twoshot", "peer", "large"),
        (ONE_PROCESS, call_of(LARGE, "float32", True), "twoshot", "peer", "large"),
        (NO_NCCL, call_of(LARGE, "float32", True), "ring", "peer", "PCIe"),
        (PCIE, call_of(LARGE, "bfloat16", True), "ring", "peer", "one neighbour"),
        (PCIE, call_of(1 << 18, "bfloat16", True), "twoshot", "peer", "large"),
        (PCIE, call_of(LARGE, "float32", True), "nccl", None, "distinct GPUs"),
        (PCIE, call_of(LARGE, "bfloat16", True, reproducible=True), "nccl", None, "PCIe"),
        (PCIE, call_of(LARGE, "float32", True, wire="q8_0"), "nccl", None, "PCIe"),
        (PCIE, call_of(1 << 17, "float16", True, collective="allgather"), "ring", "peer", "PCIe"),
        (PCIE, call_of(LARGE, "float16", True, collective="reduce_scatter"), "ring", "peer", "PC"),
        (NO_NCCL, call_of(LARGE, "bfloat16", True, reproducible=True), "twoshot", "peer", "large"),
        (NVLINK_PAIRS, call_of(LARGE, "bfloat16", True), "ring", "peer", "PCIe"),
        (on_pcie("0a", "1b"), call_of(LARGE, "bfloat16", True), "twoshot", "peer", "large"),
        (TWO_SOCKETS, call_of(LARGE, "bfloat16", True), "nccl", None, "PCIe"),
        (TWO_SOCKETS, call_of(LARGE, "bfloat16", True, transport="peer"), "ring", "peer", "PCIe"),
        (TWO_SOCKETS, call_of(8, "bfloat16", True), "oneshot", "peer", "small"),
        (TWO_NODES, call_of(8, "float32", True), "hierarchical", "peer", "spans 2 nodes"),
        (TWO_NODES, call_of(8, "float32", False), "hierarchical", "shared", "spans 2 nodes"),
        (TWO_NODES, call_of(8, "float32", True, transport="pinned"), "hierarchical", "pinned", "2"),
        (TWO_NODES, call_of(8, "uint8", True, collective="alltoall"), "nccl", None, "2 nodes"),
        (TWO_NODES, call_of(8, "uint8", False, collective="alltoall"), "mpi", None, "2 nodes"),
        (UNEQUAL_NODES, call_of(8, "bfloat16", True), "hierarchical", "peer", "spans 2 nodes"),
        (CLUSTER, call_of(LARGE, "float32", True), "nccl", None, "spans 128 nodes"),
        (CLUSTER, call_of(LARGE, "float32", True, wire="q4"), "hierarchical", "peer", "128"),
        (
            NVLINK_PAIRS,
            call_of(8, "uint8", True, path="hierarchical"),
            "hierarchical",
            "peer",
            "ask",
        ),
        (
            DISTINCT,
            call_of(8, "uint8", True, path="hierarchical"),
            "hierarchical",
            "peer",
            "one group",
        ),
        (NVSWITCH, call_of(16384, "float32", True), "oneshot", "peer", "small"),
        (NVSWITCH, call_of(LARGE, "float32", True, wire="q8_0"), "twoshot", "peer", "large"),
        (NVSWITCH, call_of(LARGE, "uint8", True, collective="allgather"), "nccl", None, "large"),
        (ONE_PROCESS, LARGE_BROADCAST, "ring", "peer", "once"),
        (SHARED, LARGE_BROADCAST._replace(wants_pull=False), "ring", "peer", "once"),
        (SHARED, LARGE_BROADCAST, "oneshot", "peer", "one step"),
        (PAIR, LARGE_BROADCAST._replace(part_count=600_000), "ring", "peer", "once"),
        (EIGHT_SHARED, LARGE_REDUCE, "ring", "peer", "once"),
        (EIGHT_SHARED, LARGE_REDUCE._replace(part_count=LARGE // 4), "twoshot", "peer", "large"),
        (EIGHT_SHARED, LARGE_REDUCE._replace(reproducible=True), "twoshot", "peer", "large"),
        (NVSWITCH, LARGE_BF16_REDUCE, "twoshot", "peer", "large"),
        (SHARED, LARGE_REDUCE, "twoshot", "peer", "large"),
        (PAIR, call_of(1 << 19, "float32", True), "oneshot", "peer", "small"),
        (PAIR, call_of((1 << 19) + 1, "float32", True), "twoshot", "peer", "large"),
        (NVLINK_PAIRS, call_of(1024, "float32", True), "oneshot", "peer", "small"),
        (NVLINK_PAIRS, call_of(16384, "float32", True), "twoshot", "peer", "large"),
        (CONSUMER, call_of(LARGE, "float32", True), "twoshot", "pinned", "0-1 have no peer access"),
        (FOUR_CONSUMER, call_of(LARGE, "float32", True), "twoshot", "pinned", "no peer access"),
        (CONSUMER, call_of(8, "float32", True, path="ring"), "ring", "pinned", "no peer access"),
        (NO_PEER, call_of(8, "float32", True), "oneshot", "pinned", "dropped"),
        (NO_PINNED, call_of(8, "float32", True), "nccl", None, "access, and memory cannot be"),
        (NO_PEER, call_of(8, "float32", False), "oneshot", "shared", "small"),
        (NOTHING, call_of(8, "float32", True), "mpi", None, "dropped, and locked, and missing"),
        (CROWDED, call_of(8, "float32", False), "hierarchical", "shared", "at most 16"),
    ],
)
def test_choices(topology, call, path, transport, reason):
    choice = choose_path(call, topology)
    assert (choice.path, choice.transport) == (path, transport)
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("topology", "groups"),
    [
        (machine("01234", "abbab"), [[0, 3], [1, 2, 4]]),
        (linked("0123", ["02", "13"]), [[0, 2], [1, 3]]),
        (TWO_SOCKETS, [[0, 1], [2, 3]]),
        (CROWDED, [list(range(8)), list(range(8, 17))]),
        (linked("012", ["01"]), [[0, 1, 2]]),
        (linked("0123", ["01", "23"], in_one_process=True), [[0, 1, 2, 3]]),
        *((each, [[0, 1, 2, 3]]) for each in (PCIE, DISTINCT, SHARED, FOUR_CONSUMER)),
    ],
)
def test_groups_are_the_nodes_or_else_one_nodes_islands(topology, groups):
    assert list(map(list, topology.groups(on_gpu=True).members)) == groups


def test_pinned_memory_is_preferred_only_across_sockets_and_without_nccl():
    without_nccl = [{"nccl_problem": "missing"}, {"in_one_process": True}]
    for problem in without_nccl:
        assert "between sockets" in TRANSPORTS["peer"].drawback(
            dataclasses.replace(TWO_SOCKETS, **problem)
        )
        for topology in (PCIE, DISTINCT, SHARED, on_pcie("0a", "1b")):
            assert TRANSPORTS["peer"].drawback(dataclasses.replace(topology, **problem)) is None
    assert TRANSPORTS["peer"].drawback(TWO_SOCKETS) is None


@pytest.mark.parametrize(
    ("topology", "order"),
    [
        (on_pcie("0a", "1c", "0b", "1c", "0a", "1d"), [0, 4, 2, 1, 3, 5]),
        (linked("0123", ["02", "13"]), [0, 2, 1, 3]),
        (machine("0101"), [0, 2, 1, 3]),
        (NVSWITCH, list(range(8))),
        (SHARED, [0, 1, 2, 3]),
    ],
)
def test_the_ring_leaves_each_part_of_a_machine_once(topology, order):
    assert topology.ring_order == order


@pytest.mark.parametrize(
    ("topology", "call", "kind", "cause"),
    [
        (TWO_NODES, call_of(8, "float32", True, path="ring"), SetupError, "spans 2 nodes"),
        (NO_PEER, call_of(8, "float32", True, transport="peer"), SetupError, "dropped"),
        (CONSUMER, call_of(8, "float32", True, transport="peer"), SetupError, "no peer access"),
        (NO_PINNED, call_of(8, "float32", True, transport="pinned"), SetupError, "locked"),
        (
            TWO_NODES,
            call_of(8, "uint8", True, collective="gather", transport="peer"),
            SetupError,
            "2",
        ),
        (NO_NCCL, call_of(8, "float32", True, path="nccl"), SetupError, "NCCL is missing"),
        (DISTINCT, call_of(8, "float32", True, transport="shared"), ValueError, "cannot carry"),
        (machine(["0", None]), call_of(8, "float32", True), SetupError, "rank 1 has none"),
    ],
)
def test_what_was_named_is_never_substituted(topology, call, kind, cause):
    with pytest.raises(kind, match=cause):
        choose_path(call, topology)


@pytest.mark.parametrize(
    ("call", "arithmetic"),
    [
        (call_of(8, "bfloat16", True), "widened"),
        (call_of(8, "bfloat16", True, path="nccl"), "native"),
        (call_of(8, "float16", True, "avg", "nccl"), "widened"),
        (call_of(8, "float32", True), "native"),
        (call_of(8, "float32", True, "min"), "ordered"),
        (call_of(8, "float32", True, path="nccl", reproducible=True), "ordered"),
        (call_of(8, "int32", True, "min", reproducible=True), "native"),
        (call_of(8, "float32", True, path="nccl", wire="bf16"), "ordered"),
        (call_of(8, "bfloat16", True, collective="reduce_scatter"), "ordered"),
        (call_of(8, "bfloat16", True, reproducible=True, collective="broadcast"), "native"),
    ],
)
def test_how_nccl_adds(call, arithmetic):
    assert nccl_arithmetic(call) == arithmetic


def test_links():
    assert [NVLINK_PAIRS.link(0, other) for other in range(4)] == ["same", "nvlink", "pcie", "pcie"]
    assert (CONSUMER.link(0, 1), UNEQUAL_NODES.link(3, 4)) == ("host", "network")


def test_the_copy_engines_take_large_pinned_messages_if_wanted_or_tuned():
    large = call_of(LARGE, "float32", True)
    wanted = large._replace(wants_copy_engines=True)
    assert not choose_path(large, CONSUMER).copy_engines
    assert choose_path(wanted, CONSUMER).copy_engines
    assert not choose_path(wanted, SHARED).copy_engines
    assert not choose_path(wanted._replace(part_count=1024), CONSUMER).copy_engines
    tuning = {("pinned", "float32"): [Band(0, (Algorithm("twoshot", True), Algorithm("ring")))]}
    assert choose_path(large, CONSUMER, tuning).copy_engines
    assert not choose_path(large._replace(path="ring"), CONSUMER, tuning).copy_engines


def test_ranks_pull_across_links_only_if_that_is_asked_for_or_measured_to_be_quicker():
    large = call_of(LARGE, "bfloat16", True)
    push, pull = Algorithm("twoshot"), Algorithm("twoshot", pulls=True)

    def pulls(topology, *ranking, **fields):
        tuning = {("peer", "bfloat16"): [Band(0, ranking)]}
        return choose_path(large._replace(**fields), topology, tuning).pulls

    assert [pulls(each) for each in (SHARED, DISTINCT, PAIR, machine("0011"))] == [1, 0, 0, 0]
    assert pulls(DISTINCT, wants_pull=True)
    assert pulls(DISTINCT, Algorithm("ring"), pull, push)
    assert pulls(DISTINCT, pull, push, collective="reduce_scatter")
    assert pulls(SHARED, push)  # A table that never timed both.
    assert not pulls(SHARED, push, pull)
    assert not pulls(SHARED, pull, push, wants_pull=False)
    assert not pulls(CONSUMER, wants_pull=True)


TUNING = {
    ("peer", "float32"): [
        Band(0, (Algorithm("twoshot"), Algorithm("oneshot"))),
        Band(4096, (Algorithm("mpi"), Algorithm("nccl"), Algorithm("ring"), Algorithm("oneshot"))),
    ]
}


@pytest.mark.parametrize(
    ("call", "path"),
    [
        (call_of(1023, "float32", True), "twoshot"),
        (call_of(1024, "float32", True), "nccl"),
        (call_of(1024, "float32", True, transport="peer"), "ring"),
        (call_of(1024, "float32", True, reproducible=True), "oneshot"),
        (call_of(4096, "float32", True, wire="bf16"), "oneshot"),
        (call_of(1024, "float32", True, path="twoshot"), "twoshot"),
        (call_of(8, "bfloat16", True), "oneshot"),
    ],
)
def test_a_tuning_table_never_overrides_a_promise(call, path):
    assert choose_path(call, DISTINCT, TUNING).path == path


GPU = types.SimpleNamespace(
    gpu=0, pack_bytes=16, lockstep_lanes=32, thread_group_size=compiler.thread_group_size
)


def test_every_gpu_workspace_fits_64_mib():
    for ranks in range(2, 17):
        for blocks in range(1, MAX_BLOCKS + 1):
            for sharers in (1, ranks):
                geometry = gpu_geometry(ranks, sharers, blocks)
                assert geometry.workspace_bytes + SCRATCH_BYTES <= 64 << 20
                assert geometry.twoshot_slice_bytes % 512 == geometry.ring_slice_bytes % 512 == 0
                assert geometry.exchange_slice_bytes % geometry.even_exchange_slice_bytes == 0
                assert geometry.even_exchange_slice_bytes % 512 == 0


def test_pinned_memory_is_bounded():
    for ranks in range(2, 17):
        for blocks in range(1, MAX_BLOCKS + 1):
            assert pinned_geometry(ranks, blocks).workspace_bytes + 2 * BUFFER_BYTES < 127 << 20


@settings(max_examples=400)
@given(
    path=st.sampled_from(["oneshot", "twoshot", "ring"]),
    count=st.integers(0, 1 << 36) | st.integers(0, 1 << 21) | st.integers(0, 1 << 13),
    wire=st.sampled_from([None, "bf16", "q8_0"]),
    is_pinned=st.booleans(),
    ranks=st.integers(2, 16),
    multiprocessors=st.integers(16, 200),
    most=st.integers(1, MAX_BLOCKS),
)
def test_a_tiling_covers_the_array_and_fits_the_gpu(
    path, count, wire, is_pinned, ranks, multiprocessors, most
):
    blocks = resident_blocks(multiprocessors, ranks, most)
    geometry = pinned_geometry(ranks, blocks) if is_pinned else gpu_geometry(ranks, ranks, blocks)
    call = call_of(count, "float32", True, wire=wire, choice=Choice(path, "peer", "it is tested"))
    tiling, coding = choose_tiling(call, GPU, geometry), call.coding(16)
    slices = tiling.rounds * tiling.grid.thread_groups * (1 if path == "oneshot" else ranks)
    assert slices * tiling.slice_units * coding.elements >= max(1, count)
    if tiling.kernel in compiler.LL_KERNELS:
        assert tiling.slice_units * coding.ll_bytes <= 2 * geometry.ll_slice_bytes
    else:
        assert tiling.slice_units * coding.nbytes <= geometry.simple_slot_bytes
    if tiling.one_pass_lanes:
        assert tiling.rounds == tiling.grid.thread_groups_per_block == 1
        assert tiling.slice_units <= tiling.grid.lanes <= tiling.one_pass_lanes <= 1024
        assert tiling.grid.lanes >= 2 * ranks * layout.HEADER_WORDS
    assert tiling.grid.thread_groups <= geometry.channels
    assert tiling.grid.blocks * ranks <= multiprocessors
    assert tiling.rounds < 1 << 32


@pytest.mark.parametrize(
    ("path", "ranks", "last_ll_kib"),
    [("oneshot", 2, 1024), ("oneshot", 4, 256), ("oneshot", 8, 109), ("twoshot", 8, 512)],
)
def test_one_shot_leaves_ll_sooner_than_two(path, ranks, last_ll_kib):
    def kernel_at(kib):
        call = call_of(kib << 8, "float32", True, choice=Choice(path, "peer", "it is tested"))
        return choose_tiling(call, GPU, gpu_geometry(ranks, 1, 32)).kernel

    assert kernel_at(last_ll_kib) == f"{path}_ll"
    assert kernel_at(last_ll_kib + 1) == f"{path}_simple"


@pytest.mark.parametrize(
    ("kernel", "blocks", "with_barrier"),
    [
        ("oneshot_ll", 8, []),
        ("twoshot_ll", 32, ["on a shared GPU"]),
        ("twoshot_simple", 32, ["on own GPUs", "on a shared GPU"]),
    ],
)
def test_which_kernels_follow_an_entry_barrier(kernel, blocks, with_barrier):
    tiling = Tiling(kernel, Grid(blocks, 1), rounds=1, slice_units=32)
    sharing = {"on own GPUs": False, "on a shared GPU": True}
    assert [name for name in sharing if needs_entry_barrier(tiling, sharing[name])] == with_barrier
