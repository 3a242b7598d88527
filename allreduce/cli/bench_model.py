"""Time how quickly a language model reads and writes tokens.

MODEL is as for `allreduce generate`, or a shape for random weights: llama2-7b, llama3-8b,
llama3-70b, qwen3-8b or tiny. Without -n there is one rank.

examples:
  allreduce bench model tiny -n 2 --depth 0,512 --switches
  allreduce bench model llama2-7b --quant q4_0 --write-gguf 7b.gguf --vs llama.cpp
"""

import argparse
import functools
from typing import TYPE_CHECKING

from allreduce.cli.flags import (
    AddFlag,
    UsageError,
    add_json_flag,
    add_quant_flag,
    at_least,
    dtypes,
    output_file,
    save_json,
    table_printer,
)
from allreduce.cli.ranks import add_path_flags, add_rank_flags, run_on_ranks

# What loads the models and the op library is imported late, since every sweep imports this file.
if TYPE_CHECKING:
    from allreduce.bench.model.run import ModelBench

BASELINE = "llama.cpp"
OWN_FLAGS = ("quant", "prefill", "decode", "depth", "switches", "write_gguf")

_USUAL_PREFILL = 512
_USUAL_DECODE = 128
_USUAL_SAMPLES = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    add = parser.add_argument
    add_own_flags(add, "model")
    add("-d", "--datatype", type=dtypes, metavar="TYPE", help="float, half or bf16")
    add("--iters", type=at_least(1), metavar="N", help=f"timings of each case ({_USUAL_SAMPLES})")
    add("--vs", type=str.lower, choices=[BASELINE], help="also time llama-bench on the same file")
    add_rank_flags(parser, may_be_local=False)
    add_path_flags(parser)
    add_json_flag(parser)


def add_own_flags(add: AddFlag, model: str) -> None:
    """Add the flags that a sweep lacks. `model` is the spelling of the first."""
    add(model, metavar="MODEL", help="a GGUF file, a folder, a name on the hub, or a shape")
    add_quant_flag(add)
    count = functools.partial(add, type=at_least(0), metavar="N")
    count("--prefill", help=f"tokens that are read at once ({_USUAL_PREFILL})")
    count("--decode", help=f"tokens that are written singly ({_USUAL_DECODE})")
    add(
        "--depth",
        type=lambda text: [at_least(0)(word.strip()) for word in text.split(",")],
        metavar="N",
        help="tokens in the cache beforehand; a list (0)",
    )
    add(
        "--switches",
        action="store_const",
        const=True,
        help="also decode without graphs, fusion and dependent launch, each in turn",
    )
    add(
        "--write-gguf",
        type=output_file,
        metavar="FILE",
        help="write the random weights to this file, and time that",
    )


def execute(flags: argparse.Namespace, command: str = "bench model") -> int:
    from allreduce.bench.model import llama_cpp
    from allreduce.bench.model.run import measure_model, model_table
    from allreduce.cli.model_ranks import find_model_ranks, has_progress_terminal, showing_progress

    bench = _read_bench(flags, command)
    if flags.vs:
        _check_baseline(bench)
    ranks, given = find_model_ranks(flags)
    on_terminal = has_progress_terminal(flags)
    if ranks.role == "starter":
        bench.open_checkpoint()  # A download happens here, once.

    def work() -> int:
        with ranks.open_context(flags.device, **given) as context:
            bar = functools.partial(showing_progress, shows=context.leads, on_terminal=on_terminal)
            report = measure_model(context, bench, bar)
        try:
            if context.leads and flags.vs:
                llama_cpp.add_speeds(report, bench, context.on_gpu)
        finally:  # Our own figures outlast the baseline's failure.
            table_printer(flags, context.leads)(model_table(report))
            save_json(flags, report.to_json(), context.leads)
        return int(report.wrong > 0)

    return run_on_ranks(flags, ranks, work, on_terminal)


def _read_bench(flags: argparse.Namespace, command: str) -> "ModelBench":
    from allreduce.bench.model.run import ModelBench, list_cases
    from allreduce.bench.model.shapes import SHAPES
    from allreduce.ops.op import OP_FLOATS

    if flags.datatype and (len(flags.datatype) > 1 or flags.datatype[0] not in OP_FLOATS):
        raise UsageError(f"with {command}, -d takes one of {', '.join(OP_FLOATS)}")
    if flags.write_gguf and flags.model not in SHAPES:
        raise UsageError(f"--write-gguf needs the name of a shape: {', '.join(SHAPES)}")
    prefill = _USUAL_PREFILL if flags.prefill is None else flags.prefill
    decode = _USUAL_DECODE if flags.decode is None else flags.decode
    cases = list_cases(prefill, decode, flags.depth or [0], bool(flags.switches))
    if not cases:
        raise UsageError("with --prefill 0 and --decode 0 there is nothing to time")
    if flags.switches and flags.decode == 0:
        raise UsageError("--switches times decoding, so it cannot be used with --decode 0")
    dtype, samples = flags.datatype and flags.datatype[0], flags.iters or _USUAL_SAMPLES
    return ModelBench(flags.model, flags.quant, dtype, flags.write_gguf, cases, samples)


def _check_baseline(bench: "ModelBench") -> None:
    from allreduce.bench.model import llama_cpp

    file = llama_cpp.file_for(bench)
    if file is None:
        raise UsageError("--vs llama.cpp needs a GGUF file without --quant, or --write-gguf")
    if "," in str(file):
        raise UsageError(
            f"{llama_cpp.PROGRAM} would take the comma in {file} for a list; rename it"
        )
    if not llama_cpp.is_installed():
        raise UsageError(f"--vs llama.cpp needs {llama_cpp.PROGRAM} on the PATH")
