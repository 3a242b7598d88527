"""Time and verify training steps under DDP, FSDP2 or expert parallelism.

Our backend, the baseline's, and a copy that does not communicate train the same model in turns.
The fsdp models are sharded by FSDP2, the moe models are mixtures of experts that exchange tokens
by all-to-all, and the others are replicated by DDP.

examples:
  allreduce bench ddp gpt2,tables -n 4 --vs nccl --json steps.json
  allreduce bench ddp fsdp-llama,moe -n 4 --vs nccl
  allreduce bench ddp tiny,fsdp-tiny,moe-tiny -n 2 --vs gloo --device cpu
"""

import argparse
import functools

from allreduce.bench.cores import hold_to_one_core
from allreduce.bench.torch.shapes import MODELS
from allreduce.cli.bench_torch import BASELINES
from allreduce.cli.flags import (
    AddFlag,
    UsageError,
    add_json_flag,
    at_least,
    save_json,
    some_of,
    table_printer,
)
from allreduce.cli.ranks import (
    add_path_flags,
    add_rank_flags,
    find_ranks,
    path_needs,
    read_options,
    run_on_ranks,
    settle_device,
)
from allreduce.cli.sweep import require_processes, require_torch
from allreduce.wires import LOSSY_WIRES

_USUAL_STEPS = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODELS [options]"
    add = parser.add_argument
    add_own_flags(add, "ddp")
    add_rank_flags(parser, may_be_local=False)
    count = functools.partial(add, metavar="N")
    count("-w", "--warmup_iters", type=at_least(0), default=5, help="untimed steps (5)")
    count("--iters", type=at_least(1), help=f"steps in a timing ({_USUAL_STEPS})")
    add_path_flags(parser)
    add(
        "--wire",
        type=str.lower,
        choices=LOSSY_WIRES,
        help="send our DDP gradients in a lossy format",
    )
    add("--vs", type=str.lower, choices=BASELINES, help="also time this backend")
    add("--symmetric", action="store_true", help="keep the buffers in symmetric memory")
    add("--one-core", action="store_true", help="hold each rank's threads to one core")
    add_json_flag(parser)


def add_own_flags(add: AddFlag, models: str) -> None:
    """Add the flag that a sweep lacks, with this spelling."""
    names = ", ".join(MODELS)
    add(models, type=some_of(MODELS, "model"), metavar="MODELS", help=f"of {names}; or all")


def execute(flags: argparse.Namespace, command: str = "bench ddp") -> int:
    require_torch(command)
    given, options = read_options(path=flags.path, transport=flags.transport)
    ranks = find_ranks(flags)
    require_processes(ranks, command)
    settle_device(flags, options, {**path_needs(flags, options), "--vs nccl": flags.vs == "nccl"})
    models, left_out = _choose_models(flags, ranks.count)

    def work() -> int:
        if flags.one_core:
            hold_to_one_core()
        with ranks.open_context(flags.device, through_torch=True, **given) as context:
            # Only now, since a run on the CPU hides the GPUs before PyTorch loads.
            from allreduce.bench.torch.ddp import Training, run_training

            steps = flags.iters or _USUAL_STEPS
            training = Training(
                models,
                left_out,
                steps,
                flags.warmup_iters,
                flags.wire,
                flags.symmetric,
                flags.vs,
                flags.one_core,
            )
            report = run_training(context, training, table_printer(flags, context.leads))
        save_json(flags, report.to_json(), context.leads)
        return int(report.wrong > 0)

    return run_on_ranks(flags, ranks, work)


def _choose_models(flags: argparse.Namespace, ranks: int) -> tuple[list[str], list[str]]:
    """Return the models that can run, and a note for each that "all" leaves out."""
    models, left_out = [], []
    for name in flags.ddp:
        if not (problem := MODELS[name].problem(ranks, flags.wire)):
            models.append(name)
        elif flags.ddp == list(MODELS):
            left_out.append(f"{name} is left out: {problem}")
        else:
            raise UsageError(f"{name} cannot run: {problem}")
    return models, left_out
