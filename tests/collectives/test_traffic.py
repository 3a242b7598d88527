"""What crosses between nodes is what docs/nodes.md says."""

import re
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.groups import PATH, open_grouped
from support.job import TESTS

from allreduce.arrays import ArrayInfo
from allreduce.backends.call import CollectiveCall
from allreduce.backends.route import Route
from allreduce.bootstrap.groups import Groups
from allreduce.comm.communicator import Communicator
from allreduce.devices import layout
from allreduce.dtypes import ITEMSIZES
from allreduce.transport.geometry import chunk_capacity

MIB = 1 << 20
COUNT = 9 << 16  # It needs almost no padding, for 2 or 3 nodes.


def count_traffic(names, collective, count, dtype, options):
    """Return the bytes and the messages that this rank sends."""
    with open_grouped("cpu", names, path=PATH, reproducible="reproducible" in options) as pipe:
        whole = np.zeros(count, reference.numpy_dtype(dtype))
        part = whole[: count // pipe.size].copy()
        arrays = {"allgather": (part, whole), "reduce_scatter": (whole, part)}.get(
            collective, [whole]
        )
        keywords = {"wire": "q4"} if "q4" in options else {}
        pipe.allreduce(np.zeros(1))
        comm = Communicator.of(pipe)
        bootstrap, recorder = comm.bootstrap, comm._flight_recorder
        with (
            mock.patch.object(bootstrap, "start_transfers", wraps=bootstrap.start_transfers) as spy,
            mock.patch.object(recorder, "barrier", side_effect=AssertionError),
        ):
            getattr(pipe, collective)(*arrays, **keywords)
        sent = [(peer, len(buffer)) for call in spy.call_args_list for peer, buffer in call.args[0]]
    assert all(names[peer] != names[pipe.rank] for peer, _ in sent)
    return sum(nbytes - layout.ENVELOPE_BYTES for _, nbytes in sent), len(sent)


@pytest.mark.parametrize(
    ("nodes", "collective", "count", "dtype", "options", "arrays", "trades"),
    [
        # The arrays that the first node sends, by the formulas of the docs, with L = 2.
        (2, "allreduce", COUNT, "float32", "", 1, 1),
        (2, "allreduce", COUNT, "bfloat16", "", 1 / 2 * (2 + 1), 2),
        (2, "allreduce", 3072, "bfloat16", "", 2, 1),
        (2, "allreduce", COUNT, "float32", "q4", 18 / 128, 1),
        (2, "allreduce", COUNT, "float32", "reproducible", 1 / 2 * (2 + 1), 2),
        (2, "broadcast", COUNT, "uint8", "", 1, 1),
        (3, "allreduce", COUNT, "float32", "", 2 / 3 * (1 + 1), 2),
        (3, "allreduce", 3072, "float32", "", 2, 1),
        (3, "reduce_scatter", COUNT, "bfloat16", "", 2 / 3 * 2, 1),
        (3, "allgather", COUNT, "float32", "", 2 / 3, 1),
        (3, "broadcast", COUNT, "float32", "", 2 * 2 / 3, 2),
    ],
)
def test_the_count_agrees_with_the_formula(
    job, nodes, collective, count, dtype, options, arrays, trades
):
    names = "abc"[:nodes] * 2
    counted = job(len(names)).run(count_traffic, names, collective, count, dtype, options)
    first, second = counted[::nodes]
    assert first == second, "the two ranks of a node carry equal slices"
    assert 2 * first[0] == pytest.approx(arrays * count * ITEMSIZES[dtype], rel=0.002)
    route = route_of(nodes, 2, collective, count, dtype, options, on_gpu=False)
    assert first[1] == trades * (nodes - 1) * route.chunks


def route_of(nodes, members, collective, count, dtype, options, on_gpu):
    groups = Groups([range(node * members, (node + 1) * members) for node in range(nodes)])
    call = CollectiveCall(
        collective,
        wire="q4" if "q4" in options else None,
        arrays=(ArrayInfo(0 if on_gpu else None, dtype, count, ((count, ITEMSIZES[dtype]),), 0),),
        reproducible="reproducible" in options,
    )
    call = call._replace(part_count=count // (nodes * members if call.row.has_whole else 1))
    coding = call.coding(layout.GPU_PACK_BYTES if on_gpu else layout.CPU_PACK_BYTES)
    return Route(call, groups, coding, chunk_capacity(groups, on_gpu))


def modelled_row(ranks):
    nodes, cells = ranks // 8, []
    for dtype, options in (("float32", ""), ("bfloat16", ""), ("float32", "q4")):
        route = route_of(nodes, 8, "allreduce", 64 * MIB // ITEMSIZES[dtype], dtype, options, True)
        messages = 8 * (nodes - 1) * route.chunks
        nbytes = messages * sum(route.message_bytes(trade, 0, 1) for trade in range(route.trades))
        cells.append(f"{nbytes / MIB:.0f} MiB in {messages * route.trades:,}")
    ring = 2 * (ranks - 1) / ranks * 64
    return f"| {ranks:,} | {nodes} | {' | '.join(cells)} | {ring:.0f} MiB |"


def test_the_docs_model_of_larger_jobs_is_the_planners():
    page = (TESTS.parent / "docs" / "nodes.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| [\d,]+ \|.*", page, re.MULTILINE) == list(
        map(modelled_row, (16, 32, 128, 1024))
    )
