"""The floor of a small call: a launch, one store to each peer, and the polls that see theirs.

It is the kernel `ping` of `csrc/collectives/kernels.h`, which moves no array and checks nothing.
"""

import functools
import itertools

from allreduce.arrays import Stream, round_up
from allreduce.bench.context import BenchContext
from allreduce.bench.timers import GpuClock, in_turn
from allreduce.bench.trial import Trial
from allreduce.comm.samples import Timer
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.errors import SetupError
from allreduce.transport.workspace import Workspace

_TOKENS = (1, 2, 3)


class Ping:
    """One rank's launches of the kernel, which take the tokens in turn."""

    def __init__(self, workspace: Workspace) -> None:
        self._device, self._tokens = workspace.device, itertools.cycle(_TOKENS)
        self._call = Parameter(workspace.new_call()).call
        spec = KernelSpec("ping", ranks=workspace.geometry.ranks)
        self._launch = self._device.prepare(spec, Grid(1, 1), self._call, uses_pdl=True)

    def __call__(self, stream: Stream) -> None:
        self._call.probe_token = next(self._tokens)
        with self._device.context:
            self._launch(stream)


class Floor:
    """Times the pings of a context's ranks."""

    def __init__(self, context: BenchContext) -> None:
        if (transport := context.default_choice().transport) != "peer":
            raise SetupError(f"it needs the peer transport, and this is {transport or 'none'}")
        if "peer" not in context.first.transports.workspaces:
            raise SetupError(
                f"it needs one kernel for all ranks: {context.default_choice().reason}"
            )
        self._pings = [Ping(rank.transports.workspaces["peer"]) for rank in context.ranks]

    def timer(self, trial: Trial) -> Timer:
        assert isinstance(trial.clock, GpuClock)
        pairs = zip(self._pings, trial.clock.rank_streams, strict=True)
        loop = in_turn([functools.partial(ping, stream.ptr) for ping, stream in pairs])
        # A graph must end on the token that comes before its first.
        return trial.timer(loop, apart=True, iterations=round_up(trial.iterations, len(_TOKENS)))
