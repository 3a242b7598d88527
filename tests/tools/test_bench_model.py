"""`allreduce bench model`."""

import json
import os
import shlex
from unittest import mock

import gguf
import numpy as np
import pytest
from support.commands import ALLREDUCE, assert_fails, figures, run, run_here, run_on
from support.model_zoo import decoder_of, folder_of, gguf_of, load_on
from support.ranks import kept_pipe, world

from allreduce import SetupError, ops
from allreduce.bench.context import BenchContext
from allreduce.bench.model import llama_cpp
from allreduce.bench.model import run as running
from allreduce.bench.model.run import ModelCase
from allreduce.bench.model.shapes import SHAPES, random_checkpoint
from allreduce.models.decoder import Candidates, Decoder

BENCH = ["bench", "model", "--device", "cpu", "--prefill", "24", "--decode", "3", "--iters", "1"]
TINY = [*BENCH, "tiny"]


def test_table_and_json(tmp_path, device):
    flags = ["-n", 2, "--device", device, "--depth", "0, 5", "--switches", "--json", "out.json"]
    outcome = run([*ALLREDUCE, *TINY, *flags], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert "\x1b" not in outcome.stdout + outcome.stderr
    stored = json.loads((tmp_path / "out.json").read_text())
    dtype = "float16" if device == "gpu" else "float32"
    assert (stored["format"], stored["version"], stored["ranks"]) == ("allreduce-model", 1, 2)
    assert f"# tiny: weights in {dtype}, activations and cache in {dtype}\n" in outcome.stdout
    assert [
        (row["test"], row["tokens"], row["depth"], row["without"]) for row in stored["rows"]
    ] == [
        ("prefill", 24, 0, None),
        ("decode", 3, 0, None),
        ("prefill", 24, 5, None),
        ("decode", 3, 5, None),
        *(("decode", 3, 0, switch) for switch in ("graphs", "fuse", "dependent_launch")),
    ]
    for printed, row in zip(figures(outcome.stdout), stored["rows"], strict=True):
        *case, speed, time, check = printed
        switch = f"{row['without']}=False" if row["without"] else "-"
        assert case == [row["test"], str(row["tokens"]), str(row["depth"]), switch]
        assert float(speed) == pytest.approx(row["tokens_per_second"], abs=0.1)
        assert float(time) == pytest.approx(1e6 / row["tokens_per_second"], abs=0.1)
        assert (check, row["wrong"]) == ("ok", False)


def measure_by_work(path, case):
    """The clock counts a second for each token that is computed."""
    decoder, computed, run_batch = decoder_of(load_on("cpu", path)), [], Decoder._run

    def counting(self, step, batch, *arguments):
        computed.extend(range(len(self.tokens), len(self.tokens) + len(batch)))
        return run_batch(self, step, batch, *arguments)

    with (
        mock.patch.object(Decoder, "_run", counting),
        mock.patch.object(running, "time", perf_counter=lambda: len(computed)),
        mock.patch.object(running, "_agrees"),
        mock.patch.object(ops, "compile", wraps=ops.compile) as compiling,
    ):
        row = running.measure_case(BenchContext(kept_pipe("cpu")), decoder, case, 2)
    switches = compiling.call_args.kwargs
    off = [each for each in running.SWITCHES if switches.get(each) is False]
    return row.tokens_per_second, computed, off


@pytest.mark.parametrize("case", [ModelCase("prefill", 4, 5), ModelCase("decode", 4, 5, "fuse")])
def test_each_timing_covers_just_the_cases_tokens(job, case):
    ((speed, computed, off),) = job(1).run(measure_by_work, folder_of("llama"), case)
    assert speed == pytest.approx(1)
    assert computed == [*range(5), *[5, 6, 7, 8] * 3]
    assert off == ["fuse"] * (case.test == "decode")


@pytest.mark.parametrize("fault", ["token", "logit", "nan"])
def test_a_wrong_result_on_any_rank_fails_the_run(job, fault):
    def run_wrongly():
        right = Decoder.candidates

        def wrong(decoder, sequence, count):
            tokens, logits = right(decoder, sequence, 512)
            if world().rank == 0:
                return Candidates(tokens[:1], logits[:1])
            if fault == "token":
                return Candidates(tokens[-1:], logits[-1:])
            return Candidates(tokens[:1], logits[:1] + (1 if fault == "logit" else np.nan))

        with mock.patch.object(Decoder, "candidates", wrong):
            return run_here(*TINY, "--decode", 1)

    first, second = job(2).run(run_wrongly)
    assert (first.returncode, second.returncode) == (1, 1)
    assert [row[-1] for row in figures(first.stdout)] == ["WRONG"] * 2


def test_a_folder_in_a_context_beyond_its_own(job):
    flags = [folder_of("narrow"), "--depth", 1024, "--decode", 0, "-d", "f32", "--json"]
    stored = json.loads(run_on(job(1), *BENCH, *flags).stdout)
    assert "a context of 1048" in stored["method"]
    assert [(row["test"], row["wrong"]) for row in stored["rows"]] == [("prefill", False)]


def test_a_written_file_holds_the_random_weights_and_can_be_timed(job, tmp_path):
    file = tmp_path / "tiny model.gguf"
    for flags in (["tiny", "--quant", "q4_0", "--write-gguf", file], [file]):
        outcome = run_on(job(2), *BENCH, *flags)
        assert outcome.returncode == 0, outcome.stderr
        assert f"# {file}: weights in q4_0, " in outcome.stdout
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    tensors = random_checkpoint("tiny", "q4_0").tensors
    assert written.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(
            np.atleast_2d(written[name]), tensor.read(*map(range, tensor.shape))
        )


@pytest.mark.parametrize(("dtype", "first"), [("float16", 64), ("q4_0", 36)])
def test_ranks_get_parts_of_the_same_random_weights(dtype, first):
    tensor = random_checkpoint("tiny", dtype).tensors["blk.0.ffn_down.weight"]
    whole = tensor.read(range(256), range(768))
    np.testing.assert_array_equal(tensor.read(range(7, 9), range(64, 768)), whole[7:9, first:])
    assert len(np.unique(whole, axis=0)) == 256


@pytest.mark.parametrize(
    ("shape", "billions"),
    [("llama2-7b", 6.74), ("llama3-8b", 8.03), ("llama3-70b", 70.55), ("qwen3-8b", 8.19)],
)
def test_shapes_have_the_sizes_of_their_models(shape, billions):
    tensors = random_checkpoint(shape, "float16").tensors.values()
    assert round(sum(np.prod(tensor.shape) for tensor in tensors) / 1e9, 2) == billions


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((flag, f"{flag.split()[0]} needs --model") for flag in ("--depth 0", "--quant q4_0")),
        ("--write-gguf out.gguf", "--write-gguf needs --model"),
        ("--vs llama.cpp", "--vs llama.cpp needs --model"),
        *(
            (f"--model tiny {flag}", f"{flag.split()[0]} cannot be used with --model")
            for flag in (
                "-b 0",
                "-w 5",
                "-o sum",
                "--seed 0",
                "--local",
                "--soak 1",
                "--wire bf16",
            )
        ),
        ("--model tiny --vs mpi", "--vs mpi cannot be used with --model"),
        ("--model tiny -d int", "-d takes one of float32"),
        ("--model tiny -d f16,f32", "-d takes one of float32"),
        ("--model tiny --depth 1,,2", "'' is not a whole number"),
        ("--model tiny --prefill 0 --decode 0", "nothing to time"),
        ("--model tiny --switches --decode 0", "--switches times decoding"),
        ("--model m.gguf --write-gguf out.gguf", f"name of a shape: {', '.join(SHAPES)}"),
        ("--model tiny --write-gguf absent/out.gguf", "does not exist"),
        ("--model tiny --vs llama.cpp", "needs a GGUF file"),
        ("--model m.gguf --quant q4_0 --vs llama.cpp", "needs a GGUF file without --quant"),
        ("--model tiny --write-gguf a,b.gguf --vs llama.cpp", "the comma in a,b.gguf"),
        ("--model m.gguf --vs llama.cpp", "needs llama-bench on the PATH"),
    ],
)
def test_refused_flags(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").touch()
    assert_fails(run_here("bench", *flags.split(), PATH=str(tmp_path)), 2, cause)


def test_a_model_that_is_absent_or_too_large(job, tmp_path):
    assert_fails(run_on(job(2), *BENCH, tmp_path / "absent"), 1, "no such file")
    assert_fails(run_on(job(2), *TINY, "--depth", 10**13), 1, "does not fit in memory")


def llama_bench_row(prompt, generated, depth, samples):
    case = {"n_prompt": prompt, "n_gen": generated, "n_depth": depth}
    return {"build_number": 1234, "gpu_info": "", "samples_ts": samples} | case


def printing(*rows):
    return f"#!/bin/sh\nprintf %s {shlex.quote(json.dumps(rows))}\n"


def install_llama_bench(folder, script):
    """Return a PATH that has it."""
    program = folder / "llama-bench"
    program.write_text(script)
    program.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def test_llama_cpp_is_timed_once_on_the_same_file_and_cases(job, tmp_path):
    rows = [
        llama_bench_row(prompt, generated, depth, [1, 100 + prompt + depth, 9000])
        for prompt, generated in ((0, 3), (24, 0))
        for depth in (0, 5)
    ]
    path = install_llama_bench(tmp_path, printing(*rows) + 'printf "%s\\n" "$@" >>"$0.arguments"')
    file = gguf_of("llama")
    flags = [file, "--depth", "0,5", "--switches", "--vs", "llama.cpp"]
    outcome = run_on(job(2), *BENCH, *flags, PATH=path)
    assert "llama.cpp build 1234 on the CPU" in outcome.stdout
    printed = figures(outcome.stdout)
    baselines = [["124.0"], ["100.0"], ["129.0"], ["105.0"], [], [], []]
    assert [row[7:8] for row in printed] == baselines
    for *_, speed, _, _, baseline, ratio in printed[:4]:
        assert float(ratio) == pytest.approx(float(speed) / float(baseline), abs=0.01)
    expected = "--n-prompt 24 --n-gen 3 --n-depth 0,5 --repetitions 1 --flash-attn 1"
    expected += " --n-gpu-layers 0 --output json"
    given = (tmp_path / "llama-bench.arguments").read_text().splitlines()
    assert given == ["--model", str(file), *expected.split()]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("#!/bin/sh\nprintf 'loading \\377\\nno memory\\n' >&2; exit 3", "with code 3: no memory"),
        ("\x7fELF for another machine", "cannot be run"),
        ("#!/bin/sh\necho '| model | size |'", "cannot be read"),
        (printing(), "cannot be read"),
        (printing(llama_bench_row(0, 3, 0, [])), "cannot be read"),
        (printing(llama_bench_row(0, 3, 0, ["fast"])), "cannot be read"),
        (printing(llama_bench_row(0, 3, 0, [0])), "no speed for decode at depth 0"),
        (printing(llama_bench_row(0, 3, 9, [50])), "no speed for decode at depth 0"),
        (printing(llama_bench_row(0, 3, 0, [50])), "found no GPU, and ran on the CPU"),
    ],
    ids=["fails", "foreign", "table", "no rows", "no samples", "text", "zero", "depth", "no GPU"],
)
def test_a_baseline_that_fails(tmp_path, monkeypatch, script, cause):
    monkeypatch.setenv("PATH", install_llama_bench(tmp_path, script))
    with pytest.raises(SetupError, match=f"^.*llama-bench.* {cause}.*$"):
        llama_cpp.measure_speeds(tmp_path / "m.gguf", [ModelCase("decode", 3, 0)], 1, on_gpu=True)


def test_a_baselines_failure_is_one_line_and_keeps_our_figures(job, tmp_path):
    path = install_llama_bench(tmp_path, "#!/bin/sh\necho 'no memory' >&2; exit 3")
    outcome = run_on(job(1), *BENCH, gguf_of("llama"), "--vs", "llama.cpp", PATH=path)
    assert (outcome.returncode, outcome.stderr) == (
        1,
        "allreduce: llama-bench ended with code 3: no memory\n",
    )
    assert "decode" in outcome.stdout
