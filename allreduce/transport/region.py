"""One allocation on each rank, all of them mapped by every rank."""

import contextlib
from collections.abc import Sequence
from typing import Any

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.descriptors import exchange_descriptors
from allreduce.devices.base import Allocator, Memory
from allreduce.errors import SetupError, list_by_rank


class Region:
    """One allocation on each rank, all of them mapped by every rank."""

    def __init__(
        self, bootstrap: Bootstrap, allocator: Allocator, nbytes: int, members: Sequence[int] = ()
    ) -> None:
        """Collective. If any rank fails, all raise SetupError.

        With `members`, each rank shares its allocation only with those, which are its group.
        """
        members = members or range(bootstrap.size)
        if len(set(sizes := bootstrap.gather(nbytes))) > 1:
            table = list_by_rank({rank: f"{size} bytes" for rank, size in enumerate(sizes)})
            raise SetupError(f"the ranks disagree on the size of their shared memory\n{table}")
        self.own = own = bootstrap.all_or_none(lambda: allocator.allocate(nbytes))

        def map_in(rank: int, handle: Any) -> Memory:
            return own if rank == bootstrap.rank else allocator.attach(handle, nbytes)

        with contextlib.ExitStack() as stack:
            stack.callback(own.stop_exporting)
            if bootstrap.in_one_process:
                handles = bootstrap.gather(own)
            else:
                handles = stack.enter_context(
                    exchange_descriptors(bootstrap, bootstrap.all_or_none(own.export), members)
                )
            self._mappings = bootstrap.all_or_none(
                lambda: [map_in(*each) for each in zip(members, handles, strict=True)]
            )
        self.addresses = [mapping.address for mapping in self._mappings]

    def detach(self) -> None:
        """Unmap the peers' memory, which lives until every rank has."""
        self._mappings.clear()
