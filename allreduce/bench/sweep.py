"""Measures and verifies a pipeline over a range of sizes. Every process runs this."""

from collections.abc import Iterator
from dataclasses import dataclass

from allreduce.bench.baselines import Peer
from allreduce.bench.context import BenchContext
from allreduce.bench.data import room_for
from allreduce.bench.results import Row
from allreduce.bench.trial import Method, Trial
from allreduce.comm.tuning_file import processor_name
from allreduce.dtypes import ITEMSIZES

SAMPLES = 7


@dataclass(frozen=True)
class Sweep:
    cases: list[tuple[str, str, int]]  # Dtype, op and size in bytes.
    method: Method
    checks: int
    symmetric: bool
    through_torch: bool = False

    def describe(self, context: BenchContext) -> str:
        method = self.method
        phrases = [
            self.through_torch and "torch.distributed.all_reduce",
            context.describe_way(),
            method.wire and f"wire {method.wire}",
            method.many and f"allreduce_many of {method.many} arrays",
            "graph replay" if method.graph_launches else "eager calls",
            "pipe.empty arrays" if self.symmetric else "ordinary arrays",
            f"median of {SAMPLES} on the slowest rank",
        ]
        return ", ".join(phrase for phrase in phrases if isinstance(phrase, str))


def describe_hardware(context: BenchContext) -> str:
    topology, gpu = context.topology, context.first.gpu
    spread = f" on {topology.node_count} nodes" if topology.node_count > 1 else ""
    if context.is_local:
        spread = ", in one process"
    if gpu is None:
        return f"CPU: {processor_name()}{spread}"
    text = f"{len({member.gpu for member in topology.members})} x {gpu.name}{spread}"
    if topology.ranks_per_gpu > 1:
        text += f"; {topology.ranks_per_gpu} ranks share a GPU"
        if not context.is_local:
            text += " under MPS" if gpu.under_mps else " without MPS, so they take turns: very slow"
    if workspace := context.first.transports.workspaces.get(
        context.default_choice().transport or "peer"
    ):
        text += f"; at most {workspace.geometry.blocks} blocks a rank"
    return text


def run_sweep(context: BenchContext, sweep: Sweep, peer: Peer | None) -> Iterator[Row]:
    largest = max(size for _, _, size in sweep.cases)
    with context.clock() as clock:
        memory = context.allocate(room_for(largest, sweep.method.many or 1), sweep.symmetric)
        for case in sweep.cases:
            yield _measure(Trial(context, clock, sweep.method, memory, case), sweep.checks, peer)


def _measure(trial: Trial, checks: int, peer: Peer | None) -> Row:
    wrong = trial.count_wrong(checks)
    timers = [trial.timer(trial.call(trial.method.wire))]
    if peer:
        timers.append(peer.timer(trial))
    times = trial.race(timers, SAMPLES)
    algbw, ranks, choice = trial.nbytes / times[0] / 1e3, trial.context.size, trial.explain()
    return Row(
        size=trial.size,
        count=trial.size // ITEMSIZES[trial.dtype],
        dtype=trial.dtype,
        op=trial.op,
        path=choice.path,
        time_us=times[0],
        algbw=algbw,
        busbw=algbw * 2 * (ranks - 1) / ranks,
        wrong=wrong if checks else None,
        peer_time_us=times[1] if peer else None,
        copy_engines=choice.copy_engines,
    )
