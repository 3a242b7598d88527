"""The order of the executor's calls of CUDA and NCCL, which a fake driver writes down.

Stream 101 is of context 1, and 201 of context 2. Our side streams are those from 150 and 250 on.
Those from 140 to 149 are blocking. Kernels from 90 on are the caller's.
"""

import contextlib
import ctypes
import dataclasses
import os
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from support import fake_cuda
from support.fake_cuda import (
    Ranks,
    StatusError,
    Timeline,
    current_context,
    driver,
    kernel,
    queue_own_work,
)
from support.job import DEADLINE, Job
from support.traces import read_trace

from allreduce import LocalPipeline, _native
from allreduce.arrays import ArrayInfo
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Repeat
from allreduce.comm.communicator import Communicator
from allreduce.comm.executor import RankCall, replay_of
from allreduce.devices import layout
from allreduce.devices.parameter import Parameter
from allreduce.testing.pool import JobPool
from allreduce.tracing_state import Line

KEY = ("allreduce", "sum")
SIDE = "side"


@pytest.fixture(scope="module")
def in_child(tmp_path_factory):
    """Calls a function in a process that finds the fake driver, even if there is a real one."""
    fake_cuda.build(folder := tmp_path_factory.mktemp("driver"))
    settings = {"deadline": DEADLINE, "environment": {"LD_LIBRARY_PATH": str(folder)}, "mps": False}
    with contextlib.closing(JobPool(Job)) as pool:
        yield lambda *call: pool.get(1, **settings).run(*call)


def make_call(ranks, streams, is_warm, **keywords):
    calls = ranks.calls(streams, **keywords)
    if is_warm:
        warm, operands = ranks.warm_calls(KEY, calls)
        assert warm.run(KEY, operands, streams)
    else:
        _native.run(calls)


def resolved(contexts, streams):
    """The driver writes a default stream down as the first of its context."""
    return [s if s > 1 else 100 * c for c, s in zip(contexts, streams, strict=True)]


def launched_on(timeline, kernels):
    return [SIDE if timeline.streams[k] % 100 >= 50 else timeline.streams[k] for k in kernels]


def fork_and_join(contexts, streams, expected, is_warm):
    ranks, given = Ranks(*contexts), resolved(contexts, streams)
    for stream in set(given):
        queue_own_work(1000 + stream, stream)
    make_call(ranks, streams, is_warm)
    timeline, kernels = Timeline(), range(1, len(streams) + 1)
    assert launched_on(timeline, kernels) == expected
    for number, stream in zip(kernels, given, strict=True):
        assert timeline.before[number] == {1000 + stream}, "ranks wait for each other: a deadlock"
        assert number in timeline.awaited[stream]
    # Streams share hardware queues, so nothing may stand between the launches.
    first = timeline.names.index("launch", len(set(given)))
    assert timeline.names[first : first + len(streams)] == ["launch"] * len(streams)
    assert driver().fake_context_depth() == driver().fake_capture_mode() == 0


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize(
    ("contexts", "streams", "expected"),
    [
        ([1], [101], [101]),
        ([1, 1, 1], [101, 102, 103], [101, 102, 103]),
        ([1, 1, 1], [101, 101, 101], [101, SIDE, SIDE]),
        ([1, 1, 1, 1], [101, 102, 101, 103], [101, 102, SIDE, 103]),
        ([1, 1], [0, 0], [100, SIDE]),
        ([1, 1], [0, 101], [100, 101]),
        ([1, 1], [0, 141], [100, SIDE]),
        ([1, 1, 1], [141, 101, 142], [141, 101, SIDE]),
        ([1, 1, 1], [141, 1, 102], [141, SIDE, 102]),
        ([1, 2], [0, 0], [100, 200]),
        ([1, 2], [101, 201], [101, 201]),
        ([1, 2], [101, 101], [101, SIDE]),
        ([1, 2], [201, 201], [SIDE, 201]),
        ([1, 2, 1, 2], [0, 0, 0, 0], [100, 200, SIDE, SIDE]),
    ],
    ids=str,
)
def test_only_ranks_that_share_a_queue_are_forked(in_child, contexts, streams, expected, is_warm):
    in_child(fork_and_join, contexts, streams, expected, is_warm)


def call_again_on_the_same_streams():
    ranks = Ranks(1, 1)
    make_call(ranks, [101, 102], True)
    Timeline()
    make_call(ranks, [101, 102], True)
    assert Timeline().names == ["launch", "launch", "record", "record"]


