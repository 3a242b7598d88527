"""The program of a test job's rank: runs the functions that it is sent, until told to quit."""

import faulthandler
import io
import os
import socket
import sys
import traceback

from allreduce.errors import PeerLostError, PeerTimeoutError
from allreduce.testing import job, messages, shipping
from allreduce.testing.messages import JobFolder, Message


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # As the caller reads them, in any locale.
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    files = JobFolder(sys.argv[1])
    link = socket.socket(fileno=int(sys.argv[2]))
    link.set_inheritable(False)
    messages.require_own_user(link)
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    # Never closed, so that a crash at exit is recorded too. After MPI, which sets its own handlers.
    stacks = os.open(files.stacks(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(stacks)
    faulthandler.register(messages.STACK_SIGNAL, stacks)
    messages.send([link], Message(messages.READY, (rank, os.getpid())))
    while (request := messages.receive(link)).kind == messages.CALL:
        messages.send([link], _answer(request.payload))


def _answer(call: bytes) -> Message:
    what = "could not load the function or its arguments"
    try:
        function = shipping.unpack_call(call)
        what = "raised an exception"
        result = function()
        what = f"returned a {type(result).__name__} that cannot be pickled"
        return Message(messages.RETURNED, payload=shipping.pack_result(result))
    except BaseException as error:
        is_by_peer = isinstance(error, PeerLostError | PeerTimeoutError)
        text = f"{what}\n{_format_from_function(error)}".encode(errors="backslashreplace")
        return Message(messages.FAILED_BY_PEER if is_by_peer else messages.FAILED, payload=text)


def _format_from_function(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, job.__file__):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


if __name__ == "__main__":
    main()
