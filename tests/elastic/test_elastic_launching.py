"""How elastic jobs are started and end: by `allreduce run --elastic`, and in PyTorch's store."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.commands import ALLREDUCE, assert_refused, run, with_module, without_mpi
from support.elastic import run_elastic, said, write_elastic_script
from support.job import DEADLINE, ENVIRONMENT, TESTS
from support.paths import require_torch
from support.watched import wait_until

from allreduce.launcher.job import WatchedProcess

LOOPBACK = "127.0.0.1"


def test_it_needs_neither_mpi_nor_pytorch_and_leaves_nothing(tmp_path):
    script = """
        if os.environ["LOCAL_RANK"] == "1":
            sys.exit("it fails before it comes")
        with pytest.raises(allreduce.SetupError, match="must be elastic too"):
            allreduce.Pipeline()
        with elastic() as pipe:
            say(pipe.members, pipe.allreduce(np.ones(2), path="mpi"), pipe.commit())
    """
    (temporary := tmp_path / "temporary").mkdir()
    variables = without_mpi(tmp_path) | with_module(tmp_path, "torch", "raise ImportError")
    outcome = run_elastic(tmp_path, 3, script, TMPDIR=str(temporary), **variables)
    assert said(outcome) == ["[0, 2] [2. 2.] True"] * 2
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(
    ("inside", "afterwards", "code"),
    [
        ("if pipe.rank == 0: sys.exit(4)", "", 0),
        ("", "sys.exit(5 * pipe.rank)", 5),
        ("die()", "", 137),
        ("if pipe.rank == 0: os.kill(os.getpid(), signal.SIGSTOP)", "", 0),
    ],
)
def test_the_exit_code_is_that_of_the_survivors(tmp_path, inside, afterwards, code):
    script = f"""
        with elastic() as pipe:
            pipe._comm.monitor.set_timeout(0.5)
            {inside}
            pipe.commit()
        {afterwards}
    """
    outcome = run_elastic(tmp_path, 2, script)
    assert outcome.returncode == code, outcome.stderr
    for pid in re.findall(r"process (\d+) .*was dropped", outcome.stderr):
        assert not WatchedProcess.of(int(pid)).is_alive()


def test_a_rank_that_hangs_after_its_last_commit_is_dropped(tmp_path):
    script = """
        with elastic() as pipe:
            pipe.commit()
            pipe._comm.monitor.set_timeout(0.5)
            if pipe.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
        say("ends")
    """
    outcome = run_elastic(tmp_path, 2, script)
    assert said(outcome) == ["ends"]
    assert "(member 1) was dropped" in outcome.stderr


def test_a_rank_that_leaves_early_does_not_hide_the_failure_of_the_rest(tmp_path):
    script = """
        with elastic() as pipe:
            if pipe.rank == 0:
                sys.exit()
            pipe.commit()
            while Path(f"/proc/{pipe._elastic._membership._registry.member(0).pid}").exists():
                time.sleep(0.01)
            sys.exit(3)
    """
    assert run_elastic(tmp_path, 2, script).returncode == 3


def test_a_founder_that_comes_late_joins_and_is_not_replaced(tmp_path):
    script = """
        if os.environ["LOCAL_RANK"] == "2":
            wait_for_file("begun")
        with elastic(timeout=3) as pipe:
            Path("begun").touch()
            while pipe.size < 3:
                pipe.commit()
            say(pipe.members)
    """
    outcome = run_elastic(tmp_path, 3, script, "--respawn", 1)
    assert said(outcome) == ["[0, 1, 3]"] * 3
    assert "starting another" not in outcome.stderr


def test_founders_of_which_no_majority_is_alike_are_all_refused(tmp_path):
    outcome = run_elastic(tmp_path, 2, "elastic(state=[np.zeros(int(os.environ['LOCAL_RANK']))])")
    assert outcome.returncode == 1
    assert outcome.stderr.count("SetupError: the ranks cannot begin a job: this has float64") == 2


def test_the_child_of_a_rank_is_refused(tmp_path):
    script = """
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        elastic()
    """
    outcome = run_elastic(tmp_path, 2, script)
    assert (outcome.returncode, outcome.stderr.count("cannot take its place")) == (1, 2)


def test_arrays_from_empty_leave_no_keys(tmp_path):
    script = """
        with elastic() as pipe:
            counts = []
            for _ in range(5):
                pipe.empty(4, np.int8)
                pipe.barrier()
                counts.append(len(os.listdir(pipe._elastic._job.name)))
                pipe.barrier()
            say(len(set(counts)))
    """
    assert said(run_elastic(tmp_path, 2, script)) == ["1"] * 2


def test_it_replaces_no_more_ranks_than_it_is_told_to(tmp_path):
    script = """
        with elastic() as pipe:
            if pipe.rank == 1:
                say("member", pipe.members[1])
                Path(f"member {pipe.members[1]}").touch()
                die()
            while pipe.size > 1 or not Path("member 3").exists():
                pipe.commit()
            time.sleep(0.2)  # For the launcher to see that death while the job lasts.
    """
    outcome = run_elastic(tmp_path, 2, script, "--respawn", 2)
    assert said(outcome) == ["member 1", "member 2", "member 3"]
    assert outcome.stderr.count("starting another") == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ending_the_command_ends_the_job(tmp_path, number):
    script = write_elastic_script(
        tmp_path,
        """
        with elastic() as pipe:
            say(os.getpid())
            time.sleep(600)
        """,
    )
    (temporary := tmp_path / "temporary").mkdir()
    command = [*ALLREDUCE, "run", "--elastic", "--respawn", "9", "-n", "2", script, "cpu"]
    variables = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as job:
        ranks = [WatchedProcess.of(int(job.stdout.readline())) for _ in range(2)]
        (folder,) = temporary.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        job.send_signal(number)
        assert job.stdout.read() == b""
    assert wait_until(lambda: not folder.exists(), time.monotonic() + DEADLINE)
    assert not any(rank.is_alive() for rank in ranks)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--respawn", 1], "--respawn needs --elastic"),
        (["--elastic", "--torch"], "--elastic cannot go with --torch"),
        (["--elastic", "--respawn", -1], "--respawn"),
    ],
)
def test_flags_that_do_not_fit_are_refused(capsys, flags, cause):
    assert_refused(capsys, ["run", "-n", 2, *flags, __file__], cause)


def test_torchrun_is_refused(tmp_path):
    script = write_elastic_script(tmp_path, "elastic()")
    outcome = run([sys.executable, script, "cpu"], tmp_path, TORCHELASTIC_RUN_ID="a job")
    assert "SetupError: elastic=True cannot work under torchrun" in outcome.stderr


@contextlib.contextmanager
def ranks_in_a_store(folder, size, text):
    """Yield the processes of ranks that each have a node of their own, and the store's port."""
    pytest.importorskip("torch")
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"WORLD_SIZE": str(size), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
    command = [sys.executable, write_elastic_script(folder, text), "cpu"]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in map(str, range(size)):
            own = os.environ | ENVIRONMENT | job | {"RANK": rank, "ALLREDUCE_NODE_NAME": rank}
            rank = subprocess.Popen(command, cwd=folder, env=own, stdout=subprocess.PIPE, text=True)
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        yield ranks, port


