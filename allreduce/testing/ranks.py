"""The caller's side of a test job: connects to the ranks, and collects their answers."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from allreduce.bootstrap.waiting import AwakeClock
from allreduce.errors import SetupError
from allreduce.launcher import supervisor
from allreduce.launcher.job import LaunchedJob
from allreduce.testing import asserts, measuring, messages, shipping
from allreduce.testing.blame import Blame, Failure, with_output
from allreduce.testing.messages import Answer, JobFolder, Message, Request
from allreduce.testing.stacks import Stacks
from allreduce.testing.warned import RankWarning

_START_SECONDS = 120
_START_POLL_SECONDS = 0.02
_ANSWER_POLL_SECONDS = 0.1
_LAST_ANSWER_SECONDS = 2
_STACK_SECONDS = 0.3
_QUIT_SECONDS = 10

_DEFAULT_VARIABLES = {
    "NCCL_SOCKET_IFNAME": "lo",  # All ranks are on this machine,
    "OMP_NUM_THREADS": "1",  # and share its cores.
    "ALLREDUCE_CALIBRATE": "0",  # A test must not write the user's table, nor depend on a timing.
}

# How long the others get after a failure, since they may be waiting for the failed rank. Longer if
# the cause has yet to be heard of.
_GRACE_SECONDS = {Blame.OWN: 1.0, Blame.SKIPPED: 1.0, Blame.PEER: 4.0}


@dataclass
class Answers:
    """The ranks' answers to one call. A rank that was allowed to die, and did, has none."""

    results: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    warnings: list[RankWarning] = field(default_factory=list)


