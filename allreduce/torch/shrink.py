"""`shrink_group`: the survivors leave a group, meet in its store, and set up a new one.

Nothing waits for an excluded rank, and the new group shares no memory, connection or key with it.
The old group stays in PyTorch's tables until the new one works, so a failed shrink can be repeated.
"""

import functools
import hashlib
import json
from collections.abc import Sequence

import torch.distributed as dist

from allreduce.bootstrap.bounded_store import BoundedStore
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.lifecycle import HURRY_SECONDS
from allreduce.errors import AllreduceError, SetupError, in_one_line, list_by_rank, name_ranks
from allreduce.torch.backend import GroupMembers, checked_options, open_group, with_pg_options
from allreduce.torch.compat import groups, shrinking
from allreduce.torch.process_group import GroupSettings, PipelineGroup
from allreduce.torch.rendezvous import forget_mpi_ranks

_RETRY = "The old group is closed. Call shrink_group on it again, or destroy it."
_STORE_ADVICE = (
    "Its server must outlive the excluded ranks. Without torchrun, that is by default rank 0."
)


@functools.cache
def install() -> None:
    shrinking.serve_requests(_shrink)


def _shrink(request: shrinking.ShrinkRequest) -> PipelineGroup:
    """Replace a group with one of its survivors. Collective among those."""
    old: PipelineGroup = request.group
    if groups.is_destroyed(old):
        raise ValueError("the process group has been destroyed, or has been shrunk already")
    settings = with_pg_options(old.settings, {"timeout": old.runner.timeout})
    settings = with_pg_options(settings, request.pg_options)
    timeout = checked_options(settings.options).timeout  # Bad options must leave the group usable.

    survivors = [rank for rank in range(old.size()) if rank not in request.excluded]
    old_global_ranks = dist.get_process_group_ranks(old)
    if old is dist.group.WORLD:  # The global ranks change, so no other group can stay.
        _leave(shrinking.all_groups(), request.aborts)
        forget_mpi_ranks()
        global_ranks = list(range(len(survivors)))
    else:
        _leave([old], request.aborts)
        global_ranks = [old_global_ranks[rank] for rank in survivors]

    name = hashlib.sha256(f"{old.group_name} {survivors}".encode()).hexdigest()[:16]
    store = dist.PrefixStore(name, old.own_store)
    members = GroupMembers(store, survivors.index(old.rank()), global_ranks)
    try:
        _meet(old, request.excluded, survivors, timeout)
        new = _open(members, name, settings, survivors)
    except dist.DistError as error:
        raise SetupError(
            f"cannot shrink the group, since its store is gone: {in_one_line(error)}\n"
            f"{_STORE_ADVICE}"
        ) from None
    new.backend_name = old.backend_name
    shrinking.replace_group(old, new, name, store, global_ranks)
    if new is not dist.group.WORLD:
        _excuse_loss_of({old_global_ranks[rank] for rank in request.excluded})
    return new


def _leave(old_groups: Sequence[dist.ProcessGroup], aborts: bool) -> None:
    """Close some groups. All their calls are broken off first, since closing waits for the GPU."""
    ours = [group for group in old_groups if isinstance(group, PipelineGroup)]
    if aborts:
        becomes_true(lambda: not any(group.runner.is_busy() for group in ours), HURRY_SECONDS)
        for group in ours:
            group.break_off()
    for group in old_groups:
        if group not in ours:
            shrinking.abort_group(group)
    for group in ours:
        group.retire(aborts)


def _meet(old: PipelineGroup, excluded: list[int], survivors: list[int], timeout: float) -> None:
    """Wait until every survivor has posted the same excluded ranks.

    A difference is an error only at the deadline: a rank that has just learnt of another death may
    yet come again with a longer list.
    """
    store = BoundedStore(dist.PrefixStore("shrink", old.own_store))
    keys, own = list(map(str, survivors)), json.dumps(excluded).encode()

    def dead() -> list[int]:
        return [rank for rank in survivors if not old.runner.processes[rank].is_alive()]

    def all_agree() -> bool:
        return store.check(keys) and set(store.multi_get(keys)) == {own}

    store.set(str(old.rank()), own)
    has_met = becomes_true(lambda: dead() or all_agree(), timeout)
    if ended := dead():
        raise SetupError(
            f"cannot shrink the group: {name_ranks(ended)} died or exited, and must be excluded "
            f"too\n{_RETRY}",
            ended,
        )
    if has_met:
        return
    posted = {rank: store.check([str(rank)]) and store.get(str(rank)) for rank in survivors}
    if not posted[old.rank()]:
        raise SetupError(
            f"cannot shrink the group, since its store did not answer within {timeout:g} s\n"
            f"{_STORE_ADVICE}"
        )
    told = {
        rank: f"excluded {name_ranks(json.loads(text))}" if text else "did not call shrink_group"
        for rank, text in posted.items()
    }
    raise SetupError(
        f"cannot shrink the group: the survivors did not agree within {timeout:g} s\n"
        f"{list_by_rank(told)}\nEvery survivor must exclude the same ranks. {_RETRY}",
        [rank for rank, text in posted.items() if text != own],
    )


def _open(
    members: GroupMembers, name: str, settings: GroupSettings, survivors: Sequence[int]
) -> PipelineGroup:
    """Set up the new group. An error's `ranks` are those of the old, which the program knows."""
    try:
        return open_group(members, name, settings)
    except AllreduceError as error:
        raise SetupError(
            f"cannot shrink the group to its {name_ranks(survivors)}, which are counted from 0 in "
            f"what follows: {error}\n{_RETRY}",
            [survivors[rank] for rank in error.ranks],
        ) from error


def _excuse_loss_of(global_ranks: set[int]) -> None:
    """Keep the other groups from raising, at their end, a loss that the program has dealt with."""
    for group in shrinking.all_groups():
        if isinstance(group, PipelineGroup):
            members = enumerate(dist.get_process_group_ranks(group))
            group.runner.excuse_loss_of([rank for rank, each in members if each in global_ranks])
