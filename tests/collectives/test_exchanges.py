"""alltoall, gather, scatter and the collectives with counts: results, plans, and disagreements."""

import itertools

import numpy as np
import pytest
from support.exchanges import EXCHANGES, Exchange, exchange_sizes, laid_out
from support.marks import slow_except
from support.paths import (
    every_path,
    every_path_and_transport,
    on_devices,
    run_on_path,
    skip_without_nccl,
)
from support.ranks import Case, capture, catch, download, new_stream, open_pipe, upload

from allreduce import LocalPipeline, MismatchError, Pipeline, testing
from allreduce.comm.communicator import Communicator


@every_path_and_transport
@pytest.mark.parametrize("collective", EXCHANGES)
def test_any_counts_and_strides(job, device, path, collective):
    run_on_path(job(3), exchange_sizes, device, path, collective)


@on_devices("auto", "nccl", "mpi")
@pytest.mark.parametrize("collective", EXCHANGES)
@pytest.mark.parametrize("ranks", slow_except([1, 2, 4, 8], 1, 2))
def test_other_rank_counts(job, device, path, collective, ranks):
    run_on_path(job(ranks), exchange_sizes, device, path, collective)


def mix_even_and_uneven_pairs(pipe, path):
    # On a GPU that four ranks share, a pair that sends equally much both ways has smaller slices,
    # and discards its slots. Some segments here are misaligned, and the last call's are all ragged.
    n = 1_200_000
    counts = [[n, n, n + 4, 0], [n, 9, n, n], [n, n, 0, 5], [n, n + 1, 5, n]]
    Exchange("alltoall", counts).check(pipe, path)
    Exchange("alltoall", counts).check(pipe, path, {0: ["x"], 1: ["out"]}.get(pipe.rank, ()))
    Exchange("reduce_scatter", counts[0]).check(pipe, path)
    Exchange("alltoall", [[n + 5] * 4] * 4).check(pipe, path)


@pytest.mark.gpu
def test_pairs_with_different_slices_meet_in_one_call(job):
    run_on_path(job(4), mix_even_and_uneven_pairs, "gpu", "auto")


def leave_out_what_is_known(pipe, path):
    rank, size = pipe.rank, pipe.size
    # Rank 0 gives no counts, although its peers' are unequal and take many rounds.
    counts = [[2, 2, 2], [2, 0, 900_000], [2, 5, 1]]
    Exchange("alltoall", counts, gives_counts=rank > 0).check(pipe, path)
    x = upload(pipe, np.full(rank, rank, np.int32))
    whole = upload(pipe, np.zeros(3, np.int32)) if rank == 1 else None
    counts = range(size) if rank == 1 else None
    assert pipe.gather(x, whole, root=1, counts=counts, path=path) is whole
    back = pipe.scatter(whole, x + 5, root=1, counts=counts, path=path)
    pipe.synchronize()
    assert whole is None or download(whole).tolist() == [1, 2, 2]
    assert download(back).tolist() == [rank] * rank


@on_devices("auto", "nccl", "mpi")
def test_a_rank_may_leave_out_what_it_need_not_know(job, device, path):
    run_on_path(job(3), leave_out_what_is_known, device, path)


def exchange_in_place(pipe, path):
    for counts in ([3, 0, 2], [1, 400_000, 9], [1, 400_000, 9]):
        own = slice(sum(counts[: pipe.rank]), sum(counts[: pipe.rank + 1]))
        expected = np.repeat(np.arange(1.0, 4), counts)
        whole = upload(pipe, np.zeros(sum(counts)))
        whole[own] = pipe.rank + 1
        pipe.allgather(whole[own], whole, counts=counts, path=path)
        assert (download(whole) == expected).all()
        pipe.reduce_scatter(whole, whole[own], counts=counts, path=path)
        assert (download(whole)[own] == 3 * expected[own]).all()


@on_devices("auto", "nccl", "mpi")
def test_a_part_may_be_the_ranks_own_segment(job, device, path):
    run_on_path(job(3), exchange_in_place, device, path)


