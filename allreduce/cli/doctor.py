"""Check that allreduce works on this machine, and say what to do about each problem.

It shows versions, GPUs and their links, and verifies a sum on each transport and path.

examples:
  allreduce doctor
  allreduce doctor -n 4 --device gpu
  allreduce doctor --report report.json
"""

import argparse

from allreduce.bench.ranks import RankCountError, Ranks
from allreduce.cli.flags import UsageError, as_usage_error, at_least, output_file
from allreduce.cli.ranks import add_rank_flags, rank_request, start_job
from allreduce.diagnostics.doctor.run import Doctor


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_rank_flags(parser)
    parser.add_argument(
        "--timeout", type=at_least(1), default=30, metavar="SECONDS", help="for any one wait (30)"
    )
    parser.add_argument(
        "--report",
        type=output_file,
        metavar="FILE",
        help="also time each path and NCCL, and save all that, with no host's or user's name",
    )


def execute(flags: argparse.Namespace) -> int:
    def start(ranks: Ranks, device: str, seconds: float) -> int:
        return start_job(flags, ranks, device=device, seconds=seconds)

    if flags.report and flags.report.exists() and not flags.report.is_file():
        raise UsageError(f"--report needs a plain file, and {flags.report} is none")
    with as_usage_error(RankCountError):
        doctor = Doctor(rank_request(flags), flags.device, flags.timeout, start, flags.report)
        is_sound = doctor.run()
    return 0 if is_sound else 1
