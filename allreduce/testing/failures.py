"""Turns what went wrong on each rank into one error, with the likely cause first."""

import enum
import signal
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from allreduce.errors import AllreduceError, name_ranks


class RankError(AllreduceError):
    """A function raised, died or missed its deadline on the ranks in `ranks`."""


class Blame(enum.IntEnum):
    """From the likeliest cause of a job's failure to its mere effect."""

    OWN = enum.auto()
    SILENT = enum.auto()
    PEER = enum.auto()


class Failure(NamedTuple):
    blame: Blame
    text: str  # A line that continues "rank 3 ...", then any traceback.


def rank_error(failures: Mapping[int, Failure], output: str) -> RankError:
    ranks_by_failure: dict[Failure, list[int]] = {}
    for rank in sorted(failures, key=lambda rank: (failures[rank].blame, rank)):
        ranks_by_failure.setdefault(failures[rank], []).append(rank)
    sections = []
    for failure, ranks in ranks_by_failure.items():
        headline, _, details = failure.text.partition("\n")
        sections.append(_section(f"{name_ranks(ranks)} {headline}", details))
    worst = min(failure.blame for failure in failures.values())
    at_fault = [rank for rank, failure in failures.items() if failure.blame == worst]
    return RankError(with_output("\n".join(sections), output), at_fault)


def with_output(message: str, output: str) -> str:
    if not output.strip():
        return message
    return "\n".join([message, _section("the job's output", output)])


def describe_exit(status: int) -> str:
    if -status not in signal.valid_signals():
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"


def _section(headline: str, details: str) -> str:
    return f"{headline}:\n{textwrap.indent(details.rstrip(), '  ')}" if details else headline
