"""The flags of `allreduce bench` for timing a model."""

import argparse

from allreduce.bench.model import llama_cpp
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError, add_quant_flag, at_least

_OWN_FLAGS = ("quant", "prefill", "decode", "depth", "switches", "write_gguf")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("timing a model")
    add = group.add_argument
    add("--model", help="a model as for generate, or a shape for random weights, such as llama2-7b")
    add_quant_flag(group)
    add("--prefill", type=at_least(0), metavar="N", help="tokens that are read at once (512)")
    add("--decode", type=at_least(0), metavar="N", help="tokens that are written singly (128)")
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
        type=types.output_file,
        metavar="FILE",
        help="write the random weights to this file, and time that",
    )


def refuse_without_model(flags: argparse.Namespace) -> None:
    given = [name for name in _OWN_FLAGS if getattr(flags, name) is not None]
    for flag in [*given, *[f"vs {flags.vs}"] * (flags.vs == llama_cpp.NAME)]:
        raise UsageError(f"--{flag.replace('_', '-')} needs --model")
