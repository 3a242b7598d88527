"""The hierarchical path gives the right bits, however the ranks are grouped."""

import functools
import hashlib
from unittest import mock

import numpy as np
import pytest
from support import reference, wires
from support.collective_checks import (
    allgather_sizes,
    broadcast_sizes,
    reduce_constants,
    reduce_lists,
    reduce_scatter_sizes,
    reduce_sizes_on_wire,
    reduce_special_values,
    reduce_to_roots,
    reduce_views,
)
from support.faults import logged_warnings
from support.groups import PATH, grouped_pipe, job_for, layouts, open_grouped, small_chunks
from support.job import Job
from support.paths import skip_without_nccl
from support.ranks import (
    Case,
    assign,
    capture,
    catch,
    download,
    kept_pipe,
    new_stream,
    reduce_now,
    upload,
)

from allreduce import LocalPipeline
from allreduce.backends import nccl_link
from allreduce.comm.communicator import Communicator
from allreduce.errors import SetupError

every_layout = layouts(
    *("cpu aabb", "cpu abba", "cpu abbb", "cpu abc", "cpu-push ABAB", "cpu abacb"),
    *("gpu aabb", "gpu-push abab", "gpu aba", "gpu abc", "gpu-pinned aabb", "gpu-push ABAB"),
)
one_layout = layouts("cpu abab", "gpu abab")


