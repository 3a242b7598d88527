"""Measures and verifies a pipeline over a range of sizes. Every rank runs this."""

import contextlib
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allreduce.arrays import DTYPES
from allreduce.bench.data import Data, array_module
from allreduce.bench.peers import peer_call
from allreduce.bench.results import Row
from allreduce.bench.timers import Call, Timer, captured, gpu_timer, host_timer
from allreduce.pipeline import Pipeline, parts_of

SAMPLES = 7


@dataclass(frozen=True)
class Sweep:
    cases: list[tuple[str, str, int]]  # Dtype, op and size in bytes.
    path: str
    peer: str | None
    iterations: int | None  # None suits them to the size.
    warmups: int
    checks: int
    graph_launches: int
    symmetric: bool

    def describe_method(self) -> str:
        calls = "graph replay" if self.graph_launches else "eager calls"
        arrays = "pipe.empty arrays" if self.symmetric else "ordinary arrays"
        return f"path {self.path}, {calls}, {arrays}, median of {SAMPLES} on the slowest rank"


def describe_hardware(pipe: Pipeline) -> str:
    parts = parts_of(pipe)
    nodes = parts.topology.node_count
    spread = f" on {nodes} nodes" if nodes > 1 else ""
    if parts.gpu is None:
        return f"{_processor_name()}{spread}"
    gpus = len({member.gpu for member in parts.topology.members})
    text = f"{gpus} x {parts.gpu.name}{spread}"
    if parts.topology.ranks_per_gpu > 1:
        how = "under MPS" if parts.gpu.under_mps else "without MPS, so they take turns: very slow"
        text += f"; {parts.topology.ranks_per_gpu} ranks share a GPU {how}"
    if workspace := parts.transports.workspaces.get("peer"):
        text += f"; at most {workspace.geometry.blocks} blocks a rank"
    return text


def run_sweep(pipe: Pipeline, sweep: Sweep) -> Iterator[Row]:
    module = array_module(pipe)
    with contextlib.ExitStack() as stack:
        if pipe.device != "cpu":
            stack.enter_context(module.cuda.Device(pipe.device))
            stack.enter_context(module.cuda.Stream(non_blocking=True))
        largest = max(size for _, _, size in sweep.cases)
        if sweep.symmetric:
            memory = pipe.empty(largest, "uint8")
        else:
            memory = parts_of(pipe).group.together(lambda: module.empty(largest, "uint8"))
        for dtype, op, size in sweep.cases:
            yield _measure(
                pipe, sweep, Data(pipe, memory, size // DTYPES[dtype].itemsize, dtype), op
            )


def _measure(pipe: Pipeline, sweep: Sweep, data: Data, op: str) -> Row:
    array, path = data.array, sweep.path
    calls: list[Call] = [lambda: pipe.allreduce(array, op, path=path)]
    verified = captured(calls[0], 1) if sweep.graph_launches else calls[0]
    wrong = np.zeros(1, np.int64)
    for seed in range(sweep.checks):
        data.fill(seed)
        verified()
        pipe.synchronize()
        wrong += data.count_wrong(seed, op)

    if sweep.peer:
        calls.append(peer_call(sweep.peer, pipe, array, op))
    timers = [_make_timer(pipe, sweep, call, array) for call in calls]
    samples = np.empty((SAMPLES, len(timers)))
    # The contenders take turns, so that a drift of the machine touches both alike.
    for sample, contender in np.ndindex(samples.shape):
        data.fill(sample)
        pipe.barrier()
        samples[sample, contender] = timers[contender]()
    times = np.median(pipe.allreduce(samples, "max"), axis=0).clip(min=1e-3).tolist()

    algbw = array.nbytes / times[0] / 1e3
    return Row(
        size=array.nbytes,
        count=array.size,
        dtype=array.dtype.name,
        op=op,
        path=pipe.explain(array, op, path=path).path,
        time_us=times[0],
        algbw=algbw,
        busbw=algbw * 2 * (pipe.size - 1) / pipe.size,
        wrong=int(pipe.allreduce(wrong)[0]) if sweep.checks else None,
        peer_time_us=times[1] if sweep.peer else None,
    )


def _make_timer(pipe: Pipeline, sweep: Sweep, call: Call, array: Any) -> Timer:
    for _ in range(sweep.warmups):
        call()
    iterations = sweep.iterations or min(200, max(3, (256 << 20) // max(1, array.nbytes)))
    if pipe.device == "cpu":
        return host_timer(call, iterations)
    return gpu_timer(pipe, call, iterations, sweep.graph_launches)


def _processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return f"CPU: {line.partition(':')[2].strip()}"
    return f"CPU: {platform.machine()}"
