"""Decides which ranks are to blame when a call of a test job fails, and makes the error."""

import enum
import os
import re
import sys
import textwrap
from collections.abc import Collection, Mapping
from typing import NamedTuple

from allreduce.errors import (
    AllreduceError,
    MismatchError,
    PeerLostError,
    PeerTimeoutError,
    name_ranks,
    ranks_by_text,
)
from allreduce.testing import stacks
from allreduce.testing.shipping import PackedException

_OUTPUT_CHARACTERS = 10_000  # The most that an error quotes.


class RankError(AllreduceError):
    """A function raised, died or missed its deadline on the ranks in `ranks`."""


class Blame(enum.IntEnum):
    """How far a rank is to blame for a job's failure, from the likeliest cause to a mere effect."""

    OWN = enum.auto()  # It raised or died.
    SKIPPED = enum.auto()  # It ended the test without failing it.
    BUSY = enum.auto()  # It gave no answer, and waits for no rank.
    ABSENT = enum.auto()  # The others needed it in a call that it did not make in time.
    WAITING = enum.auto()  # It gave no answer, because it waits for another rank.
    PEER = enum.auto()  # It failed because of another rank.


class Failure(NamedTuple):
    """What went wrong on one rank."""

    blame: Blame
    text: str  # A line that continues "rank 3 ...", then any traceback.
    exception: PackedException | None = None
    accused: Collection[int] = ()  # The processes that the exception names as at fault.


def failure_of(error: BaseException, what: str) -> Failure:
    """Describe an exception, on the rank that raised it."""
    is_about_peers = isinstance(error, PeerLostError | PeerTimeoutError | MismatchError)
    # Not `error.ranks`, which counts within a pipeline that may have only some of the job's ranks.
    accused = set(map(int, re.findall(r"process (\d+)", str(error)))) if is_about_peers else set()
    if isinstance(error, MismatchError):
        blame = Blame.PEER if accused and os.getpid() not in accused else Blame.OWN
    elif is_about_peers:
        blame = Blame.PEER
    else:
        blame = Blame.SKIPPED if is_skip(error) else Blame.OWN
    text = f"{what}\n{stacks.format_exception(error, is_brief=is_about_peers)}"
    text = text.encode(errors="backslashreplace").decode()
    return Failure(blame, text, PackedException.of(error), accused)


def is_unanimous_skip(failures: Mapping[int, Failure], size: int) -> bool:
    """Whether all ranks skipped at one place, and so are still in step."""
    alike = {(failure.blame, failure.text) for failure in failures.values()}
    return len(failures) == size and [blame for blame, _ in alike] == [Blame.SKIPPED]


def error_for(
    failures: Mapping[int, Failure], pids: Mapping[int, int], output: str
) -> BaseException | None:
    """Return what a call raises, if anything: a `RankError`, or a rank's skip or `pytest.fail`."""
    if not failures:
        return None
    failures = {**failures, **_absentees(failures, pids)}
    order = sorted(failures, key=lambda rank: (failures[rank].blame, rank))
    first = failures[order[0]]
    cause = first.exception.unpack() if first.exception else None
    if cause is not None and first.blame == Blame.SKIPPED:
        return cause
    sections = []
    for text, ranks in ranks_by_text({rank: failures[rank].text for rank in order}).items():
        headline, _, details = text.partition("\n")
        sections.append(_section(f"{name_ranks(ranks)} {headline}", details))
    output = _without_logged_faults(output, failures.values())[-_OUTPUT_CHARACTERS:]
    report = with_output("\n".join(sections), output)
    if cause is not None and isinstance(cause, _pytest_outcomes("fail")):
        cause.add_note(report)
        return cause
    error = RankError(report, [rank for rank in order if failures[rank].blame == first.blame])
    error.__cause__ = cause
    return error


def with_output(message: str, output: str) -> str:
    if not output.strip():
        return message
    return "\n".join([message, _section("the job's output", output)])


def _absentees(failures: Mapping[int, Failure], pids: Mapping[int, int]) -> dict[int, Failure]:
    """Return the ranks that kept others waiting, though nothing of their own shows that."""
    worst = min(failure.blame for failure in failures.values())
    if worst < Blame.ABSENT:
        return {}
    accused = {pid for failure in failures.values() for pid in failure.accused}
    absent = [rank for rank, pid in pids.items() if pid in accused]
    if not absent and worst == Blame.WAITING:
        absent = [rank for rank in pids if rank not in failures]
    returned = Failure(Blame.ABSENT, "returned while other ranks still needed it")
    return {rank: failures.get(rank, returned)._replace(blame=Blame.ABSENT) for rank in absent}


def _without_logged_faults(output: str, failures: Collection[Failure]) -> str:
    """Drop the faults that the report shows already. One rank of a pipeline logs its fault."""
    for name, text in {(e.name, e.text) for failure in failures if (e := failure.exception)}:
        if f"{name}: {text}" in output:
            line = rf"(\S+ allreduce \w+: )?rank \d+: {re.escape(f'{name}: {text}')}\n"
            output = re.sub(line, "", output)
    return output


def is_skip(error: BaseException) -> bool:
    """Whether an exception ends a test without failing it."""
    unittest = sys.modules.get("unittest")
    skips = (unittest.SkipTest,) if unittest else ()
    return isinstance(error, skips + _pytest_outcomes("skip", "xfail"))


def _pytest_outcomes(*functions: str) -> tuple[type, ...]:
    """Return what these functions of pytest raise, if it is in use."""
    pytest = sys.modules.get("pytest")
    return tuple(getattr(pytest, name).Exception for name in functions) if pytest else ()


def _section(headline: str, details: str) -> str:
    if not details.strip():
        return headline
    return f"{headline}:\n{textwrap.indent(textwrap.dedent(details).rstrip(), '  ')}"
