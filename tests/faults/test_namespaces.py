"""Ranks in containers of their own: real namespaces of every kind, and ranks that drop root."""

import os
import re
import subprocess
import sys

import pytest
from support.commands import ALLREDUCE, run, write_script
from support.faults import NOTICE_SECONDS
from support.marks import slow_except

NOBODY = 65534

# Its arguments are a device, and a statement that sets the rank apart once MPI has started.
SUMS = """
    import ctypes, os, socket, sys, time
    import numpy as np
    from mpi4py import MPI
    import allreduce

    rank, (device, setting_apart) = MPI.COMM_WORLD.rank, sys.argv[1:]
    count = 300_000  # Enough for MPI to try to read it out of the sender's memory.
    xp = np if device == "cpu" else __import__("cupy")

    def sum_on_every_path():
        with allreduce.Pipeline(device="cpu" if device == "cpu" else 0, timeout=60) as pipe:
            for path in ("auto", "mpi"):
                for x in (xp.empty(count, "float32"), pipe.empty(count, "float32")):
                    x[:] = xp.asarray(np.arange(count) + rank, "float32")
                    pipe.allreduce(x, path=path)
                    pipe.synchronize()
                    assert x.tolist() == list(range(1, 2 * count, 2))
            time.sleep(0.25)  # A watchdog that took its peer for dead would say so by now.
            pipe.barrier()
            choice = pipe.explain(x)
            return choice.reason if choice.path == "hierarchical" else choice.transport

    if "setuid" in setting_apart:  # Load all, while the files can still be read.
        sum_on_every_path()
    exec(setting_apart)
    transport = sum_on_every_path()
    if rank == 0:
        print(f"<{transport}>")
"""

DEATH = """
    import os, time
    import numpy as np
    import allreduce

    pipe = allreduce.Pipeline(device="cpu", timeout=60)
    pipe.barrier()
    if pipe.rank == 1:
        os._exit(0)
    start = time.monotonic()
    try:
        pipe.allreduce(np.ones(8), path="mpi")
    except allreduce.PeerLostError as error:
        print(f"<{error.ranks} {time.monotonic() - start}>", flush=True)
"""

USER = ["--user", "--map-current-user"]
PIDS = ["--pid", "--fork", "--mount-proc"]
NEW_NETWORK = "assert ctypes.CDLL(None).unshare(0x40000000) == 0"
HIDE_PROCESSES = (
    "libc = ctypes.CDLL(None); assert libc.unshare(0x20000) == 0;"
    "assert libc.mount(None, b'/', None, 0x44000, None) == 0;"
    "assert libc.mount(b'proc', b'/proc', b'proc', 0, b'hidepid=2') == 0;"
    f"os.setgid({NOBODY}); os.setuid({NOBODY})"
)
# Open MPI 4's own shared memory crashes if its ranks all have the same process id.
NO_VADER = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
TWO_NODES = "the job spans 2 nodes"

# The flags of `unshare`, what a rank then does itself, and whether the ranks can share memory.
CONTAINERS = {
    "user": (USER, "", True),
    "root of a user namespace": (["--user", "--map-root-user"], "", True),
    "pid": (PIDS, "", True),
    "pid, with the host's /proc": (["--pid", "--fork"], "", True),
    "time": (["--time", "--fork", "--boottime", "1000"], "", True),
    "host name": (["--uts"], "socket.sethostname(f'box{rank}')", True),
    "all but the network": (["--user", "--map-root-user", "--uts", "--cgroup", *PIDS], "", True),
    "ipc": ([], "assert ctypes.CDLL(None).unshare(0x8000000) == 0", True),
    "network": ([], NEW_NETWORK, False),
    "dropped root": ([], f"os.setuid({NOBODY})", True),
    "dropped root, with a /proc that hides": ([], HIDE_PROCESSES, True),
    "a user for each rank": ([], f"os.setuid({NOBODY} - rank)", False),
}


def run_in(container, folder, *command):
    """Run a command on two ranks, each in a container of this kind."""
    flags, setting_apart, _ = CONTAINERS[container]
    if setting_apart and os.geteuid() != 0:
        pytest.skip("only root can do this")
    if subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode:
        pytest.skip(f"this machine does not allow `unshare {' '.join(flags)}`")
    entry = write_script(folder, "import os, sys; os.execvp('unshare', sys.argv)", "enter.py")
    launcher = [*ALLREDUCE, "run", "-n", 2, "--no-mps", entry]
    return run([*launcher, *flags, *command], folder, **(NO_VADER if "--pid" in flags else {}))


def transport_of_sums(container, folder, device):
    script, setting_apart = write_script(folder, SUMS), CONTAINERS[container][1]
    outcome = run_in(container, folder, sys.executable, script, device, setting_apart)
    assert outcome.returncode == 0, outcome.stderr
    return re.search("<(.*)>", outcome.stdout)[1]  # An MPI may grumble there too.


@pytest.mark.parametrize("container", slow_except(CONTAINERS, "all but the network", "network"))
def test_ranks_share_memory_wherever_they_can_pass_it(tmp_path, container):
    can_share = CONTAINERS[container][2]
    assert transport_of_sums(container, tmp_path, "cpu") == ("shared" if can_share else TWO_NODES)


@pytest.mark.gpu
@pytest.mark.parametrize("container", ["user", "all but the network"])
def test_ranks_in_containers_share_gpu_memory(tmp_path, container):
    assert transport_of_sums(container, tmp_path, "gpu") == "peer"


def test_a_death_is_noticed_from_another_pid_namespace(tmp_path):
    linger = ["sh", "-c", '"$@" && sleep 3', "sh"]  # Or the launcher would end the job at once.
    outcome = run_in("pid", tmp_path, *linger, sys.executable, write_script(tmp_path, DEATH))
    culprits, seconds = re.search("<(.*) (.*)>", outcome.stdout).groups()
    assert culprits == "[1]"
    assert float(seconds) < NOTICE_SECONDS


@pytest.mark.slow
def test_the_pytorch_backend_joins_through_shared_memory_too(tmp_path, with_torch):
    script = """
        import torch, torch.distributed as dist
        import allreduce.torch

        dist.init_process_group("allreduce", pg_options={"device": "cpu"})
        dist.all_reduce(total := torch.ones(100_000))
        print(f"<{total.unique().tolist()} {allreduce.torch.pipeline().explain(total).transport}>")
        dist.destroy_process_group()
    """
    outcome = run_in("user", tmp_path, sys.executable, write_script(tmp_path, script))
    assert outcome.stdout.count("<[2.0] shared>") == 2, outcome.stderr
