"""`allreduce bench`, and how the benchmarks' commands fit together."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from support.commands import ALLREDUCE, assert_refused, figures, run, write_script
from support.marks import slow_except
from support.paths import NO_NCCL

from allreduce import LocalPipeline, SetupError
from allreduce.backends.nccl_link import NcclSetupError
from allreduce.bench import ranks
from allreduce.bench.baselines import pcie_floor_seconds
from allreduce.bench.context import BenchContext
from allreduce.bootstrap.topology import Member, Topology
from allreduce.cli import flags, main
from allreduce.comm.samples import Timing, race
from allreduce.launcher.mpirun import find_launcher

SHORT = ["-b", "1K", "-e", "64KiB", "-f", "8", "--iters", "2"]


def test_table_and_json(tmp_path, device):
    baseline = ["--vs", "mpi"] if device == "cpu" else ["--vs", "copy", "-G", "2", "--empty"]
    command = ["bench", "-n", 3, *SHORT, "-d", "f32,int", "--device", device, *baseline]
    outcome = run([*ALLREDUCE, *command, "--json", "out.json"], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert "\x1b" not in outcome.stdout + outcome.stderr
    assert ("CPU" if device == "cpu" else "blocks a rank") in outcome.stdout.splitlines()[0]
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["version"], stored["ranks"]) == (1, 3)
    assert [row["size"] for row in stored["rows"]] == [1024, 8192, 65536] * 2
    for printed, row in zip(figures(outcome.stdout), stored["rows"], strict=True):
        size, count, dtype, op, time, _, _, wrong, path, _, ratio, *spreads = printed
        assert (int(size), int(count), dtype) == (row["size"], row["size"] // 4, row["dtype"])
        assert (op, wrong, path) == ("sum", "0", row["path"])
        assert float(time) == pytest.approx(row["time_us"], abs=0.01)
        assert float(ratio) == pytest.approx(row["peer_time_us"] / row["time_us"], abs=0.01)
        percents = [100 * row["spread"], 100 * row["peer_spread"]]
        assert list(map(float, spreads)) == pytest.approx(percents, abs=0.06)
        assert row["busbw"] == pytest.approx(row["size"] / row["time_us"] / 1e3 * 4 / 3)


def under_mpirun(folder, *arguments):
    launcher = find_launcher()
    command = [*launcher.command(2), sys.executable, *arguments, *SHORT, "--device", "cpu"]
    return run(command, folder, **launcher.environment())


def test_under_the_users_own_mpirun(tmp_path):
    arguments = ("-d", "half,i8", "-o", "all", "--path", "ring", "--json")
    rows = json.loads(under_mpirun(tmp_path, "-m", "allreduce", "bench", *arguments).stdout)["rows"]
    assert len(rows) == 3 * 15
    assert {(row["path"], row["wrong"]) for row in rows} == {("ring", 0)}


def test_a_wrong_element_on_any_rank_fails_the_run(tmp_path):
    script = """
        import sys
        from allreduce import Pipeline
        from allreduce.cli import main

        right = Pipeline.allreduce

        def wrong(pipe, array, *arguments, **keywords):
            right(pipe, array, *arguments, **keywords)
            if pipe.rank == 1 and array.size == 2048:
                array[-1] += 1
            return array

        Pipeline.allreduce = wrong
        sys.exit(main(["bench", *sys.argv[1:]]))
    """
    outcome = under_mpirun(tmp_path, write_script(tmp_path, script))
    assert outcome.returncode == 1
    assert [row[7] for row in figures(outcome.stdout)] == ["0", "1", "0"]
    assert "FAILED" in outcome.stdout


def locally(capsys, *arguments, code=0):
    """Return the heading and the rows."""
    assert main(["bench", "--local", *SHORT, "-w", "1", *arguments]) == code
    output = capsys.readouterr().out
    return output.partition("#       size")[0], figures(output)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("-n 3 --vs copy --empty -b 0 -f 200", "in one process"),
        ("--many 3 --vs calls --path mpi", "allreduce_many of 3 arrays"),
        ("-n 3 --wire bf16 -o avg --vs exact", "wire bf16"),
        ("-n 5 --wire q8_0 -d bf16 -o sum,avg --path ring -b 64K", "wire q8_0"),
        ("-n 3 --wire q4 -d f32,f16 -o sum,avg -b 256K -e 256K", "wire q4"),
    ],
)
def test_in_one_process(capsys, device, arguments, told):
    heading, rows = locally(capsys, "--device", device, *arguments.split())
    assert told in heading
    assert {row[7] for row in rows} == {"0"}


@pytest.mark.parametrize(("wire", "error"), [("bf16", 4), ("q8_0", 4), ("q4", 200)])
@pytest.mark.parametrize("factor", [1, float("nan")])
def test_a_lossy_wire_is_still_verified(capsys, monkeypatch, device, wire, error, factor):
    right = LocalPipeline.allreduce_many

    def wrong(pipe, lists, *arguments, **keywords):
        right(pipe, lists, *arguments, **keywords)
        lists[1][1][-1:] += error * factor

    monkeypatch.setattr(LocalPipeline, "allreduce_many", wrong)
    arguments = ("--device", device, "--wire", wire, "--many", "2", "-e", "1K")
    _, (row,) = locally(capsys, *arguments, code=1)
    assert row[7] == "1"


def test_without_mpi_the_ranks_run_in_one_process(capsys, monkeypatch):
    monkeypatch.setattr(ranks, "find_library", lambda: None)
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    assert main(["bench", "-e", "8", "--iters", "1", "--device", "cpu"]) == 0
    assert "# no MPI is installed" in capsys.readouterr().out
    assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == "32"
    assert_refused(capsys, ["bench", "--vs", "mpi"], "no MPI library")


def test_the_environment_gives_the_defaults(capsys, monkeypatch):
    monkeypatch.setenv("ALLREDUCE_PATH", "ring")
    monkeypatch.setenv("ALLREDUCE_TRANSPORT", "shared")
    heading, (row,) = locally(capsys, "-e", "1K")
    assert "path ring, transport shared" in heading
    assert row[8] == "ring"
    assert locally(capsys, "-e", "1K", "--path", "oneshot")[1][0][8] == "oneshot"
    monkeypatch.setenv("ALLREDUCE_TRANSPORT", "pigeon")
    assert_refused(capsys, ["bench"], "ALLREDUCE_TRANSPORT must be")


@pytest.mark.parametrize(("gpus", "sizes"), [("aaaa", 6), ("aabb", 3), ("abcd", 1.5)])
def test_the_pcie_floor_counts_the_ranks_on_a_link(gpus, sizes):
    topology = Topology(tuple(Member("node", gpu) for gpu in gpus))
    assert pcie_floor_seconds(1000, topology, 10.0) == sizes * 100


PINNED = "-n 2 --transport pinned -b 64K -e 16M -f 256 -G 1 --vs pcie"


@pytest.mark.gpu
def test_the_pcie_floor_in_one_process(capsys, monkeypatch):
    monkeypatch.setenv("ALLREDUCE_COPY_ENGINES", "1")
    heading, rows = locally(capsys, *PINNED.split())
    assert "transport pinned" in heading
    assert "GB/s each way at once" in heading
    assert [row[8] for row in rows] == ["oneshot", "twoshot+ce"]


@pytest.mark.gpu
def test_the_pcie_floor_in_a_job(tmp_path):
    outcome = run([*ALLREDUCE, "bench", *PINNED.split(), "--iters", 2], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert [row[8] for row in figures(outcome.stdout)] == ["oneshot", "twoshot"]


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", ["copy", "nccl"])
@pytest.mark.parametrize("launches", [0, 2])
def test_baselines_in_one_process(tmp_path, baseline, launches):
    arguments = ["--local", "-n", 2, *SHORT, "--many", 2, "-G", launches, "--vs", baseline]
    outcome = run([*ALLREDUCE, "bench", *arguments], tmp_path)
    if "--vs nccl cannot run" in outcome.stderr:
        pytest.skip(f"{NO_NCCL}: {outcome.stderr}")
    assert outcome.returncode == 0, outcome.stderr
    assert [len(row) for row in figures(outcome.stdout)] == [13] * 3


def test_progress_shows_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run(
        [*ALLREDUCE, "bench", "-n", "2", *SHORT, "--device", "cpu"],
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm"},
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
        timeout=60,
        check=True,
    )
    shown = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"measuring" in shown


@pytest.mark.parametrize("text", ["1M", "1MiB", "1m", "1048576", "1024k", "1 MB", "1048576B"])
def test_spellings_of_a_size(text):
    assert flags.size(text) == 1 << 20


def test_spellings_of_a_type():
    assert flags.dtypes("half,float16,F16") == ["float16"]
    assert flags.dtypes("float, bf16") == ["float32", "bfloat16"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-b", "lots"], "'lots' is not a size"),
        (["-b", "99999999999G"], "more than any machine"),
        (["-b", "0.3K"], "not a size"),
        (["-b", "2M", "-e", "1M"], "larger than -e"),
        (["-f", "1"], "from 2 up"),
        (["-d", "fp8"], "unknown type 'fp8'"),
        (["-o", "mean"], "unknown op 'mean'"),
        (["-o", "xor"], "-o xor needs an integer or bool type, not float32"),
        (["-d", "c64", "-o", "min"], "-o min needs a real type, not complex64"),
        (["-d", "int32", "-o", "avg"], "floating-point"),
        (["-d", "bf16", "--vs", "mpi"], "MPI has no such type"),
        (["--device", "cpu", "--vs", "nccl"], "needs a GPU"),
        (["--device", "cpu", "-G", "1"], "needs a GPU"),
        (["--json", "no/such/folder.json"], "does not exist"),
        (["--fast"], "--fast"),
        (["--local", "--vs", "mpi"], "cannot be used with --local"),
        (["--vs", "exact"], "needs --wire"),
        (["--vs", "calls"], "needs --many"),
        (["--many", "0"], "from 1 up"),
        (["--wire", "bf16", "-d", "half"], "not float16"),
        (["--wire", "q8_0", "-o", "max"], "not 'max'"),
        (["--local", "--device", "cpu", "--vs", "pcie"], "needs a GPU"),
        (["--local", "--device", "cpu", "--transport", "pinned"], "needs a GPU"),
        (["--local", "--transport", "shared", "-G", "1"], "is for the CPU"),
    ],
)
def test_bad_bench_flags(capsys, arguments, cause):
    assert_refused(capsys, ["bench", *arguments], cause)


def test_contenders_take_turns_and_the_slowest_rank_counts():
    order, own = [], iter([1, 10, 2, 20, 9, 30])
    timers = [lambda name=name: order.append(name) or next(own) for name in "ab"]
    other_rank = [[5, 0], [0, 25], [0, 0]]
    timings = race(timers, 3, order.append, lambda times: [times, other_rank])
    assert [timing.median for timing in timings] == [5, 25]
    assert order == [0, "a", 0, "b", 1, "a", 1, "b", 2, "a", 2, "b"]


def test_the_spread_leaves_out_the_two_extremes():
    samples = iter([11, 500, 10, 1, 9, 9.5, 12])
    assert race([samples.__next__], 7) == [pytest.approx(Timing(10, 0.3))]


@pytest.mark.parametrize(
    ("other", "is_noise"),
    [
        (Timing(10.9, 0), True),
        (Timing(11.1, 0), False),
        (Timing(12, 0.2), True),
        (Timing(8, 0.2), False),
    ],
)
def test_a_difference_is_noise_if_the_ranges_overlap(other, is_noise):
    timing = Timing(10, 0.2)
    assert timing.is_within_noise_of(other) == other.is_within_noise_of(timing) == is_noise


def test_only_nccls_own_failure_means_that_it_cannot_run():
    with LocalPipeline(["cpu"]) as pipe:
        context, rank = BenchContext(pipe), mock.Mock()
        context.first, context.ranks = rank, [rank]
        context.topology = SimpleNamespace(nccl_problem=None)
        rank.nccl_link.connect.side_effect = [NcclSetupError("no\n  route"), SetupError("ours")]
        assert context.connect_nccl() == "no route"
        with pytest.raises(SetupError, match="ours"):
            context.connect_nccl()


@pytest.mark.parametrize(
    ("arguments", "count", "is_local"),
    [
        ("-g 3", 3, True),
        ("--ngpus 2 -n 2 --local", 2, True),
        ("-g 1 --local", 1, True),
        ("-g 1", 1, False),
        ("-g 1 -n 2", 2, False),
    ],
)
def test_g_counts_the_ranks_of_a_process(tmp_path, arguments, count, is_local):
    command = ["bench", *arguments.split(), "-e", "8", "--iters", 1, "--device", "cpu", "--json"]
    outcome = run([*ALLREDUCE, *command], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    stored = json.loads(outcome.stdout)
    assert (stored["ranks"], "in one process" in stored["hardware"]) == (count, is_local)


def test_g_under_a_launcher_must_be_1(tmp_path, capsys, monkeypatch):
    outcome = under_mpirun(tmp_path, "-m", "allreduce", "bench", "-g", "1", "--json")
    assert json.loads(outcome.stdout)["ranks"] == 2
    monkeypatch.setenv("PMI_SIZE", "2")
    assert_refused(capsys, ["bench", "-g", "4"], "started 2; start 8 processes, and use -g 1")


RANKS = "-n --nodes --no-mps --device --path --transport --json"
SWEEP = f"{RANKS} -b -e -f -d -o -w --iters -c --empty --vs --collective"
OF_A_MODEL = "--quant --prefill --decode --depth --switches --write-gguf"
LISTED = {
    "bench": f"{SWEEP} --local -g -G --wire --many --tensors --stream-per-rank --after-write",
    "bench torch": SWEEP,
    "bench ddp": f"{RANKS} -w --iters --wire --vs --symmetric --one-core",
    "bench ops": "--device -e -d --iters --json --eager --tensors",
    "bench model": f"{RANKS} {OF_A_MODEL} -d --iters --vs",
    "soak": f"{RANKS} --local --seed -b -e -d -o",
}


def help_of(capsys, command):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*command.split(), "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", LISTED)
def test_help_lists_only_the_flags_that_apply(capsys, command):
    listed = re.findall(r"(?m)^  (-[\w-]+)", help_of(capsys, command))
    assert sorted(listed) == sorted(["-h", *LISTED[command].split()])
    assert re.search(rf"(?m)^    {command}\s", help_of(capsys, ""))


@pytest.mark.parametrize("command", [*LISTED, "compare", "doctor", "tune", "generate"])
def test_the_examples_in_the_help_parse(capsys, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    examples = help_of(capsys, command).partition("examples:\n")[2].partition("\n\n")[0]
    assert examples
    for example in examples.splitlines():
        words = shlex.split(example.partition("allreduce ")[2])
        hint = f"arguments: --made-up (see `allreduce {command} --help`)"
        assert_refused(capsys, [*words, "--made-up"], hint)


@pytest.mark.parametrize(
    ("command", "mode", "arguments"),
    slow_except(
        [
            ("bench ops", "--ops", "fwht -e 1K -d half --iters 1"),
            ("bench model", "--model", "tiny --prefill 2 --decode 1 --iters 1"),
            ("soak", "--soak", "0.01 -n 2 --seed 1 -e 1K -d float -o sum"),
        ],
        "--model",
    ),
)
def test_a_mode_flag_does_what_its_command_does(tmp_path, command, mode, arguments):
    def document(*words):
        words = [*words, *arguments.split(), "--device", "cpu", "--json"]
        outcome = run([*ALLREDUCE, *words], tmp_path)
        assert outcome.returncode == 0, outcome.stderr
        stored = json.loads(outcome.stdout)
        return list(stored), stored["format"], stored["ranks"], stored["method"]

    assert document(*command.split()) == document("bench", mode)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench -g 0", "from 1 up"),
        ("bench -g 8 -n 20", "which nccl-tests calls -n, use --iters"),
        ("bench -g 1 -n 2 --local", "but -n asks for 2"),
        ("bench -g 2 --vs mpi", "--vs mpi cannot be used with -g 2"),
        *(
            (f"bench -g 2 {mode}", f"-g cannot be used with {mode.split()[0]}")
            for mode in ("--ops", "--model tiny", "--torch", "--ddp tiny", "--soak 1")
        ),
        ("bench opps", "opps (see `allreduce bench --help`)"),
        ("bench ops conv", "unknown family 'conv'"),
        ("bench ops rows -n 2", "-n 2 (see `allreduce bench ops --help`)"),
        ("bench ops -e 0", "at least 1K with bench ops"),
        ("bench model", "required: MODEL"),
        ("bench model tiny -d int", "with bench model, -d takes one of"),
        ("bench ddp", "required: MODELS"),
        ("bench ddp tiny --vs mpi", "invalid choice: 'mpi'"),
        ("bench torch --local", "--local (see `allreduce bench torch --help`)"),
        ("soak", "required: SECONDS"),
        ("soak 1h", "not a positive number"),
        ("soak 1 -G 1", "-G 1 (see `allreduce soak --help`)"),
    ],
)
def test_bad_uses_of_the_commands(capsys, arguments, cause):
    assert_refused(capsys, arguments.split(), cause)
