"""PyTorch's NCCL backends for a group: one of all its ranks, and one for each pair at need."""

import copy
from datetime import timedelta

import torch.distributed as dist

from allreduce.bootstrap.waiting import DaemonTask
from allreduce.torch.compat import groups
from allreduce.torch.runner import ArgumentError


class NcclBackends:
    """A backend connects at its first batch, to which all its ranks must come.

    With PyTorch's own group an earlier collective has done that, but ours never reach NCCL. So a
    batch's sends and receives go through backends of only two ranks.
    """

    def __init__(
        self, store: dist.Store, rank: int, options: "dist.ProcessGroupNCCL.Options"
    ) -> None:
        self._store, self._rank, self._options = store, rank, options
        self.whole = dist.ProcessGroupNCCL(store, rank, len(options.global_ranks_in_group), options)
        self._pairs: dict[int, dist.ProcessGroupNCCL] = {}
        self._has_ended = False  # They have been shut down or aborted, and need neither again.

    def pair_with(self, peer: int) -> "dist.ProcessGroupNCCL":
        """Return the backend of this rank and a peer, in their order. The peer may be this rank."""
        if peer not in self._pairs:
            everyone = self._options.global_ranks_in_group
            if not 0 <= peer < len(everyone):
                raise ArgumentError(
                    f"the peer must be one of the group's {len(everyone)}, not {peer}"
                )
            ranks, options = sorted({self._rank, peer}), copy.copy(self._options)
            options.group_name += f"/{ranks[0]}-{ranks[-1]}"
            options.global_ranks_in_group = [everyone[rank] for rank in ranks]
            store = dist.PrefixStore(options.group_name, self._store)
            place = ranks.index(self._rank)
            self._pairs[peer] = dist.ProcessGroupNCCL(store, place, len(ranks), options)
        return self._pairs[peer]

    def set_timeout(self, timeout: timedelta) -> None:
        groups.put_timeout_in(self._options, timeout)
        for backend in self._all():
            backend.set_timeout(timeout)

    def shutdown(self) -> None:
        if not self._has_ended:
            for backend in self._all():
                backend.shutdown()
            self._has_ended = True

    def abort(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            for backend in self._all():
                DaemonTask(backend.abort)  # One may wait for the kernels of another.

    def _all(self) -> "list[dist.ProcessGroupNCCL]":
        """Return them in an order that all ranks share."""
        return [self.whole, *(self._pairs[peer] for peer in sorted(self._pairs))]
