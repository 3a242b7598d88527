"""Splits a pipeline's ranks by color into new pipelines, as `MPI_Comm_split` does."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from allreduce.bootstrap.base import Bootstrap, NetworkBootstrap
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.comm.communicator import Communicator
from allreduce.comm.executor import CallRejectedError
from allreduce.comm.lifecycle import PipelineBase
from allreduce.comm.options import Options
from allreduce.errors import SetupError, describe_exception
from allreduce.fault.signatures import make_header

Child = TypeVar("Child", bound=PipelineBase)

_SPLIT = make_header("split")
# The other colors' ranks wait for a part that calibrates, which may first compile and connect.
_MIN_TIMEOUT_TO_CALIBRATE = 60.0


class ColorAndKey(NamedTuple):
    """The arguments of one rank's `split`."""

    color: int | None
    key: int


def checked_color_and_key(color: Any, key: Any) -> ColorAndKey:
    if color is not None:
        color = _integer(color, "color must be an integer or None")
        if color < 0:
            raise ValueError(f"color must not be negative, but is {color}; None joins no pipeline")
    return ColorAndKey(color, _integer(key, "key must be an integer"))


def groups_of(given: Sequence[ColorAndKey]) -> dict[int | None, list[int]]:
    """Return the ranks of each color, in their new order. None has no group."""
    groups: dict[int | None, list[int]] = {}
    for rank in sorted(range(len(given)), key=lambda rank: given[rank].key):
        groups.setdefault(given[rank].color, []).append(rank)
    groups.pop(None, None)
    return groups


def inherited_options(parent: Communicator) -> Options:
    """Return the options of a rank's new pipeline."""
    options = dataclasses.replace(parent.options, device=parent.device)
    if parent.topology.ranks_per_gpu > 1 and (workspace := parent.transports.gpu_workspace):
        # It cannot see the other colors' ranks on its GPU, whose blocks must all fit there too.
        return dataclasses.replace(options, max_blocks=workspace.geometry.blocks)
    return options


def split_communicator(
    parent: Communicator, color: Any, key: Any, open_child: Callable[[Bootstrap, Options], Child]
) -> Child | None:
    """Make a rank's `split`, through `parent.call`. The pipelines of all colors open, or none."""
    try:
        own = checked_color_and_key(color, key)
    except Exception as error:
        raise parent.executor.reject(error) from None
    with parent.executor.nvtx_range("split"):
        parent.synchronize()
        parent.executor.barrier(_SPLIT)
    options = inherited_options(parent)
    if parent.bootstrap.timeout < _MIN_TIMEOUT_TO_CALIBRATE:
        options = dataclasses.replace(options, calibrate=False)
    try:
        return open_part(parent, own, open_child, options)
    except SetupError as error:
        raise CallRejectedError(error) from None  # On every rank, so they are still in step.


def alone_in(parent: Communicator) -> Bootstrap:
    """Return the bootstrap of a part that has only this rank. No other is involved."""
    whole = parent.bootstrap
    part = MpiBootstrap(None, whole.timeout)
    part.global_ranks = [(whole.global_ranks or range(whole.size))[whole.rank]]
    part.job_name = whole.job_name
    return part


def open_part(
    parent: Communicator,
    own: ColorAndKey,
    open_child: Callable[[Bootstrap, Options], Child],
    options: Options,
) -> Child | None:
    """Collective. Open the pipeline of the ranks with this one's color. The parent logs no call."""
    opened: list[Child] = []

    def set_up() -> None:
        bootstrap = _split_bootstrap(parent, own)
        parent.bootstrap.all_or_none(
            lambda: opened.append(open_child(bootstrap, options)) if bootstrap else None
        )

    try:
        parent.bootstrap.uninterrupted(set_up)
    except BaseException as error:
        for child in opened:
            Communicator.of(child).leave(describe_exception(error), True)
        raise
    return opened[0] if opened else None


def _split_bootstrap(parent: Communicator, own: ColorAndKey) -> Bootstrap | None:
    whole = parent.bootstrap
    assert isinstance(whole, NetworkBootstrap), "a LocalPipeline splits its list of devices"
    members = groups_of([ColorAndKey(*each) for each in whole.gather(own)]).get(own.color, [])
    if (part := whole.split(members)) is None:
        return None
    known_as = whole.global_ranks or range(whole.size)
    if (global_ranks := [known_as[rank] for rank in members]) != list(range(part.size)):
        part.global_ranks = global_ranks
    part.job_name, part.known_loss = whole.job_name, whole.known_loss
    # Until it has a monitor of its own, the parent's notices faults.
    part.monitored_wait = whole.monitored_wait
    return part


def _integer(value: Any, requirement: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{requirement}, not {value!r}") from None
