"""A script that stands between the MPI launcher and one rank, for as long as the job lasts.

A launcher that sees a rank die kills all the others, which hides who died and of what. The keeper
reports the death instead, and stays. It also ends a rank that hangs, even if the caller was killed.
It imports nothing of the package, so that it starts at once and stays small.
"""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path


def main() -> None:
    address, lock_file, output_file, exit_notice, *command = sys.argv[1:]
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # So that the group holds only this rank and what it starts.
    with (
        Path(lock_file).open("rb") as lock,
        Path(output_file).open("ab") as output,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link,
    ):
        link.connect(address)
        link.set_inheritable(True)
        # Descriptors stay open, because MPI reaches its launcher through one.
        rank = subprocess.Popen(
            [*command, str(link.fileno())], stdout=output, stderr=output, close_fds=False
        )
        reporter = threading.Thread(target=_report_exit, args=(rank, link, exit_notice))
        reporter.start()
        fcntl.flock(lock, fcntl.LOCK_SH)  # Granted once the caller ends the job, or dies.
        rank.kill()
        reporter.join()
        for name in lock.read().splitlines():  # MPI's files, which a killed rank leaves.
            Path(os.fsdecode(name)).unlink(missing_ok=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    sys.exit(rank.returncode != 0)


def _report_exit(rank: subprocess.Popen[bytes], link: socket.socket, notice: str) -> None:
    status = rank.wait()
    with contextlib.suppress(ConnectionError):  # The caller has gone, and needs no report.
        link.send(f"{notice} {status}".encode())


if __name__ == "__main__":
    main()
