"""The caller's side of a test job: connects to the ranks, and collects their answers."""

import contextlib
import enum
import os
import signal
import socket
import sys
import tempfile
import textwrap
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from allreduce.bootstrap.waiting import AwakeClock
from allreduce.errors import AllreduceError, SetupError, name_ranks
from allreduce.launcher import supervisor
from allreduce.launcher.job import LaunchedJob
from allreduce.testing import messages, shipping
from allreduce.testing.messages import JobFolder, Message

_START_SECONDS = 120
_START_POLL_SECONDS = 0.02
_ANSWER_POLL_SECONDS = 0.1
_STACK_SECONDS = 0.3
_QUIT_SECONDS = 10

# All ranks are on this machine, so NCCL can stay on loopback; and they share its cores.
_DEFAULT_VARIABLES = {"NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class RankError(AllreduceError):
    """A function raised, died or missed its deadline on the ranks in `ranks`."""


class Blame(enum.IntEnum):
    """How far a rank is to blame for a job's failure, from the likeliest cause to a mere effect."""

    OWN = enum.auto()
    SILENT = enum.auto()
    PEER = enum.auto()


class Failure(NamedTuple):
    """What went wrong on one rank."""

    blame: Blame
    text: str  # A line that continues "rank 3 ...", then any traceback.


# How long the others get after a failure, since they may be waiting for the failed rank. Longer if
# the cause has yet to be heard of.
_GRACE_SECONDS = {Blame.OWN: 1.0, Blame.PEER: 4.0}


class Answers(NamedTuple):
    """The ranks' answers to one call. A rank that was allowed to die, and did, has none."""

    results: dict[int, Any]
    failures: dict[int, Failure]


class ConnectedRanks:
    """Ranks that run worker.py, and a connection to each. They end when `stack` closes."""

    def __init__(
        self, stack: contextlib.ExitStack, size: int, environment: Mapping[str, str], mps: bool
    ) -> None:
        self._links: dict[int, socket.socket] = {}
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="allreduce-job-"))
        self._files = JobFolder(folder)
        self._files.output.touch()
        self._output = stack.enter_context(
            self._files.output.open(encoding="utf-8", errors="replace")
        )
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(self._files.socket))
            listener.listen(size)
            self._job = stack.enter_context(self._launch(size, environment, mps))
            self._accept_all(stack, listener, size)
        self.pids = {rank: process.pid for rank, process in self._job.ranks.items()}

    def are_alive(self) -> bool:
        return all(process.is_alive() for process in self._job.ranks.values())

    def new_output(self) -> str:
        """Return what the job has printed since this was last called."""
        return self._output.read()

    def call(self, call: bytes, deadline: float, may_die: Collection[int]) -> Answers:
        """Send a packed call to every rank, and wait up to `deadline` seconds for the answers."""
        messages.send(self._links.values(), Message(messages.CALL, payload=call))
        answers = Answers(results={}, failures={})
        waiting = {link: rank for rank, link in self._links.items()}
        clock, end = AwakeClock(), deadline
        while waiting and (left := end - clock.read()) > 0:
            for link in messages.readable(list(waiting), min(left, _ANSWER_POLL_SECONDS)):
                rank = waiting.pop(link)
                if failure := self._receive_answer(rank, answers.results, rank in may_die):
                    answers.failures[rank] = failure
                    end = min(end, clock.read() + _GRACE_SECONDS[failure.blame])
        if waiting:
            how = f"gave no answer within {deadline:g} s" if end == deadline else "had not finished"
            answers.failures.update(self._silent_failures(waiting.values(), how))
        return answers

    def quit(self) -> None:
        """Let the ranks run their exit handlers and finalise MPI."""
        messages.send(self._links.values(), Message(messages.QUIT))
        for process in self._job.ranks.values():
            process.send_signal(signal.SIGCONT)
        self._job.wait_for_ranks(_QUIT_SECONDS)

    def _launch(self, size: int, environment: Mapping[str, str], mps: bool) -> LaunchedJob:
        variables = {name: os.getenv(name, value) for name, value in _DEFAULT_VARIABLES.items()}
        variables.update(environment)
        # So that the ranks import the same `allreduce` as this process.
        entries = [environment.get("PYTHONPATH"), *shipping.search_path()]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        worker = [sys.executable, "-Pu", "-m", "allreduce.testing.worker", str(self._files.path)]
        command = supervisor.rank_command(self._files.socket, self._files.output, worker)
        with self._files.output.open("ab") as output:
            return LaunchedJob(size, command, mps=mps, environment=variables, output=output)

    def _accept_all(self, stack: contextlib.ExitStack, listener: socket.socket, size: int) -> None:
        unnamed: list[socket.socket] = []
        end = time.monotonic() + _START_SECONDS
        while len(self._links) < size:
            if (status := self._job.wait(0)) is not None:
                raise self._start_error(f"the launcher {_describe_exit(status)}")
            if time.monotonic() > end:
                raise self._start_error(f"{len(self._links)} ranks came up in {_START_SECONDS} s")
            for link in messages.readable([listener, *unnamed], _START_POLL_SECONDS):
                if link is listener:
                    unnamed.append(stack.enter_context(listener.accept()[0]))
                else:
                    unnamed.remove(link)
                    self._register(link, size)

    def _register(self, link: socket.socket, size: int) -> None:
        try:
            messages.require_own_user(link)
            message = messages.receive(link)
        except ValueError as error:
            raise self._start_error(f"it got {error}") from None
        if message.kind == messages.EXITED:
            raise self._start_error(f"a rank {_describe_exit(*message.numbers)}")
        if message.kind != messages.READY:
            raise self._start_error("a rank was ended by the launcher")
        rank, pid = message.numbers
        if rank not in range(size) or pid <= 0:
            raise self._start_error(f"process {pid} claims to be rank {rank} of {size}")
        if rank in self._links:
            raise self._start_error("the launcher is not that of mpi4py's MPI")
        self._links[rank] = link
        self._job.add_supervised_rank(rank, pid)

    def _start_error(self, reason: str) -> SetupError:
        return SetupError(_with_output(f"the job did not start: {reason}", self.new_output()))

    def _receive_answer(self, rank: int, results: dict[int, Any], may_die: bool) -> Failure | None:
        """Put the rank's result into `results`, or return its failure."""
        try:
            message = messages.receive(self._links[rank])
        except ValueError as error:
            return Failure(Blame.OWN, f"sent {error}")
        if message.kind == messages.RETURNED:
            try:
                results[rank] = shipping.unpack_result(message.payload)
            except Exception as error:
                return Failure(Blame.OWN, f"returned a result that cannot be unpickled\n{error!r}")
            return None
        if message.kind in (messages.FAILED, messages.FAILED_BY_PEER):
            blame = Blame.OWN if message.kind == messages.FAILED else Blame.PEER
            return Failure(blame, message.payload.decode(errors="replace"))
        if message.kind not in (messages.EXITED, messages.GONE):
            return Failure(Blame.OWN, f"sent {message.kind!r} in place of an answer")
        if may_die:
            return None
        if message.kind == messages.EXITED:
            return Failure(Blame.OWN, f"{_describe_exit(*message.numbers)}\n{self._stacks(rank)}")
        return Failure(Blame.PEER, "died with the whole job, as after an MPI abort")

    def _silent_failures(self, ranks: Collection[int], how: str) -> dict[int, Failure]:
        """Return a failure for each rank that gave no answer, which shows where it stands."""
        for rank in ranks:
            self._job.ranks[rank].send_signal(messages.STACK_SIGNAL)
        time.sleep(_STACK_SECONDS)
        return {rank: Failure(Blame.SILENT, f"{how}\n{self._stacks(rank)}") for rank in ranks}

    def _stacks(self, rank: int) -> str:
        return self._files.stacks(rank).read_text(encoding="utf-8", errors="replace")


def rank_error(failures: Mapping[int, Failure], output: str) -> RankError:
    """Join the ranks' failures into one error, with the likely cause first."""
    ranks_by_failure: dict[Failure, list[int]] = {}
    for rank in sorted(failures, key=lambda rank: (failures[rank].blame, rank)):
        ranks_by_failure.setdefault(failures[rank], []).append(rank)
    sections = []
    for failure, ranks in ranks_by_failure.items():
        headline, _, details = failure.text.partition("\n")
        sections.append(_section(f"{name_ranks(ranks)} {headline}", details))
    worst = min(failure.blame for failure in failures.values())
    at_fault = [rank for rank, failure in failures.items() if failure.blame == worst]
    return RankError(_with_output("\n".join(sections), output), at_fault)


def _with_output(message: str, output: str) -> str:
    if not output.strip():
        return message
    return "\n".join([message, _section("the job's output", output)])


def _describe_exit(status: int) -> str:
    if -status not in signal.valid_signals():
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"


def _section(headline: str, details: str) -> str:
    return f"{headline}:\n{textwrap.indent(details.rstrip(), '  ')}" if details else headline
