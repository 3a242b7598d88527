"""Write a language model's reply to a prompt.

The model is split over the ranks, which it starts itself, or which your mpirun has. The text goes
to standard output as it comes, and all else to standard error.

examples:
  allreduce generate model.gguf "Why is the sky blue?"
  allreduce generate -n 2 --quant q4_0 ./folder "Write a haiku."
"""

import argparse
import functools
import os
import signal
import sys
import time
from typing import Any

from allreduce.bench.ranks import Ranks
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError, add_quant_flag, as_text, at_least
from allreduce.cli.model_ranks import find_model_ranks, has_progress_terminal, showing_progress
from allreduce.cli.ranks import add_path_flags, add_rank_flags, run_on_ranks
from allreduce.models import Generation, ModelError, load
from allreduce.models.all_or_none import all_or_none
from allreduce.models.files import open_checkpoint
from allreduce.models.generation import Sampling
from allreduce.models.loading import MAX_DEFAULT_CONTEXT, default_context
from allreduce.models.prompts import Prompt, check_length, encode_prompt, plain_prompt
from allreduce.models.text import open_tokenizer
from allreduce.ops.op import OP_FLOATS
from allreduce.pipeline import Pipeline


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count = functools.partial(add, metavar="N")
    add("model", metavar="MODEL", help="a GGUF file, a Hugging Face folder, or a name on the hub")
    add("prompt", metavar="PROMPT")
    add_rank_flags(parser, may_be_local=False)
    add_path_flags(parser)
    add_quant_flag(add)
    add("--dtype", type=_float_dtype, help="of activations, the cache, and unquantised weights")
    count("--context", type=at_least(1), help=f"the model's limit, up to {MAX_DEFAULT_CONTEXT}")
    count("--max-tokens", type=at_least(1), default=512, help="of the reply (512)")
    add("--temperature", type=float, default=0.0, metavar="T", help="0 takes the likeliest (0)")
    add("--top-k", type=at_least(1), metavar="K", help="draw among so many tokens (all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="and of them this probability (1)")
    add("--seed", type=at_least(0), metavar="S", help="of the draws (a random one)")
    template = parser.add_mutually_exclusive_group().add_argument
    template("--system", metavar="TEXT", help="a system message for the chat template")
    template("--raw", action="store_true", help="continue the prompt, without the chat template")


def execute(flags: argparse.Namespace) -> int:
    if flags.prompt == []:  # What older versions of argparse make of a second "--".
        flags.prompt = "--"
    if not flags.prompt.strip():
        raise UsageError("the prompt is empty")
    if not sys.stdout:
        raise UsageError("cannot write the reply: standard output is closed")
    try:
        sampling = Sampling(flags.temperature, flags.top_k, flags.top_p, flags.seed)
    except ValueError as error:
        raise UsageError(f"--{error}".replace("_", "-")) from None
    ranks, given = find_model_ranks(flags)
    # Before there is a pipeline, whose deadline a download could outlast.
    problem = None if flags.as_rank else _find_problem(flags)
    if problem and ranks.role == "starter":
        raise problem
    work = functools.partial(_generate, flags, ranks, given, sampling, problem)
    return run_on_ranks(flags, ranks, work, has_progress_terminal(flags))


def _float_dtype(text: str) -> str:
    names = types.dtypes(text)
    if len(names) > 1 or names[0] not in OP_FLOATS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(OP_FLOATS)}")
    return names[0]


def _prompt(flags: argparse.Namespace) -> Prompt:
    if flags.system is None:
        return plain_prompt(as_text(flags.prompt))
    turns = {"system": flags.system, "user": flags.prompt}
    return [{"role": role, "content": as_text(content)} for role, content in turns.items()]


def _find_problem(flags: argparse.Namespace) -> ModelError | None:
    """Return a problem of the model or the prompt that shows before any weight is read."""
    try:
        checkpoint = open_checkpoint(flags.model)
        limit = flags.context or default_context(checkpoint)
        tokens = encode_prompt(open_tokenizer(checkpoint), _prompt(flags), not flags.raw, limit)
        check_length(tokens, limit)
    except (ModelError, ValueError) as error:
        return ModelError(str(error))
    return None


def _generate(
    flags: argparse.Namespace,
    ranks: Ranks,
    options: dict[str, Any],
    sampling: Sampling,
    problem: ModelError | None,
) -> int:
    def raise_problem() -> None:
        if problem:
            raise problem

    def tell(text: str) -> None:
        if context.leads:
            print(as_text(f"allreduce: {text}"), file=sys.stderr, flush=True)

    with ranks.open_context(flags.device, **options) as context:
        pipe, start = context.pipe, time.perf_counter()
        assert isinstance(pipe, Pipeline)
        all_or_none(pipe, raise_problem)
        where = f"{pipe.size} {'GPU' if context.on_gpu else 'CPU'} rank{'s' * (pipe.size > 1)}"
        tell(f"loading {flags.model} on {where}")
        with showing_progress("loading", context.leads, has_progress_terminal(flags)) as progress:
            settings = {"quant": flags.quant, "dtype": flags.dtype, "context": flags.context}
            model = load(flags.model, pipe, progress=progress, **settings)
        seconds = time.perf_counter() - start
        reply = model.generate(
            _prompt(flags), max_tokens=flags.max_tokens, chat=not flags.raw, **vars(sampling)
        )
        try:
            for piece in reply:
                if context.leads:
                    _write(piece)
        finally:
            if context.leads and not reply.text.endswith("\n"):
                _write("\n")
    # Only now, or a launcher could pass it on ahead of the reply's end.
    tell(f"loaded in {seconds:.1f} s; {_figures(reply)}")
    return 0


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        # Or what is left in the buffer would fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has had enough.
            sys.exit(128 + signal.SIGPIPE)
        raise UsageError(f"cannot write the reply: {error.strerror}") from None


def _figures(reply: Generation) -> str:
    speed = f" at {reply.tokens_per_second:.1f} tokens/s" if reply.tokens_per_second else ""
    ending = "" if reply.has_stopped else ", up to --max-tokens"
    return (
        f"read {len(reply.prompt)} tokens in {reply.prompt_seconds:.2f} s; "
        f"wrote {len(reply.tokens)}{speed}{ending}"
    )
