"""The program of a test job's rank: runs the functions that it is sent, until told to quit.

Its arguments are the job's folder, modules to import before any deadline runs, and its connection.
"""

import faulthandler
import importlib
import io
import os
import socket
import sys

from allreduce.testing import asserts, blame, measuring, messages, shipping, stacks, warned
from allreduce.testing.blame import Blame, Failure
from allreduce.testing.messages import Answer, JobFolder, Message, Request


class _Rank:
    """Answers the caller's requests."""

    def __init__(self, link: socket.socket, stacks_file: int) -> None:
        self._link = link
        self._stacks_file = stacks_file
        self._meter = measuring.Meter()
        self._warnings: list[warned.RankWarning] = []
        self._handler = stacks.on_signal(messages.ANSWER_SIGNAL, self._answer_in_mid_call)

    def serve(self) -> None:
        while (message := messages.receive(self._link)).kind == messages.CALL:
            self._answer(self._outcome(shipping.unpack(message.payload)))

    def _outcome(self, request: Request) -> bytes | Failure:
        what = "could not load the function or its arguments"
        try:
            asserts.adopt(request.asserts)
            call = shipping.unpack_call(request.call)
            self._meter.adopt(request.coverage)
            what = "raised an exception"
            with warned.recording(self._warnings):
                result = call()
            what = f"returned a {type(result).__name__} that cannot be pickled"
            return shipping.pack(result)
        except BaseException as error:
            return blame.failure_of(error, what)

    def _answer_in_mid_call(self, is_waiting: bool) -> None:
        faulthandler.dump_traceback(self._stacks_file)
        self._answer(Failure(Blame.WAITING if is_waiting else Blame.BUSY, ""))

    def _answer(self, outcome: bytes | Failure) -> None:
        answer = shipping.pack(Answer(outcome, self._warnings, self._meter.take()))
        self._warnings.clear()
        messages.send([self._link], Message(messages.ANSWER, payload=answer))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # As the caller reads them, in any locale.
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    folder, *modules, descriptor = sys.argv[1:]
    link = socket.socket(fileno=int(descriptor))
    link.set_inheritable(False)
    messages.require_own_user(link)
    for module in modules:
        importlib.import_module(module)
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    # Never closed, so that a crash at exit is recorded too. After MPI, which sets its own handlers.
    file = os.open(JobFolder(folder).stacks(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(file)
    faulthandler.register(messages.STACK_SIGNAL, file)
    server = _Rank(link, file)
    messages.send([link], Message(messages.READY, (rank, os.getpid())))
    server.serve()


if __name__ == "__main__":
    main()