def route_tokens(pipe, path):
    planner, plans = Communicator.of(pipe).planner, []
    for step in range(12):
        sizes = (0, 1, 2, 30, 900)[: 2 + step % 4]
        Exchange.drawn("alltoall", pipe.size, sizes, dtype="int16", row=(24,)).check(pipe, path)
        plans.append({id(each) for each in planner.cache.values()})
    assert all(each == plans[0] for each in plans)


@on_devices("auto", "nccl", "mpi")
def test_counts_that_change_at_every_step_plan_once(job, device, path):
    run_on_path(job(3), route_tokens, device, path)


def replay_exchanges(pipe, path):
    stream = new_stream()
    for collective, sizes in itertools.product(EXCHANGES, [(0, 3, 50), (0, 3, 500_000)]):
        exchange = Exchange.drawn(collective, pipe.size, sizes)
        exchange.check(pipe, path)
        xs, outs = exchange.arrays()
        x, out = (upload(pipe, arrays[pipe.rank]) for arrays in (xs, outs))
        method, keywords = getattr(pipe, collective), exchange.keywords(pipe.rank)
        graph = capture(stream, lambda: method(x, out, **keywords, path=path))  # noqa: B023
        for _ in range(3):
            xs, outs = exchange.arrays()
            x.set(xs[pipe.rank])
            out.set(outs[pipe.rank])
            Exchange.drawn(collective, pipe.size, sizes).check(pipe, path)  # With other counts.
            graph.launch(stream)
            stream.synchronize()
            assert download(out).tobytes() == exchange.result(xs, outs, pipe.rank).tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["auto", "nccl"])
def test_a_graph_keeps_the_counts_that_it_captured(job, path):
    run_on_path(job(3), replay_exchanges, "gpu", path)


def miscount(device, path, collective, scale, check):
    """Rank 2 believes that it has one entry more with rank 1."""
    counts = np.arange(1, 10).reshape(3, 3) * scale
    counts = counts if collective == "alltoall" else counts[0]
    with open_pipe(device, check=check) as pipe:
        exchange = Exchange(collective, counts.tolist(), root=1)
        exchange.check(pipe, path)
        if pipe.rank == 2:
            counts[
                {"alltoall": (1, 2), "allgather": 1, "reduce_scatter": 1}.get(collective, 2)
            ] += 1
        exchange = exchange._replace(counts=counts.tolist())
        x, out = (Case(pipe, arrays) for arrays in exchange.arrays())

        def call():
            getattr(pipe, collective)(x.array, out.array, **exchange.keywords(pipe.rank), path=path)
            pipe.synchronize()

        error, _ = catch(MismatchError, call)
    x.assert_untouched()
    out.assert_untouched()
    return str(error), error.ranks


@on_devices("auto", "nccl", "mpi")
@pytest.mark.parametrize(
    ("collective", "scale", "pair"),
    [
        ("alltoall", 1, "rank 1 sends 6 elements to rank 2, which expects 7"),
        ("alltoall", 50_000, "rank 1 sends 300000 elements to rank 2, which expects 300001"),
        ("gather", 1, "rank 2 sends 4 elements to rank 1, which expects 3"),
        ("scatter", 1, "rank 1 sends 3 elements to rank 2, which expects 4"),
        ("allgather", 1, "rank 1 sends 2 elements to rank 2, which expects 3"),
        ("reduce_scatter", 1, "rank 2 sends 3 elements to rank 1, which expects 2"),
    ],
)
def test_all_ranks_name_the_pair_that_disagrees(job, device, path, collective, scale, pair):
    skip_without_nccl(job(3), path)
    for text, ranks in job(3).run(miscount, device, path, collective, scale, scale == 1):
        assert f"\n  {pair}\nWhat one rank sends" in text
        assert ranks == [1, 2]


def swap_counts(device, path):
    """The totals agree, and so does each rank's sum of what it sends and receives."""
    with open_pipe(device) as pipe:
        sent = [[0, 1, 2], [2, 0, 1], [1, 2, 0]][pipe.rank]
        x, out = (Case.random(pipe, 3) for _ in range(2))

        def call():
            pipe.alltoall(x.array, out.array, send_counts=sent, recv_counts=sent, path=path)
            pipe.synchronize()

        error, _ = catch(MismatchError, call)
    out.assert_untouched()
    return str(error).count("which expects")


