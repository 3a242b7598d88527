"""Runs the doctor's checks in order."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from allreduce.bench.ranks import NO_MPI_NOTE, RankRequest, Ranks
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.world import find_communicator
from allreduce.diagnostics.doctor.findings import Findings
from allreduce.diagnostics.doctor.installation import (
    check_clashes,
    check_gpus,
    check_versions,
    sound_settings,
)
from allreduce.diagnostics.doctor.pipelines import PipelineChecks
from allreduce.diagnostics.doctor.report import harmless_variables, own_names
from allreduce.diagnostics.doctor.timings import EXTRA_SECONDS
from allreduce.errors import SetupError

if TYPE_CHECKING:
    from mpi4py import MPI

# The ranks end a stuck check themselves. This is for a job that never gets that far.
_DEADLINES_A_JOB = 10
_START_REMEDY = "--local checks the rest without MPI"


@dataclass(frozen=True)
class Doctor:
    """Checks this machine for some ranks."""

    request: RankRequest
    device: str  # "cpu", "gpu" or "auto"
    timeout: float  # Of any one wait, in seconds.
    # Runs the doctor again as a job's ranks, on a device and within some seconds: the exit code.
    start_job: Callable[[Ranks, str, float], int]
    report_file: Path | None = None

    def run(self) -> bool:
        """Print the findings, and return whether no check failed."""
        findings, ranks = Findings(self.timeout, self.report_file), None
        findings.report.variables = harmless_variables()
        with findings.checking("starting", f"see that `nvidia-smi` answers; {_START_REMEDY}"):
            ranks = Ranks.find(self.request)
            if ranks.role == "rank" and ranks.count != 1 and (world := find_communicator(None)):
                findings.prints = world.rank == 0
                findings.report_file = self.report_file if world.rank == 0 else None
                if self.report_file:
                    findings.report.names.update(self._names_in(world))
        if ranks and not findings.has_failed:
            self._examine(findings, ranks)
        findings.save_report()
        if not self.request.is_restarted:
            if self.report_file:
                findings.say(f"The report is in {self.report_file}.")
            findings.say("Some checks FAILED." if findings.has_failed else "No check failed.")
        return not findings.has_failed

    def _names_in(self, world: "MPI.Intracomm") -> list[str]:
        """Collective. Errors may name other nodes, even where no pipeline can be set up."""
        with contextlib.closing(MpiBootstrap(world, self.timeout)) as bootstrap:
            return [name for names in bootstrap.gather(own_names()) for name in names]

    def _examine(self, findings: Findings, ranks: Ranks) -> None:
        leads = findings.prints
        # The process that started these ranks has shown the software and the settings.
        findings.prints = leads and not self.request.is_restarted
        findings.say("Software")
        check_versions(findings)
        on_gpu = False
        if self.device != "cpu":
            check_clashes(findings)
            on_gpu = check_gpus(findings, required=self.device == "gpu")
        if ranks.lacks_mpi:
            findings.note(NO_MPI_NOTE)
        findings.say("Settings")
        with sound_settings(findings):
            findings.prints = leads
            try:
                self._check_ranks(findings, ranks, on_gpu)
            except SetupError as error:
                findings.fail(f"starting the ranks: {error}", _START_REMEDY)

    def _check_ranks(self, findings: Findings, ranks: Ranks, on_gpu: bool) -> None:
        if ranks.role != "starter":
            PipelineChecks(findings, ranks).run(on_gpu, with_timings=bool(self.report_file))
            return
        # The ranks that we start must find what we found: MPS can leave them with no GPU.
        device = "gpu" if on_gpu else "cpu"
        seconds = _DEADLINES_A_JOB * self.timeout + (EXTRA_SECONDS if self.report_file else 0)
        findings.save_report()  # So that an old one cannot pass for that of ranks that crashed.
        code = self.start_job(ranks, device, seconds)
        if self.report_file:
            findings.report.adopt(self.report_file)
        if code:
            remedy = f"if no check above failed, the launcher did; {_START_REMEDY}"
            findings.fail(f"the ranks ended with exit code {code}", remedy)
