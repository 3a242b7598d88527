"""The peer: llama.cpp's own `llama-bench`, on the same file."""

import json
import math
import shutil
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from allreduce.bench.model.report import Case
from allreduce.errors import SetupError

NAME = "llama.cpp"
PROGRAM = "llama-bench"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


def time_peer(
    file: Path, cases: Sequence[Case], samples: int, on_gpu: bool
) -> tuple[str, dict[Case, float]]:
    """Return what the peer is, and its median tokens a second in each case without a switch."""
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
    complaint = done.stderr.strip().rpartition("\n")[2]
    if done.returncode:
        raise SetupError(f"{PROGRAM} ended with code {done.returncode}: {complaint}")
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
        raise SetupError(f"{PROGRAM} found no GPU, and ran on the CPU: {complaint}")
    return f"{NAME} build {build} on {gpus if on_gpu else 'the CPU'}, flash attention", speeds


def _case_of(row: dict[str, int]) -> Case:
    test = "decode" if row["n_gen"] else "prefill"
    return Case(test, row["n_gen"] or row["n_prompt"], row["n_depth"])