@on_devices("auto", "mpi")
def test_errors_that_cancel_in_a_sum_are_found(job, device, path):
    assert job(3).run(swap_counts, device, path) == [6] * 3


OPAQUE = ["S3", "U2", "M8[s]", ">i4", "longdouble", [("a", "u1"), ("b", "f8")]]


def move_opaque(pipe, path):
    for dtype in map(np.dtype, OPAQUE):
        generator = np.random.default_rng(0)
        raw = generator.integers(256, size=(pipe.size, 12 * dtype.itemsize), dtype=np.uint8)
        xs = raw.view(dtype)[:, ::2]
        elements = raw.reshape(pipe.size, 12, -1)[:, ::2]

        def bytes_of(array):
            return array.view(np.uint8).tobytes()

        for _ in range(2):
            out = pipe.alltoall(xs[pipe.rank], np.zeros(6, dtype), path=path)
            assert bytes_of(out) == elements[:, 2 * pipe.rank :][:, :2].tobytes()
            whole = pipe.allgather(xs[pipe.rank], np.zeros(18, dtype), path=path)
            assert bytes_of(whole) == elements.tobytes()
            pipe.broadcast(out, 2, path=path)
            assert bytes_of(out) == elements[:, 4:].tobytes()


@pytest.mark.parametrize("path", ["auto", "ring", "mpi"])
def test_any_dtype_without_objects_can_be_moved(job, path):
    run_on_path(job(3), move_opaque, "cpu", path)


def move_other_times():
    with open_pipe("cpu") as pipe:
        x = np.zeros(2, ["M8[s]", "M8[ms]"][pipe.rank])
        return str(catch(MismatchError, pipe.broadcast, x)[0])


def test_ranks_compare_even_the_dtypes_that_are_only_moved(job):
    for text in job(2).run(move_other_times):
        assert text.count("(the bytes of a dtype or list, with digest") >= 2


def move_each_dtype(pipe, path):
    for dtype in ("bool", "int16", "complex64", "complex128"):
        exchange = Exchange.drawn("alltoall", pipe.size, (0, 1, 77, 40_001), dtype=dtype)
        exchange.check(pipe, path, ["x", "out"] if pipe.rank == 1 else ())


@every_path
def test_each_size_of_element(job, device, path):
    run_on_path(job(3), move_each_dtype, device, path)


@pytest.mark.parametrize("collective", EXCHANGES)
@on_devices("auto", "nccl", "mpi")
def test_local_ranks(device, path, collective):
    with LocalPipeline(["cpu"] * 3 if device == "cpu" else testing.devices(3)) as pipe:
        ranks = Communicator.all_of(pipe)
        for sizes in [(0, 1, 50), (0, 1, 50), (0, 5, 400_000), (0, 5, 400_000)]:
            exchange = Exchange.drawn(collective, 3, sizes)
            xs, outs = exchange.arrays()
            given = [[laid_out(rank, side, False) for rank in ranks] for side in (xs, outs)]
            by_rank = [exchange.keywords(rank) for rank in range(3)]
            keywords = by_rank[0] | {
                name: [each[name] for each in by_rank] for name in by_rank[0] if "_" in name
            }
            arrays = [[case.array for case in side] for side in given]
            assert getattr(pipe, collective)(*arrays, **keywords, path=path) is arrays[1]
            pipe.synchronize()
            for rank, out in enumerate(given[1]):
                assert out.result().tobytes() == exchange.result(xs, outs, rank).tobytes()


def test_local_ranks_that_disagree_are_refused_even_when_warm():
    with LocalPipeline(["cpu"] * 2) as pipe:
        xs, outs = [np.ones(3), np.ones(3)], [np.zeros(3), np.zeros(3)]
        for _ in range(2):
            pipe.alltoall(xs, outs, send_counts=[[1, 2], [2, 1]], recv_counts=[[1, 2], [2, 1]])
        with pytest.raises(ValueError, match="rank 0 sends 2 elements to rank 1, which expects 1"):
            pipe.alltoall(xs, outs, send_counts=[[1, 2], [1, 2]], recv_counts=[[1, 2], [1, 2]])
        pipe.gather([np.ones(1), np.ones(2)], [None, outs[1]], root=1, counts=[1, 2])


