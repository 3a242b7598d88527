"""Times an elastic pipeline: its calls when nothing fails, and its recovery when a rank is killed.

    allreduce run --elastic --respawn 20 -n 3 time_elastic.py --kills 20
    allreduce run -n 3 time_elastic.py --plain

The second times the same calls on a plain pipeline. Add `--device cpu` to leave a GPU unused.
"""

import argparse
import os
import signal
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

import allreduce

ROUNDS, ROUND_SECONDS, COUNT = 21, 0.02, 4096


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=0, help="each needs a --respawn (0)")
    parser.add_argument("--plain", action="store_true", help="a pipeline that is not elastic")
    parser.add_argument("--device", choices=["cpu"], help="(a GPU, if any)")
    return parser.parse_args()


def time_calls(pipe: allreduce.Pipeline, calls: dict[str, Callable[[], object]]) -> None:
    """Print the median time of each call. They take turns, so that noise is the same for all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    repeats = dict.fromkeys(calls, 1)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            pipe.barrier()
            start = time.perf_counter()
            for _ in range(repeats[name]):
                call()
            pipe.synchronize()
            seconds = pipe.allreduce((time.perf_counter() - start) / repeats[name], "max")
            times[name].append(seconds)
            repeats[name] = int(ROUND_SECONDS / seconds) + 1
    if pipe.rank == 0:
        for name, each in times.items():
            print(f"{name:10} {statistics.median(each) * 1e6:8.2f} us")


def time_recoveries(pipe: allreduce.Pipeline, x: Any, seconds: Any, died_at: Any) -> None:
    """Whenever all ranks are there, the last one kills itself. `seconds` gets each recovery."""
    size, victim = int(os.environ["LOCAL_WORLD_SIZE"]), None
    while not seconds.all() or pipe.size < size:
        pipe.allreduce(x)
        pipe.synchronize()
        now = pipe.allreduce(time.monotonic(), "max")
        if not pipe.commit():
            continue
        if died_at and victim not in pipe.members:
            seconds[seconds.argmin()], died_at[...] = now - died_at, 0
        elif not died_at and pipe.size == size and not seconds.all():
            victim, died_at[...] = pipe.members[-1], now
            if pipe.rank == size - 1:
                os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    flags = read_flags()
    seconds, died_at = np.zeros(flags.kills), np.array(0.0)
    options: Any = {} if flags.plain else {"elastic": True, "state": [seconds, died_at]}
    with allreduce.Pipeline(device=flags.device, **options) as pipe:
        xp = import_module("numpy" if pipe.device == "cpu" else "cupy")
        if pipe.device != "cpu":
            xp.cuda.Device(pipe.device).use()
        x = xp.zeros(COUNT, np.float32)
        if flags.plain or max(pipe.members) < pipe.size:  # No rank has joined.
            calls = {"allreduce": lambda: pipe.allreduce(x), "barrier": pipe.barrier}
            time_calls(pipe, calls if flags.plain else calls | {"commit": pipe.commit})
        if flags.kills:
            time_recoveries(pipe, x, seconds, died_at)
            if pipe.rank == 0:
                first, median, most = seconds[0], np.median(seconds), seconds.max()
                print(f"from a kill to the next good sum, in {flags.kills} kills:")
                print(f"first {first:.3f} s, median {median:.3f} s, longest {most:.3f} s")


if __name__ == "__main__":
    main()
