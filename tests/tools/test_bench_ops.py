"""`allreduce bench ops`."""

import contextlib
import json
import sys

import numpy as np
import pytest
from support.commands import assert_refused, figures, run

from allreduce import ops
from allreduce.bench.ops import run as running
from allreduce.bench.ops.cases import COMPARISONS, FAMILIES, OpCase, list_cases
from allreduce.bench.ops.workloads import WORKLOADS, OperandMaker, is_right
from allreduce.cli import main

TINY = ["-e", "1K", "--iters", "1", "--device", "cpu"]


def every_case(size):
    return [case for family in FAMILIES for case in list_cases(family, size)]


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def test_every_family_without_pytorch(tmp_path, capsys, monkeypatch, without_torch):
    monkeypatch.setattr(running, "SAMPLES", 1)
    file = tmp_path / "ops.json"
    assert main(["bench", "ops", ",".join(FAMILIES), *TINY, "--json", str(file)]) == 0
    output, stored = capsys.readouterr().out, json.loads(file.read_text())
    assert "# no baseline: PyTorch is not installed" in output
    assert (stored["format"], stored["version"], stored["peer"]) == ("allreduce-ops", 1, None)
    assert {row["op"] for row in stored["rows"]} == set(WORKLOADS)
    for printed, row in zip(figures(output), stored["rows"], strict=True):
        op, dtype, _, _, time, _, _, check, spread = printed
        assert float(spread) == pytest.approx(100 * row["spread"], abs=0.06)
        assert (op, dtype, check) == (row["op"], row["dtype"], "ok")
        assert float(time) == pytest.approx(row["time_us"], abs=0.01)
        assert row["gbps"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
        assert row["percent_of_copy"] == pytest.approx(100 * row["gbps"] / stored["copy_gbps"])
    assert stored["rows"][0]["bytes"] == 3 * 1024
    assert_refused(capsys, ["compare", file], "not written by a sweep")


@pytest.mark.slow
def test_comparisons(tmp_path, capsys, without_torch):
    file = tmp_path / "ops.json"
    assert main(["bench", "ops", ",".join(COMPARISONS), *TINY, "--json", str(file)]) == 0
    stored = json.loads(file.read_text())["comparisons"]
    assert {(row["case"], row["ranks"]) for row in stored} == {
        ("feed_forward", 1),
        ("add_chain", 1),
        ("allreduce_rmsnorm", 2),
        ("allreduce_rmsnorm", 4),
    }
    for printed, row in zip(figures(capsys.readouterr().out), stored, strict=True):
        assert (printed[0], printed[4], printed[8]) == (row["case"], row["way"], "ok")
        ratio = row["baseline_time_us"] / row["time_us"]
        assert float(printed[7]) == pytest.approx(ratio, abs=0.01)
        spreads = [100 * row["spread"], 100 * row["baseline_spread"]]
        assert list(map(float, printed[9:11])) == pytest.approx(spreads, abs=0.06)


def test_a_wrong_compiled_function_fails_the_run(capsys, monkeypatch, without_torch):
    monkeypatch.setattr(ops, "compile", lambda function, **_: lambda x: ops.relu(function(x)))
    assert main(["bench", "ops", "compile", *TINY]) == 1
    assert {row[8] for row in figures(capsys.readouterr().out)} == {"WRONG"}


def test_against_pytorch(capsys, with_torch):
    assert main(["bench", "ops", "sort,quant", "-d", "float", *TINY, "--json"]) == 0
    stored = json.loads(capsys.readouterr().out)
    assert stored["peer"].startswith("PyTorch")
    assert {row["dtype"] for row in stored["rows"]} == {"float32"}
    calls = {row["op"]: row["peer_call"] for row in stored["rows"]}
    assert calls.pop("argsort") in ("sort", "sort:stable")
    assert calls == {"top_k": "topk", "quantize": None, "dequantize": None}


def test_eager_calls_on_tensors(capsys, monkeypatch, with_torch, device):
    right, kinds = ops.add, []

    def noting(a, b, out):
        kinds.append(type(out).__name__)
        right(a, b, out=out)

    monkeypatch.setattr(ops, "add", noting)
    arguments = ["elementwise", "-d", "float", *TINY, "--device", device, "--eager", "--tensors"]
    assert main(["bench", "ops", *arguments, "--json"]) == 0
    stored = json.loads(capsys.readouterr().out)
    assert stored["method"].startswith("eager calls on PyTorch tensors")
    assert (kinds[0], stored["rows"][0]["peer_call"]) == ("Tensor", "add")


def test_flags_that_cannot_be_met(capsys, without_torch):
    assert_refused(capsys, ["bench", "ops", "compile", "--eager", *TINY], "is for single ops")
    assert main(["bench", "ops", "fwht", "--tensors", *TINY]) == 1
    assert "--tensors cannot run: PyTorch is not installed" in capsys.readouterr().err


def test_pytorch_computes_what_we_do(with_torch):
    from allreduce.bench.ops.baseline import TorchBaseline
    from allreduce.bench.torch.tensors import tensor_over

    baseline, maker = TorchBaseline(None, contextlib.ExitStack()), OperandMaker(np)
    cases = [case for case in every_case(4096) if case.dtype == "float32"]
    cases += [OpCase("attention", "float32", (tokens, 5, 6, 3, 8)) for tokens in (1, 5)]
    for case in filter(baseline.variants, cases):
        workload = WORKLOADS[case.op](case)
        arrays = maker.arrays(workload)
        tensors = list(map(tensor_over, arrays))
        result = next(iter(baseline.variants(case).values()))(*tensors)()
        tensors[-1].copy_(result.indices if isinstance(result, tuple) else result)
        assert is_right(workload, arrays), case


@pytest.mark.parametrize("row", [0, -1])
def test_an_unwritten_element_fails_the_run(capsys, monkeypatch, without_torch, row):
    right = ops.fwht

    def wrong(x, out):
        kept = out[row, -1]
        right(x, out=out)
        if len(x) > 2:  # Not in the check's own call.
            out[row, -1] = kept

    monkeypatch.setattr(ops, "fwht", wrong)
    assert main(["bench", "ops", "fwht", "-d", "float", *TINY, "-e", "4K"]) == 1
    output = capsys.readouterr().out
    assert [row[7] for row in figures(output)] == ["WRONG", "ok"]
    assert "wrong cases: 1 FAILED" in output


def test_the_full_sizes():
    assert {
        OpCase("add", "bfloat16", (32768, 4096)),
        OpCase("softmax", "float32", (2048, 32768)),
        OpCase("linear", "float32", (1, 22016, 4096), "q6_k"),
        OpCase("argsort", "float16", (128, 131072)),
        OpCase("attention", "float16", (1, 4096, 32, 8, 128)),
    } <= set(every_case(256 << 20))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["conv"], "unknown family 'conv'"),
        (["-n", "2"], "-n cannot be used with --ops"),
        (["-G", "0"], "-G cannot be used with --ops"),
        (["--vs", "nccl"], "--vs cannot be used with --ops"),
        (["--torch"], "--torch cannot be used with --ops"),
        (["-e", "0"], "at least 1K"),
        (["-d", "half,int"], "-d int32 cannot be used"),
        (["quant", "-d", "half"], "no case in float16"),
    ],
)
def test_bad_flags(capsys, arguments, cause):
    assert_refused(capsys, ["bench", "--ops", *arguments, "--device", "cpu"], cause)


def test_the_other_benchmarks_do_not_load_the_ops(tmp_path):
    heavy = {"allreduce.ops", "cupy", "ml_dtypes", "torch"}
    code = f"import sys, allreduce.cli.bench; print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


@pytest.mark.gpu
def test_on_a_gpu(capsys):
    arguments = ["-d", "half", "-e", "4M", "--iters", "1", "--device", "gpu", "--json"]
    assert main(["bench", "ops", *arguments]) == 0
    assert "graph replay" in json.loads(capsys.readouterr().out)["method"]