def reduce_sizes(device, layout):
    pipe, digests = grouped_pipe(device, layout), []
    large = 150_001 if pipe.device == "cpu" else 1_500_001
    with reference.in_groups(layout):
        for dtype, op in (("float32", "sum"), ("bfloat16", "avg")):
            for count in (0, 1, 33, 4096, 20_000, large // 3, large, 2 * large):
                digests.append(Case.random(pipe, count, dtype).reduce(op, PATH))
        x, out = Case.random(pipe, large), Case.random(pipe, large)
        pipe.allreduce(x.array, out=out.array, path=PATH)
        pipe.synchronize()
        x.assert_untouched()
        reference.assert_reduced(out.result(), x.inputs, "sum", PATH)
    return tuple(digests)


@pytest.mark.smoke
@every_layout
def test_every_rank_gets_the_sum_of_the_groups_sums_rounded_once(job, device, layout):
    assert len(set(job_for(job, device, layout).run(reduce_sizes, device, layout))) == 1


def make_the_other_calls(device, layout):
    pipe = grouped_pipe(device, layout)
    with reference.in_groups(layout):
        broadcast_sizes(pipe, PATH, "float16")
        allgather_sizes(pipe, PATH, "uint8")
        reduce_scatter_sizes(pipe, PATH, "bfloat16")
        reduce_to_roots(pipe, PATH)
        return str(reduce_lists(pipe, PATH))


@every_layout
def test_every_collective(job, device, layout):
    assert len(set(job_for(job, device, layout).run(make_the_other_calls, device, layout))) == 1


def reduce_in_rank_order(device, layout):
    pipe = grouped_pipe(device, layout, reproducible=True)
    for dtype in ("float32", "bfloat16"):
        for count in (7, 100_001):
            Case.random(pipe, count, dtype).reduce(path=PATH)
    reduce_scatter_sizes(pipe, PATH, "float32")
    reduce_sizes_on_wire(pipe, PATH, "q4", "float32", "avg")


@layouts("cpu abab", "cpu abacb", "gpu abab", "gpu aba")
def test_reproducible_gives_the_bits_of_rank_order(job, device, layout):
    job_for(job, device, layout).run(reduce_in_rank_order, device, layout)


def reduce_with_every_op(device, layout, dtype):
    pipe = grouped_pipe(device, layout)
    ops = reference.all_ops_for(dtype)
    with reference.in_groups(layout):
        for op in ops if pipe.device == "cpu" else (ops[0], ops[-1]):
            for count in (100, 40_001):
                Case.random(pipe, count, dtype).reduce(op, PATH)


@one_layout
@pytest.mark.parametrize("dtype", reference.DTYPES + reference.RARER_DTYPES)
def test_every_dtype_and_op(job, device, layout, dtype):
    job_for(job, device, layout).run(reduce_with_every_op, device, layout, dtype)


def reduce_hard_values(device, layout):
    pipe = grouped_pipe(device, layout)
    # Ranks 0 and 2 are a group. In 16 bits, its sum would overflow, or lose the 1.
    assert reduce_constants(pipe, PATH, "float16", [60000, -60000, 60000, -59968]) == {32}
    assert reduce_constants(pipe, PATH, "bfloat16", [256, -256, 1, 0]) == {1}
    with reference.in_groups(layout):
        reduce_special_values(pipe, PATH, "bfloat16")
        orders = [(rank, (1, -1 - rank % 2), (rank % 2, 1 - rank % 2)) for rank in range(4)]
        return reduce_views(pipe, PATH, (301, 170), "float32", "sum", orders, seed=1)


@one_layout
def test_partial_sums_are_never_rounded_and_any_view_works(job, device, layout):
    assert len(set(job_for(job, device, layout).run(reduce_hard_values, device, layout))) == 1


def reduce_on_wire(device, layout, wire, dtype):
    pipe, results = grouped_pipe(device, layout), []
    for count in (1000, 300_001 if pipe.device == "cpu" else 5_000_001):
        inputs = list(
            np.random.default_rng(count).standard_normal((pipe.size, count), "f4").astype(dtype)
        )
        inputs[1][40], inputs[2][90] = np.inf, np.nan
        case = Case(pipe, inputs)
        reduce_now(pipe, case.array, "avg", wire=wire)
        result = case.result()
        assert result[40] == np.inf
        assert np.isnan(result[90])
        error = wires.relative_error(result[128:], [each[128:] for each in inputs], "avg")
        assert 0 < error < wires.error_bound(wire, pipe.size, PATH)
        results.append(result.tobytes())

    # What cancels within a group is never encoded, and so leaves no error behind.
    large = np.random.default_rng(0).integers(-1000, 1000, 4096).astype(dtype)
    first, second = (rank for rank, name in enumerate(layout) if name == layout[0])
    case = Case(pipe, [large * ((rank == first) - (rank == second)) for rank in range(pipe.size)])
    reduce_now(pipe, case.array, wire=wire)
    assert not case.result().any()
    return hashlib.sha256(b"".join(results)).hexdigest()


@layouts("cpu abab", "cpu abacb", "gpu abab")
@pytest.mark.parametrize(
    ("wire", "dtype"),
    [("q4", "float32"), ("q4", "float16"), ("q8_0", "float32"), ("bf16", "float32")],
)
def test_a_lossy_wire_takes_only_the_hop_between_groups(job, device, layout, wire, dtype):
    assert (
        len(set(job_for(job, device, layout).run(reduce_on_wire, device, layout, wire, dtype))) == 1
    )


def normalize_and_overlap(device, layout):
    pipe = grouped_pipe(device, layout)
    x, residual = (upload(pipe, np.full((3, 64), value, np.float32)) for value in (pipe.rank, 2))
    pipe.allreduce_rmsnorm(x, residual, None, eps=0)
    pipe.synchronize()
    before = pipe.stats()
    cases = [Case.random(pipe, count) for count in (10, 200_000, 10)]
    for handle in [pipe.allreduce_async(case.array) for case in cases]:
        handle.wait()
    pipe.synchronize()
    with reference.in_groups(layout):
        for case in cases:
            case.check()
    after = pipe.stats()
    assert (after.calls - before.calls, after.bytes - before.bytes) == (3, 4 * 200_020)
    return pipe.explain(x).path, *(set(download(each).flat) for each in (x, residual))


@one_layout
def test_auto_takes_it_between_nodes_for_norms_and_in_the_background(job, device, layout):
    outcomes = job_for(job, device, layout).run(normalize_and_overlap, device, layout)
    assert outcomes == [(PATH, {1}, {8})] * 4


def replay(device, layout):
    pipe = grouped_pipe(device, layout)
    cases = [Case.random(pipe, count, "bfloat16") for count in (1000, 3_000_001)]
    stream = new_stream()
    graph = capture(stream, lambda: [pipe.allreduce(case.array, path=PATH) for case in cases])
    for _ in range(3):
        with stream, reference.in_groups(layout):
            for case in cases:
                case.inputs = Case.random(pipe, case.array.size, "bfloat16").inputs
                assign(case.array, case.inputs[pipe.rank])
            graph.launch(stream)
            Case.random(pipe, 100).reduce(path=PATH)
            for case in cases:
                case.check(path=PATH)


@layouts("gpu aabb", "gpu aba", "gpu-push ABAB")
def test_it_is_replayed_from_a_graph(job, device, layout):
    job_for(job, device, layout).run(replay, device, layout)


def reduce_with_cores(device, layout, fewest):
    with mock.patch.object(nccl_link, "fewest_cores", return_value=fewest), small_chunks():
        pipe = open_grouped(device, layout)
    with pipe, reference.in_groups(layout):
        Case.random(pipe, 1_000_001, "bfloat16").reduce(path=PATH)
        case, stream = Case.random(pipe, 1_000_001), new_stream()
        graph = capture(stream, lambda: pipe.allreduce(case.array, path=PATH))
        graph.launch(stream)
        stream.synchronize()
        del graph
        case.check(path=PATH)
        return bool(Communicator.of(pipe).nccl_link._pair_handle)


@layouts("gpu aabb")
@pytest.mark.parametrize(("fewest", "has_pairs"), [(2, False), (3, True)])
def test_spare_cores_bring_a_second_communicator_which_needs_no_second_queue(
    job, device, layout, fewest, has_pairs
):
    running = job(4, nodes=list(layout), environment={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    skip_without_nccl(running, "nccl")
    assert running.run(reduce_with_cores, device, layout, fewest) == [has_pairs] * 4


def go_without_nccl(device, layout):
    with open_grouped(device, layout) as pipe, logged_warnings(), reference.in_groups(layout):
        Communicator.of(pipe).planner.give_up_nccl(SetupError("NCCL is gone"))
        for count in (100, 3_000_001):
            case = Case.random(pipe, count, "bfloat16")
            call = functools.partial(pipe.allreduce, case.array)
            # The first is refused before the hosts have connected, and the second after.
            assert "cannot be captured" in str(catch(ValueError, capture, new_stream(), call)[0])
            case.reduce()
        return pipe.explain(case.array).path


@layouts("gpu aabb")
def test_without_nccl_the_hosts_carry_gpu_arrays(job, device, layout):
    assert set(job_for(job, device, layout).run(go_without_nccl, device, layout)) == {PATH}


def exchange(device, layout):
    with open_grouped(device, layout, path=PATH) as pipe:
        x, out = np.full(pipe.size, pipe.rank), np.empty(pipe.size, int)
        error, _ = catch(ValueError, pipe.alltoall, x, out, path=PATH)
        assert "alltoall cannot take path 'hierarchical'" in str(error)
        return pipe.alltoall(x, out).tolist()


def test_an_exchange_refuses_the_path_unless_it_is_only_the_pipelines(job):
    assert job(4).run(exchange, "cpu", "aabb") == [[0, 1, 2, 3]] * 4


def reduce_on_a_crowded_node():
    pipe = kept_pipe("cpu")
    with reference.in_groups("a" * 8 + "b" * 9):
        (case := Case.random(pipe, 50_001, "bfloat16")).reduce()
    return pipe.explain(case.array).path


@pytest.mark.slow
def test_a_node_of_more_than_16_ranks_is_several_groups():
    with Job(17) as crowded:
        assert crowded.run(reduce_on_a_crowded_node) == [PATH] * 17


def reduce_in_one_group(device):
    pipe = kept_pipe(device)
    allgather_sizes(pipe, PATH, "uint8")
    return Case.random(pipe, 100_001, "bfloat16").reduce(path=PATH)


def test_ranks_of_one_group_have_only_the_lower_level(job, device):
    assert len(set(job(3).run(reduce_in_one_group, device))) == 1
    with LocalPipeline(["cpu"] * 2, path=PATH) as pipe:
        assert [each.tolist() for each in pipe.allreduce([np.ones(1), np.ones(1)])] == [[2], [2]]
