"""A rank of a test job: runs the functions that it is sent."""

import contextlib
import os
import signal
import sys
import traceback
from multiprocessing import connection


def outlive_rank():
    """Go on in a child. The launcher sees only the parent, so a killed rank ends no job."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == -signal.SIGKILL:
            signal.pause()
        os._exit(status)


def main():
    if os.environ.get("OUTLIVE_RANKS"):
        outlive_rank()
    from mpi4py import MPI

    with connection.Client(sys.argv[1]) as link, contextlib.suppress(EOFError, ConnectionError):
        link.send((MPI.COMM_WORLD.rank, os.getpid()))
        while True:
            function, arguments, keywords = link.recv()
            try:
                answer = (function(*arguments, **keywords), None)
            except BaseException:
                answer = (None, traceback.format_exc())
            link.send(answer)


if __name__ == "__main__":
    main()
