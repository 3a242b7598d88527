"""Opens a pipeline on each transport and path, and verifies its sums. Every process runs this."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from allreduce.backends.copy_engine import COPY_ENGINE_BYTES
from allreduce.backends.select import OUR_PATHS
from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.ranks import Ranks
from allreduce.bench.trial import Trial, TrialCase, TrialMethod
from allreduce.bootstrap.topology import Topology
from allreduce.comm.communicator import Communicator
from allreduce.comm.options import make_options
from allreduce.comm.tuning import processor_name, tuned_transports
from allreduce.devices import discovery, links
from allreduce.devices.layout import MAX_RANKS
from allreduce.diagnostics.doctor import timings
from allreduce.diagnostics.doctor.findings import Findings
from allreduce.diagnostics.doctor.report import describe_topology
from allreduce.errors import SetupError, list_by_rank, name_ranks
from allreduce.transport.table import GPU_TRANSPORTS, TRANSPORTS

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
    "hierarchical": "see whether the other paths fail too; until then set ALLREDUCE_PATH to one",
    "mpi": "test MPI by itself: `mpiexec -n 2 python -m mpi4py.bench helloworld`",
    "nccl": "NCCL_DEBUG=WARN shows why; until then name a transport, so that `auto` never takes it",
    "variables": "change or unset ALLREDUCE_PATH and ALLREDUCE_TRANSPORT",
    "timings": "send the report all the same",
}


class PipelineChecks:
    """Describes the ranks, then tries each transport and path, going on after a failure."""

    def __init__(self, findings: Findings, ranks: Ranks) -> None:
        self._findings = findings
        self._ranks = ranks
        self._topology: Topology | None = None
        self._is_in_lockstep = True

    def run(self, on_gpu: bool, with_timings: bool) -> None:
        findings = self._findings
        os.environ["ALLREDUCE_CALIBRATE"] = "0"  # The doctor leaves the machine as it found it.
        findings.say("Ranks")
        self._attempt("set-up", not on_gpu, self._describe, _AUTO)
        if on_gpu and self._topology is None and self._ranks.role == "local":
            self._attempt("set-up", True, self._describe, _AUTO)
        if (topology := self._topology) is None:
            return
        on_cpu = bool(topology.ranks_without_gpu)
        if topology.size == 1:
            findings.note("one rank has no peers to try transports with", "use -n 2 or more")
            return
        findings.say("Transports and paths")
        # A proof that failed is tried again by name, to show its error.
        untried = dataclasses.replace(topology, transport_problems={})
        for transport in (*GPU_TRANSPORTS, "shared"):
            if on_cpu and transport in GPU_TRANSPORTS:
                findings.note(f"{transport}: it needs a GPU on every rank")
            elif obstacle := TRANSPORTS[transport].obstacle(untried):
                findings.note(f"{transport}: {obstacle}", "nothing: `auto` takes another way")
            else:
                options = _AUTO | {"transport": transport}
                self._verify(transport, transport == "shared", OUR_PATHS, options)
        if len(topology.groups(not on_cpu)) > 1:
            self._verify("hierarchical", on_cpu, [None], _AUTO | {"path": "hierarchical"})
        self._verify("mpi", on_cpu, [None], _AUTO | {"path": "mpi"})
        if on_cpu:
            findings.note("nccl: it needs a GPU on every rank")
        elif topology.nccl_problem:
            package = f"nvidia-nccl-{discovery.cuda_extra().replace('cuda', 'cu')}"
            findings.note(f"nccl: {topology.nccl_problem}", f"pip install --upgrade {package}")
        else:
            self._verify("nccl", on_cpu, [None], _AUTO | {"path": "nccl"})
        chosen = make_options()
        if (chosen.path, chosen.transport) != ("auto", "auto"):
            self._verify("variables", on_cpu or chosen.transport == "shared", [None], {})
        if with_timings:
            findings.say("Timings")
            work = functools.partial(timings.add_timings, findings)
            self._attempt("timings", on_cpu, work, _AUTO, timings.EXTRA_SECONDS)

    def _attempt(
        self,
        name: str,
        on_cpu: bool,
        work: Callable[[BenchContext], None],
        options: dict[str, Any],
        extra_seconds: float = 0,
    ) -> None:
        findings = self._findings
        if not self._is_in_lockstep:
            findings.note(f"{name}: not tried, since the ranks have lost each other")
            return
        with (
            findings.checking(name, _REMEDIES[name], extra_seconds),
            self._ranks.open_pipeline(on_cpu, timeout=findings.seconds, **options) as pipe,
        ):
            work(BenchContext(pipe))
        # Only a SetupError is raised on all ranks at the same point.
        is_shared = isinstance(findings.last_error, SetupError | None)
        self._is_in_lockstep = is_shared or self._ranks.role == "local"

    def _verify(
        self, name: str, on_cpu: bool, paths: Sequence[str | None], options: dict[str, Any]
    ) -> None:
        def work(context: BenchContext) -> None:
            sizes = _GPU_SIZES if context.on_gpu else _CPU_SIZES
            if name == "nccl" and (problem := context.connect_nccl()):
                raise SetupError(problem)
            with context.clock() as clock:
                memory = context.allocate(max(sizes))
                cases = [TrialCase("float32", "sum", size) for size in sizes]
                trials = [Trial(context, clock, TrialMethod(), memory, case) for case in cases]
                for path in paths:
                    label = f"{name}, {path}" if path else name
                    if wrong := sum(trial.count_wrong(1, path) for trial in trials):
                        self._findings.fail(f"{label}: {wrong} wrong elements", _REMEDIES[name])
                    else:
                        self._findings.ok(f"{label}: sum verified")
                        self._findings.report.verified.append(label)

        self._attempt(name, on_cpu, work, options)

    def _describe(self, context: BenchContext) -> None:
        findings, topology, first = self._findings, context.topology, context.first
        findings.ok(f"{context.size} ranks on {describe_hardware(context)}")
        gathered = context.gather([_describe_device(rank) for rank in context.ranks])
        devices = [device for of_process in gathered for device in of_process]
        findings.say(_indented(list_by_rank(dict(enumerate(devices))), 6))
        findings.say(_indented(link_matrix(topology), 8))
        self._report_topology(context)
        for rank, failures in enumerate(context.gather(findings.failures)):
            findings.adopt(rank, failures)
        if 0 < len(topology.ranks_without_gpu) < context.size:
            lacking = name_ranks(topology.ranks_without_gpu)
            findings.fail(f"no usable GPU on {lacking}", "run `allreduce doctor` on that node")
        if (
            first.gpu
            and topology.ranks_per_gpu > 1
            and not (context.is_local or first.gpu.under_mps)
        ):
            findings.note(
                "ranks that share a GPU take turns of milliseconds",
                "start them with `allreduce run`, which needs nvidia-cuda-mps-control for MPS",
            )
        for transport in tuned_transports(topology):
            if (transport, "float32") in first.planner.tuning:
                findings.ok(f"{transport}: `auto` follows the tuning file")
            else:
                tune = f"allreduce tune -n {context.size}{' --local' if context.is_local else ''}"
                findings.note(f"{transport}: `auto` follows the built-in rule", f"run `{tune}`")
        self._topology = topology

    def _report_topology(self, context: BenchContext) -> None:
        report = self._findings.report
        own = [rank.gpu.name if rank.gpu else processor_name() for rank in context.ranks]
        models = (model for of_process in context.gather(own) for model in of_process)
        report.topology = describe_topology(context.topology, describe_hardware(context), models)
        for process in context.first.monitor.control.processes:
            report.names.update(process.host.split(" of "))


def link_matrix(topology: Topology) -> str:
    """Return a table of the link between each pair of ranks."""
    shown = range(min(topology.size, MAX_RANKS))
    rows = [["links", *map(str, shown)]]
    rows += [[str(i), *("-" if i == j else topology.link(i, j) for j in shown)] for i in shown]
    lines = ["".join(f"{cell:8}" for cell in row).rstrip() for row in rows]
    if topology.size > len(shown):
        lines.append(f"and {topology.size - len(shown)} more ranks")
    return "\n".join(lines)


def _describe_device(rank: Communicator) -> str:
    host = rank.monitor.control.processes[rank.bootstrap.rank].host
    if (gpu := rank.gpu) is None:
        return f"{host}, CPU"
    node = links.numa_node_of(gpu.bus_id)
    return (
        f"{host}, GPU {gpu.index} ({gpu.name}, sm_{gpu.architecture}, {gpu.bus_id}), "
        f"NUMA node {'unknown' if node is None else node}"
    )


def _indented(text: str, columns: int) -> str:
    return "\n".join(" " * columns + line for line in text.splitlines())
