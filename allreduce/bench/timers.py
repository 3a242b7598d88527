"""Times a call, in microseconds. An untimed run comes first, which lines the ranks up."""

import time
from collections.abc import Callable

from allreduce.pipeline import Pipeline

Call = Callable[[], object]
Timer = Callable[[], float]


def host_timer(call: Call, iterations: int) -> Timer:
    def measure() -> float:
        call()
        start = time.perf_counter()
        for _ in range(iterations):
            call()
        return (time.perf_counter() - start) * 1e6 / iterations

    return measure


def captured(call: Call, repeats: int) -> Call:
    """Return a call that launches a graph of these calls, on the current stream."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        for _ in range(repeats):
            call()
    finally:
        launch: Call = stream.end_capture().launch
    return launch


def gpu_timer(pipe: Pipeline, call: Call, iterations: int, graph_launches: int) -> Timer:
    """Time on the current stream: eager calls, or launches of a graph of `iterations` calls."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    step, steps, calls = call, iterations, iterations
    if graph_launches:
        step, steps = captured(call, iterations), graph_launches
        calls *= graph_launches

    def measure() -> float:
        step()
        start.record(stream)
        for _ in range(steps):
            step()
        stop.record(stream)
        stop.synchronize()
        pipe.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) * 1e3 / calls

    return measure
