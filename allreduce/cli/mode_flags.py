"""The unlisted flags by which `allreduce bench` runs another command, as in `bench --ops`.

They were released before those commands existed. One parser takes the flags of all of them, so
each mode must refuse those that are not its own.
"""

import argparse
import functools
from collections.abc import Callable

from allreduce.bench.collectives import ASYNC_OP
from allreduce.cli import bench_ddp, bench_model, bench_ops, bench_torch, soak
from allreduce.cli.flags import UsageError, noted, refuse_given, unlisted

BASELINES = (*bench_torch.BASELINES, bench_model.BASELINE)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = unlisted(parser.add_argument)
    add_exclusive = unlisted(parser.add_mutually_exclusive_group().add_argument)
    add_exclusive("--torch", action="store_true")
    bench_ddp.add_own_flags(add_exclusive, "--ddp")
    add("--ops", type=bench_ops.read_families, nargs="?", const=bench_ops.ALL_FAMILIES)
    soak.add_own_flags(add, "--soak")
    bench_model.add_own_flags(add, "--model")
    parser.set_defaults(eager=False, one_core=False, symmetric=False)  # Their commands' flags.


def find_command(flags: argparse.Namespace) -> Callable[[argparse.Namespace], int] | None:
    """Return the command that a mode flag asks for, or None for a sweep. Refuse unfit flags."""
    if flags.model is not None:
        refuse_given(_unfit_for_model(flags), "cannot be used with --model")
        return functools.partial(bench_model.execute, command="--model")
    refuse_given(_only_for_model(flags), "needs --model")
    if flags.ops:
        refuse_given(_unfit_for_ops(flags), "cannot be used with --ops")
        return functools.partial(bench_ops.execute, command="--ops")
    if flags.torch or flags.ddp:
        mode = "--ddp" if flags.ddp else "--torch"
        refuse_given(_unfit_for_pytorch(flags), f"cannot be used with {mode}")
        if flags.vs not in (None, *bench_torch.BASELINES):
            usable = " or ".join(bench_torch.BASELINES)
            raise UsageError(f"--vs {flags.vs} cannot be used with {mode}; use {usable}")
        execute = bench_ddp.execute if flags.ddp else bench_torch.execute
        return functools.partial(execute, command=mode)
    if flags.vs == "gloo":
        raise UsageError("--vs gloo needs --torch or --ddp")
    if flags.soak:
        unfit = dict.fromkeys(noted(flags), True) | {"--empty": flags.empty}
        refuse_given(unfit, "cannot be used with --soak, which chooses its own calls")
        return soak.execute
    if flags.seed is not None:
        raise UsageError("--seed needs --soak")
    return None


def _only_for_model(flags: argparse.Namespace) -> dict[str, object]:
    given: dict[str, object] = {
        f"--{name.replace('_', '-')}": getattr(flags, name) is not None
        for name in bench_model.OWN_FLAGS
    }
    return given | {f"--vs {flags.vs}": flags.vs == bench_model.BASELINE}


def _unfit_for_model(flags: argparse.Namespace) -> dict[str, object]:
    return {
        **{flag: flag not in ("--iters", "--vs") for flag in noted(flags)},
        f"--vs {flags.vs}": flags.vs not in (None, bench_model.BASELINE),
        "-b": flags.minbytes is not None,
        "-e": flags.maxbytes is not None,
        "-o": flags.op,
        "--seed": flags.seed is not None,
        **{f"--{name}": getattr(flags, name) for name in ("local", "ops", "torch", "ddp", "empty")},
        "--soak": flags.soak,
    }


def _unfit_for_ops(flags: argparse.Namespace) -> dict[str, object]:
    return {
        **{flag: flag != "--iters" for flag in noted(flags)},
        "-n": flags.ranks,
        "--nodes": flags.nodes > 1,
        "--no-mps": flags.no_mps,
        "--local": flags.local,
        "-b": flags.minbytes is not None,
        "-o": flags.op,
        "--path": flags.path,
        "--transport": flags.transport,
        "--torch": flags.torch,
        "--ddp": flags.ddp,
        "--empty": flags.empty,
        "--soak": flags.soak,
        "--seed": flags.seed is not None,
    }


def _unfit_for_pytorch(flags: argparse.Namespace) -> dict[str, object]:
    given = {
        "--local": flags.local,
        "-g": flags.ngpus,
        "--soak": flags.soak,
        "--seed": flags.seed is not None,
        "--many": flags.many,
        "-G": flags.cudagraph,
        "--tensors": flags.tensors,
        "--stream-per-rank": flags.stream_per_rank,
        "--after-write": flags.after_write,
    }
    if flags.torch:
        others = {f"--collective {name}": name not in ASYNC_OP for name in flags.collective or ()}
        return given | others | {"--wire": flags.wire}
    return given | {
        "--collective": flags.collective,
        "-b": flags.minbytes is not None,
        "-e": flags.maxbytes is not None,
        "-f": {"-f", "--stepfactor"} & set(noted(flags)),
        "-c": {"-c", "--check"} & set(noted(flags)),
        "-d": flags.datatype,
        "-o": flags.op,
        "--empty": flags.empty,
    }
