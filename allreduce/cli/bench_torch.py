"""Time and verify torch.distributed.all_reduce on our backend.

It is the sweep of `allreduce bench`, with PyTorch's own backends as baselines. Its
allreduce_async is all_reduce with async_op=True, and a wait for the work's future.

examples:
  allreduce bench torch -n 4 --vs nccl -d float,bf16
  torchrun --nproc-per-node 4 -m allreduce bench torch --vs gloo --device cpu
"""

import argparse

from allreduce.bench.collectives import ASYNC_OP
from allreduce.cli.ranks import add_rank_flags
from allreduce.cli.sweep import add_sweep_flags, execute_sweep, require_torch

BASELINES = ("nccl", "gloo")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    add_rank_flags(parser, may_be_local=False)
    add_sweep_flags(parser, ASYNC_OP)
    parser.add_argument("--vs", type=str.lower, choices=BASELINES, help="also time this backend")
    # PyTorch's call has no such choices.
    parser.set_defaults(
        cudagraph=0, wire=None, many=None, tensors=False, stream_per_rank=False, after_write=False
    )


def execute(flags: argparse.Namespace, command: str = "bench torch") -> int:
    require_torch(command)
    return execute_sweep(flags, command)
