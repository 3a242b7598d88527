"""The example, and scripts of a user's, under torchrun, under mpirun, and alone."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.commands import ALLREDUCE, TORCHRUN, printed, run, without_mpi, write_script
from support.job import DEADLINE, ENVIRONMENT, TESTS
from support.paths import require_torch

EXAMPLE = [TESTS.parent / "launch" / "train_ddp.py", "--steps", 60, "--every", 10, "--batch", 4]


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)}


def child_with_rank(parent, rank):
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_child = f"\nPPid:\t{parent}\n" in (process / "status").read_text()
            if is_child and f"\0RANK={rank}\0" in "\0" + (process / "environ").read_text():
                return int(process.name)
        except (FileNotFoundError, ProcessLookupError):  # It has just ended.
            continue
    raise LookupError(f"process {parent} has no child of rank {rank}")


def run_and_kill_rank_1(command, folder, variables):
    lines = []
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as torchrun:
        deadline = threading.Timer(DEADLINE, torchrun.terminate)
        deadline.start()
        for line in torchrun.stdout:
            lines.append(line)
            if 10 in losses_in(line):
                os.kill(child_with_rank(torchrun.pid, 1), signal.SIGKILL)
        deadline.cancel()
    return torchrun.returncode, "".join(lines)


@pytest.mark.slow
def test_the_example_learns_under_mpirun_and_resumes_under_torchrun(tmp_path, device):
    require_torch(device)
    variables = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [*ALLREDUCE, "run", "-n", 2, "--no-mps", *EXAMPLE, "--checkpoint", "whole.pt"]
    whole = run(command, tmp_path, **variables)
    assert whole.returncode == 0, whole.stderr
    assert f"2 ranks on {'cpu' if device == 'cpu' else 'cuda'}" in whole.stdout
    losses = losses_in(whole.stdout)
    assert losses[1] > 5
    assert losses[40] < 3.2

    compressed = run([*command[:-1], "q4.pt", "--wire", "q4"], tmp_path, **variables)
    assert compressed.returncode == 0, compressed.stderr
    assert 0 < abs(losses_in(compressed.stdout)[60] / losses[60] - 1) < 0.02

    command = [*TORCHRUN, "--max-restarts", 1, "--monitor-interval", 0.5, *EXAMPLE]
    code, output = run_and_kill_rank_1(command, tmp_path, variables | without_mpi(tmp_path))
    assert code == 0, output
    assert "PeerLostError: rank 1 died" in output
    assert re.search(r"resuming from train_ddp.pt, after step [1-5]0 of 60", output)
    assert losses_in(output) == pytest.approx(losses, abs=0 if device == "cpu" else 2e-3)


def test_a_script_alone_is_a_world_of_one_and_an_unseen_fault_fails_it(tmp_path):
    require_torch("cpu")
    text = """
        import torch, torch.distributed as dist, allreduce.torch
        from allreduce.comm.communicator import Communicator

        dist.init_process_group("allreduce", pg_options={"device": "cpu"})
        tensor = torch.ones(2)
        dist.all_reduce(tensor)
        print(dist.get_world_size(), tensor.tolist())
        Communicator.of(allreduce.torch.pipeline()).monitor.fail_because("had a fault")
    """
    outcome = run([sys.executable, write_script(tmp_path, text)], tmp_path, **without_mpi(tmp_path))
    assert (printed(outcome), outcome.returncode) == ("1 [1.0, 1.0]\n", 1), outcome.stderr
    assert "rank 0 had a fault" in outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_a_forked_rank_that_ends_first_has_left_and_not_died(tmp_path):
    require_torch("cpu")
    text = """
        import torch, torch.distributed as dist, allreduce.torch

        def main(rank):
            dist.init_process_group(
                "allreduce", f"file://{__file__}.store", world_size=2, rank=rank,
                pg_options={"device": "cpu"},
            )
            if rank == 0:
                try:
                    dist.recv(torch.ones(1), 1)
                except allreduce.PeerLostError as error:
                    print(error, flush=True)

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    outcome = run([sys.executable, write_script(tmp_path, text)], tmp_path, **without_mpi(tmp_path))
    assert outcome.returncode == 0, outcome.stderr
    assert "rank 1 left before a send or a receive\n  rank 1: exited" in outcome.stdout
