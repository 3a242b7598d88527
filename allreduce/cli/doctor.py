"""Check that allreduce works on this machine, and say what to do about each problem.

It shows versions, GPUs and their links, and verifies a sum on each transport and path.
"""

import argparse

from allreduce.bootstrap.world import find_communicator
from allreduce.cli.checkup.clashes import check_clashes
from allreduce.cli.checkup.pipelines import PipelineChecks
from allreduce.cli.checkup.report import Report
from allreduce.cli.checkup.settings import sound_settings
from allreduce.cli.checkup.software import check_gpus, check_versions
from allreduce.cli.flags import at_least
from allreduce.cli.ranks import NO_MPI_NOTE, Ranks, add_rank_flags
from allreduce.errors import SetupError

# The ranks end a stuck step themselves. This is for a job that never gets that far.
_DEADLINES_A_JOB = 10
_START_REMEDY = "--local checks the rest without MPI"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_rank_flags(parser)
    parser.add_argument(
        "--timeout", type=at_least(1), default=30, metavar="SECONDS", help="for any one wait (30)"
    )


def execute(flags: argparse.Namespace) -> int:
    report, ranks = Report(flags.timeout), None
    with report.step("starting", f"see that `nvidia-smi` answers; {_START_REMEDY}"):
        ranks = Ranks.find(flags)
        if ranks.role == "rank" and ranks.count != 1 and (world := find_communicator(None)):
            report.prints = world.rank == 0
    if ranks and not report.has_failed:
        _examine(flags, report, ranks)
    if not flags.as_rank:
        report.say("Some checks FAILED." if report.has_failed else "No check failed.")
    return int(report.has_failed)


def _examine(flags: argparse.Namespace, report: Report, ranks: Ranks) -> None:
    leads = report.prints
    report.prints = leads and not flags.as_rank  # The process that started us has shown this much.
    report.say("Software")
    check_versions(report)
    if flags.device != "cpu":
        check_clashes(report)
    on_gpu = flags.device != "cpu" and check_gpus(report, required=flags.device == "gpu")
    # The ranks that we start must find what we found: MPS can leave them with no GPU.
    flags.device = "gpu" if on_gpu else "cpu"
    flags.command_line = [*flags.command_line, f"--device={flags.device}"]
    if ranks.lacks_mpi:
        report.note(NO_MPI_NOTE)

    def work() -> int:
        PipelineChecks(report, ranks).run(on_gpu)
        return 0

    report.say("Settings")
    with sound_settings(report):
        report.prints = leads
        try:
            if code := ranks.run(flags, work, _DEADLINES_A_JOB * flags.timeout):
                remedy = f"if no check above failed, the launcher did; {_START_REMEDY}"
                report.fail(f"the ranks ended with exit code {code}", remedy)
        except SetupError as error:
            report.fail(f"starting the ranks: {error}", _START_REMEDY)
