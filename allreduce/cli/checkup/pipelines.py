"""Opens a pipeline on each transport and path, and verifies its sums. Every process runs this."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from allreduce.backends.select import (
    COPY_ENGINE_BYTES,
    GPU_TRANSPORTS,
    OUR_PATHS,
    transport_obstacle,
)
from allreduce.bench.context import BenchContext
from allreduce.bench.sweep import describe_hardware
from allreduce.bench.trial import Method, Trial
from allreduce.bootstrap.topology import Topology
from allreduce.cli.checkup.report import Report
from allreduce.cli.ranks import Ranks
from allreduce.comm.communicator import Communicator
from allreduce.comm.options import make_options
from allreduce.devices import discovery, links
from allreduce.devices.layout import MAX_RANKS
from allreduce.errors import SetupError, list_by_rank, name_ranks

# Each has its own kernels, and the larger takes the copy engines where they are asked for.
_GPU_SIZES = (4100, COPY_ENGINE_BYTES + 4)
_CPU_SIZES = (260, (1 << 20) + 4)
_AUTO = {"path": "auto", "transport": "auto", "reproducible": False}
_REMEDIES = {
    "set-up": "ALLREDUCE_LOG=debug shows more; on a slow machine, raise --timeout",
    "shared": "run the ranks as one user, with one /proc, and with memory to spare",
    "peer": "turn off PCIe ACS and the IOMMU, and let each rank see all GPUs; "
    "until then set ALLREDUCE_TRANSPORT=pinned",
    "pinned": "raise the limit on locked memory (`ulimit -l`), or free some of the host's",
    "mpi": "test MPI by itself: `mpiexec -n 2 python -m mpi4py.bench helloworld`",
    "nccl": "NCCL_DEBUG=WARN shows why; until then name a transport, so that `auto` never takes it",
    "variables": "change or unset ALLREDUCE_PATH and ALLREDUCE_TRANSPORT",
}


class PipelineChecks:
    def __init__(self, report: Report, ranks: Ranks) -> None:
        self._report = report
        self._ranks = ranks
        self._topology: Topology | None = None
        self._is_in_step = True

    def run(self, on_gpu: bool) -> None:
        report = self._report
        report.say("Ranks")
        self._attempt("set-up", not on_gpu, self._describe, _AUTO)
        if on_gpu and self._topology is None and self._ranks.role == "local":
            self._attempt("set-up", True, self._describe, _AUTO)
        if (topology := self._topology) is None:
            return
        on_cpu = bool(topology.ranks_without_gpu)
        if topology.size == 1:
            report.note("one rank has no peers to try transports with", "use -n 2 or more")
            return
        report.say("Transports and paths")
        # A proof that failed is tried again by name, to show its error.
        untried = dataclasses.replace(topology, peer_problem=None, pinned_problem=None)
        for transport in (*GPU_TRANSPORTS, "shared"):
            if on_cpu and transport in GPU_TRANSPORTS:
                report.note(f"{transport}: it needs a GPU on every rank")
            elif obstacle := transport_obstacle(untried, transport):
                report.note(f"{transport}: {obstacle}", "nothing: `auto` takes another way")
            else:
                options = _AUTO | {"transport": transport}
                self._verify(transport, transport == "shared", OUR_PATHS, options)
        self._verify("mpi", on_cpu, [None], _AUTO | {"path": "mpi"})
        if on_cpu:
            report.note("nccl: it needs a GPU on every rank")
        elif topology.nccl_problem:
            package = f"nvidia-nccl-{discovery.cuda_extra().replace('cuda', 'cu')}"
            report.note(f"nccl: {topology.nccl_problem}", f"pip install --upgrade {package}")
        else:
            self._verify("nccl", on_cpu, [None], _AUTO | {"path": "nccl"})
        chosen = make_options()
        if (chosen.path, chosen.transport) != ("auto", "auto"):
            self._verify("variables", on_cpu or chosen.transport == "shared", [None], {})

    def _attempt(
        self, name: str, on_cpu: bool, work: Callable[[BenchContext], None], options: dict[str, Any]
    ) -> None:
        report = self._report
        if not self._is_in_step:
            report.note(f"{name}: not tried, since the ranks have lost each other")
            return
        with (
            report.step(name, _REMEDIES[name]),
            self._ranks.open_pipeline(on_cpu, timeout=report.seconds, **options) as pipe,
        ):
            work(BenchContext(pipe))
        # Only a SetupError is raised on all ranks at the same point.
        is_shared = isinstance(report.last_error, SetupError | None)
        self._is_in_step = is_shared or self._ranks.role == "local"

    def _verify(
        self, name: str, on_cpu: bool, paths: Sequence[str | None], options: dict[str, Any]
    ) -> None:
        def work(context: BenchContext) -> None:
            sizes = _GPU_SIZES if context.on_gpu else _CPU_SIZES
            if name == "nccl" and (problem := context.connect_nccl()):
                raise SetupError(problem)
            with context.clock() as clock:
                memory = context.allocate(max(sizes))
                trials = [
                    Trial(context, clock, Method(), memory, ("float32", "sum", n)) for n in sizes
                ]
                for path in paths:
                    label = f"{name}, {path}" if path else name
                    if wrong := sum(trial.count_wrong(1, path) for trial in trials):
                        self._report.fail(f"{label}: {wrong} wrong elements", _REMEDIES[name])
                    else:
                        self._report.ok(f"{label}: sum verified")

        self._attempt(name, on_cpu, work, options)

    def _describe(self, context: BenchContext) -> None:
        report, topology, first = self._report, context.topology, context.first
        report.ok(f"{context.size} ranks on {describe_hardware(context)}")
        places = [
            place for each in context.gather(list(map(_place, context.ranks))) for place in each
        ]
        report.say(_indented(list_by_rank(dict(enumerate(places))), 6))
        report.say(_indented(link_matrix(topology), 8))
        for rank, failures in enumerate(context.gather(report.failures)):
            report.adopt(rank, failures)
        if 0 < len(topology.ranks_without_gpu) < context.size:
            lacking = name_ranks(topology.ranks_without_gpu)
            report.fail(f"no usable GPU on {lacking}", "run `allreduce doctor` on that node")
        if (
            first.gpu
            and topology.ranks_per_gpu > 1
            and not (context.is_local or first.gpu.under_mps)
        ):
            report.note(
                "ranks that share a GPU take turns of milliseconds",
                "start them with `allreduce run`, which needs nvidia-cuda-mps-control for MPS",
            )
        for transport in first.transports.workspaces:
            if (transport, "float32") in first.tuning:
                report.ok(f"{transport}: `auto` follows the tuning file")
            else:
                tune = f"allreduce tune -n {context.size}{' --local' if context.is_local else ''}"
                report.note(f"{transport}: `auto` follows the built-in rule", f"run `{tune}`")
        self._topology = topology


def link_matrix(topology: Topology) -> str:
    shown = range(min(topology.size, MAX_RANKS))
    rows = [["links", *map(str, shown)]]
    rows += [[str(i), *("-" if i == j else topology.link(i, j) for j in shown)] for i in shown]
    lines = ["".join(f"{cell:8}" for cell in row).rstrip() for row in rows]
    if topology.size > len(shown):
        lines.append(f"and {topology.size - len(shown)} more ranks")
    return "\n".join(lines)


def _place(rank: Communicator) -> str:
    host = rank.topology.members[rank.bootstrap.rank].node.partition("/")[0]
    if (gpu := rank.gpu) is None:
        return f"{host}, CPU"
    node = links.node_of(gpu.bus_id)
    return (
        f"{host}, GPU {gpu.index} ({gpu.name}, sm_{gpu.architecture}, {gpu.bus_id}), "
        f"NUMA node {'unknown' if node is None else node}"
    )


def _indented(text: str, columns: int) -> str:
    return "\n".join(" " * columns + line for line in text.splitlines())