def test_a_stream_a_rank_costs_a_launch_and_an_event(in_child):
    in_child(call_again_on_the_same_streams)


def call_from_a_third_context(fails):
    ranks = Ranks(1, 2)
    driver().cuCtxPushCurrent_v2(ctypes.c_uint64(3))
    driver().fake_fail_kernel(2 if fails else 0)
    for issue in (_native.run, lambda calls: _native.start(calls, None, None).wait()):
        try:
            issue(ranks.calls([101, 101]))
        except StatusError:
            assert fails
        assert set(Timeline().streams) == ({1} if fails else {1, 2})
        assert (current_context(), driver().fake_context_depth()) == (3, 1)


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_context_is_restored(in_child, fails):
    in_child(call_from_a_third_context, fails)


def change_streams(is_captured):
    ranks = Ranks(1)
    if is_captured:
        driver().fake_begin_capture(101)
        driver().fake_begin_capture(102)
    for number, stream in enumerate([101, 102, 101], 1):
        make_call(ranks, [stream], True, first_kernel=number)
    assert Timeline().before == {1: set(), 2: {1}, 3: {1, 2}}
    assert ranks.executors[0].order.has_captured == is_captured


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_change_of_stream_waits_for_the_last_call(in_child, is_captured):
    in_child(change_streams, is_captured)


def capture_between_eager_calls():
    ranks = Ranks(1, 1)
    make_call(ranks, [101, 101], True)
    driver().fake_begin_capture(102)
    make_call(ranks, [102, 102], True, first_kernel=3)
    make_call(ranks, [103, 103], True, first_kernel=5)
    timeline = Timeline()
    assert timeline.before[3] == timeline.before[4] == set()
    assert timeline.awaited[102] == {3, 4}
    assert timeline.before[5] == {1}
    assert timeline.before[6] == {2}
    # A side stream that has joined a capture stays in it.
    assert timeline.streams[2] == timeline.streams[6] != timeline.streams[4]


def test_a_capture_and_eager_calls_share_no_event_and_no_stream(in_child):
    in_child(capture_between_eager_calls)


def fail_the_last_launch(in_background):
    ranks = Ranks(1, 1, 1)
    calls = ranks.calls([101] * 3)
    warm, operands = ranks.warm_calls(KEY, calls)
    driver().fake_fail_kernel(3)
    with pytest.raises(StatusError, match="719"):
        warm.start(KEY, operands, 101, None, None) if in_background else warm.run(
            KEY, operands, 101
        )
    assert Timeline().awaited[101] == {1, 2}
    assert ranks.monitor.failures == [StatusError]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_failed_launch_still_joins_and_fails_the_pipeline(in_child, in_background):
    in_child(fail_the_last_launch, in_background)


def give_bad_streams():
    ranks = Ranks(1, 1)
    calls = ranks.calls([101, 102])
    warm, operands = ranks.warm_calls(KEY, calls)
    driver().fake_begin_capture(103)
    unknown, of_another_gpu, half_captured = 7, 201, [101, 103]
    for stream in (-1, True, 1.0, "101", 1 << 64, [101], unknown, of_another_gpu, half_captured):
        assert not warm.run(KEY, operands, stream), stream
    assert (Timeline().calls, ranks.monitor.failures) == ([], [])
    assert warm.run(KEY, operands, [101, 102])


def test_a_bad_stream_is_left_to_python_with_nothing_queued(in_child):
    in_child(give_bad_streams)


def start_and_wait():
    ranks = Ranks(1, 2)
    queue_own_work(90, 101)
    handle = _native.start(ranks.calls([101, 201]), "result", None)
    _native.run(ranks.calls([102, 202], first_kernel=3))
    driver().fake_set_busy(True)
    assert not handle.done()
    assert handle.wait() == "result"
    driver().fake_set_busy(False)
    assert handle.done()
    timeline = Timeline()
    assert launched_on(timeline, [1, 2]) == [SIDE, SIDE]
    assert timeline.before == {90: set(), 1: {90}, 2: set(), 3: {90, 1}, 4: {2}}
    assert (timeline.awaited[101], timeline.awaited[201]) == ({90}, set())
    assert (timeline.awaited[100], timeline.awaited[200]) == ({90, 1}, {2})


def test_a_background_call_holds_up_only_later_calls_and_the_stream_that_waits(in_child):
    in_child(start_and_wait)


