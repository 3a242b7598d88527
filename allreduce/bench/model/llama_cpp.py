"""The baseline of a model: llama.cpp's own `llama-bench`, on the same file."""

import dataclasses
import json
import math
import shutil
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from allreduce.bench.model.run import ModelBench, ModelCase, ModelRow
from allreduce.bench.model.shapes import SHAPES
from allreduce.bench.report import BenchReport
from allreduce.errors import SetupError

NAME = "llama.cpp"
PROGRAM = "llama-bench"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


def file_for(bench: ModelBench) -> Path | None:
    """Return the GGUF file that holds the very weights that we time, if there is one."""
    file = Path(bench.model)
    is_as_stored = bench.model not in SHAPES and file.suffix == ".gguf" and not bench.quant
    return bench.gguf_to_write or (file if is_as_stored and file.is_file() else None)


def add_speeds(report: BenchReport[ModelRow], bench: ModelBench, on_gpu: bool) -> None:
    """Time llama.cpp, and add its speeds to our report. If it fails, the report is unchanged."""
    file = file_for(bench)
    assert file
    report.baseline, speeds = measure_speeds(file, bench.cases, bench.samples, on_gpu)
    report.rows = [
        dataclasses.replace(row, baseline_tokens_per_second=speeds.get(case))
        for row, case in zip(report.rows, bench.cases, strict=True)
    ]


def measure_speeds(
    file: Path, cases: Sequence[ModelCase], samples: int, on_gpu: bool
) -> tuple[str, dict[ModelCase, float]]:
    """Return the build's description, and its median tokens a second in each plain case."""
    tokens = {case.test: case.tokens for case in cases}
    options = {
        "--model": file,
        "--n-prompt": tokens.get("prefill", 0),
        "--n-gen": tokens.get("decode", 0),
        "--n-depth": ",".join(map(str, dict.fromkeys(case.depth for case in cases))),
        "--repetitions": samples,
        "--flash-attn": 1,
        "--n-gpu-layers": 999 if on_gpu else 0,
        "--output": "json",
    }
    command = [PROGRAM, *(str(word) for option in options.items() for word in option)]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise SetupError(f"{PROGRAM} cannot be run: {error.strerror}") from None
    last_error = done.stderr.strip().rpartition("\n")[2]
    if done.returncode:
        raise SetupError(f"{PROGRAM} ended with code {done.returncode}: {last_error}")
    try:
        rows = json.loads(done.stdout)
        build, gpus = rows[0]["build_number"], rows[0]["gpu_info"]
        speeds = {_case_of(row): float(statistics.median(row["samples_ts"])) for row in rows}
    except (ValueError, LookupError, TypeError) as error:
        raise SetupError(f"the output of {PROGRAM} cannot be read: {error!r}") from None
    for case in cases:
        if not case.without and not 0 < speeds.get(case, 0) < math.inf:
            raise SetupError(f"{PROGRAM} gave no speed for {case.test} at depth {case.depth}")
    if on_gpu and not gpus:  # It would name CUDA as its backend all the same.
        raise SetupError(f"{PROGRAM} found no GPU, and ran on the CPU: {last_error}")
    return f"{NAME} build {build} on {gpus if on_gpu else 'the CPU'}, flash attention", speeds


def _case_of(row: dict[str, int]) -> ModelCase:
    test = "decode" if row["n_gen"] else "prefill"
    return ModelCase(test, row["n_gen"] or row["n_prompt"], row["n_depth"])
