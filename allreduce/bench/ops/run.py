"""Times cases against the copy ceiling and PyTorch, and checks their results.

with open_bench(on_gpu=True) as bench:
    print(bench.measure(Case("linear", "float32", (1, 22016, 4096), "q4_0")).line())
"""

import contextlib
import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from allreduce.bench.ops import data
from allreduce.bench.ops.cases import FULL_SIZE, Case
from allreduce.bench.ops.devices import Cpu, Device, Gpu
from allreduce.bench.ops.report import Report, Timing
from allreduce.bench.ops.works import WORKS, Operand, Work
from allreduce.bench.sweep import SAMPLES
from allreduce.bench.timers import Call, Timer, race

if TYPE_CHECKING:
    from allreduce.bench.ops.peer import Peer

# The copies of a work's arrays, which successive calls take in turn.
Rotation = Sequence[Sequence[Any]]

_MAX_CALLS = 128  # In a timing, unless more are asked for; so the most copies too.
_ROTATIONS_OF_TRAFFIC = 16  # 4 GiB on a GPU: over a millisecond, which hides a graph's launch.


@contextlib.contextmanager
def open_bench(
    on_gpu: bool, size: int = FULL_SIZE, iterations: int | None = None, with_peer: bool = True
) -> Iterator["Bench"]:
    """`size` is that of the CPU's ceiling and rotation. A GPU's must exceed its L2."""
    with contextlib.ExitStack() as stack:
        device = Gpu(stack) if on_gpu else Cpu(size)
        peer = None
        if with_peer and not why_no_peer(on_gpu):
            from allreduce.bench.ops.peer import Peer

            peer = Peer(device.gpu, stack)
        yield Bench(device, peer, iterations)


def why_no_peer(on_gpu: bool) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    from allreduce.bench.ops.peer import can_use_gpu

    return "PyTorch finds no GPU" if on_gpu and not can_use_gpu() else None


class Bench:
    def __init__(self, device: Device, peer: "Peer | None", iterations: int | None) -> None:
        self.device, self._peer, self._iterations = device, peer, iterations
        self._maker = data.Maker(device.module)
        self.copy_gbps = self._measure_copy()

    def empty_report(self) -> Report:
        method = f"{self.device.way}, inputs in rotation, median of {SAMPLES}"
        peer = self._peer.description if self._peer else None
        return Report(1, self.device.name, method, peer, self.copy_gbps, [])

    def measure(self, case: Case) -> Timing:
        timing = self._measure(case, WORKS[case.op](case))
        self.device.release()
        if self._peer:
            self._peer.release()
        return timing

    def _measure(self, case: Case, work: Work) -> Timing:
        rotation, calls = self._rotation(work)
        ours = self._timer(work.call, rotation, calls, self.device.replay)
        peers = self._peer_timers(case, rotation, calls)
        time, *peer_times = race([ours, *peers.values()], SAMPLES)
        peer_time, peer_call = min(zip(peer_times, peers, strict=True), default=(None, None))
        # What is checked is what was timed, and the peer has written to the same result.
        data.poison(rotation[-1][-1])
        ours()
        gbps = work.nbytes / time / 1e3
        return Timing(
            op=case.op,
            dtype=case.dtype,
            format=case.format,
            shape=case.shape,
            bytes=work.nbytes,
            time_us=time,
            gbps=gbps,
            percent_of_copy=100 * gbps / self.copy_gbps,
            wrong=not data.is_right(work, rotation[-1]),
            peer_time_us=peer_time,
            peer_call=peer_call,
        )

    def _measure_copy(self) -> float:
        x = Operand("float32", (max(1, self.device.rotation_bytes // 4),))
        work = Work(self.device.copy, (x,), x)
        rotation, calls = self._rotation(work)
        timers = [
            self._timer(work.call, rotation, calls, self.device.replay),
            # The driver may carry out a graph's copy in another way than a stream's.
            self._timer(work.call, rotation, calls, lambda call: call),
            *self._peer_timers(Case("copy", x.dtype, x.shape), rotation, calls).values(),
        ]
        return work.nbytes / min(race(timers, SAMPLES)) / 1e3

    def _rotation(self, work: Work) -> tuple[Rotation, int]:
        """Return the arrays, and the calls of a timing: whole turns, or some would stay cached."""
        nbytes = self.device.rotation_bytes
        copies = min(_MAX_CALLS, -(-nbytes // work.input_bytes))
        usual = min(_MAX_CALLS, -(-_ROTATIONS_OF_TRAFFIC * nbytes // work.nbytes))
        turns = -(-(self._iterations or usual) // copies)
        return [self._maker.arrays(work) for _ in range(copies)], turns * copies

    def _peer_timers(self, case: Case, rotation: Rotation, calls: int) -> dict[str, Timer]:
        if self._peer is None or not (variants := self._peer.variants(case)):
            return {}
        tensors = [self._peer.tensors(arrays) for arrays in rotation]
        return {
            name: self._timer(variant, tensors, calls, self._peer.replay)
            for name, variant in variants.items()
            if _can_run(functools.partial(variant, *tensors[0]))
        }

    def _timer(
        self,
        function: Callable[..., object],
        rotation: Rotation,
        calls: int,
        replay: Callable[[Call], Call],
    ) -> Timer:
        def call_in_turn() -> None:
            for arrays in itertools.islice(itertools.cycle(rotation), calls):
                function(*arrays)

        function(*rotation[0])  # Whatever a first call sets up is then no part of the capture.
        self.device.clock.synchronize()
        timer = self.device.clock.timer(replay(call_in_turn), 1)
        return lambda: timer() / calls


def _can_run(call: Call) -> bool:
    """Not every backend of attention takes every shape. It warns of why, and raises."""
    with warnings.catch_warnings(action="ignore"):
        try:
            call()
        except (RuntimeError, TypeError):
            return False
    return True
