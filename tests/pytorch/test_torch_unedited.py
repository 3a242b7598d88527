"""`allreduce run --torch` and ALLREDUCE_TORCH, with scripts that know nothing of us."""

import json
import os
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support.commands import (
    ALLREDUCE,
    TORCHRUN,
    assert_fails,
    printed,
    run,
    with_module,
    without_mpi,
    write_script,
)

from allreduce.launcher.mpirun import find_launcher

pytestmark = pytest.mark.usefixtures("with_torch", "no_gpu")

RUN = [*ALLREDUCE, "run", "--torch", "--no-mps", "-n"]
SERVING = "allreduce: serving torch.distributed in place of gloo, on 2 ranks"
IGNORED = "allreduce: ALLREDUCE_TORCH is ignored, and PyTorch's own backends will run: "

# A script's `report` writes down what its group is, and what else it is given.
REPORT = """
    import json, os, pathlib, socket, sys

    def variables():
        words = "RANK", "SIZE", "MASTER", "OMP_", "TORCH"
        return {name: os.environ[name] for name in os.environ if any(map(name.count, words))}

    def report(**more):
        import torch, torch.distributed as dist

        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        with socket.socket() as probe:
            is_served = not probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"])))
        pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps({
            "group": [dist.get_backend(), type(dist.group.WORLD).__name__, total.item()],
            "variables": variables(),
            "is_served": is_served,
            **more,
        }))
        dist.barrier()
        dist.destroy_process_group()
"""
PLAIN = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    report()
"""


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def script_of(folder, body):
    return write_script(folder, textwrap.dedent(REPORT) + textwrap.dedent(body))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def our_lines(outcome):
    return [line for line in outcome.stderr.splitlines() if line.startswith("allreduce")]


def reports_of_our_job(folder, *outcomes):
    """Check that two ranks summed through our backend, which said so once."""
    for outcome in outcomes:
        assert outcome.returncode == 0, outcome.stderr
    assert [line for outcome in outcomes for line in our_lines(outcome)] == [SERVING]
    reports = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert [report["group"] for report in reports] == [["gloo", "PipelineGroup", 3]] * 2
    return reports


def usual_variables(rank):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
    }


def test_a_module_sees_a_job_of_torchruns_that_serves_no_store(tmp_path):
    body = """
        at_start, loaded = variables(), sorted({"numpy", "torch"} & set(sys.modules))
        import subprocess, torch, torch.distributed as dist, allreduce

        dist.init_process_group("gloo")
        assert dist.is_torchelastic_launched()
        assert sys.stdout.write_through
        assert sum(torch.utils.data.DataLoader(range(5), num_workers=1)) == 10
        code = "import allreduce; print(allreduce.Pipeline().size)"
        child = subprocess.run([sys.executable, "-c", code], capture_output=True)
        with allreduce.Pipeline() as pipe:
            sizes = [pipe.size, int(child.stdout)]
        report(at_start=at_start, loaded=loaded, sizes=sizes, arguments=sys.argv[1:])
    """
    script_of(tmp_path, body)
    command = ["env", "-u", "OMP_NUM_THREADS", *RUN, 2, "-m", "script", "--lr", "two words"]
    outcome = run(command, tmp_path, WORLD_SIZE="8")
    for rank, report in enumerate(reports_of_our_job(tmp_path, outcome)):
        more = {"ROLE_RANK": str(rank), "ROLE_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        assert report["at_start"].items() >= (usual_variables(rank) | more).items()
        assert (report["loaded"], report["is_served"]) == ([], False)
        assert (report["sizes"], report["arguments"]) == ([2, 1], ["--lr", "two words"])


@pytest.mark.slow
def test_the_address_serves_a_script_that_names_it_even_without_autoload(tmp_path):
    body = """
        import torch.distributed as dist
        address = "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", address, rank=rank, world_size=size)
        report()
    """
    given = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "2"}
    outcome = run([*RUN, 2, script_of(tmp_path, body)], tmp_path, **given)
    for report in reports_of_our_job(tmp_path, outcome):
        assert report["is_served"]
        assert report["variables"].items() >= given.items()


@pytest.mark.slow
def test_a_script_may_spawn_its_own_ranks(tmp_path):
    body = """
        import torch, torch.distributed as dist

        def main(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            report()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    reports_of_our_job(tmp_path, run([*RUN, 1, script_of(tmp_path, body)], tmp_path))


def test_the_variable_under_torchrun_needs_no_mpi(tmp_path):
    command = [*TORCHRUN, script_of(tmp_path, PLAIN)]
    outcome = run(command, tmp_path, ALLREDUCE_TORCH="1", **without_mpi(tmp_path))
    reports_of_our_job(tmp_path, outcome)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("accelerate"), reason="there is no accelerate")