def drop_arrays(count):
    ranks, arrays = Ranks(1), []
    driver().fake_set_busy(True)
    for _ in range(count):
        (call,) = ranks.calls([101])
        _native.run([call])
        arrays.append(weakref.ref(call.arrays[0]))
    del call
    assert not ranks.executors[0].order.is_idle()
    assert all(array() is not None for array in arrays)
    driver().fake_set_busy(False)
    assert ranks.executors[0].order.is_idle()
    assert all(array() is None for array in arrays)


@pytest.mark.parametrize("count", [1, 200])
def test_arrays_on_another_stream_live_until_their_call_has_ended(in_child, count):
    in_child(drop_arrays, count)


def count_events():
    before = driver().fake_live_events()
    ranks = Ranks(1, 1)
    calls, counts = ranks.calls([0, 0]), set()
    for _ in range(100):
        _native.start(calls, None, None).wait()
        counts.add(driver().fake_live_events())
    assert len(counts) == 1
    del ranks, calls
    assert driver().fake_live_events() == before


def test_events_are_reused_and_destroyed(in_child):
    in_child(count_events)


def call_nccl(fails):
    ranks, steps = Ranks(1, 2), []
    for rank in range(2):
        link = _native.NcclLink(ranks.monitor)
        link._handle = 50 + rank
        chunk = _native.Address(operand=0, unit_bytes=8)
        call = _native.NcclCall(_native.NcclMethod.allreduce, chunk, chunk, 1, 0)
        chunks = Repeat([_native.NcclCalls(link, [call])], times=2, stride=2)
        steps.append([kernel(1 + rank), chunks, kernel(3 + rank)])
    calls, group = ranks.calls([101, 201], steps), ["group_start", *["allreduce"] * 2, "group_end"]
    if fails:
        driver().fake_fail_kernel(51)
        with pytest.raises(StatusError):
            _native.run(calls)
    else:
        _native.run(calls)
    timeline = Timeline()
    names = [name for name in timeline.names if name not in ("wait", "record")]
    assert names == ["launch"] * 2 + (group if fails else group * 2 + ["launch"] * 2)
    sent = [(call.stream, call.argument) for call in timeline.calls if call.name == "allreduce"]
    offsets = [0] if fails else [0, 16]
    assert sent == [(each.stream, each.addresses[0] + at) for at in offsets for each in calls]
    assert link._loan == 0


@pytest.mark.parametrize("fails", [False, True])
def test_the_ranks_call_nccl_in_one_group_which_always_ends(in_child, fails):
    in_child(call_nccl, fails)


def call_nccl_on_two_communicators(is_captured):
    ranks = Ranks(1)
    link, sides = _native.NcclLink(ranks.monitor), _native.SideStreams(1, 2)
    link._handle, link._pair_handle = 50, 51
    call = _native.NcclCall(_native.NcclMethod.allreduce, *[_native.Address(0)] * 2, 1, 0)
    both = [
        _native.NcclCalls(link, [call], of_pair=True, if_captured=[]),
        _native.NcclCalls(link, [call], if_captured=[call] * 3),
    ]
    if is_captured:
        driver().fake_begin_capture(101)
    _native.run(ranks.calls([101], [[_native.Fork(sides), *both, _native.Join(sides)]]))
    streams = [call.stream for call in Timeline().calls if call.name == "allreduce"]
    assert streams == ([101] * 3 if is_captured else [151, 101])
    driver().fake_fail_kernel(51)
    both[1].run([], 101)
    with pytest.raises(StatusError):
        both[0].run([], 101)


@pytest.mark.parametrize("is_captured", [False, True])
def test_two_communicators_run_side_by_side_and_a_capture_has_its_own_calls(in_child, is_captured):
    in_child(call_nccl_on_two_communicators, is_captured)


def copy_on_forked_streams():
    ranks, steps = Ranks(1, 2), []
    for rank, context in enumerate(ranks.contexts):
        sides, event = _native.SideStreams(context, 2), _native.Event(context)
        barrier = _native.TransferBarrier(kernel(9, stream=1), event)
        work = [kernel(1 + rank, stream=1), _native.Copy(0, 0, 64, 2), barrier]
        steps.append(
            [_native.Fork(sides, event), *work, kernel(3 + rank, stream=1), _native.Join(sides)]
        )
    _native.run(ranks.calls([101, 201], steps))
    timeline = Timeline()
    assert timeline.before == {1: set(), 2: set(), 3: {1, 2}, 4: {1, 2}}
    assert [call.stream for call in timeline.calls if call.name == "copy"] == [151, 251]
    assert (timeline.awaited[101], timeline.awaited[201]) == ({1, 2, 3}, {1, 2, 4})


def test_events_stand_in_for_a_barrier_between_the_copies_of_one_process(in_child):
    in_child(copy_on_forked_streams)


