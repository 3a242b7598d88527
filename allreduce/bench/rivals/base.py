"""What a rival offers, and how its calls are verified before they are timed."""

from typing import NamedTuple, Protocol

from allreduce.arrays import Array
from allreduce.bench.timers import BoundCall, in_turn
from allreduce.bench.trial import Trial
from allreduce.comm.samples import Timer
from allreduce.errors import SetupError

_POISON = 0xFF  # A NaN in every float type.


class RivalCall(NamedTuple):
    """One of the ways in which a rival can make a trial's call."""

    name: str
    call: BoundCall
    out: Array | None = None  # The bytes that get the result, if it is not in the trial's target.


class Rival(Protocol):
    """A library's collectives on memory that it has registered, for this process's one rank."""

    description: str
    memory: Array  # Bytes, with room for the arrays of any case.

    def calls(self, trial: Trial, source: Array, target: Array) -> list[RivalCall]:
        """Return its calls on arrays in `memory`, or raise SetupError on all ranks. Collective."""

    def close(self) -> None:
        """Give back what it holds, once its calls have ended."""


def verified_timers(rival: Rival, ours: Trial) -> dict[str, Timer]:
    """Return a timer for each of a rival's calls, or raise SetupError if one is wrong."""
    trial = ours.exact_copy([rival.memory])
    ((source, target),) = trial.row.transfers(trial.arrays.lists[0])
    timers: dict[str, Timer] = {}
    for each in rival.calls(trial, source, target):
        if trial.count_wrong_after(in_turn(_ending_in(target, each)), checks=1):
            raise SetupError(f"{each.name} got the {trial.row.name} of {trial.dtype} wrong")
        timers[each.name] = trial.timer(in_turn([each.call]))
    return timers


def _ending_in(target: Array, rival_call: RivalCall) -> list[BoundCall]:
    """Return steps that make the call, and leave its result where the check looks for it."""
    _, call, out = rival_call
    if out is None:
        return [call]

    def fetch() -> None:
        target.view("uint8")[...] = out

    # Or an earlier call's result could pass for this one's.
    return [lambda: out.fill(_POISON), call, fetch]