def test_the_variable_under_accelerate_launch(tmp_path):
    body = """
        import accelerate
        accelerate.Accelerator(cpu=True)
        report()
    """
    # Only with --multi_gpu does it start several processes without MPI.
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    command += ["--num_processes=2", f"--main_process_port={free_port()}"]
    variables = {"ALLREDUCE_TORCH": "1", "HF_HOME": str(tmp_path)}
    reports_of_our_job(tmp_path, run([*command, script_of(tmp_path, body)], tmp_path, **variables))


@pytest.mark.slow
def test_the_variable_under_mpirun(tmp_path):
    launcher = find_launcher()
    command = [*launcher.command(2), sys.executable, script_of(tmp_path, PLAIN)]
    variables = {"allreduce_torch": "Yes", "MASTER_PORT": free_port(), **launcher.environment()}
    for rank, report in enumerate(
        reports_of_our_job(tmp_path, run(command, tmp_path, **variables))
    ):
        assert report["variables"].items() >= usual_variables(rank).items()
        assert not report["is_served"]


@pytest.mark.slow
def test_the_variable_under_srun_needs_no_mpi(tmp_path):
    command = [sys.executable, script_of(tmp_path, PLAIN)]
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    step |= {"SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": str(os.getpid()), **without_mpi(tmp_path)}

    def run_task(rank):
        task = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        return run(command, tmp_path, ALLREDUCE_TORCH="1", **step, **task)

    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(run_task, "01"))
    for rank, report in enumerate(reports_of_our_job(tmp_path, *outcomes)):
        assert report["variables"].items() >= usual_variables(rank).items()


def group_after(imports, folder, **variables):
    """Return the class of a lone program's Gloo group, if we are loaded, and our lines."""
    code = f"""if True:
        import sys, {imports}, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(type(dist.group.WORLD).__name__, "allreduce" in sys.modules)
    """
    outcome = run([sys.executable, "-c", code], folder, **variables)
    assert outcome.returncode == 0, outcome.stderr
    return printed(outcome).split(), our_lines(outcome)


def test_without_the_variable_nothing_changes(tmp_path):
    assert group_after("torch", tmp_path) == (["ProcessGroup", "False"], [])


def test_our_own_import_may_be_the_one_that_loads_pytorch(tmp_path):
    group, lines = group_after("allreduce.torch", tmp_path, ALLREDUCE_TORCH="1")
    assert (group, lines) == (["PipelineGroup", "True"], [SERVING.replace("2 ranks", "1 rank")])


def test_a_bad_value_gets_one_line(tmp_path):
    group, (line,) = group_after("torch", tmp_path, ALLREDUCE_TORCH="nccl")
    assert group == ["ProcessGroup", "False"]
    assert line.startswith(f"{IGNORED}it must be one of 1, true")
    assert line.endswith("not 'nccl'")


# Each is a sitecustomize.py that makes the installed PyTorch into another.
OLD_VERSION = """
    import importlib.util, pathlib, runpy, sys, types
    file = pathlib.Path(importlib.util.find_spec("torch").origin).with_name("version.py")
    version = sys.modules["torch.version"] = types.ModuleType("torch.version")
    vars(version).update(runpy.run_path(str(file), run_name="torch.version"), __version__="2.8.0")

    class Finder:
        def find_spec(name, *_):
            if name.startswith("torch."):
                sys.modules["torch"].version = version

    sys.meta_path.insert(0, Finder)
"""
NO_DISTRIBUTED = """
    import sys

    class Finder:
        def find_spec(name, *_):
            if name == "torch.distributed":
                native = sys.modules["torch._C"]
                del native._c10d_init, native._rpc_init, native._dist_autograd_init

    sys.meta_path.insert(0, Finder)
"""
TOO_OLD = "allreduce.torch needs PyTorch 2.9.1 or later, but 2.8.0 is installed"