X, OUT = np.arange(4.0), np.zeros(4)
GOOD = {"send_counts": [4], "recv_counts": [4]}


@pytest.mark.parametrize(
    ("arrays", "keywords", "kind", "text"),
    [
        ((X, OUT), {"send_counts": [-4]}, ValueError, r"send_counts\[0\] must not be negative"),
        ((X, OUT), {"recv_counts": [3]}, ValueError, "recv_counts add up to 3, but out has 4"),
        ((X, OUT), {"send_counts": [1 << 70]}, ValueError, "send_counts add up to"),
        ((X, OUT), {"send_counts": [2, 2]}, ValueError, "one for each of 1 ranks, not 2"),
        ((X, OUT), {"send_counts": []}, ValueError, "one for each of 1 ranks, not 0"),
        ((X, OUT), {"send_counts": [4.0]}, TypeError, "must be an integer, not float"),
        ((X, OUT), {"send_counts": np.array([True])}, TypeError, "must be an integer, not bool"),
        ((X, OUT), {"send_counts": 4}, TypeError, "send_counts must be a list, not int"),
        ((X, OUT), {"send_counts": {4}}, TypeError, "send_counts must be a list, not set"),
        ((X[:3], OUT), {"send_counts": [3]}, ValueError, "is 3 elements of x, but 4 elements of"),
        ((OUT, OUT), {}, ValueError, "x and out share memory"),
        ((X, OUT.view(np.int64)), {}, TypeError, "x is float64, but out is int64"),
        ((X.astype(object), OUT.astype(object)), {}, TypeError, "holds Python objects"),
        ((X, np.broadcast_to(OUT, 4)), {}, ValueError, "read-only"),
    ],
)
def test_bad_counts_are_refused_cold_and_warm(arrays, keywords, kind, text):
    with Pipeline(device="cpu") as pipe:
        for _ in range(2):
            with pytest.raises(kind, match=text):
                pipe.alltoall(*arrays, **GOOD | keywords)
            assert not OUT.any()
            for _ in range(2):
                assert (pipe.alltoall(X, np.zeros(4), **GOOD) == X).all()


def test_bad_roots_and_parts_are_refused():
    xs, outs = [np.ones(2), np.ones(2)], [np.zeros(4), None]
    with LocalPipeline(["cpu"] * 2) as pipe:
        with pytest.raises(ValueError, match="root must be from 0 to 1, not 2"):
            pipe.gather(xs, outs, root=2)
        with pytest.raises(TypeError, match="out must be an array on the root, not None"):
            pipe.gather(xs, outs, root=1)
        with pytest.raises(ValueError, match=r"counts\[0\] is 1, but x has 2 along its first"):
            pipe.gather(xs, outs, counts=[1, 3])
        for _ in range(2):
            pipe.scatter([np.ones(4), None], xs)
        with pytest.raises(ValueError, match="3 elements, which cannot be cut into 2 equal parts"):
            pipe.scatter([np.ones(3), None], xs)
        for _ in range(2):
            pipe.alltoall(xs, [np.ones(2), np.ones(2)])
        with pytest.raises(ValueError, match="3 elements, which cannot be cut"):
            pipe.alltoall([np.ones(3), np.ones(3)], [np.ones(3), np.ones(3)])
        assert pipe.gather(xs, outs)[0].tolist() == [1] * 4


def count_bytes(device, path):
    with open_pipe(device) as pipe:
        for count in (10, 1000):
            Exchange("alltoall", [[count, 0], [count, 0]]).check(pipe, path)
        stats = pipe.stats()
        return stats.calls, stats.bytes


@on_devices("auto", "nccl", "mpi")
def test_stats_count_each_calls_own_bytes(job, device, path):
    skip_without_nccl(job(2), path)
    assert job(2).run(count_bytes, device, path) == [(2, 4040)] * 2