class ConnectedRanks:
    """Ranks that run worker.py, and a connection to each. They end when `stack` closes."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        size: int,
        nodes: int | Sequence[str],
        environment: Mapping[str, str],
        mps: bool,
    ) -> None:
        self._links: dict[int, socket.socket] = {}
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="allreduce-job-"))
        self.files = JobFolder(folder)
        self.files.output.touch()
        self._output = stack.enter_context(
            self.files.output.open(encoding="utf-8", errors="replace")
        )
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(self.files.socket))
            listener.listen(size)
            self._job = stack.enter_context(self._launch(size, nodes, environment, mps))
            self._accept_all(stack, listener, size)
        self.pids = {rank: process.pid for rank, process in self._job.ranks.items()}

    def are_alive(self) -> bool:
        return all(process.is_alive() for process in self._job.ranks.values())

    def new_output(self) -> str:
        """Return what the job has printed since this was last called."""
        return self._output.read()

    def call(self, call: bytes, deadline: float, may_die: Collection[int]) -> Answers:
        """Send a packed call to every rank, and wait up to `deadline` seconds for the answers."""
        request = Request(call, asserts.current_settings(), measuring.current_settings())
        messages.send(self._links.values(), Message(messages.CALL, payload=shipping.pack(request)))
        answers = Answers()
        waiting = {link: rank for rank, link in self._links.items()}
        clock, end = AwakeClock(), deadline
        while waiting and (left := end - clock.read()) > 0:
            for link in messages.readable(list(waiting), min(left, _ANSWER_POLL_SECONDS)):
                rank = waiting.pop(link)
                if failure := self._receive_answer(rank, answers, rank in may_die):
                    answers.failures[rank] = failure
                    end = min(end, clock.read() + _GRACE_SECONDS[failure.blame])
        if waiting:
            how = f"gave no answer within {deadline:g} s" if end == deadline else "had not finished"
            late = self._demand_answers(waiting.values(), answers)
            for rank in waiting.values():
                answers.failures[rank] = self._silent_failure(rank, how, late.get(rank))
        return answers

    def quit(self) -> None:
        """Let the ranks run their exit handlers and finalise MPI."""
        messages.send(self._links.values(), Message(messages.QUIT))
        for process in self._job.ranks.values():
            process.send_signal(signal.SIGCONT)
        self._job.wait_for_ranks(_QUIT_SECONDS)

    def _launch(
        self, size: int, nodes: int | Sequence[str], environment: Mapping[str, str], mps: bool
    ) -> LaunchedJob:
        variables = {name: os.getenv(name, value) for name, value in _DEFAULT_VARIABLES.items()}
        variables.update(environment)
        # So that the ranks import the same `allreduce` as this process.
        entries = [environment.get("PYTHONPATH"), *shipping.search_path()]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        worker = [sys.executable, "-Pu", "-m", "allreduce.testing.worker", str(self.files.path)]
        worker += ["pytest"] if asserts.import_hook() else []
        worker += ["coverage"] if measuring.current_settings() else []
        command = supervisor.rank_command(self.files.socket, self.files.output, worker)
        with self.files.output.open("ab") as output:
            return LaunchedJob(
                size, command, mps=mps, nodes=nodes, environment=variables, output=output
            )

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
        return SetupError(with_output(f"the job did not start: {reason}", self.new_output()))

    def _receive_answer(self, rank: int, answers: Answers, may_die: bool) -> Failure | None:
        """Add the rank's result and warnings to `answers`, or return its failure."""
        try:
            message = messages.receive(self._links[rank])
        except ValueError as error:
            return Failure(Blame.OWN, f"sent {error}")
        if message.kind == messages.ANSWER:
            answer: Answer = shipping.unpack(message.payload)
            answers.warnings += answer.warnings
            measuring.add(answer.coverage)
            if isinstance(answer.outcome, Failure):
                return answer.outcome
            try:
                answers.results[rank] = shipping.unpack(answer.outcome)
            except Exception as error:
                return Failure(Blame.OWN, f"returned a result that cannot be unpickled\n{error!r}")
            return None
        if message.kind not in (messages.EXITED, messages.GONE):
            return Failure(Blame.OWN, f"sent {message.kind!r} in place of an answer")
        if may_die:
            return None
        if message.kind == messages.EXITED:
            stacks = self._stacks(rank).format()
            return Failure(Blame.OWN, f"{_describe_exit(*message.numbers)}\n{stacks}")
        return Failure(Blame.PEER, "died with the whole job, as after an MPI abort")

    def _demand_answers(
        self, ranks: Collection[int], answers: Answers
    ) -> dict[int, Failure | None]:
        """Have ranks dump their stacks and answer in mid-call. Return the failures they report."""
        for rank in ranks:
            self._job.ranks[rank].send_signal(messages.ANSWER_SIGNAL)
        silent, late = {self._links[rank]: rank for rank in ranks}, {}
        end = time.monotonic() + _LAST_ANSWER_SECONDS
        while silent and (links := messages.readable(list(silent), end - time.monotonic())):
            for rank in map(silent.pop, links):
                late[rank] = self._receive_answer(rank, answers, may_die=True)
        # A rank cannot have begun its answer if one of its threads keeps the GIL.
        if undumped := [rank for rank in ranks if not self.files.stacks(rank).stat().st_size]:
            for rank in undumped:
                self._job.ranks[rank].send_signal(messages.STACK_SIGNAL)
            time.sleep(_STACK_SECONDS)
        return late

    def _silent_failure(self, rank: int, how: str, late: Failure | None) -> Failure:
        """Return the failure of a rank that gave no answer in time, which shows where it stands."""
        stacks = self._stacks(rank)
        if stacks.is_in_collective() or (late and late.blame == Blame.WAITING):
            return Failure(
                Blame.WAITING, f"{how}, waiting for other ranks\n{stacks.format(is_brief=True)}"
            )
        return Failure(Blame.BUSY, f"{how}\n{stacks.format()}")

    def _stacks(self, rank: int) -> Stacks:
        return Stacks(self.files.stacks(rank).read_bytes())


def _describe_exit(status: int) -> str:
    if -status not in signal.valid_signals():
        return f"exited with status {status}"
    return f"died of signal {-status} ({signal.strsignal(-status)})"