def collective_parameter():
    array = ArrayInfo(0, "float32", 4, ((4, 4),), 0)
    return Parameter(layout.Call(ranks=2), [array], part_count=4)


def offers_by_reach():
    driver()
    heap, offers = _native.HeapIndex(), {}
    heap.add(0x1000, 0x100, [0x1000, 0x7000])
    for reach in _native.Reach:
        parameter = collective_parameter()
        parameter.offer_if_reachable(16, heap, reach)
        launch = _native.GpuLaunch(parameter.call, 1, 1, 32, 1, False)
        arguments = _native.CollectiveArguments([(0, 0)], parameter, launch)
        graph = _native.LaunchGraph()
        graph._track(1, arguments, [0])
        for address in (0x10F0, 0x10F4, 1 << 40):
            graph.run([address], 0)
            offers.setdefault(reach.name, []).append(list(parameter.call.offers[:2]))
    return offers


def test_an_array_is_offered_where_each_peer_can_address_it(in_child):
    """The second array ends outside the heap, and the third is not from cudaMalloc."""
    inside, second, third, none = [0x10F0, 0x70F0], [0x10F4] * 2, [1 << 40] * 2, [0, 0]
    (offers,) = in_child(offers_by_reach)
    assert offers["heap"] == [inside, none, none]
    assert offers["cuda_malloc"] == [inside, second, none]
    assert offers["any"] == [inside, second, third]


def replay_round_a_removal():
    driver().fake_reset()
    heap, parameter, graph = _native.HeapIndex(), collective_parameter(), _native.LaunchGraph()
    heap.add(0x1000, 0x100, [0x1000, 0x7000])
    launch = _native.GpuLaunch(parameter.call, 1, 1, 32, 1, False)
    arguments = _native.CollectiveArguments([(0, 0)], parameter, launch)
    graph._track(1, arguments, [0x1000])
    graph.run([0x1000], 0)
    heap.remove(0x1000)
    for _ in range(2):
        graph.run([0x1000], 0)
    return Timeline().names


def test_a_graph_renews_its_offers_once_the_heap_has_freed_memory(in_child):
    assert in_child(replay_round_a_removal) == [["replay", "patch", "replay", "replay"]]


def replay_with_a_late_rank(trace):
    """The CPU's kernels stand in for a GPU's. As in a graph, they know no sequence number."""
    driver().fake_reset()
    with mock.patch.dict(os.environ, ALLREDUCE_TRACE=str(trace)):
        pipe = LocalPipeline(["cpu"] * 2, timeout=DEADLINE)

    def run_rank(comm):
        executor, x = comm.executor, np.ones(8)
        executor._use_gpu(0, 1)
        executor.time_gpu_calls(comm.cpu, comm.monitor.control.address)
        prepared, addresses, *_ = comm.planner.bind(CollectiveCall("allreduce", "sum"), [x])
        as_on_gpu = ArrayInfo(0, "float64", 8, ((8, 8),), 0)
        eager = dataclasses.replace(prepared, arrays=[as_on_gpu])

        def graph(*_):
            for is_late in (False, comm.rank == 1, False):
                time.sleep(0.2 * is_late)
                eager.plans[0].steps[0].run([], 0)

        parts = [eager.each_plan(Line("model.py", line))[0] for line in (10, 20, 30)]
        for call in (eager, replay_of(parts, _native.HostStep(graph))):
            _native.run([RankCall(executor, call, addresses, 101)])

    with pipe:
        threads = [threading.Thread(target=run_rank, args=[c]) for c in Communicator.all_of(pipe)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return pipe.history()[0]


def test_the_calls_of_a_replay_have_their_own_lines_and_waits(in_child, tmp_path):
    ((_, *replayed),) = in_child(replay_with_a_late_rank, tmp_path / "trace.json")
    assert [(each.file, each.line) for each in replayed] == [("model.py", n) for n in (10, 20, 30)]
    longest = max(replayed, key=lambda each: each.wait_seconds)
    assert (longest.line, longest.waited_for) == (20, 1)
    slices = read_trace(tmp_path / "trace.json")
    _, queued = slices.of("rank 0 (", "call")
    _, ran = slices.of("rank 0 GPU", "call")
    assert ran.name == queued.name == "replay of 3 calls"
    assert queued.start <= ran.start < queued.end
    assert ran.holds(max(slices.of("rank 0 GPU", "wait"), key=lambda each: each.seconds))
    assert slices.of("rank 0 GPU", "transfer")[-1].name == "transfer and compute"
