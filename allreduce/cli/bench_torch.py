"""The part of `allreduce bench` that goes through PyTorch: --torch and --ddp."""

import argparse
import importlib.util
from typing import TYPE_CHECKING

from allreduce.bench.baselines import Peer
from allreduce.bench.context import BenchContext
from allreduce.bench.sweep import describe_hardware
from allreduce.bench.torch.report import Report
from allreduce.bench.torch.shapes import MODELS
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError
from allreduce.errors import SetupError

if TYPE_CHECKING:
    from allreduce.bench.torch.context import TorchContext

BACKENDS = ("nccl", "gloo")

_USUAL_STEPS = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--torch", action="store_true", help="call torch.distributed.all_reduce on our backend")
    add(
        "--ddp",
        type=lambda text: types.choices(text, {name: name for name in MODELS}, "model"),
        metavar="MODELS",
        help=f"time training steps under DDP: {', '.join(MODELS)}; a list, or all",
    )


def read_mode(flags: argparse.Namespace) -> str | None:
    """Return the flag that asks for PyTorch, if one does, and refuse what does not go with it."""
    mode = "--ddp" if flags.ddp else "--torch" if flags.torch else None
    if mode is None:
        if flags.vs == "gloo":
            raise UsageError("--vs gloo needs --torch or --ddp")
        return None
    if unfit := _unfit_flags(flags):
        raise UsageError(f"{unfit[0]} cannot be used with {mode}")
    if flags.vs not in (None, *BACKENDS):
        raise UsageError(f"--vs {flags.vs} cannot be used with {mode}; use {' or '.join(BACKENDS)}")
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"{mode} needs PyTorch: pip install 'allreduce[torch]'")
    return mode


def open_peer(flags: argparse.Namespace, context: BenchContext) -> Peer | None:
    """Collective."""
    from allreduce.bench.torch.peers import open_backend_as_peer

    torch_team = _on_device(flags, context)
    return open_backend_as_peer(flags.vs, torch_team) if flags.vs else None


def train(flags: argparse.Namespace, context: BenchContext, prints: bool) -> Report:
    """Collective."""
    from allreduce.bench.torch.ddp import Training, run_training
    from allreduce.bench.torch.peers import open_backend

    def show(text: str) -> None:
        if prints:
            print(text, flush=True)

    context = _on_device(flags, context)
    training = Training(flags.ddp, flags.iters or _USUAL_STEPS, flags.warmup_iters, flags.wire)
    backend = open_backend(flags.vs, context, beside_compute=True) if flags.vs else None
    description = backend.description if backend else None
    report = Report(
        context.size, describe_hardware(context), training.describe(context), description, []
    )
    show(report.heading(flags.vs))
    for step in run_training(context, training, backend):
        report.rows.append(step)
        show(step.line())
    show(report.summary())
    return report


def _unfit_flags(flags: argparse.Namespace) -> list[str]:
    given = {
        "--local": flags.local,
        "--soak": flags.soak,
        "--seed": flags.seed is not None,
        "--many": flags.many,
        "-G": flags.cudagraph,
    }
    if flags.torch:
        given["--wire"] = flags.wire
    else:
        noted = set(types.noted(flags))
        given |= {
            "-b": flags.minbytes is not None,
            "-e": flags.maxbytes is not None,
            "-f": noted & {"-f", "--stepfactor"},
            "-c": noted & {"-c", "--check"},
            "-d": flags.datatype,
            "-o": flags.op,
            "--empty": flags.empty,
        }
    return list(filter(given.get, given))


def _on_device(flags: argparse.Namespace, context: BenchContext) -> "TorchContext":
    """Where PyTorch cannot use the GPU that we found, our backend takes the CPU."""
    from allreduce.bench.torch.context import TorchContext

    assert isinstance(context, TorchContext)
    if flags.device == "gpu" and context.topology.ranks_without_gpu:
        raise SetupError("--device gpu cannot run: PyTorch finds no GPU; is it a CPU build?")
    return context
