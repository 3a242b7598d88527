"""What `allreduce bench --model` does. Only that imports the ops and the models."""

import argparse
import dataclasses
import functools
from pathlib import Path

from allreduce.bench.context import BenchContext
from allreduce.bench.model import llama_cpp
from allreduce.bench.model.report import Case, Report
from allreduce.bench.model.run import list_cases, measure
from allreduce.bench.model.shapes import SHAPES, random_checkpoint
from allreduce.bench.sweep import describe_hardware
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError
from allreduce.cli.model_ranks import pipeline_of, showing_progress
from allreduce.models.all_or_none import all_or_none, on_first_rank
from allreduce.models.checkpoint import Checkpoint
from allreduce.models.files import open_checkpoint, write_gguf
from allreduce.models.loading import Loading, load_decoder, usual_context
from allreduce.ops.op import FLOATS

_SAMPLES = 5


def refuse_unfit(flags: argparse.Namespace) -> None:
    unfit = {
        **{flag: flag not in ("--iters", "--vs") for flag in types.noted(flags)},
        f"--vs {flags.vs}": flags.vs not in (None, llama_cpp.NAME),
        "-b": flags.minbytes is not None,
        "-e": flags.maxbytes is not None,
        "-o": flags.op,
        "--seed": flags.seed is not None,
        **{f"--{name}": getattr(flags, name) for name in ("local", "ops", "torch", "ddp", "empty")},
        "--soak": flags.soak,
    }
    for flag in filter(unfit.get, unfit):
        raise UsageError(f"{flag} cannot be used with --model")
    if flags.datatype and (len(flags.datatype) > 1 or flags.datatype[0] not in FLOATS):
        raise UsageError(f"with --model, -d takes one of {', '.join(FLOATS)}")
    if flags.write_gguf and flags.model not in SHAPES:
        raise UsageError(f"--write-gguf needs the name of a shape: {', '.join(SHAPES)}")
    if not _cases(flags):
        raise UsageError("with --prefill 0 and --decode 0 there is nothing to time")
    if flags.switches and flags.decode == 0:
        raise UsageError("--switches times decoding, so it cannot be used with --decode 0")
    if flags.vs:
        _refuse_unfit_peer(_peers_file(flags))


def _refuse_unfit_peer(file: Path | None) -> None:
    if file is None:
        raise UsageError("--vs llama.cpp needs a GGUF file without --quant, or --write-gguf")
    if "," in str(file):
        raise UsageError(
            f"{llama_cpp.PROGRAM} would take the comma in {file} for a list; rename it"
        )
    if not llama_cpp.is_installed():
        raise UsageError(f"--vs llama.cpp needs {llama_cpp.PROGRAM} on the PATH")


def open_model(flags: argparse.Namespace) -> Checkpoint:
    if flags.model in SHAPES:
        return random_checkpoint(flags.model, flags.quant or (flags.datatype or ["float16"])[0])
    return open_checkpoint(flags.model)


def measure_cases(flags: argparse.Namespace, context: BenchContext, on_terminal: bool) -> Report:
    """Collective."""
    pipe, cases, samples = pipeline_of(context), _cases(flags), flags.iters or _SAMPLES
    bar = functools.partial(showing_progress, shows=context.leads, on_terminal=on_terminal)
    checkpoint = all_or_none(pipe, lambda: open_model(flags))
    if flags.write_gguf:
        with bar("writing") as progress:
            on_first_rank(pipe, lambda: write_gguf(checkpoint, flags.write_gguf, progress))
        checkpoint = all_or_none(pipe, lambda: open_checkpoint(flags.write_gguf))
    tokens = max(usual_context(checkpoint), *(case.depth + case.tokens for case in cases))
    dtype = flags.datatype and flags.datatype[0]
    loading = Loading.of(checkpoint, context.on_gpu, flags.quant, dtype, tokens)
    with bar("loading") as progress:
        decoder = load_decoder(checkpoint, pipe, loading, progress)
    rows = [measure(context, decoder, case, samples) for case in cases]
    stored = {tensor.dtype for tensor in checkpoint.tensors.values() if tensor.shape[0] > 1}
    loaded = {loading.quant or (loading.dtype if each in FLOATS else each) for each in stored}
    method = f"{context.describe_way()}; a context of {tokens}; greedy; the median of {samples}"
    setting = context.size, describe_hardware(context), method, None
    return Report(*setting, checkpoint.name, ", ".join(sorted(loaded)), loading.dtype, rows)


def with_peer(flags: argparse.Namespace, report: Report, on_gpu: bool) -> Report:
    file, cases = _peers_file(flags), _cases(flags)
    assert file
    peer, speeds = llama_cpp.time_peer(file, cases, flags.iters or _SAMPLES, on_gpu)
    rows = [
        dataclasses.replace(row, peer_tokens_per_second=speeds.get(case))
        for row, case in zip(report.rows, cases, strict=True)
    ]
    return dataclasses.replace(report, peer=peer, rows=rows)


def _cases(flags: argparse.Namespace) -> list[Case]:
    prefill = 512 if flags.prefill is None else flags.prefill
    decode = 128 if flags.decode is None else flags.decode
    return list_cases(prefill, decode, flags.depth or [0], bool(flags.switches))


def _peers_file(flags: argparse.Namespace) -> Path | None:
    file = Path(flags.model)
    is_as_stored = flags.model not in SHAPES and file.suffix == ".gguf" and not flags.quant
    return flags.write_gguf or (file if is_as_stored and file.is_file() else None)