@pytest.mark.parametrize(
    ("change", "cause"),
    [(OLD_VERSION, TOO_OLD), (NO_DISTRIBUTED, "torch.distributed")],
    ids=["old", "no distributed"],
)
def test_a_pytorch_that_we_cannot_serve_still_imports(tmp_path, change, cause):
    code = """if True:
        import os, torch
        print(torch.ones(2).sum().item(), os.environ["ALLREDUCE_TORCH"], os.getenv("RANK"))
    """
    variables = {"ALLREDUCE_TORCH": "1", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    variables |= with_module(tmp_path, "sitecustomize", change)
    outcome = run([sys.executable, "-c", code], tmp_path, **variables)
    assert (outcome.returncode, outcome.stdout) == (0, "2.0 0 None\n"), outcome.stderr
    (line,) = outcome.stderr.splitlines()
    assert line.startswith(IGNORED)
    assert cause in line


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        ("__version__ = '2.8.0'", TOO_OLD),
        ("raise OSError('libtorch.so is missing')", "OSError: libtorch.so is missing"),
        ("import os; os._exit(9)", "importing PyTorch ended with code 9"),
    ],
    ids=["old", "broken", "crashing"],
)
def test_the_flag_starts_no_job_on_a_pytorch_that_we_cannot_serve(tmp_path, torch, cause):
    script = write_script(tmp_path, "print('started')")
    outcome = run([*RUN, 2, script], tmp_path, **with_module(tmp_path, "torch", torch))
    assert_fails(outcome, 1, f"--torch cannot run: {cause}")


def test_what_a_group_keeps_of_its_request(tmp_path):
    body = """
        import datetime, torch, torch.distributed as dist

        def described(group):
            timeout = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
            names = dist.get_backend(group), dist.get_backend_config(group), group.name()
            return type(group).__name__, *names, timeout

        dist.init_process_group("gloo", pg_options=dist.ProcessGroupGloo._Options())
        dist.monitored_barrier()
        groups = [
            dist.new_group(timeout=datetime.timedelta(seconds=50)),
            dist.new_group(backend="nccl"),
            dist.new_group(backend="cpu:gloo,cuda:nccl"),
            dist.new_group(backend="allreduce"),
        ]
        report(groups=list(map(described, groups)))
    """
    command = [*RUN, "2", script_of(tmp_path, body)]
    outcome = run(command, tmp_path, ALLREDUCE_TIMEOUT="70")
    assert reports_of_our_job(tmp_path, outcome)[0]["groups"] == [
        ["PipelineGroup", "gloo", "cpu:gloo,cuda:gloo", "gloo", 50],
        ["PipelineGroup", "nccl", "cuda:nccl", "nccl", 70],
        ["PipelineGroup", "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "nccl", 70],
        ["PipelineGroup", "allreduce", "cpu:allreduce,cuda:allreduce", "allreduce", 70],
    ]


def test_the_benchmark_refuses_a_baseline_that_has_been_replaced(tmp_path):
    command = [*ALLREDUCE, "bench", "torch", "-n", "2", "--vs", "gloo", "-e", "1K"]
    outcome = run(command, tmp_path, ALLREDUCE_TORCH="1")
    assert outcome.returncode != 0
    assert "--vs gloo cannot run: ALLREDUCE_TORCH has replaced" in outcome.stderr


def test_a_script_finds_itself_from_another_directory(tmp_path):
    script = write_script(tmp_path, "import os; os.chdir('/'); print(os.path.abspath(__file__))")
    outcome = run([*RUN, 1, script.name], tmp_path)
    assert (outcome.returncode, outcome.stdout) == (0, f"{script}\n")