def server_of(port):
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if f"store_server.py\0{LOOPBACK}\0{port}\0".encode() in file.read_bytes():
                return WatchedProcess.of(int(file.parent.name))
    return None


@pytest.mark.slow
def test_the_store_outlives_the_node_of_rank_0_and_ends_with_the_job(tmp_path):
    script = """
        import allreduce.elastic.membership
        allreduce.elastic.membership.SILENCE_SECONDS = 1
        with elastic(timeout=600) as pipe:
            assert pipe.allreduce(1) == 2 and pipe.commit()
            if pipe.rank == 0:
                die()
            pipe.allreduce(1)
            say(pipe.commit(), pipe.members, pipe.commit())
    """
    with ranks_in_a_store(tmp_path, 2, script) as ((_, survivor), port):
        assert survivor.communicate(timeout=DEADLINE)[0] == "False [1] True\n"
        assert survivor.returncode == 0
    assert wait_until(lambda: not server_of(port), time.monotonic() + DEADLINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "is gone"), (signal.SIGSTOP, "did not answer within")]
)
def test_without_its_store_a_job_goes_on_until_it_must_regroup(tmp_path, number, cause):
    script = f"""
        with elastic() as pipe:
            pipe._elastic._job.store._requests._timeout = 1
            say("ready")
            wait_for_file("lost")
            assert pipe.allreduce(1) == 1 and pipe.commit()
            pipe._comm.monitor.fail_because("lost a peer")
            with pytest.raises(allreduce.PeerLostError, match="the store at .* {cause}"):
                pipe.commit()
    """
    with ranks_in_a_store(tmp_path, 1, script) as ((rank,), port):
        assert rank.stdout.readline() == "ready\n"
        server = server_of(port)
        try:
            server.send_signal(number)
            (tmp_path / "lost").touch()
            assert rank.wait(DEADLINE) == 0
        finally:
            server.send_signal(signal.SIGKILL)


@pytest.mark.slow
def test_a_store_in_the_process_of_rank_0_is_warned_of(tmp_path):
    script = """
        import logging, torch.distributed as dist

        logging.basicConfig(stream=sys.stdout)
        dist.init_process_group("gloo")
        elastic().close()
    """
    with ranks_in_a_store(tmp_path, 1, script) as ((rank,), _):
        assert "cannot outlive that rank" in rank.communicate(timeout=DEADLINE)[0]


@pytest.mark.slow
def test_the_example_trains_through_a_kill_and_a_join(tmp_path, device):
    require_torch(device)
    # It goes on until the replacement has joined, however long that takes to start.
    text = (TESTS.parent / "launch" / "train_elastic.py").read_text()
    loop = "while step < flags.steps:\n"
    kill = "            if step == 20 and member == 0: os.kill(os.getpid(), 9)\n"
    assert loop in text
    text = text.replace(loop, f"while step < 500 or 2 not in pipe.members or step % 100:\n{kill}")
    (script := tmp_path / "train.py").write_text(text)
    command = [*ALLREDUCE, "run", "--elastic", "--respawn", 1, "-n", 2, script]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = "\n".join(said(run(command, tmp_path, **hidden)))
    first, second = re.findall(r"member [12] ends (at step \d+ with state \w+)", output)
    assert first == second
    assert float(re.search(r"step   500  loss (\S+)", output)[1]) < 0.5
