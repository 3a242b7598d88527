"""Time and verify the collectives over a range of sizes.

It takes the flags of nccl-tests, except that -n counts ranks and --iters counts calls. It starts
the ranks itself, runs as one of them under your mpirun, or with --local holds them all.

examples:
  allreduce bench -n 4 -b 1K -e 256M -d float,bf16 -G 1 --vs nccl
  allreduce bench -n 2 --collective all -b 16K -e 16K --iters 2000 --vs nccl
  allreduce bench -n 2 -b 8K -e 256M -d bf16 -G 1 --after-write --vs best
  allreduce bench -n 4 --collective alltoall,gather -b 32 -e 64M -G 1 --vs nccl
  allreduce bench -n 4 --nodes 2 -b 16K -e 256M -d float,bf16 --vs nccl
  allreduce bench -g 8 -b 8 -e 128M -f 2
  mpirun -n 16 allreduce bench --json sixteen.json

other benchmarks, each with its own --help:
  allreduce bench ops     the op library
  allreduce bench model   a language model
  allreduce bench ddp     training steps in PyTorch
  allreduce bench torch   this sweep, through torch.distributed
"""

import argparse
import functools

from allreduce.bench.baselines import BASELINES, BEST_OF
from allreduce.bench.collectives import TIMED_COLLECTIVES
from allreduce.bench.trial import USUAL_LIST
from allreduce.bootstrap.world import launcher_and_size
from allreduce.cli import mode_flags
from allreduce.cli.flags import Noted, UsageError, at_least
from allreduce.cli.ranks import add_rank_flags
from allreduce.cli.sweep import add_sweep_flags, execute_sweep
from allreduce.wires import LOSSY_WIRES


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]\n       %(prog)s {ops,model,ddp,torch} ..."
    add = functools.partial(parser.add_argument, action=Noted)
    count = functools.partial(add, metavar="N")
    add_rank_flags(parser)
    count("-g", "--ngpus", type=at_least(1), help="ranks in a process; above 1, as --local -n N")
    add_sweep_flags(parser, TIMED_COLLECTIVES)
    count("-G", "--cudagraph", type=at_least(0), default=0, help="time N launches of a CUDA graph")
    add("--wire", type=str.lower, choices=LOSSY_WIRES, help="send a lossy format")
    count(
        "--many",
        type=at_least(1),
        help=f"call allreduce_many on N arrays of the size ({USUAL_LIST})",
    )
    switch = functools.partial(add, nargs=0, default=False)
    switch("--tensors", help="pass PyTorch tensors")
    switch("--stream-per-rank", help="with --local, pass a stream for each rank")
    switch(
        "--after-write",
        help="put a kernel that writes the input before each call, and subtract its time",
    )
    add(
        "--vs",
        type=str.lower,
        choices=dict.fromkeys([*BASELINES, *mode_flags.BASELINES]),
        metavar="BASELINE",
        help=f"also time one of {', '.join(BASELINES)}; "
        f"best is the quickest of {', '.join(BEST_OF)} at each size",
    )
    mode_flags.add_flags(parser)


def execute(flags: argparse.Namespace) -> int:
    if command := mode_flags.find_command(flags):
        return command(flags)
    if flags.ngpus:
        _apply_ranks_per_process(flags)
    return execute_sweep(flags)


def _apply_ranks_per_process(flags: argparse.Namespace) -> None:
    """Turn nccl-tests' -g, the ranks that each process drives, into -n and --local."""
    launcher, started = launcher_and_size() or (None, 0)
    if flags.ngpus == 1 and not flags.local:
        if not (launcher or flags.ranks):
            flags.ranks = flags.nodes
        return
    if flags.ngpus > 1 and started > 1:
        raise UsageError(
            f"-g {flags.ngpus} needs a single process, but {launcher} started {started}; "
            f"start {started * flags.ngpus} processes, and use -g 1"
        )
    if flags.ranks not in (None, flags.ngpus):
        raise UsageError(
            f"-g {flags.ngpus} means that many ranks, all in this process, but -n asks for "
            f"{flags.ranks}; for the calls in a timing, which nccl-tests calls -n, use --iters"
        )
    flags.ranks, flags.local = flags.ngpus, True
