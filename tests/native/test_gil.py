"""Native waits let other threads run, and survive the end of the interpreter.

The fake driver of test_driver_calls.py checks that no call of CUDA's holds the GIL.
"""

import functools
import sys
import threading

import pytest
from support.commands import run, run_script, write_script
from support.ranks import world
from support.warm import both_kinds, is_local, random_cases, run_on_kind, warm_up

from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator

WAITS = {
    "call": lambda pipe, x, other: pipe.allreduce(x),
    "handle": lambda pipe, x, other: pipe.allreduce_async(x).wait(),
    "call behind another": lambda pipe, x, other: (pipe.allreduce_async(x), pipe.allreduce(other)),
    "synchronize": lambda pipe, x, other: (pipe.allreduce_async(x), pipe.synchronize()),
}


def wait_for_another_thread(pipe, wait, signal_file):
    """Rank 1 makes its call only once a Python thread has run beside rank 0's wait."""
    call = functools.partial(WAITS[wait], pipe)
    other = random_cases(pipe)[1]
    warm_up(lambda: pipe.allreduce_async(other).wait())
    cases, x = random_cases(pipe)
    hold_back = functools.partial(becomes_true, signal_file.exists, 10)
    if is_local(pipe):
        late = Communicator.all_of(pipe)[1].executor.worker().submit(hold_back)
    else:
        world().Barrier()
    if is_local(pipe) or pipe.rank == 0:
        threading.Timer(0.2, signal_file.touch).start()
    else:
        assert hold_back()
    call(x, other)
    assert not is_local(pipe) or late.result
    for case in cases:
        case.check()


@both_kinds
@pytest.mark.parametrize("wait", WAITS)
def test_other_threads_run_during_a_wait(job, tmp_path, kind, device, wait):
    if kind == "local" and device == "gpu":
        pytest.skip("one thread queues all the ranks' calls, so none can be late")
    run_on_kind(job, wait_for_another_thread, kind, device, wait, tmp_path / "signal")


KEEP_CALLING = """
    import atexit, contextlib, sys, threading, time
    import numpy as np, allreduce

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(0.3)  # Python is ending by now, and stops any thread that asks for the GIL.

    sys.slow = Slow()
    pipe = allreduce.LocalPipeline(["cpu"] * 2)
    if sys.argv[2] == "open":
        atexit._clear()  # As if a later handler had opened it. Else it is closed first.
    arrays, is_warm = [np.zeros(1 << 16), np.zeros(1 << 16)], threading.Event()
    call = {
        "blocking": lambda: pipe.allreduce(arrays),
        "async": lambda: pipe.allreduce_async(arrays).wait(),
        "rmsnorm": lambda: pipe.allreduce_rmsnorm(*norms, [None, None]),
    }[sys.argv[1]]
    norms = [list(pair) for pair in np.zeros((2, 2, 1 << 16), np.float32)]

    def keep_calling():
        with contextlib.suppress(ValueError, allreduce.AllreduceError):
            while True:
                call()
                is_warm.set()

    threading.Thread(target=keep_calling, daemon=True).start()
    assert is_warm.wait(60)
    time.sleep(0.05)
    print("ending")
"""


@pytest.mark.parametrize(
    ("call", "state"),
    [("blocking", "closed"), ("blocking", "open"), ("async", "open"), ("rmsnorm", "open")],
)
def test_a_daemon_thread_in_a_call_does_not_abort_the_exit(tmp_path, call, state):
    outcome = run([sys.executable, write_script(tmp_path, KEEP_CALLING), call, state], tmp_path)
    assert (outcome.returncode, outcome.stdout) == (0, "ending\n"), outcome.stderr


WAIT_FOR_EVER = """
    import contextlib, sys, threading, time
    import numpy as np, allreduce

    pipe, x = allreduce.Pipeline(device="cpu"), np.zeros(4)
    pipe.allreduce_async(x).wait()

    def wait():
        with contextlib.suppress(allreduce.AllreduceError):
            pipe.allreduce(x) if sys.argv[1] == "blocking" else pipe.allreduce_async(x).wait()

    if pipe.rank == 0:
        threading.Thread(target=wait, daemon=True).start()
    time.sleep(0.3 + pipe.rank)
    print("ending", flush=True)
"""


@pytest.mark.parametrize("call", ["blocking", "async"])
def test_nor_does_one_that_waits_for_a_peer(tmp_path, call):
    outcome = run_script(tmp_path, 2, WAIT_FOR_EVER, call)
    assert "ending" in outcome.stdout, outcome.stderr
    assert outcome.returncode in (0, 1), outcome.stderr  # The call that was left is a fault.
    assert "terminate called" not in outcome.stderr
    assert "Fatal Python error" not in outcome.stderr
