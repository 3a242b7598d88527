"""allreduce_async."""

import gc
import threading
import time

import numpy as np
import pytest
from support.paths import every_path, run_on_path
from support.ranks import Case, catch, download, kept_pipe, open_pipe, upload, world

from allreduce import MismatchError


def mix_with_other_calls(pipe, path):
    cases = [Case.random(pipe, count) for count in (100, 300_000, 5, 4096)]
    handles = [pipe.allreduce_async(case.array, "avg", path=path) for case in cases[:2]]
    catch(TypeError, pipe.allreduce_async, None)
    pipe.allreduce(cases[2].array, "avg", path=path)
    handles.append(pipe.allreduce_async(cases[3].array, "avg", path=path))
    assert handles[-1].wait() is cases[3].array
    digests = [case.check("avg", path) for case in cases]  # `wait` has ordered these downloads.
    assert all(handle.done() for handle in handles)
    return digests


@every_path
def test_calls_keep_their_order(job, device, path):
    run_on_path(job(3), mix_with_other_calls, device, path)


def start_before_the_peer(device):
    pipe = kept_pipe(device)
    Case.random(pipe, 1000).reduce()
    cases = [Case.random(pipe, 1000) for _ in range(2)]
    if pipe.rank == 0:
        handles = [pipe.allreduce_async(case.array) for case in cases]
        download(upload(pipe, np.ones(3)))  # The caller's stream is not held up either.
        assert not any(handle.done() for handle in handles)
    world().Barrier()
    if pipe.rank == 1:
        pipe.allreduce(cases[0].array)
        handles = [pipe.allreduce_async(cases[1].array)]
    handles[-1].wait()
    return [case.check() for case in cases]


@pytest.mark.smoke
def test_starting_waits_for_nobody(job, device):
    first, second = job(2).run(start_before_the_peer, device)
    assert first == second


def poll_during_a_strict_capture():
    import cupy
    from cuda.bindings import driver as cu

    pipe, strict = kept_pipe("gpu"), cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    case, stream = Case.random(pipe, 1000), cupy.cuda.Stream(non_blocking=True)
    handle = pipe.allreduce_async(case.array)
    stream.begin_capture(int(strict))
    while not handle.done():
        pass
    assert cu.cuThreadExchangeStreamCaptureMode(strict)[1] == strict
    stream.end_capture()  # It raises if a query has spoilt the capture.
    handle.wait()
    return case.check()


@pytest.mark.gpu
def test_polling_spoils_no_capture_and_keeps_the_threads_mode(job):
    first, second = job(2).run(poll_during_a_strict_capture)
    assert first == second


def drop_array_and_handle(device):
    pipe = kept_pipe(device)
    Case.random(pipe, 4096).reduce()
    time.sleep(0.2 * pipe.rank)
    pipe.allreduce_async(upload(pipe, np.ones(4096, np.float32)))
    reused = upload(pipe, np.full(4096, 7, np.float32))
    pipe.synchronize()
    return np.unique(download(reused)).tolist()


def test_an_array_freed_during_the_call_is_not_reused(job, device):
    assert job(2).run(drop_array_and_handle, device) == [[7], [7]]


def disagree(device, waits):
    pipe = open_pipe(device)
    case = Case.random(pipe, 100)
    handle = pipe.allreduce_async(case.array[pipe.rank :])

    def poll():
        while not handle.done():
            time.sleep(0.01)
        handle.wait()

    catch(MismatchError, poll if waits else pipe.close)
    pipe.close()
    case.assert_untouched()


@pytest.mark.parametrize("waits", [True, False])
def test_a_fault_is_raised_by_the_handle_or_else_by_close(job, device, waits):
    job(2).run(disagree, device, waits)


def close_with_calls_in_flight(device):
    gc.collect()
    threads = threading.active_count()
    with open_pipe(device) as pipe:
        case = Case.random(pipe, 100_000)
        time.sleep(0.1 * pipe.rank)
        handle = pipe.allreduce_async(case.array)
    assert handle.done()
    handle.wait()
    assert threading.active_count() == threads
    return case.check()


def test_close_finishes_the_calls_in_flight(job, device):
    assert len(set(job(2).run(close_with_calls_in_flight, device))) == 1
